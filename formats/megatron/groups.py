"""How Megatron sorts parameters into optimizer groups."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from ckpttool.adapter import Tensor

from ..codecs.pickles.numpy_values import number
from .names import EMBEDDING, HEAD

GROUP_SETTINGS = ("lr", "weight_decay", "eps", "betas", "momentum")
"""The settings by which two groups would update a parameter differently."""


class Role(IntEnum):
    """In the order of Megatron's groups."""

    DECAYED = 0
    OWN_RATE = 1
    NOT_DECAYED = 2


def role_of_parameter(name: str, tensor: Tensor, args: Mapping[str, Any]) -> Role:
    if name in (EMBEDDING, HEAD) and args.get("decoupled_lr") is not None:
        return Role.OWN_RATE
    if args.get("apply_wd_to_qk_layernorm") and (".q_layernorm." in name or ".k_layernorm." in name):
        return Role.DECAYED
    return Role.NOT_DECAYED if tensor.ndim == 1 else Role.DECAYED


def role_of_group(settings: Mapping[str, Any], position: int) -> Role:
    # The oldest releases have no multipliers, and always the decayed group first.
    if not settings.get("wd_mult", position == 0):
        return Role.NOT_DECAYED
    return Role.OWN_RATE if settings.get("is_decoupled_lr") or settings.get("default_config") is False else Role.DECAYED


def setting_of(settings: Mapping[str, Any], key: str) -> Any:
    """A setting as a number or a list of numbers, which can be compared."""
    value = settings.get(key)
    return [*map(number, value)] if isinstance(value, list | tuple) else number(value)
