"""The `.h5` layout of Keras 2, in which attributes list the names of layers and weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

from ckpttool.adapter import Checkpoint, ReadRequest, item, tree_json

from ..hdf5.container import Contents
from . import LEGACY_MARKS, LEGACY_OPTIMIZER, VARIABLE_MISSING
from .optimizers import OptimizerSpec, add_optimizer

_OPTIMIZER = "optimizer_weights/"


def is_legacy(contents: Contents) -> bool:
    return bool(contents.attributes[""].keys() & LEGACY_MARKS)


def _list_attribute(attributes: Mapping[str, Any], key: str) -> list[str]:
    """A list attribute. Keras splits a long list into numbered attributes, and stores an empty one as floats."""
    keys = [key] if key in attributes else takewhile(attributes.__contains__, (f"{key}{n}" for n in count()))
    return [name for part in keys if isinstance(attributes[part], list) for name in attributes[part]]


def read_legacy(contents: Contents, checkpoint: Checkpoint, file: object, request: ReadRequest) -> None:
    tensors, attributes = contents.tensors, contents.attributes
    top = "model_weights" if "model_weights" in attributes else ""

    def members(group: str) -> dict[str, str]:
        if group not in attributes:
            raise VARIABLE_MISSING.error("the file lists this layer, but lacks it", file=file, tensor=group)
        paths = {f"{group}/{name}": name for name in _list_attribute(attributes[group], "weight_names")}
        if absent := [path for path in paths if path not in tensors]:
            raise VARIABLE_MISSING.error("the file lists this variable, but lacks it", file=file, tensor=absent[0])
        return paths

    live_names: dict[str, str] = {}
    for layer in _list_attribute(attributes[top], "layer_names"):
        live_names |= members(f"{top}/{layer}".lstrip("/"))
    for path in tensors:
        if not path.startswith(_OPTIMIZER):
            live_names.setdefault(path, path.partition("top_level_model_weights/")[2] or path)
    checkpoint.weights = {path: tensors[path] for path in live_names}
    documents = {key: tree_json.parse(text) for key, text in attributes[""].items() if key.endswith("_config")}
    checkpoint.native["keras"] = documents
    checkpoint.details["Keras version"] = attributes[""].get("keras_version")
    if _OPTIMIZER[:-1] not in attributes:
        return
    variables = members(_OPTIMIZER[:-1])
    serialized = (documents.get("training_config") or {}).get("optimizer_config")
    spec = OptimizerSpec.of(serialized, next(iter(variables.values()), "").partition("/")[0], request.facts)
    owners: dict[str, str | None] = {}
    for path, name in live_names.items():
        owners[_normalize_name(name)] = None if _normalize_name(name) in owners else path
    state: dict[str, dict[str, Any]] = {}
    scalars = {}
    for path, name in variables.items():
        owner, slot = _slot_of(_normalize_name(name), owners, spec.slot_names)
        if owner is None and not tensors[path].ndim:
            scalars[re.split("[/:]", name.removesuffix(":0"))[-1]] = tensors[path]
        else:
            state.setdefault(owner or f"#{len(state)}", {})[slot] = tensors[path]
    iterations = next((scalars[key] for key in ("iteration", "iterations", "iter") if key in scalars), None)
    add_optimizer(
        checkpoint,
        spec,
        state,
        params=list(state) or [path for path in live_names if "/moving_" not in path],
        iterations=iterations,
        rate=scalars.get("learning_rate"),
        named_by="the names of the optimizer's variables",
    )
    for key in scalars.keys() & {"dynamic_scale", "current_loss_scale"}:
        checkpoint.trainer.loss_scale = item(scalars[key])
    if state:
        checkpoint.findings.append(LEGACY_OPTIMIZER.finding(LEGACY_OPTIMIZER.summary.rstrip("."), file=file))


def _normalize_name(name: str) -> str:
    return name.removesuffix(":0").replace("/", "_")


def _slot_of(name: str, owners: Mapping[str, str | None], slots: Mapping[str, str]) -> tuple[str | None, str]:
    """The weight and slot of a variable named `<optimizer>_<weight>_<slot>`. Keras 2.11 on puts the slot first."""
    for match in re.finditer("_", name):
        rest = name[match.end() :]
        for theirs in sorted(slots, key=len, reverse=True):
            for weight in (rest.removesuffix(f"_{theirs}"), rest.removeprefix(f"{theirs}_")):
                if weight != rest and owners.get(weight):
                    return owners[weight], slots[theirs]
    return None, "value"
