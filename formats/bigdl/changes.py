"""--set in the fields of BigDL's optimizers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpttool.adapter import Change, Checkpoint, RefusedError, schedulers

from .java import JavaObject
from .training import kind_of

_FIELDS = {
    "learning_rate": "learningRate",
    "weight_decay": "weightDecay",
    "adam_beta1": "beta1",
    "adam_beta2": "beta2",
    "adam_epsilon": "Epsilon",
}
_RELATIVE = ("Default", "Step", "MultiStep", "Poly", "Exponential", "NaturalExp", "EpochStep", "EpochDecay")
"""The schedules that multiply the base rate, and hold no rate but that of the last update."""


def with_change(checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
    """The writer copies the optimizers of the source or the template, so it is told what to change in them."""
    if not change.is_output:
        return checkpoint
    if change.key == "step":
        optimizers = [replace(o, step=None if o.step is None else change.value) for o in checkpoint.optimizers]
        change.report.add("note", "the epoch stays, and BigDL starts it again")
        return replace(checkpoint, optimizers=optimizers)
    if change.about != "optimizer":
        return None
    if (native := checkpoint.native.get("bigdl")) is None:
        raise change.refusal("the optimizer's settings come from the template", "Write the snapshot, then change that.")
    if change.key in ("learning_rate", "weight_decay") and any(
        optimizer.rule.get("per_element_settings") for optimizer in checkpoint.optimizers
    ):
        raise change.refusal("the run has a rate or a decay for each element", "Change them in the program.")
    changes = [*native.get("changes", ()), [change.key, change.old, change.value]]
    return replace(checkpoint, native={**checkpoint.native, "bigdl": {**native, "changes": changes}})


def changed_fields(method: JavaObject, checkpoint: Checkpoint) -> dict[str, Any]:
    fields = dict(method.fields)
    names = {ours: theirs for theirs, ours in kind_of(method).settings.items()} | _FIELDS
    for key, old, new in checkpoint.native.get("bigdl", {}).get("changes", ()):
        if not isinstance(fields.get(name := names.get(key, key)), float):
            raise RefusedError(f"{key} cannot be set: BigDL's {method.simple_name} has none", remedy="Leave it out.")
        keeps_ratio = old and key in ("learning_rate", "weight_decay")
        fields[name] = schedulers.scaled(fields[name], old, new) if keeps_ratio else new
        if key == "learning_rate" and isinstance(schedule := fields.get("learningRateSchedule"), JavaObject):
            if schedule.simple_name.removeprefix("SGD$") not in _RELATIVE:
                message = f"{key} cannot be set: the schedule {schedule.simple_name} has rates of its own"
                raise RefusedError(message, remedy="Change the schedule in the program.")
            fields["learningRateSchedule"] = copy = JavaObject(schedule.kind, **schedule.fields)
            if "currentRate" in copy.fields:
                copy.fields["currentRate"] = schedulers.scaled(copy.fields["currentRate"], old, new)
    return fields
