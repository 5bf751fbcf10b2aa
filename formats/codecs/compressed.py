"""Compressed ranges of a file, as sources that are decoded a block at a time."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterator
from typing import Any

from ckpttool.adapter import Decoded, Source, faults

_BLOCK = 256 << 10


class Window(io.RawIOBase):
    """A range of a source as a file object, for libraries that want one."""

    def __init__(self, source: Source, start: int = 0, stop: int | None = None) -> None:
        self._source, self._start, self._position = source, start, 0
        self._size = (source.size if stop is None else stop) - start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        buffer = bytearray(left if size < 0 else min(size, left))
        self.readinto(buffer)
        return bytes(buffer)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        if len(view):
            self._source.read_into(self._start + self._position, view)
        self._position += len(view)
        return len(view)


class Compressed(Decoded):
    """The bytes `start` to `stop` of `packed` decode to `size` bytes. `what` names them in messages."""

    def __init__(self, packed: Source, start: int, stop: int, size: int, what: str) -> None:
        super().__init__(packed, size, what)
        self.start, self.stop = start, stop

    @property
    def request_bytes(self) -> int:
        return max(_BLOCK, self.packed.max_gap)

    def corrupt(self, error: object) -> Exception:
        return faults.MALFORMED.error(f"{self.what} is corrupt: {error}", file=self.name)


class Deflate(Compressed):
    window_bits = -15

    def decode(self) -> Iterator[bytes]:
        inflater, file = zlib.decompressobj(self.window_bits), Window(self.packed, self.start, self.stop)
        while not inflater.eof:
            data = inflater.unconsumed_tail or file.read(self.request_bytes)
            try:
                block = inflater.decompress(data, _BLOCK)
            except zlib.error as error:
                raise self.corrupt(error) from None
            if not (data or block):
                return
            yield block


class Zlib(Deflate):
    """Deflate inside a zlib or gzip header and checksum."""

    window_bits = 32 + 15


class Zstd(Compressed):
    def decode(self) -> Iterator[bytes]:
        import zstandard

        file: Any = Window(self.packed, self.start, self.stop)
        reader = zstandard.ZstdDecompressor().stream_reader(file, self.request_bytes, read_across_frames=True)
        try:
            while block := reader.read(min(_BLOCK, self.size + 1)):
                yield block
        except zstandard.ZstdError as error:
            raise self.corrupt(error) from None
