"""--set in InfiniTrain's counters and scheduler."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.adapter import Change, Checkpoint

from ..codecs.data_position import require_batch_size


def with_change(checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
    native = change.before.native.get("infinitrain", {})
    keeps_scheduler = change.options.get("infinitrain_generation") in (None, "lr-scheduler")
    if change.key == "learning_rate" and native.get("scheduler") and keeps_scheduler:
        entries = {
            key: [code, change.scaled(value) if key.endswith(("base_lr", "recover_lr")) else value]
            for key, (code, value) in native["scheduler"].items()
        }
        return replace(checkpoint, native={**checkpoint.native, "infinitrain": {**native, "scheduler": entries}})
    if not change.is_output:
        return checkpoint
    if change.about == "optimizer":
        raise change.refusal("InfiniTrain takes it from its command line or source", "Change it there.")
    if change.key == "samples":
        require_batch_size(checkpoint, change)
    if change.about == "model" and not change.key.endswith("tie_word_embeddings"):
        raise change.refusal("InfiniTrain builds the model from its own config or --llmc_filepath", "Change it there.")
    return checkpoint if change.about == "model" or change.key in ("step", "samples") else None
