"""Configs, compared by what they mean: without bookkeeping, and with one spelling for each setting."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ... import limits
from ...architectures.config import UNSCALED_ROPE, spellings
from ...architectures.portability import portable_config
from ...architectures.wrappers import with_own_class
from ...checkpoint.checkpoint import Checkpoint
from ...report import Report
from ...text import shorten
from . import Outcome, against, is_same

_BOOKKEEPING = frozenset(
    (
        *("transformers_version", "peft_version", "_diffusers_version", "__version__", "_commit_hash"),
        *("_name_or_path", "name_or_path", "_from_model_config", "_attn_implementation_autoset", "is_local"),
        *("local_files_only", "use_cache", "inference_mode"),
    )
)
_SETS = ("target_modules", "exclude_modules", "modules_to_save", "target_parameters")
"""PEFT writes these in any order."""
_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}
_SHOWN_BY_WEIGHTS = ("dtype", "tie_word_embeddings")
_CHOSEN_BY_FRAMEWORK = (*_SHOWN_BY_WEIGHTS, "model_type", "architectures", "vocab_size")


def compare_configs(a: Checkpoint, b: Checkpoint, outcome: Outcome, *, weights_only: bool, any_dtype: bool) -> None:
    """A key that only one side has is a difference only between complete configs: frameworks record just some."""
    if a.config == b.config:
        return
    configs = (with_own_class(side.config, side.shapes()) for side in (a, b))
    ours, theirs = (settings_of(portable_config(config, Report(allow_loss=True))) for config in configs)
    is_whole = all(side.naming is None and "model_type" in side.config for side in (a, b))
    is_whole = is_whole and ("architectures" in ours) == ("architectures" in theirs)
    has_rope = all("rope_parameters.rope_theta" in side for side in (ours, theirs))
    one_sided: dict[str, list[str]] = {"A": [], "B": []}
    for key, x, y in differing_settings(ours, theirs, rounded=not is_whole):
        name, is_shared = key.rpartition(".")[2], x is not None and y is not None
        if (name == "dtype" and any_dtype) or (key in _CHOSEN_BY_FRAMEWORK and a.naming != b.naming):
            continue
        is_switched_off = key == name and (x is False or y is False)
        is_rope = key.startswith("rope_") and ((has_rope and not is_switched_off) or is_whole)
        if is_shared or is_rope or (is_whole and not weights_only and name not in _SHOWN_BY_WEIGHTS):
            outcome.add("config", f"config {key}", against(x, y))
        elif name not in _SHOWN_BY_WEIGHTS:
            one_sided["A" if y is None else "B"].append(key)
    for label, keys in one_sided.items():
        if keys:
            what = f"the config's {shorten(keys)}" if ours and theirs else "the config"
            outcome.not_compared.append(f"{what}, which only {label} records")


def differing_settings(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], *, rounded: bool = False
) -> Iterator[tuple[str, Any, Any]]:
    for key in {**ours, **theirs}:
        x, y = (side.get(key, _implied_default(side, key)) for side in (ours, theirs))
        if not is_same(x, y, rounded=rounded):
            yield key, x, y


def _implied_default(settings: Mapping[str, Any], key: str) -> Any:
    """What older releases of transformers leave out, and newer ones write."""
    prefix = key[: key.rfind(".") + 1]
    heads, width = (settings.get(prefix + name) for name in ("num_attention_heads", "hidden_size"))
    if not (isinstance(heads, int) and isinstance(width, int) and heads):
        return None
    return {"num_key_value_heads": heads, "head_dim": width // heads}.get(key.removeprefix(prefix))


def settings_of(config: Mapping[str, Any], depth: int = 0, *, is_rope: bool = False) -> dict[str, Any]:
    """Every value that is set, by its dotted key."""
    limits.check(depth, limits.NESTING, "the depth of a config")
    given = {str(key): value for key, value in config.items() if value is not None and key not in _BOOKKEEPING}
    settings: dict[str, Any] = {}
    for key, value in (given if is_rope else _with_one_rope(given)).items():
        name = {"torch_dtype": "dtype"}.get(key) or spellings(key)[0]
        name = name if given.get(name, value) == value else key
        if isinstance(value, dict):
            nested = settings_of(value, depth + 1, is_rope=is_rope or name.startswith("rope_"))
            settings |= {f"{name}.{inner}": entry for inner, entry in nested.items()}
        elif name in _SETS and isinstance(value, list):
            settings[name] = sorted(value, key=str)
        elif name.startswith(("hidden_act", "activation")) and isinstance(value, str):
            settings[name] = _ACTIVATIONS.get(value, value)
        else:
            settings[name] = value
    return settings


def _with_one_rope(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4's keys as 5's `rope_parameters`. Where a config's two spellings disagree, both stay."""
    scaling, rope = config.get("rope_scaling", {}), config.get("rope_parameters", {})
    if not (isinstance(scaling, dict) and isinstance(rope, dict)):
        return config
    moved = {key: config[key] for key in UNSCALED_ROPE if key in config}
    old, new = ({"rope_type" if key == "type" else key: v for key, v in d.items()} for d in (scaling | moved, rope))
    rest = {key: value for key, value in config.items() if key not in (*moved, "rope_scaling", "rope_parameters")}
    rest["rope_scaling"] = {key: value for key, value in old.items() if new.get(key, value) != value}
    return {**rest, "rope_parameters": {key: value for key, value in (old | new).items() if value != "default"}}
