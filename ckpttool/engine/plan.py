"""From jobs to tasks, in one pass over their pieces, of which there can be many millions."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from ..checkpoint.checkpoint import Checksum
from ..tensors.source import Source
from ..tensors.striped import Stripes
from ..tensors.tensor import Tensor, View
from .jobs import Job
from .resources import Resources
from .schedule import MeasuredPiece, Piece, Rows, cut, group_pieces, measure
from .task import Checksummed, Task, checksummed_ranges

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
        self._shares: dict[tuple[int, range], tuple[int, frozenset[Source]]] = {}

    def add(self, measured: MeasuredPiece) -> frozenset[Source]:
        """Returns the sources that it reads."""
        spans, number = self._spans, len(self.weights)
        for source, start, stop in measured.spans:
            spans[source].extend((start, stop, number))
        for span in measured.streamed_spans:
            self.add_apart(*span)
        self.weights.append(measured.weight)
        return self.sign(measured.piece, measured.views)

    def add_apart(self, source: Source, start: int, stop: int) -> None:
        self._spans[source].extend((start, stop, -1))

    def sign(self, piece: Piece, views: Iterable[View]) -> frozenset[Source]:
        sources = self.sources
        places: list[object] = []
        files: list[Source] = []
        shares: list[frozenset[Source]] = []
        for view in views:
            if type(source := view.source) is Stripes:
                signature, held = self._add_shares(source, source.ranks(view.offset // view.dtype.itemsize, view.numel))
                places.append((signature, source.offset, source.width, view.offset, view.shape))
                shares.append(held)
            else:
                places.append((sources.setdefault(source, len(sources)), view.offset, view.shape, view.strides))
                files.append(source)
        self.signature = hash((self.signature, piece.job, piece.start, *places))
        return shares[0] if len(shares) == 1 and not files else frozenset(files).union(*shares)

    def _add_shares(self, stripes: Stripes, ranks: range) -> tuple[int, frozenset[Source]]:
        """Count these ranks' buffers as read in full. Most pieces have the same few ranges of ranks."""
        if (key := (id(stripes.buffers), ranks)) not in self._shares:
            views = [view for rank in ranks for view in stripes.buffers[rank].views()]
            places = [(self.sources.setdefault(v.source, len(self.sources)), v.offset, v.strides) for v in views]
            for view in views:
                self.add_apart(view.source, view.offset, view.offset + view.extent)
            self._shares[key] = hash(tuple(places)), frozenset(view.source for view in views)
        return self._shares[key]

    def shared_reads(self) -> Iterator[list[tuple[int, int, int]]]:
        """For each source, the ranges that are read in one request."""
        return ([span for span in self.ranges(source) if span[2] >= 0] for source in self._spans)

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
    checksummed = checksummed_ranges(checksums)
    task_sizes = task_sizes or TaskSizes.of(resources)
    footprint, work, read = Footprint(), list[Piece | Rows](), list[frozenset[Source]]()
    # Most pieces read the same few sets of files.
    shared: dict[frozenset[Source], frozenset[Source]] = {}

    @cache
    def checksums_of(sets: frozenset[frozenset[Source]]) -> dict[Source, Checksummed]:
        return {source: checksummed[source] for sources in sets for source in sources if source in checksummed}

    whole = (Piece(number, 0, *job) for number, job in enumerate(jobs) if job)
    for measured, part in _measure_pieces(whole, *task_sizes, footprint):
        sources = footprint.add(measured)
        work.append(part)
        read.append(shared.setdefault(sources, sources))
    tasks = [
        resources.task(tuple(work[n] for n in group), checksums_of(frozenset(read[n] for n in group)))
        for group in group_pieces(footprint.weights, footprint.shared_reads(), task_sizes.plain)
    ]
    return Schedule(tasks, footprint, task_sizes)


def _measure_pieces(
    whole: Iterable[Piece], limit: int, transposed_limit: int, footprint: Footprint
) -> Iterator[tuple[MeasuredPiece, Piece | Rows]]:
    """Each read, with the work that uses it. The column shards of one tensor share one read of that tensor."""
    shards: dict[Tensor, list[Piece]] = defaultdict(list)
    for piece in whole:
        if len(piece.tensors) == 1 and (base := piece.tensors[0].uncropped()):
            shards[base].append(piece)
            footprint.sign(piece, piece.tensors[0].narrow(0, 0, 1).views("planned"))
            continue
        shape, alone = piece.tensors[0].shape, [piece]
        for measured in cut(piece, limit, transposed_limit, "planned"):
            part = measured.piece
            if part is piece or part.tensors[0].shape[1:] != shape[1:]:
                yield measured, part
            else:
                start = part.start // prod(shape[1:])
                yield measured, Rows(alone, start, start + part.tensors[0].shape[0])
    for base, pieces in shards.items():
        rows, uncropped = base.shape[0], pieces[0]._replace(tensors=[base])
        step = 1 << max(rows * limit // base.nbytes, 1).bit_length() - 1
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            yield measure(uncropped.narrow(0, start, stop), limit, "planned")[0], Rows(pieces, start, stop)
