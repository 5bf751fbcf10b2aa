"""Small tensors that lie end to end in a file, taken as one. A job costs more than moving a few kilobytes does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ..tensors.elementwise import joined_casts, rounding_of
from ..tensors.shapes import contiguous_size
from ..tensors.tensor import View

_SMALL, _LONGEST_RUN = 1 << 18, 1 << 22


class Run(NamedTuple):
    start: int
    stop: int
    joined: list[View]
    """For each place in the rows `start` to `stop`, their tensors as one flat one."""


def _small_size(item: object) -> int:
    """0 unless it is a small, plain range of bytes."""
    if type(item) is not View or item.big_endian:
        return 0
    size = contiguous_size(item.shape, item.strides, item.dtype.itemsize)
    return size if size <= _SMALL else 0


def runs(rows: Iterable[Sequence[object]]) -> Iterator[Run]:
    """The stretches of two or more rows in which each tensor goes on where that of the row before ends."""
    start, first, ends = 0, list[View](), list[int]()
    for number, row in enumerate([*rows, ()]):
        goes_on = bool(first) and len(row) == len(first) and ends[0] - first[0].offset < _LONGEST_RUN
        later: list[int] = []
        for place, view in enumerate(row):
            if not (size := _small_size(view)):
                goes_on, later = False, []
                break
            assert isinstance(view, View)
            later.append(view.offset + size)
            goes_on = (
                goes_on
                and view.offset == ends[place]
                and view.source is first[place].source
                and view.dtype is first[place].dtype
            )
        if not goes_on:
            if number - start > 1:
                lengths = ((end - view.offset) // view.dtype.itemsize for view, end in zip(first, ends, strict=True))
                yield Run(
                    start,
                    number,
                    [
                        View(v.source, v.offset, v.dtype, (n,), (v.dtype.itemsize,))
                        for v, n in zip(first, lengths, strict=True)
                    ],
                )
            start, first = number, [view for view in row if isinstance(view, View)] if later else []
        ends = later


def with_runs_joined(items: Iterable[Any]) -> Iterator[Any]:
    """The same bytes in fewer items: each run of views, or of casts of views, as one flat tensor."""
    for rounding, group in groupby(items, rounding_of):
        alike, done = list(group), 0
        for start, stop, (joined,) in runs((item.inputs for item in alike) if rounding else zip(alike)):
            yield from alike[done:start]
            yield joined_casts(alike[start:stop], joined) if rounding else joined
            done = stop
        yield from alike[done:]
