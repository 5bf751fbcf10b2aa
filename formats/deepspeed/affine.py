"""AutoTP's affine maps, which say where each tensor-parallel rank's shard lies in the whole tensor."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Replicas,
    Tensor,
    UnsupportedError,
    assemble,
    check_shape,
    expect,
    faults,
    row_major,
)

from .partitions import Shape

INFO = "universal_checkpoint_info"
_PIECE = {"shape": [int], "source": (int, [int]), "dest": (int, [int])}
_MAP = {"logical_shape": [int], "ranks": {int: {"shard_shape": [int], "pieces": [_PIECE]}}}


class Piece(NamedTuple):
    """A box, with its corner in the whole tensor and in the shard."""

    shape: Shape
    in_whole: Shape
    in_shard: Shape


class AffineMap(NamedTuple):
    shape: Shape
    shards: list[tuple[Shape, list[Piece]]]
    """Each rank's shape and pieces."""

    def join(self, shards: Sequence[Any], key: str, replicas: list[Replicas], files: Sequence[object]) -> Tensor:
        """The whole tensor. Pieces that several ranks hold are added to `replicas`."""
        boxes: dict[tuple[Shape, Shape], list[tuple[str, Tensor]]] = {}
        for rank, (shard, (shape, pieces)) in enumerate(zip(shards, self.shards, strict=True)):
            if not isinstance(shard, Tensor) or shard.shape != shape or shard.dtype != shards[0].dtype:
                found = f"{shard.dtype} {list(shard.shape)}" if isinstance(shard, Tensor) else "missing"
                message = f"rank {rank}'s shard is {found}, but AutoTP's map and rank 0's dtype say {list(shape)}"
                raise faults.SHARDS_DO_NOT_TILE.error(message, file=files[rank], tensor=key)
            for piece in pieces:
                copies = boxes.setdefault((piece.in_whole, piece.shape), [])
                copies.append((f"TP rank {rank}", _box(shard, piece.in_shard, piece.shape)))
        replicas += [Replicas(key, copies) for copies in boxes.values() if len(copies) > 1]
        firsts = [(corner, copies[0][1]) for (corner, _), copies in boxes.items()]
        return assemble(shards[0].dtype, self.shape, firsts, key, files[0])

    def shard(self, whole: Tensor, rank: int, name: str) -> Tensor:
        shape, pieces = self.shards[rank]
        return assemble(whole.dtype, shape, [(p.in_shard, _box(whole, p.in_whole, p.shape)) for p in pieces], name)

    def to_tree(self) -> dict[str, Any]:
        def place(corner: Shape, shape: Shape) -> list[Any]:
            return [sum(a * b for a, b in zip(corner, row_major(shape), strict=True)), list(row_major(shape))]

        def piece_tree(piece: Piece, shard: Shape) -> dict[str, Any]:
            return {
                "shape": list(piece.shape),
                "source": place(piece.in_whole, self.shape),
                "dest": place(piece.in_shard, shard),
                "locations": holders[piece[:2]].copy(),
            }

        holders: dict[tuple[Shape, Shape], list[int]] = {}
        for rank, (_, pieces) in enumerate(self.shards):
            for piece in pieces:
                holders.setdefault(piece[:2], []).append(rank)
        ranks = {
            rank: {"shard_shape": list(shape), "pieces": [piece_tree(piece, shape) for piece in pieces]}
            for rank, (shape, pieces) in enumerate(self.shards)
        }
        return {"logical_shape": list(self.shape), "ranks": ranks}


def replicated(shape: Shape, ranks: int) -> AffineMap:
    origin = (0,) * len(shape)
    return AffineMap(shape, [(shape, [Piece(shape, origin, origin)] if prod(shape) else [])] * ranks)


def along(shape: Shape, axis: int, sizes: Sequence[int]) -> AffineMap:
    shards, start, origin = [], 0, (0,) * len(shape)
    for size in sizes:
        own, corner = (*shape[:axis], size, *shape[axis + 1 :]), (*origin[:axis], start, *origin[axis + 1 :])
        shards.append((own, [Piece(own, corner, origin)] if prod(own) else []))
        start += size
    return AffineMap(shape, shards)


def pattern_of(name: str) -> str:
    return f"^{re.escape(name)}$"


def read_map(info: Mapping[str, Any], name: str, ranks: int, file: object) -> AffineMap | None:
    tree = info["affine_map"]["params"].get(pattern_of(name))
    if tree is None:
        return None
    expect(tree, _MAP, f"the affine map of {name}", file)
    if sorted(tree["ranks"]) != list(range(ranks)):
        message = f"its affine map is for {len(tree['ranks'])} ranks, but the checkpoint has {ranks}"
        raise faults.LAYOUT_MISMATCH.error(message, file=file, tensor=name)

    def corner(piece: Mapping[str, Any], side: str, shape: Shape) -> Shape:
        (offset, strides), lengths, steps = piece[side], piece["shape"], row_major(shape)
        is_box = len(lengths) == len(strides) == len(shape) and 0 <= offset < prod(shape)
        is_box = is_box and all(a == b or n == 1 for a, b, n in zip(strides, steps, lengths, strict=True))
        found = tuple(offset // step % n for step, n in zip(steps, shape, strict=True)) if is_box else ()
        fits = is_box and all(at + n <= whole for at, n, whole in zip(found, lengths, shape, strict=True))
        if not fits or piece.get("scale", 1) != 1 or piece.keys() - {*_PIECE, "locations", "scale"}:
            raise not_joinable(name, "its affine map has a piece that is not a plain box of the tensor", file)
        return found

    whole, shards = check_shape(tree["logical_shape"], name, file), []
    for _, entry in sorted(tree["ranks"].items()):
        shape = check_shape(entry["shard_shape"], name, file)
        filled = [piece for piece in entry["pieces"] if prod(check_shape(piece["shape"], name, file))]
        pieces = [Piece(tuple(p["shape"]), corner(p, "source", whole), corner(p, "dest", shape)) for p in filled]
        if sum(prod(piece.shape) for piece in pieces) != prod(shape):
            raise not_joinable(name, "its affine map leaves part of a shard unexplained", file)
        shards.append((shape, pieces))
    return AffineMap(whole, shards)


def not_joinable(name: str, why: str, file: object) -> UnsupportedError:
    remedy = "Load it in DeepSpeed, and save the gathered model with engine.save_16bit_model."
    return UnsupportedError(
        f"the tensor-parallel shards cannot be joined: {why}", file=file, tensor=name, remedy=remedy
    )


def _box(tensor: Tensor, corner: Shape, shape: Shape) -> Tensor:
    for axis, (start, length) in enumerate(zip(corner, shape, strict=True)):
        tensor = tensor.narrow(axis, start, start + length)
    return tensor
