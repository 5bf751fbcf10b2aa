"""Whether two runs on the same batches are the same run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...checkpoint.checkpoint import Checkpoint
from ...native.rank import WEIGHT, norm
from ...tensors.inert import Instance
from ...tensors.tensor import Tensor
from .results import ResumeFailedError, Step
from .rules import UpdateRule

_RATE_TOLERANCE = 1e-4
"""Some frameworks store a rate as a float32, or with six digits."""
_SETTING_TOLERANCE = 1e-5
_NOISE_FLOOR = 0.1
"""A slot's scale is at least this fraction of the model's, since some gradients are only rounding noise."""


class RunRecord(NamedTuple):
    """What a finished run keeps for the comparison."""

    view: Checkpoint
    rules: list[UpdateRule]
    steps: list[Step]
    values: dict[str, dict[str, Any]]
    """By slot, and then by parameter. The slot `weight` has master weights where there are any."""
    counts: dict[str, int]
    updates: list[dict[str, float]]
    """For each step, the norm of each parameter's update."""
    settings: dict[str, dict[str, Any]]
    """By trained parameter."""


class Tolerance(NamedTuple):
    """Relative tolerances."""

    loss: float
    rounding: float
    """For a stored value."""
    state: float
    """For a gradient, an optimizer slot or an update."""


def tolerance_of(first: Checkpoint, second: Checkpoint, loss: float | None) -> Tolerance:
    """Equal dtypes compute alike, however narrow they are. After a cast, the narrower type sets the tolerance."""
    ours, theirs = first.tensors(), second.tensors()
    pairs = [(t.dtype, theirs[key].dtype) for key, t in ours.items() if key in theirs and t.dtype.is_float and t.ndim]
    masters = [any(key.endswith("/master") for key in tensors) for tensors in (ours, theirs)]
    changed = [dtype for pair in pairs if pair[0] != pair[1] or masters[0] != masters[1] for dtype in pair]
    eps = max((torch.finfo(getattr(torch, dtype.name)).eps for dtype in changed), default=0.0)
    if eps > torch.finfo(torch.float32).eps:
        return Tolerance(eps if loss is None else loss, eps, min(2 * math.sqrt(eps), 0.5))
    narrow = any(pair[0].itemsize < 4 for pair in pairs)
    return Tolerance((1e-4 if narrow else 2e-6) if loss is None else loss, 1e-6, 1e-2 if narrow else 1e-3)


def require_same(first: RunRecord, second: RunRecord, tolerance: Tolerance, what: str, *, same_start: bool) -> None:
    """Fail at the first step that differs. With `same_start`, look for the cause in the stored state."""
    end = first.steps[-1].step
    step, symptom = next(_step_differences(first, second, tolerance), (end, None))
    tensor, afterwards = next(_state_differences(first, second, tolerance), (None, None))
    culprit, cause = next(_setting_differences(first, second), (None, None))
    if symptom is None and afterwards is None:
        if cause:
            raise ResumeFailedError(f"{what} would diverge in a longer run: {cause}", tensor=culprit)
        return
    if same_start:
        culprit, cause = next(_stored_differences(first, second, tolerance), (culprit, cause))
    parts = (symptom, f"at the start, {cause}" if cause else afterwards and f"after step {end}, {afterwards}")
    reason = f"{what} diverge at step {step}: {'; '.join(filter(None, parts))}"
    raise ResumeFailedError(reason, step=step, tensor=culprit or tensor)


def _differ(a: float, b: float, tolerance: float, floor: float = 0.0) -> bool:
    return not math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance * floor)


def _step_differences(first: RunRecord, second: RunRecord, tolerance: Tolerance) -> Iterator[tuple[int, str]]:
    skipped = len(first.steps) - len(second.steps)
    for number, b in enumerate(second.steps):
        a, updates = first.steps[skipped + number], first.updates[skipped + number]
        for what, ours, theirs, allowed, floor in (
            ("loss", a.loss, b.loss, tolerance.loss, 1),
            ("learning rate", a.learning_rate, b.learning_rate, _RATE_TOLERANCE, 0),
            ("gradient norm", a.grad_norm, b.grad_norm, tolerance.state, 0),
            ("update's norm", a.update_norm, b.update_norm, tolerance.state, 0),
        ):
            if _differ(ours, theirs, allowed, floor):
                yield a.step, f"the {what} is {ours:.7g} against {theirs:.7g}"
        for name, ours in updates.items():
            theirs = second.updates[number].get(name, 0.0)
            if _differ(ours, theirs, tolerance.state, a.update_norm / math.sqrt(len(updates))):
                yield a.step, f"the update of {name} has the norm {ours:.4g} against {theirs:.4g}"


def _state_differences(first: RunRecord, second: RunRecord, tolerance: Tolerance) -> Iterator[tuple[str, str]]:
    moved = {name: sum(updates[name] for updates in first.updates) for name in first.updates[0]}
    for slot, values in first.values.items():
        others = second.values.get(slot, {})
        sizes = {name: norm(value) for name, value in values.items() if value.is_floating_point()}
        scales: Mapping[str, float] = moved if slot == WEIGHT else sizes
        typical = math.hypot(*scales.values()) / math.sqrt(sum(values[name].numel() for name in scales) or 1)
        for name, value in values.items():
            label = name if slot == WEIGHT else f"{slot} of {name}"
            if name not in others or others[name].shape != value.shape:
                yield name, f"{label} is missing from one, or has another shape"
                continue
            if torch.equal(value, others[name].to(value.dtype)):
                continue
            # Whole numbers, and masks that hold infinities, have no rounding to allow for.
            if not math.isfinite(sizes.get(name, math.inf)):
                yield name, f"{label} differs"
                continue
            gap, floor = norm(value - others[name]), typical * math.sqrt(value.numel())
            if slot == WEIGHT:
                # Running statistics, which no optimizer moves, follow the activations.
                rounding = tolerance.rounding if name in scales else max(tolerance.rounding, tolerance.state / 10)
                allowed = rounding * sizes[name] + 2 * tolerance.state * max(scales.get(name, 0.0), floor)
            else:
                allowed = tolerance.state * max(sizes[name], _NOISE_FLOOR * floor)
            if not gap <= allowed:
                yield name, f"{label} differs by {gap / (sizes[name] or gap):.2g} of its norm"
    for name, count in first.counts.items():
        # ZeRO counts the steps of a parameter that no gradient reaches, and PyTorch does not.
        squares = (record.values.get("exp_avg_sq", {}).get(name) for record in (first, second))
        is_idle = 0 in (count, second.counts.get(name)) and not any(s is not None and s.any() for s in squares)
        if second.counts.get(name) != count and not is_idle:
            yield name, f"the optimizer's step count of {name} is {count} against {second.counts.get(name)}"


def _gap(a: object, b: object, allowed: float) -> str | None:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.shape != b.shape:
        return "is missing from one, or has another shape"
    ours, theirs = a.torch().double(), b.torch().double()
    if torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True):
        return None
    relative = norm(ours - theirs) / (max(norm(ours), norm(theirs)) or 1)
    return None if relative <= allowed else f"differs by {relative:.2g} of its norm"


def _stored_differences(first: RunRecord, second: RunRecord, tolerance: Tolerance) -> Iterator[tuple[str | None, str]]:
    for name in filter(first.view.weights.__contains__, first.values[WEIGHT]):
        if found := _gap(first.view.weights[name], second.view.weights.get(name), tolerance.rounding):
            yield name, f"{name} {found}"
    for rule, other_rule in zip(first.rules, second.rules, strict=False):
        ours, theirs = rule.optimizer, other_rule.optimizer
        for name, slots in ours.state.items():
            for slot, value in slots.items():
                stored = theirs.state.get(name, {}).get(slot)
                compared = isinstance(value, Tensor) and value.ndim and (slot != "master" or stored is not None)
                if compared and (found := _gap(value, stored, tolerance.rounding)):
                    yield name, f"{slot} of {name} {found}"
        if ours.step != theirs.step:
            yield None, f"the optimizer's step count is {ours.step} against {theirs.step}"


def _setting_differences(first: RunRecord, second: RunRecord) -> Iterator[tuple[str | None, str]]:
    """A few steps need not show another decay, eps, clipping or end of the schedule, but a long run does."""
    for name in sorted(first.settings.keys() ^ second.settings.keys()):
        yield name, f"only one of them trains {name}"
    for name, settings in first.settings.items():
        for key, values in differing_keys(settings, second.settings.get(name, {})):
            yield name, f"{key} of {name} is {values}"
    for a, b in zip(first.rules, second.rules, strict=False):
        ours, theirs = a.optimizer.rule, b.optimizer.rule
        if _differ(ours["max_grad_norm"], theirs["max_grad_norm"], _RATE_TOLERANCE):
            yield None, f"max_grad_norm is {ours['max_grad_norm']} against {theirs['max_grad_norm']}"
        for key, values in differing_keys(ours.get("schedule", {}), theirs.get("schedule", {})):
            yield None, f"the schedule's {key} is {values}"


def differing_keys(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The keys that both have, and whose values differ by more than their storage explains."""
    for key, value in ours.items():
        if found := _first_difference(value, theirs.get(key)):
            yield key, found


def _first_difference(a: object, b: object) -> str | None:
    """The first differing number or string, at any depth. List lengths are ignored: a target may split a group."""
    if isinstance(a, Instance) and isinstance(b, Instance):
        return _first_difference(a.args, b.args)
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        # Keys that are numbers are data, as a scheduler's milestones are.
        counts = [sorted(key for key in each if isinstance(key, int)) for each in (a, b)]
        if counts[0] != counts[1]:
            return f"{counts[0]} against {counts[1]}"
        return next((f"{found} in {key}" for key, found in differing_keys(a, b)), None)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return next(filter(None, map(_first_difference, a, b)), None)
    if isinstance(a, float) and isinstance(b, int | float):
        differs = _differ(a, b, _SETTING_TOLERANCE)
    else:
        differs = isinstance(a, int | str) and isinstance(b, int | float | str) and a != b
    return f"{a} against {b}" if differs else None


def require_same_extras(first: Checkpoint, second: Checkpoint, what: str) -> None:
    """Compare extras, such as EMA weights, and loss scales directly, since the steps here do not use them."""
    for name in {**first.extras, **second.extras}:
        pair = first.extras.get(name), second.extras.get(name)
        floats = {tensor.dtype.name for tensor in pair if tensor is not None and tensor.dtype.is_float}
        rounding = max(torch.finfo(getattr(torch, dtype)).eps for dtype in floats) if len(floats) > 1 else 0.0
        if found := _gap(*pair, rounding):
            reason = f"{what} differ in a tensor that is no part of the model: {name} {found}; --exclude leaves it out"
            raise ResumeFailedError(reason, tensor=f"extra/{name}")
    ours, theirs = first.trainer.loss_scale, second.trainer.loss_scale
    # Another format, or a run in another type, may have no use for a scale.
    forms = [(each.format, {weight.dtype for weight in each.weights.values()}) for each in (first, second)]
    if (ours or 1) != (theirs or 1) and (None not in (ours, theirs) or forms[0] == forms[1]):
        raise ResumeFailedError(f"{what} store different loss scales: {ours or 'none'} against {theirs or 'none'}")


def require_same_position(first: Checkpoint, second: Checkpoint, what: str) -> None:
    """Compare steps, data positions and schedulers directly, since both runs were given the same batches."""
    a, b = first.trainer, second.trainer
    epochs = [(trainer.scheduler or {}).get("last_epoch") for trainer in (a, b)]
    for name, ours, theirs in (
        ("step", a.step, b.step),
        ("data position", a.samples, b.samples),
        ("count of batches read", a.batches, b.batches),
        ("scheduler's step", *epochs),
    ):
        if None not in (ours, theirs) and ours != theirs:
            raise ResumeFailedError(f"{what} resume at different places: the {name} is {ours} against {theirs}")
    if a.learning_rate and b.learning_rate is not None and _differ(a.learning_rate, b.learning_rate, _RATE_TOLERANCE):
        rates = f"{a.learning_rate:.7g} against {b.learning_rate:.7g}"
        raise ResumeFailedError(f"{what} store different learning rates: {rates}")
    if first.format != second.format:
        return
    for key, values in differing_keys(a.scheduler or {}, b.scheduler or {}):
        raise ResumeFailedError(f"{what} would diverge in a longer run: the scheduler's {key} is {values}")
    if bool(a.scheduler) != bool(b.scheduler):
        lacking = second if a.scheduler else first
        raise ResumeFailedError(f"{lacking.path} has no scheduler state, so its learning rate would start over")
