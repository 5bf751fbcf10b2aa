"""FSDP's sharded state dicts, which accelerate saves as one DCP folder for the model and one for the optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import Checkpoint, Location, OutputFile, ReadRequest, Tensor, WriteRequest, faults

from ..torch.state_dicts import add_weights, named_tensors


def read_weights(folder: Location, checkpoint: Checkpoint, request: ReadRequest) -> None:
    add_weights(checkpoint, named_tensors(_read(folder, "model", checkpoint, request)), folder)


def read_optimizer_tree(folder: Location, checkpoint: Checkpoint, request: ReadRequest) -> dict[str, Any]:
    # DCP stores nothing for an empty state.
    return {"state": {}, **_read(folder, "optimizer", checkpoint, request)}


def _read(folder: Location, key: str, checkpoint: Checkpoint, request: ReadRequest) -> dict[str, Any]:
    from ..dcp.container import read_folder

    contents = read_folder(folder, request.metadata_only).into(checkpoint)
    if checkpoint.layout.dp not in (None, contents.ranks):
        message = f"it was saved by {contents.ranks} ranks, and the model by {checkpoint.layout.dp}"
        checkpoint.findings.append(faults.LAYOUT_MISMATCH.finding(message, file=folder))
    checkpoint.layout = checkpoint.layout._replace(dp=contents.ranks)
    tree = contents.tree().get(key)
    if not isinstance(tree, dict):
        raise faults.MALFORMED.error(f"expected keys that start with `{key}.`", file=folder)
    return tree


def model_files(weights: Mapping[str, Tensor], folder: str, request: WriteRequest) -> list[OutputFile]:
    return _files({"model": _cut(weights, request)}, folder, request)


def optimizer_files(tree: Mapping[str, Any], folder: str, request: WriteRequest) -> list[OutputFile]:
    state = {key: _cut(slots, request) for key, slots in tree["state"].items()}
    return _files({"optimizer": {**tree, "state": state}}, folder, request)


def _cut(entries: Mapping[str, Any], request: WriteRequest) -> dict[str, Any]:
    from ..dcp.container import by_rows

    ranks = request.layout.dp or 1
    return {key: by_rows(value, ranks) if isinstance(value, Tensor) else value for key, value in entries.items()}


def _files(tree: dict[str, Any], folder: str, request: WriteRequest) -> list[OutputFile]:
    from ..dcp.container import flatten, write_folder

    entries, paths = flatten(tree)
    return write_folder(entries, request, paths=paths, folder=folder, ranks=request.layout.dp or 1)
