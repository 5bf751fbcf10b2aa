"""Building a model of transformers from a config, with its built-in code only, and matching its live names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.rearrange import Move
from ...errors import UnsupportedError
from ...tensors.inert import map_tree
from ...tensors.tensor import Tensor, concat
from ...text import shorten
from .task import SUPPLY_MODEL, wrap_errors

_DROPOUT = re.compile(r"dropout|pdrop|layerdrop|drop_path")
# These can name code or weights to fetch.
_FETCHING = re.compile(r"_.*|auto_map|(attn|experts)_implementation|use_pretrained_backbone|backbone")
_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def build_model(stored: Mapping[str, Any]) -> Any:
    """The model, in float32 and with its parameters not initialised."""
    kind, classes = stored.get("model_type"), list(stored.get("architectures") or ())
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        what = f"transformers {transformers.__version__} has no model of the type {kind}"
        raise UnsupportedError(f"{what}, and remote code is never run", remedy=SUPPLY_MODEL)
    values = {
        key: value
        for key, value in _without_remote_keys(map_tree(dict(stored), _float)).items()
        if key not in ("torch_dtype", "dtype")
    }
    with silence_warnings(), wrap_errors(f"building a {kind} model", "Check --config and --assume."):
        config = transformers.CONFIG_MAPPING[kind].from_dict(values)
        for key, _ in dropouts(config):
            if key not in stored:
                setattr(config, key, 0.0)
        config.use_cache = False
        build = getattr(transformers, classes[0], None) if classes else transformers.MODEL_MAPPING[type(config)]
        if not (isinstance(build, type) and issubclass(build, transformers.PreTrainedModel)):
            raise UnsupportedError(f"transformers has no class {classes[0]}", remedy=SUPPLY_MODEL)
        with _without_initialising():
            model = build(config)
        model.tie_weights()
    return model


def dropouts(config: Any) -> list[tuple[str, float]]:
    return [(key, p) for key, p in vars(config).items() if _DROPOUT.search(key) and isinstance(p, float) and p > 0]


def _float(node: Any) -> Any:
    """transformers 5 writes infinity into JSON as an object."""
    is_tagged = isinstance(node, dict) and node.keys() == {"__float__"}
    return float(node["__float__"]) if is_tagged and node["__float__"] in ("Infinity", "-Infinity", "NaN") else node


def _without_remote_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_remote_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _FETCHING.fullmatch(str(key))
    }


@contextmanager
def silence_warnings() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def _without_initialising() -> Any:
    try:
        from transformers.initialization import no_init_weights
    except ImportError:
        from transformers.modeling_utils import no_init_weights
    return no_init_weights()


def live_moves(model: Any, checkpoint: Checkpoint) -> list[Move]:
    """transformers saves some models under other names than they run with, and their fused experts one by one."""
    live, stored = model.state_dict(keep_vars=True), checkpoint.with_aliases()
    spelled = {_normalize_name(name, model): name for name in stored}
    moves, parts = [], defaultdict(list)
    for name, tensor in live.items():
        if name in stored:
            continue
        if _normalize_name(name, model) in spelled:
            moves.append(Move([spelled[_normalize_name(name, model)]], [name]))
            continue
        pieces = sorted(_saved_as(model, {name: tensor.shape}).items(), key=lambda item: int(item[1].min()))
        sources = [spelled.get(_normalize_name(piece, model), "") for piece, _ in pieces]
        if not (pieces and all(sources)):
            continue
        # It may share a saved tensor with others. If not, that stays where it is, and the strict load names it.
        if any(stored[source].shape != piece.shape for source, (_, piece) in zip(sources, pieces, strict=True)):
            parts[sources[0]].append(name)
            continue
        orders = [sorted(range(piece.ndim), key=partial(_stride, piece), reverse=True) for _, piece in pieces]
        joined = torch.cat([piece.permute(order).flatten() for (_, piece), order in zip(pieces, orders, strict=True)])
        if not torch.equal(joined, torch.arange(tensor.numel())):
            raise UnsupportedError("it is saved in an arrangement that is not known", tensor=name, remedy=SUPPLY_MODEL)
        only_renamed = len(pieces) == 1 and orders[0] == sorted(orders[0]) and pieces[0][1].shape == tensor.shape
        moves.append(Move(sources, [name], None if only_renamed else _Fuse(orders, tuple(tensor.shape))))
    for source, names in parts.items():
        moves += _split(model, source, stored[source].shape, {name: live[name].shape for name in names})
    computed = [spelled.get(_normalize_name(name, model)) for name, _ in model.named_buffers() if name not in live]
    return [*moves, *(Move([name], []) for name in computed if name)]


def _split(model: Any, source: str, shape: tuple[int, ...], parts: Mapping[str, Any]) -> list[Move]:
    """The move for live tensors that are saved one below another, if these are."""
    saved = list(_saved_as(model, parts).values())
    if [tuple(positions.shape) for positions in saved] != [shape]:
        return []
    positions, own = saved[0].flatten(), _positions(parts)
    names = sorted(parts, key=lambda name: int((positions == own[name].min()).int().argmax()))
    if not torch.equal(positions, torch.cat([own[name].flatten() for name in names])):
        raise UnsupportedError("it is saved in an arrangement that is not known", tensor=source, remedy=SUPPLY_MODEL)
    return [Move([source], names, lambda tensors: tensors[0].split([parts[name][0] for name in names]))]


def _normalize_name(name: str, model: Any) -> str:
    for old, new in _OLD_NORM_NAMES.items():
        name = name.replace(old, new)
    return name.removeprefix(f"{model.base_model_prefix}.")


def _positions(shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors whose elements are numbered through."""
    sizes = [shape.numel() for shape in shapes.values()]
    numbers = torch.arange(sum(sizes)).split(sizes)
    return {name: own.reshape(shape) for (name, shape), own in zip(shapes.items(), numbers, strict=True)}


def _saved_as(model: Any, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors that some live ones are saved as, each holding the positions of its elements in those."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return {}
    with wrap_errors(f"finding the saved form of {shorten(shapes)}", SUPPLY_MODEL):
        return dict(revert_weight_conversion(model, _positions(shapes)))


def _stride(positions: Any, axis: int) -> int:
    return int(positions.select(axis, -1).min() - positions.min()) // max(positions.shape[axis] - 1, 1)


@dataclass(frozen=True)
class _Fuse:
    orders: list[list[int]]
    shape: tuple[int, ...]

    def __call__(self, pieces: list[Tensor]) -> list[Tensor]:
        flat = [piece.permute(*order).flatten() for piece, order in zip(pieces, self.orders, strict=True)]
        return [concat(flat, 0).reshape(*self.shape)]
