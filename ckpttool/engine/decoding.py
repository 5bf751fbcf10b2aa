"""Reading compressed bytes at any offset, while decoding them only once.

A decoder runs only forwards, but threads read far apart and a transpose goes back and forth. So what has been decoded
is kept in pages until it has all been read: the first pages are in memory, and the rest in a temporary file.
"""

from __future__ import annotations

import heapq
import os
import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO

from .. import faults
from ..errors import RefusedError
from ..tensors.source import Source

_PAGE = 256 << 10
_MEMORY_PAGES = 64
_MOST_DECODERS = 12
"""A paused decoder holds a window of a few megabytes."""
_KEPT_AFTER_READING = 2


class Decoded(Source):
    """The `size` bytes that `decode` makes from a part of `packed`."""

    def __init__(self, packed: Source, size: int, what: str) -> None:
        self.packed, self.size, self.what, self.name = packed, size, what, packed.name
        # The copies that a cluster's tasks carry share their decoded pages through this.
        self._key = os.urandom(12)

    @abstractmethod
    def decode(self) -> Iterable[bytes | memoryview]:
        """All the bytes from the start, in blocks that are small where the codec allows."""

    def require_unchanged(self) -> None:
        self.packed.require_unchanged()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset, len(buffer), self.what)
        if len(buffer) == self.size and self._key not in _spool.streams:
            for block in self.blocks():
                buffer[offset : offset + len(block)] = block
                offset += len(block)
        elif len(buffer):
            with _spool.borrow(self._key, self.size) as stream:
                stream.read_into(self, offset, buffer)

    def blocks(self) -> Iterator[bytes | memoryview]:
        """`decode`, checked to give exactly `size` bytes."""
        length = 0
        for block in self.decode():
            if (length := length + len(block)) > self.size:
                message = f"{self.what} decodes to more than its {self.size:,} bytes"
                raise faults.MALFORMED.error(message, file=self.name)
            yield block
        if length < self.size:
            message = f"{self.what} is shorter than declared: it decodes to {length:,} of {self.size:,} bytes"
            raise faults.TRUNCATED.error(message, file=self.name)


def _segments(offset: int, data: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """`data` cut where pages end, each part with its page's index and its offset in that page."""
    while len(data):
        index, inside = divmod(offset, _PAGE)
        yield index, inside, data[: _PAGE - inside]
        offset, data = offset + _PAGE - inside, data[_PAGE - inside :]


class _Stream:
    """The decoded start of one source."""

    def __init__(self, size: int) -> None:
        self.pages: list[int] = []
        self.length, self.unread, self.users = 0, size, 0
        self.decoder: Iterator[bytes | memoryview] | None = None
        self._lock = threading.Lock()

    def read_into(self, source: Decoded, offset: int, buffer: memoryview) -> None:
        if self.length < offset + len(buffer):
            with self._lock:
                self._decode_until(source, offset + len(buffer))
        for index, inside, part in _segments(offset, buffer):
            _spool.read(self.pages[index], inside, part)
        self.unread -= len(buffer)

    def _decode_until(self, source: Decoded, stop: int) -> None:
        if self.length >= stop:
            return
        # Taken, so that a decoder that fails is not used again.
        decoder, self.decoder, position = self.decoder, None, self.length
        if decoder is None:
            # One that had to give up its decoder goes to the end this time, so that it never starts a third time.
            decoder, position, stop = source.blocks(), 0, source.size if self.length else stop
        for block in decoder:
            for index, inside, part in _segments(position, memoryview(block)):
                if index == len(self.pages):
                    self.pages.append(_spool.allocate())
                _spool.write(self.pages[index], inside, part)
            position += len(block)
            if stop <= position < source.size:
                self.decoder = decoder
                break
        self.length = position


class _Spool:
    """The pages of all streams in this process. Each dict has the least recently used stream first."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.streams: dict[bytes, _Stream] = {}
        self._paused: dict[bytes, _Stream] = {}
        self._finished: dict[bytes, _Stream] = {}
        self._lock, self._file_lock = threading.Lock(), threading.Lock()
        self._forget_pages()

    def _forget_pages(self) -> None:
        self._free: list[int] = []
        self._memory: list[memoryview] = []
        self._file: IO[bytes] | None = None
        self._count, self._most = 0, _MEMORY_PAGES + 1

    @contextmanager
    def borrow(self, key: bytes, size: int) -> Iterator[_Stream]:
        with self._lock:
            stream = self.streams[key] = self.streams.pop(key) if key in self.streams else _Stream(size)
            stream.users += 1
            self._paused.pop(key, None)
            self._finished.pop(key, None)
        try:
            yield stream
        finally:
            with self._lock:
                stream.users -= 1
                if not stream.users:
                    self._set_aside(key, stream)

    def _set_aside(self, key: bytes, stream: _Stream) -> None:
        if stream.decoder:
            self._paused[key] = stream
        if stream.unread <= 0:
            self._finished[key] = stream
        if len(self._finished) > _KEPT_AFTER_READING:
            self._drop(next(iter(self._finished)))
        if len(self._paused) > _MOST_DECODERS:
            self._paused.pop(next(iter(self._paused))).decoder = None

    def _drop(self, key: bytes) -> None:
        self._paused.pop(key, None)
        self._finished.pop(key, None)
        for page in self.streams.pop(key).pages:
            heapq.heappush(self._free, page)

    def _idle(self) -> Iterator[bytes]:
        return (key for key, stream in self.streams.items() if not stream.users)

    def allocate(self) -> int:
        with self._lock:
            if not self._free and self._count >= self._most:
                for key in list(islice(self._finished or self._idle(), 1)):
                    self._drop(key)
            if self._free:
                return heapq.heappop(self._free)
            if self._count < _MEMORY_PAGES:
                self._memory.append(memoryview(bytearray(_PAGE)))
            elif self._file is None:
                import shutil
                import tempfile

                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                self._most = _MEMORY_PAGES + shutil.disk_usage(tempfile.gettempdir()).free // 2 // _PAGE
            self._count += 1
            return self._count - 1

    def read(self, page: int, inside: int, part: memoryview) -> None:
        if page < _MEMORY_PAGES:
            part[:] = self._memory[page][inside : inside + len(part)]
        else:
            with self._file_at(page, inside) as file:
                file.readinto(part)  # type: ignore[attr-defined]

    def write(self, page: int, inside: int, part: memoryview) -> None:
        if page < _MEMORY_PAGES:
            self._memory[page][inside : inside + len(part)] = part
        else:
            with self._file_at(page, inside) as file:
                while len(part):
                    part = part[file.write(part) :]

    @contextmanager
    def _file_at(self, page: int, inside: int) -> Iterator[IO[bytes]]:
        assert self._file
        try:
            with self._file_lock:
                self._file.seek((page - _MEMORY_PAGES) * _PAGE + inside)
                yield self._file
        except OSError as error:
            message = f"a compressed chunk could not be unpacked into the temporary folder: {error.strerror}"
            raise RefusedError(message, remedy="Set TMPDIR to a folder with room for a few chunks.") from error

    def release(self) -> None:
        with self._lock:
            for key in list(self._idle()):
                self._drop(key)
            if not self.streams:
                if self._file:
                    self._file.close()
                self._forget_pages()


_spool = _Spool()
release_decoded = _spool.release
if hasattr(os, "register_at_fork"):
    # A child must not write into its parent's file.
    os.register_at_fork(after_in_child=_spool.clear)
