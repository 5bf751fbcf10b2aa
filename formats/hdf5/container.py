"""An HDF5 file's datasets as lazy tensors. h5py reads the structure, and the values only of chunked datasets."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import h5py
import numpy as np

from ckpttool.adapter import (
    Decoded,
    DType,
    Finding,
    Source,
    Tensor,
    UnsupportedError,
    dtypes,
    expect,
    faults,
    from_numpy,
    limits,
    stored,
)

from ..codecs.compressed import Window
from . import H5PY_ERRORS, NOT_A_TENSOR
from .chunks import Region, by_chunks

DTYPE_ATTRIBUTE = "dtype"
"""Names the type of an opaque dataset, as Keras does for bfloat16."""
NAME_ATTRIBUTE = "ckpttool_name"
"""The tensor's name, where HDF5 cannot have it as a path."""
_CHUNK_CACHE_BYTES = 16 << 20
_MOST_CHUNKS = 1 << 17


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    """By path, without the leading slash."""
    attributes: dict[str, dict[str, Any]]
    """Of every group and dataset by path; the root's is "". Values are text, lists of text, or tensors."""
    links: dict[str, str]
    """Alias path to the path of the dataset."""
    findings: list[Finding]


@contextmanager
def _as_damage(source: Source) -> Iterator[None]:
    try:
        yield
    except H5PY_ERRORS as error:
        rule = faults.TRUNCATED if "truncated" in str(error) else faults.MALFORMED
        raise rule.error(f"HDF5 cannot read it: {error}", file=source) from None


def load(source: Source, start: int = 0, stop: int | None = None) -> Contents:
    """Read the structure of the HDF5 file in a range of a source. Nothing outside that range is ever opened."""
    stop = source.size if stop is None else stop
    contents = Contents({}, {}, {}, [])
    with _as_damage(source), h5py.File(Window(source, start, stop), "r") as file:
        first_paths: dict[Any, str] = {}
        pending, soft_links = [("", file["/"])], {}
        while pending:
            path, node = pending.pop()
            limits.check(path.count("/"), limits.NESTING, "the depth of groups", source)
            if node.id in first_paths:
                contents.links[path] = first_paths[node.id]
                continue
            attributes = contents.attributes[path] = _attributes(node)
            first_paths[node.id] = name = attributes.pop(NAME_ATTRIBUTE, path)
            if isinstance(node, h5py.Dataset):
                dtype = _dtype_of(node, attributes)
                if dtype is None:
                    rule = NOT_A_TENSOR if node.dtype.kind in "OSU" or node.shape is None else faults.LEFT_OUT
                    contents.findings.append(
                        rule.finding(f"this {node.dtype} dataset is left out", file=source, tensor=name)
                    )
                elif name in contents.tensors:
                    raise faults.MALFORMED.error("two datasets have this name", file=source, tensor=name)
                else:
                    contents.tensors[name] = _tensor(node, dtype, name, source, start, stop)
            if not isinstance(node, h5py.Group):
                continue
            for key in reversed(list(node)):
                link, below = node.get(key, getlink=True), f"{path}/{key}".lstrip("/")
                if isinstance(link, h5py.HardLink):
                    pending.append((below, node[key]))
                elif isinstance(link, h5py.SoftLink):
                    soft_links[below] = (link.path if link.path.startswith("/") else f"{path}/{link.path}").lstrip("/")
                else:
                    raise faults.UNSAFE_PATH.error(
                        "it is an external link to another file, which is never followed", file=source, tensor=below
                    )
    contents.links.update(soft_links)
    for path, target in list(contents.links.items()):
        if target not in contents.tensors:
            del contents.links[path]
            contents.findings.append(
                NOT_A_TENSOR.finding(f"this link to {target or '/'} is left out", file=source, tensor=path)
            )
    return contents


def _attributes(node: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in node.attrs.items():
        expect(key, str, "the name of an attribute")
        array = np.asarray(value)
        if array.dtype.name in dtypes.BY_NAME:
            found[key] = from_numpy(array.astype(array.dtype.newbyteorder("<")))
        elif all(isinstance(item, str | bytes) for item in array.flat):
            texts = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat]
            found[key] = texts if array.ndim else texts[0]
    return found


def _dtype_of(dataset: Any, attributes: dict[str, Any]) -> DType | None:
    if dataset.shape is None:
        return None
    named = attributes.get(DTYPE_ATTRIBUTE)
    claimed = dtypes.BY_NAME.get(named) if isinstance(named, str) else None
    if claimed and not claimed.in_numpy and dataset.dtype.kind in "Vui" and dataset.dtype.itemsize == claimed.itemsize:
        del attributes[DTYPE_ATTRIBUTE]
        return claimed
    dtype = dtypes.BY_NAME.get(dataset.dtype.name)
    return dtype if dtype and dtype.in_numpy else None


def _tensor(dataset: Any, dtype: DType, name: str, source: Source, start: int, stop: int) -> Tensor:
    if dataset.is_virtual or dataset.external:
        raise faults.UNSAFE_PATH.error(
            "its data is in external files, which are never opened", file=source, tensor=name
        )
    offset, big_endian = dataset.id.get_offset(), dataset.dtype.byteorder == ">"
    plain = dataset.dtype.kind == "V" or dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    size = prod(dataset.shape) * dtype.itemsize
    if offset is not None and plain and dataset.id.get_storage_size() == size:
        return stored(source, start + offset, dtype, dataset.shape, big_endian=big_endian, name=name)
    limits.check_expansion(size, min(dataset.id.get_storage_size(), source.size), name, source)
    limits.check(
        prod(dataset.chunks or ()) * dtype.itemsize, limits.METADATA_BYTES, f"the chunk size of {name}", source
    )
    properties = dataset.id.get_create_plist()
    for code, *_ in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            remedy = "Set HDF5_PLUGIN_PATH to a folder with that filter, or repack the file with h5repack."
            raise UnsupportedError(
                f"it is compressed with HDF5 filter {code}, which h5py lacks", file=source, tensor=name, remedy=remedy
            )
    decoded = _DecodedDataset(source, start, stop, dataset.name, size)
    if dataset.chunks and size and _overflows_cache(dataset, dtype):
        can_stream = plain and not dataset.file.userblock_size
        return by_chunks(dataset, dtype, name, source, start if can_stream else None, partial(_DecodedChunk, decoded))
    return stored(decoded, 0, dtype, dataset.shape, big_endian=big_endian, name=name)


def _overflows_cache(dataset: Any, dtype: DType) -> bool:
    """Reading by rows goes back to every chunk of one band. So many tiny chunks are not worth a tensor each."""
    count = prod(-(-length // step) for length, step in zip(dataset.shape, dataset.chunks, strict=True))
    band = dataset.chunks[0] * prod(dataset.shape[1:]) * dtype.itemsize
    return bool(band > _CHUNK_CACHE_BYTES // 2 and count <= _MOST_CHUNKS)


@lru_cache(maxsize=2)
def _open_dataset(decoded: _DecodedDataset) -> Any:
    file = h5py.File(Window(decoded.file, decoded.start, decoded.stop), "r", rdcc_nbytes=_CHUNK_CACHE_BYTES)
    return file[decoded.path]


class _DecodedDataset(Source):
    """The row-major bytes of a dataset that is not one plain range."""

    def __init__(self, file: Source, start: int, stop: int, path: str, size: int) -> None:
        self.file, self.start, self.stop, self.path, self.size, self.name = file, start, stop, path, size, file.name

    def require_unchanged(self) -> None:
        self.file.require_unchanged()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with _as_damage(self):
            dataset = _open_dataset(self)
            first, skipped = divmod(offset, dataset.dtype.itemsize)
            last = -(-(offset + len(buffer)) // dataset.dtype.itemsize)
            parts = (np.asarray(dataset[box], dataset.dtype).tobytes() for box in _boxes(dataset.shape, first, last))
            buffer[:] = memoryview(b"".join(parts))[skipped : skipped + len(buffer)]


class _DecodedChunk(Decoded):
    """A chunk with a filter that only HDF5 can undo, and only on the whole chunk."""

    def __init__(self, dataset: _DecodedDataset, region: Region, size: int) -> None:
        super().__init__(dataset, size, f"a chunk of {dataset.path}")
        self.dataset, self.region = dataset, region

    def decode(self) -> Iterator[memoryview]:
        with _as_damage(self):
            dataset = _open_dataset(self.dataset)
            values = np.asarray(dataset[tuple(slice(*bounds) for bounds in self.region)], dataset.dtype)
        yield values.reshape(-1).view(np.uint8).data


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[int | slice, ...]]:
    """Selections that cover the flat elements `start` to `stop`, in order."""
    if not shape:
        yield ()
        return
    row = prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if inside or stop - start < row:
            end = min(row, inside + stop - start)
            yield from ((index, *box) for box in _boxes(shape[1:], inside, end))
            start += end - inside
        else:
            yield (slice(index, stop // row),)
            start = stop // row * row
