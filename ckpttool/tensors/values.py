"""Numbers from bits and back, without importing ml_dtypes for the common types."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, FLOAT64, DType
from .shapes import round_up

Bits = NDArray[Any]

BLOCK_ELEMENTS = 1 << 19
"""Smaller blocks are no faster, and make threads contend for the GIL."""
_E4M3 = BY_NAME["float8_e4m3fn"]
SPACING = {FLOAT64: 2.0**-52, FLOAT32: 2.0**-23, FLOAT16: 2.0**-10, BFLOAT16: 2.0**-7}
"""The largest relative distance between neighbouring values."""
UNDERFLOW = {FLOAT64: 2.0**-1022, FLOAT32: 2.0**-126, FLOAT16: 2.0**-24, BFLOAT16: 2.0**-126}
"""Smaller values may have become zero."""
FIRST_NON_FINITE = {
    "float64": 0x7FF << 52,
    "float32": 0xFF << 23,
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float8_e4m3fn": 0x7F,
    "float8_e5m2": 0x7C,
}
_FAST = {BFLOAT16: ("bf16", 0x7F7F), FLOAT16: ("f16", 0x477F), _E4M3: ("e4m3", 0x43E8)}
"""numkong's name for a type, and the high 16 bits of the smallest float32 that may overflow it."""
_BFLOAT16_NAN = 0x7FC0
_thread = threading.local()


def scratch_arrays(count: int, *dtypes: Any) -> list[NDArray[Any]]:
    """Reused arrays, valid until this thread's next call. Allocating new ones costs more than the arithmetic."""
    pitch = round_up(count * max(np.dtype(dtype).itemsize for dtype in dtypes), 64)
    if len(getattr(_thread, "memory", ())) < pitch * len(dtypes):
        _thread.memory = np.empty(pitch * len(dtypes), np.uint8)
    return [np.frombuffer(_thread.memory, dtype, count, number * pitch) for number, dtype in enumerate(dtypes)]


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
    if dtype.name in FIRST_NON_FINITE:
        return largest_magnitude(bits) < FIRST_NON_FINITE[dtype.name]
    return dtype.kind not in ("float", "complex") or bool(np.isfinite(decode(bits, dtype)).all())


def cast_into(out: NDArray[Any], target: DType, bits: NDArray[Any], dtype: DType) -> bool:
    """Round to nearest even, as torch does, and say whether a finite value did not fit."""
    with np.errstate(all="ignore"):
        values = decode(bits, dtype)
        if target.itemsize >= 4:
            out.view(target.numpy())[...] = values
            return dtype.itemsize > target.itemsize and _has_overflow(values, out, target)
        # torch narrows a double in two steps, through float32.
        single = np.asarray(values, np.float32, order="C")
        if target in _FAST and largest_magnitude(single.view(np.uint32)) < _FAST[target][1] << 16:
            _round(single, out, target)
            return False
        out.view(target.numpy())[...] = single
        if target == BFLOAT16:
            out[np.isnan(single)] = _BFLOAT16_NAN
        if target == _E4M3:
            # It has no infinity, and torch saturates.
            beyond = np.isnan(decode(out, target)) & ~np.isnan(single)
            out[beyond] = np.where(np.signbit(single), 0xFE, 0x7E)[beyond]
            return bool(beyond.any())
        return _has_overflow(values, out, target)


def store(out: NDArray[Any], dtype: DType, values: NDArray[Any], name: str, losses: set[str]) -> None:
    """Round computed values into `out`. Minus infinity is no loss, since masks hold it."""
    source = FLOAT64 if values.itemsize == 8 else FLOAT32
    if cast_into(out, dtype, values.view(source.bits()), source):
        losses.add(f"{name} has values that overflow {dtype}")
    elif not all_finite(out, dtype) and not (values < np.inf).all():
        losses.add(f"{name} would hold NaN or Inf")


def _has_overflow(values: NDArray[Any], out: NDArray[Any], target: DType) -> bool:
    return not all_finite(out, target) and bool((np.isfinite(values) & ~np.isfinite(decode(out, target))).any())


def high_halves(bits: Bits, out: Bits) -> None:
    """Put the high 16 bits of each 32-bit number in `out`. A view offset by two bytes saves a shift."""
    np.copyto(out[:-1], bits.view(np.uint8)[2:-2].view(np.uint32), casting="unsafe")
    out[-1] = bits[-1] >> 16


def _round(values: NDArray[Any], out: Bits, target: DType) -> None:
    """Narrow float32 with the processor's own instructions. numkong rounds as torch does, but mishandles NaN."""
    import numkong

    # It refuses unaligned values, and a file may hold a tensor at any offset.
    rounded = numkong.astype(np.require(values.reshape(-1), requirements=["C", "A"]), _FAST[target][0])
    out[...] = np.frombuffer(rounded, out.dtype).reshape(out.shape)


class Excess(NamedTuple):
    """How many elements exceed a limit, and the worst value among them."""

    elements: int = 0
    worst: float = 0.0

    def plus(self, other: Excess) -> Excess:
        return Excess(self.elements + other.elements, max(self.worst, other.worst))


def rounding_error(weight: Bits, dtype: DType, master: Bits, master_dtype: DType) -> Excess:
    """The elements of `weight` that are not `master` rounded up or down. Some trainers round stochastically."""
    if dtype == master_dtype and np.array_equal(weight, master):
        return Excess()
    if (dtype, master_dtype) == (BFLOAT16, FLOAT32):
        (steps,) = scratch_arrays(master.size, np.uint16)
        high_halves(master, steps)
        if np.subtract(weight, steps, out=steps).max() <= 1:
            return Excess()
    spacing, floor = (max(table[dtype], table[master_dtype]) for table in (SPACING, UNDERFLOW))
    excess = Excess()
    for start in range(0, weight.size, BLOCK_ELEMENTS):
        exact = decode(master[start : start + BLOCK_ELEMENTS], master_dtype)
        gap = np.abs(decode(weight[start : start + BLOCK_ELEMENTS], dtype) - exact)
        beyond = gap > np.abs(exact) * spacing + floor
        if beyond.any():
            gap = gap[beyond & np.isfinite(gap)]
            excess = excess.plus(Excess(gap.size, float(gap.max(initial=0))))
    return excess
