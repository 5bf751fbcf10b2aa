"""Zip archives: finding members' bytes in place, and describing an archive for the engine to write."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from ckpttool.adapter import (
    SHORT_BYTES,
    Checksum,
    Crc32Of,
    Segment,
    Source,
    Tensor,
    UnsupportedError,
    faults,
    limits,
    size_of,
)

from .compressed import Deflate
from .zip_directory import UTF8_FLAG, ZIP64, Member, read_directory

MAGIC, DESCRIPTOR = b"PK\x03\x04", b"PK\x07\x08"
ALIGNMENT = 64
_LOCAL_HEADER, _HEADER_SIZES = struct.Struct("<4sHHHHHIIIHH"), struct.Struct("<4s22xHH")
_DESCRIPTOR_FLAG = 0x8
_STORED, _DEFLATED = 0, 8
_MANY_MEMBERS, _HEADERS_AT_ONCE = 32, 2 * SHORT_BYTES
_EPOCH_DATE = 0x21
_INFLATION, _FREE_INFLATION = 20, 16 << 20


class Archive:
    """A zip that fills a range of a source. `member` gives a member's bytes with their stored CRC."""

    def __init__(self, source: Source, start: int = 0, stop: int | None = None) -> None:
        self.source, self.start, self.stop = source, start, source.size if stop is None else stop
        source.require(start, self.stop - start, "a zip archive in it")
        try:
            self.entries, directory = read_directory(source, start, self.stop)
        except (ValueError, struct.error) as error:
            message = (
                f"its zip directory is absent or damaged ({error}); at {source.size:,} bytes the file looks cut short"
            )
            raise faults.TRUNCATED.error(message, file=source) from None
        self._next_header = dict(
            pairwise(sorted([*(entry.header_offset for entry in self.entries.values()), directory]))
        )
        self.has_checksums = any(entry.crc for entry in self.entries.values())
        self._held_at, self._held = 0, b""

    def member(self, name: str) -> Checksum:
        entry = self.entries.get(name)
        if entry is None:
            raise faults.MALFORMED.error(f"the archive lacks its member {name}", file=self.source)
        header, flags, method, crc, packed_size, size, _ = entry
        limit = min(self.start + self._next_header.get(header, 0), self.stop)
        has_header = self.start + header + _LOCAL_HEADER.size <= limit
        if not has_header or (start := self.start + self._data_offset(name, entry)) + packed_size > limit or flags & 1:
            raise faults.MALFORMED.error(f"the member {name} is encrypted or runs past its place", file=self.source)
        if method == _STORED and packed_size == size:
            return Checksum(self.source, start, start + size, crc)
        if method != _DEFLATED:
            raise UnsupportedError(f"the member {name} is neither stored nor deflated", file=self.source)
        limits.check(size, packed_size * 1040 + 64, f"the inflated size of {name}", self.source)
        return Checksum(Deflate(self.source, start, start + packed_size, size, f"the member {name}"), 0, size, crc)

    def pop(self, name: str) -> Checksum:
        """`member`, once: the directory takes as much memory as the tensors do."""
        member = self.member(name)
        del self.entries[name]
        return member

    def read(self, name: str) -> bytes:
        """A small member, checked against its CRC."""
        source, start, stop, crc = self.member(name)
        plausible = max(_FREE_INFLATION, _INFLATION * self.entries[name].packed_size)
        limits.check(stop - start, plausible, f"the inflated size of {name}", source)
        data = source.read(start, limits.check(stop - start, limits.METADATA_BYTES, f"the size of {name}", source))
        if self.has_checksums and zlib.crc32(data) != crc:
            raise faults.CHECKSUM.error(f"the member {name} does not match its CRC-32 checksum", file=source)
        return data

    def crc_offset(self, name: str) -> int:
        """Where in the source the directory holds a member's CRC."""
        return self.start + self.entries[name].crc_offset

    def _data_offset(self, name: str, entry: Member) -> int:
        header = entry.header_offset
        if not 0 <= header - self._held_at <= len(self._held) - _LOCAL_HEADER.size:
            if self.source.is_remote and entry.flags == _DESCRIPTOR_FLAG | UTF8_FLAG:
                # Spare a request for each: the data ends at a descriptor of 16 or 24 bytes, and torch aligns its start.
                for descriptor in (16, 24):
                    start = self._next_header[header] - descriptor - entry.packed_size
                    if start % ALIGNMENT == 0 and 0 <= start - header - _LOCAL_HEADER.size - len(name) < 2 * ALIGNMENT:
                        return start
            # Where members are many and short, one read serves for the next few too.
            is_dense = entry.packed_size < SHORT_BYTES and len(self._next_header) > _MANY_MEMBERS
            count = min(_HEADERS_AT_ONCE, self.stop - self.start - header) if is_dense else _LOCAL_HEADER.size
            self._held_at, self._held = header, self.source.read(self.start + header, count)
        magic, name_size, extra_size = _HEADER_SIZES.unpack_from(self._held, header - self._held_at)
        if magic != MAGIC:
            message = f"the member {name} has no header at offset {self.start + header:,}"
            raise faults.MALFORMED.error(message, file=self.source)
        return int(header + _LOCAL_HEADER.size + name_size + extra_size)


class _Entry(NamedTuple):
    name: bytes
    crc: Segment
    size: int
    offset: int


def archive(members: Iterable[tuple[str, bytes | Tensor]]) -> list[Segment]:
    """A stored zip with each member's data aligned for mapping, and its CRC after it, to be written in one pass."""
    segments: list[Segment] = []
    written, offset = [], 0
    for name, given in members:
        content = b"" if isinstance(given, Tensor) and not given.numel else given
        crc = Crc32Of(content) if isinstance(content, Tensor) else struct.pack("<I", zlib.crc32(content))
        entry = _Entry(name.encode(), crc, size_of([content]), offset)
        large = max(entry.size, offset) >= ZIP64
        extra = struct.pack("<HHQQ", 1, 16, 0, 0) if large else b""
        padding = -(offset + _LOCAL_HEADER.size + len(entry.name) + len(extra) + 4) % ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        unknown = ZIP64 if large else 0
        fields = (45 if large else 20, _DESCRIPTOR_FLAG | UTF8_FLAG, 0, 0, _EPOCH_DATE, 0, unknown, unknown)
        header = _LOCAL_HEADER.pack(MAGIC, *fields, len(entry.name), len(extra)) + entry.name + extra
        sizes = struct.pack("<QQ" if large else "<II", entry.size, entry.size)
        record: list[Segment] = [header, content, DESCRIPTOR, crc, sizes]
        segments += record
        written.append(entry)
        offset += size_of(record)
    directory = [segment for entry in written for segment in _directory_entry(entry)]
    return _merge_bytes([*segments, *directory, _end_records(len(written), offset, size_of(directory))])


def _merge_bytes(segments: Iterable[Segment]) -> list[Segment]:
    joined: list[Segment] = []
    for is_bytes, run in groupby(segments, lambda segment: isinstance(segment, bytes)):
        members: list[Any] = list(run)
        joined += [b"".join(members)] if is_bytes else members
    return joined


def _directory_entry(entry: _Entry) -> list[Segment]:
    wide = [value for value in (entry.size, entry.size, entry.offset) if value >= ZIP64]
    extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    version, size = 45 if wide else 20, min(entry.size, ZIP64)
    return [
        struct.pack("<4s6H", b"PK\x01\x02", version, version, _DESCRIPTOR_FLAG | UTF8_FLAG, 0, 0, _EPOCH_DATE),
        entry.crc,
        struct.pack("<II5HII", size, size, len(entry.name), len(extra), 0, 0, 0, 0, min(entry.offset, ZIP64))
        + entry.name
        + extra,
    ]


def _end_records(count: int, offset: int, size: int) -> bytes:
    short = min(count, 0xFFFF)
    return (
        struct.pack("<4sQHHII4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, offset)
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1)
        + struct.pack("<4s4HIIH", b"PK\x05\x06", 0, 0, short, short, min(size, ZIP64), min(offset, ZIP64), 0)
    )
