"""Megatron-LM's two checkpoint formats: a torch file per model-parallel rank, and `torch_dist`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

from ckpttool.adapter import (
    Change,
    Checkpoint,
    Finding,
    Format,
    Frame,
    Layout,
    Location,
    Match,
    Option,
    OutputFile,
    ReadRequest,
    Rule,
    WriteRequest,
)

from . import folders, rules


class _Megatron(Format):
    keeps = ("optimizer", "masters", "scheduler", "rng")
    native_keys = ("megatron",)
    axes = ("dp", "tp", "pp", "vpp", "ep", "zero")
    naming = "megatron"
    options = (
        Option("transformer_impl", "Megatron's layer names: local, transformer_engine or legacy (pre-core).", "NAME"),
        Option("make_vocab_size_divisible_by", "Megatron's flag (default: the source's, or 128).", "N"),
        Option("first_stage_layers", "Megatron's --decoder-first-pipeline-num-layers.", "N"),
        Option("last_stage_layers", "Megatron's --decoder-last-pipeline-num-layers.", "N"),
    )
    saves = staticmethod(folders.saves)
    unexpected_files = staticmethod(folders.unexpected_files)

    def written_layout(self, asked: Layout) -> Layout:
        return asked._replace(zero=asked.zero and 1)

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        from .changes import with_change

        return with_change(checkpoint, change)

    def prepare(self, checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
        from .preparing import prepare_checkpoint

        return prepare_checkpoint(checkpoint, request, self.name)

    def frame(self, path: Location) -> Frame:
        if not (match := re.fullmatch(folders.SAVE_FOLDER, path.name)):
            return super().frame(path)
        text = str(int(match[1])) if match[1] else folders.RELEASE
        return Frame(path.parent, [path], {path.parent / folders.TRACKER: text.encode()})

    def rules(self) -> Iterable[Rule]:
        return rules.ALL

    def validate(self, checkpoint: Checkpoint, path: Location) -> Iterable[Finding]:
        return rules.findings(checkpoint, path)


class Megatron(_Megatron):
    name = "megatron"
    summary = "Megatron-LM's `torch` format: one file for each TP, PP and EP rank"

    def detect(self, path: Location, request: ReadRequest) -> Match:
        return Match.ENGINE if path.matches(folders.RANK_FOLDER) else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .rank_reading import read_ranks

        return read_ranks(path, request)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .rank_writing import rank_files

        return rank_files(checkpoint, request)

    def on_resume(self, checkpoint: Checkpoint, axis: str, degree: int) -> Literal["fine", "aborts", "changes"]:
        return "fine" if axis == "dp" else "aborts"


class MegatronDist(_Megatron):
    name = "megatron-dist"
    summary = "Megatron-LM's `torch_dist` format, which Megatron loads into any layout"

    def detect(self, path: Location, request: ReadRequest) -> Match:
        return Match.ENGINE if folders.is_distributed(path) else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .dist_reading import read_distributed

        return read_distributed(path, request)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .dist_writing import distributed_files

        return distributed_files(checkpoint, request)

    def on_resume(self, checkpoint: Checkpoint, axis: str, degree: int) -> Literal["fine", "aborts", "changes"]:
        tied_to_layout = checkpoint.variant in ("dp_reshardable", "dp_zero_gather_scatter")
        return "aborts" if axis != "dp" and checkpoint.optimizers and (tied_to_layout or axis == "zero") else "fine"
