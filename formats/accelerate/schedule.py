"""accelerate steps a scheduler once for each process, so its counts scale with their number."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ckpttool.adapter import Instance, Report, expect, shorten

_LENGTHS = ("last_epoch", "T_max", "step_size", "total_iters", "T_0", "T_i", "T_cur", "milestones", "_milestones")
_UNCHANGED = (
    *("base_lrs", "_last_lr", "_step_count", "_is_initial", "_get_lr_called_within_step", "verbose", "lr_lambdas"),
    *("gamma", "eta_min", "factor", "start_factor", "end_factor", "power", "T_mult"),
)
_REMEDY = "--keep-schedule leaves it as it is; the schedule then runs faster or slower than before."


class _Inexact(Exception):
    """A setting has no equal at the new number of processes."""


def rescaled(
    name: str, state: dict[str, Any], updates: Sequence[int | None], old: int, new: int, report: Report
) -> dict[str, Any]:
    """The state that gives each update the rate that it would have had. `updates` are the optimizers' counts."""
    position, known = state.get("last_epoch"), [count for count in updates if count is not None]
    if type(position) is not int or "patience" in state:
        report.lose(
            f"how {name} counts its steps is not known, and accelerate advances it once per process in each update",
            _REMEDY,
        )
        return state
    if known and position not in [count * old for count in known]:
        # With split_batches, or with step_scheduler_with_optimizer off, it is stepped once.
        if position not in known and not position % old:
            message = (
                f"{name} is at {position} after {shorten(known)} updates, so it may not advance once per process in "
                "each update"
            )
            report.lose(message, _REMEDY)
        return state
    try:
        result = _scaled(state, old, new)
    except _Inexact as error:
        report.lose(f"{name}'s {error} cannot be scaled from {old} processes to {new}", _REMEDY)
        return state
    report.add(
        "assumed",
        f"accelerate advances a scheduler once per process in each update, so the position in {name} changes from "
        f"{position} to {result['last_epoch']}. The script must multiply "
        "the schedule's lengths by num_processes; if it does not, or sets split_batches, pass --keep-schedule",
    )
    return result


def per_update(state: dict[str, Any], updates: int | None, processes: int | None) -> dict[str, Any]:
    """As other frameworks count it, where that can be done exactly."""
    if updates and processes and state.get("last_epoch") == updates * processes:
        with suppress(_Inexact):
            return _scaled(state, processes, 1)
    return state


def _scaled(state: dict[str, Any], old: int, new: int) -> dict[str, Any]:
    def scale(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [scale(key, each) for each in value]
        if isinstance(value, Instance) and value.class_name == "collections.Counter" and value.args:
            return Instance(value.maker, ({scale(key, at): times for at, times in dict(value.args[0]).items()},))
        # A scheduler that waits for its turn is at -1.
        if type(value) is not int or (value > 0 and value * new % old):
            raise _Inexact(f"{key} of {value!r:.40}")
        return value * new // old if value > 0 else value

    if unknown := [key for key in state if key not in (*_LENGTHS, *_UNCHANGED, "_schedulers")]:
        raise _Inexact(shorten(unknown))
    result = {key: scale(key, value) if key in _LENGTHS else value for key, value in state.items()}
    if isinstance(state.get("gamma"), float) and state.keys().isdisjoint(("step_size", "milestones")):
        result["gamma"] = state["gamma"] ** (old / new)
    if "_schedulers" in state:
        result["_schedulers"] = [_scaled(inner, old, new) for inner in expect(state["_schedulers"], [dict])]
    if type(state.get("_step_count")) is int and type(state.get("last_epoch")) is int:
        result["_step_count"] += result["last_epoch"] - state["last_epoch"]
    return result
