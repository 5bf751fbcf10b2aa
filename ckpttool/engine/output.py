"""How a format describes the files that it wants written: each is a list of segments, end to end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..tensors.tensor import Tensor


class Crc32Of(NamedTuple):
    """Four little-endian bytes: the CRC-32 of a tensor that is an earlier segment of the same file."""

    tensor: Tensor


class Digest(NamedTuple):
    """`size` bytes that `function` computes from a stream of the bytes of `over`, such as a checksum sidecar."""

    size: int
    function: Callable[[Iterator[bytes]], bytes]
    over: Sequence[Any]


Segment = bytes | Tensor | Crc32Of | Digest
"""A tensor is written row-major and little-endian."""


def size_of(segments: Iterable[Segment]) -> int:
    return sum(map(_size, segments))


def _size(segment: Segment) -> int:
    if isinstance(segment, bytes):
        return len(segment)
    return 4 if isinstance(segment, Crc32Of) else segment.size if isinstance(segment, Digest) else segment.nbytes


class OutputFile(NamedTuple):
    """`path` is relative to DST, and empty for DST itself. With `beside` it is a name next to DST."""

    path: str
    segments: Sequence[Segment]
    beside: bool = False

    @property
    def size(self) -> int:
        return size_of(self.segments)

    def with_offsets(self) -> Iterator[tuple[int, Segment]]:
        """Each segment with its offset."""
        offset = 0
        for segment in self.segments:
            yield offset, segment
            offset += _size(segment)


def json_file(path: str, document: object, *, sort_keys: bool = False) -> OutputFile:
    import json

    return OutputFile(path, [(json.dumps(document, indent=2, sort_keys=sort_keys) + "\n").encode()])


def stream(segments: Iterable[Segment], block_bytes: int = 1 << 20) -> Iterator[bytes]:
    """The bytes of segments, in order and in bounded blocks, on this thread."""
    from .crc import crc32
    from .schedule import blocks

    crcs: dict[int, int] = {}
    for segment in segments:
        if isinstance(segment, Tensor):
            crc = 0
            for block in blocks(segment, block_bytes):
                data = block.tobytes()
                crc = crc32(data, crc)
                yield data
            crcs[id(segment)] = crc
        else:
            yield render_segment(segment, crcs)


def render_segment(segment: bytes | Crc32Of | Digest, crcs: dict[int, int]) -> bytes:
    """The bytes of a segment that is no tensor. `crcs` has the CRC of each tensor segment by its `id`."""
    if isinstance(segment, Crc32Of):
        return crcs[id(segment.tensor)].to_bytes(4, "little")
    if isinstance(segment, Digest):
        data = segment.function(stream(segment.over))
        if len(data) != segment.size:
            raise ValueError(f"a digest of {segment.size} bytes came out with {len(data)}")
        return data
    return segment
