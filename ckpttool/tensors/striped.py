"""A tensor split evenly over the flat buffers of all ranks, as in ZeRO-3, without an object for each rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

from .shapes import Shape
from .source import Reader, Span
from .tensor import Concat, Cropped, Tensor, View, zeros

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FEW_RANKS = 8


class Striped(Tensor):
    """The elements from flat index `first` on. The slice of each rank is created only when it is needed."""

    __slots__ = ("buffers", "first", "offset", "width")

    def __init__(self, buffers: Sequence[Tensor], offset: int, width: int, first: int, shape: Shape) -> None:
        self.buffers, self.offset, self.width, self.first = buffers, offset, width, first
        self.dtype, self.shape = buffers[0].dtype, shape

    def simplify(self) -> Tensor:
        return self._concat() if len(self._ranks()) <= _FEW_RANKS else self

    def _ranks(self) -> range:
        return range(self.first // self.width, -(-(self.first + self.numel) // self.width))

    def _shares(self) -> Iterator[Tensor]:
        first, stop, width, offset = self.first, self.first + self.numel, self.width, self.offset
        for rank in self._ranks():
            low, high = max(first - rank * width, 0), min(stop - rank * width, width)
            yield self.buffers[rank]._take(0, range(offset + low, offset + high))

    def _concat(self) -> Tensor:
        shares = list(self._shares())
        return (shares[0] if len(shares) == 1 else Concat(shares, 0)).reshape(*self.shape)

    def spans(self) -> list[Span] | None:
        return Concat(list(self._shares()), 0).spans()

    def views(self) -> Iterator[View]:
        for share in self._shares():
            yield from share.views()

    def operands(self) -> Sequence[Tensor]:
        return self.buffers[self._ranks().start : self._ranks().stop]

    def fill(self, out: NDArray[Any], reader: Reader) -> None:
        self._concat().fill(out, reader)

    def _take(self, axis: int, indices: range) -> Tensor:
        if axis:
            return Cropped(self, axis, indices)
        if indices.step != 1:
            return self._take_eagerly(axis, indices)
        first = self.first + indices.start * prod(self.shape[1:])
        return Striped(self.buffers, self.offset, self.width, first, (len(indices), *self.shape[1:])).simplify()

    def _take_eagerly(self, axis: int, indices: range) -> Tensor:
        return self._concat()._take_eagerly(axis, indices)

    def _permute(self, order: Shape) -> Tensor:
        return self._concat().permute(*order)

    def _reshape(self, shape: Shape) -> Tensor:
        return Striped(self.buffers, self.offset, self.width, self.first, shape)


def striped(buffers: Sequence[Tensor], offset: int, width: int, shape: Shape) -> Tensor:
    """Take `width` elements at `offset` from each flat buffer, concatenate them, and cut the result to `shape`."""
    if prod(shape) > width * len(buffers) or not 0 <= offset <= min(buffer.shape[0] for buffer in buffers) - width:
        raise ValueError(f"{len(buffers)} shares of {width} elements at {offset} cannot fill the shape {list(shape)}")
    return Striped(buffers, offset, width, 0, shape).simplify() if prod(shape) else zeros(buffers[0].dtype, shape)
