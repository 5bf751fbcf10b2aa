"""A lazy tensor: a dtype, a shape and an expression that says where its bytes are.

Slicing, reshaping and permuting are pushed down to the leaves, so a region of any tensor names only the bytes it needs.
The subclasses create one another, which is why they share a module.
"""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import TYPE_CHECKING, Any, Literal

from .dtypes import DType
from .shapes import Shape, axis_groups, contiguous_size, reshaped_strides, with_axis
from .source import MemorySource, Reader, Source, Span

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ZEROS = MemorySource(bytes(16))
MANY_PARTS = 32
"""A concatenation of this many parts is not sliced by column until a block of it is read."""
Detail = Literal["exact", "read", "planned"]
"""How closely views follow a tensor. To be fewer, those that are read may span gaps, and those planned many files."""


# Not an ABC, which would make the millions of `isinstance` tests three times slower.
class Tensor:
    """Immutable and picklable. Nothing is read until `numpy`, `torch` or `tobytes` is called, or the engine runs."""

    __slots__ = ("dtype", "shape")
    dtype: DType
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {list(self.shape)})"

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Tensor:
        """Index with integers and forward slices, as in numpy."""
        picks = index if isinstance(index, tuple) else (index,)
        result, kept = self, []
        for axis, pick in enumerate(picks):
            chosen = range(self.shape[axis])[pick]
            if isinstance(chosen, int):
                chosen = range(chosen, chosen + 1)
            else:
                kept.append(len(chosen))
            result = result.take(axis, chosen)
        return result.reshape(*kept, *self.shape[len(picks) :])

    def take(self, axis: int, indices: range) -> Tensor:
        length = self.shape[axis]
        if indices.step < 1 or (indices and not 0 <= indices[0] <= indices[-1] < length):
            raise IndexError(f"{indices} does not fit axis {axis} of shape {list(self.shape)}")
        if len(indices) == length:
            return self
        if not indices or 0 in self.shape:
            return zeros(self.dtype, with_axis(self.shape, axis, len(indices)))
        return self._take(axis, indices if len(indices) > 1 else range(indices[0], indices[0] + 1))

    def narrow(self, axis: int, start: int, stop: int) -> Tensor:
        return self.take(axis, range(start, stop))

    def split(self, sizes: Iterable[int], axis: int = 0) -> list[Tensor]:
        """Consecutive parts of the given lengths, which must use up the axis."""
        bounds = [0, *accumulate(sizes)]
        if bounds[-1] != self.shape[axis]:
            raise ValueError(f"parts of {bounds[-1]} in all do not fit axis {axis} of shape {list(self.shape)}")
        return [self.narrow(axis, start, stop) for start, stop in pairwise(bounds)]

    def chunk(self, count: int, axis: int = 0) -> list[Tensor]:
        """`count` equal parts."""
        return self.split([self.shape[axis] // count] * count, axis)

    def pad(self, axis: int, length: int) -> Tensor:
        """Extend `axis` to `length` with zeros."""
        return concat([self, zeros(self.dtype, with_axis(self.shape, axis, length - self.shape[axis]))], axis)

    def reshape(self, *shape: int) -> Tensor:
        if (known := -prod(shape)) > 0 and -1 in shape:
            shape = with_axis(shape, shape.index(-1), self.numel // known)
        if shape == self.shape:
            return self
        if prod(shape) != self.numel or any(length < 0 for length in shape):
            raise ValueError(f"cannot reshape {list(self.shape)} to {list(shape)}")
        return zeros(self.dtype, shape) if 0 in shape else self._reshape(shape)

    def flatten(self) -> Tensor:
        return self.reshape(self.numel)

    def permute(self, *order: int) -> Tensor:
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"{order} is not an order of the axes of shape {list(self.shape)}")
        moved = [axis for axis in order if self.shape[axis] != 1]
        if moved == sorted(moved) or 0 in self.shape:
            return self.reshape(*(self.shape[axis] for axis in order))
        return self._permute(order)

    def transposed(self) -> Tensor:
        """All axes reversed."""
        return self.permute(*reversed(range(self.ndim)))

    def bits(self, reader: Reader | None = None) -> NDArray[Any]:
        """Read the elements as unsigned integers of their size."""
        import numpy as np

        out = np.empty(self.shape, self.dtype.bits())
        if out.size:
            self.fill(out, reader or Reader())
        return out

    def peek(self, reader: Reader) -> NDArray[Any]:
        """Like `bits`, but with no copy where the reader holds the bytes as they are. Do not modify the result."""
        import numpy as np

        spans = self.spans()
        if spans and len(spans) == 1 and (window := reader.window(*spans[0])):
            return np.frombuffer(window, self.dtype.bits()).reshape(self.shape)
        return self.bits(reader)

    def numpy(self) -> NDArray[Any]:
        """Read the values. bf16 and fp8 come as ml_dtypes arrays."""
        return self.bits().view(self.dtype.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def torch(self) -> Any:
        """Read the values as a `torch.Tensor`."""
        import torch

        dtype = getattr(torch, self.dtype.name)
        if not self.numel:
            return torch.empty(self.shape, dtype=dtype)
        return torch.from_numpy(self.bits().reshape(-1).view("u1")).view(dtype).reshape(self.shape)

    def tobytes(self) -> bytes:
        """Read the row-major, little-endian bytes."""
        spans = self.spans()
        if spans is None:
            return self.bits().tobytes()
        return b"".join(source.read(start, stop - start) for source, start, stop in spans)

    def spans(self) -> list[Span] | None:
        """The byte ranges that, end to end, are this tensor; None if it takes more than copying."""
        return None

    def operands(self) -> Sequence[Tensor]:
        """The tensors that this one is made of. It may use only part of each."""
        return ()

    def views(self, detail: Detail = "exact") -> Iterator[View]:
        """The leaves that reading this tensor touches."""
        for operand in self.operands():
            yield from operand.views(detail)

    def uncropped(self) -> Tensor | None:
        """The full-width tensor that this is a column shard of, so that all shards can share one read of its rows."""
        return None

    @abstractmethod
    def fill(self, out: NDArray[Any], reader: Reader) -> None:
        """Read into `out`, which has this shape and the type `dtype.bits()`."""

    @abstractmethod
    def _take(self, axis: int, indices: range) -> Tensor: ...

    def _take_eagerly(self, axis: int, indices: range) -> Tensor:
        """`_take`, but slicing the parts now instead of returning a `Cropped`."""
        return self._take(axis, indices)

    @abstractmethod
    def _permute(self, order: Shape) -> Tensor: ...

    def _reshape(self, shape: Shape) -> Tensor:
        return Reshaped(self, shape)


class View(Tensor):
    """A strided view of a source. The offset and strides count bytes."""

    __slots__ = ("big_endian", "offset", "source", "strides")

    def __init__(
        self, source: Source, offset: int, dtype: DType, shape: Shape, strides: Shape, big_endian: bool = False
    ) -> None:
        self.source, self.offset, self.strides, self.big_endian = source, offset, strides, big_endian
        self.dtype, self.shape = dtype, shape

    @property
    def extent(self) -> int:
        """Bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        return self.dtype.itemsize + sum(map(mul, self.shape, self.strides)) - sum(self.strides)

    @property
    def is_contiguous(self) -> bool:
        return 0 in self.shape or contiguous_size(self.shape, self.strides, self.dtype.itemsize) > 0

    def spans(self) -> list[Span] | None:
        size = contiguous_size(self.shape, self.strides, self.dtype.itemsize)
        if size and not self.big_endian:
            return [Span(self.source, self.offset, self.offset + size)]
        return [] if 0 in self.shape else None

    def views(self, detail: Detail = "exact") -> Iterator[View]:
        if 0 not in self.shape:
            yield self

    def fill(self, out: NDArray[Any], reader: Reader) -> None:
        from .gather import gather

        gather(self, out, reader)

    def __copy__(self) -> View:
        return self._with_geometry(self.offset, self.shape, self.strides)

    def _with_geometry(self, offset: int, shape: Shape, strides: Shape) -> View:
        return View(self.source, offset, self.dtype, shape, strides, self.big_endian)

    def _take(self, axis: int, indices: range) -> View:
        stride = self.strides[axis]
        strides = self.strides if indices.step == 1 else with_axis(self.strides, axis, stride * indices.step)
        return self._with_geometry(
            self.offset + indices.start * stride, with_axis(self.shape, axis, len(indices)), strides
        )

    def _permute(self, order: Shape) -> View:
        return self._with_geometry(
            self.offset, tuple(self.shape[a] for a in order), tuple(self.strides[a] for a in order)
        )

    def _reshape(self, shape: Shape) -> Tensor:
        strides = reshaped_strides(self.shape, self.strides, shape)
        return Reshaped(self, shape) if strides is None else self._with_geometry(self.offset, shape, strides)


class Concat(Tensor):
    """Two or more non-empty parts joined along an axis."""

    __slots__ = ("axis", "bounds", "parts")

    def __init__(self, parts: list[Tensor], axis: int) -> None:
        self.parts, self.axis = parts, axis
        self.bounds = [0, *accumulate(part.shape[axis] for part in parts)]
        self.dtype, self.shape = parts[0].dtype, with_axis(parts[0].shape, axis, self.bounds[-1])

    def spans(self) -> list[Span] | None:
        return joined_spans(self.parts) if prod(self.shape[: self.axis]) == 1 else None

    def operands(self) -> Sequence[Tensor]:
        return self.parts

    def fill(self, out: NDArray[Any], reader: Reader) -> None:
        before = (slice(None),) * self.axis
        for part, (start, stop) in zip(self.parts, pairwise(self.bounds), strict=True):
            part.fill(out[(*before, slice(start, stop))], reader)

    def _take(self, axis: int, indices: range) -> Tensor:
        if axis > self.axis and len(self.parts) >= MANY_PARTS:
            return Cropped(self, axis, indices)
        return self._take_eagerly(axis, indices)

    def _take_eagerly(self, axis: int, indices: range) -> Tensor:
        if axis != self.axis:
            return _join([part.take(axis, indices) for part in self.parts], self.axis)
        taken = []
        for number in range(bisect_right(self.bounds, indices[0]) - 1, bisect_right(self.bounds, indices[-1])):
            low, high = self.bounds[number], self.bounds[number + 1]
            start = max(indices.start, low + (indices.start - low) % indices.step)
            if inside := range(start - low, min(indices.stop, high) - low, indices.step):
                taken.append(self.parts[number].take(axis, inside))
        return _join(taken, axis)

    def _permute(self, order: Shape) -> Tensor:
        return _join([part.permute(*order) for part in self.parts], order.index(self.axis))

    def _reshape(self, shape: Shape) -> Tensor:
        old, new = next(group for group in axis_groups(self.shape, shape) if self.axis in group[0])
        row = prod(shape[axis] for axis in new[1:])
        inner = prod(self.shape[axis] for axis in old[1:])
        if self.axis != old[0] or any(bound * inner % row for bound in self.bounds):
            return Reshaped(self, shape)
        return _join([p.reshape(*with_axis(shape, new[0], p.shape[old[0]] * inner // row)) for p in self.parts], new[0])


class Reshaped(Tensor):
    """A reshape that cannot be pushed down to the leaves, as when shards end in the middle of a row."""

    __slots__ = ("base",)

    def __init__(self, base: Tensor, shape: Shape) -> None:
        self.base, self.dtype, self.shape = base, base.dtype, shape

    def spans(self) -> list[Span] | None:
        return self.base.spans()

    def operands(self) -> Sequence[Tensor]:
        return (self.base,)

    def fill(self, out: NDArray[Any], reader: Reader) -> None:
        if out.flags.c_contiguous:
            self.base.fill(out.reshape(self.base.shape), reader)
        else:
            out[...] = self.base.bits(reader).reshape(self.shape)

    def _reshape(self, shape: Shape) -> Tensor:
        return self.base.reshape(*shape)

    def _take(self, axis: int, indices: range) -> Tensor:
        old, new = next(group for group in axis_groups(self.base.shape, self.shape) if axis in group[1])
        shape = with_axis(self.shape, axis, len(indices))
        if len(old) == len(new) == 1:
            return self.base.take(old[0], indices).reshape(*shape)
        if axis != new[0]:
            return _join([slab.take(axis, indices) for slab in self._slabs(old, new)], new[0])
        if indices.step != 1:
            return _join([self.narrow(axis, index, index + 1) for index in indices], axis)
        row = prod(self.shape[inner] for inner in new[1:])
        return _flat_range(self.base, old, indices.start * row, indices.stop * row).reshape(*shape)

    def _permute(self, order: Shape) -> Tensor:
        moved = [axis for axis in order if self.shape[axis] != 1]
        groups = sorted(axis_groups(self.base.shape, self.shape), key=lambda group: moved.index(group[1][0]))
        for old, new in groups:
            first = moved.index(new[0])
            if moved[first : first + len(new)] != new:
                return _join([slab.permute(*order) for slab in self._slabs(old, new)], order.index(new[0]))
        units = [axis for axis, length in enumerate(self.base.shape) if length == 1]
        permuted = self.base.permute(*units, *(axis for old, _ in groups for axis in old))
        return permuted.reshape(*(self.shape[axis] for axis in order))

    def _slabs(self, old: list[int], new: list[int]) -> list[Tensor]:
        """Cut along the first of the axes `new`: where the base's parts meet if it has parts, or else row by row."""
        length = self.shape[new[0]]
        cuts: Iterable[int] = range(length + 1)
        if isinstance(self.base, Concat) and self.base.axis == old[0]:
            seams = [divmod(bound * length, self.base.shape[old[0]]) for bound in self.base.bounds]
            cuts = sorted({row for row, _ in seams} | {row + 1 for row, rest in seams if rest})
        return [self.narrow(new[0], start, stop) for start, stop in pairwise(cuts)]


class Cropped(Tensor):
    """A deferred column slice of a tensor in many parts. Slicing each part for each shard would fill the memory."""

    __slots__ = ("axis", "base", "indices")

    def __init__(self, base: Tensor, axis: int, indices: range) -> None:
        self.base, self.axis, self.indices = base, axis, indices
        self.dtype, self.shape = base.dtype, with_axis(base.shape, axis, len(indices))

    def _cut(self) -> Tensor:
        return self.base._take_eagerly(self.axis, self.indices)

    def views(self, detail: Detail = "exact") -> Iterator[View]:
        return self._cut().views(detail)

    def operands(self) -> Sequence[Tensor]:
        return (self.base,)

    def uncropped(self) -> Tensor:
        return self.base

    def fill(self, out: NDArray[Any], reader: Reader) -> None:
        self._cut().fill(out, reader)

    def _take(self, axis: int, indices: range) -> Tensor:
        if axis == self.axis:
            return self.base.take(axis, self.indices[indices.start : indices.stop : indices.step])
        if axis > self.axis:
            return self._cut().take(axis, indices)
        return self.base.take(axis, indices).take(self.axis, self.indices)

    def _permute(self, order: Shape) -> Tensor:
        return self._cut().permute(*order)


def _flat_range(tensor: Tensor, axes: list[int], start: int, stop: int) -> Tensor:
    """Elements `start` to `stop` of adjacent `axes` counted as one axis: a partial row, whole rows, a partial row."""
    lead, inner = axes[0], axes[1:]
    row = prod(tensor.shape[axis] for axis in inner)
    first, last = -(-start // row), stop // row
    if first > last:
        return _flat_range(tensor.narrow(lead, last, last + 1), inner, start % row, stop % row)
    parts = [tensor.narrow(lead, first, last)] if last > first else []
    if start % row:
        parts.insert(0, _flat_range(tensor.narrow(lead, first - 1, first), inner, start % row, row))
    if stop % row:
        parts.append(_flat_range(tensor.narrow(lead, last, last + 1), inner, 0, stop % row))
    if len(parts) == 1:
        return parts[0]
    merged = [-1 if axis == lead else 1 if axis in inner else length for axis, length in enumerate(tensor.shape)]
    return _join([part.reshape(*merged) for part in parts], lead)


def joined_spans(parts: Iterable[Tensor]) -> list[Span] | None:
    joined: list[Span] = []
    for part in parts:
        spans = part.spans()
        if spans is None:
            return None
        joined += spans
    return joined


def _join(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else Concat(parts, axis)


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    first = parts[0]
    others = with_axis(first.shape, axis, 0)
    for part in parts:
        if part.dtype != first.dtype or part.ndim != first.ndim or with_axis(part.shape, axis, 0) != others:
            raise ValueError(f"cannot join {first} and {part} along axis {axis}")
    if any(0 in part.shape for part in parts):
        filled = [part for part in parts if 0 not in part.shape]
        if not filled:
            return zeros(first.dtype, with_axis(first.shape, axis, sum(part.shape[axis] for part in parts)))
        parts = filled
    return _join(list(parts), axis)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([part.reshape(*part.shape[:axis], 1, *part.shape[axis:]) for part in parts], axis)


def zeros(dtype: DType, shape: Sequence[int]) -> Tensor:
    if any(length < 0 for length in shape):
        raise ValueError(f"{list(shape)} is not a shape")
    return View(_ZEROS, 0, dtype, tuple(shape), (0,) * len(shape))
