"""The tensor container behind `.ckpt`, `.pth` and `optimizer.bin`, and the scheduler's file."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ckpttool.adapter import Segment, Source, Tensor, UnsupportedError, check_shape, dtypes, faults, limits, stored

from ..codecs.cursor import Cursor
from ..llmc.header import shortest_decimal
from . import MAGIC

_TYPE_NAMES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 bfloat16 float16 float32 float64"
_TYPES = [dtypes.BY_NAME[name] for name in _TYPE_NAMES.split()]
"""By code. The earliest generation has no bool, so its codes are one less, under the same version number."""
_LONGEST_FIELD = 1 << 12
_SCHEDULER_MAGIC = b"SLRS"
_INT, _FLOAT, _DOUBLE, _TEXT, _FLOATS = range(1, 6)
_SCALARS = {_INT: "<q", _FLOAT: "<f", _DOUBLE: "<d"}


def _start(source: Source, magic: bytes) -> tuple[Cursor, int]:
    """A cursor at the first record, and the number of records."""
    cursor = Cursor(source)
    found, version, count = cursor.numbers("<4sII")
    if found != magic:
        raise faults.MALFORMED.error(f"expected it to start with {magic!r}, found {found!r}", file=source)
    if version != 1:
        raise UnsupportedError(f"it has version {version}, and only 1 is known", file=source)
    return cursor, count


def _read_text(cursor: Cursor, what: str) -> str:
    length = limits.check(cursor.integer("<I"), _LONGEST_FIELD, f"the length of {what}", cursor.source)
    return cursor.take(length, what).decode(errors="replace")


class Container(NamedTuple):
    tensors: dict[str, Tensor]
    is_early: bool
    trailing: int
    """Bytes after the last record."""


def load(source: Source) -> Container:
    cursor, count = _start(source, MAGIC)
    records: dict[str, tuple[int, tuple[int, ...], int, int]] = {}
    for number in range(count):
        name = _read_text(cursor, f"the name of record {number + 1} of {count}")
        code, axes = cursor.numbers("<bI")
        *lengths, size = cursor.numbers(f"<{limits.check(axes, limits.DIMENSIONS, f'the rank of {name}', source)}qQ")
        if name in records:
            raise faults.MALFORMED.error("it is stored twice", file=source, tensor=name)
        if cursor.position + size > source.size:
            message = (
                f"the file is cut short: {source.size - cursor.position:,} of this tensor's {size:,} bytes are there"
            )
            raise faults.TRUNCATED.error(message, file=source, tensor=name)
        records[name] = code, check_shape(lengths, name, source), cursor.skip(size), size

    def misfits(shift: int) -> list[str]:
        return [
            name
            for name, (code, shape, _, size) in records.items()
            if not (0 <= code < len(_TYPES) - shift and _TYPES[code + shift].itemsize * prod(shape) == size)
        ]

    shift = min((0, 1), key=lambda candidate: len(misfits(candidate)))
    for name in misfits(shift):
        code, shape, _, size = records[name]
        message = f"dtype code {code} and shape {list(shape)} do not make its {size:,} bytes"
        raise faults.MALFORMED.error(message, file=source, tensor=name)
    tensors = {
        name: stored(source, offset, _TYPES[code + shift], shape, name=name)
        for name, (code, shape, offset, _) in records.items()
    }
    return Container(tensors, bool(shift), source.size - cursor.position)


def _text(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<I", len(data)) + data


def save(tensors: Mapping[str, Tensor], is_early: bool) -> list[Segment]:
    segments: list[Segment] = [struct.pack("<4sII", MAGIC, 1, len(tensors))]
    for name, tensor in tensors.items():
        code = _TYPES.index(tensor.dtype) - is_early
        fields = struct.pack(f"<bI{tensor.ndim}qQ", code, tensor.ndim, *tensor.shape, tensor.nbytes)
        segments += [_text(name) + fields, tensor]
    return segments


def load_scheduler(source: Source) -> dict[str, list[Any]]:
    """The type code and value of each entry."""
    cursor, count = _start(source, _SCHEDULER_MAGIC)
    entries: dict[str, list[Any]] = {}
    for _ in range(count):
        name = _read_text(cursor, "an entry's name")
        code = cursor.integer("<B")
        value: Any
        if code in _SCALARS:
            (value,) = cursor.numbers(_SCALARS[code])
        elif code == _TEXT:
            value = _read_text(cursor, name)
        elif code == _FLOATS:
            length = limits.check(cursor.integer("<Q"), _LONGEST_FIELD, f"the length of {name}", source)
            value = list(cursor.numbers(f"<{length}f"))
        else:
            raise faults.MALFORMED.error(f"{name} has the unknown type {code}", file=source)
        entries[name] = [code, shortest_decimal(value) if code == _FLOAT else value]
    return entries


def save_scheduler(entries: Mapping[str, Sequence[Any]]) -> bytes:
    data = struct.pack("<4sII", _SCHEDULER_MAGIC, 1, len(entries))
    for name, (code, value) in entries.items():
        data += _text(name) + bytes([code])
        if code in _SCALARS:
            data += struct.pack(_SCALARS[code], value)
        else:
            data += _text(value) if code == _TEXT else struct.pack(f"<Q{len(value)}f", len(value), *value)
    return data
