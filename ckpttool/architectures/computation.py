"""The settings that change what a model computes, and that no tensor shows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import missing_fact
from .config import UNSCALED_ROPE, dimension
from .families import Family

LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
"""What frameworks with a flag for Llama 3's scaling build in."""


def model_settings(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """The config over its class's defaults, with the rotary settings at the top, as transformers 4 has them."""
    settings, rope = {**family.spec.config.defaults, **config}, config.get("rope_parameters") or {}
    if isinstance(local := rope.get("sliding_attention"), dict):
        settings["local_rope_type"] = local.get("rope_type")
        settings |= {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
    if rope := rope.get("full_attention", rope):
        settings["rope_scaling"] = config.get("rope_scaling") or rope
    return settings | {key: rope[key] for key in UNSCALED_ROPE if key in rope}


def unsupported_settings(config: Mapping[str, Any], family: Family, naming: str) -> dict[str, Any]:
    """The settings that a framework's model of this family cannot have. Rotary scaling is apart."""
    settings = model_settings(config, family)
    usual, further = family.spec.supports, family.namings[naming].supports
    found = {
        key: settings[key]
        for key in (*usual, *further)
        if settings.get(key) not in (None, *usual.get(key, ()), *further.get(key, ()))
    }
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    has_arg = any(arg.key == "sliding_window" for arg in family.namings[naming].args.values())
    if window and not has_arg and window < (dimension(config, "max_position_embeddings") or window + 1):
        found["sliding_window"] = window
    return found


def rope_scaling(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The scaling of rotary frequencies, however the config spells it."""
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind != "default":
        others = ("type", *UNSCALED_ROPE)
        return {key: value for key, value in scaling.items() if key not in others} | {"rope_type": kind}
    if config.get("use_scaled_rope"):
        # Meta's params.json has only this flag, and the factor differs between Llama releases.
        raise missing_fact("rope_scaling", "because use_scaled_rope is set")
    return None
