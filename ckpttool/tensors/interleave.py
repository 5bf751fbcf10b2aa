"""Element-cyclic distributions: part k holds elements k, k + n, k + 2n, ... of an axis."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import TYPE_CHECKING, Any

from .shapes import Shape, with_axis
from .source import Reader
from .tensor import Tensor, zeros

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Interleaved(Tensor):
    __slots__ = ("axis", "parts")

    def __init__(self, parts: list[Tensor], axis: int, shape: Shape) -> None:
        self.parts, self.axis, self.dtype, self.shape = parts, axis, parts[0].dtype, shape

    def operands(self) -> Sequence[Tensor]:
        return self.parts

    def fill(self, out: NDArray[Any], reader: Reader) -> None:
        before = (slice(None),) * self.axis
        for number, part in enumerate(self.parts):
            part.fill(out[(*before, slice(number, None, len(self.parts)))], reader)

    def _take(self, axis: int, indices: range) -> Tensor:
        if axis != self.axis:
            return interleave([part.take(axis, indices) for part in self.parts], self.axis)
        count = len(self.parts)
        period = count // gcd(count, indices.step)
        taken = []
        for phase in range(min(period, len(indices))):
            same_part = indices[phase::period]
            local = range(same_part[0] // count, same_part[-1] // count + 1, same_part.step // count)
            taken.append(self.parts[same_part[0] % count].take(axis, local))
        return interleave(taken, axis)

    def _permute(self, order: Shape) -> Tensor:
        return interleave([part.permute(*order) for part in self.parts], order.index(self.axis))


def interleave(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """The inverse of taking `range(k, length, n)` along `axis` for each k below n."""
    length = sum(part.shape[axis] for part in parts)
    shape = with_axis(parts[0].shape, axis, length)
    for number, part in enumerate(parts):
        expected = with_axis(shape, axis, len(range(number, length, len(parts))))
        if part.shape != expected or part.dtype != parts[0].dtype:
            raise ValueError(f"part {number} of a cyclic distribution is {part}, not of shape {list(expected)}")
    if 0 in shape:
        return zeros(parts[0].dtype, shape)
    filled = list(parts[:length])
    return filled[0] if len(filled) == 1 else Interleaved(filled, axis, shape)
