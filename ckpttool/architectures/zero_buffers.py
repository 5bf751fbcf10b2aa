"""Buffers that only another framework's model has, and with which it computes the same as long as they are zero."""

from __future__ import annotations

from dataclasses import replace

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.rearrange import drop_weights
from ..report import Report
from ..tensors import dtypes
from ..tensors.tensor import zeros
from ..text import shorten
from .families import Naming
from .families.family import pattern


def without_zero_buffers(checkpoint: Checkpoint, naming: Naming, report: Report) -> Checkpoint:
    weights = checkpoint.weights
    found = [name for end in naming.zeros for name in weights if pattern(naming.layer_prefix + end).fullmatch(name)]
    if used := [name for name in found if weights[name].ndim != 1 or weights[name].numpy().any()]:
        report.lose(
            f"{shorten(used)} is not zero, and the target's model has no place for it: its results would differ"
        )
    elif found:
        report.add("dropped", f"{shorten(found)}, which is zero, and which the target's model does not have")
    return drop_weights(checkpoint, found) if found else checkpoint


def with_zero_buffers(checkpoint: Checkpoint, naming: Naming, report: Report) -> Checkpoint:
    added = {
        naming.layer_prefix.format(layer=match["layer"]) + end: zeros(dtypes.FLOAT32, weight.shape[:1])
        for end, buffer in naming.zeros.items()
        for name, weight in checkpoint.weights.items()
        if buffer.written and (match := pattern(naming.layer_prefix + buffer.rows_of).fullmatch(name))
    }
    if added:
        report.add("made up", f"zeros for {shorten(added)}, which the source's model does not have")
    return replace(checkpoint, weights={**checkpoint.weights, **added})
