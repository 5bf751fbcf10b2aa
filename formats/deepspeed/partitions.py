"""How ZeRO divides flat buffers among ranks.

Stages 1 and 2 concatenate a group's tensors and split the result. Stage 3 splits each tensor separately.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain, islice, pairwise
from math import prod
from typing import TypeVar

from ckpttool.adapter import SHORT_BYTES, Excerpt, Tensor, Wrapping, concat, splice, striped

Shape = tuple[int, ...]
Item = TypeVar("Item")
_TENSORS_AT_ONCE = 128


def round_robin(items: Sequence[Item], ranks: int) -> list[Item]:
    """The order that `round_robin_gradients` gives a group."""
    return [item for first in range(min(ranks, len(items))) for item in items[first::ranks]]


def undo_round_robin(items: Sequence[Item], ranks: int) -> list[Item]:
    places = dict(zip(round_robin(range(len(items)), ranks), items, strict=True))
    return [places[index] for index in range(len(items))]


def teams(ranks: int, count: int, *, adjacent: bool) -> list[range]:
    """The ranks that share each of `count` copies of a buffer: all for dense weights, and fewer for experts."""
    size = ranks // count
    return [range(n * size, (n + 1) * size) if adjacent else range(n, ranks, count) for n in range(count)]


def alignment_gaps(shapes: Mapping[str, Shape], multiple: int) -> list[int]:
    """The padding after each tensor that aligns the next one to `multiple` elements."""
    return [*(-prod(shape) % multiple for shape in list(shapes.values())[:-1]), 0]


class FlatGroup:
    """A parameter group at stage 1 or 2."""

    def __init__(self, shapes: Mapping[str, Shape], ranks: int, gaps: Sequence[int] | None = None) -> None:
        self.shapes, self.ranks, self.gaps = shapes, ranks, list(gaps or [0] * len(shapes))
        lengths = (prod(shape) + gap for shape, gap in zip(shapes.values(), self.gaps, strict=True))
        *self._starts, self.length = accumulate(lengths, initial=0)
        self.size = 2 * -(-self.length // (2 * ranks))

    def unpadded_size(self, rank: int) -> int:
        """The length of a rank's partition without the padding at the group's end."""
        return min(max(self.length - rank * self.size, 0), self.size)

    def join(self, partitions: Sequence[Tensor]) -> dict[str, Tensor]:
        whole = concat([partition.narrow(0, 0, self.unpadded_size(rank)) for rank, partition in enumerate(partitions)])
        return {
            name: whole.narrow(0, start, start + prod(shape)).reshape(*shape)
            for (name, shape), start in zip(self.shapes.items(), self._starts, strict=True)
        }

    def split(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        parts = [_pad(tensors[name].flatten(), gap) for name, gap in zip(self.shapes, self.gaps, strict=True)]
        return _pad(concat(parts), self.size * self.ranks - self.length).chunk(self.ranks)

    def fragments(self) -> list[dict[str, tuple[int, int]]]:
        """For each rank, the length and start within its partition of each tensor that it has part of."""
        found: list[dict[str, tuple[int, int]]] = [{} for _ in range(self.ranks)]
        for (name, shape), start in zip(self.shapes.items(), self._starts, strict=True):
            stop = start + prod(shape)
            if stop == start:
                continue
            for rank in range(start // self.size, -(-stop // self.size)):
                low, high = max(start, rank * self.size), min(stop, (rank + 1) * self.size)
                found[rank][name] = (high - low, low - rank * self.size)
        return found


class Zero3SubGroup:
    """A sub-group at stage 3: a rank's partition is its slice of each tensor in turn."""

    def __init__(self, shapes: Mapping[str, Shape], ranks: int) -> None:
        self.shapes, self.ranks = shapes, ranks
        self._widths = [-(-prod(shape) // ranks) for shape in shapes.values()]
        *self._starts, self.size = accumulate(self._widths, initial=0)

    def unpadded_size(self, rank: int) -> int:
        """Stage 3 always stores its padding."""
        return self.size

    def join(self, partitions: Sequence[Tensor]) -> dict[str, Tensor]:
        return {
            name: striped(partitions, start, width, shape)
            for (name, shape), start, width in zip(self.shapes.items(), self._starts, self._widths, strict=True)
        }

    def split(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        shares = (_shares(tensors[name], n, self.ranks) for name, n in zip(self.shapes, self._widths, strict=True))
        dtype = tensors[next(iter(self.shapes))].dtype
        if any(tensors[name].dtype != dtype for name in self.shapes):
            raise ValueError("the tensors of one flat buffer differ in their dtypes")
        parts: list[list[Tensor]] = [[] for _ in range(self.ranks)]
        while batch := list(islice(shares, _TENSORS_AT_ONCE)):
            for own, items in zip(parts, zip(*batch, strict=True), strict=True):
                own.extend(splice(chain.from_iterable(items), dtype))
        return [concat(own) for own in parts]


def sub_groups(tensors: Mapping[str, Tensor], ranks: int, limit: float) -> Iterator[list[str]]:
    """Stage 3 separates dtypes, and closes a sub-group once a rank's share of it reaches `sub_group_size`."""
    for dtype in sorted({tensor.dtype for tensor in tensors.values()}):
        shares = {name: -(-tensor.numel // ranks) for name, tensor in tensors.items() if tensor.dtype == dtype}
        is_cut = sum(shares.values()) > limit
        names, size = [], 0
        for name, share in shares.items():
            names.append(name)
            size += share
            if is_cut and size >= limit:
                yield names
                names, size = [], 0
        if names:
            yield names


def _pad(flat: Tensor, count: int) -> Tensor:
    return flat.pad(0, flat.numel + count) if count else flat


def _shares(tensor: Tensor, width: int, ranks: int) -> Sequence[Sequence[Tensor | Excerpt]]:
    """The parts of each rank's `width` elements, padded with zeros."""
    size = width * tensor.dtype.itemsize
    if size <= SHORT_BYTES and (spans := tensor.spans()):
        cuts = _cut_spans(tuple(stop - start for _, start, stop in spans), size, ranks)
        shares: list[list[Excerpt]] = [[] for _ in range(ranks)]
        for (source, start, _), own in zip(spans, cuts, strict=True):
            for rank, skipped, wrapping in own:
                shares[rank].append((source, start + skipped, wrapping))
        return shares
    flat, count = tensor.flatten(), tensor.numel
    parts = (flat.narrow(0, min(rank * width, count), min((rank + 1) * width, count)) for rank in range(ranks))
    return [[_pad(part, width - part.shape[0])] for part in parts]


@lru_cache(maxsize=64)
def _cut_spans(lengths: tuple[int, ...], size: int, ranks: int) -> list[list[tuple[int, int, Wrapping]]]:
    """For each span, the ranks that get part of it when each takes `size` bytes, and where in it they start."""
    cuts, total = [], sum(lengths)
    for start, stop in pairwise(accumulate(lengths, initial=0)):
        own = []
        for rank in range(start // size, ranks if stop == total else -(-stop // size)):
            low, high = min(max(rank * size, start), stop), min((rank + 1) * size, stop)
            padding = min(max((rank + 1) * size - total, 0), size) if stop == total else 0
            own.append((rank, low - start, Wrapping(high - low, after=(bytes(padding),))))
        cuts.append(own)
    return cuts
