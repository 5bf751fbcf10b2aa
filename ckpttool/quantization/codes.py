"""The arithmetic that all schemes share: unpacking codes from words, and (code - zero) x scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from ..tensors import dtypes
from ..tensors.computed import Box, Kernel, computed, floats, held
from ..tensors.shapes import Shape
from ..tensors.source import Reader
from ..tensors.tensor import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

Levels = tuple[float, ...]
"""The value of each code."""
FLOAT4: Levels = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
EXPONENTS: Levels = (*(2.0 ** (code - 127) for code in range(255)), math.nan)


def _float8(exponent_bits: int, bias: int, special: dict[int, float]) -> Levels:
    steps = 1 << 7 - exponent_bits
    sizes = [
        (code % steps + steps * (code >= steps)) / steps * 2.0 ** (max(code // steps, 1) - bias) for code in range(128)
    ]
    sizes = [special.get(code, size) for code, size in enumerate(sizes)]
    return tuple(special.get(code, size) for code, size in enumerate([*sizes, *(-size for size in sizes)]))


LEVELS_OF_TYPE: dict[str, Levels] = {
    "float8_e4m3fn": _float8(4, 7, {127: math.nan}),
    "float8_e4m3fnuz": _float8(4, 8, {128: math.nan}),
    "float8_e5m2": _float8(5, 15, {124: math.inf, 125: math.nan, 126: math.nan, 127: math.nan}),
    "float8_e8m0fnu": EXPONENTS,
    "int8": (*range(128), *range(-128, 0)),
}


class _Unpack(Kernel):
    def __init__(self, bits: int, word_bits: int, order: Sequence[int]) -> None:
        self.bits, self.order = bits, order
        group = math.lcm(bits, word_bits)
        self.codes, self.words = group // bits, group // word_bits

    def regions(self, box: Box) -> Sequence[Box | None]:
        groups = box.blocks((1, self.codes)).columns
        return [Box(box.rows, slice(groups.start * self.words, groups.stop * self.words))]

    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        import numpy as np

        codes = np.ascontiguousarray(inputs[0].peek(reader)).view(np.uint8)
        if self.bits == 4:
            wide = codes.astype(np.uint16)
            codes = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
        elif self.bits < 8:
            bits = np.unpackbits(codes, axis=1, bitorder="little").reshape(len(codes), -1, self.bits)
            codes = np.packbits(bits, axis=2, bitorder="little")[..., 0]
        if self.order:
            codes = codes.reshape(len(codes), -1, len(self.order)).take(self.order, axis=2).reshape(codes.shape)
        start = box.columns.start % self.codes
        return codes[:, start : start + box.shape[1]]


def unpack(words: Tensor, bits: int, length: int, axis: int = 1, order: Sequence[int] = ()) -> Tensor:
    """`length` codes along an axis, from a stream of bits with the lowest first. `order` picks within each word."""
    if axis == 0:
        return unpack(words.transposed(), bits, length, 1, order).transposed()
    kernel = _Unpack(bits, 8 * words.dtype.itemsize, order)
    if words.shape[1] != (needed := -(-length * bits // (8 * words.dtype.itemsize))):
        raise ValueError(f"{length} codes of {bits} bits take {needed} words, but there are {words.shape[1]}")
    whole = words.pad(1, -(-length // kernel.codes) * kernel.words)
    return computed(kernel, [whole], dtypes.UINT8, (words.shape[0], length), "")


@cache
def _table(levels: Levels) -> NDArray[Any]:
    import numpy as np

    return np.array(levels, np.float32)


class _LookUp(Kernel):
    def __init__(self, levels: Levels) -> None:
        self.levels = levels

    def regions(self, box: Box) -> Sequence[Box | None]:
        return [box]

    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        return _table(self.levels).take(inputs[0].peek(reader), mode="wrap")


def look_up(codes: Tensor, levels: Levels, name: str) -> Tensor:
    return computed(_LookUp(levels), [codes], dtypes.FLOAT32, codes.shape, name)


class _Scale(Kernel):
    """The inputs are the codes, the scales, perhaps the zeros, and perhaps each column's group."""

    def __init__(
        self, levels: Levels, block: Shape, has_zeros: bool, groups: int, factor: float, offset: float
    ) -> None:
        self.levels, self.block, self.has_zeros, self.groups = levels, block, has_zeros, groups
        self.factor, self.offset = factor, offset

    def regions(self, box: Box) -> Sequence[Box | None]:
        blocks = Box(box.rows, slice(0, self.groups)) if self.groups else box.blocks(self.block)
        return [box, *[blocks] * (1 + self.has_zeros), *[None] * bool(self.groups)]

    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        def spread(tensor: Tensor) -> NDArray[Any]:
            if self.groups:
                return floats(tensor, reader).take(held(inputs[-1])[box.columns].astype(int), axis=1)
            return box.spread(floats(tensor, reader), self.block)

        values: NDArray[Any] = _table(self.levels).take(inputs[0].peek(reader), mode="wrap")
        if self.has_zeros:
            values -= spread(inputs[2])
        values *= spread(inputs[1])
        if self.factor != 1:
            values *= self.factor
        if self.offset:
            values += self.offset
        return values


def scaled(
    codes: Tensor,
    levels: Levels,
    scales: Tensor,
    block: Shape,
    name: str,
    *,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    factor: float = 1,
    offset: float = 0,
) -> Tensor:
    """(level - zero) x scale x factor + offset in float32, with a scale and a zero for each block of codes.

    `groups` gives each column's block, where the blocks are not adjacent columns.
    """
    grid = Box(*(slice(0, length) for length in codes.shape)).blocks(block).shape
    for what, tensor in (("scales", scales), ("zeros", zeros)):
        if tensor is not None and tensor.shape != grid:
            message = f"{list(codes.shape)} in blocks of {list(block)} needs {list(grid)} {what}"
            raise ValueError(f"{message}, but there are {list(tensor.shape)}")
    if groups is not None:
        numbers = floats(groups) if groups.shape == codes.shape[1:] else None
        if numbers is None or not 0 <= numbers.min() <= numbers.max() < grid[1]:
            raise ValueError(f"expected one of {grid[1]} groups for each of {codes.shape[1]} inputs")
    if scales.dtype.itemsize == 1:
        scales = look_up(scales, LEVELS_OF_TYPE.get(scales.dtype.name, EXPONENTS), name)
    kernel = _Scale(levels, block, zeros is not None, 0 if groups is None else grid[1], factor, offset)
    inputs = [tensor for tensor in (codes, scales, zeros, groups) if tensor is not None]
    return computed(kernel, inputs, dtypes.FLOAT32, codes.shape, name)
