"""Where bytes come from: anything of known size that can be read at an offset."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .. import faults

if TYPE_CHECKING:
    from ..checkpoint.checkpoint import Checkpoint


class Source(ABC):
    """A file, or bytes derived from one. Sources are picklable and safe to read from many threads."""

    name: str
    size: int
    max_gap: int = 2048
    """Reading through a gap this large costs no more than another request."""
    checkpoint: Checkpoint | None = None
    """Set by `ckpttool.open`, so that a write finds the checksums of tensors that were put into another checkpoint."""

    def __getstate__(self) -> object:
        return {name: value for name, value in vars(self).items() if name != "checkpoint"}

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer` with the bytes at `offset`, or raise."""

    def read_runs(self, offsets: range, runs: Sequence[memoryview]) -> None:
        """Fill many short buffers of one length, each with the bytes at its offset."""
        for offset, run in zip(offsets, runs, strict=True):
            self.read_into(offset, run)

    def read(self, offset: int, count: int, what: str = "its structure") -> bytes:
        """A few bytes for a parser, checked against the size before anything is allocated."""
        self.require(offset, count, what)
        buffer = bytearray(count)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_each(self, ranges: Iterable[Sequence[int]]) -> Iterator[bytes]:
        """The bytes of each start and stop, in order. Remote storage is asked for several at once."""
        return (self.read(start, stop - start) for start, stop in ranges)

    def head(self, count: int) -> bytes:
        return self.read(0, min(count, self.size))

    def require(self, offset: int, count: int, what: str) -> None:
        if offset < 0 or count < 0:
            raise faults.MALFORMED.error(f"{what} has offset {offset:,} and length {count:,}", file=self.name)
        if offset + count > self.size:
            message = f"the file has {self.size:,} bytes but {what} needs {offset + count:,}; it looks cut short"
            raise faults.TRUNCATED.error(message, file=self.name)

    @property
    def is_remote(self) -> bool:
        return self.max_gap > Source.max_gap

    def identity(self) -> object:
        """Plain data that identifies these bytes across processes, for --resume."""
        return [
            value.identity() if isinstance(value, Source) else value
            for value in vars(self).values()
            if isinstance(value, Source | str | int | tuple)
        ]

    def require_unchanged(self) -> None:  # noqa: B027
        """Raise if the bytes are no longer those that were opened."""

    def close(self) -> None:  # noqa: B027
        """Let go of what reading holds open."""

    def __str__(self) -> str:
        return self.name


class MemorySource(Source):
    def __init__(self, data: bytes | memoryview, name: str = "memory") -> None:
        self.data, self.name, self.size = data, name, len(data)

    def __getstate__(self) -> object:
        return {"data": bytes(self.data), "name": self.name, "size": self.size}

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]


class Span(NamedTuple):
    source: Source
    start: int
    stop: int


class Reader:
    """What a tensor reads through. The engine's readers hold bytes that several tensors share."""

    def __init__(self) -> None:
        self.losses: set[str] = set()
        """What computing the values lost, such as a cast that overflowed."""
        self.crcs: dict[Span, int] = {}
        """The CRC-32s that are already known of ranges in memory."""

    def scratch(self, size: int) -> memoryview:
        """Room for a result that is needed only briefly."""
        return memoryview(bytearray(size))

    def window(self, source: Source, start: int, stop: int) -> memoryview | None:
        """The bytes, if they are in memory already."""
        return memoryview(source.data)[start:stop] if isinstance(source, MemorySource) else None
