"""The update rule to train with: what the checkpoint stores, then what the user gives, then stated assumptions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...checkpoint.checkpoint import Checkpoint, Group, Optimizer
from ...checkpoint.optimizers import schedules
from ...checkpoint.optimizers.kinds import KINDS, MASTER_SLOTS, UPDATE_SETTINGS, slots_of
from ...checkpoint.optimizers.settings import facts_of, fill_settings, to_number
from ...errors import UnsupportedError, unknown_choice
from ...report import Report
from ...text import shorten
from .parameters import OTHER_KINDS
from .request import Request

_DEFAULT_RATE = 1e-5
_SUPPORTED_KEYS = (
    *("eps_before_correction", "momentum_scale", "max_grad_norm", "schedule", "loss_factor"),
    *("decay_assumed", "assumed_betas", "decays_only_matrices", "extra_steps", "saves_no_history", "master_slot"),
)
"""The keys of `Optimizer.rule` that are applied, and those that do not change an update."""
_WEIGHTS_ONLY = "Pass --weights-only to verify the weights with a new optimizer."


class UpdateRule(NamedTuple):
    optimizer: Optimizer
    """With its kind, its step and every setting that an update needs."""
    rates: list[list[float]]
    """For each step and the one after the last, the rate of each group."""

    def __str__(self) -> str:
        optimizer = self.optimizer
        slots = sorted(_slots(optimizer))
        clipping, schedule = optimizer.rule["max_grad_norm"], optimizer.rule.get("schedule")
        parts = (
            f"{optimizer.kind} at step {optimizer.step}",
            f"{len(optimizer.groups)} groups" if len(optimizer.groups) > 1 else None,
            f"restored {', '.join(slots)}" if slots else "no stored slots",
            f"{schedule['shape']} schedule" if schedule else None,
            f"gradients clipped at {clipping:g}" if clipping else None,
        )
        return "; ".join(filter(None, parts))


def update_rules(
    checkpoint: Checkpoint, trainable: Sequence[str], request: Request, report: Report, reference: Checkpoint | None
) -> list[UpdateRule]:
    """`reference` is a checkpoint of the same run, which supplies the settings that this one does not store."""
    inherited = reference.optimizers if reference else []
    rules = []
    for number, optimizer in enumerate(checkpoint.optimizers or [Optimizer()]):
        other = inherited[number] if number < len(inherited) else Optimizer()
        if not optimizer.state:
            report.add("assumed", "no optimizer history is stored, so it starts empty")
        elif optimizer.kind != "sgd" and (new := [n for n in optimizer.settings_of() if n not in optimizer.state]):
            report.add("assumed", f"the optimizer has no history for {shorten(new)}, so it starts empty there")
        if not any(group.params for group in optimizer.groups):
            with_history = [name for name in trainable if name in optimizer.state]
            settings = optimizer.groups[0].settings if optimizer.groups else {}
            optimizer = replace(optimizer, groups=[Group(with_history or list(trainable), settings)])  # noqa: PLW2901
        rules.append(_complete_rule(optimizer, other, checkpoint, request, report))
    return rules


def _complete_rule(
    optimizer: Optimizer, other: Optimizer, source: Checkpoint, request: Request, report: Report
) -> UpdateRule:
    kind = _kind(optimizer, other, source.facts, report)
    optimizer = fill_settings(replace(optimizer, kind=kind), source.facts.without("optimizer"))
    rule = {key: value for key, value in other.rule.items() if key in ("max_grad_norm", "schedule")} | optimizer.rule
    if rule.get("max_grad_norm") is None:
        rule["max_grad_norm"] = 0.0
        report.add("assumed", "gradients are not clipped; --assume max_grad_norm=VALUE changes that")
    if rule.get("decay_assumed"):
        report.add("assumed", f"weight decay is decoupled ({kind}); --assume optimizer=adam adds it to the gradient")
    if rule.get("assumed_betas"):
        report.add("assumed", "the betas are the framework's usual ones; --assume adam_beta2=VALUE changes one")
    if ignored := [key for key, value in rule.items() if value and key not in _SUPPORTED_KEYS]:
        report.add("note", f"the update rule's {shorten(ignored)} cannot be applied, so updates may differ a little")
    if (rule.get("schedule") or {}).get("shape") not in schedules.SHAPES:
        rule.pop("schedule", None)

    reference_settings, groups = other.settings_of(), []
    for group in optimizer.groups:
        fallback = next((reference_settings[name] for name in group.params if name in reference_settings), {})
        settings = {**_numbers(fallback), **_numbers(group.settings)}
        if kind in OTHER_KINDS:
            settings = {**group.settings, **settings}
        if group.settings.get("bias_correction") is False or group.settings.get("correct_bias") is False:
            raise UnsupportedError("Adam without bias correction cannot be resumed", remedy=_WEIGHTS_ONLY)
        for key, value in {**(KINDS[kind].numbers if kind in KINDS else {}), "weight_decay": 0.0}.items():
            if key not in settings:
                settings[key] = value
                flags = " ".join(f"--assume {fact}=VALUE" for fact in facts_of(key))
                report.add("assumed", f"{key} = {value}; {flags} changes it")
        if "lr" not in _numbers(group.settings) and source.trainer.learning_rate is not None:
            settings["lr"] = source.trainer.learning_rate
        groups.append(Group(group.params, settings))

    step = optimizer.step
    if step is None:
        has_history = any(slots.keys() - {"master"} for slots in optimizer.state.values())
        step = (source.trainer.step or 0) if has_history else 0
        if has_history:
            report.add("assumed", f"the optimizer has taken {step} steps")
    from_scheduler = schedules.of_scheduler(source.trainer.scheduler or {}, step, request.steps)
    # Use the scheduler only if it gives the stored rate. Otherwise something else, such as another one, set it.
    if from_scheduler and "schedule" not in optimizer.rule and from_scheduler["peak"]:
        stored_rate = groups[0].settings.get("lr", 0)
        if math.isclose(schedules.rate(from_scheduler, step), stored_rate, rel_tol=1e-6):
            rule["schedule"] = from_scheduler
    completed = replace(optimizer, kind=kind, groups=groups, step=step, rule=rule)
    return UpdateRule(completed, _rates(completed, source.trainer.step or 0, request, report))


def _kind(optimizer: Optimizer, other: Optimizer, given: Mapping[str, Any], report: Report) -> str:
    kind = optimizer.presumed_kind()
    if "optimizer" in given:
        if given["optimizer"].lower() not in KINDS:
            raise unknown_choice("optimizer", given["optimizer"], KINDS)
        kind = str(given["optimizer"].lower())
    elif kind and not optimizer.kind:
        kind = other.kind or kind
        if not other.kind:
            report.add("assumed", f"the optimizer is {kind}; --assume optimizer=KIND changes it")
    if kind in OTHER_KINDS and optimizer.recognised_kind() == kind:
        return kind
    slots = sorted(_slots(optimizer) - MASTER_SLOTS)
    if kind is None or kind not in KINDS:
        settings = [key for group in optimizer.groups[:1] for key in group.settings]
        what = (
            kind or f"an unknown optimizer, with the slots {shorten(slots, 6)} and the settings {shorten(settings, 12)}"
        )
        remedy = (
            _WEIGHTS_ONLY if kind else f"{_WEIGHTS_ONLY} If it is one of those, say so with --assume optimizer=KIND."
        )
        raise UnsupportedError(
            f"verify trains with {', '.join([*KINDS, *OTHER_KINDS])}, and not with {what}", remedy=remedy
        )
    if foreign := sorted(optimizer.slot_names() - slots_of(KINDS[kind])):
        raise UnsupportedError(
            f"the optimizer stores {shorten(foreign)}, which {kind} does not use", remedy=_WEIGHTS_ONLY
        )
    return kind


def _slots(optimizer: Optimizer) -> set[str]:
    return {slot for entry in optimizer.state.values() for slot in entry} - {"step"}


def _numbers(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that change an update, as plain numbers."""
    values = {key: to_number(settings[key]) for key in ("lr", "initial_lr", *UPDATE_SETTINGS) if key in settings}
    return {key: value for key, value in values.items() if isinstance(value, int | float | tuple)}


def _rates(optimizer: Optimizer, finished: int, request: Request, report: Report) -> list[list[float]]:
    settings, schedule = [group.settings for group in optimizer.groups], optimizer.rule.get("schedule")
    first = next((group for group in settings if group.get("lr") or group.get("initial_lr")), settings[0])
    stored, count = first.get("lr"), request.steps + 1
    if request.rates:
        leading = [request.rates[min(step, len(request.rates) - 1)] for step in range(count)]
    elif schedule:
        leading = [schedules.rate(schedule, schedule.get("position", finished) + step) for step in range(count)]
        # A resumed optimizer uses its stored rate until the scheduler next steps.
        leading[0] = leading[0] if stored is None else stored
    else:
        leading = [_DEFAULT_RATE if stored is None else stored] * count
        lacking = "no learning rate is stored" if stored is None else "the schedule's shape is not stored"
        report.add("assumed", f"{lacking}, so the rate stays {leading[0]:g}; verify --lr A,B,C changes it")
    key = next((key for key in ("lr", "initial_lr") if first.get(key) and all(key in s for s in settings)), None)
    ratios = [group[key] / first[key] if key else 1.0 for group in settings]
    return [[rate * ratio for ratio in ratios] for rate in leading]
