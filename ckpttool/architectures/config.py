"""Reading a Hugging Face config, whose keys vary by family and release."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ..model.facts import COUNT, FACTS

SYNONYMS = {key: fact.synonyms for key, fact in FACTS.items() if fact.about == "model" and fact.synonyms}
COUNTS = tuple(key for key, fact in FACTS.items() if fact.about == "model" and fact.type is COUNT)
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embed_in.weight")
_SHARED = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_TIED_BY_DEFAULT = ("gpt2", "t5", "opt", "bert", "bloom", "gemma", "gemma2")


def spellings(key: str) -> tuple[str, ...]:
    return next(((name, *others) for name, others in SYNONYMS.items() if key in (name, *others)), (key,))


def dimension(config: Mapping[str, Any], key: str) -> Any:
    """A config value under any of its spellings, or None."""
    nested = config.get("rope_parameters")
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


def config_ties(config: Mapping[str, Any], names: Collection[str]) -> dict[str, str]:
    """The ties that transformers makes for this config, alias to owner, even if an alias is among `names`."""
    classes = " ".join(map(str, config.get("architectures") or ()))
    ties = (
        dict.fromkeys(_SHARED, "shared.weight")
        if "shared.weight" in names and "ConditionalGeneration" in classes
        else {}
    )
    embeddings = ["shared.weight"] if ties else [name for name in names if name.endswith(_EMBEDDINGS)]
    if len(embeddings) != 1:
        return ties
    if "cls.predictions.bias" in names:
        head = "cls.predictions.decoder.weight"
        ties["cls.predictions.decoder.bias"] = "cls.predictions.bias"
    elif ties or "CausalLM" in classes or "LMHead" in classes or (not classes and "lm_head.weight" in names):
        head = "embed_out.weight" if embeddings[0].endswith("embed_in.weight") else "lm_head.weight"
    else:
        return ties
    # Older releases leave the key out when it is true, so an absent head is the evidence.
    if config.get("tie_word_embeddings", head not in names or config.get("model_type") in _TIED_BY_DEFAULT):
        ties[head] = embeddings[0]
    return ties


def implied_ties(config: Mapping[str, Any], names: Collection[str]) -> dict[str, str]:
    """The tied names that a saved model leaves out."""
    return {alias: owner for alias, owner in config_ties(config, names).items() if alias not in names}
