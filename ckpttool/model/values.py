"""Numbers from bits and back, without importing ml_dtypes for the common types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType

Bits = NDArray[Any]

_CACHE_ELEMENTS = 1 << 16
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14
_INFINITY = {FLOAT64: 0x7FF << 52, FLOAT32: 0xFF << 23, FLOAT16: 0x7C00, BFLOAT16: 0x7F80}
_FLOAT32_BITS_THAT_OVERFLOW = {BFLOAT16: 0x7F7F8000, FLOAT16: 0x477FF000}
_BFLOAT16_NAN = 0x7FC0


def decode(bits: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """The values in a type that numpy computes with: narrow floats become float32."""
    if dtype == BFLOAT16:
        wide = bits.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)
    if dtype.name == "complex32":
        return np.array(bits)[..., None].view(np.float16).astype(np.float32).view(np.complex64)[..., 0]
    values = bits.view(dtype.numpy())
    return values.astype(np.float32) if dtype.is_float and dtype.itemsize < 4 else values


def largest_magnitude(bits: NDArray[Any]) -> int:
    """The bits of the largest absolute value of IEEE floats. NaN ranks above infinity."""
    sign = 1 << (8 * bits.itemsize - 1)
    positive, negative = int(bits.view(f"i{bits.itemsize}").max()), int(bits.max()) - sign
    return max(positive, negative, 0)


def all_finite(bits: NDArray[Any], dtype: DType) -> bool:
    if dtype in _INFINITY:
        return largest_magnitude(bits) < _INFINITY[dtype]
    return dtype.kind not in ("float", "complex") or bool(np.isfinite(decode(bits, dtype)).all())


def cast_into(out: NDArray[Any], target: DType, bits: NDArray[Any], dtype: DType) -> bool:
    """Round to nearest even, as torch does, and say whether a finite value did not fit."""
    with np.errstate(all="ignore"):
        values = decode(bits, dtype)
        if target.itemsize >= 4:
            out.view(target.numpy())[...] = values
            return dtype.itemsize > target.itemsize and _overflowed(values, out, target)
        # torch narrows a double in two steps, through float32.
        single = np.asarray(values, np.float32, order="C")
        ordinary = largest_magnitude(single.view(np.uint32)) < _FLOAT32_BITS_THAT_OVERFLOW.get(target, 0)
        if target == BFLOAT16 or ordinary:
            _in_blocks(_bfloat16_bits if target == BFLOAT16 else _float16_bits, single.view(np.uint32), out)
        else:
            out.view(target.numpy())[...] = single
        if ordinary:
            return False
        if target == BFLOAT16:
            out[np.isnan(single)] = _BFLOAT16_NAN
        if target.name == "float8_e4m3fn":
            # It has no infinity, and torch saturates.
            beyond = np.isnan(decode(out, target)) & ~np.isnan(single)
            out[beyond] = np.where(np.signbit(single), 0xFE, 0x7E)[beyond]
            return bool(beyond.any())
        return _overflowed(values, out, target)


def _overflowed(values: NDArray[Any], out: NDArray[Any], target: DType) -> bool:
    return not all_finite(out, target) and bool((np.isfinite(values) & ~np.isfinite(decode(out, target))).any())


def _in_blocks(rounding: Callable[[Bits, Bits, Bits], None], bits: Bits, out: Bits) -> None:
    """Integer arithmetic on blocks that stay in the cache is several times faster than numpy's own conversion."""
    flat = bits.reshape(-1)
    result = out.reshape(-1) if out.flags.c_contiguous else np.empty(flat.size, np.uint16)
    scratch = np.empty((2, min(flat.size, _CACHE_ELEMENTS)), np.uint32)
    for start in range(0, flat.size, _CACHE_ELEMENTS):
        block = flat[start : start + _CACHE_ELEMENTS]
        rounding(block, scratch[0, : block.size], scratch[1, : block.size])
        result[start : start + block.size] = scratch[0, : block.size]
    if not out.flags.c_contiguous:
        out[...] = result.reshape(out.shape)


def _bfloat16_bits(bits: Bits, rounded: Bits, _spare: Bits) -> None:
    np.right_shift(bits, 16, out=rounded)
    rounded &= 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16


def _float16_bits(bits: Bits, rounded: Bits, spare: Bits) -> None:
    """For finite results. Adding 2**13 times a value's own power of two rounds its significand into the low bits."""
    power = spare.view(np.float32)
    np.bitwise_and(bits, 0xFF << 23, out=spare)
    np.clip(power, _SMALLEST_NORMAL_FLOAT16, np.inf, out=power)
    spare += 13 << 23
    np.bitwise_and(bits, 0x7FFFFFFF, out=rounded)
    np.add(rounded.view(np.float32), power, out=rounded.view(np.float32))
    spare >>= 13
    rounded += spare
    rounded -= 126 << 10
    np.right_shift(bits, 16, out=spare)
    spare &= 0x8000
    rounded |= spare
