"""One optimizer from those of several tensor- or expert-parallel ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Location,
    Optimizer,
    Tensor,
    faults,
    has_shape_of,
    walk,
)

from ..torch.optimizers import describe, with_entries_renamed
from . import rules
from .partitions import Shape


def with_names(optimizer: Optimizer, names: Sequence[str]) -> Optimizer:
    """The optimizer with its entries, in the order of its groups, called `names`."""
    new = dict(zip(optimizer.params, names, strict=True))
    return with_entries_renamed(Optimizer(groups=optimizer.groups, state=optimizer.state), new)


def require_one_save(optimizers: Sequence[Optimizer], paths: Sequence[Location]) -> None:
    def summary(optimizer: Optimizer) -> Any:
        describe(copy := replace(optimizer, rule={}))
        return copy.step, [group.params for group in optimizer.groups]

    step, groups = summary(optimizers[0])
    for optimizer, path in zip(optimizers[1:], paths[1:], strict=True):
        own_step, own_groups = summary(optimizer)
        if own_groups != groups:
            raise faults.LAYOUT_MISMATCH.error(f"its optimizer's groups are not those of {paths[0].name}", file=path)
        if own_step != step:
            message = f"its optimizer is at step {own_step}, but that of {paths[0].name} is at {step}"
            raise faults.STEP_MISMATCH.error(f"{message}: the ranks are from different steps", file=path)


def named_like(first: Optimizer, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """Every rank lists its parameters in one order."""
    return [with_names(optimizer, first.params) if optimizer.unnamed else optimizer for optimizer in optimizers]


def is_divisible(optimizer: Optimizer, shapes: Mapping[str, Shape]) -> bool:
    """Whether each slot belongs to a named parameter, and is a scalar or has one value for each of its elements."""
    return all(name in shapes for name in (*optimizer.params, *optimizer.state)) and all(
        node.numel == 1 or (len(where) == 1 and node.shape == shapes[name])
        for name, slots in optimizer.state.items()
        for where, node in walk(slots)
        if isinstance(node, Tensor)
    )


def join_slots(
    entries: Sequence[Mapping[str, Any]], shape: Shape, join: Callable[[str, list[Any]], Tensor]
) -> dict[str, Any]:
    """One parameter's slots. `shape` is that of the first rank's shard."""
    joined = {}
    for slot in dict.fromkeys(slot for entry in entries for slot in entry):
        values = [entry.get(slot) for entry in entries]
        is_sharded = slot not in entries[0] or (isinstance(values[0], Tensor) and values[0].shape == shape)
        joined[slot] = join(slot, values) if is_sharded and slot != "step" else values[0]
    return joined


def cut_slots(slots: Mapping[str, Any], weight: Tensor, cut: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    return {slot: cut(v) if has_shape_of(v, weight) and slot != "step" else v for slot, v in slots.items()}


def keep_apart(optimizers: Sequence[Optimizer], why: str | None, checkpoint: Checkpoint, file: Location) -> Optimizer:
    """Show state that cannot be joined as extra tensors. The result stands for the optimizer, and is empty."""
    for rank, optimizer in enumerate(optimizers):
        for where, node in walk(optimizer.state):
            if isinstance(node, Tensor):
                checkpoint.extras[".".join(map(str, ("optimizer", rank, *where)))] = node
    reason = why or "its slots do not have the shapes of named parameters"
    message = f"the ranks' optimizers cannot be joined ({reason}), so their state is shown rank by rank"
    remedy = "The weights can still be exported. If the entries only lack names, pass --param-order or --frozen."
    checkpoint.findings.append(rules.OPAQUE_STATE.finding(message, file=file, remedy=remedy))
    return Optimizer()
