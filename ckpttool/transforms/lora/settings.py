"""A LoRA adapter's config. A switch that is not known here may change what the adapter computes, and is refused."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from ... import faults
from ...errors import UnsupportedError

_NO_EFFECT = (
    *("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "eva_config", "init_lora_weights"),
    # The tensors show what these chose.
    *("layers_pattern", "bias", "lora_bias"),
    *("unsloth_fixed", "modules_to_tie", "target_modules_to_tie"),
)
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""PiSSA, OLoRA, LoftQ and others change the base's weights as they start."""
_Rank = Annotated[int, msgspec.Meta(gt=0)]


class Settings(msgspec.Struct, frozen=True):
    r: _Rank
    lora_alpha: float
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    modules_to_save: list[str] = []
    target_parameters: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    task_type: str = ""
    target_modules: list[str] | str = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int | None = None

    def must_adapt(self, module: str) -> bool:
        """False also where the config narrows its targets."""
        targets = self.target_modules if isinstance(self.target_modules, list) else []
        is_narrowed = self.exclude_modules or self.layers_to_transform is not None
        return not is_narrowed and f".{module}".endswith(tuple(f".{target}" for target in targets))

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scaling(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def copies(self, name: str) -> bool:
        """Whether the tensor is in a module of which the adapter trains a copy."""
        return any(name.endswith(tuple(self.modules_to_save), 0, dot.start()) for dot in re.finditer(r"\.", name))

    def tokens(self, module: str) -> list[int]:
        indices = self.trainable_token_indices
        return (
            next((indices[key] for key in indices if module.endswith(key)), [])
            if isinstance(indices, dict)
            else indices
        )


def _by_pattern(values: Mapping[str, float], module: str, default: float) -> float:
    """The first key that matches wins, not the longest."""
    return next((value for key, value in values.items() if re.match(rf"(.*\.)?({key})$", module)), default)


def parse_settings(stored: Mapping[str, Any], file: str) -> Settings:
    def refuse(key: str, remedy: str = "Merge it with PEFT.") -> UnsupportedError:
        message = f"the adapter has {key} = {stored.get(key)!r:.80}, and ckpttool cannot merge such an adapter"
        return UnsupportedError(message, file=file, remedy=remedy)

    if stored.get("peft_type") != "LORA":
        raise refuse("peft_type")
    if stored.get("init_lora_weights", True) not in _LEAVE_THE_BASE:
        remedy = "It belongs to a changed base. Merge it with PEFT, or save it as a plain LoRA adapter there."
        raise refuse("init_lora_weights", remedy)
    for key, value in stored.items():
        if key not in (*Settings.__struct_fields__, *_NO_EFFECT) and value not in (None, False, {}, []):
            raise refuse(key)
    try:
        settings = msgspec.convert({key: value for key, value in stored.items() if value is not None}, Settings)
        for key in (*settings.rank_pattern, *settings.alpha_pattern):
            re.compile(rf"(.*\.)?({key})$")
    except (msgspec.ValidationError, re.error) as error:
        raise faults.MALFORMED.error(f"the adapter's config is not valid: {error}", file=file) from None
    return settings
