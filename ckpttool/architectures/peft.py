"""PEFT's adapters: which of the saved tensors were trained, and the names that they have in memory."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..checkpoint.checkpoint import Checkpoint
from ..errors import RefusedError
from .base_model import ADAPTER_CONFIG, adapter_settings

PREFIX = "base_model.model."
COPIES = ("base_layer", "original_module", "modules_to_save")
"""The parts that have the children of the module which they stand in for."""
PARTS = (
    *COPIES,
    *("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector", "ia3_l", "token_adapter"),
)
"""What PEFT puts inside a module that it wraps, in order."""
_OWN = re.compile(r"\.(lora_(A|B|embedding_A|embedding_B|magnitude_vector)|ia3_l|trainable_tokens_delta)(?=\.|$)")
_SECOND_COPY = re.compile(r"\.(original_module|modules_to_save)\.")


def saved_adapter_name(name: str) -> str:
    """PEFT saves a parameter without the name of its adapter."""
    if _OWN.search(name) or ".modules_to_save." in name:
        return re.sub(r"(?<=magnitude_vector)\.default\.weight|(\.modules_to_save)?\.default\b", "", name)
    return name


def has_lora(names: Iterable[str]) -> bool:
    return any(".lora_" in name for name in names)


def is_adapter_alone(names: Collection[str]) -> bool:
    """Whether these saved or live names are an adapter's, without the layers that it wraps. Embeddings may be there."""
    wrapped = (name for name in names if name.endswith("base_layer.weight"))
    has_base = any("embed" not in name and "head" not in name for name in wrapped)
    return not has_base and all(name.startswith(PREFIX) for name in names) and any(map(_OWN.search, names))


def live_adapter_names(checkpoint: Checkpoint) -> dict[str, str]:
    """A saved adapter's names as `state_dict()` has them, which is how FSDP and DeepSpeed store it."""
    settings, live = adapter_settings(checkpoint), {}
    # A head that is tied to a trained copy is saved as if it were the base's.
    unchanged = () if settings.get("ensure_weight_tying") else untrained_in_adapter(checkpoint)
    for name in checkpoint.with_aliases():
        if (found := name if name in unchanged else _trained_name(name, settings)) is None:
            message = f"{ADAPTER_CONFIG} does not show the name that it has in the live model"
            raise RefusedError(message, tensor=name, remedy="Write it for Trainer without FSDP or DeepSpeed.")
        live[name] = found
    return live


def untrained_in_adapter(checkpoint: Checkpoint) -> set[str]:
    """What PEFT saves with an adapter but does not train, such as resized embeddings."""
    settings = adapter_settings(checkpoint)
    if settings.get("peft_type") not in ("LORA", "IA3"):
        return set()
    saved = (name for name in checkpoint.with_aliases() if name.startswith(PREFIX) and saved_adapter_name(name) == name)
    return {name for name in saved if _trained_name(name, settings) is None}


def _trained_name(name: str, settings: Mapping[str, Any]) -> str | None:
    if _OWN.search(name):
        return _OWN.sub(r"\g<0>.default", name) + (".weight" if name.endswith("magnitude_vector") else "")
    if _SECOND_COPY.search(name):
        return None
    listed = settings.get("modules_to_save")
    copied = tuple(map(str, listed)) if isinstance(listed, list) else ()
    for dot in re.finditer(r"\.", name):
        if dot.start() > len(PREFIX) and name.endswith(copied, 0, dot.start()):
            return f"{name[: dot.start()]}.modules_to_save.default{name[dot.start() :]}"
    bias = str(settings.get("bias"))
    is_trained = "bias" in name if bias == "all" else bias == "lora_only" and name.endswith(".base_layer.bias")
    return name if is_trained else None
