"""Weights that mean nothing without their scales: fp8, GPTQ, AWQ, bitsandbytes and the like."""

from __future__ import annotations

import re

from ..checkpoint.checkpoint import Checkpoint

_COMPANION = re.compile(r"scale|^(qzeros|g_idx|SCB)$|zero_point|absmax|quant_(map|state)|^weight_(shape|format|g_idx)$")
_PACKED = ("qweight", "weight_packed")


def quantized_sets(checkpoint: Checkpoint) -> list[list[str]]:
    """For each quantized module, the names of its weights, and then of everything needed to interpret them."""
    modules: dict[str, tuple[list[str], list[str]]] = {}
    for name, tensor in checkpoint.weights.items():
        # bitsandbytes and quanto put a weight's parts below its own name.
        module, nested, rest = name.rpartition(".weight.")
        module, _, part = (module, "", rest) if nested else name.rpartition(".")
        if _COMPANION.search(part):
            modules.setdefault(module, ([], []))[1].append(name)
        elif part in _PACKED or (tensor.dtype.itemsize == 1 and tensor.dtype.kind != "bool"):
            modules.setdefault(module, ([], []))[0].append(name)
    return [[*weights, *companions] for weights, companions in modules.values() if weights and companions]


def scale_names(checkpoint: Checkpoint) -> list[str]:
    """In a quantized model, every scale, including those of activations and caches."""
    names = checkpoint.weights if quantized_sets(checkpoint) else ()
    return [name for name in names if name.endswith(("_scale", "_scale_inv"))]


def has_plain_weights(checkpoint: Checkpoint) -> bool:
    """Whether no tensor has a type that codes are stored in. Buffers are masks or 64-bit counts."""
    types = {tensor.dtype for tensor in checkpoint.weights.values()}
    return all(each.kind == "bool" or each.itemsize > (1 if each.is_float else 4) for each in types)
