"""Learning-rate schedules, as `Optimizer.rule["schedule"]` describes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

Schedule = Mapping[str, Any]


def _decay(schedule: Schedule, updates: float, curve: Callable[[float], float]) -> float:
    warmup, floor = schedule.get("warmup", 0), schedule.get("floor", 0)
    length = schedule["end"] - warmup
    progress = min((updates - warmup) / length, 1) if length > 0 else 1
    return float(floor + (schedule["peak"] - floor) * curve(progress))


CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "1-sqrt": lambda x: 1 - math.sqrt(x),
}
SHAPES: dict[str, Callable[[Schedule, float], float]] = {
    "constant": lambda s, _: s["peak"],
    "linear": lambda s, n: _decay(s, n, CURVES["linear"]),
    "cosine": lambda s, n: _decay(s, n, CURVES["cosine"]),
    "stable_decay": lambda s, n: _decay({**s, "warmup": s["stable"]}, max(n, s["stable"]), CURVES[s["curve"]]),
    "polynomial": lambda s, n: _decay(s, n, lambda x: (1 - x) ** s["power"]),
    "inverse_sqrt": lambda s, n: max(s.get("floor", 0), s["peak"] * math.sqrt(max(s.get("warmup", 0), 1) / max(n, 1))),
    "step": lambda s, n: s["peak"] * s["gamma"] ** (n // s["every"]),
    "inverse_time": lambda s, n: s["peak"] / (1 + n * s["decay"]),
}


def rate(schedule: Schedule, updates: float) -> float:
    """The rate of the update that follows `updates` finished ones."""
    warmup, start = schedule.get("warmup", 0), schedule.get("start", 0)
    if updates >= warmup:
        return float(SHAPES[schedule["shape"]](schedule, updates))
    logarithmic = schedule.get("warmup_shape") == "log" and warmup > 1
    progress = math.log(updates + 1) / math.log(warmup) if logarithmic else updates / warmup
    return float(start + (schedule["peak"] - start) * progress)


def shape_keys(state: Mapping[str, Any]) -> set[str]:
    """The keys that tell a PyTorch scheduler's class, which its state does not name."""
    return {key for key in state if not str(key).startswith("_")} - {"base_lrs", "last_epoch", "verbose"}


def of_scheduler(state: Mapping[str, Any], updates: int, steps: int) -> Schedule | None:
    """The schedule of a PyTorch scheduler whose state gives its shape, if it is stepped with each update."""
    peaks = state.get("base_lrs")
    if not (isinstance(peaks, list) and peaks and isinstance(peaks[0], float) and state.get("last_epoch") == updates):
        return None
    origin = {"peak": peaks[0], "position": updates}
    keys = shape_keys(state)
    if keys in ({"gamma"}, {"gamma", "step_size"}):
        return {"shape": "step", "gamma": state["gamma"], "every": state.get("step_size", 1), **origin}
    # Past its end the cosine rises again, and above a floor the groups do not keep their ratio.
    if keys == {"T_max", "eta_min"} and updates + steps <= state["T_max"] and not (state["eta_min"] and peaks[1:]):
        return {"shape": "cosine", "end": state["T_max"], "floor": state["eta_min"], **origin}
    return None
