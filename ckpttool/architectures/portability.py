"""A config that means the same to transformers 4 and 5. Version 4 ignores newer keys, and takes its defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..report import Report
from .catalogue import look_up, release_of
from .config import UNSCALED_ROPE

_GLOBAL_THETA = ("rope_theta", "rotary_emb_base", "global_rope_theta", "memory_attention_rope_theta")
_LOCAL_THETA = ("rope_local_base_freq", "local_rope_theta")
_FRACTION = ("partial_rotary_factor", "rotary_pct")
_RENAMED = {"dtype": "torch_dtype", "vision_feature_layer": "vision_feature_layers", "qv_bias": "qkv_bias"}


def portable_config(config: Mapping[str, Any], report: Report) -> dict[str, Any]:
    """With version 4's spelling beside each of version 5's, in nested configs too."""
    result = {
        key: portable_config(value, report) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
    }
    known = look_up(config.get("model_type"))
    old_keys = {key for key, (first, _) in known.keys.items() if first < (5, 0)}
    if known.keys and not old_keys:
        return result
    for new, old in (*_RENAMED.items(), *((key, other) for other, key in known.synonyms.items())):
        if config.get(new) is not None and (old == "torch_dtype" or old in old_keys):
            result.setdefault(old, config[new])
    if hides_untied_head(config):
        result["tie_word_embeddings"] = False
    if "global_attn_every_n_layers" in old_keys and isinstance(kinds := config.get("layer_types"), list):
        period = [*kinds, "full_attention"].index("full_attention", 1)
        result.setdefault("global_attn_every_n_layers", period)
    if isinstance(rope := config.get("rope_parameters"), dict) and not config.get("rope_scaling"):
        for key, value in _flat_rope(rope, old_keys or {"rope_theta"}, report).items():
            if config.get(key) is None:
                result[key] = value
            elif config[key] != value:
                message = f"transformers 4 takes {key} = {config[key]} from the config, and 5 takes {value}"
                report.lose(message, f"Pass --set {key}=VALUE with the value that the model was trained with.")
    return result


def hides_untied_head(config: Mapping[str, Any]) -> bool:
    """Version 5 saves tie_word_embeddings as true for Flan-T5 and mT5. Version 4 would then tie and scale the head."""
    is_mt5 = config.get("model_type") == "mt5" and (release_of(config) or (0, 0)) >= (5, 0)
    return is_mt5 or config.get("scale_decoder_outputs") is False


def _flat_rope(parameters: Mapping[str, Any], old_keys: set[str], report: Report) -> dict[str, Any]:
    by_layer = {kind: own for kind, own in parameters.items() if isinstance(own, dict)}
    rope = by_layer.pop("full_attention", {} if by_layer else parameters)
    flat = {key: rope["rope_theta"] for key in _GLOBAL_THETA if key in old_keys and "rope_theta" in rope}
    fraction = rope.get("partial_rotary_factor")
    flat |= {key: fraction for key in _FRACTION if (key == _FRACTION[0] or key in old_keys) and fraction is not None}
    scaling = {key: value for key, value in rope.items() if key not in UNSCALED_ROPE}
    if "original_max_position_embeddings" in old_keys and scaling.get("rope_type") == "longrope":
        # Version 4's Phi-3 keeps that length beside the scaling, and refuses any further key inside it.
        if length := scaling.pop("original_max_position_embeddings", None):
            flat["original_max_position_embeddings"] = length
        scaling["type"] = scaling.pop("rope_type")
    if scaling not in ({}, {"rope_type": "default"}, {"rope_type": "axial"}):
        flat["rope_scaling"] = scaling
    local_keys = [key for key in _LOCAL_THETA if key in old_keys]
    for kind, own in by_layer.items():
        flat |= dict.fromkeys(local_keys, own.get("rope_theta"))
        is_plain = own.get("rope_type", "default") == "default"
        if (
            kind != "sliding_attention"
            or not is_plain
            or not (local_keys or own.get("rope_theta") == rope.get("rope_theta"))
        ):
            report.lose(f"transformers 4 has no way to express the rope_parameters of {kind}, and would ignore them")
    return flat
