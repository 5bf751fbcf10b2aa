"""--set in the schedulers that accelerate saved."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.adapter import Change, Checkpoint

from . import NATIVE


def with_change(checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
    native = change.before.native.get(NATIVE, {})
    if change.about == "run" and change.is_output:
        why = "save_state stores no progress, which the script takes from the folder's name or a state of its own"
        raise change.refusal(why, "Change it there.")
    if change.is_output and native.get("parts"):
        change.report.add("note", "only the first model and its optimizers are changed")
    if change.key != "learning_rate" or not native.get("schedulers"):
        return checkpoint
    names, own = list(native["schedulers"]), [style["index"] for style in native["optimizers"]]
    if len(own) != len(native["updates"]):
        if len(names) != len(native["updates"]):
            raise change.refusal("the files do not say which optimizer each scheduler drives", "Set it in the script.")
        names = [names[index] for index in own]
    schedulers = native["schedulers"] | {name: change.scheduler(native["schedulers"][name]) for name in names}
    return replace(checkpoint, native={**checkpoint.native, NATIVE: {**native, "schedulers": schedulers}})
