"""The rules about which optimizer slots there are, and their shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...checkpoint.checkpoint import Checkpoint, Optimizer
from ...checkpoint.optimizers.kinds import KINDS, MOMENTS, slots_of
from ...findings import Finding
from ...tensors.build import file_of
from ...tensors.tensor import Tensor
from ...text import pluralize, shorten
from . import rules

_STANDARD = {slot for kind in KINDS.values() for slot in slots_of(kind)}
_PER_ELEMENT = _STANDARD - {"step", "mu_product", "master_remainder"}


def slot_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    weights = checkpoint.with_aliases()
    for optimizer in checkpoint.optimizers:
        yield from _missing_slots(checkpoint, optimizer)
        yield from _wrong_shapes(optimizer, weights)
        yield from _transposed_slots(checkpoint, optimizer)
        yield from _orphaned_state(checkpoint, optimizer, weights)


def _orphaned_state(checkpoint: Checkpoint, optimizer: Optimizer, weights: dict[str, Tensor]) -> Iterator[Finding]:
    def finding(names: list[str], why: str) -> Finding:
        message = f"the optimizer has state for {shorten(names)}, but {why}"
        return rules.ORPHANED_STATE.finding(message, file=checkpoint.path, tensor=f"optim/{names[0]}")

    grouped = optimizer.settings_of()
    if weights and (unknown := [name for name in optimizer.state if name not in weights and not name.startswith("#")]):
        yield finding(unknown, "the model has no such weight")
    elif grouped and (loose := [name for name in optimizer.state if name not in grouped]):
        yield finding(loose, "no parameter group lists it")
    elif weights:
        # Without names, entries may be fused or cut weights, but not both more numerous and larger in all.
        held = [*checkpoint.weights.values(), *checkpoint.extras.values()]
        entries = [tensor for _, tensor in _unnamed_entries(optimizer).values()]
        if len(entries) > len(held) and sum(t.numel for t in entries) > sum(t.numel for t in held):
            message = f"the optimizer has state for {len(entries):,} parameters, but there are {len(held):,} weights"
            yield rules.ORPHANED_STATE.finding(message, file=checkpoint.path)


def _history(optimizer: Optimizer, settings: dict[str, Any]) -> tuple[str, ...]:
    """The slots that an update leaves behind."""
    momentum = settings.get("momentum")
    if optimizer.kind == "sgd":
        return ("momentum_buffer",) if isinstance(momentum, float) and momentum else ()
    is_adam = optimizer.kind is None and "betas" in settings and "amsgrad" in settings
    return KINDS[optimizer.kind].slots if optimizer.kind in KINDS else MOMENTS if is_adam else ()


def _missing_slots(checkpoint: Checkpoint, optimizer: Optimizer) -> Iterator[Finding]:
    settings = optimizer.settings_of()
    names = dict.fromkeys([*settings, *optimizer.state])
    fresh = []
    for name in names:
        entry, needed = optimizer.state.get(name, {}), _history(optimizer, settings.get(name, {}))
        absent = [slot for slot in needed if entry.get(slot) is None]
        if absent and _STANDARD.issuperset(entry):
            if len(absent) == len(needed):
                fresh.append(name)
            else:
                message = f"it has {shorten(slot for slot in needed if slot not in absent)} but no {shorten(absent)}"
                yield rules.SLOT_MISSING.finding(message, file=checkpoint.path, tensor=f"optim/{name}/{absent[0]}")
    updates = checkpoint.trainer.step if optimizer.step is None else optimizer.step
    if not fresh or not updates or optimizer.rule.get("saves_no_history"):
        return
    # PyTorch's optimizers keep their state once they have stepped; other frameworks may not save any.
    scheduled = "last_epoch" in (checkpoint.trainer.scheduler or ()) and len(checkpoint.optimizers) == 1
    if len(fresh) == len(names) and scheduled:
        message = f"the optimizer has no state at all after {pluralize(updates, 'update')}"
        yield rules.SLOT_MISSING.finding(message, file=checkpoint.path)
    else:
        message = f"{len(fresh):,} of {len(names):,} parameters have no moments at step {updates:,}: {shorten(fresh)}"
        yield rules.NO_HISTORY.finding(message, file=checkpoint.path, tensor=f"optim/{fresh[0]}")


def _per_element(entry: dict[str, Any]) -> dict[str, Tensor]:
    """The slots that must have the weight's shape. None if an unknown slot hints at factored or quantized state."""
    if not _STANDARD.issuperset(entry):
        return {}
    return {slot: v for slot, v in entry.items() if slot in _PER_ELEMENT and isinstance(v, Tensor) and v.ndim}


def _wrong_shapes(optimizer: Optimizer, weights: dict[str, Tensor]) -> Iterator[Finding]:
    for name, entry in optimizer.state.items():
        slots = _per_element(entry)
        what, model = ("the weight", weights[name]) if name in weights else next(iter(slots.items()), ("", None))
        for slot, tensor in slots.items():
            if model is not None and model.numel and tensor.shape != model.shape:
                message = f"it has shape {list(tensor.shape)}, but {what} has {list(model.shape)}"
                yield rules.SLOT_SHAPE.finding(message, file=file_of(tensor), tensor=f"optim/{name}/{slot}")


def _unnamed_entries(optimizer: Optimizer) -> dict[str, tuple[str, Tensor]]:
    """One slot of each entry that has no name."""
    return {
        name: next(iter(slots.items()))
        for name, entry in optimizer.state.items()
        if name.startswith("#") and (slots := _per_element(entry))
    }


def _transposed_slots(checkpoint: Checkpoint, optimizer: Optimizer) -> Iterator[Finding]:
    """Find transposed slots among unnamed entries: one too many of a shape, and one too few of its transpose."""
    unnamed = _unnamed_entries(optimizer)
    surplus = Counter(tensor.shape for _, tensor in unnamed.values())
    surplus.subtract(tensor.shape for tensor in (*checkpoint.weights.values(), *checkpoint.extras.values()))
    for name, (slot, tensor) in unnamed.items():
        if tensor.ndim == 2 and surplus[tensor.shape] > 0 > surplus[tensor.shape[::-1]]:
            del surplus[tensor.shape]
            message = (
                f"more optimizer entries than weights have shape {list(tensor.shape)}, and fewer have its transpose"
            )
            yield rules.SLOT_SHAPE.finding(message, file=file_of(tensor), tensor=f"optim/{name}/{slot}")
