"""Reading `torch_dist`: a PyTorch distributed checkpoint with `common.pt` beside it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Any

from ckpttool.adapter import Checkpoint, Location, ReadRequest, Tensor, UnsupportedError, concat, expect, faults, walk

from ..dcp.container import read_folder
from ..torch.container import load_file
from . import folders
from .buffers import buffers_of
from .common import args_of, finish_reading, read_metadata
from .dist_keys import fill_template, parse_object_key, template, unstack
from .grid import Grid, Rank, Shards, assign_chunks, chunk_sizes, with_tied_head
from .names import EMBEDDING, ENGINE, EXTRA_STATE, HEAD, LOCAL, Cuts, Dialect, has_latents, layer_count, parse
from .optimizer_reading import (
    SavedOptimizer,
    UnmatchedError,
    add_optimizer,
    add_unmatched,
    chain_of,
    entries_in_buffers,
    saved_buffers,
    slot_name,
    tie_head,
)
from .rules import NATIVE

_SLOT = re.compile(r"(?:chained_[0-9]+\.)?optimizer\.state\.(\w+)\.(.+)")
_PER_RANK = re.compile(r"(?:chained_([0-9]{1,3})\.)?optimizer\.distributed\.dp_group_idx_([0-9]{1,7})\.(.+)")
_BUCKET = re.compile(r"gbuf_idx_([0-9]{1,6})\.dtype_.*\.bucket_idx_([0-9]{1,6})\.(\w+)")
_COMMON_OBJECT = "common_state"

PerRank = dict[tuple[int, int], dict[str, Any]]
"""What each optimizer of the chain saved on each model-parallel rank, by the rest of its key."""


def read_distributed(folder: Location, request: ReadRequest) -> Checkpoint:
    backend = (folder / folders.BACKENDS_FILE).read_json().get("sharded_backend")
    if backend != "torch_dist":
        remedy = "Have Megatron save it again with --ckpt-format torch_dist."
        raise UnsupportedError(f"its backend is {backend}, and only torch_dist can be read", file=folder, remedy=remedy)
    contents = read_folder(folder, request.metadata_only)
    tensors = {key: value for key, value in contents.entries.items() if isinstance(value, Tensor)}
    # A sharded object is saved as a list of itself.
    objects = {
        key: value[0] if isinstance(value, list) and len(value) == 1 else value
        for key, value in contents.entries.items()
        if key not in tensors
    }
    inside = next((key for key in objects if parse_object_key(key)[0] == _COMMON_OBJECT), None)
    loaded = None if inside else load_file(folder / folders.COMMON_FILE)
    common = loaded.tree if loaded else objects.pop(str(inside))
    args = args_of(common)
    grid = Grid.of_args(args)
    checkpoint = read_metadata(common, grid, _dialect(args, tensors), folder, "megatron-dist")
    contents.into(checkpoint)
    if loaded:
        loaded.into(checkpoint)

    per_rank: PerRank = defaultdict(dict)
    for entries in (tensors, objects):
        for key in list(entries):
            if match := _PER_RANK.fullmatch(parse_object_key(key)[0]):
                per_rank[int(match[1] or 0), int(match[2])][match[3]] = entries.pop(key)
    slots = {(match[1], match[2]): tensors.pop(key) for key in list(tensors) if (match := _SLOT.fullmatch(key))}
    weights = _unstack_all(tensors)
    local = Dialect(latent=has_latents(weights))
    if all(local.can_hold(parse(name)) for name in weights):
        weights = dict(sorted(weights.items(), key=lambda item: local.position(parse(item[0]))))
    checkpoint.weights = weights
    _read_layers(checkpoint, tensors, folder)
    _read_objects(checkpoint, objects, folder)
    if HEAD not in weights and EMBEDDING in weights and not args.get("untie_embeddings_and_output_weights"):
        checkpoint.ties[HEAD] = EMBEDDING

    trees = expect(chain_of(common.get("optimizer")), [dict], "optimizer", folder)
    if sharding := next((tree.get("param_state_sharding_type") for tree in trees), None):
        checkpoint.variant = checkpoint.details["optimizer_sharding"] = sharding
    if trees or slots or per_rank:
        checkpoint.layout = checkpoint.layout._replace(zero=int(bool(sharding or per_rank)))
    if per_rank:
        checkpoint = _with_flat_optimizer(checkpoint, per_rank, grid, folder)
    elif slots or trees:
        _read_optimizer(checkpoint, [SavedOptimizer.of(tree) for tree in trees], slots, tensors, grid, folder)
    return finish_reading(tie_head(checkpoint, not args.get("untie_embeddings_and_output_weights", True)), request)


def _dialect(args: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Dialect:
    if latent := has_latents(tensors):
        engine = any(".layer_norm_" in key for key in tensors) or args.get("transformer_impl") == ENGINE
    else:
        unfused = any("pre_mlp_layernorm" in key for key in tensors)
        engine = args.get("transformer_impl", ENGINE if unfused else LOCAL) != LOCAL
    return Dialect(ENGINE if engine else LOCAL, engine and bool(args.get("moe_grouped_gemm")), latent=latent)


def _unstack_all(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some releases store a gated layer's halves apart, as `_w` and `_v`."""
    found = {name: part for key, tensor in tensors.items() for name, part in unstack(key, tensor)}
    for name in [name[:-2] for name in found if name.endswith(("linear_fc1.weight_w", "linear_fc1.bias_w"))]:
        found[name] = concat([found.pop(f"{name}_w"), found.pop(f"{name}_v")])
    return found


def _read_layers(checkpoint: Checkpoint, tensors: Mapping[str, Tensor], folder: Location) -> None:
    native, layers = checkpoint.native[NATIVE], layer_count(checkpoint.weights)
    if layers and native["args"].get("num_layers") not in (None, layers):
        message = f"num_layers is {native['args']['num_layers']}, but its tensors have {layers} layers"
        raise faults.LAYOUT_MISMATCH.error(message, file=folder)
    native["layers_apart"] = any(parse(key).layer is not None for key in tensors)
    # Only a flat optimizer needs the stage sizes, and its reader reports if they are missing.
    with suppress(ValueError):
        native["chunks"] = chunk_sizes(native["args"], layers)


def _read_objects(checkpoint: Checkpoint, objects: Mapping[str, Any], folder: Location) -> None:
    native = checkpoint.native[NATIVE]
    native["extra_state"], native["objects"], rng = {}, {}, {}
    for stored, value in objects.items():
        key, place, shape = parse_object_key(stored)
        if key == "rng_state":
            rng[place], native["rng_shape"] = value, list(shape)
        elif key.endswith(EXTRA_STATE):
            native["extra_state"][fill_template(template(key)[0], place)] = value
        else:
            native["objects"][stored] = value
    if rng and len(rng) != prod(native["rng_shape"]):
        message = f"it has the RNG state of {len(rng)} ranks of {prod(native['rng_shape'])}"
        raise faults.RANK_MISSING.error(message, file=folder)
    checkpoint.trainer.rng = [rng[place] for place in sorted(rng)]


def _read_optimizer(
    checkpoint: Checkpoint,
    chain: list[SavedOptimizer],
    slots: Mapping[tuple[str, str], Tensor],
    tensors: Mapping[str, Tensor],
    grid: Grid,
    folder: Location,
) -> None:
    by_slot: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for (slot, key), tensor in slots.items():
        if key not in tensors:
            raise faults.MALFORMED.error(
                f"the optimizer has its {slot}, but the model lacks it", file=folder, tensor=key
            )
        by_slot[slot_name(slot, tensor)][key] = _restore_shape(tensor, tensors[key].shape, f"{slot} of {key}", folder)
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    for slot, stacked in by_slot.items():
        for name, tensor in _unstack_all(stacked).items():
            state[name][slot] = tensor
    step = (chain[0].state or {}).get("common_step") if chain else None
    if step is not None:
        for entry in state.values():
            entry["step"] = step
    try:
        if len(chain) != 1 + (grid.ep > 1):
            raise UnmatchedError(f"it is a chain of {len(chain)} optimizers")
        add_optimizer(checkpoint, chain, state, grid)
    except UnmatchedError as why:
        add_unmatched(checkpoint, chain, dict(state), why, folder)


def _restore_shape(tensor: Tensor, shape: tuple[int, ...], what: str, folder: Location) -> Tensor:
    """`fully_sharded_model_space` stores a grid of shards, each of them flattened along a last axis."""
    if tensor.shape == shape:
        return tensor
    counts = tensor.shape[:-1]
    if (
        tensor.numel != prod(shape)
        or len(counts) != len(shape)
        or any(n % c for n, c in zip(shape, counts, strict=True))
    ):
        raise faults.MALFORMED.error(f"the {what} has shape {list(tensor.shape)}, not {list(shape)}", file=folder)
    shards = tensor.reshape(*counts, *(length // count for length, count in zip(shape, counts, strict=True)))
    return shards.permute(*(axis + half for axis in range(len(shape)) for half in (0, len(shape)))).reshape(*shape)


def _with_flat_optimizer(checkpoint: Checkpoint, per_rank: PerRank, grid: Grid, folder: Location) -> Checkpoint:
    chain = [SavedOptimizer.of(per_rank[place]) for place in sorted(per_rank) if not place[1]]
    if len(steps := {SavedOptimizer.of(saved).step() for saved in per_rank.values()}) > 1:
        raise faults.STEP_MISMATCH.error(f"its ranks' optimizers are at steps {sorted(steps, key=str)}", file=folder)
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    weights = checkpoint.weights
    try:
        shards = Shards(grid, Cuts.of([weights], Dialect(**checkpoint.native[NATIVE]["dialect"])))
        for rank, name, slot, shard in _flat_entries(checkpoint, per_rank, grid, folder):
            shards.add(rank, name, slot, shard)
        for name, whole, tensor in shards.join(checkpoint):
            state[name][str(whole)] = tensor
        checkpoint.weights = with_tied_head(weights, checkpoint.ties, grid)
        add_optimizer(checkpoint, chain, state, grid)
    except UnmatchedError as why:
        flat = [node for _, node in walk(list(per_rank.values())) if isinstance(node, Tensor) and node.numel > 1]
        add_unmatched(checkpoint, chain, {f"#{n}": {"flat": tensor} for n, tensor in enumerate(flat)}, why, folder)
        checkpoint.weights = weights
    return checkpoint


def _flat_entries(
    checkpoint: Checkpoint, per_rank: PerRank, grid: Grid, folder: Location
) -> Iterator[tuple[Rank, str, str, Tensor]]:
    """Each rank's slots. Its shards are recomputed from the weights, to locate them in its flat buffers."""
    native, weights = checkpoint.native[NATIVE], with_tied_head(checkpoint.weights, checkpoint.ties, grid)
    names = [name for name in weights if parse(name).is_parameter]
    dialect = Dialect(**native["dialect"])
    if unknown := [name for name in names if not dialect.can_hold(parse(name))]:
        raise UnmatchedError(f"where {unknown[0]} lies in the flat buffers is unknown")
    if "chunks" not in native:
        raise UnmatchedError("its args do not say which layers each pipeline stage had")
    cuts, tied = Cuts.of([weights], dialect), HEAD in checkpoint.ties
    shards = {name: grid.shard(name, weights[name], cuts) for name in names}
    for (stage, ep), chunks in assign_chunks(names, grid, native["chunks"], dialect).items():
        held = [(0, tp, tp + grid.tp * stage) for tp in range(grid.tp) if not ep]
        held += [(1, tp, tp + grid.expert_tp * (ep + grid.ep * stage)) for tp in range(grid.expert_tp) if grid.ep > 1]
        for position, tp, index in held:
            if (position, index) not in per_rank:
                raise faults.RANK_MISSING.error(f"the optimizer of model-parallel rank {index} is missing", file=folder)
            own = [{n: shards[n][tp % grid.tp_of(n)] for n in chunk.values()} for chunk in chunks]
            expected = buffers_of(own, position, stage, tied, grid, native["args"])
            for entry in entries_in_buffers(_buffers(per_rank[position, index]), expected):
                yield Rank(stage, tp, ep), *entry


def _buffers(saved: Mapping[str, Any]) -> list[dict[str, Tensor]]:
    if "param_state" in saved:
        return saved_buffers(saved["param_state"])
    buckets: dict[int, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    found = {(int(m[1]), int(m[2]), m[3]): value for key, value in saved.items() if (m := _BUCKET.fullmatch(key))}
    for buffer, bucket, slot in sorted(found):
        buckets[buffer][slot].append(found[buffer, bucket, slot])
    return [{slot: concat(parts) for slot, parts in slots.items()} for slots in buckets.values()]
