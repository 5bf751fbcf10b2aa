"""Hugging Face model folders."""

from __future__ import annotations

from collections.abc import Iterable

from ckpttool.adapter import (
    Checkpoint,
    Finding,
    Format,
    Location,
    Match,
    OutputFile,
    ReadRequest,
    RefusedError,
    Rule,
    WriteRequest,
)
from ckpttool.architectures import MODEL_FILES

from ..codecs.model_folder import ADAPTER_FILES, MAX_SHARD_SIZE, WEIGHT_FILES, WEIGHT_PATTERNS


class HuggingFace(Format):
    name = "hf"
    summary = "a Hugging Face model folder, single or sharded, with its config and tokenizer"
    state = "never"
    keeps = ("files",)
    naming = "hf"
    is_model_folder = True
    options = (MAX_SHARD_SIZE, WEIGHT_FILES)
    member_patterns = (*WEIGHT_PATTERNS, *ADAPTER_FILES, *MODEL_FILES)

    def detect(self, path: Location, request: ReadRequest) -> Match:
        if any(path.glob(pattern) for pattern in (*WEIGHT_PATTERNS, *ADAPTER_FILES)):
            return Match.MODEL
        return Match.WEAK if "config.json" in path.names() else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .folder import read_folder

        return read_folder(path, request)

    def rules(self) -> Iterable[Rule]:
        from .proof import LIVE_ADAPTER

        return [LIVE_ADAPTER]

    def validate(self, checkpoint: Checkpoint, path: Location) -> Iterable[Finding]:
        from .proof import adapter_findings
        from .writing import is_adapter

        return adapter_findings(checkpoint) if is_adapter(checkpoint) else ()

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .proof import adapter_findings, require_loadable
        from .writing import is_adapter, model_config, model_files

        if not is_adapter(checkpoint):
            require_loadable(checkpoint, model_config(checkpoint, request.report), request)
        elif finding := next(adapter_findings(checkpoint), None):
            raise RefusedError(finding.message, remedy=finding.remedy)
        return model_files(checkpoint, request)
