"""Reading a Hugging Face config, whose keys vary by family and release."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..checkpoint.facts import COUNT, FACTS

SYNONYMS = {key: fact.synonyms for key, fact in FACTS.items() if fact.about == "model" and fact.synonyms}
COUNTS = tuple(key for key, fact in FACTS.items() if fact.about == "model" and fact.type is COUNT)
UNSCALED_ROPE = ("rope_theta", "partial_rotary_factor")
"""The keys of `rope_parameters` that are no part of a scaling. transformers 4 has them at the top of the config."""


def spellings(key: str) -> tuple[str, ...]:
    return next(((name, *others) for name, others in SYNONYMS.items() if key in (name, *others)), (key,))


def dimension(config: Mapping[str, Any], key: str) -> Any:
    """A config value under any of its spellings, or None."""
    nested = config.get("rope_parameters")
    if isinstance(nested, dict) and isinstance(nested.get("full_attention"), dict):
        nested = nested["full_attention"]
    if key == "rope_theta" and isinstance(nested, dict) and key in nested:
        return nested[key]
    value = next((config[name] for name in spellings(key) if config.get(name) is not None), None)
    return int(value) if key in COUNTS and isinstance(value, float) and value.is_integer() else value


def with_facts(config: Mapping[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
    """The facts over the config, replacing a value however the config spells it."""
    merged = {**config, **facts}
    for key, value in facts.items():
        merged.update({name: value for name in spellings(key) if name in config and name not in facts})
    if "rope_theta" in facts and "rope_parameters" not in facts and isinstance(config.get("rope_parameters"), dict):
        merged["rope_parameters"] = {**config["rope_parameters"], "rope_theta": facts["rope_theta"]}
    return merged


def with_dtype(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    result = {key: name if key in ("dtype", "torch_dtype") else value for key, value in config.items()}
    parts = (key for key, value in config.items() if key.endswith("_config") and isinstance(value, dict))
    return result | {key: with_dtype(config[key], name) for key in parts if key != "quantization_config"}
