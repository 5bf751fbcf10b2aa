"""Pickling FSDP's DTensors for another mesh. Their fields change with each release, so a saved one is the pattern."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from struct import pack
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Global,
    Instance,
    Location,
    MemorySource,
    RefusedError,
    Size,
    Tensor,
    dtypes,
    faults,
    row_major,
    shorten,
    stored,
    zeros,
)

from ..codecs.pickles.safety import FROM_TYPE
from .container import row_sizes
from .dtensors import fields_of, mesh_shape

_UNCHANGED = ("device_type", "_device_type", "_thread_id", "mesh_dim_names", "_mesh_dim_names")
_REMEDY = "Write it with --to hf or --to dcp."


class Pattern(NamedTuple):
    mesh: tuple[int, ...]
    dtensor: Instance
    """One of rank 0's, without its data."""
    groups: list[list[Any]]
    """The names of each rank's process groups, one for each dimension of the mesh."""
    by_rows: bool
    """All are cut as FSDP cuts them: replicated, and then by rows."""


def pattern_of(ranks: Sequence[tuple[Location, dict[str, Any]]]) -> Pattern | None:
    """From each rank's state dict, which `with_pieces` has accepted. Each must be in its own rank's file."""
    names = [name for name, node in ranks[0][1].items() if _is_dtensor(node)]
    if not names:
        return None
    first = ranks[0][1][names[0]]
    shape, groups = mesh_shape(fields_of(_spec(first)["mesh"]), ranks[0][0]), []
    by_rows = prod(shape) == len(ranks) and len(shape) <= 2
    for rank, (file, tree) in enumerate(ranks):
        mesh = fields_of(_spec(tree[names[0]])["mesh"]) if _is_dtensor(tree[names[0]]) else {}
        if by_rows and list(mesh.get("_coordinate_on_dim") or ()) != _coordinate(rank, shape):
            raise faults.RANK_DUPLICATE.error(f"it holds the shards of another rank than {rank}", file=file)
        groups.append(mesh.get("_dim_group_names") or [])
    for spec in (_spec(ranks[0][1][name]) for name in names):
        kinds = [(each.class_name.rpartition(".")[2], fields_of(each).get("dim")) for each in spec["placements"]]
        by_rows &= kinds == [("Replicate", None)] * (len(shape) - 1) + [("Shard", 0)]
    return Pattern(
        shape, Instance(FROM_TYPE, (*first.args[:3], _set(first.args[3], _local_tensor=None))), groups, by_rows
    )


def _is_dtensor(node: Any) -> bool:
    return isinstance(node, Instance) and node.maker == FROM_TYPE and node.args[1].name == "DTensor"


def _spec(dtensor: Instance) -> dict[str, Any]:
    return fields_of(fields_of(dtensor.args[3])["_spec"])


def _coordinate(rank: int, mesh: Sequence[int]) -> list[int]:
    return [*divmod(rank, mesh[-1])][-len(mesh) :]


def _set(node: Any, **values: Any) -> Any:
    """A copy of an object or its state, with new values for those of these fields that it has."""
    if isinstance(node, Instance):
        return Instance(node.maker, node.args, _set(node.state, **values), node.how)
    if isinstance(node, tuple):
        return tuple(_set(part, **values) for part in node)
    return node and {key: values.get(key, value) for key, value in node.items()}


class Cutter:
    """Cuts tensors by rows along the mesh's last dimension, and repeats them along the one before."""

    def __init__(self, pattern: Pattern | None, mesh: tuple[int, ...], names: tuple[str, ...]) -> None:
        self.mesh, self.world = mesh, prod(mesh)
        self._pattern, self._names = pattern, names[-len(mesh) :]
        self._meshes: list[Instance] = []

    @property
    def knows_groups(self) -> bool:
        """PyTorch numbers groups as they are made, so those of a 2-D mesh are known only if none came before them."""
        pattern = self._pattern
        return len(self.mesh) == 1 or not pattern or self.mesh == tuple(pattern.mesh) or pattern.groups[0][:1] == ["1"]

    def cut(self, tensor: Tensor) -> list[Any]:
        """Each rank's DTensor."""
        pattern = self._pattern
        if not (pattern and pattern.by_rows and tensor.ndim):
            why = "are not all cut by rows" if pattern else "include no DTensor to pattern the shards on"
            raise RefusedError(f"the source's weights {why}", remedy=_REMEDY)
        self._meshes = self._meshes or [self._mesh_of(pattern, rank) for rank in range(self.world)]
        function, kind, arguments, state = pattern.dtensor.args
        spec, old = fields_of(state)["_spec"], _spec(pattern.dtensor)
        dtype, size, strides = Global("torch", tensor.dtype.name), Size(tensor.shape), row_major(tensor.shape)
        shard, meta = old["placements"][-1], old["tensor_meta"]
        replicate = Instance(Global(shard.maker.module, "Replicate"), (), {}, "new")
        changes = {
            "placements": (replicate, shard)[-len(self.mesh) :],
            "tensor_meta": Instance(meta.maker, (size, strides, dtype), None, meta.how),
            "shard_order": tuple(
                Instance(entry.maker, (0, (len(self.mesh) - 1,)), None, entry.how)
                for entry in old.get("shard_order") or ()
            ),
            "_hash": None,
        }
        sizes = row_sizes(tensor.shape[0], self.mesh[-1])
        parts = [*tensor.split([rows for rows in sizes if rows], 0)]
        parts += [zeros(tensor.dtype, (0, *tensor.shape[1:]))] * (self.mesh[-1] - len(parts))
        arguments = (arguments[0], dtype, size, strides, *arguments[4:])
        states = (
            _set(state, _local_tensor=parts[rank % len(parts)], _spec=_set(spec, mesh=mesh, **changes))
            for rank, mesh in enumerate(self._meshes)
        )
        return [Instance(FROM_TYPE, (function, kind, arguments, each)) for each in states]

    def _mesh_of(self, pattern: Pattern, rank: int) -> Instance:
        mesh, shape, world = _spec(pattern.dtensor)["mesh"], self.mesh, self.world
        old, place = fields_of(mesh), _coordinate(rank, shape)
        ranks = stored(MemorySource(pack(f"<{world}i", *range(world))), 0, dtypes.parse("int32"), (world,))
        members = [range(place[-1], world, shape[-1]), range(rank - place[-1], rank - place[-1] + shape[-1])]
        # The whole world is group 0. A 2-D mesh makes a group for each column, and then for each row.
        groups = [str(1 + place[-1]), str(1 + shape[-1] + place[0])] if shape[1:] else ["0"]
        if shape == tuple(pattern.mesh):
            groups = pattern.groups[rank] or groups
        elif len(shape) == len(pattern.mesh) == 1:
            groups = pattern.groups[0] or groups
        values: dict[str, Any] = {
            **dict.fromkeys(("mesh", "_mesh"), ranks.reshape(*shape)),
            **dict.fromkeys(("_flatten_mesh_list", "_flatten_rank_map"), tuple(range(world))),
            **dict.fromkeys(
                ("mesh_dim_names", "_mesh_dim_names") if len(shape) != len(pattern.mesh) else (), self._names
            ),
            "_rank_map": ranks,
            "_rank": rank,
            "_coordinate_on_dim": type(old["_coordinate_on_dim"])(place),
            "_dim_group_names": groups,
            "_dim_group_infos": [(f"ptd:{g}", [*m], g) for g, m in zip(groups, members[-len(shape) :], strict=False)],
            "_layout": old.get("_layout") and _layout(old["_layout"], shape),
            "_hash": None,
        }
        if unknown := [
            key for key, value in old.items() if key not in (*values, *_UNCHANGED) and value not in (None, {})
        ]:
            raise RefusedError(f"the source's device mesh has {shorten(unknown)}, which is not known", remedy=_REMEDY)
        result: Instance = _set(mesh, **values)
        return result


def _layout(layout: Any, shape: tuple[int, ...]) -> Any:
    strides, axes = row_major(shape), fields_of(layout).get("axes")
    # PyTorch leaves out a dimension of 1, and compares meshes by this form.
    forms = (((n,), (step,)) if n > 1 else ((), ()) for n, step in zip(shape, strides, strict=True))
    flat = axes and tuple(_set(axes[0], shape=n, stride=step) for n, step in forms)
    return _set(layout, axes=flat, shape=shape, stride=strides)
