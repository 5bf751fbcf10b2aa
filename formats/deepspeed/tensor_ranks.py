"""Reading AutoTP, in which each tensor-parallel rank saves a checkpoint of its own shards."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ckpttool.adapter import Checkpoint, Optimizer, ReadRequest, Tensor, expect, faults, shorten

from ..torch.naming import name_entries
from ..torch.state_dicts import named_tensors
from .affine import INFO, AffineMap, not_joinable, read_map, replicated
from .folders import MODEL_FILE
from .joining import is_divisible, join_slots, keep_apart, named_like, require_one_save
from .models import ModelFiles
from .sharded import refuse_renamed


class TensorRanks:
    """Puts whole tensors into the first model file's module."""

    def __init__(self, models: ModelFiles) -> None:
        self.models, file = models, models.paths[0]
        info = expect(models.first[INFO], {"affine_map": {"version": int, "params": {str: dict}}}, INFO, file)
        if (version := info["affine_map"]["version"]) != 1:
            raise not_joinable(INFO, f"the affine map has version {version}, and only 1 is known", file)
        refuse_renamed(models.paths, MODEL_FILE)
        self.shards = [named_tensors(tree["module"]) for tree in models.trees]
        for tree, shards, path in zip(models.trees, self.shards, models.paths, strict=True):
            if tree.get(INFO) != info or shards.keys() != self.shards[0].keys():
                raise faults.LAYOUT_MISMATCH.error(f"its tensors or their map are not those of {file.name}", file=path)
        found = {name: read_map(info, name, models.tensor_ranks, file) for name in self.shards[0]}
        # The map lists a tied weight under one of its names.
        by_tensor = {id(self.shards[0][name]): cut for name, cut in found.items() if cut}
        buffers, joined = set(models.first.get("buffer_names") or ()), dict[int, Tensor]()
        self.maps: dict[str, AffineMap] = {}
        for name, shard in self.shards[0].items():
            if not isinstance(shard, Tensor) or not (id(shard) in by_tensor or name in buffers):
                raise not_joinable(name, "AutoTP's map does not say how it was cut", file)
            self.maps[name] = by_tensor.get(id(shard)) or replicated(shard.shape, models.tensor_ranks)
            if id(shard) not in joined:
                joined[id(shard)] = self._join(name, None, [shards[name] for shards in self.shards])
            models.first["module"][name] = joined[id(shard)]

    def _join(self, name: str, slot: str | None, shards: Sequence[Any]) -> Tensor:
        key = f"optim/{name}/{slot}" if slot else f"model/{name}"
        return self.maps[name].join(shards, key, self.models.checkpoint.replicas, self.models.paths)

    def join(self, optimizers: Sequence[Optimizer], request: ReadRequest) -> Optimizer:
        checkpoint, first = self.models.checkpoint, optimizers[0]
        require_one_save(optimizers, self.models.paths)
        if first.unnamed:
            buffers = set(self.models.first.get("buffer_names") or ())
            local = {name: self.shards[0][name] for name in checkpoint.weights if name not in buffers}
            name_entries(Checkpoint(local, checkpoint.ties, [first], config=checkpoint.config), request)
        shapes = {name: shard.shape for name, shard in self.shards[0].items()}
        if first.unnamed or not is_divisible(first, shapes):
            return keep_apart(optimizers, first.named_by if first.unnamed else None, checkpoint, self.models.paths[0])
        optimizers = named_like(first, optimizers)
        if extra := [name for optimizer in optimizers for name in optimizer.state if name not in first.state]:
            message = f"this rank lacks the optimizer's state for {shorten(extra)}"
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=self.models.paths[0])
        first.state = {
            name: join_slots([o.state.get(name, {}) for o in optimizers], shapes[name], partial(self._join, name))
            for name in first.state
        }
        return first
