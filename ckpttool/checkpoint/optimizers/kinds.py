"""The kinds of optimizer, and telling which wrote a PyTorch state dict, which does not name its class.

LAMB, Yogi and many others keep Adam's slots and settings and add their own. So a kind is named only when everything
that is stored belongs to it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

Settings = Mapping[str, Any]

MASTER_SLOTS = frozenset(("master", "master_remainder"))
COMMON_SLOTS = MASTER_SLOTS | {"step"}
"""Any kind may have these, and they hold no history of the gradients."""
MOMENTS = ("exp_avg", "exp_avg_sq")
ADAMS = ("adam", "adamw")
_COMMON_SETTINGS = frozenset(
    (
        *("maximize", "foreach", "fused", "capturable", "differentiable"),
        *("step", "extra_steps", "extra_samples", "changed_betas", "base_momentum", "max_momentum"),
    )
)
_SET_BY_SCRIPTS = re.compile(r"(^|_)(lr|wd|weight_decay|name|layer|params?|group|expert|moe|is|config)(_|$)")
_VARIANT_SETTINGS = frozenset(
    (
        *("trust_clip", "trust_coeff", "trust_ratio", "always_adapt", "grad_averaging", "max_coeff", "min_coeff"),
        *("train_mode", "caution", "clip_lambda", "clip_exp", "initial_accumulator", "rank", "precondition_frequency"),
    )
)
"""These change the update, even beside all the switches of PyTorch's own classes."""


class Kind(NamedTuple):
    signature: str
    """The settings that all of its groups have."""
    slots: tuple[str, ...]
    """The slots that exist after any update."""
    optional_slots: str = ""
    torch_class: str = ""
    numbers: Settings = {}  # noqa: RUF012
    """What its update reads besides `lr` and `weight_decay`, with PyTorch's defaults."""
    variants: Settings = {}  # noqa: RUF012
    """Settings that choose a variant of the update, each with its value in a framework that does not store it."""
    flags: Settings | None = None
    """How PyTorch's class is to compute the update, where a group for it can be written."""
    other_settings: str = ""


_BETAS = {"betas": (0.9, 0.999), "eps": 1e-8}
_DECOUPLED = "decoupled_weight_decay"
_EAGER, _UNFUSED = {"capturable": False}, {"fused": None}
# Any Adam runs a loaded group that is fused, but a fused one under a GradScaler crashes on a group that is not.
_FUSED = {**_EAGER, "fused": True}
_ADAM = Kind(
    "betas eps", MOMENTS, "max_exp_avg_sq", "Adam", _BETAS, {}, _FUSED, "bias_correction correct_bias adam_w_mode"
)
KINDS: dict[Any, Kind] = {
    "adam": _ADAM._replace(variants={"amsgrad": False, _DECOUPLED: False}),
    "adamw": _ADAM._replace(torch_class="AdamW", variants={"amsgrad": False, _DECOUPLED: True}),
    "adamax": Kind("betas eps", ("exp_avg", "exp_inf"), "", "Adamax", _BETAS, {}, _EAGER),
    "nadam": Kind(
        "betas eps momentum_decay", MOMENTS, "mu_product", "NAdam", _BETAS, {"momentum_decay": 0.004, _DECOUPLED: False}
    ),
    "radam": _ADAM._replace(torch_class="RAdam", variants={_DECOUPLED: False}, flags=None),
    "sgd": Kind(
        "dampening", (), "momentum_buffer", "SGD", {"momentum": 0.0}, {"dampening": 0, "nesterov": False}, _UNFUSED
    ),
    "adagrad": Kind(
        "lr_decay", ("sum",), "", "Adagrad", {"eps": 1e-10}, {"lr_decay": 0, "initial_accumulator_value": 0}, _UNFUSED
    ),
    "adadelta": Kind("rho eps", ("square_avg", "acc_delta"), "", "Adadelta", {"rho": 0.9, "eps": 1e-6}, {}, _EAGER),
    "rmsprop": Kind(
        "alpha eps",
        ("square_avg",),
        "momentum_buffer grad_avg",
        "RMSprop",
        {"momentum": 0.0, "alpha": 0.99, "eps": 1e-8},
        {"centered": False},
        _EAGER,
    ),
}
"""The kinds whose update is known, so that their state can be checked, converted and trained on."""
_FACTORED = "exp_avg exp_avg_sq exp_avg_sq_row exp_avg_sq_col RMS"
_FACTORED_SETTINGS = "eps clip_threshold decay_rate beta1 scale_parameter warmup_init"
_CANDIDATES = (
    *((name, KINDS[name]) for name in ("nadam", "adamw", "adamax", "adadelta", "rmsprop", "adagrad")),
    ("muon", Kind("ns_steps", ("momentum_buffer",), other_settings="momentum nesterov ns_coefficients eps")),
    ("sgd", KINDS["sgd"]),
    ("adafactor", Kind("beta2_decay", (), "row_var col_var variance", other_settings="eps d")),
    ("adafactor", Kind("relative_step", (), _FACTORED, other_settings=_FACTORED_SETTINGS)),
)
"""What a state dict can be recognised as. The first that fits wins."""
ADAM_LIKE = tuple(name for name, kind in KINDS.items() if kind.slots == MOMENTS)
UPDATE_SETTINGS = (
    "weight_decay",
    "maximize",
    *dict.fromkeys(
        key for kind in KINDS.values() for key in (*kind.numbers, *kind.variants) if key != "initial_accumulator_value"
    ),
)
"""The settings, besides `lr`, that change the update of a parameter with a history."""
DIVISOR_SLOTS = frozenset(("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum", "exp_inf"))
"""The slots that an update divides by."""


def slots_of(kind: Kind) -> set[str]:
    """All the slots that this kind may have."""
    return {*COMMON_SLOTS, *kind.slots, *kind.optional_slots.split()}


def torch_switches(name: str | None) -> dict[str, Any]:
    """What each group of PyTorch's class has besides numbers. `dcp.load` fails if any is absent."""
    if (kind := KINDS.get(name)) is None or kind.flags is None:
        return {}
    return {"maximize": False, "foreach": None, "differentiable": False, **kind.flags, **kind.variants}


def recognise(slots: Set[str], groups: Sequence[Settings]) -> str | None:
    """The kind that has all these slots and settings. Adam is `adamw` unless it says that its decay is not."""
    for name, kind in _CANDIDATES:
        if groups and all(g.keys() >= {*kind.signature.split()} for g in groups) and _explains(kind, slots, groups):
            return _which_adam(groups[0]) if name == "adamw" else name
    return None


def presume(slots: Set[str], groups: Sequence[Settings]) -> str | None:
    """For state that was stored without its settings: Adam's two moments, or a momentum, and nothing else."""
    history, settings = slots - COMMON_SLOTS, {key for group in groups for key in group}
    if not history:
        return None if settings else "adamw"
    # Groups with these keys are complete, and `recognise` rejected them. Muon's can look like SGD's.
    if not settings.isdisjoint(("momentum", "foreach")):
        return None
    name = "adamw" if history >= {*MOMENTS} else "sgd"
    return name if _explains(KINDS[name], slots, groups) else None


def _explains(kind: Kind, slots: Set[str], groups: Sequence[Settings]) -> bool:
    known = {*kind.numbers, *kind.variants, *f"{kind.signature} {kind.other_settings}".split(), *_COMMON_SETTINGS}
    for group in groups:
        others = [str(key) for key in group if key not in known and not _SET_BY_SCRIPTS.search(str(key))]
        # A group of PyTorch's own classes has these switches, and whatever else it has is the script's.
        is_torchs = group.keys() >= {"foreach", "differentiable"} and "ns_steps" not in group
        if others and not (is_torchs and _VARIANT_SETTINGS.isdisjoint(others)):
            return False
    return slots <= slots_of(kind)


def _which_adam(settings: Settings) -> str | None:
    if "foreach" in settings and "amsgrad" not in settings:
        return "radam" if "differentiable" in settings else None
    return "adam" if settings.get("decoupled_weight_decay", settings.get("adam_w_mode")) is False else "adamw"
