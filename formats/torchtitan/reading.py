"""What torchtitan's entries mean, beyond what any DCP folder's do."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckpttool.adapter import Checkpoint, Optimizer, ReadRequest, UsageError, to_number
from ckpttool.architectures import dimensions

from ..torch.optimizers import with_entries_renamed
from ..torch.training import NATIVE
from .fused_qkv import parts_by_fused_name, with_split_entries

FUSED = "fused_qkv"
"""In DCP's native data: the optimizer's fused entries, each by the name that it has if it could not be split."""


def with_trainer_state(checkpoint: Checkpoint, request: ReadRequest) -> Checkpoint:
    native = checkpoint.native[NATIVE]
    if len(checkpoint.optimizers) != 1:
        return checkpoint
    (optimizer,), stored = checkpoint.optimizers, native["tree"].get("lr_scheduler")
    if checkpoint.trainer.scheduler is None and isinstance(stored, dict) and type(stored.get("last_epoch")) is int:
        checkpoint.trainer.scheduler = scheduler_state(optimizer, stored["last_epoch"])
    trained = set(optimizer.params)
    if fused := [name for name in parts_by_fused_name(checkpoint.weights) if name in trained]:
        native[FUSED] = {f"#{number}": name for number, name in enumerate(fused)}
        if heads := key_heads(replace(checkpoint, config={**checkpoint.config, **request.facts})):
            checkpoint.optimizers = with_split_entries(checkpoint, heads)
        else:
            unnamed = with_entries_renamed(optimizer, {name: index for index, name in native[FUSED].items()})
            why = "they fuse wq, wk and wv by heads; --config gives the model_type and its heads"
            checkpoint.optimizers = [replace(unnamed, named_by=why)]
    return checkpoint


def key_heads(checkpoint: Checkpoint) -> int | None:
    with suppress(UsageError):
        return dimensions(checkpoint).get("num_key_value_heads")
    return None


def scheduler_state(optimizer: Optimizer, position: int) -> dict[str, Any]:
    """That of torchtitan's LambdaLR, of which later releases store only `last_epoch`."""
    rates = [to_number(group.settings.get("lr")) for group in optimizer.groups]
    peaks = [to_number(g.settings.get("initial_lr", rate)) for g, rate in zip(optimizer.groups, rates, strict=True)]
    state = {"base_lrs": peaks, "last_epoch": position, "_step_count": position + 1, "_is_initial": False}
    return {**state, "_get_lr_called_within_step": False, "_last_lr": rates, "lr_lambdas": [None] * len(rates)}
