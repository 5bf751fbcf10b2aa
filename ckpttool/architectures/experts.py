"""Which tensors belong to the routed experts of a mixture, and which expert-parallel rank holds them."""

from __future__ import annotations

import re
from collections import defaultdict

from ..checkpoint.checkpoint import Checkpoint
from ..errors import RefusedError
from ..text import shorten
from .plans import Plan, plan_for
from .rules import require_divisor

_ONE_EXPERT = re.compile(r"(.*\b(?:local_)?experts\.(?:expert_)?)([0-9]{1,9})\.")
_IN_EXPERTS = re.compile(r"\bexperts\.(?!router\.)")


def expert_ranks(checkpoint: Checkpoint, ep: int) -> dict[str, int | None]:
    """The rank that holds each tensor of one expert, and None for a stack of all experts, which is cut by rows."""
    shapes, plan = checkpoint.shapes(), plan_for(checkpoint)
    single = {name: (match[1], int(match[2])) for name in shapes if (match := _ONE_EXPERT.match(name))}
    stacked = {name for name in shapes.keys() - single.keys() if plan and _is_stack(plan, name)}
    model = f"the model type {checkpoint.config['model_type']}" if "model_type" in checkpoint.config else "this model"
    rest = (name for name in shapes if name not in single and name not in stacked)
    if unknown := [name for name in rest if _IN_EXPERTS.search(name) and len(shapes[name]) > 1]:
        remedy = "--ep 1 would work." if plan else "Pass --config with the model's config.json, or --ep 1."
        raise RefusedError(f"it is not known where each expert lies in {shorten(unknown)} of {model}", remedy=remedy)
    if not single and not stacked:
        raise RefusedError(f"{model} has no experts to split", remedy="--ep 1 would work.")
    counts: dict[str, int] = defaultdict(int, {name: shapes[name][0] for name in sorted(stacked)})
    for layer, expert in single.values():
        counts[layer] = max(counts[layer], expert + 1)
    require_divisor("ep", ep, {f"the {count} experts of {name.rstrip('.')}": count for name, count in counts.items()})
    return dict.fromkeys(stacked) | {name: expert * ep // counts[layer] for name, (layer, expert) in single.items()}


def _is_stack(plan: Plan, name: str) -> bool:
    """A router has a row for each expert too, but every rank needs all of it."""
    if name not in plan.live or "shared" in name:
        return False
    live, shape = plan.live[name][0], plan.shapes[name]
    key = (plan.model.tensor(live) or {}).get("axes", {}).get("0", "")
    in_experts = bool(_IN_EXPERTS.search(live))
    if "experts" not in key:
        return in_experts and len(shape) == 3
    row = plan.model.saved_as(live)
    is_moved = name != live and row and row.how == "other" and shape[:1] != (plan.model.setting(key),)
    return bool(shape) and (in_experts or len(shape) == 3) and not is_moved
