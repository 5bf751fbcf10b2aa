"""Zip archives: finding members' bytes in place, and describing an archive for the engine to write."""

from __future__ import annotations

import struct
import zipfile
import zlib
from collections.abc import Iterable
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from ckpttool.adapter import Checksum, Crc32Of, Segment, Source, Tensor, UnsupportedError, faults, limits, size_of

from .compressed import Deflate, Window

MAGIC, DESCRIPTOR = b"PK\x03\x04", b"PK\x07\x08"
ALIGNMENT = 64
_LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
_DESCRIPTOR_FLAG, _UTF8_FLAG = 0x8, 0x800
_ZIP64 = 0xFFFFFFFF
_EPOCH_DATE = 0x21
_INFLATION, _FREE_INFLATION = 20, 16 << 20


class Archive:
    """A zip that fills a range of a source. `member` gives a member's bytes with their stored CRC."""

    def __init__(self, source: Source, start: int = 0, stop: int | None = None) -> None:
        self.source, self.start, self.stop = source, start, source.size if stop is None else stop
        source.require(start, self.stop - start, "a zip archive in it")
        try:
            with zipfile.ZipFile(Window(source, start, self.stop)) as directory:
                self.entries = {entry.filename: entry for entry in directory.infolist()}
                offsets = sorted([*(entry.header_offset for entry in directory.infolist()), directory.start_dir])
                self._directory, self._listed = directory.start_dir, directory.infolist()
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, struct.error) as error:
            message = (
                f"its zip directory is absent or damaged ({error}); at {source.size:,} bytes the file looks cut short"
            )
            raise faults.TRUNCATED.error(message, file=source) from None
        self._next_header = dict(pairwise(offsets))
        self.has_checksums = any(entry.CRC for entry in self.entries.values())

    def member(self, name: str) -> Checksum:
        entry = self.entries.get(name)
        if entry is None:
            raise faults.MALFORMED.error(f"the archive lacks its member {name}", file=self.source)
        start = self.start + self._data_offset(entry)
        limit = self.start + self._next_header[entry.header_offset]
        if start + entry.compress_size > min(limit, self.stop) or entry.flag_bits & 1:
            raise faults.MALFORMED.error(f"the member {name} is encrypted or runs past its place", file=self.source)
        if entry.compress_type == zipfile.ZIP_STORED and entry.compress_size == entry.file_size:
            return Checksum(self.source, start, start + entry.file_size, entry.CRC)
        if entry.compress_type != zipfile.ZIP_DEFLATED:
            raise UnsupportedError(f"the member {name} is neither stored nor deflated", file=self.source)
        limits.check(entry.file_size, entry.compress_size * 1040 + 64, f"the inflated size of {name}", self.source)
        inflated = Deflate(self.source, start, start + entry.compress_size, entry.file_size, f"the member {name}")
        return Checksum(inflated, 0, entry.file_size, entry.CRC)

    def pop(self, name: str) -> Checksum:
        """`member`, once: the directory takes more memory than the tensors do. `crc_offset` no longer works."""
        member = self.member(name)
        del self.entries[name]
        self._listed.clear()
        return member

    def read(self, name: str) -> bytes:
        """A small member, checked against its CRC."""
        source, start, stop, crc = self.member(name)
        plausible = max(_FREE_INFLATION, _INFLATION * self.entries[name].compress_size)
        limits.check(stop - start, plausible, f"the inflated size of {name}", source)
        data = source.read(start, limits.check(stop - start, limits.METADATA_BYTES, f"the size of {name}", source))
        if self.has_checksums and zlib.crc32(data) != crc:
            raise faults.CHECKSUM.error(f"the member {name} does not match its CRC-32 checksum", file=source)
        return data

    def crc_offset(self, name: str) -> int:
        """Where in the source the directory holds a member's CRC."""
        before = self._listed[: self._listed.index(self.entries[name])]
        sizes = (46 + len(entry.orig_filename.encode()) + len(entry.extra) + len(entry.comment) for entry in before)
        return self.start + self._directory + sum(sizes) + 16

    def _data_offset(self, entry: zipfile.ZipInfo) -> int:
        if self.source.is_remote and entry.flag_bits == _DESCRIPTOR_FLAG | _UTF8_FLAG:
            # Spare a request per member: the data ends at a descriptor of 16 or 24 bytes, and torch aligns its start.
            for descriptor in (16, 24):
                start = self._next_header[entry.header_offset] - descriptor - entry.compress_size
                if (
                    start % ALIGNMENT == 0
                    and 0 <= start - entry.header_offset - 30 - len(entry.filename) < 2 * ALIGNMENT
                ):
                    return start
        header = _LOCAL_HEADER.unpack(self.source.read(self.start + entry.header_offset, _LOCAL_HEADER.size))
        if header[0] != MAGIC:
            message = f"the member {entry.filename} has no header at offset {self.start + entry.header_offset:,}"
            raise faults.MALFORMED.error(message, file=self.source)
        return int(entry.header_offset + _LOCAL_HEADER.size + header[-2] + header[-1])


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
        large = max(entry.size, offset) >= _ZIP64
        extra = struct.pack("<HHQQ", 1, 16, 0, 0) if large else b""
        padding = -(offset + _LOCAL_HEADER.size + len(entry.name) + len(extra) + 4) % ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        unknown = _ZIP64 if large else 0
        fields = (45 if large else 20, _DESCRIPTOR_FLAG | _UTF8_FLAG, 0, 0, _EPOCH_DATE, 0, unknown, unknown)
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
    wide = [value for value in (entry.size, entry.size, entry.offset) if value >= _ZIP64]
    extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    version, size = 45 if wide else 20, min(entry.size, _ZIP64)
    return [
        struct.pack("<4s6H", b"PK\x01\x02", version, version, _DESCRIPTOR_FLAG | _UTF8_FLAG, 0, 0, _EPOCH_DATE),
        entry.crc,
        struct.pack("<II5HII", size, size, len(entry.name), len(extra), 0, 0, 0, 0, min(entry.offset, _ZIP64))
        + entry.name
        + extra,
    ]


def _end_records(count: int, offset: int, size: int) -> bytes:
    short = min(count, 0xFFFF)
    return (
        struct.pack("<4sQHHII4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, offset)
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1)
        + struct.pack("<4s4HIIH", b"PK\x05\x06", 0, 0, short, short, min(size, _ZIP64), min(offset, _ZIP64), 0)
    )
