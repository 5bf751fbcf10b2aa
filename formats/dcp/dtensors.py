"""Folders in which each rank has called `torch.save` on its own DTensors or ShardedTensors."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, product
from math import prod
from typing import Any

from ckpttool.adapter import (
    Finding,
    Global,
    Instance,
    Location,
    Tensor,
    UnsupportedError,
    check_shape,
    dtypes,
    expect,
    faults,
    limits,
    map_tree,
    require_ranks,
    walk,
)

from ..codecs.pickles.safety import FROM_TYPE
from ..torch.container import load_files
from ..torch.tensors import unwrap_parameter
from . import rank_files
from .container import Contents, Piece, Sharded, flatten

_MAX_STRIPES = 1 << 12
_STATE_FILES = re.compile(r"(?i)optim|extra_state|sched|rng")


def read_rank_files(folder: Location, weights_only: bool) -> Contents:
    """The same contents as `dcp.save` would have stored. Several files of one rank go under their names."""
    contents, series = Contents(), rank_files(folder)
    if weights_only:
        series = {name: files for name, files in series.items() if not _STATE_FILES.search(name)}
    if not series:
        raise faults.FILE_MISSING.error("it has no .metadata, no .distcp files and no file for each rank", file=folder)
    declared = [int(match[1]) for name in series if (match := re.search(r"(?:world_size|[-_]of)[-_](\d{1,7})", name))]
    contents.ranks = max([*declared, *(rank + 1 for files in series.values() for rank, _ in files)])
    found: dict[str, list[tuple[int, Any]]] = defaultdict(list)
    for top, (name, files) in zip(_top_keys(series), series.items(), strict=True):
        mesh_sizes, findings = [contents.ranks], dict[tuple[str, str], Finding]()
        for (rank, file), loaded in zip(files, load_files([file for _, file in files]), strict=True):
            contents.checksums += loaded.checksums
            for finding in loaded.findings:
                findings.setdefault((finding.code, finding.message), finding)
            tree = with_pieces(loaded.tree, rank, file, mesh_sizes)
            entries, paths = flatten(tree if len(series) == 1 and isinstance(tree, dict) else {top: tree})
            contents.paths |= paths
            for key, value in entries.items():
                found[key].append((rank, value))
        contents.findings += findings.values()
        if len(files) > 1 or len(mesh_sizes) > 1 or declared:
            require_ranks((rank for rank, _ in files), max(mesh_sizes), folder / name)
    for key, by_rank in found.items():
        add_entry(contents, key, by_rank, folder)
    return contents


def _top_keys(series: Collection[str]) -> list[str]:
    """A key for each series of files: what its name has before the rank or, if two would share that, after it too."""
    parts = [re.split(r"(?i)[-_.]*(?:world_size_\d+_)?(?:rank)?[-_=]?\*", name, maxsplit=1) for name in series]
    short = [before or "state" for before, _ in parts]
    long = [(before + after.rpartition(".")[0]).strip("-_.") or "state" for before, after in parts]
    return next(keys for keys in (short, long, list(series)) if len(set(keys)) == len(keys))


def add_entry(contents: Contents, key: str, by_rank: list[tuple[int, Any]], folder: Location) -> None:
    first = by_rank[0][1]
    if not isinstance(first, Tensor | Sharded):
        contents.add_value(key, by_rank, folder)
        return
    if key.endswith("_flat_param"):
        message = "it is one of FSDP's flat parameters, and the files do not say which weights it holds"
        remedy = "Save with StateDictType.SHARDED_STATE_DICT, or with torch.distributed.checkpoint."
        raise UnsupportedError(message, file=folder, tensor=key, remedy=remedy)
    pieces: list[Piece] = []
    for rank, value in by_rank:
        if not isinstance(value, Tensor | Sharded) or (value.dtype, value.shape) != (first.dtype, first.shape):
            message = (
                f"rank {rank} does not store it as {first.dtype} {list(first.shape)}, as rank {by_rank[0][0]} does"
            )
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=folder, tensor=key)
        pieces += value.pieces if isinstance(value, Sharded) else [Piece(rank, (0,) * value.ndim, value)]
    contents.add_tensor(key, first.dtype, tuple(first.shape), pieces, folder)


def fields_of(node: Any, schema: Any = dict) -> dict[str, Any]:
    """An object's attributes, which are pickled as a dict or, with slots, as a pair of them."""
    state = node.state if isinstance(node, Instance) else node
    parts = expect(state if isinstance(state, tuple) else [state], [dict | None], "a sharded tensor's fields")
    fields = {key: value for part in parts for key, value in (part or {}).items()}
    expect(fields, schema, "a sharded tensor")
    return fields


def with_pieces(tree: Any, rank: int, file: Location, mesh_sizes: list[int]) -> Any:
    def replace(node: Any) -> Any:
        node = unwrap_parameter(node)
        if not (isinstance(node, Instance) and node.maker == FROM_TYPE):
            return node
        _, kind, arguments, state = expect(node.args, (object, Global, tuple, object), "a tensor subclass", file)
        if kind.name not in ("DTensor", "ShardedTensor"):
            return node
        _, dtype, size = expect(arguments[:3], (object, Global, tuple), f"a {kind.name}", file)
        shape = check_shape(size, "a tensor", file)
        if kind.name == "DTensor":
            fields = fields_of(state, {"_spec": object, "_local_tensor": object})
            spec = fields_of(fields["_spec"], {"mesh": object, "placements": [Instance], "shard_order?": [Instance]})
            mesh = mesh_shape(fields_of(spec["mesh"]), file)
            mesh_sizes.append(prod(mesh))
            pieces = list(_dtensor_pieces(fields["_local_tensor"], shape, spec, mesh, rank, file))
        else:
            (shards,) = expect(expect(state, tuple, "a ShardedTensor", file)[:1], (list,), "a ShardedTensor", file)
            pieces = []
            for shard in (fields_of(shard, {"metadata": object, "tensor": object}) for shard in shards):
                offsets = fields_of(shard["metadata"], {"shard_offsets": (int,) * len(shape)})["shard_offsets"]
                pieces.append(Piece(rank, check_shape(offsets, "a shard", file), shard["tensor"]))
        if dtype.name not in dtypes.BY_NAME:
            raise UnsupportedError(f"the dtype {dtype} is unknown", file=file)
        if not all(isinstance(piece.tensor, Tensor) for piece in pieces):
            raise UnsupportedError(f"a {kind.name} holds no plain tensor", file=file)
        return Sharded(dtypes.BY_NAME[dtype.name], shape, pieces)

    return map_tree(tree, replace)


def mesh_shape(mesh: dict[str, Any], file: Location) -> tuple[int, ...]:
    """The mesh's shape, from any of the three forms that PyTorch releases have pickled."""

    def size(part: Any) -> int:
        sizes = (node for _, node in walk(part) if not isinstance(node, tuple))
        return prod(check_shape(sizes, "a device mesh", file))

    if isinstance(ranks := mesh.get("mesh", mesh.get("_mesh")), Tensor):
        return ranks.shape
    layout = fields_of(mesh.get("_layout"), {"axes?": list | tuple, "shape?": int | tuple})
    axes = [fields_of(axis).get("shape") for axis in layout["axes"]] if layout.get("axes") else layout.get("shape")
    return tuple(map(size, axes if isinstance(axes, list | tuple) else [axes]))


def _part(runs: Sequence[range], count: int, index: int) -> list[range]:
    """Part `index` of `count`, as `torch.chunk` cuts the runs laid end to end."""
    size, kept, position = -(-sum(map(len, runs)) // count), [], 0
    for run in runs:
        kept.append(run[max(index * size - position, 0) : max((index + 1) * size - position, 0)])
        position += len(run)
    return [run for run in kept if run]


def _dtensor_pieces(
    local: Any, shape: tuple[int, ...], spec: dict[str, Any], mesh: tuple[int, ...], rank: int, file: Location
) -> Iterator[Piece]:
    coordinate = fields_of(spec["mesh"], {"_coordinate_on_dim": object})["_coordinate_on_dim"]
    if coordinate is None:
        return
    expect(coordinate, (int,) * len(mesh), "the rank's place in the mesh", file)
    if len(spec["placements"]) != len(mesh) or 0 in mesh:
        raise faults.MALFORMED.error(f"a DTensor's placements do not fit its mesh of {list(mesh)}", file=file)
    cuts: list[list[tuple[int, int]]] = [[] for _ in shape]
    for dimension, placement in enumerate(spec["placements"]):
        kind, fields = placement.class_name.rpartition(".")[2], fields_of(placement)
        if kind in ("Shard", "_StridedShard"):
            stripes = expect(fields.get("split_factor", 1), int, "split_factor", file)
            cuts[_axis(fields.get("dim"), shape, file)].append((dimension, limits.check(stripes, _MAX_STRIPES, kind)))
        elif kind != "Replicate":
            remedy = "Redistribute it to Shard or Replicate before saving."
            raise UnsupportedError(f"a DTensor has the placement {kind}", file=file, remedy=remedy)
    for entry in spec.get("shard_order") or ():
        axis, order = expect(entry.args, (int, [int]), "shard_order", file)
        if sorted((dimension, 1) for dimension in order) == cuts[_axis(axis, shape, file)]:
            cuts[axis] = [(dimension, 1) for dimension in order]
    runs = [_local_ranges(length, cut, mesh, coordinate) for length, cut in zip(shape, cuts, strict=True)]
    expected = tuple(sum(map(len, axis)) for axis in runs)
    if not prod(expected):
        return
    if not isinstance(local, Tensor):
        raise UnsupportedError(f"a DTensor holds {local!r}, not a plain tensor", file=file)
    if local.shape != expected:
        message = f"its part of a {list(shape)} DTensor should be {list(expected)}, but is {list(local.shape)}"
        raise faults.SHARDS_DO_NOT_TILE.error(message, file=file)
    limits.check(prod(map(len, runs)), _MAX_STRIPES, "the number of stripes of a DTensor", file)
    for box in product(*(zip(axis, accumulate(map(len, axis)), strict=True) for axis in runs)):
        tensor = local[tuple(slice(end - len(run), end) for run, end in box)]
        yield Piece(rank, tuple(run.start for run, _ in box), tensor)


def _axis(axis: object, shape: Sequence[int], file: Location) -> int:
    if not (isinstance(axis, int) and -len(shape) <= axis < len(shape)):
        raise faults.MALFORMED.error(f"a {list(shape)} DTensor is cut along the axis {axis!r:.40}", file=file)
    return axis


def _local_ranges(
    length: int, cuts: list[tuple[int, int]], mesh: Sequence[int], coordinate: Sequence[int]
) -> list[range]:
    """The index ranges of one axis that a rank holds. A cut is a mesh dimension and its `split_factor`."""
    runs = [range(length)]
    while cuts:
        (dimension, stripes), *rest = cuts
        if stripes > 1 and stripes == prod(mesh[later] for later, _ in rest):
            # FSDP's _StridedShard: it shards the result of the tensor-parallel split, so apply it last.
            cuts = [*rest, (dimension, 1)]
            continue
        parts = (_part(_part(runs, stripes, n), mesh[dimension], coordinate[dimension]) for n in range(stripes))
        runs, cuts = [run for part in parts for run in part], rest
        limits.check(len(runs), _MAX_STRIPES, "the number of stripes of a DTensor")
    return runs
