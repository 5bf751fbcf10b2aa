"""CRC-32 of pieces that are computed apart and combined."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32 as crc32
from zlib_ng.zlib_ng import crc32_combine as crc32_combine

from .jobs import Action, Block


class Sum(NamedTuple):
    crc32: int = 0
    length: int = 0

    @classmethod
    def of(cls, block: Block, buffers: Iterable[memoryview]) -> Sum:
        """The checksum of `block`, whose bytes are `buffers`."""
        if (known := block.known_crc()) is not None:
            return cls(known, block.tensor.nbytes)
        crc = length = 0
        for buffer in buffers:
            crc, length = crc32(buffer, crc), length + len(buffer)
        return cls(crc, length)

    def then(self, other: Sum) -> Sum:
        return Sum(crc32_combine(self.crc32, other.crc32, other.length), self.length + other.length)


class Crc32(Action[Sum]):
    def run(self, blocks: Sequence[Block], start: int) -> Sum:
        return Sum.of(blocks[0], blocks[0].buffers())

    def merge(self, first: Sum, second: Sum) -> Sum:
        return first.then(second)
