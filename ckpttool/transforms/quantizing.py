"""From quantized weights to their real values, and from those to block FP8."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from ..architectures.anatomy import language_config
from ..architectures.loading import float32_weights
from ..checkpoint.checkpoint import Checkpoint
from ..errors import RefusedError, missing_fact
from ..quantization import dequantize, method_of
from ..report import Report
from ..tensors.tensor import Tensor
from ..text import pluralize, shorten
from . import Transform

_LINEAR = re.compile(
    r"(?P<parent>.*\.[0-9]+\..*)\.(?P<leaf>(?!c_)\w+_proj(_with_mqa)?|w[123]|fc[12])\.weight"
    r"|.*layers\.[0-9]+\.\w+\.(query_key_value|dense|dense_h_to_4h|dense_4h_to_h)\.weight"
)
"""Projections inside the layers. transformers scales only a plain nn.Linear: not GPT-2's, nor Falcon's in `h.N`."""
_EXPERT = re.compile(r"(.*\.experts)\.")
_PRECISE = re.compile(r"vis(ion|ual)|audio|projector|mixer|mamba|router|\.gate\.|indexer|\.expert_[0-9]")
"""Other towers, routers, state-space layers, whose kernels read their weights directly, and experts in a dict."""
_FUSED_BY_SERVERS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "qkv_a"),
}


@dataclass(frozen=True)
class Dequantize(Transform):
    """With `unrounded`, the weights stay in float32 for a later cast."""

    unrounded: bool = False

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        # The readers of some formats show real values already, and keep the stored form beside them.
        packed = {name: form for name, form in checkpoint.packed.items() if form.kind != "quantized"}
        if count := len(checkpoint.packed) - len(packed):
            report.add("cast", f"{pluralize(count, 'weight')} dequantized")
        elif not method_of(checkpoint.config):
            report.add("note", "--dequantize changed nothing, as no weight is quantized")
        return dequantize(replace(checkpoint, packed=packed), report, unrounded=self.unrounded)


@dataclass(frozen=True)
class QuantizeFp8(Transform):
    """Block FP8 as transformers stores it. The weights must have the names that transformers saves."""

    changes, pending = "storage", ("quantized weights are finite",)

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        from ..quantization.floats import FP8_BLOCK, quantize_fp8

        if method := method_of(checkpoint.config):
            raise RefusedError(f"it is already quantized by {method}", remedy="Pass --dequantize too.")
        if "model_type" not in checkpoint.config:
            raise missing_fact("model_type", "for the config that says how the model is quantized")
        chosen, weights = _to_quantize(checkpoint, FP8_BLOCK[0]), dict[str, Tensor]()
        if not chosen:
            message = _why_none(checkpoint, FP8_BLOCK[0])
            raise RefusedError(message, file=checkpoint.path, remedy="Leave out --quantize.")
        for name, weight in checkpoint.weights.items():
            names = [name, f"{name}_scale_inv"] if name in chosen else [name]
            weights.update(zip(names, quantize_fp8(weight, name) if name in chosen else [weight], strict=True))
        left = [name for name, tensor in checkpoint.with_aliases().items() if tensor.ndim > 1 and name not in chosen]
        modules = sorted({_module(name) for name in left} | {"lm_head"})
        report.add("cast", f"{pluralize(len(chosen), 'weight')} to block FP8; left as they were: {shorten(modules)}")
        settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        config = {**settings, "weight_block_size": list(FP8_BLOCK), "modules_to_not_convert": modules}
        return replace(checkpoint, weights=weights, config={**checkpoint.config, "quantization_config": config})


def _why_none(checkpoint: Checkpoint, block: int) -> str:
    if any(map(_LINEAR.fullmatch, checkpoint.weights)):
        return f"none of its projections can be stored in FP8, which needs both sides to divide into blocks of {block}"
    return (
        "transformers applies FP8 scales only in plain nn.Linear layers, and no projection of this "
        f"{checkpoint.config['model_type']} model is known to be one, so on a GPU it would compute wrongly"
    )


def _module(name: str) -> str:
    """transformers replaces the experts of a layer as one module."""
    return match[1] if (match := _EXPERT.match(name)) else name.removesuffix(".weight")


def _to_quantize(checkpoint: Checkpoint, block: int) -> set[str]:
    """Weights that a loader fuses are quantized together, or not at all."""
    weights, tied = checkpoint.weights, set(checkpoint.ties.values())
    precise = tied | float32_weights(checkpoint.config, weights, "bfloat16")
    width = language_config(checkpoint.config).get("hidden_size")
    groups: dict[str, dict[str, bool]] = defaultdict(dict)
    for name, tensor in weights.items():
        match = _LINEAR.fullmatch(name) if tensor.ndim == 2 else None
        # A stack of experts must be outputs by inputs, and have no bias.
        is_stack = tensor.ndim == 3 and (
            (name.endswith("experts.gate_up_proj") and tensor.shape[2] == width)
            or (name.endswith("experts.down_proj") and tensor.shape[1] == width)
        )
        fits = tensor.dtype.is_float and not any(length % block for length in tensor.shape[-2:])
        fused = match and not _EXPERT.match(name) and _FUSED_BY_SERVERS.get(match["leaf"])
        group = groups[f"{match['parent']}.{fused}" if match and fused else _module(name)]
        group[name] = bool(match or is_stack) and fits and name not in precise and not _PRECISE.search(name)
    return {name for group in groups.values() if all(group.values()) for name in group}
