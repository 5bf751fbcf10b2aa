"""Ways to make a tensor: from a file's bytes, from values, and from the shards that ranks hold."""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from math import prod
from typing import TYPE_CHECKING, Any

from .. import faults, limits
from . import dtypes
from .dtypes import DType
from .shapes import Shape, row_major
from .source import MemorySource, Source
from .tensor import Concat, Tensor, View, concat, zeros

if TYPE_CHECKING:
    from numpy.typing import NDArray

_STRUCT_CODES = {
    "float64": "d", "float32": "f", "float16": "e", "bool": "?",
    "int64": "q", "int32": "i", "int16": "h", "int8": "b",
    "uint64": "Q", "uint32": "I", "uint16": "H", "uint8": "B",
}  # fmt: skip

Box = tuple[Sequence[int], Tensor]
"""A shard: its offset on each axis of the whole tensor, and its data."""


def check_shape(numbers: object, what: str, file: object = None) -> Shape:
    """Lengths or strides from a file, as a tuple that is safe to compute with."""
    shape: tuple[Any, ...] = tuple(numbers) if type(numbers) is tuple or isinstance(numbers, Iterable) else (None,)
    for number in shape:
        if type(number) is not int or not 0 <= number < 1 << 63:
            raise faults.MALFORMED.error(f"{what} has sizes or strides that are not counts", file=file)
    if len(shape) > limits.DIMENSIONS:
        limits.check(len(shape), limits.DIMENSIONS, f"the number of axes of {what}", file)
    return shape


def stored(
    source: Source,
    offset: int,
    dtype: DType,
    shape: Iterable[object],
    strides: Iterable[object] | None = None,
    *,
    big_endian: bool = False,
    name: str = "a tensor",
) -> Tensor:
    """The tensor at a byte `offset` of a source, checked to lie inside it. `strides` count elements."""
    lengths = check_shape(shape, name, source)
    steps = row_major(lengths) if strides is None else check_shape(strides, name, source)
    if len(steps) != len(lengths) or type(offset) is not int:
        raise faults.MALFORMED.error(f"{name} has a wrong offset or number of strides", file=source)
    if 0 in lengths:
        limits.check(prod(filter(None, lengths)) * dtype.itemsize, (1 << 63) - 1, f"the shape of {name}", source)
        return zeros(dtype, lengths)
    in_bytes = tuple(step * dtype.itemsize if n > 1 else 0 for step, n in zip(steps, lengths, strict=True))
    view = View(source, offset, dtype, lengths, in_bytes, big_endian and dtype.itemsize > 1)
    source.require(offset, view.extent, name)
    if strides is not None:
        limits.check_expansion(view.nbytes, view.extent, name, source)
    return view


def bytes_of(source: Source, start: int = 0, stop: int | None = None) -> Tensor:
    """A range of a source as a uint8 tensor, which is how a writer copies bytes that it does not interpret."""
    return stored(source, start, dtypes.UINT8, [(source.size if stop is None else stop) - start])


def from_bytes(data: bytes | memoryview, dtype: DType = dtypes.UINT8, shape: Sequence[int] | None = None) -> Tensor:
    return stored(MemorySource(data), 0, dtype, [len(data) // dtype.itemsize] if shape is None else shape)


def from_numpy(array: NDArray[Any]) -> Tensor:
    return from_bytes(array.tobytes(), dtypes.parse(array.dtype.name), array.shape)


def full(dtype: DType, shape: Sequence[int], value: float) -> Tensor:
    """One value, repeated. With the shape `()` it is a scalar."""
    if dtype.name in _STRUCT_CODES:
        data = struct.pack("<" + _STRUCT_CODES[dtype.name], value)
    else:
        import numpy as np

        data = np.array(value, dtype.numpy()).tobytes()
    return View(MemorySource(data), 0, dtype, tuple(shape), (0,) * len(shape))


def item(tensor: Tensor) -> Any:
    """Read the value of a one-element tensor."""
    if tensor.dtype.name in _STRUCT_CODES and tensor.numel == 1:
        return struct.unpack("<" + _STRUCT_CODES[tensor.dtype.name], tensor.tobytes())[0]
    return tensor.reshape().numpy().item()


def load_into_memory(tensor: Tensor) -> Tensor:
    """A small tensor read into memory, so that it no longer depends on its file."""
    return from_bytes(tensor.tobytes(), tensor.dtype, tensor.shape)


def assemble(dtype: DType, shape: Sequence[int], boxes: Iterable[Box], name: str, file: object = None) -> Tensor:
    """Join boxes, in any order, that must tile `shape` exactly. A gap or an overlap is an error that says where."""

    def fault(message: str) -> Exception:
        return faults.SHARDS_DO_NOT_TILE.error(message, file=file, tensor=name)

    def join(pieces: list[Box], region: list[tuple[int, int]]) -> Tensor:
        axis = len(region)
        if not pieces or (axis == len(shape) and len(pieces) > 1):
            where = ", ".join([*(f"{low}:{high}" for low, high in region), *":" * (len(shape) - axis)])
            problem = f"{len(pieces)} chunks overlap at" if pieces else "there is a gap: no chunk covers"
            raise fault(f"{problem} [{where}] of shape {list(shape)}")
        if axis == len(shape):
            return pieces[0][1]
        cuts = sorted({0, shape[axis], *(at[axis] + n for at, piece in pieces for n in (0, piece.shape[axis]))})
        slabs: list[list[Box]] = [[] for _ in cuts[1:]]
        for at, piece in pieces:
            for number in range(bisect_left(cuts, at[axis]), bisect_left(cuts, at[axis] + piece.shape[axis])):
                slabs[number].append((at, piece.narrow(axis, cuts[number] - at[axis], cuts[number + 1] - at[axis])))
        return concat([join(slab, [*region, cut]) for slab, cut in zip(slabs, pairwise(cuts), strict=True)], axis)

    filled = [box for box in boxes if 0 not in box[1].shape]
    if len(filled) > 1 and _are_rows_in_order(dtype, tuple(shape), filled):
        return Concat([piece for _, piece in filled], 0)
    for at, piece in filled:
        fits = len(at) == piece.ndim == len(shape) and all(
            0 <= start <= whole - length for start, length, whole in zip(at, piece.shape, shape, strict=True)
        )
        if not fits or piece.dtype != dtype:
            raise fault(f"a {piece.dtype} {list(piece.shape)} chunk at {list(at)} does not fit {dtype} {list(shape)}")
    return zeros(dtype, shape) if 0 in shape else join(filled, [])


def _are_rows_in_order(dtype: DType, shape: Shape, boxes: Sequence[Box]) -> bool:
    """The commonest tiling, which needs no search."""
    expected, rest = [0] * len(shape), shape[1:]
    for at, piece in boxes:
        if not (shape and piece.shape) or list(at) != expected or piece.shape[1:] != rest or piece.dtype != dtype:
            return False
        expected[0] += piece.shape[0]
    return expected[0] == shape[0]


def file_of(tensor: Tensor) -> str | None:
    """The first file that holds any of the tensor."""
    return next((view.source.name for view in tensor.views() if not isinstance(view.source, MemorySource)), None)


def sources_of(tensors: Iterable[Tensor]) -> set[Source]:
    """Every source that the tensors refer to. It is quick, but may include some that a slice never reads."""
    found, level = set[Source](), set(tensors)
    while level:
        found.update(node.source for node in level if type(node) is View and node.numel)
        level = set(chain.from_iterable(node.operands() for node in level))
    return found
