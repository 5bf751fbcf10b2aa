"""Rebuilding the whole from rank folders and their manifest. docs/own-formats.md specifies both."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import product
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Location,
    Mesh,
    Optimizer,
    Replicas,
    Split,
    Tensor,
    bytes_of,
    expect,
    faults,
    file_of,
    read_ahead,
    require_ranks,
    shorten,
    tree_json,
    zeros,
)
from ckpttool.architectures import Placement

from ..codecs.flat import require_version, unflatten
from ..codecs.rank_files import RANK_KEY
from ..safetensors import container as safetensors
from . import MANIFEST, SHARED_STATE, rank_folder

VERSION = 2
VERSION_2_KEYS = {"copies": int, "by_expert": bool, "expert_rank": int}
"""Of a placement. A folder that needs none of them is written as version 1."""

_MANIFEST = {
    "layout": dict.fromkeys(("dp", "tp", "pp", "ep?"), int | float),
    "rank_files": str,
    "shared_state": object,
    "files": [str],
    "placements": {str: {"name": str, "stage": int, "dtype?": str, "shape?": [int]}},
    "checkpoint": {
        "weights": [str],
        "ties": {str: str},
        "trainer": dict,
        "optimizers": [{"slots": {str: {str: {"key?": str}}}}],
    },
}

Copy = tuple[str, Tensor]
_TRAINED_PADDING = faults.TRAINED_PADDING._replace(remedy=f"To keep them, remove {MANIFEST} and pass --rules.")


def rank_stamp(rank: int, step: int | None) -> dict[str, Any]:
    """The rank and step stored in each file, which reveal swapped and stale files."""
    return {"rank": rank, "step": step}


def join_shards(key: str, shards: Sequence[Copy], split: Split | None, found: Checkpoint, copies: int = 1) -> Tensor:
    """Join shards, each of which is there `copies` times in a row. With no `split` they are all copies of one.

    Copies are recorded in `found` for comparison.
    """
    if copies > 1:
        runs = (shards[first : first + copies] for first in range(0, len(shards), copies))
        shards = [(run[0][0], join_shards(key, run, None, found)) for run in runs]
    label, first = shards[0]
    for other_label, other in shards:
        if (other.dtype, other.shape) != (first.dtype, first.shape):
            message = (
                f"{label} holds {first.dtype} {list(first.shape)}, but {other_label} {other.dtype} {list(other.shape)}"
            )
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=file_of(other), tensor=key)
    if split is None and len(shards) > 1:
        found.replicas.append(Replicas(key, list(shards)))
    return split.join([tensor for _, tensor in shards]) if split else first


def read_ranks(folder: Location, weights_only: bool) -> Checkpoint:
    manifest = (folder / MANIFEST).read_json()
    require_version(manifest, folder / MANIFEST, VERSION)
    expect(manifest, _MANIFEST, file=folder / MANIFEST)
    mesh = Mesh(**{axis: int(manifest["layout"].get(axis, 1)) for axis in ("dp", "tp", "pp", "ep")})
    stage_size = mesh.dp * mesh.tp
    if min(mesh) < 1 or stage_size % mesh.ep:
        raise faults.MALFORMED.error(f"no ranks have the layout {manifest['layout']}", file=folder / MANIFEST)
    require_ranks((int(match[1]) for match, _ in folder.matches(r"rank_([0-9]+)")), mesh.size, folder)
    if weights_only:
        manifest["checkpoint"]["optimizers"] = []
    description, found = manifest["checkpoint"], Checkpoint()
    placements = _placements(manifest, mesh, folder / MANIFEST)
    ranks = _read_rank_files(folder, mesh.size, manifest, found)

    @cache
    def holders(name: str) -> list[list[int]]:
        first = placements[name].stage * stage_size
        return [[first + rank for rank in each] for each in placements[name].holders(mesh)]

    def whole(key: str, name: str, local_key: str) -> Copy:
        """The tensor that belongs to placement `name`. All copies of each shard are recorded for comparison."""
        entry, split, groups = manifest["placements"][name], placements[name].split, holders(name)
        if absent := [rank for group in groups for rank in group if local_key not in ranks[rank]]:
            file = folder / rank_folder(absent[0])
            raise faults.SHARDS_DO_NOT_TILE.error("it is missing here", file=file, tensor=key)
        first = groups[0][0]
        if split and ranks[first][local_key].shape != ranks[first][f"model/{entry['name']}"].shape:
            split, groups = None, [sorted(rank for group in groups for rank in group)]
        shards = [(f"rank {rank}", ranks[rank][local_key]) for group in groups for rank in group]
        tensor = join_shards(key, shards, split, found, len(groups[0]) if split else 1)
        if split and tensor.shape[split.axis] > entry["shape"][split.axis]:
            tensor = _strip_padding(key, tensor, split.axis, entry["shape"][split.axis], found)
        if key.startswith("model/") and (tensor.dtype.name, list(tensor.shape)) != (entry["dtype"], entry["shape"]):
            made = f"{tensor.dtype} {list(tensor.shape)}"
            message = f"the manifest says {entry['dtype']} {entry['shape']}, but the shards make {made}"
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=file_of(tensor), tensor=key)
        return f"rank {first}" + (f" (as {name})" if name in description["ties"] else ""), tensor

    placed = {(each.stage, each.expert_rank, f"model/{each.name}") for each in placements.values()}
    for rank, held in enumerate(ranks):
        stage, weights = rank // stage_size, (key for key in held if key.startswith("model/"))
        if unlisted := [k for k in weights if placed.isdisjoint([(stage, None, k), (stage, rank % mesh.ep, k)])]:
            message = f"it holds {shorten(unlisted)}, which the manifest does not place"
            remedy = f"Remove {MANIFEST}, and read the files with --rules."
            raise faults.INDEX_CONFLICT.error(message, file=folder / rank_folder(rank), remedy=remedy)

    aliases: dict[str, list[str]] = {}
    for alias, owner in description["ties"].items():
        aliases.setdefault(owner, []).append(alias)

    def rebuilt(key: str, name: str, before: str, after: str = "") -> Tensor:
        copies = []
        for holder in (name, *aliases.get(name, ())):
            local_key = before + placements[holder].name + after
            if holder == name or before == "model/" or local_key in ranks[holders(holder)[0][0]]:
                copies.append(whole(key, holder, local_key))
        return join_shards(key, copies, None, found)

    tensors = safetensors.load((folder / SHARED_STATE).open())[0] if manifest["shared_state"] else {}
    tensors |= {f"model/{name}": rebuilt(f"model/{name}", name, "model/") for name in description["weights"]}
    for number, optimizer in enumerate(description["optimizers"]):
        for name, slots in optimizer["slots"].items():
            for slot, at in slots.items():
                if "key" in at and name in manifest["placements"]:
                    tensors[at["key"]] = rebuilt(at["key"], name, _slot_prefix(number), f"/{slot}")
    checkpoint = unflatten(tensors, description, folder / MANIFEST)
    checkpoint.files = {name: bytes_of((folder / name).source()) for name in manifest["files"]}
    checkpoint.replicas, checkpoint.checksums, checkpoint.findings = found.replicas, found.checksums, found.findings
    return checkpoint


def _placements(manifest: dict[str, Any], mesh: Mesh, file: Location) -> dict[str, Placement]:
    description, placements = manifest["checkpoint"], manifest["placements"]
    if unplaced := [name for name in (*description["weights"], *description["ties"]) if name not in placements]:
        raise faults.MALFORMED.error(f"it does not say where {shorten(unplaced)} is", file=file)
    # An optimizer entry with no name is placed too, but has no weight.
    for name in (*description["weights"], *description["ties"], *(n for n in placements if "split" in placements[n])):
        expect(placements[name], {"dtype": str, "shape": [int]}, name, file)
    return {name: _placement(name, entry, mesh, file) for name, entry in placements.items()}


def _placement(name: str, entry: dict[str, Any], mesh: Mesh, file: Location) -> Placement:
    split = None
    if "split" in entry:
        split = Split(expect(entry, {"split": int, "parts": [int]}, name, file)["split"], entry["parts"])
    if entry["stage"] not in range(mesh.pp) or (split and split.axis not in range(len(entry["shape"]))):
        raise faults.MALFORMED.error("its stage or its split axis does not exist", file=file, tensor=name)
    if split and min(split.parts, default=0) < 1:
        raise faults.MALFORMED.error(f"expected positive parts, found {entry['parts']}", file=file, tensor=name)
    extras = {key: expect(entry[key], kind, key, file) for key, kind in VERSION_2_KEYS.items() if key in entry}
    placement = Placement(entry["name"], entry["stage"], split, **extras)
    fits_tp = placement.copies == 1 or (
        placement.copies > 1 and not placement.by_expert and not mesh.tp % placement.copies
    )
    if not fits_tp or (placement.expert_rank is not None and (split or not 0 <= placement.expert_rank < mesh.ep)):
        raise faults.MALFORMED.error(f"{extras} does not fit tp {mesh.tp} and ep {mesh.ep}", file=file, tensor=name)
    return placement


def _strip_padding(key: str, tensor: Tensor, axis: int, length: int, found: Checkpoint) -> Tensor:
    """Remove the padding, and check that it is still zero: a trainer may have updated it."""
    if key.startswith("model/"):
        padding = tensor.narrow(axis, length, tensor.shape[axis])
        copies = [("zeros", zeros(padding.dtype, padding.shape)), ("padding", padding)]
        found.replicas.append(Replicas(key, copies, _TRAINED_PADDING))
    return tensor.narrow(axis, 0, length)


def _read_rank_files(
    folder: Location, count: int, manifest: dict[str, Any], found: Checkpoint
) -> list[dict[str, Tensor]]:
    """Each rank's tensors, as `model/<name>` and `optim/<name>/<slot>`."""
    description, ranks = manifest["checkpoint"], [dict[str, Tensor]() for _ in range(count)]
    places = list(product(range(count), ("model", "optimizer") if description["optimizers"] else ("model",)))
    paths = [folder / f"{rank_folder(rank)}/{part}.{manifest['rank_files']}" for rank, part in places]
    for (rank, part), path in zip(places, read_ahead(paths, tails=manifest["rank_files"] == "pt"), strict=True):
        expected = rank_stamp(rank, description["trainer"].get("step"))
        if manifest["rank_files"] == "pt":
            named, mark = _read_torch(path, part, found)
        else:
            named, metadata = safetensors.load(path.open())
            mark = tree_json.parse(metadata.get(RANK_KEY, "null"), object, path)
        # Files that a trainer has saved again have no stamp.
        if mark and expect(mark, {"rank": int, "step": object}, "its stamp", path)["rank"] != rank:
            raise faults.RANK_DUPLICATE.error(f"it holds the data of rank {mark['rank']}, not {rank}", file=path)
        if mark and mark != expected:
            raise faults.STEP_MISMATCH.error(
                f"it is from step {mark['step']}, but the manifest from {expected['step']}", file=path
            )
        ranks[rank] |= {f"model/{name}": tensor for name, tensor in named.items()} if part == "model" else named
    return ranks


def _read_torch(path: Location, part: str, found: Checkpoint) -> tuple[dict[str, Tensor], Any]:
    from ..torch.container import load_file
    from ..torch.optimizers import read_optimizer

    loaded = load_file(path)
    tree, mark = loaded.into(found), tree_json.parse(loaded.note or "{}", file=path).get(RANK_KEY)
    if part == "model":
        return {name: value for name, value in expect(tree, dict, file=path).items() if isinstance(value, Tensor)}, mark
    return slot_tensors(map(read_optimizer, tree if isinstance(tree, list) else [tree])), mark


def slot_tensors(optimizers: Iterable[Optimizer]) -> dict[str, Tensor]:
    return {
        f"{_slot_prefix(number)}{name}/{slot}": value
        for number, optimizer in enumerate(optimizers)
        for name, slots in optimizer.state.items()
        for slot, value in slots.items()
        if isinstance(value, Tensor)
    }


def _slot_prefix(number: int) -> str:
    return f"optim/@{number}/" if number else "optim/"
