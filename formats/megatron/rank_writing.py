"""Writing the format with one torch file for each model-parallel rank."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from typing import Any

from ckpttool.adapter import Checkpoint, Global, Group, OutputFile, Tensor, WriteRequest, concat, dtypes, zeros

from ..torch.container import save
from . import folders
from .buffers import Buffer, buffers_of
from .common import header
from .grid import Chunk, Grid, Rank, assign_chunks, with_tied_head
from .names import HEAD, Cuts, Dialect, parse
from .optimizer_writing import chained_groups, grad_scaler
from .rules import NATIVE


def rank_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    writer, step = _Ranks(checkpoint), checkpoint.trainer.step
    files = [
        OutputFile(f"{folders.save_folder(step)}/{writer.grid.folder(rank)}/{name}", save(tree, request))
        for number, rank in enumerate(writer.grid.ranks())
        for name, tree in writer.trees(rank, number).items()
    ]
    return [*files, folders.tracker_file(step)]


class _Ranks:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.native = checkpoint, checkpoint.native[NATIVE]
        self.args, self.dialect = self.native["args"], Dialect(**self.native["dialect"])
        self.grid = grid = Grid.of_args(self.args)
        self.tied = HEAD in checkpoint.ties
        weights = with_tied_head(checkpoint.weights, checkpoint.ties, grid)
        cuts, self.first_ranks = Cuts.of([weights], self.dialect), grid.first_ranks()
        self.chunks = assign_chunks([*weights, *self.native["extra_state"]], grid, self.native["chunks"], self.dialect)
        self.weights = {name: grid.shard(name, tensor, cuts) for name, tensor in weights.items()}
        self.slots = {
            name: {
                slot: [value] * grid.tp if slot == "step" else grid.shard(name, value, cuts)
                for slot, value in slots.items()
            }
            for optimizer in checkpoint.optimizers
            for name, slots in optimizer.state.items()
        }

    def trees(self, rank: Rank, number: int) -> dict[str, Any]:
        """What each of a rank's files holds."""
        grid, chunks = self.grid, self.chunks[rank.pp, rank.ep]
        tree = header(
            self.checkpoint, self.first_ranks[rank.tp, rank.ep] + rank.pp * (self.args["world_size"] // grid.pp)
        )
        for index, chunk in enumerate(chunks):
            tree[f"model{index}" if grid.vpp > 1 else "model"] = self._state_dict(chunk, rank)
        if self.checkpoint.trainer.rng:
            tree["rng_state"] = self.checkpoint.trainer.rng[number]
        if not self.checkpoint.optimizers:
            return {folders.RANK_FILE: tree}
        parameters = [
            {name: self.weights[name][rank.tp] for name in chunk.values() if parse(name).is_parameter}
            for chunk in chunks
        ]
        chain = chained_groups(self.checkpoint, (self._owner(name) for chunk in parameters for name in chunk), grid)
        tree["optimizer"] = _single([self._optimizer(groups, rank) for groups in chain])
        if not self.args["use_distributed_optimizer"]:
            return {folders.RANK_FILE: tree}
        # Only the first data-parallel rank has the buffers of the other layers.
        is_first = self.first_ranks[rank.tp, rank.ep] < grid.tp
        flat = [self._buffers(parameters, place, rank) if place or is_first else None for place in range(len(chain))]
        return {folders.RANK_FILE: tree, folders.BUFFER_FILE: _single(flat)}

    def _owner(self, name: str) -> str:
        return self.checkpoint.ties.get(name, name)

    def _state_dict(self, chunk: Chunk, rank: Rank) -> dict[str, Any]:
        extra_state = self.native["extra_state"]
        entries = {
            local: extra_state[name] if name in extra_state else copy(self.weights[name][rank.tp])
            for local, name in chunk.items()
        }
        return self.dialect.state_dict(entries, self.tied)

    def _slots(self, name: str, rank: Rank) -> dict[str, Tensor]:
        """Copies, because one object that is saved twice loads as one tensor."""
        return {slot: copy(shards[rank.tp]) for slot, shards in self.slots[self._owner(name)].items()}

    def _optimizer(self, groups: list[Group], rank: Rank) -> dict[str, Any]:
        if self.args["use_distributed_optimizer"]:
            return {"optimizer": {"param_groups": [group.settings for group in groups]}, **grad_scaler(self.checkpoint)}
        index = {name: number for number, name in enumerate(name for group in groups for name in group.params)}
        state = {name: self._slots(name, rank) for name in index}
        masters = [[state[name].pop("master") for name in group.params if "master" in state[name]] for group in groups]
        inner = {
            "state": {index[name]: slots for name, slots in state.items() if slots},
            "param_groups": [{**settings, "params": [index[name] for name in params]} for params, settings in groups],
        }
        if not (self.args["bf16"] or self.args["fp16"]):
            return inner
        return {"optimizer": inner, **grad_scaler(self.checkpoint), "fp32_from_fp16_params": masters}

    def _buffers(self, parameters: list[dict[str, Tensor]], position: int, rank: Rank) -> dict[Any, Any]:
        tree: dict[Any, Any] = {"buckets_coalesced": True}
        for number, buffer in enumerate(buffers_of(parameters, position, rank.pp, self.tied, self.grid, self.args)):
            slots = {name: self._slots(name, rank) for name in buffer.places}
            dtype = next(iter(buffer.places.values()))[1].dtype
            in_fp32 = self.args.get("accumulate_allreduce_grads_in_fp32", self.args["bf16"])
            key = (Global("torch", dtype.name), Global("torch", "float32" if in_fp32 else dtype.name))
            flat = {
                "param" if slot == "master" else slot: _flat(buffer, {name: own[slot] for name, own in slots.items()})
                for slot in ("master", "exp_avg", "exp_avg_sq")
            }
            tree[number] = {key: {**flat, "numel_unpadded": buffer.length}}
        return tree


def _flat(buffer: Buffer, shards: Mapping[str, Tensor]) -> Tensor:
    parts, end = [], 0
    for name, (start, shard) in buffer.places.items():
        parts += [zeros(dtypes.FLOAT32, [start - end]), shards[name].flatten()]
        end = start + shard.numel
    return concat(parts)


def _single(chain: list[Any]) -> Any:
    return chain if len(chain) > 1 else chain[0]
