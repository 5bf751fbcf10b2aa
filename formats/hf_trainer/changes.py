"""--set in Trainer's own files."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.adapter import Change, Checkpoint, map_tree

from . import NATIVE
from .arguments import fields

_INTERVALS = ("logging_steps", "save_steps", "eval_steps")


def with_change(checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
    if change.is_output and change.key == "samples":
        batch = checkpoint.trainer.batch_size
        step = f"={change.value // batch}" if batch else ""
        raise change.refusal("Trainer derives the data position from the step", f"Pass --set step{step}.")
    if change.about == "run" and change.key not in ("step", *_INTERVALS):
        return None
    if change.is_output and change.key == "step":
        change.report.add("note", f"Trainer resumes after {change.value:,} updates' worth of its data")
    native = dict(change.before.native.get(NATIVE, {}))
    if change.key in _INTERVALS and not native.get("state"):
        checkpoint = replace(checkpoint, facts=checkpoint.facts.without(change.key))
        checkpoint.facts[change.key] = change.value
    if not native or change.about == "model":
        return checkpoint
    if state := native["state"]:
        native["state"] = state = {**state, **({change.key: change.value} if change.key in _INTERVALS else {})}
        if change.key == "step":
            if state["global_step"] and state.get("epoch"):
                state["epoch"] *= change.value / state["global_step"]
            history = [
                entry for entry in state.get("log_history") or () if fields(entry).get("step", 0) <= change.value
            ]
            state.update(global_step=change.value, log_history=history)
    native["arguments"] = map_tree(native["arguments"], lambda node: node)
    if change.key != "step" and change.key in fields(native["arguments"]):
        fields(native["arguments"])[change.key] = change.value
    return replace(checkpoint, native={**checkpoint.native, NATIVE: native})
