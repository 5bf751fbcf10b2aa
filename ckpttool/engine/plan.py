"""From jobs to tasks, in one pass over their pieces, of which there can be many millions."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..checkpoint.checkpoint import Checksum
from ..tensors.source import Source
from ..tensors.tensor import Tensor, View
from .jobs import Job
from .resources import Resources
from .schedule import MeasuredPiece, Piece, cut, group_pieces, measure
from .task import Task

_BLOCKS_PER_TASK, _LARGEST_TASK = 32, 64 << 20


class Footprint:
    """The byte ranges that the pieces of a plan read, stored compactly as integers."""

    def __init__(self) -> None:
        self.sources: dict[Source, int] = {}
        """Numbered in the order of their first use."""
        self.signature = 0
        """A hash of where each element is read from. It is the same in every process."""
        self.weights: list[int] = []
        self._spans: dict[Source, array[int]] = defaultdict(lambda: array("q"))
        """Flat triples: start, stop, and the piece's number, or -1 if the range is not read in one request."""

    def add(self, measured: MeasuredPiece) -> None:
        spans, number = self._spans, len(self.weights)
        for source, start, stop in measured.spans:
            spans[source].extend((start, stop, number))
        for source, start, stop in measured.streamed_spans:
            spans[source].extend((start, stop, -1))
        self.sign(measured.piece, measured.views)
        self.weights.append(measured.weight)

    def sign(self, piece: Piece, views: Iterable[View]) -> None:
        sources = self.sources
        places = [(sources.setdefault(v.source, len(sources)), v.offset, v.shape, v.strides) for v in views]
        self.signature = hash((self.signature, piece.job, piece.start, *places))

    def ranges(self, source: Source) -> list[tuple[int, int, int]]:
        numbers = iter(self._spans.get(source, ()))
        return list(zip(numbers, numbers, numbers, strict=True))

    def checksums_read(self, checksums: Iterable[Checksum]) -> list[Checksum]:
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


class TaskSizes(NamedTuple):
    """The bytes that an ordinary task handles, and those that a transposing task does."""

    plain: int
    transposed: int

    @classmethod
    def of(cls, resources: Resources) -> TaskSizes:
        return cls(min(resources.block_bytes * _BLOCKS_PER_TASK, _LARGEST_TASK), resources.transposed_bytes)


class Schedule(NamedTuple):
    tasks: list[Task]
    footprint: Footprint
    task_sizes: TaskSizes


def plan(
    jobs: Sequence[Job | None],
    resources: Resources,
    checksums: Iterable[Checksum] = (),
    task_sizes: TaskSizes | None = None,
) -> Schedule:
    """Jobs that are None are skipped. An earlier run's `task_sizes` reproduce that run's tasks."""
    checksummed = frozenset(checksum.source for checksum in checksums)
    task_sizes = task_sizes or TaskSizes.of(resources)
    footprint, units = Footprint(), list[tuple[list[Piece], frozenset[Source]]]()
    # Most pieces read the same few sets of files.
    shared: dict[frozenset[Source], frozenset[Source]] = {}
    whole = (Piece(number, 0, *job) for number, job in enumerate(jobs) if job)
    for measured, pieces in _measure_pieces(whole, *task_sizes, footprint):
        footprint.add(measured)
        sources = checksummed.intersection([view.source for view in measured.views]) if checksummed else checksummed
        units.append((pieces, shared.setdefault(sources, sources)))
    whole_ranges = ([span for span in footprint.ranges(source) if span[2] >= 0] for source in footprint.sources)
    tasks = []
    for group in group_pieces(footprint.weights, whole_ranges, task_sizes.plain):
        sources = frozenset[Source]().union(*(units[number][1] for number in group))
        pieces = [piece for number in group for piece in units[number][0]]
        tasks.append(resources.task(pieces, shared.setdefault(sources, sources)))
    return Schedule(tasks, footprint, task_sizes)


def _measure_pieces(
    whole: Iterable[Piece], limit: int, transposed_limit: int, footprint: Footprint
) -> Iterator[tuple[MeasuredPiece, list[Piece]]]:
    """Each read, with the pieces that use it. The column shards of one tensor share one read of that tensor."""
    shards: dict[Tensor, list[Piece]] = defaultdict(list)
    for piece in whole:
        if len(piece.tensors) == 1 and (base := piece.tensors[0].uncropped()):
            shards[base].append(piece)
            footprint.sign(piece, piece.tensors[0].narrow(0, 0, 1).views())
        else:
            yield from ((measured, [measured.piece]) for measured in cut(piece, limit, transposed_limit))
    for base, pieces in shards.items():
        rows = base.shape[0]
        step = 1 << max(rows * limit // base.nbytes, 1).bit_length() - 1
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            measured, _ = measure(pieces[0]._replace(tensors=[base]).narrow(0, start, stop), limit)
            yield measured, [piece.narrow(0, start, stop) for piece in pieces]
