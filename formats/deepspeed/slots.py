"""The slots of parameters that share one flat buffer, which has a single step and a single dtype for each slot."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any

from ckpttool.adapter import RefusedError, Tensor, cast, dtypes, has_shape_of, require_scalar, shorten, zeros

from ..codecs.pickles.numpy_values import number
from .sharded import Buffer
from .target import Target


def _best_copy(name: str, target: Target) -> Tensor:
    weight, master = target.checkpoint.weights[name], target.optimizer.state.get(name, {}).get("master")
    return master if master and has_shape_of(master, weight) else weight


def master_of(name: str, target: Target) -> Tensor:
    return cast(_best_copy(name, target), dtypes.FLOAT32, name)


def flat_partitions(buffer: Buffer, target: Target) -> tuple[dict[str, Any], dict[str, list[Tensor]]]:
    """The scalars, and each rank's partition of each other slot."""
    scalars, tensors = flat_slots(list(buffer.shapes), target)
    # Widening loses nothing, so it is done once for each partition, not for each rank's share of each weight.
    copies = {name: _best_copy(name, target) for name in buffer.shapes}
    if {tensor.dtype for tensor in copies.values()} in ({dtypes.BFLOAT16}, {dtypes.FLOAT16}):
        tensors["master"] = copies
    partitions = {slot: buffer.split(by_name) for slot, by_name in tensors.items()}
    partitions["master"] = [cast(part, dtypes.FLOAT32, "the master weights") for part in partitions["master"]]
    return scalars, partitions


def flat_slots(names: Sequence[str], target: Target) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    """The scalars, and the tensors by slot and parameter. `master` is always among the latter."""
    weights, report = target.checkpoint.weights, target.request.report
    entries = {name: target.optimizer.state.get(name, {}) for name in names}
    scalars: dict[str, Any] = {}
    tensors = {"master": {name: master_of(name, target) for name in names}}
    for slot in dict.fromkeys(slot for entry in entries.values() for slot in entry if slot != "master"):
        values = {name: entry[slot] for name, entry in entries.items() if slot in entry}
        if slot != "step" and all(has_shape_of(value, weights[name]) for name, value in values.items()):
            types = {value.dtype for value in values.values()}
            dtype = types.pop() if len(types) == 1 else dtypes.FLOAT32
            if lacking := [name for name in names if name not in values]:
                report.add("made up", f"zero {slot} for {shorten(lacking)}, which had no gradient yet")
            tensors[slot] = {
                name: cast(values[name], dtype, name) if name in values else zeros(dtype, weights[name].shape)
                for name in names
            }
        else:
            scalars[slot] = _one_scalar(slot, values, target)
    return scalars, tensors


def _one_scalar(slot: str, values: dict[str, Any], target: Target) -> Any:
    for name, value in values.items():
        if isinstance(value, Tensor) and value.numel != 1:
            message = f"its optimizer slot {slot} has shape {list(value.shape)}, so ZeRO cannot flatten it"
            raise RefusedError(message, tensor=name, remedy="Pass --zero 0, or --weights-only.")
        require_scalar(name, slot, value)
    distinct = {number(value): value for value in {id(value): value for value in values.values()}.values()}
    if len(distinct) > 1:
        listed = shorten(sorted(map(str, distinct)))
        target.request.report.lose(
            f"a flat buffer has one {slot}, but its parameters have {listed}; the highest is kept"
        )
    # torch counts steps in place, so buffers must not share the tensor.
    return copy(distinct[max(distinct, key=lambda value: value or 0)])
