"""The names that a model has in memory under transformers 5, where they are not those that it saves.

Version 5 fuses the experts of a layer and renames some modules, then undoes that in the weight file but not in the
optimizer. The saved names are also those of version 4; a script's own `state_dict()` has the live ones.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from .. import faults, limits
from ..model.checkpoint import Checkpoint
from ..model.rearrange import Move, rearrange, require_names
from ..model.tensor import Tensor, concat, stack
from ..report import Report
from ..text import some


class _Differences(NamedTuple):
    renames: Mapping[str, str] = {}
    """A run of whole parts of a saved name, and its live form. Longer ones come first."""
    experts: tuple[str, ...] = ()
    """An expert's gate, up and down projections."""


_EXPERTS = _Differences(experts=("gate_proj", "up_proj", "down_proj"))
_MIXTRAL = _Differences({"block_sparse_moe": "mlp"}, ("w1", "w3", "w2"))
_GRANITE = _Differences(
    {
        "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
        "block_sparse_moe.router.layer.weight": "block_sparse_moe.router.weight",
    }
)
BY_MODEL_TYPE = {
    **dict.fromkeys(("mixtral", "minimax", "minimax_m2"), _MIXTRAL),
    **dict.fromkeys(
        ("olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "deepseek_v2", "deepseek_v3", "glm4_moe"), _EXPERTS
    ),
    **dict.fromkeys(("granitemoe", "granitemoeshared", "granitemoehybrid"), _GRANITE),
    "phimoe": _MIXTRAL._replace(renames={"block_sparse_moe.gate": "mlp.router", **_MIXTRAL.renames}),
    "gpt_neox": _Differences({"embed_out": "lm_head"}),
    "vit": _Differences(
        {
            "attention.attention.query": "attention.q_proj",
            "attention.attention.key": "attention.k_proj",
            "attention.attention.value": "attention.v_proj",
            "attention.output.dense": "attention.o_proj",
            "intermediate.dense": "mlp.fc1",
            "output.dense": "mlp.fc2",
            "encoder.layer": "layers",
        }
    ),
}
_SEPARATE = re.compile(r"(.*\.experts)\.([0-9]{1,9})\.(\w+)\.weight")
_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


def has_live_names(model_type: object) -> bool:
    """Whether it is known how this type's names differ in memory."""
    return str(model_type) in BY_MODEL_TYPE


def in_live_names(checkpoint: Checkpoint, model_type: object) -> Checkpoint:
    """The same object if no name differs."""
    differences = _differences(checkpoint, model_type)
    rename = partial(_renamed, differences.renames)
    fusions = list(_fusions(checkpoint, differences)) if differences.experts else []
    return _applied(checkpoint, [move._replace(targets=[rename(move.targets[0])]) for move in fusions], rename)


def in_saved_names(checkpoint: Checkpoint, model_type: object) -> Checkpoint:
    """The same object if no name differs."""
    differences = _differences(checkpoint, model_type)
    rename = partial(_renamed, {live: saved for saved, live in differences.renames.items()})
    moves = []
    for name, tensor in checkpoint.weights.items() if differences.experts else ():
        if (match := _FUSED.fullmatch(name)) and tensor.ndim == 3:
            parts = differences.experts[:2] if match[2] == "gate_up_proj" else differences.experts[2:]
            count = limits.check(tensor.shape[0], limits.RANKS, "the number of experts")
            targets = [f"{rename(match[1])}.{expert}.{part}.weight" for expert in range(count) for part in parts]
            moves.append(Move([name], targets, partial(_separate, len(parts))))
    return _applied(checkpoint, moves, rename)


def as_saved(checkpoint: Checkpoint, report: Report) -> Checkpoint:
    """What `save_pretrained` makes of a model's `state_dict()`. Quantized experts stay fused, as their scales are."""
    if any(_FUSED.fullmatch(name) and tensor.dtype.itemsize == 1 for name, tensor in checkpoint.weights.items()):
        return checkpoint
    saved = in_saved_names(checkpoint, checkpoint.config.get("model_type"))
    if saved is not checkpoint:
        require_names(checkpoint, "to give the weights the names that transformers saves")
        changed = some((name for name in checkpoint.with_aliases() if name not in saved.weights), 2)
        report.add("note", f"{changed} get the names that transformers saves, not those that it has in memory")
    return saved


def has_experts_of(checkpoint: Checkpoint, version: int) -> bool:
    """Whether any experts are arranged as this major version of transformers holds them."""
    return any(map((_FUSED if version == 5 else _SEPARATE).fullmatch, checkpoint.weights))


def _differences(checkpoint: Checkpoint, model_type: object) -> _Differences:
    wrapped_by_peft = any(name.startswith("base_model.") for name in checkpoint.weights)
    return _Differences() if wrapped_by_peft else BY_MODEL_TYPE.get(str(model_type), _Differences())


def _renamed(renames: Mapping[str, str], name: str) -> str:
    dotted = f".{name}."
    for old, new in renames.items():
        dotted = dotted.replace(f".{old}.", f".{new}.")
    return dotted[1:-1]


def _applied(checkpoint: Checkpoint, moves: list[Move], rename: partial[str]) -> Checkpoint:
    moved = {name for move in moves for name in move.sources}
    names = (name for name in checkpoint.with_aliases() if name not in moved) if rename.args[0] else ()
    moves += [Move([name], [new]) for name in names if (new := rename(name)) != name]
    return rearrange(checkpoint, moves) if moves else checkpoint


def _fusions(checkpoint: Checkpoint, differences: _Differences) -> Iterator[Move]:
    layers: dict[str, set[int]] = defaultdict(set)
    for match in filter(None, map(_SEPARATE.fullmatch, checkpoint.weights)):
        layers[match[1]].add(int(match[2]))
    for layer, experts in layers.items():
        for fused, parts in ("gate_up_proj", differences.experts[:2]), ("down_proj", differences.experts[2:]):
            sources = [f"{layer}.{expert}.{part}.weight" for expert in range(len(experts)) for part in parts]
            if absent := [name for name in sources if name not in checkpoint.weights]:
                raise faults.SHARDS_DO_NOT_TILE.error(f"the layer's experts lack {some(absent)}", tensor=layer)
            yield Move(sources, [f"{layer}.{fused}"], partial(_fuse, len(parts)))


def _fuse(parts: int, tensors: list[Tensor]) -> list[Tensor]:
    return [stack([concat(tensors[first : first + parts]) for first in range(0, len(tensors), parts)])]


def _separate(parts: int, tensors: list[Tensor]) -> list[Tensor]:
    experts, rows, columns = tensors[0].shape
    if rows % parts:
        raise ValueError(f"{rows} rows are not a gate and an up projection of one size")
    return tensors[0].reshape(experts * rows, columns).chunk(experts * parts)
