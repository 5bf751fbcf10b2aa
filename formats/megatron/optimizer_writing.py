"""The parts of a saved optimizer that both formats have."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ckpttool.adapter import Checkpoint, Group, dtypes, full

from .grid import Grid
from .rules import NATIVE


def chained_groups(checkpoint: Checkpoint, names: Iterable[str], grid: Grid) -> list[list[Group]]:
    """The groups of each optimizer of the chain, with those of `names` as members. `names` are in the model's order."""
    optimizer = checkpoint.optimizers[0]
    order = {name: position for position, name in enumerate(names)}
    chain: list[list[Group]] = []
    for position in range(1 + (grid.ep > 1)):
        groups = []
        for params, settings in optimizer.groups:
            if everywhere := [name for name in params if grid.chain_of(name) == position]:
                identity = {"is_expert_parallel": bool(position)} if "is_expert_parallel" in settings else {}
                members = sorted((name for name in everywhere if name in order), key=order.__getitem__)
                groups.append(Group(members, settings | identity))
        # Releases with expert groups, before 0.16, keep only a rank's non-empty groups, in order of first member.
        if all("is_expert_parallel" in settings and "default_config" not in settings for _, settings in groups):
            groups = sorted((group for group in groups if group.params), key=lambda group: order[group.params[0]])
        chain.append(groups)
    return chain


def grad_scaler(checkpoint: Checkpoint) -> dict[str, Any]:
    """The entry that an fp16 optimizer has, if the loss scale is known."""
    native, scale = checkpoint.native[NATIVE], checkpoint.trainer.loss_scale
    if not native["args"]["fp16"] or (native["grad_scaler"] is None and scale is None):
        return {}
    if native["grad_scaler"] is not None:
        return {"grad_scaler": native["grad_scaler"]}
    return {
        "grad_scaler": {"scale": full(dtypes.FLOAT32, (1,), scale or 1), "growth_tracker": 0, "hysteresis_tracker": 2}
    }
