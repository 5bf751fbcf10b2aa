"""The scaling of rotary frequencies, which GGUF keeps partly in keys and partly in small tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.architectures import LLAMA3_ROPE, rope_scaling

TENSORS = FREQUENCIES, _LONG, _SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
WIDTH, ATTENTION = "rope.dimension_count", "rope.scaling.attn_factor"
_TYPE, _FACTOR, _LENGTH = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"
_ORIGINAL = "original_max_position_embeddings"
_USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "finetuned": True}
Factors = Mapping[str, Sequence[float]]


def to_gguf(settings: Mapping[str, Any], kinds: Mapping[str, object]) -> tuple[dict[str, Any], Factors, list[str]]:
    """The keys, the tensors, and the settings that neither can express."""
    width = int(settings["head_dim"] * (settings.get("partial_rotary_factor") or 1))
    keys: dict[str, Any] = {WIDTH: width}
    if (scaling := rope_scaling(settings)) is None:
        return keys, {}, []
    kind = scaling.pop("rope_type")
    if (kind := "longrope" if kind == "su" else kind) not in kinds:
        return keys, {}, [f"rope_type={kind}"]
    longest, tensors = settings["max_position_embeddings"], dict[str, Sequence[float]]()
    stated, factor = scaling.pop(_ORIGINAL, None), scaling.pop("factor", None)
    original = settings.get(_ORIGINAL) or stated or longest
    factor = float(factor or longest / original)
    if kind == "llama3":
        low, high = scaling.pop("low_freq_factor"), scaling.pop("high_freq_factor")
        turns = (original / (2 * math.pi * settings["rope_theta"] ** (n / width)) for n in range(0, width, 2))
        kept = (min(max((count - low) / (high - low), 0), 1) if high != low else float(count > low) for count in turns)
        tensors[FREQUENCIES] = [1 / ((1 - share) / factor + share) for share in kept]
    elif kind == "longrope":
        tensors = {_LONG: scaling.pop("long_factor"), _SHORT: scaling.pop("short_factor")}
        if any(len(factors) != width // 2 for factors in tensors.values()):
            return keys, {}, [f"other than {width // 2} LongRoPE factors"]
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        keys |= {_LENGTH: original, ATTENTION: float(scaling.pop("attention_factor", None) or usual)}
    else:
        keys |= {_TYPE: kind, _FACTOR: factor, **({_LENGTH: original} if kind == "yarn" else {})}
    return keys, tensors, [f"{k}={v} in its {kind}" for k, v in scaling.items() if v not in (None, _USUAL_YARN.get(k))]


def from_gguf(keys: Mapping[str, Any], tensors: Factors, head_dim: int) -> dict[str, Any]:
    """The likely config. `to_gguf` shows whether it is right."""
    config: dict[str, Any] = {}
    if keys.get(WIDTH, head_dim) != head_dim:
        config["partial_rotary_factor"] = keys[WIDTH] / head_dim
    if _LONG in tensors:
        config[_ORIGINAL] = keys[_LENGTH]
        config["rope_scaling"] = {"type": "longrope", "long_factor": tensors[_LONG], "short_factor": tensors[_SHORT]}
    elif FREQUENCIES in tensors:
        config["rope_scaling"] = {"rope_type": "llama3", "factor": max(tensors[FREQUENCIES]), **LLAMA3_ROPE}
    elif keys.get(_TYPE, "none") != "none":
        config["rope_scaling"] = {"rope_type": keys[_TYPE], "factor": keys[_FACTOR]}
        config["rope_scaling"] |= {_ORIGINAL: keys[_LENGTH]} if keys[_TYPE] == "yarn" else {}
    return config


def is_idle(key: str, keys: Mapping[str, Any]) -> bool:
    """Whether a key has no effect in a file whose other keys are these."""
    return key == _LENGTH or (key == _TYPE and ATTENTION in keys)
