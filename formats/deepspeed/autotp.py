"""Cutting a model as AutoTP will cut it when the run resumes."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import Any

from ckpttool.adapter import Checkpoint, RefusedError, even_sizes, require_names, shorten
from ckpttool.architectures import dimension

from .affine import AffineMap, along, pattern_of, read_map, replicated
from .joining import cut_slots, is_divisible
from .partitions import Shape
from .settings import setting
from .target import Target

PLANNED = ("llama", "mistral", "qwen2", "qwen3")
"""The model types for which `_PLAN` was compared with what DeepSpeed does."""
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_PLAN: dict[str, int | None] = {
    r"model\.layers\.\d+\.(self_attn\.[qkv]|mlp\.(gate|up))_proj\.(weight|bias)": 0,
    r"model\.layers\.\d+\.(self_attn\.o|mlp\.down)_proj\.weight": 1,
    r"model\.layers\.\d+\.(self_attn\.o|mlp\.down)_proj\.bias|model\.[\w.]*norm\.weight": None,
}
_NOT_BY_HEADS = re.compile(r"mlp|gate_proj|up_proj|down_proj|w[123]|^(lm_head|embed_out)\.\w+$")
_WITHOUT_EFFECT = ("autotp_size", "tp_overlap_comm", "keep_module_on_host")
_REMEDY = "Pass --tp 1, or convert it --to hf and let DeepSpeed cut that."


def tensor_rank_targets(target: Target) -> list[tuple[Target, dict[str, Any]]]:
    """What each rank saves, with the record of the cuts that goes into its model file."""
    checkpoint, optimizer, weights = target.checkpoint, target.optimizer, target.checkpoint.weights
    require_names(checkpoint, "to cut them among tensor-parallel ranks")
    if not is_divisible(optimizer, {name: tensor.shape for name, tensor in weights.items()}):
        message = "the optimizer does not have one value for each weight, so it cannot be cut among ranks"
        raise RefusedError(message, remedy="Pass --weights-only, or --tp 1.")
    maps, info = _maps(target)

    def of_rank(rank: int) -> Target:
        cuts = {name: partial(maps[name].shard, rank=rank, name=name) for name in weights}
        state = {name: cut_slots(slots, weights[name], cuts[name]) for name, slots in optimizer.state.items()}
        return target.holding({name: cuts[name](t) for name, t in weights.items()}, replace(optimizer, state=state))

    return [(of_rank(rank), info) for rank in range(target.tensor_ranks)]


def _maps(target: Target) -> tuple[dict[str, AffineMap], dict[str, Any]]:
    checkpoint, ranks, source = target.checkpoint, target.tensor_ranks, target.native.get("autotp")
    before = _options(target.native["config"]) if source else {}
    if changed := [
        key for key in before | _options(target.config) if before.get(key) != _options(target.config).get(key)
    ]:
        raise RefusedError(f"how tensor_parallel's {shorten(changed)} cuts this model is not known", remedy=_REMEDY)
    if source:
        stored = _source_maps(target, source["info"], source["ranks"])
        if ranks == source["ranks"]:
            return stored, source["info"]
        if setting(before, "tp", "tp_grain_size") or setting(before, "tensor_parallel", "tp_grain_size"):
            raise RefusedError("cuts with a tp_grain_size can only be kept as they are", remedy=_REMEDY)
        axes = {name: _source_axis(checkpoint, name, cut) for name, cut in stored.items()}
    else:
        axes = _planned_axes(target)
    maps = {name: _cut(checkpoint, name, axis, ranks) for name, axis in axes.items()}
    if empty := [name for name, cut in maps.items() if axes[name] is not None and not cut.shards[-1][1]]:
        message = f"with {ranks} ranks some would hold nothing of {shorten(empty, 2)}"
        raise RefusedError(message, remedy="Pass a --tp that is at most the number of key/value heads.")
    buffers = target.buffers()
    return maps, _record({name: cut for name, cut in maps.items() if name not in buffers}, axes)


def _options(config: Any) -> dict[str, Any]:
    section = setting(config, "tensor_parallel")
    return {k: v for k, v in section.items() if k not in _WITHOUT_EFFECT} if isinstance(section, dict) else {}


def _source_maps(target: Target, info: dict[str, Any], ranks: int) -> dict[str, AffineMap]:
    checkpoint, maps, buffers = target.checkpoint, {}, target.buffers()
    for name, tensor in checkpoint.weights.items():
        cut = read_map(info, name, ranks, checkpoint.path)
        cut = cut or (replicated(tensor.shape, ranks) if name in buffers else None)
        if cut is None or cut.shape != tensor.shape:
            raise RefusedError(
                "the source's AutoTP map has no tensor of this name and shape", tensor=name, remedy=_REMEDY
            )
        maps[name] = cut
    return maps


def _source_axis(checkpoint: Checkpoint, name: str, stored: AffineMap) -> int | None:
    """The axis along which DeepSpeed's usual rule gives the source's cut."""
    ranks = len(stored.shards)
    for axis in (None, *(n for n, length in enumerate(stored.shape) if stored.shards[-1][0][n : n + 1] != (length,))):
        if _cut(checkpoint, name, axis, ranks) == stored:
            return axis
    raise RefusedError(
        f"AutoTP's rule for plain linear layers does not give its {ranks} shards, so its cut at another TP is unknown",
        tensor=name,
        remedy=f"Check that the config is this model's. Otherwise keep --tp {ranks}, or pass --tp 1.",
    )


def _planned_axes(target: Target) -> dict[str, int | None]:
    """DeepSpeed follows transformers' tp_plan, which cuts the embedding only if the head is tied to it."""
    checkpoint = target.checkpoint
    model_type = checkpoint.fact("model_type", "to know how AutoTP cuts the model")
    if model_type not in PLANNED or _HEAD not in checkpoint.with_aliases():
        what = f"a {model_type} model" + (f" without {_HEAD}" if model_type in PLANNED else "")
        message = f"how AutoTP cuts {what} is not known; it is for the language models of {', '.join(PLANNED)}"
        raise RefusedError(message, remedy=_REMEDY)
    is_tied = _HEAD in checkpoint.ties or _EMBEDDING in checkpoint.ties
    if is_tied and str(target.request.options.get("transformers")) == "4":
        raise RefusedError("how AutoTP cuts a tied head under transformers 4 is not known", remedy=_REMEDY)
    axes: dict[str, int | None] = {}
    for name in checkpoint.weights:
        found = [axis for pattern, axis in _PLAN.items() if re.fullmatch(pattern, name)]
        if name in (_HEAD, _EMBEDDING):
            found = [0 if is_tied or name == _HEAD else None]
        if not found:
            raise RefusedError("how AutoTP cuts it is not known", tensor=name, remedy=_REMEDY)
        axes[name] = found[0]
    return axes


def _cut(checkpoint: Checkpoint, name: str, axis: int | None, ranks: int) -> AffineMap:
    """Outside the MLP and the head, whole key/value heads are dealt to the ranks wherever they divide the length."""
    shape: Shape = checkpoint.weights[name].shape
    if axis is None:
        return replicated(shape, ranks)
    units = shape[axis]
    if not any(_NOT_BY_HEADS.search(each) for each in (name, *(a for a, o in checkpoint.ties.items() if o == name))):
        heads = dimension(checkpoint.config, "num_key_value_heads")
        heads = heads or checkpoint.fact("num_key_value_heads", "to cut attention as AutoTP does")
        units = units if units % heads else heads
    return along(shape, axis, [count * shape[axis] // max(units, 1) for count in even_sizes(units, ranks)])


def _record(maps: dict[str, AffineMap], axes: dict[str, int | None]) -> dict[str, Any]:
    """What DeepSpeed's converter to the universal form reads."""
    vocabulary = [n for n in maps if axes[n] == 0 and len(maps[n].shape) == 2 and re.search("embed|lm_head", n)]
    return {
        "universal_checkpoint_version": 0.4,
        "parameter_with_row_parallelism_patterns": sorted(pattern_of(name) for name in maps if axes[name] == 1),
        "tp_replicated_parameter_patterns": sorted(pattern_of(name) for name in maps if axes[name] is None),
        "vocabulary_parameter_patterns": sorted(map(pattern_of, vocabulary)),
        "parameter_with_sub_params": [],
        "autotp_unsupported_parameter_patterns": {},
        **({"original_vocab_size": maps[vocabulary[0]].shape[0]} if vocabulary else {}),
        "affine_map": {"version": 1, "params": {pattern_of(name): cut.to_tree() for name, cut in maps.items()}},
    }
