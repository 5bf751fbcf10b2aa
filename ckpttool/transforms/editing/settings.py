"""Changing the optimizer's settings. Each function also returns the old value, and what else followed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ...checkpoint.checkpoint import Checkpoint, Group, Optimizer
from ...checkpoint.facts import BETAS, agree
from ...checkpoint.optimizers.adam import moment_bound
from ...checkpoint.optimizers.schedulers import RATES, like, scaled, with_peak
from ...checkpoint.optimizers.settings import RULE_FACTS, to_number
from ...errors import RefusedError
from ...report import Report
from ...tensors.tensor import Tensor


class Edited(NamedTuple):
    checkpoint: Checkpoint
    old: Any
    effects: str = ""


def with_setting(checkpoint: Checkpoint, key: str, value: Any, report: Report) -> Edited:
    if key in RULE_FACTS:
        message = f"{key} cannot be set: a resumed run takes it from its own arguments"
        raise RefusedError(message, remedy="Change it in the run's command or config.")
    if not isinstance(value, float) or key == "initial_accumulator_value":
        message = f"{key} cannot be set: it decides which state the optimizer has"
        raise RefusedError(message, remedy="Pass --weights-only, and start a new run with the other optimizer.")
    name = {"learning_rate": "lr", "adam_epsilon": "eps", **dict.fromkeys(BETAS, "betas")}.get(key, key)
    stored = [group.settings[name] for group in _groups(checkpoint) if group.settings.get(name) is not None]
    if not stored:
        remedy = f"Change it in the run's command or config. If the output needs it, pass --assume {key}={value:g}."
        raise RefusedError(f"{key} cannot be set: the files store none", file=checkpoint.path, remedy=remedy)
    if key == "learning_rate":
        return _with_peak(checkpoint, value, report)
    if key == "weight_decay":
        return _with_decay(checkpoint, value)

    def change(group: Group, optimizer: Optimizer) -> dict[str, Any]:
        old = group.settings.get(name)
        if old is None or key not in BETAS:
            return {} if old is None else {name: like(old, value)}
        betas = type(old)(like(beta, value) if n == BETAS.index(key) else beta for n, beta in enumerate(old))
        # The mark tells `validate` that the moments were gathered with other betas. A resumed run passes it on.
        is_new = optimizer.step != 0 and not agree(to_number(old), to_number(betas))
        is_marked = is_new and not _allows_old_moments(to_number(betas), group, optimizer)
        return {name: betas, **({"changed_betas": True} if is_marked else {})}

    if key in ("momentum", "adam_beta1") and any("max_momentum" in group.settings for group in _groups(checkpoint)):
        raise RefusedError(f"{key} cannot be set: the scheduler cycles it", remedy="Change the script's scheduler.")
    old = to_number(stored[0])
    return Edited(with_groups(checkpoint, change), old[BETAS.index(key)] if key in BETAS else old, "in every group")


def _allows_old_moments(betas: Any, group: Group, optimizer: Optimizer) -> bool:
    """Whether the new betas could have given any moments that the group's own did."""
    pairs = betas, to_number(group.settings["betas"])
    if optimizer.rule.get("assumed_betas") or "max_momentum" in group.settings:
        return False
    if not all(len(pair) == 2 and all(type(beta) is float and 0 <= beta < 1 for beta in pair) for pair in pairs):
        return False
    new, old = (moment_bound(beta1, beta1, beta2, optimizer.step) for beta1, beta2 in pairs)
    return new >= old


def _groups(checkpoint: Checkpoint) -> list[Group]:
    return [group for optimizer in checkpoint.optimizers for group in optimizer.groups]


def with_groups(checkpoint: Checkpoint, change: Callable[[Group, Optimizer], dict[str, Any]]) -> Checkpoint:
    optimizers = [
        replace(o, groups=[Group(group.params, group.settings | change(group, o)) for group in o.groups])
        for o in checkpoint.optimizers
    ]
    return replace(checkpoint, optimizers=optimizers)


def _peak(checkpoint: Checkpoint) -> tuple[float | None, bool]:
    """That of the first group with a rate, and whether it is more than the current rate."""
    scheduler, settings = checkpoint.trainer.scheduler or {}, [group.settings for group in _groups(checkpoint)]
    candidates = (
        [optimizer.rule.get("schedule", {}).get("peak") for optimizer in checkpoint.optimizers],
        [own.get("max_lr") for own in settings],
        scheduler.get("max_lrs"),
        [own.get("initial_lr") for own in settings],
        scheduler.get("base_lrs"),
        [scheduler.get("max_lr")],
        [own.get("lr") for own in settings],
    )
    for rates in candidates:
        for rate in to_number(rates) if isinstance(rates, list | tuple) else ():
            if isinstance(rate, int | float) and rate > 0:
                return rate, rates is not candidates[-1]
    return None, False


def _with_peak(checkpoint: Checkpoint, new: float, report: Report) -> Edited:
    (old, is_peak), trainer = _peak(checkpoint), checkpoint.trainer
    if old is None:
        message = "learning_rate cannot be set: every stored rate is 0, so their ratios are unknown"
        raise RefusedError(message, file=checkpoint.path, remedy="Use an earlier checkpoint.")
    result = with_groups(
        checkpoint, lambda group, _: {k: scaled(v, old, new) for k, v in group.settings.items() if k in RATES}
    )
    for optimizer in result.optimizers:
        if schedule := optimizer.rule.get("schedule"):
            rates = {key: scaled(schedule[key], old, new) for key in ("peak", "start", "floor") if key in schedule}
            optimizer.rule = {**optimizer.rule, "schedule": schedule | rates}
    scheduler = trainer.scheduler and with_peak(trainer.scheduler, old, new, report)
    result.trainer = replace(trainer, scheduler=scheduler, learning_rate=scaled(trainer.learning_rate, old, new))
    if "learning_rate" in result.facts:
        result.facts = result.facts.without("learning_rate")
        result.facts["learning_rate"] = new
    if not is_peak:
        return Edited(
            result,
            old,
            "as the current rate, since the files store no peak of a schedule; parameter groups keep their ratios",
        )
    now = next(to_number(group.settings["lr"]) for group in _groups(result) if "lr" in group.settings)
    return Edited(
        result, old, f"as the schedule's peak; every group's rate and floor scale with it, and the rate is now {now:g}"
    )


def _with_decay(checkpoint: Checkpoint, new: float) -> Edited:
    groups = _groups(checkpoint)
    decays = [to_number(group.settings.get("weight_decay")) for group in groups]
    old = next(filter(None, decays), 0.0)

    def change(group: Group, optimizer: Optimizer) -> dict[str, Any]:
        if (stored := group.settings.get("weight_decay")) is None:
            return {}
        if old:
            return {"weight_decay": scaled(stored, old, new)}
        # With no decay anywhere, only its members show that a group is exempt.
        is_decayed = len(optimizer.groups) == 1 or any(_is_matrix(name, optimizer, checkpoint) for name in group.params)
        return {"weight_decay": like(stored, new * group.settings.get("wd_mult", is_decayed))}

    result = with_groups(checkpoint, change)
    exempt = sum(not to_number(group.settings.get("weight_decay")) for group in _groups(result)) if new else 0
    if exempt == len(groups):
        message = "weight_decay cannot be set: no group has any, and none holds a matrix, so all seem exempt"
        raise RefusedError(message, file=checkpoint.path, remedy="Change it in the script, after it has loaded.")
    why = "that had none" if old else "without a matrix"
    return Edited(result, old, f"but not in the {exempt} of {len(groups)} groups {why}" if exempt else "in every group")


def _is_matrix(name: str, optimizer: Optimizer, checkpoint: Checkpoint) -> bool:
    tensors = [checkpoint.weights.get(name), *optimizer.state.get(name, {}).values()]
    return any(isinstance(tensor, Tensor) and tensor.ndim > 1 for tensor in tensors)
