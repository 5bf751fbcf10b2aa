"""An adapter's tensors, sorted by the weight of the base model that each belongs to."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

from ...architectures.peft import PREFIX, saved_adapter_name
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.rearrange import unwrapped_names
from ...errors import UnsupportedError
from ...tensors.tensor import Tensor
from .settings import Settings

_PART = re.compile(
    r"(.*)\.(lora_A\.weight|lora_B\.(?:weight|bias)|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(?:\.weight)?"
)
_WRAPPER = re.compile(r"\.(base_layer|token_adapter)(?=\.|$)")


class Parts(NamedTuple):
    modules: dict[tuple[str, int], dict[str, Tensor]]
    """The adapter's own tensors, by their module and by how many other adapters of that module wrap them."""
    shared: dict[str, Tensor]
    """Tensors that are loaded into the base's, and so into any that is tied to it."""
    copies: dict[str, Tensor]
    """Tensors that take the place of the base's under this one name."""
    is_live: bool
    """It has the names of a model in memory, and so may hold all of the base."""


def sort_parts(adapter: Checkpoint, settings: Settings) -> Parts:
    parts = Parts(defaultdict(dict), {}, {}, False)
    tensors, is_live = adapter.with_aliases(), False
    for stored, live in unwrapped_names(tensors).items():
        saved = saved_adapter_name(live)
        name, tensor, is_live = saved.removeprefix(PREFIX), tensors[stored], is_live or saved != live
        if match := _PART.fullmatch(name):
            parts.modules[_WRAPPER.sub("", match[1]), match[1].count(".base_layer")][match[2]] = tensor
        elif re.search(r"\.(lora_|modules_to_save\.|trainable_tokens_delta)", name):
            remedy = "Save the one adapter to merge with PEFT's save_pretrained."
            raise UnsupportedError("it is no part of a LoRA adapter named default", tensor=stored, remedy=remedy)
        elif ".trainable_tokens_original" not in name:
            is_copy = settings.copies(name) and ".original_module." not in name
            plain = _WRAPPER.sub("", name).replace(".original_module.", ".")
            (parts.copies if is_copy else parts.shared)[plain] = tensor
    return parts._replace(is_live=is_live)
