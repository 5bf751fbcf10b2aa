"""Describing an HDF5 file. h5py lays it out in memory, with datasets allocated but left for the engine to fill."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from ckpttool.adapter import Segment, Tensor

from .container import DTYPE_ATTRIBUTE, NAME_ATTRIBUTE

_PAGE = 4096


class _SparseFile(io.RawIOBase):
    """A file that holds only the pages that were written."""

    def __init__(self) -> None:
        self.pages: dict[int, bytearray] = {}
        self.position = self.size = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def truncate(self, size: int | None = None) -> int:
        self.size = self.position if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        rest = memoryview(bytes(data))
        while len(rest):
            page, start = divmod(self.position, _PAGE)
            part, rest = rest[: _PAGE - start], rest[_PAGE - start :]
            self.pages.setdefault(page, bytearray(_PAGE))[start : start + len(part)] = part
            self.position += len(part)
        self.size = max(self.size, self.position)
        return len(data)

    def between(self, start: int, stop: int) -> bytes:
        pages = (self.pages.get(page, bytes(_PAGE)) for page in range(start // _PAGE, -(-stop // _PAGE)))
        return b"".join(pages)[start % _PAGE :][: stop - start]

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        view[:] = self.between(self.position, self.position + len(view))
        self.position += len(view)
        return len(view)


def save(tensors: Mapping[str, Tensor], attributes: Mapping[str, Mapping[str, Any]]) -> list[Segment]:
    """`attributes` are by path, as `load` gives them."""
    skeleton, offsets = _SparseFile(), {}
    groups = {name[:index] for name in tensors for index, letter in enumerate(name) if letter == "/"}
    with h5py.File(skeleton, "w", track_order=True) as file:
        for number, (name, tensor) in enumerate(tensors.items()):
            is_path = name not in groups and name.isprintable() and not {"", "."} & set(name.split("/"))
            dataset = _allocate(file, name if is_path else f"#renamed {number}", tensor)
            if not is_path:
                dataset.attrs[NAME_ATTRIBUTE] = name
            if tensor.nbytes:
                offsets[dataset.id.get_offset()] = tensor
        for path, values in attributes.items():
            if path and path not in file:
                continue
            for key, value in values.items():
                # Do not overwrite the dtype and name attributes set above.
                if key not in (held := file[path or "/"].attrs):
                    held[key] = value.numpy() if isinstance(value, Tensor) else value
    segments: list[Segment] = []
    position = 0
    for offset in sorted(offsets):
        segments += [skeleton.between(position, offset), offsets[offset]]
        position = offset + offsets[offset].nbytes
    return [*segments, skeleton.between(position, skeleton.size)]


def _allocate(group: Any, path: str, tensor: Tensor) -> Any:
    *parents, name = path.split("/")
    for parent in parents:
        group = group[parent] if parent in group else group.create_group(parent, track_order=True)
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    properties.set_obj_track_times(False)
    dtype = tensor.dtype.numpy() if tensor.dtype.in_numpy else np.dtype(f"V{tensor.dtype.itemsize}")
    space = h5py.h5s.create_simple(tensor.shape) if tensor.shape else h5py.h5s.create(h5py.h5s.SCALAR)
    dataset = h5py.Dataset(h5py.h5d.create(group.id, None, h5py.h5t.py_create(dtype, logical=True), space, properties))
    group[name] = dataset
    if not tensor.dtype.in_numpy:
        dataset.attrs[DTYPE_ATTRIBUTE] = tensor.dtype.name
    return dataset
