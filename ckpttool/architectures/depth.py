"""The config of a model whose layers are chosen from another's. Many settings depend on a layer's place."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..report import Report
from .anatomy import language_config
from .catalogue import config_keys
from .config import spellings

_INDICES = re.compile(r"(only|attention|attn|moe|dense)_layers$|_(idxs?|ids|indices|indexes)$")
_PER_LAYER = re.compile(r"layer|block|_types?$|pattern|intermediate_size|heads|window|ratios")
_FIRST_FEW = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
"""How many layers at the start are of another kind."""
_PERIOD = re.compile(r"(_pattern|_interval|_period|_freq|_step|every_n_layers)$")
_OF_ATTENTION = re.compile("window|attention|attn")
_RECURRENT = re.compile("linear|mamba|conv")
_ANY_PLACE = re.compile(r"norm|drop|_eps|size|nextn_predict|mtp|checkpoint|projector|vision|_offset$")
"""Keys that mention layers, but not their places."""


def config_for_layers(config: Mapping[str, Any], layers: Sequence[int], count: int, report: Report) -> dict[str, Any]:
    """A setting under which some layer would compute otherwise in its new place is a loss."""
    if (text := language_config(config)) is not config:
        return {
            key: config_for_layers(text, layers, count, report) if part is text else part
            for key, part in config.items()
        }
    result, moved = dict(config), [(new, old) for new, old in enumerate(layers) if new != old]
    has_types = isinstance(config.get("layer_types"), list)

    def lose(key: str) -> None:
        report.lose(
            f"the config's {key} depends on a layer's place, and cannot describe these layers in their new places",
            "Choose layers that keep its pattern.",
        )

    for key, value in config.items():
        if key in spellings("num_hidden_layers"):
            result[key] = len(layers)
        elif (
            isinstance(value, list)
            and _INDICES.search(key)
            and "token" not in key
            and all(type(n) is int for n in value)
        ):
            result[key] = [new for new, old in enumerate(layers) if old in value]
        elif isinstance(value, list | str) and len(value) == count and _PER_LAYER.search(key):
            if isinstance(value, list):
                result[key] = [value[old] for old in layers]
            elif key.endswith("pattern"):
                result[key] = "".join(value[old] for old in layers)
        elif not value or not isinstance(value, int | list | dict) or _ANY_PLACE.search(key):
            continue
        elif key in (*_FIRST_FEW, "max_window_layers") and isinstance(value, int):
            early = [old < value for old in layers]
            result[key] = sum(early)
            matters = key in _FIRST_FEW or (config.get("use_sliding_window") and not has_types)
            if matters and early != sorted(early, reverse=True):
                lose(key)
        elif type(value) is int and _PERIOD.search(key):
            # The period only fills a list that the config lacks.
            is_listed = (has_types and _OF_ATTENTION.search(key)) or _has_list(config, key, count)
            if not is_listed and any((new - old) % value for new, old in moved):
                lose(key)
        elif ("layer" in key or key == "attention_types") and (moved or len(layers) != count):
            lose(key)
    if has_types and _is_all_recurrent(result["layer_types"]) and not _is_all_recurrent(config["layer_types"]):
        report.lose(
            "only recurrent layers would be left, and transformers cannot run a hybrid model with no attention layer",
            "Keep one of the layers that the config's layer_types calls full_attention.",
        )
    # Gemma 2 alternates its window by a rule that older configs do not state.
    is_implied = (
        config.get("sliding_window") and not has_types and "layer_types" in config_keys(config.get("model_type"))
    )
    if moved and is_implied and not {"sliding_window_pattern", "use_sliding_window"} & config.keys():
        report.lose(
            "the config does not say which layers have a sliding window, and that depends on their places",
            "Save the config again with a recent transformers, which writes layer_types.",
        )
    return result


def _is_all_recurrent(types: Sequence[object]) -> bool:
    return all(_RECURRENT.search(str(kind)) for kind in types)


def _has_list(config: Mapping[str, Any], period: str, count: int) -> bool:
    """As no_rope_layers is to no_rope_layer_interval."""
    listed = config.get(period.replace("_layer_interval", "_layers"))
    return isinstance(listed, list) and len(listed) == count
