"""Adam's moments average the same gradients, so by Cauchy-Schwarz the second one bounds the first."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ...checkpoint.checkpoint import Optimizer
from ...checkpoint.optimizers.adam import moment_bound
from ...checkpoint.optimizers.kinds import ADAM_LIKE, KINDS, presume, slots_of

SLOTS = {slot for name in ADAM_LIKE for slot in slots_of(KINDS[name])}
"""An entry with any other slot belongs to an optimizer that only resembles Adam."""
_LOOSEST_USUAL_BETAS = 0.8, 0.999


class Limit(NamedTuple):
    """`|exp_avg| <= factor * sqrt(exp_avg_sq)`, in exact arithmetic."""

    factor: float
    beta1: float
    beta2: float
    certain: bool


def limit(optimizer: Optimizer, slots: Collection[str], settings: Mapping[str, Any], step: int | None) -> Limit | None:
    """The bound for one parameter after at most `step` updates, or None if it has none."""
    if (optimizer.kind or presume({*slots}, [settings])) not in ADAM_LIKE or not SLOTS.issuperset(slots):
        return None
    # Moments from before a --set of the betas obey neither the old bound nor the new.
    if settings.get("changed_betas"):
        return None
    betas = None if optimizer.rule.get("assumed_betas") else settings.get("betas")
    if isinstance(betas, list | tuple) and len(betas) != 2:
        return None
    if not (isinstance(betas, list | tuple) and all(map(_is_beta, betas))):
        beta1, beta2 = _LOOSEST_USUAL_BETAS
        return Limit(moment_bound(beta1, beta1, beta2, None), beta1, beta2, certain=False)
    # One-cycle schedules move beta1 between two values that they record.
    beta1s = [betas[0], *(settings[key] for key in ("base_momentum", "max_momentum") if _is_beta(settings.get(key)))]
    factor = moment_bound(min(beta1s), max(beta1s), betas[1], step)
    return Limit(factor, betas[0], betas[1], optimizer.kind is not None) if factor < 1e6 else None


def _is_beta(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1
