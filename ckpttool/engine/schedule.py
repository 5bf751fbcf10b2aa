"""Cutting jobs into pieces, and putting pieces that read the same bytes together so that those are read once.

The same two steps make the coarse tasks of a plan and, inside a task, the cache-sized batches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from ..tensors.source import MemorySource, Source, Span
from ..tensors.tensor import Detail, Tensor, View
from .crc import Crc32
from .jobs import Action

Range = tuple[Source, int, int]
_MAX_SPARSITY = 64
_SAMPLE_SHARE = 64
GROUP_FACTOR = 4
"""How many times the piece limit a group may read."""


class Piece(NamedTuple):
    job: int
    start: int
    action: Action[Any]
    tensors: Sequence[Tensor]

    @property
    def nbytes(self) -> int:
        return self.tensors[0].nbytes

    def sliced(self) -> list[Piece]:
        return [self]

    def narrow(self, axis: int, start: int, stop: int) -> Piece:
        """The axes before `axis` must have length 1."""
        skipped = start * prod(self.tensors[0].shape[axis + 1 :])
        return Piece(self.job, self.start + skipped, self.action, [t.narrow(axis, start, stop) for t in self.tensors])


class Rows(NamedTuple):
    """The same rows of some pieces. They are sliced only when their task runs, as a plan may have millions."""

    pieces: list[Piece]
    start: int
    stop: int

    @property
    def job(self) -> int:
        return self.pieces[0].job

    @property
    def nbytes(self) -> int:
        row = sum(piece.nbytes for piece in self.pieces) // self.pieces[0].tensors[0].shape[0]
        return row * (self.stop - self.start)

    def sliced(self) -> list[Piece]:
        return [piece.narrow(0, self.start, self.stop) for piece in self.pieces]


class MeasuredPiece(NamedTuple):
    piece: Piece
    views: list[View]
    spans: list[Range]
    """The ranges that are prefetched into the buffer."""
    streamed_spans: list[Range]
    """The ranges too sparse or large to prefetch. Their views read only the bytes they need."""
    weight: int


def measure(piece: Piece, limit: int, detail: Detail) -> tuple[MeasuredPiece, bool]:
    """Find the ranges that a piece reads, and whether any of its views is transposed."""
    views, spans, streamed_spans = list[View](), list[Range](), list[Range]()
    read, nbytes, transposed = 0, 0, False
    for tensor in piece.tensors:
        nbytes += tensor.nbytes
        for view in tensor.views(detail):
            extent = size = view.dtype.itemsize
            outermost, scattered = 0, False
            for length, stride in zip(view.shape, view.strides):  # noqa: B905 (a plan measures millions of views)
                if length > 1:
                    extent += (length - 1) * stride
                    size *= length
                    outermost = outermost or stride
                    # An inner stride above the outer one means a transpose: even one row spans the whole range.
                    scattered = scattered or stride > outermost
            views.append(view)
            transposed = transposed or (scattered and extent > min(size * 2, limit))
            if type(view.source) is MemorySource:
                read += size
            elif extent > size * (2 if scattered else _MAX_SPARSITY):
                streamed_spans.append((view.source, view.offset, view.offset + extent))
                read += size
            else:
                spans.append((view.source, view.offset, view.offset + extent))
                read += extent if extent > size else size
    weight = max(read, nbytes)
    if weight > limit:
        spans, streamed_spans = [], [*spans, *streamed_spans]
    return MeasuredPiece(piece, views, spans, streamed_spans, weight), transposed


def cut(piece: Piece, limit: int, transposed_limit: int, detail: Detail = "read") -> Iterator[MeasuredPiece]:
    """Consecutive parts of a piece, each of which can be read within about `limit` bytes."""
    first = piece.tensors[0]
    if not (count := first.numel):
        return
    axis, length = next(((axis, length) for axis, length in enumerate(first.shape) if length > 1), (0, 1))

    # Estimate a piece that is certainly too large from its first rows, to avoid visiting its leaves twice.
    is_sampled = length > 2 * _SAMPLE_SHARE and first.nbytes > max(limit, transposed_limit)
    sampled = length // _SAMPLE_SHARE if is_sampled else length
    measured, transposed = measure(piece.narrow(axis, 0, sampled) if is_sampled else piece, limit, detail)
    # Each row of a transposed view costs a request per column, so such pieces are as large as memory allows.
    allowed = transposed_limit if transposed else limit
    if not is_sampled and (measured.weight <= allowed or count == 1):
        yield measured
        return
    # Powers of two make the cuts of different jobs over one source coincide.
    fitting = max(sampled * allowed // measured.weight, 1)
    step = fitting if transposed else 1 << fitting.bit_length() - 1
    for start in range(0, length, step):
        yield from cut(piece.narrow(axis, start, min(start + step, length)), limit, transposed_limit, detail)


def blocks(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    return (part.piece.tensors[0] for part in cut(Piece(0, 0, Crc32(), [tensor]), limit, limit * 16))


def group_pieces(
    weights: Sequence[int], by_source: Iterable[list[tuple[int, int, int]]], limit: int
) -> Iterator[list[int]]:
    """The numbers of pieces in groups of about `limit` bytes, in a deterministic order.

    `by_source` has each source's ranges, as a start, a stop and a piece. Pieces whose ranges overlap stay together.
    """
    parent, weight = list(range(len(weights))), list(weights)

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    for ranges in by_source:
        ranges.sort()
        reach, holder = 0, 0
        for start, stop, index in ranges:
            if start < reach:
                ours, theirs = root(index), root(holder)
                total = weight[theirs] + (weight[ours] if ours != theirs else 0) - (min(stop, reach) - start)
                if total <= limit * GROUP_FACTOR:
                    parent[ours], weight[theirs] = theirs, total
                    reach = max(reach, stop)
                    continue
            reach, holder = stop, index

    sets: dict[int, list[int]] = defaultdict(list)
    for index in range(len(weights)):
        sets[root(index)].append(index)
    group, size = list[int](), 0
    for index, members in sets.items():
        if group and size + weight[index] > limit:
            yield group
            group, size = [], 0
        group += members
        size += weight[index]
    if group:
        yield group


def merge_spans(spans: Iterable[Range], bridge_gaps: bool = False) -> list[Span]:
    """Join ranges that touch or, with `bridge_gaps`, that are cheaper to read through than to read apart."""
    by_source: dict[Source, list[tuple[int, int]]] = defaultdict(list)
    for source, start, stop in spans:
        by_source[source].append((start, stop))
    result = []
    for source, ranges in by_source.items():
        ranges.sort()
        low, high = ranges[0]
        spare = source.max_gap * GROUP_FACTOR if bridge_gaps else 0
        for start, stop in ranges[1:]:
            if start - high > min(spare, source.max_gap):
                result.append(Span(source, low, high))
                low = start
            else:
                spare -= max(start - high, 0)
            high = max(high, stop)
        result.append(Span(source, low, high))
    return result


def batches(pieces: Iterable[Piece], limit: int, transposed_limit: int) -> Iterator[tuple[list[Piece], list[Span]]]:
    """Cache-sized groups of pieces, each with what to read for it, disjoint and in order within each source."""
    measured = [part for piece in pieces for part in cut(piece, limit, transposed_limit)]
    by_source: dict[Source, list[tuple[int, int, int]]] = defaultdict(list)
    for index, item in enumerate(measured):
        for source, start, stop in item.spans:
            by_source[source].append((start, stop, index))
    for group in group_pieces([item.weight for item in measured], by_source.values(), limit):
        items = [measured[index] for index in group]
        yield [item.piece for item in items], merge_spans(span for item in items for span in item.spans)
