"""Sharding a checkpoint among ranks. The rank order is tensor parallel fastest, then data parallel, then pipeline."""

from __future__ import annotations

import json
from dataclasses import replace
from math import lcm
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Layout,
    Mesh,
    Optimizer,
    Ordered,
    OutputFile,
    Segment,
    Tensor,
    UsageError,
    WriteRequest,
    has_shape_of,
    json_file,
    limits,
    require_names,
    require_scalar,
)
from ckpttool.architectures import Placement, SplitRules, place, rules_for

from ..codecs.flat import flatten
from ..codecs.model_folder import wants_torch_files
from ..codecs.rank_files import RANK_KEY, stage_sizes
from ..safetensors import container as safetensors
from . import KEPT_RULES, MANIFEST, SHARED_STATE, rank_folder
from .reading import VERSION, VERSION_2_KEYS, rank_stamp, slot_tensors


def rank_files(checkpoint: Checkpoint, request: WriteRequest, mesh: Mesh) -> list[OutputFile]:
    _check_degrees(mesh, request)
    layout = Layout(mesh.dp, mesh.tp, mesh.pp, mesh.vpp, mesh.ep if mesh.ep > 1 else None)
    if mesh.tp * mesh.pp * mesh.ep > 1:
        require_names(checkpoint, "to give each rank its share of the optimizer")
    given, kept = request.options.get("rules"), checkpoint.native.get(KEPT_RULES)
    rules = SplitRules.from_tree(kept) if kept and not given else rules_for(checkpoint, given)
    if given and isinstance(rules, SplitRules):
        checkpoint = replace(checkpoint, native={**checkpoint.native, KEPT_RULES: rules.to_tree()})
    placements = place(checkpoint, rules, layout, stage_sizes(request))
    placements |= {name: Placement(name, 0) for optimizer in checkpoint.optimizers for name in optimizer.unnamed}
    for name, placement in placements.items():
        if placement.split and placement.padded:
            request.report.add(
                "padded",
                f"{name} from {checkpoint[name].shape[placement.split.axis]} to {placement.padded} rows, with zeros",
            )
    _note_copies(placements, mesh, request)
    # The ranks after these are copies of them.
    distinct = lcm(mesh.tp, mesh.ep)
    shards = _shard_checkpoint(checkpoint, placements, mesh._replace(dp=distinct // mesh.tp))

    as_torch, files = wants_torch_files(request), []
    for rank in range(mesh.size):
        shard, mark = shards[mesh.coordinates(rank)["pp"]][rank % distinct], rank_stamp(rank, checkpoint.trainer.step)
        contents = _torch_files(shard, mark, request) if as_torch else _safetensors_files(shard, mark)
        files += [OutputFile(f"{rank_folder(rank)}/{name}", segments) for name, segments in contents.items()]

    tensors, description = flatten(replace(checkpoint, layout=layout, files={}), with_state=True)
    in_ranks = {key for key, _, name, _ in checkpoint.slots() if name in placements}
    if shared := {key: tensor for key, tensor in tensors.items() if not (key.startswith("model/") or key in in_ranks)}:
        files.append(OutputFile(SHARED_STATE, safetensors.save(shared)))
    files += [OutputFile(name, [data]) for name, data in checkpoint.files.items()]
    weights = checkpoint.with_aliases()
    manifest = {
        "version": VERSION if mesh.ep > 1 or any(each.copies > 1 for each in placements.values()) else 1,
        "layout": layout.known(),
        "rank_files": "pt" if as_torch else "safetensors",
        "shared_state": bool(shared),
        "files": list(checkpoint.files),
        "placements": {name: _entry(placement, weights.get(name)) for name, placement in placements.items()},
        "checkpoint": description,
    }
    return [*files, json_file(MANIFEST, manifest)]


def _check_degrees(mesh: Mesh, request: WriteRequest) -> None:
    if mesh.vpp > 1 and mesh.pp == 1:
        raise UsageError("--vpp needs --pp of 2 or more")
    least, ranks = lcm(mesh.tp, mesh.ep) // mesh.tp, mesh.dp * mesh.tp
    if ranks % mesh.ep:
        message = f"--ep {mesh.ep} does not divide the {ranks} ranks of a stage, which are dp times tp"
        raise UsageError(message, remedy=f"Pass --dp {least}, or a multiple of it.")
    limits.check(mesh.size, limits.RANKS, "the number of ranks")
    if mesh.dp > (request.layout.dp or 1):
        request.report.add("note", f"--ep {mesh.ep} needs {ranks} ranks in a stage, so dp is {mesh.dp}")
    elif mesh.dp > least:
        held = "a full copy" if mesh.ep == 1 else "a copy of all but the experts"
        request.report.add("note", f"each of the {mesh.dp} data-parallel ranks gets {held}; --dp {least} writes less")


def _note_copies(placements: dict[str, Placement], mesh: Mesh, request: WriteRequest) -> None:
    if copies := max(each.copies for each in placements.values()) - 1 if placements else 0:
        message = f"--tp {mesh.tp} exceeds the key/value heads, so {copies + 1} ranks hold a copy of each"
        request.report.add("note", message)
    experts = [each for name, each in placements.items() if ".experts." in name]
    if mesh.tp > 1 and mesh.ep == 1 and experts and not any(each.split for each in experts):
        request.report.add(
            "note", f"with --tp alone every rank holds all experts; --ep {mesh.tp} divides them among the ranks"
        )


def _entry(placement: Placement, weight: Tensor | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": placement.name, "stage": placement.stage}
    if weight is not None:
        entry |= {"dtype": weight.dtype.name, "shape": weight.shape}
    if placement.split:
        entry |= {"split": placement.split.axis, "parts": placement.split.parts}
    extras = {key: getattr(placement, key) for key in VERSION_2_KEYS}
    return entry | {key: value for key, value in extras.items() if value != Placement._field_defaults[key]}


def _shard_checkpoint(checkpoint: Checkpoint, placements: dict[str, Placement], mesh: Mesh) -> list[list[Checkpoint]]:
    """What each rank of each stage holds. A stage with only a tie's alias gets its slots too."""
    shards = [
        [Checkpoint(optimizers=[replace(o, state={}) for o in checkpoint.optimizers]) for _ in range(mesh.dp * mesh.tp)]
        for _ in range(mesh.pp)
    ]
    local_names: list[dict[str, str]] = [{} for _ in range(mesh.pp)]
    for name, placement in placements.items():
        owner, stage, holders = checkpoint.ties.get(name, name), shards[placement.stage], placement.holders(mesh)
        weight = checkpoint.weights.get(owner)
        beside_owner = owner != name and placements[owner].stage == placement.stage
        if weight is not None:
            same = beside_owner and placements[owner][1:] == placement[1:]
            for ranks, piece in zip(holders, placement.shards(weight, len(holders)), strict=True):
                for held in (stage[rank].weights for rank in ranks):
                    held[placement.name] = held[placements[owner].name] if same else piece
        if beside_owner or owner in local_names[placement.stage]:
            continue
        local_names[placement.stage][owner] = placement.name
        for number, optimizer in enumerate(checkpoint.optimizers):
            for slot, value in optimizer.state.get(owner, {}).items():
                if weight is not None and has_shape_of(value, weight):
                    pieces: list[Any] = placement.shards(value, len(holders))
                else:
                    if placement.split:
                        require_scalar(owner, slot, value)
                    pieces = [value] * len(holders)
                for ranks, piece in zip(holders, pieces, strict=True):
                    for rank in ranks:
                        stage[rank].optimizers[number].state.setdefault(placement.name, {})[slot] = piece
    for stage, names in zip(shards, local_names, strict=True):
        for rank, shard in enumerate(stage):
            own = {name: at for name, at in names.items() if placements[name].expert_rank in (None, rank % mesh.ep)}
            for local, whole in zip(shard.optimizers, checkpoint.optimizers, strict=True):
                local.groups = _groups(whole, own)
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
