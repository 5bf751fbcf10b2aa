"""LBANN has an optimizer for each weight. Those of one type are read as one optimizer with groups."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.adapter import (
    COMMON_SLOTS,
    Checkpoint,
    Group,
    Optimizer,
    RefusedError,
    Report,
    Tensor,
    dtypes,
    full,
    has_shape_of,
    shorten,
    to_number,
    weighted_sum,
)

from ..codecs.patching import Patch
from ..torch.optimizers import require_bias_correction
from . import rules
from .model_file import Weights

_POWERS = ("beta1_power", "beta2_power")
_SMALLEST_POWER = 1e-30
_IMPLIED = {"sgd": {"dampening": 0.0}}
_UPDATE_SETTINGS = ("weight_decay", "dampening", "momentum", "centered", "amsgrad", "maximize", "lr_decay")
"""Settings that change the update unless they are zero or false."""


def settings_of(record: Weights) -> dict[str, Any]:
    settings = {key: field.value for key, field in record.settings.items() if key not in _POWERS}
    if "beta1" in settings:
        settings["betas"] = (settings.pop("beta1"), settings.pop("beta2"))
    # Only Adam can have a weight decay of its own: LBANN's is otherwise a term of the loss.
    return {**_IMPLIED.get(record.optimizer or "", {}), "weight_decay": 0.0, **settings}


def updates_of(record: Weights, step: int | None) -> int | None:
    """Adam's step, derived from its power of beta2. Returns `step` if that agrees, or if the power cannot tell."""
    if "beta2_power" not in record.settings or record.values.dtype == dtypes.FLOAT16:
        return step
    beta, power = record.settings["beta2"].value, record.settings["beta2_power"].value
    if not (0 < beta < 1 and _SMALLEST_POWER < power <= 1):
        return step
    count = math.log(power) / math.log(beta)
    # Each update rounds the power once, by at most half a float32 unit.
    slack = 0.5 + count * 2**-24 / -math.log(beta)
    return step if step is not None and abs(count - step) <= slack else round(count)


def add_optimizers(checkpoint: Checkpoint, records: Sequence[Weights], slots: Mapping[str, dict[str, Any]]) -> None:
    for kind in dict.fromkeys(record.optimizer for record in records if record.optimizer):
        members = [record for record in records if record.optimizer == kind]
        optimizer = Optimizer(kind, state={record.name: slots[record.name] for record in members})
        optimizer.named_by = "their place in model.bin, which stores each weight with its state"
        groups: dict[str, Group] = {}
        for record in members:
            settings = settings_of(record)
            groups.setdefault(repr(settings), Group([], settings)).params.append(record.name)
        optimizer.groups = list(groups.values())
        if kind == "adam" and any(group.settings["weight_decay"] for group in optimizer.groups):
            optimizer.kind = "adamw"
        if kind.endswith("adam"):
            optimizer.rule["eps_before_correction"] = True
        _count_updates(checkpoint, optimizer, members)
        checkpoint.optimizers.append(optimizer)
    rates = (record.settings["lr"].value for record in records if record.optimizer and not record.frozen)
    checkpoint.trainer.learning_rate = next(rates, None)


def _count_updates(checkpoint: Checkpoint, optimizer: Optimizer, members: Sequence[Weights]) -> None:
    step = checkpoint.trainer.step
    counts = {record.name: updates_of(record, step) for record in members}
    trained = [record.name for record in members if not record.frozen]
    optimizer.step = max((count for name in trained if (count := counts[name]) is not None), default=step)
    for name, count in counts.items():
        if count is not None and count != optimizer.step:
            optimizer.state[name]["step"] = full(dtypes.FLOAT32, (), count)
    if step is not None and (other := [name for name in trained if counts[name] != step]):
        message = f"Adam has made {counts[other[0]]} updates of {shorten(other)}, and the trainer {step}"
        checkpoint.findings.append(rules.ADAM_POWERS.finding(message))


class SourceState:
    """What a checkpoint's optimizers hold for each weights record of a template."""

    def __init__(self, checkpoint: Checkpoint, report: Report) -> None:
        self.checkpoint, self.report = checkpoint, report
        self.owners = {name: found for found in checkpoint.optimizers for name in (*found.settings_of(), *found.state)}
        self.kinds: dict[Optimizer | None, str | None] = {o: o.presumed_kind() for o in checkpoint.optimizers}
        self.settings = {name: it for found in checkpoint.optimizers for name, it in found.settings_of().items()}

    def state(self, record: Weights) -> dict[str, Any]:
        return self.owners[record.name].state.get(record.name, {}) if record.name in self.owners else {}

    def slots(self, record: Weights) -> list[Tensor]:
        """All of the record's slots from the source, or none. The template's values are never used."""
        weight, state, owner = self.checkpoint[record.name], self.state(record), self.owners.get(record.name)
        present = [
            slot
            for slot, value in state.items()
            if not isinstance(value, int | float | None) and slot not in COMMON_SLOTS
        ]
        # Slots with no known kind or settings are assumed to be of the template's optimizer.
        is_described = owner and (owner.kind or self.settings.get(record.name))
        kind = self.kinds.get(owner)
        if record.optimizer and is_described and kind not in (record.optimizer, record.optimizer + "w"):
            raise RefusedError(
                f"it is trained by {kind or 'an unknown optimizer'}, but by {record.optimizer} in the template, and "
                "that cannot be changed",
                tensor=record.name,
                remedy="Use a template with the same optimizer, or pass --weights-only.",
            )
        if unexpected := [
            slot for slot in present if slot not in record.slots or not has_shape_of(state[slot], weight)
        ]:
            self.report.lose(f"the template has no place for the optimizer's {shorten(unexpected)} of {record.name}")
        slots = {slot: state[slot] for slot in record.slots if slot in present and slot not in unexpected}
        if owner and "momentum_buffer" in slots and (scale := owner.rule.get("momentum_scale", 1)) != 1:
            if not scale:
                self.report.lose("the momentum was scaled by a learning rate that is zero or unknown")
            slots["momentum_buffer"] = weighted_sum([slots["momentum_buffer"]], [1 / scale if scale else 0])
        if slots and (absent := [slot for slot in record.slots if slot not in slots]):
            self.report.lose(
                f"the optimizer's {shorten(slots)} of {record.name} is of no use without its {shorten(absent)}"
            )
            return []
        return list(slots.values())

    def patches(self, record: Weights, template_step: int | None, *, restarted: bool) -> list[Patch]:
        """The source's settings, and Adam's powers for its number of updates."""
        old = {key: field.value for key, field in record.settings.items()}
        new = {**old, **self._settings(record)} if old else {}
        if "beta1_power" in old:
            count, template_count = 0 if restarted else self._updates(record), updates_of(record, template_step)
            if count and self.settings.get(record.name, {}).get("changed_betas"):
                self.report.lose(
                    "the moments were gathered with other betas, and LBANN's files cannot record that, so `validate` "
                    "may call the output damaged (adam-bound) until it has trained on",
                    "Pass --reset-optimizer to start the moments afresh.",
                )
            if count != template_count or any(new[beta] != old[beta] for beta in ("beta1", "beta2")):
                new |= {power: new[power.removesuffix("_power")] ** count for power in _POWERS}
        return [
            Patch(offset, offset + struct.calcsize(layout), [struct.pack(layout, new[key])])
            for key, (_, offset, layout) in record.settings.items()
        ]

    def _settings(self, record: Weights) -> dict[str, Any]:
        given = {key: to_number(value) for key, value in self.settings.get(record.name, {}).items()}
        if "betas" in given:
            given["beta1"], given["beta2"] = map(to_number, given["betas"])
        owner = self.owners.get(record.name)
        if owner and owner.kind == "adam" and given.get("weight_decay"):
            self.report.lose("the source adds weight decay to the gradient, and LBANN's Adam cannot")
            given["weight_decay"] = 0.0
        if lost := [key for key in _UPDATE_SETTINGS if given.get(key) and key not in record.settings]:
            self.report.lose(f"the template's {record.optimizer} has no setting for the source's {shorten(lost)}")
        if "beta1" in record.settings:
            require_bias_correction(given, "LBANN", self.report)
        if owner and "beta1" in record.settings and not owner.rule.get("eps_before_correction"):
            self.report.add("note", "LBANN adds eps before Adam's bias correction: updates will differ slightly")
        settings = {key: given[key] for key in record.settings if isinstance(given.get(key), int | float)}
        if unknown := [key for key in record.settings if key not in settings and key not in _POWERS]:
            self.report.add(
                "assumed",
                f"the source has no {shorten(unknown, 6)} for {record.optimizer}, so the template's values stay",
            )
        return settings

    def _updates(self, record: Weights) -> int:
        counts = (
            to_number(self.state(record).get("step")),
            self.owners[record.name].step,
            self.checkpoint.trainer.step,
        )
        count = next((count for count in counts if isinstance(count, int | float)), None)
        if count is None:
            raise RefusedError(
                "Adam's bias correction needs the number of updates, and the source does not record it",
                tensor=record.name,
                remedy="Pass --assume step=N, or --weights-only to start the optimizer afresh.",
            )
        return int(count)
