"""Sharding a checkpoint among ranks. The rank order is tensor parallel fastest, then data parallel, then pipeline."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Layout,
    Optimizer,
    Ordered,
    OutputFile,
    Segment,
    Tensor,
    UsageError,
    WriteRequest,
    has_shape_of,
    json_file,
    require_names,
    require_scalar,
)
from ckpttool.architectures import Placement, SplitRules, place, rules_for

from ..codecs.flat import flatten
from ..codecs.model_folder import wants_torch_files
from ..codecs.rank_files import RANK_KEY, stage_sizes
from ..safetensors import container as safetensors
from . import KEPT_RULES, MANIFEST, SHARED_STATE
from .reading import VERSION, rank_stamp, slot_tensors


def rank_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    mesh = request.layout.mesh()
    dp, tp, pp, vpp = mesh.dp, mesh.tp, mesh.pp, mesh.vpp
    if vpp > 1 and pp == 1:
        raise UsageError("--vpp needs --pp of 2 or more")
    if tp * pp > 1:
        require_names(checkpoint, "to give each rank its share of the optimizer")
    if dp > 1:
        request.report.add("note", f"each of the {dp} data-parallel ranks gets a full copy; --dp 1 writes only one")
    layout = Layout(dp, tp, pp, vpp)
    given, kept = request.options.get("rules"), checkpoint.native.get(KEPT_RULES)
    rules = SplitRules.from_tree(kept) if kept and not given else rules_for(checkpoint, given)
    if given:
        checkpoint = replace(checkpoint, native={**checkpoint.native, KEPT_RULES: rules.to_tree()})
    placements = place(checkpoint, rules, layout, stage_sizes(request))
    placements |= {name: Placement(name, 0) for optimizer in checkpoint.optimizers for name in optimizer.unnamed}
    for name, placement in placements.items():
        if placement.split and placement.padded:
            request.report.add(
                "padded",
                f"{name} from {checkpoint[name].shape[placement.split.axis]} to {placement.padded} rows, with zeros",
            )
    shards = _shard_checkpoint(checkpoint, placements, tp, pp)

    as_torch, files = wants_torch_files(request), []
    for rank in range(mesh.size):
        at = mesh.coordinates(rank)
        shard, mark = shards[at["pp"]][at["tp"]], rank_stamp(rank, checkpoint.trainer.step)
        contents = _torch_files(shard, mark, request) if as_torch else _safetensors_files(shard, mark)
        files += [OutputFile(f"rank_{rank:06d}/{name}", segments) for name, segments in contents.items()]

    tensors, description = flatten(replace(checkpoint, layout=layout, files={}), with_state=True)
    in_ranks = {key for key, _, name, _ in checkpoint.slots() if name in placements}
    if shared := {key: tensor for key, tensor in tensors.items() if not (key.startswith("model/") or key in in_ranks)}:
        files.append(OutputFile(SHARED_STATE, safetensors.save(shared)))
    files += [OutputFile(name, [data]) for name, data in checkpoint.files.items()]
    weights = checkpoint.with_aliases()
    manifest = {
        "version": VERSION,
        "layout": layout.known(),
        "rank_files": "pt" if as_torch else "safetensors",
        "shared_state": bool(shared),
        "files": list(checkpoint.files),
        "placements": {name: _entry(placement, weights.get(name)) for name, placement in placements.items()},
        "checkpoint": description,
    }
    return [*files, json_file(MANIFEST, manifest)]


def _entry(placement: Placement, weight: Tensor | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": placement.name, "stage": placement.stage}
    if weight is not None:
        entry |= {"dtype": weight.dtype.name, "shape": weight.shape}
    return {**entry, "split": placement.split.axis, "parts": placement.split.parts} if placement.split else entry


def _shard_checkpoint(
    checkpoint: Checkpoint, placements: dict[str, Placement], tp: int, pp: int
) -> list[list[Checkpoint]]:
    """What each tensor-parallel rank of each stage holds. A stage with only a tie's alias gets its slots too."""
    shards = [
        [Checkpoint(optimizers=[replace(o, state={}, groups=[]) for o in checkpoint.optimizers]) for _ in range(tp)]
        for _ in range(pp)
    ]
    local_names: list[dict[str, str]] = [{} for _ in range(pp)]
    for name, placement in placements.items():
        owner, stage = checkpoint.ties.get(name, name), shards[placement.stage]
        weight = checkpoint.weights.get(owner)
        beside_owner = owner != name and placements[owner].stage == placement.stage
        if weight is not None:
            same = beside_owner and placements[owner].split == placement.split
            for shard, piece in zip(stage, placement.shards(weight, tp), strict=True):
                shard.weights[placement.name] = shard.weights[placements[owner].name] if same else piece
        if beside_owner or owner in local_names[placement.stage]:
            continue
        local_names[placement.stage][owner] = placement.name
        for number, optimizer in enumerate(checkpoint.optimizers):
            for slot, value in optimizer.state.get(owner, {}).items():
                if weight is not None and has_shape_of(value, weight):
                    pieces: list[Any] = placement.shards(value, tp)
                else:
                    if placement.split:
                        require_scalar(owner, slot, value)
                    pieces = [value] * tp
                for shard, piece in zip(stage, pieces, strict=True):
                    shard.optimizers[number].state.setdefault(placement.name, {})[slot] = piece
    for stage, names in zip(shards, local_names, strict=True):
        for shard in stage:
            for local, whole in zip(shard.optimizers, checkpoint.optimizers, strict=True):
                local.groups = _groups(whole, names)
    return shards


def _groups(optimizer: Optimizer, names: dict[str, str]) -> list[Group]:
    return [
        Group([names[name] for name in group.params if name in names], group.settings) for group in optimizer.groups
    ]


def _safetensors_files(shard: Checkpoint, mark: dict[str, Any]) -> dict[str, list[Segment]]:
    metadata = {RANK_KEY: json.dumps(mark)}
    slots = slot_tensors(shard.optimizers)
    files = {"model.safetensors": safetensors.save(shard.weights, metadata)}
    return {**files, "optimizer.safetensors": safetensors.save(slots, metadata)} if shard.optimizers else files


def _torch_files(shard: Checkpoint, mark: dict[str, Any], request: WriteRequest) -> dict[str, list[Segment]]:
    from ..torch.container import save
    from ..torch.optimizers import optimizer_tree

    note = json.dumps({RANK_KEY: mark}).encode()
    files = {"model.pt": save(Ordered(shard.weights), request, note)}
    trees = [optimizer_tree(optimizer, with_names=True) for optimizer in shard.optimizers]
    return {**files, "optimizer.pt": save(trees[0] if len(trees) == 1 else trees, request, note)} if trees else files
