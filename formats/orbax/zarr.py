"""An array of zarr 2 or 3 as a lazy tensor. What Orbax never writes, such as a filter, is refused by name."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

from ckpttool.adapter import (
    DType,
    Tensor,
    UnsupportedError,
    assemble,
    check_shape,
    dtypes,
    expect,
    faults,
    full,
    limits,
    stored,
    zeros,
)

from ..codecs.compressed import Compressed, Zlib, Zstd
from .stores import Store, Value

_COMPRESSORS: dict[str, type[Compressed]] = {"zstd": Zstd, "gzip": Zlib, "zlib": Zlib}
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_CODECS = [{"name": str, "configuration?": dict}]
_ABSENT = (1 << 64) - 1
_MOST_CHUNKS = 1 << 22
Shape = tuple[int, ...]


class _Array(NamedTuple):
    dtype: DType
    shape: Shape
    chunk: Shape
    key_start: list[str]
    separator: str
    compressor: type[Compressed] | None
    big_endian: bool
    fill: Any
    inner: Shape | None = None
    """With `sharding_indexed`, a chunk holds smaller ones and ends with their index."""


def parse_dtype(name: str) -> DType:
    if name not in dtypes.BY_NAME:
        raise UnsupportedError(f"the dtype {name:.40} cannot be read")
    return dtypes.BY_NAME[name]


def _refusal(what: object) -> UnsupportedError:
    return UnsupportedError(f"its zarr array uses {what!s:.100}, which cannot be read")


def _compressor(names: Sequence[str]) -> type[Compressed] | None:
    if len(names) > 1 or not _COMPRESSORS.keys() >= {*names}:
        raise _refusal(" and ".join(names))
    return _COMPRESSORS[names[0]] if names else None


def _zarr2(document: Any) -> _Array:
    expect(document, {"shape": list, "chunks": list, "dtype": str, "order": str, "compressor?": {"id": str}})
    if document.get("filters") or document["order"] != "C":
        raise _refusal("filters" if document.get("filters") else f"the order {document['order']}")
    code, compressor = document["dtype"], document.get("compressor")
    is_numpy = code[:1] in "<>|" and code[1:2] in _KINDS and code[2:] in ("1", "2", "4", "8", "16")
    dtype = parse_dtype("bool" if code == "|b1" else f"{_KINDS[code[1]]}{8 * int(code[2:])}" if is_numpy else code)
    shape, chunk = (check_shape(document[key], key) for key in ("shape", "chunks"))
    separator = expect(document.get("dimension_separator", "."), str, "dimension_separator")
    codec = _compressor([compressor["id"]] if compressor else [])
    return _Array(dtype, shape, chunk, [], separator, codec, code.startswith(">"), document.get("fill_value"))


def _zarr3(document: Any) -> _Array:
    grid = {"name": str, "configuration": {"chunk_shape": list}}
    keys = {"name": str, "configuration?": {"separator?": str}}
    expect(document, {"shape": list, "data_type": str, "chunk_grid": grid, "chunk_key_encoding": keys})
    codecs, inner = expect(document.get("codecs"), _CODECS, "codecs"), None
    grid, keys = document["chunk_grid"], document["chunk_key_encoding"]
    if (grid["name"], keys["name"]) != ("regular", "default") or document.get("storage_transformers"):
        raise _refusal("another chunk grid or key encoding than the default")
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        sharding = expect(codecs[0].get("configuration"), {"chunk_shape": list, "codecs": _CODECS}, "the sharding")
        index = expect(sharding.get("index_codecs"), _CODECS, "index_codecs")
        if [codec["name"] for codec in index] != ["bytes", "crc32c"] or sharding.get("index_location", "end") != "end":
            raise _refusal("another shard index than the default")
        codecs, inner = sharding["codecs"], check_shape(sharding["chunk_shape"], "chunk_shape")
    names = [codec["name"] for codec in codecs]
    if names[:1] != ["bytes"]:
        raise _refusal(f"the codecs {names}")
    return _Array(
        parse_dtype(document["data_type"]),
        check_shape(document["shape"], "shape"),
        check_shape(grid["configuration"]["chunk_shape"], "chunk_shape"),
        ["c"],
        (keys.get("configuration") or {}).get("separator") or "/",
        _compressor(names[1:]),
        (codecs[0].get("configuration") or {}).get("endian") == "big",
        document.get("fill_value"),
        inner,
    )


@cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [value >> 1 ^ (0x82F63B78 if value & 1 else 0) for value in table]
    return table


def _crc32c(data: bytes) -> int:
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def _grid(shape: Shape, chunk: Shape) -> list[range]:
    if len(chunk) != len(shape) or 0 in chunk:
        raise faults.MALFORMED.error(f"chunks of {list(chunk)} do not fit the shape {list(shape)}")
    limits.check(prod(-(-n // step) for n, step in zip(shape, chunk, strict=True)), _MOST_CHUNKS, "the chunk count")
    return [range(0, length, step) for length, step in zip(shape, chunk, strict=True)]


def _inner_chunks(shard: Value, grid: list[range], key: str) -> Iterator[Value | None]:
    source, start, stop = shard
    data_size = stop - start - 16 * prod(map(len, grid)) - 4
    index = Value(source, start + data_size, stop).read() if data_size >= 0 else b""
    if not index or _crc32c(index[:-4]) != int.from_bytes(index[-4:], "little"):
        raise faults.CHECKSUM.error(f"the index of the chunk {key} is cut off or fails its CRC-32C", file=source)
    for offset, length in struct.iter_unpack("<QQ", index[:-4]):
        if offset == length == _ABSENT:
            yield None
        elif offset + length > data_size:
            raise faults.MALFORMED.error(f"the index of the chunk {key} points outside it", file=source)
        else:
            yield Value(source, start + offset, start + offset + length)


def _chunks(store: Store, name: str, array: _Array) -> Iterator[tuple[str, Sequence[int], Value | None]]:
    """The key, offsets and bytes of each of the smallest chunks."""
    for at in product(*_grid(array.shape, array.chunk)):
        numbers = (str(low // step) for low, step in zip(at, array.chunk, strict=True))
        key = f"{name}/{array.separator.join([*array.key_start, *numbers]) or 0}"
        if (value := store(key)) is None or array.inner is None:
            yield key, at, value
            continue
        grid = _grid(array.chunk, array.inner)
        for inside, part in zip(product(*grid), _inner_chunks(value, grid, key), strict=True):
            offsets = [low + more for low, more in zip(at, inside, strict=True)]
            if all(low < length for low, length in zip(offsets, array.shape, strict=True)):
                yield key, offsets, part


def _decoded(value: Value, array: _Array, shape: Shape, key: str) -> Tensor:
    source, start, stop = value
    size, what = prod(shape) * array.dtype.itemsize, f"the chunk {key}"
    if array.compressor:
        limits.check_expansion(size, stop - start, what, source)
        source, start = array.compressor(source, start, stop, size, what), 0
    elif stop - start != size:
        rule = faults.TRUNCATED if stop - start < size else faults.MALFORMED
        raise rule.error(f"{what} has {stop - start:,} bytes, but its shape takes {size:,}", file=source)
    return stored(source, start, array.dtype, shape, big_endian=array.big_endian, name=what)


def _filled(array: _Array, shape: Sequence[int]) -> Tensor:
    if not array.fill:
        return zeros(array.dtype, shape)
    if array.dtype.is_float and array.fill in ("NaN", "Infinity", "-Infinity", 1, -1):
        return full(array.dtype, shape, float(array.fill))
    raise _refusal(f"the fill value {array.fill}")


def read_array(store: Store, name: str, is_zarr3: bool, omits_fill: bool, folder: object) -> Tensor:
    """`omits_fill` says that the writer left out the chunks that hold only the fill value."""
    key = f"{name}/{'zarr.json' if is_zarr3 else '.zarray'}"
    if (metadata := store(key)) is None:
        raise faults.FILE_MISSING.error(f"the array is listed, but its {key} is missing", file=folder)
    try:
        document = json.loads(metadata.read())
    except (ValueError, RecursionError) as error:
        raise faults.MALFORMED.error(f"{key} is not valid JSON: {error}", file=metadata.source) from None
    with faults.attribute_errors(metadata.source):
        array = (_zarr3 if is_zarr3 else _zarr2)(document)
    if 0 in array.shape:
        return stored(metadata.source, 0, array.dtype, array.shape, name=name)
    boxes, stored_bytes = [], 0
    for key, at, value in _chunks(store, name, array):
        if value is None and not omits_fill:
            message = f"the chunk {key} is missing, and nothing shows that it held only the fill value"
            raise faults.FILE_MISSING.error(message, file=folder)
        is_inner = array.inner is not None and (value is not None or store(key) is not None)
        shape = array.inner or () if is_inner else array.chunk
        chunk = _filled(array, shape) if value is None else _decoded(value, array, shape, key)
        stored_bytes += value.stop - value.start if value else 0
        # A chunk at the edge is stored at its full size.
        boxes.append((at, chunk[tuple(slice(whole - low) for whole, low in zip(array.shape, at, strict=True))]))
    limits.check_expansion(prod(array.shape) * array.dtype.itemsize, stored_bytes, name, folder)
    return assemble(array.dtype, array.shape, boxes, name, folder)
