"""flax's msgpack. The library would load every array, so this reads the structure and skips their bytes."""

from __future__ import annotations

from math import prod
from typing import Any

from ckpttool.adapter import Source, Tensor, UnsupportedError, check_shape, concat, expect, item, limits, stored

from ..codecs.cursor import Cursor
from .zarr import parse_dtype

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_COUNTED = {
    first + number: (kind, f">{code}")
    for first, kind, codes in (
        *((0xC4, "bytes", "BHI"), (0xC7, "extension", "BHI"), (0xD9, "text", "BHI")),
        *((0xDC, "list", "HI"), (0xDE, "map", "HI")),
    )
    for number, code in enumerate(codes)
}
_ARRAY, _COMPLEX, _NUMPY_SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"


def load(source: Source) -> dict[str, Any]:
    """Nested dicts with text keys. A list becomes a dict by index, as flax itself stores one."""
    cursor = Cursor(source)
    tree: dict[str, Any] = expect(_value(cursor, 0), dict, file=source)
    if cursor.position != source.size:
        raise cursor.fault(f"the tree ends, but {source.size - cursor.position:,} bytes follow")
    return tree


def _header(cursor: Cursor) -> tuple[str, Any]:
    """The kind of the next value and its length, or `plain` and the value itself."""
    tag = cursor.integer("B")
    if tag < 0x80 or tag >= 0xE0:
        return "plain", tag if tag < 0x80 else tag - 256
    if tag < 0xC0:
        return ("map", tag & 15) if tag < 0x90 else ("list", tag & 15) if tag < 0xA0 else ("text", tag & 31)
    if tag in _CONSTANTS:
        return "plain", _CONSTANTS[tag]
    if tag in _NUMBERS:
        return "plain", cursor.numbers(f">{_NUMBERS[tag]}")[0]
    if tag in _COUNTED:
        return _COUNTED[tag][0], cursor.integer(_COUNTED[tag][1])
    if 0xD4 <= tag <= 0xD8:
        return "extension", 1 << tag - 0xD4
    raise cursor.fault(f"{tag:#x} starts no msgpack value", 1)


def _value(cursor: Cursor, depth: int) -> Any:
    limits.check(depth, limits.NESTING // 2, "the depth of its tree", cursor.source)
    kind, count = _header(cursor)
    if kind == "plain":
        return count
    if kind == "extension":
        return _extension(cursor, count, depth + 1)
    if kind in ("text", "bytes"):
        data = cursor.take(count)
        try:
            return data.decode() if kind == "text" else data
        except UnicodeDecodeError:
            raise cursor.fault("a text is not UTF-8", count) from None
    entries: dict[str, Any] = {}
    for index in range(limits.check(count, limits.TREE_NODES, "the length of a map or list", cursor.source)):
        key = _value(cursor, depth + 1) if kind == "map" else index
        if not isinstance(key, str | int) or str(key) in entries:
            raise cursor.fault(f"the key {key!r:.60} is repeated, or is no text")
        entries[str(key)] = _value(cursor, depth + 1)
    return _join(entries, cursor) if _CHUNKED in entries else entries


def _extension(cursor: Cursor, length: int, depth: int) -> Any:
    code = cursor.integer("b")
    stop = cursor.position + length
    if code == _COMPLEX:
        parts = expect(_value(cursor, depth), {"0": float, "1": float}, "a complex number")
        value: Any = complex(parts["0"], parts["1"])
    elif code in (_ARRAY, _NUMPY_SCALAR):
        value = _array(cursor, depth)
        value = item(value) if code == _NUMPY_SCALAR and not value.ndim and not value.dtype.is_float else value
    else:
        raise UnsupportedError(f"it holds the msgpack extension {code}, which is not flax's", file=cursor.source)
    if cursor.position != stop:
        raise cursor.fault(f"a value ends that should end at offset {stop:,}")
    return value


def _array(cursor: Cursor, depth: int) -> Tensor:
    if _header(cursor) != ("list", 3):
        raise cursor.fault("expected an array's shape, dtype and bytes")
    shape = check_shape(expect(_value(cursor, depth), dict, "an array's shape").values(), "an array")
    dtype = parse_dtype(expect(_value(cursor, depth), str, "an array's dtype"))
    size = prod(shape) * dtype.itemsize
    if _header(cursor) != ("bytes", size):
        raise cursor.fault(f"expected the {size:,} bytes of a {dtype} {list(shape)} array")
    return stored(cursor.source, cursor.skip(size, "an array"), dtype, shape)


def _join(entries: dict[str, Any], cursor: Cursor) -> Tensor:
    expect(entries, {"shape": {str: int}, "chunks": {str: Tensor}}, "a chunked array")
    lengths, chunks = (
        [found.get(str(n)) for n in range(len(found))] for found in (entries["shape"], entries["chunks"])
    )
    shape = check_shape(lengths, "a chunked array")
    flat = [chunk.flatten() for chunk in chunks if chunk is not None]
    if len({chunk.dtype for chunk in flat}) != 1 or sum(chunk.numel for chunk in flat) != prod(shape):
        raise cursor.fault(f"{len(flat)} chunks end that do not make an array of shape {list(shape)}")
    return concat(flat).reshape(*shape)
