"""What writers do to an optimizer so that another framework's can load it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...errors import RefusedError
from ...report import Report
from ...tensors import dtypes
from ...tensors.build import full
from ...tensors.dtypes import DType
from ...tensors.elementwise import weighted_sum
from ...tensors.tensor import Tensor, zeros
from ..checkpoint import Group, Optimizer
from .kinds import KINDS, MASTER_SLOTS, MOMENTS
from .schedulers import like


def zero_moments(weight: Tensor, dtype: DType = dtypes.FLOAT32) -> dict[str, Tensor]:
    """Adam's state for a parameter that has had no update."""
    return dict.fromkeys(MOMENTS, zeros(dtype, weight.shape))


def adam_step(optimizer: Optimizer, run_step: int | None, framework: str) -> int:
    """The count for bias correction: the optimizer's own, or else the run's."""
    if (step := run_step if optimizer.step is None else optimizer.step) is None:
        remedy = "Pass --assume step=N, or --weights-only if only the weights are wanted."
        raise RefusedError(f"{framework} needs Adam's step count, and the source has none", remedy=remedy)
    return step


def with_count(optimizer: Optimizer, count: int) -> Optimizer:
    """The optimizer as if it had made this many updates."""

    def counted(entries: dict[str, Any]) -> dict[str, Any]:
        return entries | ({"step": like(entries["step"], count)} if "step" in entries else {})

    state = {name: counted(slots) for name, slots in optimizer.state.items()}
    groups = [Group(params, counted(own)) for params, own in optimizer.groups]
    return replace(optimizer, state=state, groups=groups, step=count, rule={**optimizer.rule, "extra_steps": 0})


def with_extra_steps(optimizer: Optimizer) -> Optimizer:
    """Record in the groups how far its count is from the run's. A resumed run passes their unknown keys on."""
    extra = optimizer.rule.get("extra_steps", 0)
    groups = [Group(p, s | {"extra_steps": extra} if extra or "extra_steps" in s else s) for p, s in optimizer.groups]
    return replace(optimizer, groups=groups)


def sort_groups(optimizer: Optimizer, order: Iterable[str]) -> Optimizer:
    """Each group in this order, with unlisted names last. Loaders pair state with parameters by position."""
    places = {name: place for place, name in enumerate(order)}
    groups = [
        Group(sorted(g.params, key=lambda name: places.get(name, len(places))), g.settings) for g in optimizer.groups
    ]
    return replace(optimizer, groups=groups)


def merge_optimizers(optimizers: Sequence[Optimizer]) -> Optimizer | None:
    """One with all their groups, or None if they differ in kind or step, or share a parameter."""
    state = {name: slots for optimizer in optimizers for name, slots in optimizer.state.items()}
    if len(state) < sum(len(o.state) for o in optimizers) or len({(o.kind, o.step) for o in optimizers}) > 1:
        return None
    return replace(optimizers[0], state=state, groups=[group for o in optimizers for group in o.groups])


def in_torch_terms(optimizer: Optimizer, report: Report) -> Optimizer:
    """Another framework's optimizer with the slot values, and the step per parameter, that PyTorch's read."""
    rule, state = dict(optimizer.rule), {name: dict(slots) for name, slots in optimizer.state.items()}
    counts_steps = (kind := optimizer.presumed_kind()) in KINDS and kind != "sgd"
    scale = rule.pop("momentum_scale", 1)
    if not scale:
        report.lose("the momentum was scaled by a learning rate that is zero or unknown, so it cannot be converted")
    for slots in state.values():
        if scale != 1 and isinstance(momentum := slots.get("momentum_buffer"), Tensor):
            if scale:
                slots["momentum_buffer"] = weighted_sum([momentum], [1 / scale])
                report.add(
                    "cast",
                    f"the momentum buffers are divided by {scale:g}, since the source's include the learning rate and "
                    "PyTorch's do not",
                )
            else:
                slots["momentum_buffer"] = zeros(momentum.dtype, momentum.shape)
        if counts_steps and optimizer.step is not None and slots.keys() - MASTER_SLOTS:
            slots.setdefault("step", full(dtypes.FLOAT32, (), optimizer.step))
    report_epsilon(optimizer, "PyTorch", report)
    return replace(optimizer, state=state, rule=rule)


def report_epsilon(optimizer: Optimizer, framework: str, report: Report) -> None:
    """For a framework that adds Adam's epsilon where PyTorch does."""
    if optimizer.rule.get("eps_before_correction"):
        message = f"the source adds Adam's epsilon before the bias correction and {framework} after it"
        report.add("note", f"{message}, so updates will differ slightly")
