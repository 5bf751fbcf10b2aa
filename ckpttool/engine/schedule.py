"""Cutting jobs into pieces, and putting pieces that read the same bytes together so that those are read once.

The same two steps make the coarse tasks of a plan and, inside a task, the cache-sized batches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..model.source import MemorySource, Source, Span
from ..model.tensor import Tensor, View
from .crc import Crc32
from .jobs import Action

_MAX_SPARSITY = 64
GROUP_FACTOR = 4
"""How many times the piece limit a group may read."""


class Piece(NamedTuple):
    job: int
    start: int
    action: Action[Any]
    tensors: Sequence[Tensor]


class _Measured(NamedTuple):
    piece: Piece
    spans: list[tuple[Source, int, int]]
    """The ranges worth reading whole; other leaves fetch their own bytes."""
    weight: int


class Group(NamedTuple):
    items: list[_Measured]

    @property
    def pieces(self) -> list[Piece]:
        return [item.piece for item in self.items]

    def spans(self) -> list[Span]:
        """What to read, disjoint and in order within each source."""
        return merged(span for item in self.items for span in item.spans)


def _footprint(view: View) -> tuple[int, int, bool]:
    """The view's extent and size, and whether it is transposed, so that its range does not shrink with its rows."""
    extent = size = view.dtype.itemsize
    outermost, transposed = 0, False
    for length, stride in zip(view.shape, view.strides):  # noqa: B905 (a plan measures millions of views)
        if length > 1:
            extent += (length - 1) * stride
            size *= length
            outermost = outermost or stride
            transposed = transposed or stride > outermost
    return extent, size, transposed


def _cut(piece: Piece, limit: int, transposed_limit: int) -> Iterator[_Measured]:
    spans, read, transposed = [], 0, False
    for tensor in piece.tensors:
        for view in tensor.views():
            extent, size, scattered = _footprint(view)
            transposed = transposed or (scattered and extent > min(size * 2, limit))
            if type(view.source) is MemorySource or extent > size * (2 if scattered else _MAX_SPARSITY):
                read += size
            else:
                spans.append((view.source, view.offset, view.offset + extent))
                read += extent if extent > size else size
    first = piece.tensors[0]
    weight = max(read, sum(tensor.nbytes for tensor in piece.tensors))
    # Each row of a transposed view costs a request per column, so such pieces are as large as memory allows.
    allowed = transposed_limit if transposed else limit
    if weight <= allowed or first.numel == 1:
        yield _Measured(piece, spans if weight <= limit else [], weight)
        return
    del spans
    axis = next(axis for axis, length in enumerate(first.shape) if length > 1)
    length = first.shape[axis]
    # Powers of two make the cuts of different jobs over one source coincide.
    fitting = max(length * allowed // weight, 1)
    step = fitting if transposed else 1 << fitting.bit_length() - 1
    for start in range(0, length, step):
        tensors = [tensor.narrow(axis, start, min(start + step, length)) for tensor in piece.tensors]
        part = Piece(piece.job, piece.start + start * (first.numel // length), piece.action, tensors)
        yield from _cut(part, limit, transposed_limit)


def blocks(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Consecutive runs of a tensor's elements, each of which can be read within about `limit` bytes."""
    if tensor.numel:
        yield from (part.piece.tensors[0] for part in _cut(Piece(0, 0, Crc32(), [tensor]), limit, limit * 16))


def _sharing(measured: list[_Measured], cap: int) -> list[tuple[list[_Measured], int]]:
    """Sets of pieces whose ranges overlap, each reading at most `cap` bytes, with their weights."""
    parent = list(range(len(measured)))
    weight = [item.weight for item in measured]

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    by_source: dict[Source, list[tuple[int, int, int]]] = defaultdict(list)
    for index, item in enumerate(measured):
        for source, start, stop in item.spans:
            by_source[source].append((start, stop, index))
    for ranges in by_source.values():
        ranges.sort()
        reach, holder = 0, 0
        for start, stop, index in ranges:
            if start < reach:
                ours, theirs = root(index), root(holder)
                total = weight[theirs] + (weight[ours] if ours != theirs else 0) - (min(stop, reach) - start)
                if total <= cap:
                    parent[ours], weight[theirs] = theirs, total
                    reach = max(reach, stop)
                    continue
            reach, holder = stop, index
    sets: dict[int, list[_Measured]] = defaultdict(list)
    for index, item in enumerate(measured):
        sets[root(index)].append(item)
    return [(items, weight[index]) for index, items in sets.items()]


def merged(spans: Iterable[tuple[Source, int, int]], bridge_gaps: bool = False) -> list[Span]:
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


def partition(pieces: Iterable[Piece], limit: int, transposed_limit: int) -> Iterator[Group]:
    """Groups of about `limit` bytes, in a deterministic order."""
    measured = [part for piece in pieces if piece.tensors[0].numel for part in _cut(piece, limit, transposed_limit)]
    batch: list[_Measured] = []
    size = 0
    for items, weight in _sharing(measured, limit * GROUP_FACTOR):
        if batch and size + weight > limit:
            yield Group(batch)
            batch, size = [], 0
        batch += items
        size += weight
    if batch:
        yield Group(batch)
