"""Hugging Face model folders."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ckpttool.adapter import (
    Changes,
    Checkpoint,
    Finding,
    Format,
    Location,
    Match,
    MendRequest,
    OutputFile,
    ReadRequest,
    RefusedError,
    Rule,
    WriteRequest,
)
from ckpttool.architectures import MODEL_FILES

from ..codecs.model_folder import (
    ADAPTER_FILES,
    DIFFUSERS_PATTERNS,
    MAX_SHARD_SIZE,
    MODULE_LIST,
    PIPELINE_INDEX,
    WEIGHT_FILES,
    WEIGHT_PATTERNS,
    components,
    named_adapters,
)
from ..codecs.parts import PART

_WEIGHTS = (*WEIGHT_PATTERNS, *ADAPTER_FILES, *DIFFUSERS_PATTERNS, PIPELINE_INDEX)


class HuggingFace(Format):
    name = "hf"
    summary = "a Hugging Face model folder, pipeline or adapter, with its config and tokenizer"
    state = "never"
    keeps = ("files", "parts")
    naming = "hf"
    is_model_folder = True
    options = (MAX_SHARD_SIZE, WEIGHT_FILES, PART)
    member_patterns = (*_WEIGHTS, *MODEL_FILES)

    def detect(self, path: Location, request: ReadRequest) -> Match:
        names = path.names()
        if any(map(path.glob, (*_WEIGHTS, MODULE_LIST))):
            return Match.MODEL
        if "config.json" in names:
            return Match.WEAK
        # Numbered sub-folders may be the saves of a run.
        is_few = len(names) < 12 and not re.search("(?<!encoder_)(?<!tokenizer_)[0-9]", " ".join(names))
        has_parts = ((is_few or "README.md" in names) and named_adapters(path)) or (is_few and components(path))
        return Match.WEAK if has_parts else Match.NO

    def unexpected_files(self, folder: Location) -> list[str]:
        from .adapted import is_own_adapter
        from .parts import without_parts

        return [n for n in without_parts(folder, super().unexpected_files(folder)) if not is_own_adapter(folder / n)]

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .parts import read_folder

        return read_folder(path, request)

    def rules(self) -> Iterable[Rule]:
        from .proof import LIVE_ADAPTER

        return [LIVE_ADAPTER]

    def validate(self, checkpoint: Checkpoint, path: Location) -> Iterable[Finding]:
        from .proof import adapter_findings, config_findings
        from .writing import is_adapter

        return adapter_findings(checkpoint) if is_adapter(checkpoint) else config_findings(path)

    def mend(self, path: Location, request: MendRequest) -> Changes:
        from .mending import mend_indexes

        return mend_indexes(path, request)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .adapted import holds_base, split_adapter
        from .proof import adapter_findings, require_loadable
        from .writing import is_adapter, is_lora_file, model_config, model_files

        if is_lora_file(checkpoint) or (checkpoint.parts and not checkpoint.weights):
            return model_files(checkpoint, request)
        checkpoint, adapter = split_adapter(checkpoint, request) if holds_base(checkpoint) else (checkpoint, [])
        if not is_adapter(checkpoint):
            require_loadable(checkpoint, model_config(checkpoint, request.report), request)
        elif finding := next(adapter_findings(checkpoint), None):
            raise RefusedError(finding.message, remedy=finding.remedy)
        return [*adapter, *model_files(checkpoint, request)]
