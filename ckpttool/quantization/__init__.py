"""The real values of a quantized model, as lazy tensors. A config's `quant_method` names the scheme."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from .. import faults
from ..architectures.quantized import quantized_sets
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.rearrange import Move, rearrange
from ..errors import RefusedError, UnsupportedError
from ..report import Report
from ..tensors import dtypes
from ..tensors.build import file_of
from ..tensors.elementwise import cast
from ..tensors.tensor import Tensor
from ..text import pluralize, shorten

if TYPE_CHECKING:
    from .scheme import Scheme, Stored

_SCHEMES = {
    "fp8": "floats:Fp8",
    "fbgemm_fp8": "floats:Fp8",
    "mxfp4": "floats:Mxfp4",
    "compressed-tensors": "compressed_tensors:CompressedTensors",
    "bitsandbytes": "bitsandbytes:BitsAndBytes",
    "gptq": "integers:Gptq",
    "awq": "integers:Awq",
}
_OF_ACTIVATIONS = re.compile(
    r"[._](input|output|activation|[qkv]|kv)_(global_)?(scale(_ub)?|zero_point)$|\.input_scale_ub$"
)
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json", "recipe.yaml")


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `quantization_config`, which a model with towers may nest. Empty if there is none."""
    parts = (config, *(part for part in config.values() if isinstance(part, dict)))
    return next((dict(found) for part in parts if isinstance(found := part.get("quantization_config"), dict)), {})


def method_of(config: Mapping[str, Any]) -> str | None:
    settings = settings_of(config)
    is_early_bitsandbytes = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    return (
        str(settings.get("quant_method", "bitsandbytes" if is_early_bitsandbytes else "unknown")) if settings else None
    )


def real_values(checkpoint: Checkpoint) -> Checkpoint:
    """For looking at a model: dequantized, if it is quantized by a scheme that is known."""
    with suppress(UnsupportedError, RefusedError):
        # A config that calls plain weights quantized must go on saying so, since a loader believes it.
        if method_of(checkpoint.config) and (real := dequantize(checkpoint, Report())).weights != checkpoint.weights:
            return real
    return checkpoint


def dequantize(checkpoint: Checkpoint, report: Report, *, unrounded: bool = False) -> Checkpoint:
    """The weights get the type of the model's other matrices, or with `unrounded` stay in float32."""
    method, weights = method_of(checkpoint.config), checkpoint.weights
    if method is None and (sets := quantized_sets(checkpoint)):
        message = f"{shorten(sets[0])} are quantized, but no quantization_config says how"
        raise RefusedError(message, file=checkpoint.path, remedy="Pass --config with the model's config.json.")
    if method is None:
        return checkpoint
    if method not in _SCHEMES:
        remedy = f"ckpttool knows {', '.join(_SCHEMES)}. Dequantize it with the library that made it."
        raise UnsupportedError(f"it is quantized by {method}", file=checkpoint.path, remedy=remedy)
    scheme: Scheme = resolve_name(f"{__name__}.{_SCHEMES[method]}")(settings_of(checkpoint.config))
    found = {stored: _dequantize(scheme, stored) for stored in _quantized_weights(scheme, weights)}
    used = {name for stored in found for name in stored.used}
    dtype = dtypes.FLOAT32 if unrounded else _usual_type({n: t for n, t in weights.items() if n not in used})
    moves = [
        Move(list(stored.used), [stored.name], _constant(cast(value, dtype, stored.name)))
        for stored, value in found.items()
    ]
    if trained := [name for optimizer in checkpoint.optimizers for name in optimizer.state if name in used]:
        raise RefusedError(
            f"the optimizer has state for the quantized {shorten(trained)}",
            remedy="Convert it with --weights-only first, and then dequantize that output.",
        )
    if others := [name for name in weights if name not in used and _OF_ACTIVATIONS.search(name)]:
        report.add("dropped", f"{shorten(others)}, which quantize activations or the cache")
    result = rearrange(checkpoint, [*moves, *(Move([name], []) for name in others)])
    for name, *parts in quantized_sets(result):
        message = f"it is quantized with {shorten(parts)}, which is no form of {method} that ckpttool knows"
        raise UnsupportedError(message, file=file_of(weights[name]), tensor=name, remedy="Check the config.")
    for name, tensor in result.weights.items():
        if tensor.dtype.name.startswith("float8") or (tensor.dtype.itemsize == 1 and name.endswith(".weight")):
            message = f"it is {tensor.dtype}, but has no scale"
            raise faults.QUANTIZED_BROKEN.error(message, file=file_of(tensor), tensor=name)
    report.add("cast", f"{pluralize(len(found), 'weight')} dequantized from {method}")
    files = {name: data for name, data in checkpoint.files.items() if name not in _SETTINGS_FILES}
    return replace(result, config=_without_settings(checkpoint.config), files=files)


def _constant(value: Tensor) -> Any:
    return lambda _: [value]


def _quantized_weights(scheme: Scheme, weights: Mapping[str, Tensor]) -> list[Stored]:
    from .scheme import Stored

    stems = {
        name.removesuffix(marker): own
        for marker, own in scheme.markers.items()
        for name in weights
        if name.endswith(marker)
    }
    return [Stored(weights, stem, stem + own) for stem, own in stems.items()]


def _dequantize(scheme: Scheme, stored: Stored) -> Tensor:
    try:
        return scheme.dequantize(stored)
    except (KeyError, ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError) as error:
        # The settings are any JSON, and the parts have any shapes.
        why = f"{error.args[0]} is missing" if isinstance(error, KeyError) else str(error)
        file = file_of(stored.weights[next(iter(stored.used))]) if stored.used else None
        raise faults.QUANTIZED_BROKEN.error(f"it cannot be dequantized: {why}", file=file, tensor=stored.name) from None


def _usual_type(weights: Mapping[str, Tensor]) -> dtypes.DType:
    sizes = Counter[dtypes.DType]()
    for tensor in weights.values():
        sizes[tensor.dtype] += tensor.numel
    return next((dtype for dtype, _ in sizes.most_common() if dtype.is_float and dtype.itemsize > 1), dtypes.BFLOAT16)


def _without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {
        key: value for key, value in config.items() if key not in ("quantization_config", "_pre_quantization_dtype")
    }
    return {key: _without_settings(value) if isinstance(value, dict) else value for key, value in kept.items()}
