"""Stage 0, whose optimizer is in the model file: keyed by position, with no names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import Any

from ckpttool.adapter import Checkpoint, Group, Location, Optimizer, Tensor, View, concat, dtypes, expect, faults, walk

from ..torch.optimizers import is_optimizer, optimizer_tree, read_optimizer
from . import rules
from .joining import with_names
from .models import ModelFiles
from .partitions import Shape
from .settings import SCALER_FIELDS
from .sharded import StageState
from .slots import flat_slots, master_of
from .target import Target


def read_unsharded(models: ModelFiles, pipeline_stage: int, stored: tuple[Any, Location] | None = None) -> StageState:
    """Entries are named where the file proves their names, and `#<index>` otherwise.

    `stored` is an optimizer and its file, where that is not the model file.
    """
    tree, path = stored or (models.trees[pipeline_stage].get("optimizer"), models.paths[pipeline_stage])
    wrapper = expect(tree, dict, "optimizer", path)
    inner = wrapper.get("optimizer_state_dict", wrapper)
    if not is_optimizer(inner):
        return _read_opaque_state(wrapper, models.checkpoint, path.name if stored else pipeline_stage, path)
    optimizer, listed = read_optimizer(inner), models.flat_groups(pipeline_stage)
    masters = wrapper.get("fp32_groups") or [[flat] for flat in wrapper.get("fp32_groups_flat") or ()]
    if masters and [len(own) for own in masters] != [len(group.params) for group in optimizer.groups]:
        raise faults.MALFORMED.error("its master weights do not match its optimizer's groups", file=path)
    for group, own in zip(optimizer.groups, masters, strict=False):
        for name, master in zip(group.params, own, strict=True):
            optimizer.state.setdefault(name, {})["master"] = master
    if "fp32_groups_flat" in wrapper:
        if listed := listed or _groups_by_storage(models.checkpoint, [own[0].numel for own in masters]):
            optimizer = _unflatten(optimizer, listed)
    elif listed and optimizer.unnamed:
        optimizer = with_names(optimizer, [name for shapes in listed for name in shapes])
    return StageState(optimizer, wrapper)


def _read_opaque_state(wrapper: Any, checkpoint: Checkpoint, label: object, path: Location) -> StageState:
    for where, node in walk(wrapper):
        if isinstance(node, Tensor):
            checkpoint.extras[".".join(map(str, ("optimizer", label, *where)))] = node
    message = "its stage 0 optimizer is partitioned or of an unknown kind, so its state is shown as it is stored"
    checkpoint.findings.append(rules.OPAQUE_STATE.finding(message, file=path))
    return StageState(Optimizer(), wrapper)


def _groups_by_storage(checkpoint: Checkpoint, lengths: Sequence[int]) -> list[dict[str, Shape]]:
    """With a fused optimizer a group's weights are views of one flat buffer, which shows their order."""
    views = sorted(
        ((t, name) for name, t in checkpoint.weights.items() if isinstance(t, View)), key=lambda v: v[0].offset
    )
    runs = [[view] for view in views[:1]]
    for (before, _), view in pairwise(views):
        if before.offset + before.nbytes != view[0].offset:
            runs.append([])
        runs[-1].append(view)
    fits = [[run for run in runs if sum(tensor.numel for tensor, _ in run) == length] for length in lengths]
    if any(len(found) != 1 for found in fits) or len(set(lengths)) != len(lengths):
        return []
    return [{name: tensor.shape for tensor, name in found[0]} for found in fits]


def _unflatten(optimizer: Optimizer, groups: Sequence[Mapping[str, Shape]]) -> Optimizer:
    result = Optimizer()
    for group, shapes in zip(optimizer.groups, groups, strict=True):
        result.groups.append(Group(list(shapes), group.settings))
        for slot, value in optimizer.state[group.params[0]].items():
            is_flat = isinstance(value, Tensor) and value.ndim == 1
            parts = value.split(map(prod, shapes.values())) if is_flat else [value] * len(shapes)
            for (name, shape), part in zip(shapes.items(), parts, strict=True):
                result.state.setdefault(name, {})[slot] = part.reshape(*shape) if is_flat else part
    return result


def unsharded_state(groups: Sequence[Group], target: Target) -> dict[str, Any]:
    """The `optimizer` entry of a model file. In 16 bits DeepSpeed wraps it, and flattens it if it is a fused Adam."""
    state = {name: dict(target.optimizer.state.get(name, {})) for group in groups for name in group.params}
    is_named = not target.optimizer.unnamed
    masters = {name: master_of(name, target) if is_named else slots.get("master") for name, slots in state.items()}
    is_wrapped = target.precision != dtypes.FLOAT32
    is_fused = is_wrapped and target.native.get("fused", "bias_correction" in groups[0].settings and target.is_adam)
    if is_fused and is_named:
        state, masters = {}, {}
        for index, group in enumerate(groups):
            scalars, tensors = flat_slots(group.params, target)
            flats = {slot: concat([t.flatten() for t in by_name.values()]) for slot, by_name in tensors.items()}
            state[f"#{index}"], masters[f"#{index}"] = {**scalars, **flats}, flats["master"]
        groups = [Group([f"#{index}"], group.settings) for index, group in enumerate(groups)]
    for slots in state.values():
        slots.pop("master", None)
    inner = optimizer_tree(Optimizer(groups=list(groups), state={name: s for name, s in state.items() if s}))
    if not is_wrapped:
        return inner
    scaler = {"cur_iter": target.step, **(target.scaler or {})}
    wrapper = {
        "dynamic_loss_scale": scaler["dynamic"],
        **{key: scaler[key] for key in SCALER_FIELDS if key in scaler},
        "optimizer_state_dict": inner,
    }
    if is_fused:
        clipping = target.optimizer.rule.get("max_grad_norm", 0.0)
        return {**wrapper, "fp32_groups_flat": list(masters.values()), "clip_grad": clipping}
    return {**wrapper, "fp32_groups": [[masters[name] for name in group.params] for group in groups]}
