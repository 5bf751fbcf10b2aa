"""BigDL's training snapshots (Java serialization) and saved models (protobuf)."""

from __future__ import annotations

from collections.abc import Iterable

from ckpttool.adapter import (
    Change,
    Check,
    Checkpoint,
    Format,
    Location,
    Match,
    Option,
    OutputFile,
    ReadRequest,
    Report,
    Rule,
    WriteRequest,
)

from . import files, rules

WEIGHT_FILE = Option(
    "bigdl_weights", "The weight file beside a BigDL protobuf model, where several fit it.", "NAME", when="read"
)


class BigDl(Format):
    name = "bigdl"
    summary = "a BigDL training snapshot (model.N) or saved model (protobuf); written into a --template"
    extensions = (files.EXTENSION,)
    takes_template = True
    options = (WEIGHT_FILE,)
    # Globs cannot tell model.7 from model.7.pt, so `unexpected_files` judges more strictly.
    member_patterns = ("model.*", "state.*", "optimMethod-*", "*.bigdl", ".*.crc")
    saves = staticmethod(files.saves)
    unexpected_files = staticmethod(files.unexpected_files)

    def detect(self, path: Location, request: ReadRequest) -> Match:
        if path.is_file():
            return Match.MODEL if files.encoding_of(path) else Match.NO
        return Match.MODEL if files.saved_models(path) else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .reading import read_checkpoint

        return read_checkpoint(path, request.options.get(WEIGHT_FILE.name), request.weights_only)

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        from .changes import with_change

        return with_change(checkpoint, change)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .writing import output_files

        return output_files(checkpoint, request)

    def translate(self, checkpoint: Checkpoint, naming: str, report: Report) -> Checkpoint | None:
        if naming != "torch" or checkpoint.naming != self.name:
            return None
        from .torch_names import translate_to_torch

        return translate_to_torch(checkpoint, report)

    def integrity(self, checkpoint: Checkpoint) -> Iterable[Check]:
        from .reading import BigDlCheckpoint

        return checkpoint.checks if isinstance(checkpoint, BigDlCheckpoint) else ()

    def rules(self) -> Iterable[Rule]:
        return rules.ALL
