"""--set in DeepSpeed's scheduler, client state and record of its config."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpttool.adapter import BETAS, Change, Checkpoint, map_tree

from ..torch.changes import changed_tree, with_model_change
from ..torch.changes import with_change as with_script_change
from .folders import NATIVE, TRAINER
from .settings import setting


def with_change(checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
    if TRAINER in checkpoint.native:
        from .trainer import with_trainer_change

        result = with_trainer_change(checkpoint, change)
    elif change.about == "model":
        return with_model_change(checkpoint, change)
    else:
        # A single file's or Lightning's entries may become the client state.
        result = with_script_change(checkpoint, change._replace(is_output=False))
    if result is None or change.about == "model":
        return result
    if "last_batch_iteration" in (scheduler := change.before.trainer.scheduler or {}):
        if change.key == "learning_rate" and change.is_output:
            remedy = "Change scheduler.params or optimizer.params.lr in the DeepSpeed config; that is all it takes."
            raise change.refusal("DeepSpeed's own scheduler takes its rates from the config at every step", remedy)
        if change.key == "step":
            position = max(scheduler["last_batch_iteration"] + change.value - change.old, -1)
            result = replace(
                result, trainer=replace(result.trainer, scheduler={**scheduler, "last_batch_iteration": position})
            )
    if native := change.before.native.get(NATIVE):
        clients = [changed_tree(client, result, change)[0] for client in native.get("clients") or ()]
        own = {**native, "clients": clients, "config": _config(native.get("config"), change)}
        result = replace(result, native={**result.native, NATIVE: own})
    return result


def _config(stored: Any, change: Change) -> Any:
    config = map_tree(stored, lambda node: node)
    if isinstance(given := setting(config, "optimizer", "params"), dict) and change.about == "optimizer":
        given.update(change.record(given))
        if change.key in BETAS and isinstance(betas := given.get("betas"), list | tuple):
            given["betas"] = [change.value if name == change.key else b for name, b in zip(BETAS, betas, strict=False)]
    if isinstance(given := setting(config, "scheduler", "params"), dict) and change.key == "learning_rate":
        given.update({key: change.scaled(given[key]) for key in ("warmup_min_lr", "warmup_max_lr") if key in given})
    return config
