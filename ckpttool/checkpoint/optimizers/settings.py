"""Completing an optimizer's settings: what the files store, then the facts given. No number is ever defaulted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...errors import MissingFactError
from ...tensors.build import item
from ...tensors.tensor import Tensor
from ..checkpoint import Group, Optimizer, RuleKey
from ..facts import BETAS
from .kinds import ADAMS, KINDS

_FACTS_OF = {"lr": ("learning_rate",), "betas": BETAS, "eps": ("adam_epsilon",)}
RULE_FACTS: tuple[RuleKey, ...] = ("max_grad_norm", "eps_before_correction", "loss_factor")


def facts_of(setting: str) -> tuple[str, ...]:
    return _FACTS_OF.get(setting, (setting,))


def required_settings(optimizer: Optimizer) -> tuple[str, ...]:
    kind = optimizer.presumed_kind() if optimizer.state else optimizer.kind
    return ("lr", *KINDS[kind].numbers, "weight_decay") if kind in KINDS else ("lr",)


def stored_facts(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """Each fact that the optimizer's files give, with each value that agrees with them."""
    for group in optimizer.groups:
        for setting, value in group.settings.items():
            names = facts_of("lr" if setting == "initial_lr" else setting)
            if setting != "betas":
                yield names[0], to_number(value)
            elif isinstance(value, list | tuple) and not optimizer.rule.get("assumed_betas"):
                yield from zip(names, to_number(value), strict=False)
    yield "learning_rate", (optimizer.rule.get("schedule") or {}).get("peak")
    yield from ((key, optimizer.rule.get(key)) for key in RULE_FACTS)
    yield "optimizer", optimizer.kind
    # Adam and AdamW differ only in how they apply weight decay, which the files may not show.
    has_decay = any(group.settings.get("weight_decay") for group in optimizer.groups)
    if optimizer.kind in ADAMS and (optimizer.rule.get("decay_assumed") or not has_decay):
        yield from (("optimizer", kind) for kind in ADAMS)


def fill_settings(optimizer: Optimizer, facts: Mapping[str, Any]) -> Optimizer:
    """The optimizer with the facts wherever its files have nothing, or only the framework's usual value."""
    rule = {key: facts[key] for key in RULE_FACTS if key in facts}
    rule = {**optimizer.rule, **{key: value for key, value in rule.items() if optimizer.rule.get(key) is None}}
    if "optimizer" in facts:
        optimizer = replace(optimizer, kind=facts["optimizer"])
        rule.pop("decay_assumed", None)
    variants = (*KINDS[optimizer.kind].variants, "maximize") if optimizer.kind in KINDS else ()

    def fill(stored: dict[str, Any]) -> dict[str, Any]:
        settings = dict(stored)
        for setting in (*required_settings(optimizer), *variants):
            values = tuple(map(facts.get, facts_of(setting)))
            if setting == "betas" and rule.get("assumed_betas") and setting in stored:
                settings[setting] = tuple(s if v is None else v for v, s in zip(values, stored[setting], strict=True))
            elif stored.get(setting) is None and None not in values:
                settings[setting] = values if setting == "betas" else values[0]
        return settings

    groups = [Group(group.params, fill(group.settings)) for group in optimizer.groups]
    if not groups and (settings := fill({})):
        groups = [Group(list(optimizer.state), settings)]
    if "weight_decay" in facts and rule.pop("decays_only_matrices", None) and facts["weight_decay"]:
        groups = [part for group in groups for part in _split_by_decay(group, optimizer) if part.params]
    if all(beta in facts for beta in BETAS):
        rule.pop("assumed_betas", None)
    return replace(optimizer, groups=groups, rule=rule)


def _split_by_decay(group: Group, optimizer: Optimizer) -> tuple[Group, Group]:
    matrices = {
        name for name, slots in optimizer.state.items() if any(getattr(s, "ndim", 0) > 1 for s in slots.values())
    }
    return (
        Group([name for name in group.params if name in matrices], group.settings),
        Group([name for name in group.params if name not in matrices], {**group.settings, "weight_decay": 0.0}),
    )


def complete_groups(optimizer: Optimizer, learning_rate: float | None, loader: str) -> list[Group]:
    """The groups for a loader that takes its settings from them, or a refusal that names the missing facts.

    `learning_rate` is the run's, for a group that has none.
    """
    groups = []
    for params, stored in optimizer.groups or [Group(list(optimizer.state), {})]:
        settings = dict(stored)
        if "lr" not in stored and learning_rate is not None:
            settings["lr"] = learning_rate
        if isinstance(settings.get("betas"), list):
            settings["betas"] = tuple(settings["betas"])
        # Any momentum leaves a buffer, so updates without one prove that there is none.
        has_buffer = any("momentum_buffer" in optimizer.state.get(name, ()) for name in params)
        if "momentum" in required_settings(optimizer) and optimizer.step and not has_buffer:
            settings.setdefault("momentum", 0.0)
        if missing := [fact for key in required_settings(optimizer) if key not in settings for fact in facts_of(key)]:
            raise MissingFactError(
                f"{loader} takes the optimizer's settings from the checkpoint, and the source does not record "
                + ", ".join(missing),
                remedy=f"Pass the run's values: {' '.join(f'--assume {fact}=VALUE' for fact in missing)}.",
            )
        groups.append(Group(params, settings))
    return groups


def to_number(value: Any) -> Any:
    """A setting, or each of a pair such as `betas`, may be stored as a tensor of one element."""
    if isinstance(value, list | tuple):
        return tuple(map(to_number, value))
    return item(value) if isinstance(value, Tensor) and value.numel == 1 else value
