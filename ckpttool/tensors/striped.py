"""A tensor split evenly over the flat buffers of all ranks, as in ZeRO-3, without an object for each rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

from .shapes import Shape
from .source import Reader, Source, Span
from .spliced import SHORT_BYTES
from .tensor import Concat, Cropped, Detail, Tensor, View, joined_spans, zeros

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FEW_RANKS = 8


class Stripes(Source):
    """The shares of one tensor end to end. A plan takes them for one file, so its size does not grow with the ranks."""

    name = "the shares of all ranks"

    def __init__(self, buffers: Sequence[Tensor], offset: int, width: int) -> None:
        self.buffers, self.offset, self.width, self.dtype = buffers, offset, width, buffers[0].dtype
        self.size = len(buffers) * width * self.dtype.itemsize
        self.are_plain = set(map(type, buffers)) == {View}

    def ranks(self, first: int, count: int) -> range:
        """Those that hold `count` elements from flat index `first` on."""
        return range(first // self.width, -(-(first + count) // self.width))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        raise TypeError("only a plan refers to the shares of all ranks as one file")


class Striped(Tensor):
    """The elements from flat index `first` on. The slice of each rank is created only when it is needed."""

    __slots__ = ("first", "stripes")

    def __init__(self, stripes: Stripes, first: int, shape: Shape) -> None:
        self.stripes, self.first, self.dtype, self.shape = stripes, first, stripes.dtype, shape

    def simplify(self) -> Tensor:
        """Short shares stay as they are: a model of small tensors would have millions."""
        few = _FEW_RANKS if self.stripes.width * self.dtype.itemsize > SHORT_BYTES else 1
        return self._concat() if len(self._ranks()) <= few else self

    def _ranks(self) -> range:
        return self.stripes.ranks(self.first, self.numel)

    def _shares(self) -> Iterator[Tensor]:
        first, stop, width, offset = self.first, self.first + self.numel, self.stripes.width, self.stripes.offset
        for rank in self._ranks():
            low, high = max(first - rank * width, 0), min(stop - rank * width, width)
            yield self.stripes.buffers[rank]._take(0, range(offset + low, offset + high))

    def _concat(self) -> Tensor:
        shares = list(self._shares())
        return (shares[0] if len(shares) == 1 else Concat(shares, 0)).reshape(*self.shape)

    def spans(self) -> list[Span] | None:
        return joined_spans(self._shares())

    def views(self, detail: Detail = "exact") -> Iterator[View]:
        if detail == "planned" and self.stripes.are_plain:
            size = self.dtype.itemsize
            yield View(self.stripes, self.first * size, self.dtype, (self.numel,), (size,))
            return
        for share in self._shares():
            yield from share.views(detail)

    def operands(self) -> Sequence[Tensor]:
        ranks = self._ranks()
        return self.stripes.buffers[ranks.start : ranks.stop]

    def fill(self, out: NDArray[Any], reader: Reader) -> None:
        self._concat().fill(out, reader)

    def _take(self, axis: int, indices: range) -> Tensor:
        if axis:
            return Cropped(self, axis, indices)
        if indices.step != 1:
            return self._take_eagerly(axis, indices)
        first = self.first + indices.start * prod(self.shape[1:])
        return Striped(self.stripes, first, (len(indices), *self.shape[1:])).simplify()

    def _take_eagerly(self, axis: int, indices: range) -> Tensor:
        return self._concat()._take_eagerly(axis, indices)

    def _permute(self, order: Shape) -> Tensor:
        return self._concat().permute(*order)

    def _reshape(self, shape: Shape) -> Tensor:
        return Striped(self.stripes, self.first, shape)


def striped(buffers: Sequence[Tensor], offset: int, width: int, shape: Shape) -> Tensor:
    """Take `width` elements at `offset` from each flat buffer, concatenate them, and cut the result to `shape`."""
    if prod(shape) > width * len(buffers) or not 0 <= offset <= min(buffer.shape[0] for buffer in buffers) - width:
        raise ValueError(f"{len(buffers)} shares of {width} elements at {offset} cannot fill the shape {list(shape)}")
    if not prod(shape):
        return zeros(buffers[0].dtype, shape)
    return Striped(Stripes(buffers, offset, width), 0, shape).simplify()
