"""One rank's state file: a header, Adam's moments, master weights, and the order of a shuffling loader."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from ckpttool.adapter import MOMENTS, Location, Source, Tensor, UnsupportedError, bytes_of, dtypes, faults, stored

from . import STATE_MAGIC
from .header import HEADER_BYTES, Entry

ADAMW: dict[str, Any] = {"betas": (0.9, 0.95), "eps": 1e-8}
"""Built into the trainer, and stored nowhere."""
_HEADER = struct.Struct("<6i16xi36x2Q24x2Q")
_TWISTER_BYTES = 2520


class State(NamedTuple):
    ranks: int
    rank: int
    has_masters: int
    shuffles: int
    step: int
    rng: int
    rng_before_update: int
    shard: int
    sample: int

    @property
    def slots(self) -> tuple[str, ...]:
        return (*MOMENTS, "master") if self.has_masters else MOMENTS

    @property
    def has_byte_offset(self) -> bool:
        """Until June 2024 the position was a 32-bit shard followed by a byte offset, which is never 0."""
        return self.shard >= 1 << 32

    def pack(self) -> bytes:
        return _HEADER.pack(STATE_MAGIC, 1, *self).ljust(HEADER_BYTES, b"\0")


class StateFile(NamedTuple):
    source: Source
    state: State
    parts: int
    """How many ranks share the state: 1, or all of them under ZeRO-1."""
    tail: Tensor | None

    def pieces(self, entries: Sequence[Entry]) -> Iterator[tuple[str, str, Tensor]]:
        """The parameter, slot and flat part of each tensor."""
        offset = HEADER_BYTES
        for slot in self.state.slots:
            for entry in entries:
                piece = stored(self.source, offset, dtypes.FLOAT32, [prod(entry.shape) // self.parts])
                yield str(entry.name), slot, piece
                offset += piece.nbytes

    def tree(self) -> dict[str, Any]:
        return {"header": self.state._asdict(), "tail": self.tail}


def parse(path: Location, entries: Sequence[Entry]) -> StateFile:
    """Only the file's size tells whether it holds the whole state or a ZeRO shard."""
    source = path.open()
    source.require(0, HEADER_BYTES, "the header")
    magic, version, *words = _HEADER.unpack_from(path.head())
    state = State(*words)
    if magic != STATE_MAGIC or state.ranks < 1 or state.step < 0 or not {state.has_masters, state.shuffles} <= {0, 1}:
        raise faults.MALFORMED.error(f"expected a state header, found magic number {magic} and {state}", file=path)
    if version != 1:
        raise UnsupportedError(f"it is a state file of version {version}, and only 1 is known", file=path)
    counts = [prod(entry.shape) for entry in entries]
    ends = {
        parts: HEADER_BYTES + 4 * len(state.slots) * sum(counts) // parts
        for parts in (1, state.ranks)
        if not any(count % parts for count in counts)
    }
    for parts, end in ends.items():
        if end + (_tail_bytes(source, end) if state.shuffles else 0) == source.size:
            return StateFile(source, state, parts, bytes_of(source, end) if state.shuffles else None)
    expected = " or ".join(f"{end:,}" + (" (ZeRO-1)" if parts > 1 else "") for parts, end in ends.items())
    message = f"the file has {source.size:,} bytes, but this model's state takes {expected}"
    rule = faults.TRUNCATED if source.size < ends[1] + state.shuffles * _TWISTER_BYTES else faults.MALFORMED
    raise rule.error(message + (", and then the loader's order" if state.shuffles else ""), file=path)


def _tail_bytes(source: Source, start: int) -> int:
    """The size of the loader's state: two int32 lists and an RNG. A corrupt count gives a size beyond the file."""
    end = start
    for _ in range(2):
        count = int.from_bytes(source.read(end, 8), "little") if end + 8 <= source.size else 0
        end += 8 + 4 * count
    return end + _TWISTER_BYTES - start
