"""Writing `torch_dist`. Its tensors are whole, so the layout shows only in `args` and in how many files there are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from math import prod
from typing import Any

from ckpttool.adapter import Checkpoint, DType, OutputFile, RefusedError, Tensor, WriteRequest, json_file

from ..dcp.container import Piece, Sharded, write_folder
from ..torch.container import save
from . import folders
from .common import header
from .dist_keys import key_of, object_key
from .grid import Grid
from .names import Dialect, expert_count, layer_count, parse, sparse_layers
from .optimizer_writing import chained_groups, grad_scaler
from .rules import NATIVE

_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_SHARDING = "fully_reshardable"


def distributed_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    native, step = checkpoint.native[NATIVE], checkpoint.trainer.step
    zero = bool(checkpoint.optimizers) and native["args"]["use_distributed_optimizer"]
    stacks = _Stacks(checkpoint)
    entries: dict[str, Any] = stacks.tensors(checkpoint.weights)
    common = header(checkpoint, 0)
    metadata: dict[str, Any] = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    if stacks.layers_apart:
        metadata["non_homogeneous_layers"] = True
    for optimizer in checkpoint.optimizers:
        for slot in dict.fromkeys(slot for slots in optimizer.state.values() for slot in slots if slot != "step"):
            stored = slot if slot != "master" else "param" if zero else "fp32_param"
            tensors = {name: slots[slot] for name, slots in optimizer.state.items() if slot in slots}
            entries |= {f"optimizer.state.{stored}.{key}": value for key, value in stacks.tensors(tensors).items()}
        common["optimizer"] = _optimizer(checkpoint, stacks.grid, zero)
    if zero:
        metadata.update(distrib_optim_sharding_type=_SHARDING, distrib_optim_fully_reshardable_mem_efficient=False)
        common["args"].state["dist_ckpt_optim_fully_reshardable"] = True

    objects = {**native["objects"], **stacks.objects(native["extra_state"])}
    for place, rng in zip(product(*map(range, native["rng_shape"])), checkpoint.trainer.rng, strict=False):
        objects[object_key("rng_state", place, tuple(native["rng_shape"]))] = rng
    entries |= {key: [value] for key, value in objects.items()}
    folder = folders.save_folder(step)
    return [
        *write_folder(entries, request, folder=folder),
        OutputFile(f"{folder}/{folders.COMMON_FILE}", save({**common, "content_metadata": metadata}, request)),
        json_file(f"{folder}/{folders.BACKENDS_FILE}", _BACKENDS),
        folders.tracker_file(step),
    ]


class _Stacks:
    def __init__(self, checkpoint: Checkpoint) -> None:
        native, names = checkpoint.native[NATIVE], checkpoint.weights
        self.grid, self.dialect = Grid.of_args(native["args"]), Dialect(**native["dialect"])
        self.layers, self.experts = layer_count(names), expert_count(names)
        self.sparse = sparse_layers(names)
        self.layers_apart = native["layers_apart"] or native["args"].get("moe_layer_freq", 1) != 1

    def _locate(self, name: str) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
        """The key, the place on the stacked axes, and their lengths."""
        parsed = parse(name)
        key, place = key_of(parsed, self.dialect, parsed.layer in self.sparse, self.layers_apart)
        lengths = (() if self.layers_apart else (self.layers,)) + (() if parsed.expert is None else (self.experts,))
        return key, place, lengths if place else ()

    def tensors(self, by_name: Mapping[str, Tensor]) -> dict[str, Sharded]:
        """Each layer is a chunk, and the layers are spread over a file for each model-parallel rank."""
        ranks = min(self.grid.tp * self.grid.pp * self.grid.ep, self.layers)
        shapes: dict[str, tuple[DType, tuple[int, ...], tuple[int, ...]]] = {}
        pieces = defaultdict(list)
        for name, tensor in by_name.items():
            key, place, lengths = self._locate(name)
            if shapes.setdefault(key, (tensor.dtype, lengths, tensor.shape)) != (tensor.dtype, lengths, tensor.shape):
                raise RefusedError("it cannot be stacked with that of other layers, which differ from it", tensor=name)
            chunk = tensor.reshape(*[1] * len(place), *tensor.shape)
            pieces[key].append(
                Piece((parse(name).layer or 0) * ranks // self.layers, (*place, *[0] * tensor.ndim), chunk)
            )
        for key, (_, lengths, _) in shapes.items():
            if len(pieces[key]) != prod(lengths):
                raise RefusedError("only some layers have it, so it cannot be stacked", tensor=key)
        return {key: Sharded(dtype, (*lengths, *shape), pieces[key]) for key, (dtype, lengths, shape) in shapes.items()}

    def objects(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        names = (name for name in by_name if parse(name).module != "output_layer")
        return {object_key(*self._locate(name)): by_name[name] for name in names}


def _optimizer(checkpoint: Checkpoint, grid: Grid, zero: bool) -> Any:
    """Its settings and step. Megatron takes the members of each group from the model."""
    native, state = checkpoint.native[NATIVE], checkpoint.optimizers[0].state
    dialect, step = Dialect(**native["dialect"]), next(iter(state.values())).get("step")
    trees = []
    for groups in chained_groups(checkpoint, sorted(state, key=lambda name: dialect.position(parse(name))), grid):
        inner: dict[str, Any] = {"param_groups": [group.settings for group in groups]}
        if not zero and step is not None:
            inner["state"] = {"common_step": step}
        wrapped = {"optimizer": inner, **grad_scaler(checkpoint)}
        if zero:
            trees.append({**wrapped, "param_state_sharding_type": _SHARDING})
        else:
            trees.append(wrapped if native["args"]["bf16"] or native["args"]["fp16"] else inner)
    return dict(enumerate(trees)) if len(trees) > 1 else trees[0]
