"""Starting the optimizer afresh."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ...checkpoint.checkpoint import Checkpoint, Group, Optimizer
from ...checkpoint.optimizers.kinds import KINDS, MASTER_SLOTS
from ...errors import RefusedError
from ...report import Report
from ...tensors.build import full
from ...tensors.tensor import Tensor
from .. import Transform


@dataclass(frozen=True)
class ResetOptimizer(Transform):
    """The settings, master weights, schedule, step and data position stay."""

    slots = "change"

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        if not checkpoint.optimizers:
            raise RefusedError("it has no optimizer", file=checkpoint.path, remedy="Leave out --reset-optimizer.")
        step = next((s for s in (checkpoint.trainer.step, checkpoint.optimizers[0].step) if s is not None), None)
        report.add("changed", "the optimizer starts afresh, with no moments and its own count of updates at 0")
        return replace(
            checkpoint,
            optimizers=[_fresh(optimizer, step or 0) for optimizer in checkpoint.optimizers],
            trainer=replace(checkpoint.trainer, step=step),
            replicas=[c for c in checkpoint.replicas if not c.key.startswith("optim/") or c.key.endswith("/master")],
        )


def _fresh(optimizer: Optimizer, run_step: int) -> Optimizer:
    """Slots get their first values where those are known, since some loaders need every slot to be there."""
    settings = optimizer.settings_of()

    def first_values(name: str, slots: dict[str, Any]) -> dict[str, Any]:
        own = settings.get(name, {})
        # A damped momentum starts as the first gradient, and so differs from one that starts at zero.
        if optimizer.presumed_kind() not in KINDS or own.get("dampening"):
            return {slot: value for slot, value in slots.items() if slot in MASTER_SLOTS}
        starts = {"sum": own.get("initial_accumulator_value", 0), "mu_product": 1}
        return {slot: v if slot in MASTER_SLOTS else _like(v, starts.get(slot, 0)) for slot, v in slots.items()}

    if any("train_mode" in group.settings for group in optimizer.groups):
        raise RefusedError(
            "a schedule-free optimizer cannot be reset: it trains a second copy of the weights, which is in its state",
            remedy="Pass --weights-only in place of --reset-optimizer.",
        )
    state = {name: fresh for name, slots in optimizer.state.items() if (fresh := first_values(name, slots))}
    counts = {"step": 0, "extra_steps": -run_step}
    groups = [
        Group(params, own | {key: _like(own[key], count) for key, count in counts.items() if key in own})
        for params, own in optimizer.groups
    ]
    return replace(optimizer, state=state, groups=groups, step=0, rule={**optimizer.rule, "extra_steps": -run_step})


def _like(old: Any, number: float) -> Any:
    if isinstance(old, Tensor):
        return full(old.dtype, old.shape, number if old.dtype.is_float else int(number))
    return type(old)(number) if isinstance(old, int | float) else old and number
