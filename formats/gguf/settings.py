"""A model's config as the keys below its architecture's name, and back. The family files say which keys those are."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpttool.adapter import Checkpoint, missing_fact
from ckpttool.architectures import (
    Family,
    dimension,
    dimensions,
    evaluate,
    holds,
    model_classes,
    model_settings,
    unsupported_settings,
)

from . import NAMING, rotary

ARCHITECTURE = "general.architecture"
CONFIG = "ckpttool.config"
"""The source's config.json, which says more than llama.cpp's keys. It counts only while it agrees with them."""
_REAL = ("epsilon", "freq_base", "freq_base_swa", "softcapping")


class Settings(NamedTuple):
    keys: dict[str, Any]
    factors: rotary.Factors
    inexpressible: list[str]


def _with_defaults(checkpoint: Checkpoint, family: Family) -> dict[str, Any]:
    """A config.json may leave out what its class has by default."""
    naming, config = family.namings[NAMING], checkpoint.config
    settings = {**model_settings(config, family), **dimensions(checkpoint)}
    wanted = {"sliding_window", "use_sliding_window", *naming.implied, *(str(arg.key) for arg in naming.args.values())}
    settings |= {key: value for key in wanted - settings.keys() if (value := dimension(config, key)) is not None}
    for model in model_classes(config)[:1]:
        defaults = {key: model.setting(key) for key in wanted - settings.keys()}
        settings |= {key: value for key, value in defaults.items() if isinstance(value, int | float)}
        if (
            "rope_theta" in wanted - settings.keys()
            and type(base := model.setting("rope_parameters.rope_theta")) is float
        ):
            settings["rope_theta"] = base
    return settings


def to_gguf(checkpoint: Checkpoint, family: Family) -> Settings:
    naming, settings = family.namings[NAMING], _with_defaults(checkpoint, family)
    keys: dict[str, Any] = {}
    for name, arg in naming.args.items():
        value = settings.get(str(arg.key))
        if value is None and not arg.null and (arg.key not in settings or arg.unset is None):
            raise missing_fact(str(arg.key), f"for GGUF's {name}")
        keys |= dict.fromkeys([name, *arg.also], (float if name.endswith(_REAL) else int)(value or 0))
    lost = [f"{key}={value}" for key, value in unsupported_settings(settings, family, NAMING).items()]
    lost += [
        f"{k}={settings.get(k)}" for k, how in naming.implied.items() if settings.get(k) != evaluate(how, settings)
    ]
    unmet = (each for each in naming.requires.values() if not holds(each.that, settings))
    lost += [each.otherwise.format_map(settings) for each in unmet]
    if period := naming.window_period:
        full = [kind == "full_attention" for kind in settings.get("layer_types") or ()]
        usual = [number % period == period - 1 for number in range(len(full))]
        if full != usual or (not full and settings.get("sliding_window_pattern", period) != period):
            lost.append(f"full attention in other layers than the last of every {period}")
    if "rope_theta" not in (arg.key for arg in naming.args.values()):
        return Settings(keys, {}, lost)
    rope, factors, others = rotary.to_gguf(settings, naming.scalings)
    return Settings(keys | rope, factors, lost + others)


def from_gguf(keys: Mapping[str, Any], factors: rotary.Factors, family: Family) -> dict[str, Any]:
    """The likely config. `disagreement` shows whether it is right."""
    naming = family.namings[NAMING]
    stored = {str(arg.key): keys.get(name, arg.unset) for name, arg in naming.args.items()}
    config = {key: shortest(value) for key, value in stored.items() if value}
    config |= {str(arg.key): None for arg in naming.args.values() if arg.null and arg.key not in config}
    if "rope_theta" in config:
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
        config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
        config |= rotary.from_gguf({key: shortest(v) for key, v in keys.items()}, factors, config["head_dim"])
    return {
        "model_type": family.model_type,
        **config,
        **{k: evaluate(how, config) for k, how in naming.implied.items()},
    }


def shortest(value: Any) -> Any:
    """A float32 as the decimal that it was probably made from."""
    return float(f"{value:.7g}") if type(value) is float else value


def disagreement(expected: Settings, keys: Mapping[str, Any], factors: rotary.Factors, family: Family) -> str | None:
    """Something in the file that a config does not account for."""
    neutral = {**family.namings[NAMING].neutral_args, **expected.keys}
    for key, value in keys.items():
        is_idle = key not in expected.keys and rotary.is_idle(key, keys)
        if not (is_idle or _agree(value, neutral.get(key))):
            return f"{key}={value}"
    if absent := [key for key in expected.keys if key.startswith("rope.scaling") and key not in keys]:
        return f"no {absent[0]}"
    for name in {*factors, *expected.factors}:
        ours, theirs = expected.factors.get(name, ()), factors.get(name, ())
        if len(ours) != len(theirs) or not all(map(_agree, ours, theirs)):
            return name
    return None


def _agree(one: Any, other: Any) -> bool:
    are_numbers = isinstance(one, int | float) and isinstance(other, int | float)
    return math.isclose(one, other, rel_tol=1e-5) if are_numbers and float in (type(one), type(other)) else one == other
