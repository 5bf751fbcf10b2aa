"""LBANN's shared and distributed checkpoints, and its weights-only files."""

from __future__ import annotations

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
    Report,
    Rule,
    Save,
    WriteRequest,
)

from . import folders, rules

GRID_HEIGHT = Option("grid_height", "The rows of LBANN's process grid, as its --trainer_grid_height gives them.", "N")
OMP_THREADS = Option("omp_threads", "The OpenMP threads of each LBANN rank, which all need RNG files.", "N")
NAMES = Option("lbann_names", "The weights' names for LBANN's load_model, without a template: default or keep.", "HOW")
EMBEDDING = Option("lbann_embedding", "With --lbann-names default: an embedding, or none.", "MODULE", multiple=True)


class Lbann(Format):
    name = "lbann"
    summary = "an LBANN shared checkpoint, or the files of its save_model, dump_weights and load_model callbacks"
    # No "native" here: the shared and distributed formats use one tree, and the writer reports what it drops.
    keeps = ("optimizer", "rng")
    native_keys = ("lbann",)
    takes_template = True
    axes = ("dp",)
    options: tuple[Option, ...] = (OMP_THREADS, NAMES, EMBEDDING)
    distributed = False
    unexpected_files = staticmethod(folders.unexpected_files)

    def detect(self, path: Location, request: ReadRequest) -> Match:
        step = folders.step_at(path)
        if step is not None:
            return Match.TRAINER if step.distributed == self.distributed else Match.NO
        # `read` resolves a folder of save_model's, and asks which trainer is meant where there are several.
        is_ours = not self.distributed and (len(folders.trainers(path)) > 1 or folders.saved_models(path))
        return Match.TRAINER if is_ours else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .reading import read_checkpoint

        return read_checkpoint(path, request.facts, request.weights_only)

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        from .changes import with_change

        return with_change(checkpoint, change)

    def mend(self, path: Location, request: MendRequest) -> Changes:
        from .mending import mend

        return mend(path, request)

    def frame(self, path: Location) -> Frame:
        from .mending import frame

        return frame(path)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .writing import output_files

        return output_files(checkpoint, request, self.distributed, request.options.get(GRID_HEIGHT.name))

    def saves(self, folder: Location) -> list[Save]:
        found = folders.trainers(folder)
        return found[0].saves() if len(found) == 1 else []

    def translate(self, checkpoint: Checkpoint, naming: str, report: Report) -> Checkpoint | None:
        if naming != "torch" or checkpoint.naming != "lbann":
            return None
        from .torch_names import translate_to_torch

        return translate_to_torch(checkpoint, report)

    def rules(self) -> Iterable[Rule]:
        return () if self.distributed else rules.ALL

    def on_resume(self, checkpoint: Checkpoint, axis: str, degree: int) -> Literal["fine", "aborts", "changes"]:
        ranks = checkpoint.layout.dp
        if axis != "dp" or ranks in (None, degree):
            return "fine"
        # With fewer ranks LBANN keeps the old sample stride. With more, it aborts on missing RNG files.
        return "changes" if degree < (ranks or 0) and not self.distributed else "aborts"


class LbannDistributed(Lbann):
    name = "lbann-distributed"
    summary = "an LBANN distributed checkpoint, with a folder for each rank"
    options = (GRID_HEIGHT, OMP_THREADS)
    distributed = True
