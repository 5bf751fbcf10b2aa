"""Megatron's rules for assigning layers, experts and shards to ranks, and for joining them again."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from math import lcm
from typing import Any, NamedTuple

from ckpttool.adapter import Checkpoint, Mesh, Replicas, Tensor, UnsupportedError, faults, file_of, limits, stage_layers

from .names import HEAD, Cuts, Dialect, Name, expert_count, parse

_LAYOUT_CHARACTERS = 1 << 20


class Rank(NamedTuple):
    pp: int
    tp: int
    ep: int


class Grid(Mesh):
    """The ranks that hold parts of the model, so DP and CP are 1."""

    @classmethod
    def of_args(cls, args: Mapping[str, Any]) -> Grid:
        def degree(key: str, default: int = 1) -> int:
            value = args.get(key) or default
            if type(value) is not int:
                raise faults.MALFORMED.error(f"its args give {key} as {value!r}")
            return limits.check(value, limits.RANKS, key)

        tp = degree("tensor_model_parallel_size", degree("model_parallel_size"))
        others = (degree(f"{axis}_model_parallel_size") for axis in ("pipeline", "virtual_pipeline", "expert"))
        pp, vpp, ep = others
        limits.check(tp * pp * vpp * ep, limits.RANKS, "the number of model-parallel ranks")
        return cls(tp=tp, pp=pp, vpp=vpp, ep=ep, expert_tp=degree("expert_tensor_parallel_size", tp))

    def ranks(self) -> Iterator[Rank]:
        return (Rank(stage, *place) for stage, place in product(range(self.pp), sorted(self.first_ranks())))

    def first_ranks(self) -> dict[tuple[int, int], int]:
        """The first rank of a stage with each pair of TP and EP ranks. With unsplit experts, not all pairs occur."""
        return {(n % self.tp, n // self.expert_tp % self.ep): n for n in range(lcm(self.tp, self.expert_tp * self.ep))}

    def folder(self, rank: Rank) -> str:
        stage, expert = f"_{rank.pp:03d}" if self.pp > 1 else "", f"_{rank.ep:03d}" if self.ep > 1 else ""
        return f"mp_rank_{rank.tp:02d}{stage}{expert}"

    def chain_of(self, name: str) -> int:
        """With expert parallelism the experts have a second optimizer."""
        return int(self.ep > 1 and parse(name).expert is not None)

    def tp_of(self, name: str) -> int:
        return self.tp if parse(name).expert is None else self.expert_tp

    def shard(self, name: str, tensor: Tensor, cuts: Cuts) -> list[Tensor]:
        """By TP rank, or by expert TP rank where that is the larger."""
        split, degree = parse(name).split(cuts), self.tp_of(name)
        return (split.shards(tensor, degree) if split else [tensor] * degree) * max(self.tp // degree, 1)


def chunk_sizes(args: Mapping[str, Any], layers: int) -> list[int]:
    """The layer count of each pipeline chunk, in model order. A ValueError says why Megatron would refuse."""
    grid = Grid.of_args(args)
    if layout := args.get("pipeline_model_parallel_layout"):
        sizes = _sizes_in_layout(str(layout))
        if len(sizes) != grid.pp * grid.vpp or sum(sizes) != layers:
            raise ValueError(f"the pipeline layout {layout} is not {grid.pp * grid.vpp} chunks of {layers} layers")
        return sizes
    embedding, loss = (int(bool(args.get(f"account_for_{end}_in_pipeline_split"))) for end in ("embedding", "loss"))
    ends = ((0, "decoder_first_pipeline_num_layers"), (grid.pp - 1, "decoder_last_pipeline_num_layers"))
    given = {stage: args[key] for stage, key in ends if args.get(key) is not None}
    left, others = layers + embedding + loss - sum(given.values()), grid.pp - len(given)
    if (left < others or left % others) if others else left:
        raise ValueError(f"{left} layers cannot be shared equally by {others} pipeline stages")
    stages = [given[stage] if stage in given else left // others for stage in range(grid.pp)]
    if uneven := [count for count in stages if count % grid.vpp]:
        raise ValueError(f"a stage of {uneven[0]} layers cannot be cut into {grid.vpp} equal virtual chunks")
    sizes = [count // grid.vpp for count in stages] * grid.vpp
    sizes[0] -= embedding
    sizes[-1] -= loss
    return sizes


def _sizes_in_layout(layout: str) -> list[int]:
    """Counts the `t`s of each chunk in a layout such as `Et*3|(tt|)*2,L`."""
    written = 0

    def repeated(match: re.Match[str]) -> str:
        nonlocal written
        written = limits.check(written + len(match[1]) * int(match[2]), _LAYOUT_CHARACTERS, "the pipeline layout")
        return match[1] * int(match[2])

    for pattern in (r"\(([^()]+)\)\*([0-9]{1,6})", r"(.)\*([0-9]{1,6})"):
        layout = re.sub(pattern, repeated, layout.replace(",", ""))
    return [chunk.count("t") for chunk in layout.split("|")]


Chunk = dict[Name, str]
"""A model chunk's tensors in order, from the name with local layer and expert numbers to the global name."""


def assign_chunks(
    names: Iterable[str], grid: Grid, sizes: list[int], dialect: Dialect
) -> dict[tuple[int, int], list[Chunk]]:
    """The chunks of each pipeline stage and expert rank."""
    names = sorted(names, key=lambda name: dialect.position(parse(name)))
    per_rank = expert_count(names) // grid.ep
    places = {
        layer: (stage, chunk, local)
        for stage, chunks in enumerate(stage_layers(sum(sizes), grid.pp, grid.vpp, sizes))
        for chunk, layers in enumerate(chunks)
        for local, layer in enumerate(layers)
    }
    result: dict[tuple[int, int], list[Chunk]] = {
        place: [{} for _ in range(grid.vpp)] for place in product(range(grid.pp), range(grid.ep))
    }
    for name in names:
        local, holders = parse(name), range(grid.ep)
        if local.layer is None:
            stage, chunk = (0, 0) if local.on_first_stage else (grid.pp - 1, grid.vpp - 1)
        else:
            stage, chunk, layer = places[local.layer]
            local = local._replace(layer=layer)
        if local.expert is not None:
            holder, expert = divmod(local.expert, per_rank)
            local, holders = local._replace(expert=expert), range(holder, holder + 1)
        for holder in holders:
            result[stage, holder][chunk][local] = name
    return result


def with_tied_head(weights: Mapping[str, Tensor], ties: Mapping[str, str], grid: Grid) -> dict[str, Tensor]:
    """The last of several stages has its own copy of a tied embedding."""
    return {**weights, HEAD: weights[ties[HEAD]]} if HEAD in ties and grid.pp > 1 else dict(weights)


class Shards:
    """Collects what ranks hold of each weight, or of each optimizer slot, and joins it."""

    def __init__(self, grid: Grid, cuts: Cuts) -> None:
        self._grid, self._cuts = grid, cuts
        self._held: dict[tuple[str, str | None], dict[Rank, Tensor]] = defaultdict(dict)

    def add(self, rank: Rank, name: str, slot: str | None, tensor: Tensor) -> None:
        self._held[name, slot][rank] = tensor

    def join(self, checkpoint: Checkpoint) -> Iterator[tuple[str, str | None, Tensor]]:
        """Each whole tensor. Replicas are recorded in the checkpoint for comparison."""
        for (name, slot), held in self._held.items():
            self._require_alike(name, held)
            split = parse(name).split(self._cuts)
            copies: dict[int, list[Rank]] = defaultdict(list)
            for rank in held:
                copies[rank.tp % self._grid.tp_of(name) if split else 0].append(rank)
            checkpoint.replicas += [
                Replicas(
                    f"optim/{name}/{slot}" if slot else f"model/{name}",
                    [(self._grid.folder(rank), held[rank]) for rank in ranks],
                )
                for ranks in copies.values()
                if len(ranks) > 1
            ]
            shards = [held[copies[index][0]] for index in sorted(copies)]
            yield name, slot, split.join(shards) if split else shards[0]

    def _require_alike(self, name: str, held: dict[Rank, Tensor]) -> None:
        grid, (first, tensor) = self._grid, next(iter(held.items()))
        if not parse(name).is_known and (grid.tp > 1 or (grid.ep > 1 and "experts" in name)):
            raise UnsupportedError(
                "it is not part of Megatron's GPT model, so how the ranks share it is unknown",
                file=file_of(tensor),
                tensor=name,
                remedy="Have Megatron save the model with --ckpt-format torch_dist, which stores whole tensors.",
            )
        for rank, other in held.items():
            if rank.pp != first.pp:
                message = f"both {grid.folder(first)} and {grid.folder(rank)} hold it, on different pipeline stages"
                error = faults.RANK_DUPLICATE.error if parse(name).is_known else UnsupportedError
                raise error(message, file=file_of(other), tensor=name)
            if (other.dtype, other.shape) != (tensor.dtype, tensor.shape):
                message = f"{grid.folder(first)} holds {tensor}, but {grid.folder(rank)} {other}"
                raise faults.SHARDS_DO_NOT_TILE.error(message, file=file_of(other), tensor=name)
        if missing := set(range(grid.tp_of(name))) - {rank.tp % grid.tp_of(name) for rank in held}:
            message = f"{grid.folder(first)} holds it, but {grid.folder(first._replace(tp=min(missing)))} does not"
            raise faults.SHARDS_DO_NOT_TILE.error(message, tensor=name)
