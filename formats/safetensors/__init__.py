"""Single safetensors files: plain weights, or a whole checkpoint in the flat form."""

from __future__ import annotations

import json
import re

from ckpttool.adapter import (
    Checkpoint,
    Format,
    Location,
    Match,
    OutputFile,
    ReadRequest,
    WriteRequest,
    faults,
    tree_json,
)

from ..codecs.magic import is_safetensors_file

DCP_RANK_FILES = "shard-[0-9]*-model-*.safetensors"


class Safetensors(Format):
    name = "safetensors"
    summary = "one safetensors file; with --with-state, the training state too"
    extensions = (".safetensors",)
    state = "on request"
    keeps = ("optimizer", "scheduler", "rng", "extras", "files", "native")
    is_container = True

    def detect(self, path: Location, request: ReadRequest) -> Match:
        return Match.CONTAINER if is_safetensors_file(path) or path.glob(DCP_RANK_FILES) else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from ..codecs.flat import METADATA_KEY, unflatten
        from ..codecs.rank_files import shard_findings
        from . import dcp_shards
        from .container import load

        if path.glob(DCP_RANK_FILES):
            return dcp_shards.read_folder(path, request)
        tensors, metadata = load(path.open())
        description = metadata.pop(METADATA_KEY, None)
        if description is None:
            dcp_shards.require_whole_tensors(path, metadata)
        metadata.pop(dcp_shards.MARK, None)
        checkpoint = unflatten(tensors, None if description is None else tree_json.parse(description), path)
        checkpoint.findings += shard_findings(metadata, path)
        if re.search(r"-[0-9]+-of-0*([2-9]|[1-9][0-9]+)\.", path.name):
            remedy = "Open the folder with its index."
            checkpoint.findings.append(faults.ONE_RANK.finding("it is one shard of a model", file=path, remedy=remedy))
        if metadata not in ({}, {"format": "pt"}):
            checkpoint.native[self.name] = metadata
        return checkpoint

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from ..codecs.flat import METADATA_KEY, flatten
        from .container import save

        tensors, description = flatten(checkpoint, request.with_state)
        metadata = {
            **checkpoint.native.get(self.name, {}),
            METADATA_KEY: json.dumps(description, separators=(",", ":")),
        }
        return [OutputFile("", save(tensors, metadata))]
