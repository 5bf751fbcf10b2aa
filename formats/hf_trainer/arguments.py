"""What the pickled `TrainingArguments` say about a run, and which arguments resume one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import Instance, RuleKey, map_tree, schedules

from ..codecs.pickles.numpy_values import number

_SHAPES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}


def fields(node: object) -> dict[str, Any]:
    """The attributes of a pickled object; none for anything else."""
    state = node.state if isinstance(node, Instance) else node
    return state if isinstance(state, dict) else {}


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
    """The shape of the schedule, if the arguments name a plain one and it gives the scheduler's own last rate."""
    given = fields(arguments)
    kind = given.get("lr_scheduler_type")
    kind = kind.args[0] if isinstance(kind, Instance) and kind.args else kind
    if not isinstance(kind, str) or kind not in _SHAPES or given.get("lr_scheduler_kwargs") or not end:
        return None
    # A value below 1 is a fraction of the run. transformers 4 calls that `warmup_ratio`.
    warmup = 0 if kind == "constant" else number(given.get("warmup_steps")) or number(given.get("warmup_ratio")) or 0
    warmup = math.ceil(warmup * end) if warmup < 1 else int(warmup)
    schedule = {"shape": _SHAPES[kind], "warmup": warmup, "end": end}
    if scheduler is None:
        return {**schedule, "peak": number(given.get("learning_rate")), "position": 0}
    peak, last = (_first_rate(scheduler.get(key)) for key in ("base_lrs", "_last_lr"))
    position = number(scheduler.get("last_epoch"))
    if None in (peak, last, position) or position < 0 or "lr_lambdas" not in scheduler:
        return None
    schedule |= {"peak": peak, "position": position}
    return schedule if math.isclose(schedules.rate(schedule, position), last, rel_tol=1e-6, abs_tol=1e-15) else None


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
