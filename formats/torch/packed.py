"""Sparse and quantized tensors as lazy dense ones."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from ckpttool.adapter import (
    Instance,
    MemorySource,
    Operation,
    Reader,
    Source,
    Tensor,
    UnsupportedError,
    check_shape,
    dtypes,
    faults,
    file_of,
    full,
    limits,
    map_elements,
    stored,
)

from .tensors import Rebuilder, utility

_ENTRIES_AT_ONCE = 1 << 18


def to_dense(node: object) -> tuple[str, Tensor] | None:
    """The kind of a sparse or quantized tensor, and its dense values."""
    if isinstance(node, Instance) and node.maker == utility("_rebuild_sparse_tensor"):
        layout, data = node.args
        source = _SparseSource(layout.args[0].removeprefix("torch.sparse_"), data)
        return "sparse", stored(source, 0, source.values.dtype, source.shape)
    if isinstance(node, Instance) and node.maker == utility("_rebuild_qtensor"):
        return "quantized", _dequantize(*node.args[:5])
    return None


class _Dequantize(Operation):
    def apply(self, inputs: Sequence[Tensor], out: Any, reader: Reader) -> None:
        levels, scale, zero = (tensor.bits(reader).view(tensor.dtype.numpy()) for tensor in inputs)
        out.view("f4")[...] = (levels.astype("f8") - zero) * scale


def _dequantize(storage: Instance, offset: int, size: Any, stride: Any, quantizer: Sequence[Any]) -> Tensor:
    if storage.maker.name.startswith(("QUInt4", "QUInt2")):
        raise UnsupportedError(f"{storage.maker} tensors, with several values in a byte, cannot be read")
    levels = Rebuilder(keep_parameters=False).view(storage, offset, size, stride)
    if len(quantizer) == 3:
        # torch applies a single scale in float32, and a scale per channel in float64.
        terms = [full(dtypes.FLOAT32, levels.shape, quantizer[1]), full(dtypes.FLOAT64, levels.shape, quantizer[2])]
    else:
        steps = [int(axis == quantizer[3]) for axis in range(levels.ndim)]
        terms = [_broadcast(values, levels.shape, steps) for values in quantizer[1:3]]
    return map_elements(_Dequantize(), [levels, *terms], dtypes.FLOAT32)


def _broadcast(values: Tensor, shape: Sequence[int], steps: Sequence[int]) -> Tensor:
    return stored(MemorySource(values.tobytes()), 0, values.dtype, shape, steps)


class _SparseSource(Source):
    """The row-major bytes of a sparse tensor. Each read goes through the entries, a bounded number at a time."""

    def __init__(self, layout: str, data: Sequence[Any]) -> None:
        self.layout = layout
        *self.indices, self.values, size = data[:3] if layout == "coo" else data[:4]
        self.name = file_of(self.values) or "a sparse tensor"
        self.shape = check_shape(size, "a sparse tensor", self.name)
        if layout != "coo" and self.indices[0].ndim != 1:
            raise UnsupportedError("batched sparse tensors cannot be read", file=self.name)
        self.size = prod(self.shape) * self.values.dtype.itemsize
        limits.check_expansion(self.size, self.values.nbytes, "a sparse tensor", self.name)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        import numpy as np

        itemsize = self.values.dtype.itemsize
        first, last = offset // itemsize, -(-(offset + len(buffer)) // itemsize)
        dense = np.zeros(last - first, self.values.dtype.numpy())
        step = max(1, _ENTRIES_AT_ONCE // max(1, prod(self.values.shape[1:])))
        for start in range(0, self.values.shape[0], step):
            stop = min(start + step, self.values.shape[0])
            try:
                places = self._places(start, stop).reshape(-1)
                inside = (places >= first) & (places < last)
                np.add.at(dense, places[inside] - first, self.values[start:stop].numpy().reshape(-1)[inside])
            except (ValueError, IndexError, TypeError) as error:
                raise faults.MALFORMED.error(
                    f"a sparse tensor's indices do not fit it: {error}", file=self.name
                ) from None
        buffer[:] = dense.view("u1").data[offset - first * itemsize :][: len(buffer)]

    def _places(self, start: int, stop: int) -> Any:
        """The flat position of each value of entries `start` to `stop`."""
        import numpy as np

        if self.layout == "coo":
            coordinates = list(self.indices[0][:, start:stop].numpy())
        else:
            outer = np.searchsorted(self.indices[0].numpy(), np.arange(start, stop), side="right") - 1
            coordinates = [outer, self.indices[1][start:stop].numpy().astype("i8")]
            if not self.layout.endswith("r"):
                coordinates.reverse()
        if self.layout in ("bsr", "bsc"):
            height, width = self.values.shape[1:3]
            rows, columns = (axis[:, None, None] for axis in coordinates)
            coordinates = [rows * height + np.arange(height)[:, None], columns * width + np.arange(width)]
        inner = prod(self.shape[len(coordinates) :])
        starts = np.asarray(np.ravel_multi_index(coordinates, self.shape[: len(coordinates)])) * inner
        return starts[..., None] + np.arange(inner)
