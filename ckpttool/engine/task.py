"""A task: picklable, deterministic and idempotent work that one thread does with one reusable buffer."""

from __future__ import annotations

import mmap
import os
import threading
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..checkpoint.checkpoint import Checksum
from ..tensors.shapes import round_up
from ..tensors.source import Reader, Source, Span
from .crc import crc32, crc32_combine
from .jobs import Action, Block
from .schedule import Piece, Rows, batches, merge_spans

_local = threading.local()
_ALIGNMENT = 64


def _allocate(size: int) -> memoryview:
    """A page-aligned buffer that takes no memory until it is used."""
    memory = mmap.mmap(-1, size, **({"flags": mmap.MAP_PRIVATE} if os.name == "posix" else {}))
    if hasattr(mmap, "MADV_HUGEPAGE"):
        # Without huge pages, a transpose touches a new page with every row.
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class Partial(NamedTuple):
    """The result of a job's elements `start` to `stop`."""

    job: int
    start: int
    stop: int
    result: Any


class Outcome(NamedTuple):
    partials: list[Partial]
    losses: set[str]
    read: list[Checksum]
    """The CRCs of source ranges that passed through the buffer."""
    receipt: Any = None
    """What the storage answered, if the task uploaded something."""


class _PrefetchReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self.scratch_used = 0
        self._held: dict[Source, tuple[list[int], list[memoryview]]] = {}

    def load(self, spans: list[Span]) -> None:
        requests = merge_spans(spans, bridge_gaps=True)
        size = sum(round_up(stop - start, _ALIGNMENT) for _, start, stop in requests)
        if len(getattr(_local, "buffer", b"")) < size:
            _local.buffer = _allocate(size)
        self._held = defaultdict(lambda: ([], []))
        self.crcs.clear()
        position = 0
        for source, start, stop in requests:
            window = _local.buffer[position : position + stop - start]
            source.read_into(start, window)
            starts, windows = self._held[source]
            starts.append(start)
            windows.append(window)
            position += round_up(stop - start, _ALIGNMENT)

    def scratch(self, size: int) -> memoryview:
        """Reuse one buffer per thread, because the first touch of new memory is slow."""
        start, self.scratch_used = self.scratch_used, self.scratch_used + round_up(size, _ALIGNMENT)
        if len(getattr(_local, "scratch", b"")) < self.scratch_used:
            _local.scratch = None
            _local.scratch = _allocate(self.scratch_used)
        view: memoryview = _local.scratch[start : start + size]
        return view

    def window(self, source: Source, start: int, stop: int) -> memoryview | None:
        if source in self._held:
            starts, windows = self._held[source]
            index = bisect_right(starts, start) - 1
            if index >= 0 and stop - starts[index] <= len(windows[index]):
                return windows[index][start - starts[index] : stop - starts[index]]
        return super().window(source, start, stop)


class Checksummed(NamedTuple):
    """The ranges of one source that have stored checksums, by their starts."""

    starts: Sequence[int]
    stops: Sequence[int]

    def within(self, start: int, stop: int) -> Iterator[tuple[int, int, bool]]:
        """The part of each range between `start` and `stop`, and whether the range began earlier."""
        places = slice(max(bisect_right(self.starts, start) - 1, 0), bisect_left(self.starts, stop))
        for low, high in zip(self.starts[places], self.stops[places], strict=True):
            if high > start:
                yield max(low, start), min(high, stop), low < start


def checksummed_ranges(checksums: Iterable[Checksum]) -> dict[Source, Checksummed]:
    ranges: dict[Source, list[tuple[int, int]]] = defaultdict(list)
    for source, start, stop, _ in checksums:
        ranges[source].append((start, stop))
    return {
        source: Checksummed(*(array("q", column) for column in zip(*sorted(own), strict=True)))
        for source, own in ranges.items()
    }


class Task(NamedTuple):
    work: Sequence[Piece | Rows]
    block_bytes: int
    transposed_bytes: int
    checksummed: Mapping[Source, Checksummed]
    """The stored checksums that are to be checked."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.work)

    def run(self) -> Outcome:
        reader = _PrefetchReader()
        partials: list[Partial] = []
        read: dict[tuple[Source, int], Checksum] = {}
        sliced = [piece for part in self.work for piece in part.sliced()]
        for pieces, spans in batches(sliced, self.block_bytes, self.transposed_bytes):
            reader.load(spans)
            for source, low, high in spans:
                if (stored := self.checksummed.get(source)) and (window := reader.window(source, low, high)):
                    for start, stop, goes_on in stored.within(low, high):
                        crc = reader.crcs[Span(source, start, stop)] = crc32(window[start - low : stop - low])
                        if goes_on and (before := read.pop((source, start), None)):
                            start, crc = before.start, crc32_combine(before.crc32, crc, stop - start)  # noqa: PLW2901
                        read[source, stop] = Checksum(source, start, stop, crc)
            for job, start, action, tensors in pieces:
                reader.scratch_used = 0
                result = action.run([Block(tensor, reader) for tensor in tensors], start)
                partials.append(Partial(job, start, start + tensors[0].numel, result))
        actions = {piece.job: piece.action for piece in sliced}
        return Outcome(merge_partials(partials, actions), reader.losses, list(read.values()))


def merge_partials(partials: Iterable[Partial], actions: dict[int, Action[Any]]) -> list[Partial]:
    """Merge the results of adjacent ranges of each job."""
    result: list[Partial] = []
    for partial in sorted(partials, key=lambda item: item[:2]):
        if result and result[-1].job == partial.job and result[-1].stop == partial.start:
            both = actions[partial.job].merge(result[-1].result, partial.result)
            result[-1] = Partial(partial.job, result[-1].start, partial.stop, both)
        else:
            result.append(partial)
    return result
