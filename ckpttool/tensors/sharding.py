"""The arithmetic of tensor and pipeline parallelism."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from .. import faults, limits
from ..text import shorten
from .tensor import Tensor, concat


class Split(NamedTuple):
    """Equal shares of one axis. A fused tensor lists the relative sizes of its `parts`, and each is split alone."""

    axis: int
    parts: Sequence[int] = (1,)

    def sizes(self, length: int) -> list[int]:
        total = sum(self.parts)
        if any(length * part % total for part in self.parts):
            raise ValueError(f"a length of {length} cannot be in parts of {' : '.join(map(str, self.parts))}")
        return [length * part // total for part in self.parts]

    def shards(self, tensor: Tensor, degree: int) -> list[Tensor]:
        if degree == 1:
            return [tensor]
        parts = tensor.split(self.sizes(tensor.shape[self.axis]), self.axis)
        by_part = [part.chunk(degree, self.axis) for part in parts]
        return [concat(pieces, self.axis) for pieces in zip(*by_part, strict=True)]

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        if len(shards) == 1:
            return shards[0]
        by_rank = [shard.split(self.sizes(shard.shape[self.axis]), self.axis) for shard in shards]
        return concat([piece for pieces in zip(*by_rank, strict=True) for piece in pieces], self.axis)


def even_sizes(total: int, count: int) -> list[int]:
    """Sizes that differ by at most one, the larger ones first."""
    size, larger = divmod(total, count)
    return [size + (index < larger) for index in range(count)]


def stage_layers(layers: int, pp: int, vpp: int = 1, sizes: Sequence[int] | None = None) -> list[list[range]]:
    """The global layers of each virtual chunk of each stage. Chunks are dealt to the stages in turn.

    `sizes` gives the layer count of every chunk, in model order; by default they are as even as possible.
    """
    bounds = [0, *accumulate(even_sizes(layers, pp * vpp) if sizes is None else sizes)]
    if len(bounds) != pp * vpp + 1 or bounds[-1] != layers:
        raise ValueError(f"chunks of {list(sizes or ())} layers are not {pp * vpp} chunks of {layers} layers in all")
    return [[range(bounds[chunk], bounds[chunk + 1]) for chunk in range(stage, pp * vpp, pp)] for stage in range(pp)]


def require_ranks(found: Iterable[int], count: int, folder: object, what: str = "rank") -> None:
    """The ranks must be 0 to `count` - 1, each once."""
    limits.check(count, limits.RANKS, f"the number of {what}s", folder)
    present: set[int] = set()
    for rank in found:
        if rank in present:
            raise faults.RANK_DUPLICATE.error(f"{what} {rank} is there twice", file=folder)
        present.add(rank)
    if missing := list(islice((rank for rank in range(count) if rank not in present), 10_000)):
        raise faults.RANK_MISSING.error(f"{what} {shorten(missing, 8)} of {count} is missing", file=folder)
    if extra := sorted(present.difference(range(count))):
        raise faults.LAYOUT_MISMATCH.error(
            f"there are files of {what} {shorten(extra, 8)}, but only {count} {what}s", file=folder
        )
