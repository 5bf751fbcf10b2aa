"""llm.c: `.bin` model files, and the per-rank state files of its GPT-2 trainer."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

from ckpttool.adapter import (
    Change,
    Changes,
    Checkpoint,
    Format,
    Frame,
    Location,
    Match,
    MendRequest,
    Option,
    OutputFile,
    ReadRequest,
    Rule,
    Save,
    Tensor,
    WriteRequest,
    dtypes,
    stored,
)

GPT2_MAGIC, LLAMA_MAGIC, STATE_MAGIC = 20240326, 20240803, 20240527
_TOKEN_TYPES = {20240520: "uint16", 20240801: "uint32"}
OTHER_FILES = {
    **dict.fromkeys(_TOKEN_TYPES, "a token file"),
    20240522: "an evaluation set",
    20240327: "a debug dump",
    20240328: "a tokenizer",
    20260513: "a Mixtral example of an unmerged InfiniTrain branch",
}
MEMBER = r"(?P<kind>model|state|DONE)_(?P<step>[0-9]{8,10})(?:_(?P<rank>[0-9]{5,7}))?(?:\.bin)?"

NO_MASTERS = Rule(
    "no-master-weights",
    "warning",
    "An llm.c save of bf16 weights has no fp32 master weights.",
    "llm.c resumes it only with -w 0.",
)


def magic_of(path: Location) -> int:
    return int.from_bytes(path.head()[:4], "little")


def is_model_file(path: Location) -> bool:
    return magic_of(path) in (GPT2_MAGIC, LLAMA_MAGIC)


def model_name(step: int) -> str:
    return f"model_{step:08d}.bin"


def done_name(step: int) -> str:
    return f"DONE_{step:08d}"


class LlmC(Format):
    name = "llmc"
    summary = "llm.c's GPT-2 and Llama .bin files, and its trainer's per-rank state"
    weight_dtypes = ("float32", "bfloat16")
    axes = ("dp", "zero")
    naming = "llmc"
    options = (
        Option("llmc_version", "The version of a GPT-2 llm.c file, 1 to 5.", "N"),
        Option("llmc_dialect", "The header of a Llama llm.c file: float (InfiniTrain's), dual or int.", "NAME"),
        Option("llmc_unshuffled", "Let llm.c's loader go on without shuffling, at any batch size.", None),
    )
    member_patterns = ("model_[0-9]*.bin", "state_[0-9]*.bin", "DONE_[0-9]*")

    def detect(self, path: Location, request: ReadRequest) -> Match:
        magic = magic_of(path)
        if magic in (GPT2_MAGIC, LLAMA_MAGIC, STATE_MAGIC):
            return Match.MODEL
        return Match.WEAK if magic in OTHER_FILES else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .reading import read

        return read(path, request)

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        from .loader import with_change

        return with_change(checkpoint, change) if change.is_output else checkpoint

    def prepare(self, checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
        from .writing import prepare

        return prepare(checkpoint, request)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .writing import lay_out

        return lay_out(checkpoint, request)

    def saves(self, folder: Location) -> list[Save]:
        """One flat folder holds every step, so a save is opened by its model file."""
        members: dict[int, list[Location]] = {}
        for match, path in folder.matches(MEMBER):
            members.setdefault(int(match["step"]), []).append(path)
        paths = [path for found in members.values() for path in found]
        if not any(path.name.startswith("DONE") or magic_of(path) in (GPT2_MAGIC, STATE_MAGIC) for path in paths):
            return []
        return [
            Save(
                step,
                folder / model_name(step),
                found,
                problem=None if folder / done_name(step) in found else f"{done_name(step)} is missing",
            )
            for step, found in sorted(members.items())
        ]

    def frame(self, path: Location) -> Frame:
        saves = (save for save in self.saves(path.parent) if path in save.members)
        return next((Frame(path.parent, save.members) for save in saves), super().frame(path))

    def mend(self, path: Location, request: MendRequest) -> Changes:
        """The reader reports a missing DONE only once it has found the files of all ranks to be whole."""
        member = re.fullmatch(MEMBER, path.name)
        done = path.parent / done_name(int(member["step"])) if member else None
        if not done or not any(finding.file == str(done) for finding in request.findings) or done.exists():
            return {}
        request.report.add("changed", f"{done.name} is added, since the files of all ranks are whole")
        return {done: [b""]}

    def read_tokens(self, path: Location) -> Tensor | None:
        if (dtype := _TOKEN_TYPES.get(magic_of(path))) is None:
            return None
        count = int.from_bytes(path.head()[8:12], "little", signed=True)
        return stored(path.open(), 1024, dtypes.parse(dtype), [count], name="the token count")

    def rules(self) -> Iterable[Rule]:
        from ..codecs.data_position import DATA_POSITION

        return (DATA_POSITION, NO_MASTERS)

    def on_resume(self, checkpoint: Checkpoint, axis: str, degree: int) -> Literal["fine", "aborts", "changes"]:
        if axis not in self.axes or not checkpoint.optimizers:
            return "fine"
        if axis == "dp":
            return "aborts"
        if checkpoint.layout.dp == 1 or (degree == 1) == bool(checkpoint.layout.zero):
            return "fine"
        # llm.c misreads an unsharded state as a shard, but aborts on a shard because it is too short.
        return "aborts" if checkpoint.layout.zero else "changes"
