"""From jobs to tasks, in one pass over their pieces, of which there can be many millions."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..model.checkpoint import Checksum
from ..model.source import Source
from .jobs import Job
from .resources import Resources
from .schedule import Measured, Piece, cut, grouped
from .task import Task

_BLOCKS_PER_TASK = 32


class Footprint:
    """What a series of pieces reads, kept as bare numbers."""

    def __init__(self) -> None:
        self.sources: dict[Source, int] = {}
        """Numbered in the order of their first use."""
        self.signature = 0
        """Changes with the place of any element, and is the same in every process."""
        self.weights: list[int] = []
        self._spans: dict[Source, array[int]] = defaultdict(lambda: array("q"))
        """Each range's start and stop, and the number of its piece, or -1 if the range is not read whole."""

    def add(self, measured: Measured) -> None:
        sources, spans, number = self.sources, self._spans, len(self.weights)
        for source, start, stop in measured.spans:
            spans[source].extend((start, stop, number))
        for source, start, stop in measured.skimmed:
            spans[source].extend((start, stop, -1))
        places = [(sources.setdefault(v.source, len(sources)), v.offset, v.shape, v.strides) for v in measured.views]
        self.signature = hash((self.signature, measured.piece.job, measured.piece.start, *places))
        self.weights.append(measured.weight)

    def ranges(self, source: Source) -> list[tuple[int, int, int]]:
        numbers = iter(self._spans.get(source, ()))
        return list(zip(numbers, numbers, numbers, strict=True))

    def touched(self, checksums: Iterable[Checksum]) -> list[Checksum]:
        """The checksums that cover any byte that is read."""
        by_source: dict[Source, list[Checksum]] = defaultdict(list)
        for checksum in checksums:
            by_source[checksum.source].append(checksum)
        found = []
        for source, stored in by_source.items():
            starts, reaches = [], [0]
            for start, stop, _ in sorted(self.ranges(source)):
                starts.append(start)
                reaches.append(max(stop, reaches[-1]))
            found += [checksum for checksum in stored if reaches[bisect_left(starts, checksum.stop)] > checksum.start]
        return found


class Schedule(NamedTuple):
    tasks: list[Task]
    footprint: Footprint


def plan(jobs: Sequence[Job | None], resources: Resources, checksums: Iterable[Checksum] = ()) -> Schedule:
    """A job that is None only keeps its number."""
    summed = frozenset(checksum.source for checksum in checksums)
    limit = resources.block_bytes * _BLOCKS_PER_TASK
    footprint, pieces, their_summed = Footprint(), [], []
    # Most pieces read the same few sets of files.
    shared: dict[frozenset[Source], frozenset[Source]] = {}
    for number, job in enumerate(jobs):
        whole = job and Piece(number, 0, job.action, job.tensors)
        for measured in cut(whole, limit, max(limit, resources.transposed_bytes)) if whole else ():
            footprint.add(measured)
            pieces.append(measured.piece)
            sources = summed.intersection(view.source for view in measured.views) if summed else summed
            their_summed.append(shared.setdefault(sources, sources))
    whole_ranges = ([span for span in footprint.ranges(source) if span[2] >= 0] for source in footprint.sources)
    tasks = []
    for group in grouped(footprint.weights, whole_ranges, limit):
        sources = frozenset[Source]().union(*(their_summed[number] for number in group))
        tasks.append(resources.task([pieces[number] for number in group], shared.setdefault(sources, sources)))
    return Schedule(tasks, footprint)
