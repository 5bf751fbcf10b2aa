"""The bytes of a GGUF file: typed metadata, a table of tensors, and their aligned data."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ckpttool.adapter import Segment, Source, Tensor, UnsupportedError, faults, limits, round_up

from ..codecs.cursor import Cursor
from . import MAGIC
from .blocks import Stored, stored_at

UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY = 4, 5, 6, 7, 8, 9
ALIGNMENT = "general.alignment"
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", UINT32: "I", INT32: "i", FLOAT32: "f", BOOL: "?", 10: "Q", 11: "q", 12: "d"}
_USUAL_ALIGNMENT, _MOST_AXES, _LENGTH = 32, 4, struct.Struct("<Q")


class Contents(NamedTuple):
    metadata: dict[str, Any]
    encoded: dict[str, bytes]
    """Each value with its type, as the file has it."""
    tensors: dict[str, Stored]


def load(source: Source) -> Contents:
    cursor = Cursor(source)
    if cursor.take(4, "the header") != MAGIC:
        raise faults.UNRECOGNISED.error("it does not start with GGUF", file=source)
    if (version := cursor.integer("<I")) not in (2, 3):
        what = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise UnsupportedError(f"it is {what}", file=source, remedy="ckpttool reads little-endian versions 2 and 3.")
    tensor_count, key_count = cursor.numbers("<QQ")
    source.require(cursor.position, 24 * tensor_count + 13 * key_count, "its header")
    metadata, places = dict[str, Any](), {}
    for _ in range(key_count):
        key, start = _string(cursor), cursor.position
        if key in metadata:
            raise cursor.fault(f"the key {key} comes a second time")
        metadata[key] = _value(cursor, cursor.integer("<I"), 0)
        places[key] = slice(start, limits.check(cursor.position, limits.METADATA_BYTES, "its header's size", source))
    header, entries = source.read(0, cursor.position), dict[str, Any]()
    for _ in range(tensor_count):
        name, axes = _string(cursor), cursor.integer("<I")
        if name in entries or axes > _MOST_AXES:
            raise cursor.fault(f"{name} has {axes} axes" if axes > _MOST_AXES else f"{name} comes a second time")
        entries[name] = cursor.numbers(f"<{axes}Q")[::-1], *cursor.numbers("<IQ")
    alignment = metadata.get(ALIGNMENT, _USUAL_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise faults.MALFORMED.error(f"{ALIGNMENT} is {alignment!r}, which is no power of two", file=source)
    start = round_up(cursor.position, alignment)
    tensors = {n: stored_at(source, start + offset, kind, shape, n) for n, (shape, kind, offset) in entries.items()}
    spans = sorted((entries[name][2], tensor.data.nbytes, name) for name, tensor in tensors.items())
    for (before, size, _), (offset, _, name) in pairwise([(0, 0, ""), *spans]):
        if offset != (expected := round_up(before + size, alignment)):
            message = f"its data is at offset {offset:,}, but the tensor before it ends at {expected:,}"
            raise faults.MALFORMED.error(message, file=source, tensor=name)
    return Contents(metadata, {key: bytes(header[place]) for key, place in places.items()}, tensors)


def _string(cursor: Cursor) -> str:
    return bytes(cursor.take(_LENGTH.unpack(cursor.take(8))[0], "a string")).decode(errors="replace")


def _value(cursor: Cursor, kind: int, depth: int) -> Any:
    if kind == STRING:
        return _string(cursor)
    if kind in _CODES:
        return cursor.numbers(f"<{_CODES[kind]}")[0]
    if kind != ARRAY:
        raise cursor.fault(f"a value has the unknown type {kind}", 4)
    limits.check(depth, limits.NESTING, "the depth of nesting", cursor.source)
    kind, count = cursor.numbers("<IQ")
    cursor.source.require(cursor.position, count, "an array")
    limits.check(count, limits.TREE_NODES, "the length of an array", cursor.source)
    if kind in _CODES:
        return list(cursor.numbers(f"<{count}{_CODES[kind]}"))
    return [_value(cursor, kind, depth + 1) for _ in range(count)]


def encode(value: bool | int | float | str | Sequence[Any]) -> bytes:
    """With the types that llama.cpp expects: a count is unsigned, and a list of integers is signed."""
    kinds = {bool: BOOL, int: UINT32, float: FLOAT32, str: STRING}
    if isinstance(value, bool | int | float | str):
        return struct.pack("<I", kinds[type(value)]) + _items(kinds[type(value)], [value])
    kind = STRING if not value else INT32 if type(value[0]) is int else kinds[type(value[0])]
    return struct.pack("<IIQ", ARRAY, kind, len(value)) + _items(kind, value)


def _items(kind: int, values: Sequence[Any]) -> bytes:
    if kind != STRING:
        return struct.pack(f"<{len(values)}{_CODES[kind]}", *values)
    return b"".join([_LENGTH.pack(len(data)) + data for data in map(str.encode, values)])


def save(encoded: Mapping[str, bytes], tensors: Mapping[str, Stored]) -> list[Segment]:
    header = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(encoded))]
    header += [_items(STRING, [key]) + value for key, value in encoded.items()]
    data: list[bytes | Tensor] = []
    offset = 0
    for name, (kind, shape, content) in tensors.items():
        header += [_items(STRING, [name]), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)]
        data += [content, bytes(-content.nbytes % _USUAL_ALIGNMENT)]
        offset += round_up(content.nbytes, _USUAL_ALIGNMENT)
    start = b"".join(header)
    return [start + bytes(-len(start) % _USUAL_ALIGNMENT), *(part for part in data if part != b"")]
