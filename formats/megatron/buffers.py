"""The flat buffers of the distributed optimizer. No file says where a parameter lies in them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool.adapter import Tensor, round_up

from .grid import Grid
from .names import EMBEDDING, HEAD

_ALIGNMENT = 64


class Buffer(NamedTuple):
    """Parameters by name, each with its offset and this rank's shard of its weight."""

    places: dict[str, tuple[int, Tensor]]
    length: int


def buffers_of(
    chunks: Sequence[Mapping[str, Tensor]], chain: int, stage: int, tied: bool, grid: Grid, args: Mapping[str, Any]
) -> Iterator[Buffer]:
    """One buffer for each dtype of each of a rank's model chunks, which list their parameters in order."""
    apart = (EMBEDDING, HEAD) if tied and grid.pp > 1 else ()
    for number, chunk in enumerate(chunks):
        limit = _bucket_size(args, chunks) if stage == number == 0 else None
        own = {name: shard for name, shard in chunk.items() if grid.chain_of(name) == chain}
        for dtype in dict.fromkeys(shard.dtype for shard in own.values()):
            yield _pack({name: shard for name, shard in own.items() if shard.dtype == dtype}, apart, limit)


def _bucket_size(args: Mapping[str, Any], chunks: Sequence[Mapping[str, Tensor]]) -> int | None:
    if not args.get("overlap_grad_reduce"):
        return None
    if count := args.get("ddp_num_buckets"):
        return sum(shard.numel for chunk in chunks for shard in chunk.values()) // int(count)
    return int(args.get("ddp_bucket_size") or max(40_000_000, 1_000_000 * args.get("data_parallel_size", 1)))


def _pack(shards: Mapping[str, Tensor], apart: Sequence[str], limit: int | None) -> Buffer:
    """Last parameter first. Alignment counts from the start of a bucket, and files drop the padding between buckets."""
    places = {}
    bucket = end = 0
    for name, shard in reversed(list(shards.items())):
        start = bucket + round_up(end - bucket, _ALIGNMENT)
        places[name], end = (start, shard), start + shard.numel
        if name in apart or (limit is not None and end - bucket >= limit):
            bucket = end
    return Buffer(places, end)
