"""Changing the stored state of a learning-rate scheduler."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from ...report import Report
from ...tensors.build import full
from ...tensors.inert import Instance
from ...tensors.tensor import Tensor
from .schedules import shape_keys
from .settings import to_number

RATES = (
    *("lr", "initial_lr", "max_lr", "min_lr", "base_lrs", "_last_lr", "max_lrs", "min_lrs", "eta_min"),
    *("base_values", "lr_min", "warmup_lr_init"),
)
"""The keys of a group or a scheduler that hold a rate."""
_LIKE_A_RATE = re.compile(r"(^|_)(lrs?|learning_rate)$")


def like(old: Any, number: float) -> Any:
    """A number in the form in which the old one is stored."""
    return full(old.dtype, old.shape, number) if isinstance(old, Tensor) else number


def scaled(value: Any, old: float, new: float) -> Any:
    """A number, or each of a list, times `new / old`. `old` itself becomes exactly `new`."""
    if isinstance(value, list | tuple):
        return type(value)(scaled(each, old, new) for each in value)
    number = to_number(value)
    return like(value, new * (number / old)) if isinstance(number, int | float) and number else value


def with_peak(state: Mapping[str, Any], old: float, new: float, report: Report) -> dict[str, Any]:
    result = dict(state)
    for key, value in state.items():
        if key in RATES:
            result[key] = scaled(value, old, new)
        elif key == "_schedulers" and isinstance(value, list | tuple):
            result[key] = type(value)(with_peak(s, old, new, report) if isinstance(s, dict) else s for s in value)
        elif key == "lr_lambdas" and any(_holds_a_rate(each) for each in value or ()):
            report.lose("the scheduler's function holds a rate of its own, which cannot be changed with the peak")
        elif _holds_a_rate({key: value}):
            report.lose(f"it is not known whether the scheduler's {key} should change with the peak, so it stays")
    return result


def _holds_a_rate(state: object) -> bool:
    entries = state.items() if isinstance(state, dict) else ()
    return any(_LIKE_A_RATE.search(str(key)) and value and isinstance(value, float | list) for key, value in entries)


def rate_at(state: Mapping[str, Any], peak: float, position: int) -> float | None:
    """The closed form of a PyTorch scheduler whose state gives its shape."""
    keys = shape_keys(state)
    if keys in ({"gamma"}, {"gamma", "step_size"}):
        return float(peak * state["gamma"] ** (position // state.get("step_size", 1)))
    if keys == {"gamma", "milestones"}:
        stones = state["milestones"]
        times = dict(stones.args[0] if isinstance(stones, Instance) else stones)
        return float(peak * state["gamma"] ** sum(n for at, n in times.items() if int(at) <= position))
    if keys == {"T_max", "eta_min"}:
        floor = state["eta_min"]
        return float(floor + (peak - floor) * (1 + math.cos(math.pi * position / state["T_max"])) / 2)
    done = min(position / state["total_iters"], 1) if state.get("total_iters") else 1
    if keys == {"start_factor", "end_factor", "total_iters"}:
        return float(peak * (state["start_factor"] + (state["end_factor"] - state["start_factor"]) * done))
    if keys == {"factor", "total_iters"}:
        return float(peak * (state["factor"] if done < 1 else 1))
    return float(peak * (1 - done) ** state["power"]) if keys == {"power", "total_iters"} else None


def at_position(state: Mapping[str, Any], position: int, rates: list[float]) -> dict[str, Any]:
    result = {**state, "last_epoch": position}
    if type(state.get("_step_count")) is int:
        result["_step_count"] = max(state["_step_count"] + position - state["last_epoch"], 1)
    if isinstance(last := state.get("_last_lr"), list | tuple) and len(last) == len(rates):
        result["_last_lr"] = type(last)(map(like, last, rates))
    return result
