"""Many short ranges of files, and the bytes around each, as one flat tensor with no object for each range."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, compress, count, groupby, islice, pairwise, starmap
from operator import add, attrgetter, itemgetter, lt, sub
from typing import TYPE_CHECKING, Any, TypeVar

from zlib_ng.zlib_ng import crc32

from .dtypes import UINT8, DType
from .shapes import Shape
from .source import Reader, Source
from .tensor import Detail, Tensor, View, concat

if TYPE_CHECKING:
    from numpy.typing import NDArray

SHORT_BYTES = 32 << 10
"""Reading this much costs about what planning a read does. Longer ranges are better left as views."""
_MOST_RANGES = 128
_size, _length = attrgetter("size"), attrgetter("length")
Other = TypeVar("Other")


class Wrapping:
    """What surrounds a range of `length` bytes. The range's little-endian CRC-32 joins the parts of `after`.

    If `after` has no parts, the next range goes on from this one, and they have one CRC.
    """

    def __init__(self, length: int, before: bytes = b"", after: Sequence[bytes] = (b"",)) -> None:
        self.length, self.before, self.after = length, before, after
        self.size = len(before) + length + len(bytes(4).join(after))


Excerpt = tuple[Source, int, Wrapping]
"""Where a range starts, and its wrapping."""


class Spliced(Tensor):
    """`size` bytes of the wrapped ranges end to end, after the first `skip`."""

    __slots__ = ("_hulls", "skip", "sources", "starts", "wrappings")

    def __init__(
        self,
        dtype: DType,
        sources: Sequence[Source],
        starts: array[int],
        wrappings: Sequence[Wrapping],
        skip: int,
        size: int,
    ) -> None:
        self.sources, self.starts, self.wrappings, self.skip = sources, starts, wrappings, skip
        self.dtype, self.shape = dtype, (size // dtype.itemsize,)
        self._hulls: list[View] | None = None

    def _ranges(self) -> list[tuple[Source, int, int]]:
        """Those at the two ends may be used in part, or only for what surrounds them."""
        starts, stops = list(self.starts), list(map(add, self.starts, map(_length, self.wrappings)))
        places, size = list(accumulate(map(_size, self.wrappings), initial=-self.skip)), self.nbytes
        for number in {*range(bisect_left(places, 0)), *range(bisect_right(places, size) - 1, len(starts))}:
            origin = starts[number] - places[number] - len(self.wrappings[number].before)
            starts[number], stops[number] = max(starts[number], origin), min(stops[number], origin + size)
        return list(compress(zip(self.sources, starts, stops, strict=True), map(lt, starts, stops)))

    def operands(self) -> Sequence[View]:
        """The stretches that hold the ranges, with the short gaps between them."""
        if self._hulls is None:
            self._hulls = list(_hulls(self._ranges()))
        return self._hulls

    def views(self, detail: Detail = "exact") -> Iterator[View]:
        return starmap(_view, self._ranges()) if detail == "exact" else iter(self.operands())

    def fill(self, out: NDArray[Any], reader: Reader) -> None:
        import numpy as np

        out[...] = np.frombuffer(self.read(reader), out.dtype)

    def read(self, reader: Reader) -> memoryview:
        held: dict[int, list[tuple[int, int, memoryview]]] = {}
        for hull in self.operands():
            if found := reader.window(hull.source, hull.offset, stop := hull.offset + hull.shape[0]):
                held.setdefault(id(hull.source), []).append((hull.offset, stop, found))
        parts: list[bytes | memoryview] = []
        current, low, high, window, crc = None, 0, 0, memoryview(b""), 0
        for source, start, wrapping in zip(self.sources, self.starts, self.wrappings, strict=True):
            stop, after = start + wrapping.length, wrapping.after
            if source is not current or start < low or stop > high:
                current, windows = source, held.get(id(source), [])
                place = bisect_left(windows, (start + 1,))
                if place and stop <= windows[place - 1][1]:
                    low, high, window = windows[place - 1]
                else:
                    low, high, window = start, stop, memoryview(source.read(start, wrapping.length))
            data = window[start - low : stop - low]
            if len(after) == 1:
                crc, end = 0, after[0]
            elif after:
                crc, end = 0, crc32(data, crc).to_bytes(4, "little").join(after)
            else:
                crc, end = crc32(data, crc), b""
            parts += wrapping.before, data, end
        return memoryview(b"".join(parts))[self.skip : self.skip + self.nbytes]

    def _take(self, axis: int, indices: range) -> Tensor:
        if indices.step != 1:
            return concat([self.narrow(0, index, index + 1) for index in indices])
        start, stop = (self.skip + index * self.dtype.itemsize for index in (indices.start, indices.stop))
        bounds = list(accumulate(map(_size, self.wrappings), initial=0))
        first = bisect_right(bounds, start) - 1
        while first and not self.wrappings[first - 1].after:
            first -= 1
        kept, skip = slice(first, bisect_left(bounds, stop)), start - bounds[first]
        return Spliced(self.dtype, self.sources[kept], self.starts[kept], self.wrappings[kept], skip, stop - start)

    def _permute(self, order: Shape) -> Tensor:
        return self

    def identity(self) -> object:
        """Plain data that tells it from others with the same operands, for --resume."""
        wrappings = dict.fromkeys(self.wrappings)
        objects = [*map(id, self.sources), *map(id, self.wrappings)]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(objects))}
        return self.skip, self.starts.tobytes(), list(map(numbers.get, objects)), list(map(vars, wrappings))


def _view(source: Source, start: int, stop: int) -> View:
    return View(source, start, UINT8, (stop - start,), (1,))


def _hulls(ranges: Iterable[tuple[Source, int, int]]) -> Iterator[View]:
    by_source: dict[int, list[tuple[Source, int, int]]] = {}
    for source, run in groupby(ranges, itemgetter(0)):
        by_source.setdefault(id(source), []).extend(run)
    for own in by_source.values():
        starts, stops = sorted(map(itemgetter(1), own)), sorted(map(itemgetter(2), own))
        is_apart = map(SHORT_BYTES.__lt__, map(sub, starts[1:], stops))
        for first, end in pairwise([0, *compress(count(1), is_apart), len(own)]):
            yield _view(own[0][0], starts[first], stops[end - 1])


@lru_cache(maxsize=256)
def _shared(wrappings: tuple[Wrapping, ...]) -> tuple[Wrapping, ...]:
    """Layers repeat a few sequences of shapes, so each is held once."""
    return wrappings


def splice(items: Iterable[Excerpt | Other], dtype: DType = UINT8) -> Iterator[Tensor | Other]:
    """The items in order, with each run of excerpts as a few flat tensors. No other item may be a plain tuple."""
    anything: Iterable[Any] = items
    for kind, run in groupby(anything, type):
        if kind is not tuple:
            yield from run
            continue
        while batch := list(islice(run, _MOST_RANGES)):
            while not batch[-1][2].after:
                batch.append(next(run))  # noqa: B031
            sources, starts, wrappings = zip(*batch, strict=True)
            yield Spliced(dtype, sources, array("q", starts), _shared(wrappings), 0, sum(map(_size, wrappings)))
