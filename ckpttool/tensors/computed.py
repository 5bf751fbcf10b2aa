"""Matrices that are computed box by box from others: dequantized weights, merged adapters and block scales."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .dtypes import FLOAT32, DType
from .shapes import Shape
from .source import Reader
from .tensor import Detail, Tensor, View, zeros

if TYPE_CHECKING:
    from numpy.typing import NDArray

ELEMENTS_IN_CACHE = 1 << 18
"""How many elements a kernel gets at once, so that its passes over them stay in the processor's cache."""


class Box(NamedTuple):
    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def of(self, matrix: Tensor) -> Tensor:
        return matrix.narrow(0, self.rows.start, self.rows.stop).narrow(1, self.columns.start, self.columns.stop)

    def blocks(self, block: Shape) -> Box:
        """The blocks of this size that it touches."""
        return Box(*(slice(part.start // n, -(-part.stop // n)) for part, n in zip(self, block, strict=True)))

    def spread(self, values: NDArray[Any], block: Shape) -> NDArray[Any]:
        """A value for each of its `blocks`, repeated so that it broadcasts over the box."""
        for axis in (1, 0):
            if block[axis] > 1 and values.shape[axis] > 1:
                start = self[axis].start % block[axis]
                inside = slice(start, start + self.shape[axis])
                values = values.repeat(block[axis], axis)[(slice(None), inside) if axis else inside]
        return values


class Kernel(ABC):
    """A picklable function. It holds no tensors, since its attributes are its identity for --resume."""

    checks_values = True

    @abstractmethod
    def regions(self, box: Box) -> Sequence[Box | None]:
        """The part of each input that the box needs. None stands for one that is read whole, and only once."""

    @abstractmethod
    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        """The box from those parts: float32 values, which are then rounded, or else the bits of the result."""


class Computed(Tensor):
    __slots__ = ("flipped", "indices", "inputs", "name", "operation")

    def __init__(
        self, kernel: Kernel, inputs: Sequence[Tensor], dtype: DType, name: str, indices: Sequence[range], flipped: bool
    ) -> None:
        self.operation, self.inputs, self.dtype, self.name = kernel, inputs, dtype, name
        self.indices, self.flipped = indices, flipped
        self.shape = tuple(map(len, reversed(indices) if flipped else indices))

    def rounded_to(self, dtype: DType) -> Computed:
        return Computed(self.operation, self.inputs, dtype, self.name, self.indices, self.flipped)

    def operands(self) -> Sequence[Tensor]:
        return self.inputs

    def views(self, detail: Detail = "exact") -> Iterator[View]:
        for tensor, region in zip(self.inputs, self.operation.regions(_bounds(*self.indices)), strict=True):
            if region:
                yield from (region.of(tensor).transposed() if self.flipped else region.of(tensor)).views(detail)
            else:
                # Planning all of it for every box would read it many times. A corner has its checksums verified.
                for view in tensor.views():
                    yield View(view.source, view.offset, view.dtype, (), (), view.big_endian)

    def fill(self, out: NDArray[Any], reader: Reader) -> None:
        import numpy as np

        from .values import store

        (rows, columns), out = self.indices, out.T if self.flipped else out
        count = max(ELEMENTS_IN_CACHE // (len(columns) * columns.step * rows.step), 1)
        for start in range(0, len(rows), count):
            box = _bounds(rows[start : start + count], columns)
            regions = zip(self.inputs, self.operation.regions(box), strict=True)
            with np.errstate(all="ignore"):
                result = self.operation.compute([part.of(t) if part else t for t, part in regions], box, reader)
            result = result[:: rows.step, :: columns.step]
            if result.dtype == np.float32:
                store(out[start : start + count], self.dtype, result, self.name, reader.losses)
            else:
                out[start : start + count] = result

    def _take(self, axis: int, indices: range) -> Tensor:
        chosen = list(self.indices)
        chosen[axis ^ self.flipped] = chosen[axis ^ self.flipped][indices.start : indices.stop : indices.step]
        return Computed(self.operation, self.inputs, self.dtype, self.name, chosen, self.flipped)

    def _permute(self, order: Shape) -> Tensor:
        return Computed(self.operation, self.inputs, self.dtype, self.name, self.indices, not self.flipped)


def _bounds(rows: range, columns: range) -> Box:
    return Box(slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1))


def computed(kernel: Kernel, inputs: Sequence[Tensor], dtype: DType, shape: Shape, name: str) -> Tensor:
    """A matrix from matrices. A value that is not finite is reported, under `name`, as a loss when it is written."""
    rows, columns = shape
    return (
        Computed(kernel, inputs, dtype, name, (range(rows), range(columns)), False)
        if all(shape)
        else zeros(dtype, shape)
    )


def floats(tensor: Tensor, reader: Reader | None = None) -> NDArray[Any]:
    """The values in float32. Do not modify them."""
    from .values import decode

    return decode(tensor.peek(reader or Reader()), tensor.dtype).astype("float32", copy=False)


@lru_cache(maxsize=16)
def held(tensor: Tensor) -> NDArray[Any]:
    """The `floats` of a small input that many boxes need."""
    return floats(tensor)


class _Reduce(Kernel):
    def __init__(self, block: Shape, measure: Literal["largest", "norm", "mean"]) -> None:
        self.block, self.measure = block, measure

    def regions(self, box: Box) -> Sequence[Box | None]:
        return [None]

    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        return _once(inputs[0], self.block, self.measure)(lambda: self._reduce(inputs[0]))[box]

    def _reduce(self, matrix: Tensor) -> NDArray[Any]:
        import numpy as np

        (rows, columns), is_norm = matrix.shape, self.measure == "norm"
        combine = np.maximum if self.measure == "largest" else np.add
        result = np.zeros(Box(slice(0, rows), slice(0, columns)).blocks(self.block).shape)
        count = max(ELEMENTS_IN_CACHE // columns, 1)
        for start in range(0, rows, count):
            values = floats(matrix.narrow(0, start, min(start + count, rows)))
            values = np.abs(values) if self.measure == "largest" else values.astype(np.float64) ** (1 + is_norm)
            across = combine.reduceat(values, range(0, columns, self.block[1]), axis=1)
            blocks, firsts = np.unique(np.arange(start, start + len(values)) // self.block[0], return_index=True)
            result[blocks] = combine(result[blocks], combine.reduceat(across, firsts))
        result /= math.prod(self.block) if self.measure == "mean" else 1
        return (np.sqrt(result) if is_norm else result).astype(np.float32)


@lru_cache(maxsize=512)
def _once(*_: object) -> Callable[[Callable[[], Any]], NDArray[Any]]:
    """The threads that need one result wait for the first to compute it."""
    lock, results = threading.Lock(), list[Any]()

    def result(compute: Callable[[], Any]) -> Any:
        with lock:
            results[:] = results or [compute()]
        return results[0]

    return result


def reduce_blocks(matrix: Tensor, block: Shape, measure: Literal["largest", "norm", "mean"], name: str) -> Tensor:
    """The largest magnitude or norm of each block, or the mean of each whole one. It takes a pass of its own."""
    shape = tuple(-(-length // size) for length, size in zip(matrix.shape, block, strict=True))
    return computed(_Reduce(block, measure), [matrix], FLOAT32, shape, name)


class _Repeat(Kernel):
    def regions(self, box: Box) -> Sequence[Box | None]:
        return [Box(slice(0, 1), box.columns)]

    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        return floats(inputs[0], reader).repeat(box.shape[0], axis=0)


def repeat_row(row: Tensor, count: int, name: str) -> Tensor:
    return computed(_Repeat(), [row], FLOAT32, (count, row.shape[1]), name)
