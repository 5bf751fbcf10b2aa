"""Release 0.3.0 trains one `wqkv` but saves it as `wq`, `wk` and `wv`. Only the optimizer's entries stay fused."""

from __future__ import annotations

from collections.abc import Mapping

from ckpttool.adapter import Checkpoint, Move, Optimizer, Split, Tensor, concat, rearrange

_FUSED, _PARTS = "qkv_linear.wqkv.weight", ("qkv_linear.wq.weight", "qkv_linear.wk.weight", "qkv_linear.wv.weight")


def parts_by_fused_name(weights: Mapping[str, Tensor]) -> dict[str, list[str]]:
    stems = (name.removesuffix(_PARTS[0]) for name in weights if name.endswith(_PARTS[0]))
    found = {stem + _FUSED: [stem + part for part in _PARTS] for stem in stems}
    return {fused: parts for fused, parts in found.items() if all(part in weights for part in parts)}


def _fuse(tensors: list[Tensor], key_heads: int) -> list[Tensor]:
    return [concat([t.reshape(key_heads, -1, *t.shape[1:]) for t in tensors], 1).reshape(-1, *tensors[0].shape[1:])]


def with_fused_entries(checkpoint: Checkpoint, key_heads: int) -> list[Optimizer]:
    parts = parts_by_fused_name(checkpoint.weights)
    moves = [Move(names, [fused], lambda tensors: _fuse(tensors, key_heads)) for fused, names in parts.items()]
    return rearrange(checkpoint, moves).optimizers


def with_split_entries(checkpoint: Checkpoint, key_heads: int) -> list[Optimizer]:
    def split(fused: str, names: list[str]) -> Move:
        ratio = Split(1, [checkpoint.weights[name].shape[0] for name in names])

        def cut(tensors: list[Tensor]) -> list[Tensor]:
            rest = tensors[0].shape[1:]
            grouped = tensors[0].reshape(key_heads, -1, *rest)
            return [part.reshape(-1, *rest) for part in grouped.split(ratio.sizes(grouped.shape[1]), 1)]

        return Move([fused], names, cut)

    parts = parts_by_fused_name(checkpoint.weights)
    shaped = {fused: concat([checkpoint.weights[name] for name in names], 0) for fused, names in parts.items()}
    as_trained = Checkpoint(shaped, optimizers=checkpoint.optimizers)
    return rearrange(as_trained, [split(fused, names) for fused, names in parts.items()]).optimizers
