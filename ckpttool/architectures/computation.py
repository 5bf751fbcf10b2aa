"""The settings that change what a model computes, and that no tensor shows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import missing_fact
from .config import dimension

TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate", "gelu_python_tanh")
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
"""What frameworks with a flag for Llama 3's scaling build in."""
_USUAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "activation_function": TANH_GELU,
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "partial_rotary_factor": (1,),
}


def unusual_settings(config: Mapping[str, Any], **accepted: tuple[Any, ...]) -> dict[str, Any]:
    """Where the model departs from plain GPT-2 or Llama, or from the `accepted` values. Rotary scaling is apart."""
    settings = {**config, **(config.get("rope_parameters") or {})}
    found = {
        key: settings[key] for key, values in (_USUAL | accepted).items() if settings.get(key) not in (None, *values)
    }
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if window and window < (dimension(config, "max_position_embeddings") or window + 1):
        found["sliding_window"] = window
    return found


def rope_scaling(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The scaling of rotary frequencies, however the config spells it."""
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind != "default":
        return {key: scaling[key] for key in ("factor", *LLAMA3_ROPE) if key in scaling} | {"rope_type": kind}
    if config.get("use_scaled_rope"):
        # Meta's params.json has only this flag, and the factor differs between Llama releases.
        raise missing_fact("rope_scaling", "because use_scaled_rope is set")
    return None
