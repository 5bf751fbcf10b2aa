"""What the pickled `TrainingArguments` say about a run, and which arguments resume one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import Instance, RuleKey, map_tree, schedules

from ..codecs.pickles.numpy_values import number

_SETTINGS = {
    **dict.fromkeys(("linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt"), ()),
    "polynomial": ("lr_end", "power"),
    "cosine_with_min_lr": ("min_lr", "min_lr_rate"),
    "warmup_stable_decay": ("num_decay_steps", "num_stable_steps", "min_lr_ratio", "decay_type"),
}
"""The kinds of schedule that are known, with the `lr_scheduler_kwargs` that are."""


def fields(node: object) -> dict[str, Any]:
    """The attributes of a pickled object; none for anything else."""
    state = node.state if isinstance(node, Instance) else node
    return state if isinstance(state, dict) else {}


def enum_value(node: object) -> object:
    """The text of a pickled enum member; anything else as it is."""
    return node.args[0] if isinstance(node, Instance) and node.args else node


def positive(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None


def process_count(arguments: object) -> int | None:
    return positive(fields(fields(arguments).get("distributed_state")).get("num_processes"))


def splits_batches(arguments: object) -> bool:
    """Whether the batch size counts the rows of all processes together."""
    return bool(fields(fields(arguments).get("accelerator_config")).get("split_batches"))


def for_processes(arguments: Any, count: int, per_device: int, accumulation: int | None) -> Any:
    """A copy that describes the resumed run, since a reader takes the size of the run from it."""
    copy = map_tree(arguments, lambda node: node)
    fields(fields(copy).get("distributed_state")).update(num_processes=count)
    fields(copy).update(per_device_train_batch_size=per_device)
    if accumulation:
        fields(copy).update(gradient_accumulation_steps=accumulation)
    return copy


def schedule_of(arguments: object, scheduler: Mapping[str, Any] | None, end: int | None) -> dict[str, Any] | None:
    """The shape of the schedule, if the arguments name a known one and it gives the scheduler's own last rate."""
    given = fields(arguments)
    kind = enum_value(given.get("lr_scheduler_type"))
    if not isinstance(kind, str) or kind not in _SETTINGS or not end:
        return None
    # A value below 1 is a fraction of the run. transformers 4 calls that `warmup_ratio`.
    warmup = 0 if kind == "constant" else number(given.get("warmup_steps")) or number(given.get("warmup_ratio")) or 0
    warmup = math.ceil(warmup * end) if warmup < 1 else int(warmup)
    if scheduler is None:
        return _shaped(kind, given, {"warmup": warmup, "end": end, "peak": number(given.get("learning_rate"))})
    peak, last = (_first_rate(scheduler.get(key)) for key in ("base_lrs", "_last_lr"))
    position = number(scheduler.get("last_epoch"))
    if None in (peak, last, position) or position < 0 or "lr_lambdas" not in scheduler:
        return None
    schedule = _shaped(kind, given, {"warmup": warmup, "end": end, "peak": peak, "position": position})
    fits = schedule and math.isclose(schedules.rate(schedule, position), last, rel_tol=1e-6, abs_tol=1e-15)
    return schedule if fits else None


def _shaped(kind: str, given: Mapping[str, Any], schedule: dict[str, Any]) -> dict[str, Any] | None:
    own, schedule = given.get("lr_scheduler_kwargs") or {}, {"position": 0, **schedule}
    if not isinstance(own, dict) or own.keys() - _SETTINGS[kind]:
        return None
    if not _SETTINGS[kind]:
        # With no warm-up, inverse_sqrt has a time scale of its own.
        is_known = kind != "inverse_sqrt" or schedule["warmup"]
        return {"shape": kind.removesuffix("_with_warmup"), **schedule} if is_known else None
    peak, rate, curve = schedule["peak"], number(given.get("learning_rate")), own.get("decay_type", "cosine")
    own = {key: value for key, value in own.items() if key != "decay_type" and value is not None}
    are_numbers = all(type(value) in (int, float) and value >= 0 for value in own.values())
    if not (peak and rate and are_numbers and str(curve) in schedules.CURVES):
        return None
    # Trainer turns a floor into a fraction of its argument, which need not be the stored peak.
    if kind == "polynomial":
        power = {"shape": "linear"} if own.get("power", 1) == 1 else {"shape": kind, "power": own["power"]}
        return {**power, **schedule, "floor": peak * own.get("lr_end", 1e-7) / rate}
    if kind == "cosine_with_min_lr":
        return {"shape": "cosine", **schedule, "floor": peak * own.get("min_lr_rate", own.get("min_lr", 0) / rate)}
    length, floor = own.get("num_decay_steps", 0), peak * own.get("min_lr_ratio", 0)
    stable = schedule["warmup"] + own["num_stable_steps"] if "num_stable_steps" in own else schedule["end"] - length
    decay = {"curve": curve, "stable": stable, "end": stable + length, "start": floor, "floor": floor}
    return {"shape": "stable_decay", **schedule, **decay} if length else None


def _first_rate(rates: object) -> Any:
    """torchao's and capturable optimizers keep their rates in tensors."""
    return number(rates[0]) if isinstance(rates, list) and rates else None


def arguments_for(rule: Mapping[RuleKey, Any]) -> str:
    """The arguments under which Trainer clips and schedules as another framework did."""
    wanted = {"max_grad_norm": rule.get("max_grad_norm")}
    if schedule := rule.get("schedule"):
        shape, floor = schedule["shape"], schedule.get("floor")
        kinds = {"constant": "constant_with_warmup", "linear": "linear", "cosine": "cosine"}
        extra = None
        if floor and shape != "constant":
            kinds = {"linear": "polynomial", "cosine": "cosine_with_min_lr"}
            extra = {"lr_end" if shape == "linear" else "min_lr": floor}
        if shape in kinds:
            wanted |= {
                "lr_scheduler_type": kinds[shape],
                "lr_scheduler_kwargs": extra,
                "warmup_steps": round(schedule.get("warmup", 0)),
                "max_steps": round(schedule["end"]) if schedule.get("end") else None,
            }
    return ", ".join(f"{name}={value!r}" for name, value in wanted.items() if value is not None)
