"""Any optimizer's state as plain float32 Adam moments, for a framework that stores nothing else."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...report import Report
from ...tensors import dtypes
from ...tensors.elementwise import cast
from ...tensors.tensor import Tensor
from ...text import pluralize, shorten
from ..checkpoint import Checkpoint
from ..rearrange import has_shape_of, require_names
from .kinds import ADAMS, MOMENTS
from .state import adam_step, report_epsilon, zero_moments

WEIGHTS_ONLY = "Pass --weights-only if only the weights are wanted."
_PLAIN_ADAM = {"bias_correction": True, "correct_bias": True, "maximize": False}


class Moments(NamedTuple):
    step: int
    slots: dict[str, dict[str, Tensor]]
    """By parameter, then by slot."""


def moment_bound(lowest_beta1: float, highest_beta1: float, beta2: float, step: int | None) -> float:
    """The most that `|exp_avg| / sqrt(exp_avg_sq)` can be after `step` updates, or after any number."""
    if beta2 == 0:
        return math.inf
    ratio, terms = highest_beta1**2 / beta2, step or math.inf
    try:
        total = terms if math.isclose(ratio, 1) else (1 - ratio**terms) / (1 - ratio)
    except OverflowError:
        return math.inf
    return (1 - lowest_beta1) * math.sqrt(total / (1 - beta2))


def has_trained_state(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.nested_state()) or any(
        not slot.startswith("master") and optimizer.step != 0 and optimizer.state[name][slot].numel > 1
        for _, optimizer, name, slot in checkpoint.slots()
    )


def adam_moments(
    checkpoint: Checkpoint, names: Sequence[str], framework: str, fixed: Mapping[str, Any], report: Report
) -> Moments | None:
    """Both moments for each of `names`, or None if the source has none. `fixed` is what the framework builds in."""
    require_names(checkpoint, f"to place them in {framework}'s order")
    weights = checkpoint.with_aliases()
    found: dict[str, dict[str, Tensor]] = {}
    lost = dict.fromkeys(key.rpartition("/")[2] for key in checkpoint.nested_state())
    adams = [optimizer for optimizer in checkpoint.optimizers if optimizer.presumed_kind() in ADAMS]
    steps: set[int] = set()
    for _, optimizer, name, slot in checkpoint.slots():
        tensor = optimizer.state[name][slot]
        if slot in found.get(name, ()):
            lost["those of a second optimizer of the same parameter"] = None
        elif slot in MOMENTS and optimizer in adams and has_shape_of(tensor, weights.get(name, tensor)):
            found.setdefault(name, {})[slot] = tensor
            steps.add(adam_step(optimizer, checkpoint.trainer.step, framework))
        elif not slot.startswith("master") and tensor.numel > 1:
            lost[f"{slot} of {optimizer.kind or 'an unknown optimizer'}"] = None
    if lost:
        report.lose(f"{framework} stores only Adam's two moments, not {shorten(lost)}", WEIGHTS_ONLY)
    if not found:
        return None
    if len(steps) > 1:
        report.lose(
            f"{framework} stores one step count, and the source's optimizers are at steps {shorten(sorted(steps))}"
        )
    chosen = {name: found.get(name) or found.get(checkpoint.ties.get(name, ""), {}) for name in names}
    if bare := [name for name, slots in chosen.items() if len(slots) < len(MOMENTS)]:
        report.lose(
            f"{framework} trains every parameter, and {shorten(bare)} would start with empty moments", WEIGHTS_ONLY
        )
        chosen |= {name: zero_moments(weights[name]) for name in bare}
    if count := sum(tensor.dtype != dtypes.FLOAT32 for slots in chosen.values() for tensor in slots.values()):
        report.add("cast", f"{pluralize(count, 'optimizer tensor')} to float32")
    _report_settings(checkpoint, framework, fixed, report)
    wide = {n: {s: cast(t, dtypes.FLOAT32, f"optim/{n}/{s}") for s, t in slots.items()} for n, slots in chosen.items()}
    return Moments(max(steps), wide)


def _report_settings(checkpoint: Checkpoint, framework: str, fixed: Mapping[str, Any], report: Report) -> None:
    for optimizer in checkpoint.optimizers:
        for group in optimizer.groups:
            for key, value in {**fixed, **_PLAIN_ADAM}.items():
                theirs = group.settings.get(key)
                if theirs is not None and (tuple(theirs) if isinstance(theirs, list) else theirs) != value:
                    report.lose(f"the optimizer's {key} {theirs}: {framework} always trains with {value}", WEIGHTS_ONLY)
        report_epsilon(optimizer, framework, report)
