"""What kind of model it is: its experts, the parameters that one token uses, its towers, or the adapter's settings."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..checkpoint.checkpoint import Checkpoint
from .base_model import adapter_settings
from .catalogue import class_with_names, model_classes
from .catalogue.entry import by_template

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_USED = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts")
_SHARED_EXPERTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_ROUTED = re.compile(r"(?<!shared_)(?<![a-z])experts\.")
_LORA_INPUT = re.compile(r"([^.]+)\.lora_(embedding_)?A\b")


def language_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's settings, which a model with several towers nests."""
    inner = (config.get(key) for key in ("text_config", "language_config", "llm_config"))
    return next((part for part in inner if isinstance(part, dict)), config)


def _count(config: Mapping[str, Any], keys: Iterable[str]) -> int | None:
    return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), None)


def _sizes_by_kind(parameters: Mapping[str, int]) -> dict[str, int]:
    """The total size of the tensors that differ only in their numbers, under the last one's name."""
    return {names[-1]: sum(map(parameters.__getitem__, names)) for names in by_template(parameters).values()}


def experts_of(config: Mapping[str, Any], parameters: Mapping[str, int]) -> dict[str, int]:
    """`parameters` are the sizes by name. Empty for a dense model."""
    config = language_config(config)
    count, used = _count(config, _EXPERT_COUNTS), _count(config, _EXPERTS_USED)
    if count is None or count < 2:
        return {}
    found = {"num_local_experts": count, "num_experts_per_tok": used, "shared_experts": _count(config, _SHARED_EXPERTS)}
    routed = sum(size for name, size in _sizes_by_kind(parameters).items() if _ROUTED.search(name))
    if routed and used and used <= count:
        found["active_parameters"] = sum(parameters.values()) - routed * (count - used) // count
    return {key: value for key, value in found.items() if value}


def towers_of(config: Mapping[str, Any], parameters: Mapping[str, int]) -> list[dict[str, Any]]:
    """The models inside this one, such as a vision encoder. Their sizes are known only for a catalogued model."""
    towers = {
        f"{key}.": {"name": key.removesuffix("_config"), "type": part["model_type"], "parameters": None}
        for key, part in config.items()
        if isinstance(part, dict) and part.get("model_type")
    }
    if towers and (model := class_with_names(model_classes(config), parameters)):
        sizes = _sizes_by_kind(parameters)
        live = {name: next((row.live for row in model.loaded_from(name)), name) for name in sizes}
        live |= {name: name for name in sizes if model.tensor(name) is not None}
        for prefix, (path, _, _) in model.parts():
            if path in towers and (size := sum(n for name, n in sizes.items() if live[name].startswith(f"{prefix}."))):
                towers[path]["parameters"] = size + (towers[path]["parameters"] or 0)
    return list(towers.values())


def adapter_of(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """What a PEFT adapter's config says, or what its tensors show where it has none."""
    settings = adapter_settings(checkpoint)
    inputs = {m: t for name, t in checkpoint.weights.items() if "lora_" in name and (m := _LORA_INPUT.search(name))}
    if not (settings or inputs):
        return None
    ranks = sorted({tensor.shape[0] for tensor in inputs.values() if tensor.ndim})
    variant = "DoRA" if settings.get("use_dora") else "rsLoRA" if settings.get("use_rslora") else None
    named = settings.get("target_modules")
    return {
        "kind": variant or str(settings.get("peft_type", "LORA")).replace("LORA", "LoRA"),
        "base": settings.get("base_model_name_or_path"),
        "rank": settings.get("r", ranks[0] if len(ranks) == 1 else None),
        "alpha": settings.get("lora_alpha"),
        "targets": sorted({match[1] for match in inputs} or map(str, named if isinstance(named, list) else [])),
        "modules_to_save": settings.get("modules_to_save") or [],
    }
