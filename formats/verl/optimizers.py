"""The optimizer of each rank. FSDP2 has an entry for each parameter, and FSDP1 a flat one for each wrapped unit."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Location,
    ReadRequest,
    RefusedError,
    Replicas,
    Tensor,
    concat,
    expect,
    faults,
    shorten,
    zeros,
)

from ..codecs.pickles.numpy_values import count
from ..dcp.container import Contents, Sharded, comparable
from ..dcp.dtensor_writing import Cutter
from ..dcp.dtensors import add_entry, with_pieces
from ..torch.naming import LORA_PART, name_entries
from ..torch.optimizers import describe, read_optimizer
from .folders import NATIVE

_STATE_DICT = {"state": {int: {str: object}}, "param_groups": [{"params": [int]}]}
_LAYERS = (r".*?\b(layers?|blocks?|h)\.[0-9]+(?=\.)", r".*?\.[0-9]+(?=\.[^.]+\.)")
"""A layer by the usual names of its list, or as any numbered module that holds others."""
_State = dict[int, dict[str, Any]]
_Units = dict[int, list[str]]
"""The weights of each entry, by its index."""


def add_optimizer(
    checkpoint: Checkpoint, ranks: Sequence[tuple[Location, Any]], shards: int, request: ReadRequest
) -> None:
    """`shards` is the number of ranks that share one copy of the state."""
    native, first = checkpoint.native[NATIVE], ranks[0][1]
    for file, tree in ranks:
        expect(tree, _STATE_DICT, "the optimizer", file)
    states = [with_pieces(tree["state"], rank, file, []) for rank, (file, tree) in enumerate(ranks)]
    _require_one_step(checkpoint, ranks)
    indices = [index for group in first["param_groups"] for index in group["params"]]
    is_flat = not any(isinstance(value, Sharded) for slots in states[0].values() for value in slots.values())
    is_flat = is_flat and native["settings"].get("FSDP_version") != 2
    state, copies = _joined(states, shards if is_flat else None, ranks[0][0].parent)
    if stray := state.keys() - set(indices):
        raise faults.MALFORMED.error(f"no group lists the entry {shorten(sorted(stray))}", file=ranks[0][0])
    optimizer = read_optimizer({**first, "state": state})
    checkpoint.optimizers = [optimizer]
    whole = set(native["whole"]) if native["pattern"] else set()
    names = [name for name in checkpoint.weights if name not in whole]
    by_parameter = is_flat and _parameter_units(names, indices, state, checkpoint.weights, 1)
    if not is_flat:
        units = _parameter_units(names, indices, state, checkpoint.weights, None)
    else:
        wrapped = (_fit(found, indices, state, checkpoint.weights, shards) for found in _wrappings(names))
        units = next(filter(None, wrapped), {})
        # With use_orig_params each rank has a part of each parameter, of a length that the files do not explain.
        is_even = all(len({_length(each.get(index, {})) for each in states}) == 1 for index in state)
        if by_parameter and (len(indices) == len(names) or not (units and is_even)):
            units = by_parameter
            native["uncut"] = "it was saved with use_orig_params, whose cuts depend on settings that are not stored"
    if units and (is_flat or len(optimizer.groups) == 1):
        _name(checkpoint, units, state, first["param_groups"], is_flat)
    else:
        if is_flat:
            optimizer.named_by = native["uncut"] = "FSDP1's flat entries fit no wrap policy that ckpttool knows"
        else:
            name_entries(checkpoint, request, by_script=False)
        units = {index: [name] for index, name in zip(indices, optimizer.params, strict=True)}
    for (index, slot), boxes in copies.items():
        checkpoint.replicas += [Replicas(f"optim/{units[index][0]}/{slot}", box) for box in boxes]
    native["optimizer"] = {
        "is flat": is_flat,
        "groups": [group["params"] for group in first["param_groups"]],
        "units": [[index, units[index]] for index in state],
        "other": {key: value for key, value in first.items() if key not in _STATE_DICT},
    }


def _require_one_step(checkpoint: Checkpoint, ranks: Sequence[tuple[Location, Any]]) -> None:
    steps = [next((count(slots.get("step")) for slots in tree["state"].values()), None) for _, tree in ranks]
    for (file, tree), step in zip(ranks, steps, strict=True):
        if None not in (step, steps[0]) and step != steps[0]:
            message = f"its optimizer is at step {step}, and rank 0's at {steps[0]}"
            checkpoint.findings.append(faults.STEP_MISMATCH.finding(message, file=file))
        elif comparable(tree["param_groups"]) != comparable(ranks[0][1]["param_groups"]):
            checkpoint.findings.append(faults.STEP_MISMATCH.finding("its groups are not rank 0's", file=file))


def _is_cut(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _length(slots: Mapping[str, Any]) -> int:
    return next((value.numel for value in slots.values() if _is_cut(value)), 0)


def _joined(
    states: Sequence[_State], shards: int | None, folder: Location
) -> tuple[_State, dict[tuple[int, str], list[list[tuple[str, Tensor]]]]]:
    """Whole slots, and their replicas. With `shards`, they are flat slices that lie end to end."""
    joined: _State = {}
    copies = {}
    for index in sorted({index for state in states for index in state}):
        slots = joined[index] = {}
        for slot in dict.fromkeys(slot for state in states for slot in state.get(index, {})):
            found = {rank: state[index][slot] for rank, state in enumerate(states) if slot in state.get(index, {})}
            first, key, contents = next(iter(found.values())), f"optim/#{index}/{slot}", Contents()
            if shards and _is_cut(first):
                if not all(isinstance(v, Tensor) and (v.dtype, v.ndim) == (first.dtype, 1) for v in found.values()):
                    raise faults.SHARDS_DO_NOT_TILE.error("its slices are not all flat", file=folder, tensor=key)
                own = [rank for rank in range(shards) if rank in found]
                same = [
                    [(f"rank {r}", found[r]) for r in range(rank, len(states), shards) if r in found] for rank in own
                ]
                if len(found) != sum(map(len, same)) or any(t.shape != box[0][1].shape for box in same for _, t in box):
                    raise faults.SHARDS_DO_NOT_TILE.error("its replicas differ in length", file=folder, tensor=key)
                slots[slot] = concat([found[rank] for rank in own], 0)
                copies[index, slot] = [box for box in same if box[1:]]
            elif isinstance(first, Sharded) or _is_cut(first):
                add_entry(contents, key, list(found.items()), folder)
                slots[slot] = contents.entries[key]
                copies[index, slot] = [[(f"rank {p.rank}", p.tensor) for p in b] for b in contents.copies.get(key, [])]
            else:
                slots[slot] = first
    return joined, copies


def _wrappings(names: list[str]) -> Iterator[list[list[str]]]:
    """The units of verl's wrap policies, in the optimizer's order: layers and LoRA's modules, or no wrapping."""
    for pattern in _LAYERS:
        units: dict[str, list[str]] = {"": []}
        for name in names:
            layer = match[0] if (match := re.match(pattern, name)) else ""
            units.setdefault(layer, [])
            units.setdefault(name if LORA_PART.search(name) else layer, []).append(name)
        yield [unit for unit in units.values() if unit]
    yield [names]


def _parameter_units(
    names: list[str], indices: list[int], state: _State, weights: Mapping[str, Tensor], shards: int | None
) -> _Units:
    return _fit([[name] for name in names], indices, state, weights, shards)


def _fit(
    units: list[list[str]], indices: list[int], state: _State, weights: Mapping[str, Tensor], shards: int | None
) -> _Units:
    """The units by index, if every slot has its unit's shape or, with `shards`, its padded length."""
    if len(units) != len(indices):
        # The frozen base is left out of the optimizer, or of the saved weights.
        units = [unit for unit in units if all(map(LORA_PART.search, unit))]
        indices = [index for index in indices if index in state]
    if len(units) != len(indices):
        return {}
    found = dict(zip(indices, units, strict=True))
    for index, slots in state.items():
        size = sum(weights[name].numel for name in found[index])
        shape = (size + -size % shards,) if shards else weights[found[index][0]].shape
        if any(_is_cut(value) and value.shape != shape for value in slots.values()):
            return {}
    return found


def _name(checkpoint: Checkpoint, units: _Units, state: _State, groups: Sequence[Any], is_flat: bool) -> None:
    optimizer, weights = checkpoint.optimizers[0], checkpoint.weights
    optimizer.state = {}
    for index, slots in state.items():
        start = 0
        for name in units[index]:
            stop = start + weights[name].numel
            optimizer.state[name] = {
                slot: value.narrow(0, start, stop).reshape(*weights[name].shape)
                if is_flat and _is_cut(value)
                else copy(value)
                for slot, value in slots.items()
            }
            start = stop
    # verl gives the optimizer LoRA's frozen base too.
    is_lora = any(map(LORA_PART.search, weights))
    order = {name: place for place, name in enumerate(weights)}
    for number, group in enumerate(groups):
        names = (name for index in group["params"] for name in units.get(index, ()))
        trained = [name for name in names if name in optimizer.state or not is_lora or LORA_PART.search(name)]
        optimizer.groups[number] = Group(sorted(trained, key=order.__getitem__), optimizer.groups[number].settings)
    optimizer.named_by = "the order of the state dict" + (", within each module that FSDP1 wrapped" if is_flat else "")
    describe(optimizer)


def optimizer_trees(checkpoint: Checkpoint, cutter: Cutter) -> list[dict[str, Any]]:
    """Each rank's state dict."""
    native, optimizer = checkpoint.native[NATIVE], checkpoint.optimizers[0]
    if why := native.get("uncut"):
        raise RefusedError(f"the optimizer cannot be cut anew: {why}", remedy="Pass --weights-only to leave it out.")
    stored, shards = native["optimizer"], cutter.mesh[-1]
    if checkpoint.is_edited and set(optimizer.state) != {name for _, names in stored["units"] for name in names}:
        if stored["is flat"]:
            message = "the edit changes which parameters FSDP1 flattens together, and that is up to the wrap policy"
            raise RefusedError(message, remedy="Pass --to hf, and start a run from that model.")
        indices = {name: index for index, name in enumerate(optimizer.params)}
        units = [(index, [name]) for name, index in indices.items() if name in optimizer.state]
        stored = {**stored, "units": units, "groups": [[indices[n] for n in g.params] for g in optimizer.groups]}
    states: list[_State] = [{} for _ in range(cutter.world)]
    for index, names in stored["units"]:
        for slot, first in optimizer.state[names[0]].items():
            if not _is_cut(first):
                parts = [copy(first)] * cutter.world
            elif stored["is flat"]:
                values = [optimizer.state[name][slot] for name in names]
                padding = zeros(first.dtype, (-sum(value.numel for value in values) % shards,))
                flat = concat([value.reshape(value.numel) for value in (*values, padding) if value.numel], 0)
                parts = list(flat.chunk(shards, 0)) * (cutter.world // shards)
            else:
                parts = cutter.cut(first)
            for state, part in zip(states, parts, strict=True):
                state.setdefault(index, {})[slot] = part
    groups = [{**g.settings, "params": params} for g, params in zip(optimizer.groups, stored["groups"], strict=True)]
    return [{"state": state, "param_groups": groups, **stored["other"]} for state in states]
