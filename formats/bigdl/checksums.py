"""Hadoop's `.crc` sidecars, which hold a CRC-32 for every 512 bytes, and the MD5 of a weight file."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from ckpttool.adapter import (
    Action,
    Block,
    Check,
    Digest,
    Finding,
    Job,
    Segment,
    Source,
    bytes_of,
    faults,
    size_of,
    stream,
)

from .protobuf import TRAILER_BYTES

_MAGIC = b"crc\0"
_HEADER_BYTES = 8
_CHUNK = 512
_BLOCK_BYTES = 1 << 20
_CRC_REMEDY = "BigDL refuses it too. Copy both files again; if the file was changed on purpose, delete the .crc file."


def _crcs(data: bytes | memoryview, chunk: int) -> bytes:
    view = memoryview(data)
    return np.array([crc32(view[start : start + chunk]) for start in range(0, len(view), chunk)], ">u4").tobytes()


@cache
def _shift_table(count: int) -> NDArray[Any]:
    """A lookup table that advances a CRC, byte by byte, over `count` more bytes of data."""
    padding = bytes(count)
    of_nothing = crc32(padding)
    table = np.zeros((4, 256), np.uint32)
    for bit in range(32):
        table[bit // 8, np.arange(256) >> bit % 8 & 1 == 1] ^= crc32(padding, 1 << bit) ^ of_nothing
    return table


def _combine_crcs(crcs: bytes, chunk: int) -> int:
    """Combine the CRCs of consecutive whole chunks into one. A crc32 call per chunk would be slower than the copy."""
    values = np.zeros(1 << (len(crcs) // 4 - 1).bit_length(), "<u4")
    values[len(values) - len(crcs) // 4 :] = np.frombuffer(crcs, ">u4")
    while len(values) > 1:
        table, parts = _shift_table(chunk), values.view(np.uint8)
        values = values[1::2].copy()
        for index in range(4):
            values ^= table[index].take(parts[index::8])
        chunk *= 2
    return int(values[0])


def _first_bad_chunk(data: memoryview, offset: int, sidecar: Source, chunk: int) -> int | None:
    """`data` is whole chunks from `offset` on, or the short last one."""
    expected = sidecar.read(_HEADER_BYTES + offset // chunk * 4, 4 * -(-len(data) // chunk))
    if crc32(data) == _combine_crcs(expected, chunk):
        return None
    differs = np.frombuffer(_crcs(data, chunk), ">u4") != np.frombuffer(expected, ">u4")
    return offset + int(differs.argmax()) * chunk


class _FirstBadChunk(Action[int | None]):
    def __init__(self, sidecar: Source, chunk: int, base: int) -> None:
        self.sidecar, self.chunk, self.base = sidecar, chunk, base

    def run(self, blocks: Sequence[Block], start: int) -> int | None:
        return _first_bad_chunk(blocks[0].bits().data, self.base + start, self.sidecar, self.chunk)

    def merge(self, first: int | None, second: int | None) -> int | None:
        return second if first is None else first


def _chunk_size(file: Source, sidecar: Source) -> int:
    header = sidecar.head(_HEADER_BYTES)
    chunk = int.from_bytes(header[4:], "big")
    if not header.startswith(_MAGIC) or not 0 < chunk <= 4096:
        raise faults.CHECKSUM.error("it is no Hadoop checksum file", file=sidecar, remedy=_CRC_REMEDY)
    if sidecar.size != _HEADER_BYTES + 4 * -(-file.size // chunk):
        covered = (sidecar.size - _HEADER_BYTES) // 4 * chunk
        message = f"it ends at offset {file.size:,}, but its .crc file is for about {covered:,} bytes"
        raise faults.CHECKSUM.error(message, file=file, remedy=_CRC_REMEDY)
    return chunk


def _chunk_findings(file: Source, chunk: int, offset: int | None) -> Iterator[Finding]:
    if offset is not None:
        message = f"the {min(chunk, file.size - offset)} bytes at offset {offset:,} do not match its .crc file"
        yield faults.CHECKSUM.finding(message, file=file, remedy=_CRC_REMEDY)


def sidecar_checks(file: Source, sidecar: Source) -> list[Check]:
    chunk = _chunk_size(file, sidecar)
    whole = file.size // chunk * chunk
    parts = [(0, bytes_of(file, 0, whole).reshape(whole // chunk, chunk)), (whole, bytes_of(file, whole))]
    judge = partial(_chunk_findings, file, chunk)
    return [Check(Job(_FirstBadChunk(sidecar, chunk, base), [data]), judge) for base, data in parts if data.numel]


def require_intact(file: Source, sidecar: Source) -> None:
    """Verify a template before it is copied: new checksums would hide its damage."""
    chunk = _chunk_size(file, sidecar)
    step, whole = _BLOCK_BYTES // chunk * chunk, file.size // chunk * chunk
    for start, stop in pairwise(dict.fromkeys([*range(0, whole, step), whole, file.size])):
        offset = _first_bad_chunk(memoryview(file.read(start, stop - start)), start, sidecar, chunk)
        for finding in _chunk_findings(file, chunk, offset):
            raise finding.error()


def _md5(blocks: Iterator[bytes]) -> bytes:
    digest = hashlib.md5(usedforsecurity=False)
    for block in blocks:
        digest.update(block)
    return digest.digest()


def md5_findings(file: Source) -> list[Finding]:
    end = file.size - TRAILER_BYTES
    if _md5(stream([bytes_of(file, 0, end)])) == file.read(file.size - 16, 16):
        return []
    return [faults.CHECKSUM.finding(f"the bytes before offset {end:,} do not match the MD5 after them", file=file)]


class _Md5Findings(Action[list[Finding]]):
    """An MD5 cannot be computed in parts, so its job has one element, and the one run reads the whole file."""

    def __init__(self, file: Source) -> None:
        self.file = file

    def run(self, blocks: Sequence[Block], start: int) -> list[Finding]:
        return md5_findings(self.file)

    def merge(self, first: list[Finding], second: list[Finding]) -> list[Finding]:
        return first + second


def md5_check(file: Source) -> Check:
    return Check(Job(_Md5Findings(file), [bytes_of(file, 0, 1)]), list)


def with_md5(segments: list[Segment]) -> list[Segment]:
    return [*segments, struct.pack(">i", 16), Digest(16, _md5, segments)]


def _sidecar_body(blocks: Iterator[bytes]) -> bytes:
    parts, rest = [], b""
    for block in blocks:
        data = rest + block
        whole = len(data) // _CHUNK * _CHUNK
        parts.append(_crcs(memoryview(data)[:whole], _CHUNK))
        rest = data[whole:]
    return b"".join([*parts, _crcs(rest, _CHUNK)])


def sidecar_of(segments: Sequence[Segment]) -> list[Segment]:
    return [_MAGIC + struct.pack(">i", _CHUNK), Digest(4 * -(-size_of(segments) // _CHUNK), _sidecar_body, segments)]
