"""A storage that shows another with some files replaced or hidden, so that a repair is read before it is written."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence

from ..tensors.source import Source
from ..tensors.tensor import Tensor
from .location import Location
from .output import Crc32Of, OutputFile, Segment, size_of, stream
from .storage import Status, Storage

Changes = Mapping[Location, Sequence[Segment] | None]
"""The new content of files. None hides one."""


class PlannedFile(Source):
    """The bytes that a file would have once its segments were written."""

    def __init__(self, name: str, segments: Sequence[Segment]) -> None:
        self.name, self.size, self._segments = name, size_of(segments), list(segments)
        self._offsets = [*(offset for offset, _ in OutputFile(name, segments).with_offsets()), self.size]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset, len(buffer), "a read")
        done = 0
        while done < len(buffer):
            number = bisect_right(self._offsets, offset + done) - 1
            start = offset + done - self._offsets[number]
            count = min(len(buffer) - done, self._offsets[number + 1] - offset - done)
            buffer[done : done + count] = self._bytes(number, start, start + count)
            done += count

    def _bytes(self, number: int, start: int, stop: int) -> bytes:
        segment = self._segments[number]
        if isinstance(segment, Tensor):
            size = segment.dtype.itemsize
            first, last = start // size, -(-stop // size)
            return segment.reshape(segment.numel)[first:last].tobytes()[start - first * size : stop - first * size]
        if not isinstance(segment, bytes):
            for data in stream([segment.tensor, segment] if isinstance(segment, Crc32Of) else [segment]):
                rendered = data
            segment = self._segments[number] = rendered
        return segment[start:stop]


class Overlay(Storage):
    def __init__(self, base: Storage, changes: Changes, *, alone: bool = False) -> None:
        """`alone` shows nothing of `base`."""
        self._base, self._alone = base, alone
        self._files = {file.path: segments for file, segments in changes.items()}
        self._added: dict[str, set[str]] = {}
        for path in (path for path, segments in self._files.items() if segments is not None):
            parent, name = base.split(path)
            while name and name not in self._added.setdefault(parent, set()):
                self._added[parent].add(name)
                parent, name = base.split(parent) if parent != "." else (parent, "")

    def status(self, path: str) -> Status | None:
        if path in self._files:
            segments = self._files[path]
            return None if segments is None else Status(False, size_of(segments), 0)
        found = None if self._alone else self._base.status(path)
        return found or (Status(True, 0, 0) if path in self._added else None)

    def names(self, path: str) -> list[str]:
        folder, stored = Location(path, self), [] if self._alone else self._base.names(path)
        return list({name for name in stored if (folder / name).path not in self._files} | self._added.get(path, set()))

    def source(self, path: str) -> Source:
        segments = self._files.get(path)
        return self._base.source(path) if segments is None else PlannedFile(path, segments)

    def remove(self, path: str) -> None:
        raise NotImplementedError("an overlay is only read")

    def split(self, path: str) -> tuple[str, str]:
        return self._base.split(path)


def overlaid(path: Location, changes: Changes) -> Location:
    return Location(path.path, Overlay(path.storage, changes) if changes else path.storage)
