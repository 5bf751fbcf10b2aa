"""The config.json of a model that comes from a framework with none."""

from __future__ import annotations

import fnmatch
from typing import Any

from ..checkpoint.checkpoint import Checkpoint
from ..errors import UnsupportedError, missing_fact
from ..report import Report
from .computation import rope_scaling
from .config import dimension, spellings
from .families import HF, Family, shipped_families
from .loading import best_fit
from .recognition import dimensions, recognise


def complete_config(checkpoint: Checkpoint, report: Report) -> dict[str, Any]:
    """A config that transformers can build the model from, for a known family in Hugging Face names."""
    config, found = dict(checkpoint.config), recognise(checkpoint)
    if found is None or found.naming != HF or ("architectures" in config and "model_type" in config):
        return config
    family, sizes, names = found.family, dimensions(checkpoint), checkpoint.weights
    config |= {key: True for key, glob in family.spec.config.switches.items() if fnmatch.filter(names, glob)}
    if "model_type" not in config:
        family = _variant_that_loads(checkpoint, config, family)
    if config.setdefault("model_type", family.model_type) != family.model_type:
        return dict(checkpoint.config)
    wanted = family.spec.config
    for key in wanted.needs:
        if key not in sizes and dimension(config, key) is None:
            raise missing_fact(key, "for the model's config.json")
    values = {key: sizes.get(spellings(key)[0], dimension(config, key)) for key in wanted.keys}
    replaced = {*wanted.omit, *(name for key in values for name in spellings(key))}
    config = {key: value for key, value in config.items() if key not in replaced}
    config |= {key: value for key, value in values.items() if value is not None}
    rope_scaling(config)  # Refuses a scaling that is announced but not described.
    head = f"{family.hf_name('head')}.weight"
    config.setdefault("tie_word_embeddings", head not in names or head in checkpoint.ties.values())
    rows, stop = sizes["vocabulary_rows"], wanted.default_eos_token_id
    if "eos_token_id" not in config and (stop is None or stop >= rows):
        # Left out, they would be the class's defaults, which are ordinary words in most vocabularies.
        config |= {"bos_token_id": config.get("bos_token_id"), "eos_token_id": None}
        report.add(
            "note",
            "the source records no end-of-text token (eos_token_id); to add it, pass --config with the original "
            "model's folder",
        )
    config = dict.fromkeys(wanted.null) | config
    config.setdefault("dtype", next(iter(names.values())).dtype.name)
    return {"architectures": [family.spec.class_name], **config, "vocab_size": rows}


def _variant_that_loads(checkpoint: Checkpoint, config: dict[str, Any], family: Family) -> Family:
    """Variants may differ only in which modules have a bias, and transformers ignores one that it has no place for."""
    shapes = {name: tensor.shape for name, tensor in checkpoint.weights.items()}
    config = {**config, **dimensions(checkpoint)}
    alike = [f for f in shipped_families() if f.mappings[HF] == family.mappings[HF] and f is not family]
    for variant in (family, *alike):
        fit = best_fit({**config, "model_type": variant.model_type, "architectures": [variant.spec.class_name]}, shapes)
        if fit is None or not any(name.endswith(".bias") and name[:-4] + "weight" in shapes for name in fit.unexpected):
            return variant
    raise UnsupportedError(
        f"transformers would ignore this model's biases: no variant of {family.model_type} has a place for them all",
        remedy="Pass --to safetensors --names hf for the tensors alone.",
    )
