"""Moving a run to another step, or to another place in its data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...checkpoint.checkpoint import Checkpoint, Group, Optimizer
from ...checkpoint.optimizers import schedulers, schedules
from ...checkpoint.optimizers.settings import to_number
from ...errors import RefusedError
from ...report import Report
from .settings import Edited, with_groups


def with_samples(checkpoint: Checkpoint, samples: int) -> Edited:
    trainer = checkpoint.trainer
    batches = samples / trainer.batch_size if trainer.batches is not None and trainer.batch_size else trainer.batches
    result = replace(checkpoint, trainer=replace(trainer, samples=samples, batches=batches))
    if trainer.step is not None and trainer.batch_size and samples != trainer.samples:
        extra = samples - trainer.step * trainer.batch_size
        # The mark tells `validate` that the position was moved on purpose. A resumed run passes it on.
        result = with_groups(result, lambda *_: {"extra_samples": extra})
    return Edited(result, trainer.samples, "as the data position; the step and the schedule stay")


def with_step(checkpoint: Checkpoint, step: int, given_rate: float | None, report: Report) -> Edited:
    """The optimizer's own count stays, because its bias correction belongs to the moments."""
    trainer = checkpoint.trainer
    if (old := trainer.step) is None:
        remedy = f"If the output needs one, pass --assume step={step}."
        raise RefusedError("step cannot be set: the files store none", file=checkpoint.path, remedy=remedy)
    moved, state = step - old, trainer.scheduler or {}
    position = _position(checkpoint, moved, report)

    def change(group: Group, optimizer: Optimizer) -> dict[str, Any]:
        if not (stored := group.settings).keys() >= {"lr"} or not moved:
            return {}
        bases = state.get("base_lrs")
        base = next((b for b, g in zip(bases or (), optimizer.groups, strict=False) if g is group), None)
        peak = to_number(stored.get("max_lr", stored.get("initial_lr", base)))
        rate = _rate(stored, peak, optimizer, state, moved, position)
        if rate is not None and given_rate is not None:
            raise RefusedError("the schedule gives the rate at that step", remedy="Leave out --set current_rate.")
        if rate is None and given_rate is not None:
            first = optimizer.groups[0].settings
            ours, theirs = (to_number(own.get("initial_lr", own["lr"])) for own in (stored, first))
            rate = given_rate * (ours / theirs if theirs else 1)
        elif rate is None:
            report.lose(
                f"the files do not give the schedule's shape, so the first update would keep the rate of step {old}",
                f"Give the rate after {step} updates with --set current_rate=RATE.",
            )
        return {} if rate is None else {"lr": schedulers.like(stored["lr"], rate)}

    result = with_groups(checkpoint, change)
    for optimizer in result.optimizers:
        optimizer.rule = {**optimizer.rule, "extra_steps": optimizer.rule.get("extra_steps", 0) - moved}
        if "position" in (schedule := optimizer.rule.get("schedule", {})):
            optimizer.rule["schedule"] = {**schedule, "position": max(schedule["position"] + moved, 0)}
    rates = [to_number(g.settings["lr"]) for o in result.optimizers[:1] for g in o.groups if "lr" in g.settings]
    result.trainer = replace(
        trainer,
        step=step,
        learning_rate=rates[0] if rates else trainer.learning_rate,
        scheduler=trainer.scheduler if position is None else schedulers.at_position(state, position, rates),
        batches=None if trainer.batches is None else max(trainer.batches + moved, 0),
    )
    if trainer.samples is not None and (batch := trainer.batch_size or (old and trainer.samples // old)):
        result.trainer.samples = max(trainer.samples + moved * batch, 0)
    return Edited(result, old)


def effects_of_step(before: Checkpoint, after: Checkpoint) -> str:
    old, new = before.trainer, after.trainer
    effects = []
    if new.learning_rate is not None:
        effects.append(f"the rate {'stays' if old.learning_rate == new.learning_rate else 'is'} {new.learning_rate:g}")
    if new.samples != old.samples:
        effects.append(f"the data position moves to sample {new.samples:,}")
    else:
        effects.append("a stored data position stays" if old.batches == new.batches else "the data position moves too")
    for ours, theirs in zip(after.optimizers[:1], before.optimizers, strict=False):
        if ours.step is not None:
            how = "stays at" if ours.step == theirs.step else "moves to"
            effects.append(f"the optimizer's own count, which Adam's bias correction uses, {how} {ours.step:,}")
    return f"so {'; '.join(effects)}"


def _position(checkpoint: Checkpoint, moved: int, report: Report) -> int | None:
    """Where a PyTorch scheduler goes. None for another kind, or one that waits for a plateau."""
    state, step = checkpoint.trainer.scheduler or {}, checkpoint.trainer.step or 0
    if type(position := state.get("last_epoch")) is not int or "patience" in state or not moved:
        return None
    if state.keys() & {"_schedulers", "T_cur"} or any(
        "max_momentum" in g.settings for o in checkpoint.optimizers for g in o.groups
    ):
        report.lose("a chained, restarting or one-cycle scheduler cannot be moved, so it would stay at the old step")
        return None
    if step and position > step and not position % step:
        return position // step * (step + moved)
    is_near = abs(position - step) <= 1 and position != checkpoint.trainer.epoch
    if not is_near and position not in (step, *(optimizer.step for optimizer in checkpoint.optimizers)):
        report.lose(
            f"the scheduler is at {position} after {step} steps, so it does not count steps and cannot be moved"
        )
        return None
    return max(position + moved, 0)


def _rate(
    group: Mapping[str, Any],
    peak: float | None,
    optimizer: Optimizer,
    state: Mapping[str, Any],
    moved: int,
    position: int | None,
) -> float | None:
    """A group's rate at the new step, if the files give the schedule's shape."""
    now = float(to_number(group["lr"]))
    schedule = optimizer.rule.get("schedule", {})
    if "position" in schedule and schedule["shape"] in schedules.SHAPES:
        if "max_lr" in group:
            schedule = {**schedule, "peak": peak, "floor": group.get("min_lr", schedule.get("floor", 0))}
        old, new = (schedules.rate(schedule, max(schedule["position"] + n, 0)) for n in (0, moved))
        # A group may have any multiple of the schedule's rate.
        return new * (now / old if old else peak / schedule["peak"] if peak and schedule["peak"] else 1)
    if position is None:
        is_unscheduled = "last_epoch" in state or not (state or "initial_lr" in group)
        return now if is_unscheduled else None
    found = None if peak is None else schedulers.rate_at(state, peak, state["last_epoch"])
    # Another scheduler may have had a part in the stored rate.
    if peak is None or found is None or not math.isclose(found, now, rel_tol=1e-5, abs_tol=1e-15):
        return None
    return schedulers.rate_at(state, peak, position)
