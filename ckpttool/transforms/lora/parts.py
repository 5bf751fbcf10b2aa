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
_NAMED = re.compile(r"\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_\w+)\.([^.]+)")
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
    adapters = {match[2] for match in map(_NAMED.search, tensors) if match} - {"weight", "bias"}
    names = unwrapped_names(tensors)
    # A script's own module, such as Lightning's, holds PEFT's model as an attribute.
    holders = {name.partition(PREFIX)[0] if PREFIX in name else "" for name in names.values()}
    holder = holders.pop() if len(holders) == 1 else ""
    for stored, live in ((stored, name.removeprefix(holder)) for stored, name in names.items()):
        # The only adapter of a live model is the one to merge, whatever its name.
        saved = saved_adapter_name(_as_default(live, *adapters) if len(adapters) == 1 else live)
        name, tensor, is_live = saved.removeprefix(PREFIX), tensors[stored], is_live or saved != live
        if match := _PART.fullmatch(name):
            parts.modules[_WRAPPER.sub("", match[1]), match[1].count(".base_layer")][match[2]] = tensor
        elif re.search(r"\.(lora_|modules_to_save\.|trainable_tokens_delta)", name):
            remedy = "Save the one adapter to merge with PEFT's save_pretrained."
            raise UnsupportedError(
                "it is no part of the one LoRA adapter that can be merged", tensor=stored, remedy=remedy
            )
        elif ".trainable_tokens_original" not in name:
            is_copy = settings.copies(name) and ".original_module." not in name
            plain = _WRAPPER.sub("", name).replace(".original_module.", ".")
            (parts.copies if is_copy else parts.shared)[plain] = tensor
    return parts._replace(is_live=is_live)


def _as_default(name: str, adapter: str) -> str:
    return _NAMED.sub(lambda match: f".{match[1]}.default" if match[2] == adapter else match[0], name)
