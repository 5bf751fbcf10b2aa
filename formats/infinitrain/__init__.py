"""InfiniTrain's step folders, of every generation."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

from ckpttool.adapter import (
    Change,
    Changes,
    Check,
    Checkpoint,
    Finding,
    Format,
    Location,
    Match,
    MendRequest,
    Option,
    OutputFile,
    ReadRequest,
    Rule,
    Save,
    WriteRequest,
)

from ..llmc import is_model_file

MAGIC = b"CKPT"
STATE_FILE, SCHEDULER_FILE = "trainer_state.json", "lr_scheduler.ckpt"
MODES = ("ckpt", "pth", "bin")
"""The extensions of model and optimizer files, in the loader's order of preference."""
RANK_FOLDER = r"rank_([0-9]{6,7})"
_TENSOR_FILES = tuple(f"{kind}.{mode}" for mode in MODES for kind in ("model", "optimizer"))
_RANK_FILES = (*_TENSOR_FILES, STATE_FILE, SCHEDULER_FILE)
_RANKS_SAMPLED = 8


def _is_rank_folder(folder: Location) -> bool:
    names = folder.names()
    if STATE_FILE in names:
        # Without its zero bytes, UTF-16 text matches too.
        if re.search(rb'"(ddp_size|data_batch_idx)"', (folder / STATE_FILE).head().replace(b"\0", b"")):
            return True
        if "model.bin" in names and is_model_file(folder / "model.bin"):
            return True
    return any((folder / name).head().startswith(MAGIC) for name in _TENSOR_FILES if name in names)


def _rank_folders(folder: Location) -> list[Location]:
    return [path for _, path in folder.matches(RANK_FOLDER)] or [folder]


def _is_step(folder: Location) -> bool:
    return any(map(_is_rank_folder, _rank_folders(folder)[:_RANKS_SAMPLED]))


class InfiniTrain(Format):
    name = "infinitrain"
    summary = "an InfiniTrain step folder of GPT-2 or Llama, for any DP, TP, PP and ZeRO"
    keeps = ("optimizer", "scheduler")
    weight_dtypes = ("float32",)
    axes = ("dp", "tp", "pp", "vpp", "zero")
    naming = "llmc"
    options = (
        Option(
            "infinitrain_generation", "The InfiniTrain to write for: seed-early, seed, master or lr-scheduler.", "NAME"
        ),
        Option("infinitrain_mode", "The files of InfiniTrain's seed generations: pth or bin.", "MODE"),
        Option("infinitrain_device", "Where a single-rank InfiniTrain GPT-2 will resume: cpu or cuda.", "DEVICE"),
        Option("infinitrain_sp", "Whether InfiniTrain will resume with sequence parallelism: on or off.", "SWITCH"),
        Option(
            "infinitrain_stock", "Write for InfiniTrain's examples, and say what to edit in them, if anything.", None
        ),
    )
    member_patterns = (*_RANK_FILES, "rank_[0-9]*")

    def detect(self, path: Location, request: ReadRequest) -> Match:
        if path.is_dir():
            return Match.ENGINE if _is_step(path) else Match.NO
        return Match.MODEL if path.head().startswith(MAGIC) else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .reading import read

        return read(path, request)

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        from .changes import with_change

        return with_change(checkpoint, change)

    def prepare(self, checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
        from .writing import prepare

        return prepare(checkpoint, request)

    def mend(self, path: Location, request: MendRequest) -> Changes:
        from .mending import mend

        return mend(path, request)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .writing import lay_out

        return lay_out(checkpoint, request)

    def saves(self, folder: Location) -> list[Save]:
        found = folder.matches(r"checkpoint_(?:step_([0-9]{1,18})|final)")
        if not any(_is_step(path) for _, path in reversed(found)):
            return []
        saves = [Save(int(match[1]), path, problem=_problem(path)) for match, path in found if match[1]]
        for path in (path for match, path in found if not match[1]):
            stated = re.search(rb'"global_step"\s*:\s*([0-9]{1,18})', (_rank_folders(path)[0] / STATE_FILE).head())
            step = int(stated[1]) if stated else max((save.step for save in saves), default=0)
            saves.append(Save(step, path, pinned="it is the run's final save", problem=_problem(path)))
        return sorted((save._replace(series=self.name) for save in saves), key=lambda save: save.step)

    def unexpected_files(self, folder: Location) -> list[str]:
        inner = [(rank, name) for _, rank in folder.matches(RANK_FOLDER) for name in rank.names()]
        return [
            *super().unexpected_files(folder),
            *(f"{rank.name}/{name}" for rank, name in inner if name not in _RANK_FILES),
        ]

    def rules(self) -> Iterable[Rule]:
        from .rules import RULES

        return RULES

    def validate(self, checkpoint: Checkpoint, path: Location) -> Iterable[Finding | Check]:
        from .rules import resume_findings

        return resume_findings(checkpoint, path) if path.is_dir() else ()

    def on_resume(self, checkpoint: Checkpoint, axis: str, degree: int) -> Literal["fine", "aborts", "changes"]:
        layout = checkpoint.layout
        if axis == "vpp":
            return "changes" if layout.pp != 1 else "fine"
        if axis == "zero":
            return "fine" if layout.zero is None or bool(degree) == bool(layout.zero) else "aborts"
        # The seed generations check no parallel degree, and load wherever the names and shapes still agree.
        is_seed = str(checkpoint.native.get(self.name, {}).get("generation")).startswith("seed")
        if is_seed and axis == "dp" and degree < (layout.dp or 1) and (degree > 1 or layout.pp != 1):
            return "changes"
        return super().on_resume(checkpoint, axis, degree)


def _problem(step: Location) -> str | None:
    """The trainer state is the last file that a rank writes."""
    unfinished = next((rank for rank in _rank_folders(step) if STATE_FILE not in rank.names()), None)
    if unfinished is None:
        return None
    return f"{STATE_FILE} is missing" + ("" if unfinished == step else f" from {unfinished.name}")
