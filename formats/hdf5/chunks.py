"""A dataset whose chunks are too large for HDF5's cache, which would decode them again for every read."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from math import prod
from typing import Any

import h5py
import numpy as np

from ckpttool.adapter import DType, Source, Tensor, assemble, stored

from ..codecs.compressed import Zlib

_GZIP, _SHUFFLE = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE
Region = tuple[tuple[int, int], ...]


class _Unshuffled(Source):
    """HDF5's shuffle stores the first byte of every element, then the second, and so on."""

    def __init__(self, planes: Source, itemsize: int) -> None:
        self.planes, self.itemsize, self.name, self.size = planes, itemsize, planes.name, planes.size

    def require_unchanged(self) -> None:
        self.planes.require_unchanged()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        out = np.frombuffer(buffer, np.uint8)
        for first in range(min(self.itemsize, len(out))):
            element, plane = divmod(offset + first, self.itemsize)
            picked = out[first :: self.itemsize]
            picked[:] = np.frombuffer(self.planes.read(plane * self.size // self.itemsize + element, len(picked)), "u1")


def by_chunks(
    dataset: Any, dtype: DType, name: str, file: Source, start: int | None, decode: Callable[[Region, int], Source]
) -> Tensor:
    """Gzip is streamed from `file`, if `start` says where offsets count from. `decode` reads any other chunk."""
    properties, big_endian = dataset.id.get_create_plist(), dataset.dtype.byteorder == ">"
    filters = [properties.get_filter(number)[0] for number in range(properties.get_nfilters())]
    places = {}
    if start is not None and filters in ([], [_GZIP], [_SHUFFLE, _GZIP]):
        found: list[Any] = []
        dataset.id.chunk_iter(found.append)
        places = {each.chunk_offset: (start + each.byte_offset, each.size) for each in found if not each.filter_mask}
    boxes, size = [], prod(dataset.chunks) * dtype.itemsize
    for at in product(*(range(0, whole, step) for whole, step in zip(dataset.shape, dataset.chunks, strict=True))):
        used = [min(step, whole - low) for low, step, whole in zip(at, dataset.chunks, dataset.shape, strict=True)]
        offset, length = places.get(at, (0, 0))
        if length and (_GZIP in filters or (length == size and not filters)):
            file.require(offset, length, name)
            source = Zlib(file, offset, offset + length, size, f"a chunk of {name}") if filters else file
            source = _Unshuffled(source, dtype.itemsize) if _SHUFFLE in filters else source
            chunk = stored(source, 0 if filters else offset, dtype, dataset.chunks, big_endian=big_endian, name=name)
        else:
            region = tuple((low, low + count) for low, count in zip(at, used, strict=True))
            chunk = stored(
                decode(region, prod(used) * dtype.itemsize), 0, dtype, used, big_endian=big_endian, name=name
            )
        boxes.append((at, chunk[tuple(map(slice, used))]))
    return assemble(dtype, dataset.shape, boxes, name, file)
