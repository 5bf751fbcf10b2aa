"""Telling which optimizer wrote a PyTorch state dict, which does not name its class.

LAMB, Yogi and many others keep Adam's slots and settings and add their own. So a kind is named only when everything
that is stored belongs to it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

Settings = Mapping[str, Any]

MASTER_SLOTS = frozenset(("master", "master_remainder"))
_ANY_KINDS_SLOTS = MASTER_SLOTS | {"step"}
_ANY_KINDS_SETTINGS = frozenset(
    (
        *("maximize", "foreach", "fused", "capturable", "differentiable"),
        *("step", "extra_steps", "base_momentum", "max_momentum"),
    )
)
_SET_BY_SCRIPTS = re.compile(r"(^|_)(lr|wd|weight_decay|name|layer|params?|group|expert|moe|is|config)(_|$)")
_OF_VARIANTS = frozenset(
    (
        *("trust_clip", "trust_coeff", "trust_ratio", "always_adapt", "grad_averaging", "max_coeff", "min_coeff"),
        *("train_mode", "caution", "clip_lambda", "clip_exp", "initial_accumulator", "rank", "precondition_frequency"),
    )
)
"""These change the update, even beside all the switches of PyTorch's own classes."""


class _Kind(NamedTuple):
    name: str
    slots: str
    signs: str
    """The settings that all of its groups have."""
    settings: str = ""
    """Those that they may have besides."""


_ADAM = _Kind(
    "adamw", "exp_avg exp_avg_sq max_exp_avg_sq", "betas eps", "amsgrad bias_correction correct_bias adam_w_mode"
)
_SGD = _Kind("sgd", "momentum_buffer", "dampening", "momentum nesterov")
_KINDS = (
    _Kind("nadam", "exp_avg exp_avg_sq mu_product", "betas eps momentum_decay"),
    _ADAM,
    _Kind("adamax", "exp_avg exp_inf", "betas eps"),
    _Kind("adadelta", "square_avg acc_delta", "rho eps"),
    _Kind("rmsprop", "square_avg momentum_buffer grad_avg", "alpha eps", "momentum centered"),
    _Kind("adagrad", "sum", "lr_decay", "eps initial_accumulator_value"),
    _Kind("muon", "momentum_buffer", "ns_steps", "momentum nesterov ns_coefficients eps"),
    _SGD,
    _Kind("adafactor", "row_var col_var variance", "beta2_decay", "eps d"),
    _Kind(
        "adafactor",
        "exp_avg exp_avg_sq exp_avg_sq_row exp_avg_sq_col RMS",
        "relative_step",
        "eps clip_threshold decay_rate beta1 scale_parameter warmup_init",
    ),
)


def recognise(slots: Set[str], groups: Sequence[Settings]) -> str | None:
    """The kind that has all these slots and settings. Adam is `adamw` unless it says that its decay is not."""
    for kind in _KINDS:
        if groups and all(group.keys() >= {*kind.signs.split()} for group in groups) and _explains(kind, slots, groups):
            return _which_adam(groups[0]) if kind is _ADAM else kind.name
    return None


def presume(slots: Set[str], groups: Sequence[Settings]) -> str | None:
    """For state that was stored without its settings: Adam's two moments, or a momentum, and nothing else."""
    own, settings = slots - _ANY_KINDS_SLOTS, {key for group in groups for key in group}
    if not own:
        return None if settings else _ADAM.name
    # Groups with these are whole, so `recognise` has had its say. Muon's may be SGD's without the switches.
    if not settings.isdisjoint(("momentum", "foreach")):
        return None
    kind = _ADAM if own >= {"exp_avg", "exp_avg_sq"} else _SGD
    return kind.name if _explains(kind, slots, groups) else None


def foreign_slots(name: str, slots: Set[str]) -> list[str]:
    """The slots that this kind does not keep."""
    name = _ADAM.name if name in ("adam", "radam") else name
    return sorted(
        slots - {slot for kind in _KINDS if kind.name == name for slot in kind.slots.split()} - _ANY_KINDS_SLOTS
    )


def _explains(kind: _Kind, slots: Set[str], groups: Sequence[Settings]) -> bool:
    known = {*kind.signs.split(), *kind.settings.split(), *_ANY_KINDS_SETTINGS}
    for group in groups:
        others = [str(key) for key in group if key not in known and not _SET_BY_SCRIPTS.search(str(key))]
        # A group of PyTorch's own classes has these switches, and whatever else it has is the script's.
        is_torchs = group.keys() >= {"foreach", "differentiable"} and "ns_steps" not in group
        if others and not (is_torchs and _OF_VARIANTS.isdisjoint(others)):
            return False
    return slots <= {*kind.slots.split(), *_ANY_KINDS_SLOTS}


def _which_adam(settings: Settings) -> str | None:
    if "foreach" in settings and "amsgrad" not in settings:
        return "radam" if "differentiable" in settings else None
    return "adam" if settings.get("decoupled_weight_decay", settings.get("adam_w_mode")) is False else "adamw"
