"""Changing a key of the model's config, and untying its head."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from ...architectures.catalogue import config_keys
from ...architectures.config import UNSCALED_ROPE, dimension, spellings, with_facts
from ...architectures.families import HF
from ...architectures.loading import best_fit
from ...architectures.order import order_to_write
from ...architectures.recognition import contradictions, dimensions, recognise
from ...architectures.side_files import GENERATION_CONFIG
from ...architectures.ties import config_ties
from ...architectures.translation import translate
from ...checkpoint.checkpoint import Checkpoint, Group, Optimizer
from ...checkpoint.facts import NAMES
from ...errors import RefusedError, UsageError, suggestion
from ...report import Report
from ...tensors.build import from_bytes
from ...tensors.tree_json import parse
from ...text import shorten
from . import ModelEdit
from .settings import Edited

TIE = "tie_word_embeddings"
_OTHER_FLAGS = {
    "vocab_size": "--resize-vocab",
    "num_hidden_layers": "--layers",
    **dict.fromkeys(("dtype", "torch_dtype"), "--dtype"),
    "quantization_config": "--quantize or --dequantize",
}
_HEAD = re.compile(r"(^|\.)(lm_head|output|output_layer|embed_out)\.weight$")


def with_config_key(checkpoint: Checkpoint, key: str, value: Any, report: Report) -> Edited:
    """A key with dots names a nested one, as `text_config.rope_theta` does."""
    last = key.rpartition(".")[2]
    if flag := _OTHER_FLAGS.get(NAMES.get(last, last)):
        raise RefusedError(f"{key} cannot be set: the tensors would contradict it", remedy=f"Pass {flag}.")
    if last == TIE:
        return _with_tie(checkpoint, value, report)
    config, old = _changed(checkpoint.config, key.split("."), value)
    result = replace(checkpoint, config=config, is_edited=True)
    known = set(_objections(checkpoint))
    if new := [message for message in _objections(result) if message not in known]:
        raise RefusedError(f"{key} cannot be set: {new[0]}", file=checkpoint.path, remedy="Leave it out.")
    # generate() takes the special tokens from here, and not from config.json.
    stored = result.files.get(GENERATION_CONFIG)
    if stored is not None and key in (settings := parse(stored.tobytes().decode())):
        text = json.dumps({**settings, key: value}, indent=2) + "\n"
        result.files = result.files | {GENERATION_CONFIG: from_bytes(text.encode())}
        return Edited(result, old, f"in {GENERATION_CONFIG} too")
    return Edited(result, old)


def _changed(config: Mapping[str, Any], path: list[str], value: Any) -> tuple[dict[str, Any], Any]:
    key, *rest = path
    if rest and isinstance(config.get(key), dict):
        inner, old = _changed(config[key], rest, value)
        return {**config, key: inner}, old
    key = next((name for name in spellings(key) if name in config), key)
    rope, old = config.get("rope_parameters"), dimension(config, key)
    if isinstance(rope, dict) and key in ("rope_theta", "rope_scaling", *rope) and not rest:
        if kinds := [name for name, part in rope.items() if isinstance(part, dict)]:
            remedy = f"Name one, as in --set rope_parameters.{kinds[0]}.rope_theta=VALUE."
            raise UsageError(f"this model has rotary settings for each of {shorten(kinds)}", remedy=remedy)
        kept = {name: rope[name] for name in UNSCALED_ROPE if name in rope}
        new = {**kept, **(value or {"rope_type": "default"})} if key == "rope_scaling" else {**rope, key: value}
        old = {name: rope[name] for name in rope if name not in kept} if key == "rope_scaling" else rope.get(key, old)
        return {**config, **({key: value} if key in config else {}), "rope_parameters": new}, old
    keys = {*config, *config_keys(config.get("model_type"))}
    # transformers knows each rotary key by several spellings, and an unknown model may have any fact of the table.
    is_rotary = key.startswith("rope_") and any(name.startswith("rope_") for name in keys)
    if rest or not (key in keys or (key in NAMES and (is_rotary or not config_keys(config.get("model_type"))))):
        inside = [name for name, part in config.items() if isinstance(part, dict) and key in part]
        hint = f"Did you mean {inside[0]}.{key}?" if inside else suggestion(key, {*keys, *NAMES, "betas"} - {key})
        message = f"--set {'.'.join(path)} is neither a value of a run nor a key of this model's config"
        raise UsageError(message, remedy=f"{hint} If the files lack the config, pass --config.".lstrip())
    value = float(value) if type(old) is float and type(value) is int else value
    types = {type(old), type(value)} - {type(None)}
    if len(types) > 1 and types not in ({int, float}, {int, list}):
        raise UsageError(f"{key} is {old!r:.60}, so it cannot be {value!r:.60}", remedy="Check --set.")
    return with_facts(config, {key: value}), old


def _objections(checkpoint: Checkpoint) -> list[str]:
    found = [message for _, message in contradictions(checkpoint)]
    if checkpoint.naming is not None and not found:
        # Padding rows do as well as tokens here.
        config = {
            "vocab_size": recognise(checkpoint) and dimensions(checkpoint)["vocabulary_rows"],
            **checkpoint.config,
        }
        checkpoint = translate(
            replace(checkpoint, optimizers=[], config=config), HF, Report(allow_loss=True), strict=False
        )
    fit = best_fit(checkpoint.config, checkpoint.shapes())
    return [*found, *([str(fit)] if fit and fit.faults else [])]


def _with_tie(checkpoint: Checkpoint, value: Any, report: Report) -> Edited:
    if not isinstance(value, bool):
        raise UsageError(f"{TIE} must be true or false, not {json.dumps(value)}", remedy="Check --set.")
    is_untied = checkpoint.config.get(TIE) is False and not any(map(_HEAD.search, checkpoint.ties))
    if value:
        # Other weights may be tied, as an encoder's and a decoder's embeddings are.
        if is_untied or not checkpoint.ties:
            message = f"{TIE} cannot be set: the head is a tensor of its own, and would be lost"
            raise RefusedError(message, remedy=f"If it equals the embedding, pass --assume {TIE}=true.")
        return Edited(checkpoint, True)
    if is_untied:
        return Edited(checkpoint, False)
    effects = "so the head is a copy of the embedding" + ", in any optimizer state too" * bool(checkpoint.optimizers)
    untied = _Untie().apply(checkpoint, report)
    return Edited(untied, True, effects if untied.ties != checkpoint.ties else "so the stored head is used")


@dataclass(frozen=True)
class _Untie(ModelEdit):
    def edit(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        old, ties = checkpoint.config, checkpoint.ties
        if old.get("is_encoder_decoder"):
            report.lose("an encoder-decoder may scale its output only while it is tied, and so compute other results")
        config = {k: {**v, TIE: False} if isinstance(v, dict) and TIE in v else v for k, v in old.items()} | {
            TIE: False
        }
        names = checkpoint.with_aliases()
        before, after = ({frozenset(pair) for pair in config_ties(c, names).items()} for c in (old, config))
        pairs = {alias: owner for alias, owner in ties.items() if frozenset((alias, owner)) in before - after}
        pairs = pairs or {alias: owner for alias, owner in ties.items() if _HEAD.search(alias) or _HEAD.search(owner)}
        if not (pairs or any(pair <= checkpoint.weights.keys() for pair in before - after)):
            message = f"{TIE} cannot be set: no tensor is known to be a tied head"
            raise RefusedError(message, file=checkpoint.path, remedy="Pass --config with the model's config.json.")
        result = replace(
            checkpoint,
            weights=checkpoint.weights | {alias: copy(names[owner]) for alias, owner in pairs.items()},
            ties={alias: owner for alias, owner in ties.items() if alias not in pairs},
            config=config,
        )
        if pairs:
            result.optimizers = [_with_copies(optimizer, pairs, result, report) for optimizer in checkpoint.optimizers]
        return result


def _with_copies(optimizer: Optimizer, pairs: Mapping[str, str], untied: Checkpoint, report: Report) -> Optimizer:
    """Each copy joins its owner's group, at its place among the model's parameters."""
    state, groups = dict(optimizer.state), [Group(list(params), own) for params, own in optimizer.groups]
    order = order_to_write(untied, [[*params, *pairs] for params, _ in groups])
    places = {name: place for place, name in enumerate(order)}
    for alias, owner in pairs.items():
        if owner in state:
            state[alias] = {slot: copy(value) for slot, value in state[owner].items()}
        for params in (params for params, _ in groups if owner in params):
            if alias not in places:
                report.add("assumed", f"{alias} is the last of the model's parameters, and so of its group")
            earlier = (n for n, name in enumerate(params, 1) if places.get(name, -1) < places.get(alias, math.inf))
            params.insert(max(earlier, default=0), alias)
    return replace(optimizer, state=state, groups=groups)
