"""The FSDP checkpoints of verl."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from ckpttool.adapter import (
    Change,
    Checkpoint,
    Format,
    Frame,
    Location,
    Match,
    Option,
    OutputFile,
    ReadRequest,
    Rule,
    Save,
    WriteRequest,
)

from ..codecs.parts import PART
from ..torch import KEEP_CALLS
from . import folders

OPTIMIZER_BEHIND = Rule(
    "verl-optimizer-behind",
    "warning",
    "The optimizer has made fewer updates than the scheduler has steps.",
    "verl skips an update whose gradients are not finite. If the log shows none, the files are from different saves.",
)


class Verl(Format):
    name = folders.NATIVE
    summary = "verl's FSDP checkpoints: actor and critic, FSDP1, FSDP2, HSDP and LoRA"
    keeps = ("optimizer", "scheduler", "rng", "extras", "files")
    axes = ("dp",)
    loads = "live"
    options = (
        PART,
        Option("fsdp_size", "verl's fsdp_size in the resumed run; -1 shards over all (default: the source's).", "N"),
        KEEP_CALLS,
    )
    member_patterns = folders.MODEL_ENTRIES

    def detect(self, path: Location, request: ReadRequest) -> Match:
        return Match.ENGINE if folders.is_model(path) or folders.roles_in(path) else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .reading import read_checkpoint

        return read_checkpoint(path, request)

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        from .changes import with_change

        return with_change(checkpoint, change)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .writing import checkpoint_files

        return checkpoint_files(checkpoint, request)

    def saves(self, folder: Location) -> list[Save]:
        return folders.saves(folder)

    def unexpected_files(self, folder: Location) -> list[str]:
        return folders.unexpected_files(folder)

    def frame(self, path: Location) -> Frame:
        if (step := folders.number_of(path)) is None:
            return super().frame(path)
        return Frame(path.parent, [path], {path.parent / folders.TRACKER: str(step).encode()})

    def rules(self) -> Iterable[Rule]:
        return [OPTIMIZER_BEHIND]

    def on_resume(self, checkpoint: Checkpoint, axis: str, degree: int) -> Literal["fine", "aborts", "changes"]:
        return "aborts"
