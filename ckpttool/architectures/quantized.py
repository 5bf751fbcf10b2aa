"""Weights that mean nothing without their scales: fp8, GPTQ, AWQ, bitsandbytes and the like."""

from __future__ import annotations

import re

from ..model.checkpoint import Checkpoint

_COMPANION = re.compile(
    r"(?P<module>.+)\.(qweight|qzeros|scales|g_idx|SCB|weight_(scale(_inv|_2)?|packed|zero_point|shape|g_idx|format)"
    r"|(input|activation)_scale|scale_(weight|input)|weight\.(absmax|quant_map|nested_\w+|quant_state\.\w+))"
)


def quantized_sets(checkpoint: Checkpoint) -> list[list[str]]:
    """For each quantized module, the names of its weight and of everything needed to interpret it."""
    sets: dict[str, list[str]] = {}
    for match in filter(None, map(_COMPANION.fullmatch, checkpoint.weights)):
        sets.setdefault(match["module"], []).append(match[0])
    for name, tensor in checkpoint.weights.items():
        module = name.removesuffix(".weight")
        narrow = tensor.dtype.itemsize == 1 and name != module
        if narrow and f"{module}.scale" in checkpoint.weights:
            sets.setdefault(module, []).append(f"{module}.scale")
        if name != module and module in sets:
            sets[module].insert(0, name)
    return [
        names
        for names in sets.values()
        if any(checkpoint.weights[n].dtype.itemsize == 1 or not checkpoint.weights[n].dtype.is_float for n in names)
    ]
