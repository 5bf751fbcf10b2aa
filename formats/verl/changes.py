"""--set in verl's saves. The writer takes the optimizer and the scheduler from the checkpoint."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.adapter import Change, Checkpoint, with_extra_steps

from .folders import NATIVE


def with_change(checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
    native = change.before.native.get(NATIVE)
    if not (change.is_output and native):
        return checkpoint
    if change.about != "run":
        if "critic" in native:
            change.report.add("note", "only the actor is changed; --part critic changes the critic")
        return checkpoint
    if change.key != "step":
        return None
    if "critic" in native:
        raise change.refusal("the critic has a schedule of its own", "Change actor and critic one by one, with --part.")
    number = None if native["number"] is None else max(native["number"] + change.value - change.old, 0)
    optimizers = list(map(with_extra_steps, checkpoint.optimizers))
    return replace(
        checkpoint, optimizers=optimizers, native={**checkpoint.native, NATIVE: {**native, "number": number}}
    )
