"""Which weights are experts. `MoE` layers number each expert's module; AutoEP stacks a layer's experts on axis 0."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ckpttool.adapter import Checkpoint, Move, Report, concat, drop_weights, rearrange, shorten

from .folders import NATIVE
from .settings import setting

AUTOEP = "ds_autoep_layers"
NUMBERED = re.compile(r"(.*\.)deepspeed_moe\.experts\.deepspeed_experts\.(\d{1,9})\.(.+)")
STACKED = re.compile(r"(.*\.|)experts\.w[123]")
GROUP_NAME = re.compile(r"ep_size_([1-9]\d{0,6})")
"""The name of an optimizer's group of experts, which gives their EP size."""
_ROUTING = (
    *("top_k", "score_func", "score_apply", "route_norm", "route_scale", "routed_scaling_factor"),
    *("num_expert_groups", "num_limited_groups"),
)


class Expert(NamedTuple):
    layer: str
    """The prefix of the layer's names."""
    number: int | None
    """None for a stack of all the layer's experts."""


def expert_of(name: str, counts: Mapping[str, int]) -> Expert | None:
    """`counts` has the number of experts of each layer."""
    if (match := NUMBERED.fullmatch(name)) and match[1] in counts:
        return Expert(match[1], int(match[2]))
    return Expert(match[1], None) if (match := STACKED.fullmatch(name)) and match[1] in counts else None


def renumbered(name: str, number: int) -> str:
    return NUMBERED.sub(rf"\1deepspeed_moe.experts.deepspeed_experts.{number}.\3", name)


def with_transformers_names(checkpoint: Checkpoint, report: Report) -> Checkpoint | None:
    """Undo AutoEP's replacement of a transformers model's MoE blocks."""
    native = checkpoint.native.get(NATIVE) or {}
    layers = [match[1] for name in checkpoint.weights if (match := STACKED.fullmatch(name)) and name.endswith("1")]
    if not (layers and native.get("experts", {}).get(AUTOEP)):
        return None
    changed = [key for key in _ROUTING if setting(native["config"], "expert_parallel", key) is not None]
    if changed and setting(native["config"], "expert_parallel", "route_scale") == 1:
        changed.remove("route_scale")
    if changed:
        report.lose(
            f"the run set AutoEP's {shorten(changed)}, so it may route otherwise than the model's config says",
            "Check that the model's config has the same values; --set KEY=VALUE changes one.",
        )
    moves = []
    for layer in layers:
        fused, gate, up = (f"{layer}experts.{name}" for name in ("gate_up_proj", "w1", "w3"))
        moves.append(Move([gate, up], [fused], lambda parts: [concat(parts, 1)]))
        renames = {"experts.w2": "experts.down_proj", "router.gate.": "gate.", "router.": "gate."}
        if f"{layer}shared_experts_gate.weight" in checkpoint.weights:
            renames |= {"shared_experts_gate.": "shared_expert_gate.", "shared_experts.": "shared_expert."}
        for name in checkpoint.weights:
            if old := next((old for old in renames if name.startswith(layer + old)), None):
                moves.append(Move([name], [layer + renames[old] + name.removeprefix(layer + old)]))
    routers = tuple(f"{layer}router." for layer in layers)
    aliases = [alias for alias, owner in checkpoint.ties.items() if owner.startswith(routers)]
    return rearrange(drop_weights(checkpoint, aliases), moves)
