"""The directory at the end of a zip archive. `zipfile` takes a kilobyte for each of a torch file's 100,000 members."""

from __future__ import annotations

import struct
from typing import NamedTuple

from ckpttool.adapter import Source

ZIP64 = 0xFFFFFFFF
UTF8_FLAG = 0x800
_END, _END64, _LOCATOR, _RECORD = b"PK\x05\x06", b"PK\x06\x06", b"PK\x06\x07", b"PK\x01\x02"
_END_FIELDS, _END64_FIELDS = struct.Struct("<12xII2x"), struct.Struct("<40xQQ")
_RECORD_FIELDS = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCATOR_BYTES, _CRC_AT = 20, 16
_USUAL_TAIL, _LONGEST_TAIL = 98, 98 + 0xFFFF
"""The end records, without and with a comment."""


class Member(NamedTuple):
    """Offsets count from the start of the archive."""

    header_offset: int
    flags: int
    method: int
    crc: int
    packed_size: int
    size: int
    crc_offset: int


def read_directory(source: Source, start: int, stop: int) -> tuple[dict[str, Member], int]:
    """The members by name, and the directory's offset. Raises `ValueError` or `struct.error` if it is damaged."""
    offset, size = _find(source, start, stop)
    data, members, position = source.read(start + offset, size), {}, 0
    while position < size:
        magic, flags, method, crc, packed, plain, name_size, extra_size, comment_size, header = (
            _RECORD_FIELDS.unpack_from(data, position)
        )
        if magic != _RECORD:
            raise ValueError(f"no record is at byte {position:,} of it")
        crc_offset, name_at = offset + position + _CRC_AT, position + _RECORD_FIELDS.size
        extra_at = name_at + name_size
        position = extra_at + extra_size + comment_size
        if ZIP64 in (plain, packed, header):
            plain, packed, header = _widened(data[extra_at : extra_at + extra_size], plain, packed, header)
        name = data[name_at:extra_at].decode("utf-8" if flags & UTF8_FLAG else "cp437")
        members[name] = Member(header, flags, method, crc, packed, plain, crc_offset)
    if position > size:
        raise ValueError("its last record runs past its end")
    return members, offset


def _find(source: Source, start: int, stop: int) -> tuple[int, int]:
    """The directory's offset and size."""
    for length in _USUAL_TAIL, _LONGEST_TAIL:
        first = max(stop - length, start)
        tail = source.read(first, stop - first)
        if (end := tail.rfind(_END, 0, max(len(tail) - _END_FIELDS.size + len(_END), 0))) >= 0:
            break
    else:
        raise ValueError("it has no end record")
    if end < _LOCATOR_BYTES + _END64_FIELDS.size and first > start:
        return _find(source, start, first + end + _END_FIELDS.size)
    size, offset = _END_FIELDS.unpack_from(tail, end)
    if tail.endswith(_LOCATOR, 0, max(end - _LOCATOR_BYTES + len(_LOCATOR), 0)):
        end -= _LOCATOR_BYTES + _END64_FIELDS.size
        if end < 0 or not tail.startswith(_END64, end):
            raise ValueError("it has no zip64 end record")
        size, offset = _END64_FIELDS.unpack_from(tail, end)
    if start + offset + size != first + end:
        raise ValueError("it is not where the end record says")
    return offset, size


def _widened(extra: bytes, *values: int) -> list[int]:
    """The values that did not fit 32 bits stand in the extra field with the tag 1, in order."""
    position = 0
    while (field := struct.unpack_from("<HH", extra, position))[0] != 1:
        position += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{values.count(ZIP64)}Q", extra[: position + 4 + field[1]], position + 4))
    return [next(wide) if value == ZIP64 else value for value in values]
