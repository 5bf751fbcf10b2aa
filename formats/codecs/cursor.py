"""Parsing a binary file front to back, for formats whose structure is spread between their tensors."""

from __future__ import annotations

import struct
from typing import Any

from ckpttool.adapter import DamagedError, Source, faults, limits

_READ_AHEAD = 1 << 16


class Cursor:
    """A position in a source. Small reads share one request, and skipped bytes are never read."""

    def __init__(self, source: Source, position: int = 0) -> None:
        self.source, self.position = source, position
        self._start, self._buffer = 0, b""

    def skip(self, count: int, what: str = "its structure") -> int:
        """Move on by `count` bytes, and return where they start."""
        start = self.position
        if count < 0 or start + count > self.source.size:
            self.source.require(start, count, f"{what} at offset {start:,}")
        self.position += count
        return start

    def take(self, count: int, what: str = "its structure") -> bytes:
        start = self.skip(count, what)
        if not self._start <= start <= self._start + len(self._buffer) - count:
            limits.check(count, limits.METADATA_BYTES, f"the size of {what} at offset {start:,}", self.source)
            ahead = min(max(_READ_AHEAD, self.source.max_gap), self.source.size - start)
            self._start, self._buffer = start, self.source.read(start, max(count, ahead))
        return self._buffer[start - self._start : start - self._start + count]

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def integer(self, layout: str) -> int:
        return int(self.numbers(layout)[0])

    def fault(self, message: str, back: int = 0) -> DamagedError:
        """The error for what was found `back` bytes before the position."""
        return faults.MALFORMED.error(f"at offset {self.position - back:,}, {message}", file=self.source)
