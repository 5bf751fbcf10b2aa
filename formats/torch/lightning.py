"""The single file that Lightning's Trainer saves, from one of its sharded folders."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Ordered,
    WriteRequest,
    in_torch_terms,
    shorten,
    with_masters_as_weights,
)

from ..codecs.spellings import stored_names
from . import LIGHTNING
from .composing import state_dict
from .optimizers import optimizer_tree, torch_groups

_TRAINING = ("callbacks", "lr_schedulers")
"""What `save_weights_only` leaves out, besides the optimizers."""


def lightning_tree(checkpoint: Checkpoint, request: WriteRequest) -> dict[str, Any]:
    native, report = checkpoint.native[LIGHTNING], request.report
    checkpoint = with_masters_as_weights(checkpoint, report)
    names = {} if request.unwrap else stored_names(native["names"], checkpoint)
    weights = Ordered((names.get(name, name), tensor) for name, tensor in state_dict(checkpoint).items())
    weights.update(native.get("extra_state") or {})
    if not request.with_state:
        return {**{key: v for key, v in native["state"].items() if key not in _TRAINING}, "state_dict": weights}
    if checkpoint.extras:
        report.lose(f"Lightning's file has no place for {shorten(checkpoint.extras)}", "Pass --weights-only.")
    trees = []
    for stored in checkpoint.optimizers:
        optimizer = in_torch_terms(stored, report)
        if optimizer.presumed_kind():
            optimizer = replace(optimizer, groups=torch_groups(optimizer, checkpoint, "load_state_dict", report))
        trees.append(optimizer_tree(optimizer, with_names=True, spell=lambda name: names.get(name, name)))
    known = {*native.get("buffers", weights), *(name for o in checkpoint.optimizers for name in o.params)}
    if trees and (frozen := [name for name in checkpoint.weights if known.isdisjoint((name, names.get(name)))]):
        message = f"DeepSpeed kept the frozen {shorten(frozen, 2)} out of the optimizer; configure_optimizers must too"
        report.add("note", message)
    return {**native["state"], "state_dict": weights, **({"optimizer_states": trees} if trees else {})}
