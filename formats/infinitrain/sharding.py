"""How a model is divided: ranks, pipeline stages, tensor-parallel shards and ZeRO partitions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import lcm
from typing import NamedTuple

from ckpttool.adapter import Mesh, Split, Tensor, concat, dtypes, from_bytes, round_up, stage_layers
from ckpttool.architectures import shipped_rules

from ..llmc.transformer import MASK, Model, Shape
from .order import Stage

_PARAMETER_ALIGNMENT, _BUCKET_ALIGNMENT, _BUCKET_ELEMENTS = 64, 128, 1_000_000


def key_prefix(grid: Mesh) -> str:
    """What the wrappers for DP and PP put before a model's keys."""
    return "module." if grid.dp > 1 or grid.pp > 1 else ""


def stages(model: Model, pp: int, vpp: int) -> list[Stage]:
    dealt = stage_layers(model.layers, pp, vpp)
    return [Stage(model, chunks, number == 0, number == pp - 1) for number, chunks in enumerate(dealt)]


def stored_names(stage: Stage) -> dict[str, str]:
    """Local to global, for all that a stage's model file holds."""
    return stage.names([*stage.model.layer_shapes(), *([MASK] if stage.model.is_gpt2 else [])])


def split_of(name: str, model: Model) -> Split | None:
    """None for a tensor that every TP rank holds whole."""
    rule, widths = shipped_rules("llmc").rule_for(name), {"query_width": model.width, "key_width": model.key_width}
    if rule is None or rule.split is None:
        return None
    return Split(rule.split, [widths[part] if isinstance(part, str) else part for part in rule.parts])


def shard_shapes(model: Model, tp: int) -> dict[str, Shape]:
    """What one TP rank holds of each tensor, by global name."""
    masks = dict.fromkeys(model.masks(), (1, 1, model.positions or 0, model.positions or 0))
    shapes = {**model.shapes(), **masks}
    for name, shape in shapes.items():
        if split := split_of(name, model):
            shapes[name] = tuple(length // tp if axis == split.axis else length for axis, length in enumerate(shape))
    return shapes


def causal_mask(positions: int) -> Tensor:
    """Each row is a window on one run of ones and zeros, so the memory is not quadratic."""
    run = from_bytes(b"\0\0\x80\x3f" * positions + bytes(4 * positions), dtypes.FLOAT32)
    starts = reversed(range(positions))
    return concat([run.narrow(0, start, start + positions) for start in starts]).reshape(1, 1, positions, positions)


class Piece(NamedTuple):
    """A flat range of a parameter."""

    name: str
    start: int
    stop: int


class MisalignedError(Exception):
    """InfiniTrain pads parameters but ignores the padding when it partitions, so the pieces match no parameter."""


def zero_pieces(buffers: Sequence[Sequence[str]], sizes: Mapping[str, int], dp: int) -> list[list[Piece]]:
    """The optimizer's entries on each DP rank, in order."""
    owned: list[list[Piece]] = [[] for _ in range(dp)]
    for bucket in (bucket for buffer in buffers for bucket in _buckets(buffer[::-1], sizes)):
        share = round_up(sum(sizes[name] for name in bucket), lcm(dp, _BUCKET_ALIGNMENT)) // dp
        start = 0
        for number, name in enumerate(bucket):
            if start % _PARAMETER_ALIGNMENT:
                culprit = bucket[number - 1]
                raise MisalignedError(f"{culprit} has {sizes[culprit]} elements, no multiple of {_PARAMETER_ALIGNMENT}")
            stop = start + sizes[name]
            for rank in range(start // share, -(-stop // share)):
                owned[rank].append(Piece(name, max(rank * share - start, 0), min((rank + 1) * share, stop) - start))
            start = stop
    return owned


def _buckets(names: Sequence[str], sizes: Mapping[str, int]) -> Iterator[list[str]]:
    bucket: list[str] = []
    filled = 0
    for name in names:
        bucket.append(name)
        filled += sizes[name]
        if filled >= _BUCKET_ELEMENTS:
            yield bucket
            bucket, filled = [], 0
    if bucket:
        yield bucket
