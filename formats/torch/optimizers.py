"""PyTorch's optimizer and scheduler state dicts, to and from the checkpoint model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Optimizer,
    Report,
    Tensor,
    counted,
    dtypes,
    expect,
    faults,
    full,
    weighted_sum,
    zeros,
)

from ..codecs.pickles.numpy_values import count, number
from .tensors import unwrapped

_MASTERS = ("master", "master_remainder")
_ENGINES_MASTER = "master_param"
"""Transformer Engine's name for both."""
_STATE_DICT = {"state": dict, "param_groups": [{"params": list | tuple}]}
_COMMON = {"maximize": False, "foreach": None, "differentiable": False}
# Any Adam runs a loaded group that is fused, but a fused one under a GradScaler crashes on a group that is not.
_ADAM = {**_COMMON, "amsgrad": False, "capturable": False, "fused": True}
SWITCHES: dict[str | None, dict[str, Any]] = {
    "adam": {**_ADAM, "decoupled_weight_decay": False},
    "adamw": {**_ADAM, "decoupled_weight_decay": True},
    "sgd": {**_COMMON, "dampening": 0, "nesterov": False, "fused": None},
    "rmsprop": {**_COMMON, "centered": False, "capturable": False},
    "adagrad": {**_COMMON, "fused": None, "lr_decay": 0, "initial_accumulator_value": 0},
    "adamax": {**_COMMON, "capturable": False},
    "adadelta": {**_COMMON, "capturable": False},
}
"""What each group of PyTorch's optimizers has besides numbers. `dcp.load` fails if any is absent."""
ADAM_FACTS = {
    "lr": ("learning_rate",),
    "betas": ("adam_beta1", "adam_beta2"),
    "eps": ("adam_epsilon",),
    "weight_decay": ("weight_decay",),
}
"""Adam's settings, each with the facts that give it."""
_COUNTS_STEPS = ("adam", "adamw", "adagrad", "rmsprop", "adamax", "adadelta", "nadam", "radam")


def is_optimizer(node: object) -> bool:
    return isinstance(node, dict) and isinstance(node.get("state"), dict) and isinstance(node.get("param_groups"), list)


def is_scheduler(node: object) -> bool:
    return (
        isinstance(node, dict)
        and "last_epoch" in node
        and any(key in node for key in ("base_lrs", "_last_lr", "patience"))
    )


def read_optimizer(tree: Mapping[str, Any], spelled: Mapping[str, str] | None = None) -> Optimizer:
    """Entries are named where the dict names them, and `#<index>` otherwise. `spelled` maps stored names to ours."""
    spelled = spelled or {}
    optimizer = Optimizer()
    names: dict[Any, str] = {}
    for group in expect(tree, _STATE_DICT, "optimizer")["param_groups"]:
        keys = list(group["params"])
        if group.get("param_names"):
            expect(group["param_names"], (str,) * len(keys), "an optimizer group's param_names")
        for key, given in zip(keys, group.get("param_names") or keys, strict=True):
            if not isinstance(key, int | str) or key in names:
                raise faults.MALFORMED.error("the optimizer's groups list a parameter twice, or by no index or name")
            names[key] = spelled.get(given, given) if isinstance(given, str) else f"#{len(names)}"
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        optimizer.groups.append(Group([names[key] for key in keys], settings))
    for key, slots in tree["state"].items():
        if key not in names and not isinstance(key, str):
            names[key] = f"#{len(names)}"
            optimizer.named_by = "it has state for an index that no group lists"
        name = names.get(key) or spelled.get(key, key)
        entries = slots.items() if isinstance(slots, dict) else [("value", slots)]
        entry = optimizer.state[name] = {str(slot): unwrapped(value) for slot, value in entries}
        if isinstance(master := entry.get(_ENGINES_MASTER), Tensor) and entry.keys().isdisjoint(_MASTERS):
            entry["master" if master.dtype.is_float else "master_remainder"] = entry.pop(_ENGINES_MASTER)
            optimizer.rule["master_slot"] = _ENGINES_MASTER
    if names and not optimizer.unnamed:
        optimizer.named_by = "names stored with the optimizer"
    describe(optimizer)
    return optimizer


def describe(optimizer: Optimizer) -> None:
    """Work out the kind and step of an optimizer whose groups and slots are PyTorch's."""
    optimizer.kind = optimizer.recognised_kind()
    groups = [group.settings for group in optimizer.groups]
    is_silent = optimizer.kind in ("adamw", "radam") and groups[0].keys().isdisjoint(
        ("decoupled_weight_decay", "adam_w_mode")
    )
    if is_silent and any(settings.get("weight_decay") for settings in groups):
        optimizer.rule["decay_assumed"] = True
    # A few entries are enough: each is a read, which on an object store is a request.
    entries = list(optimizer.state.values())
    steps = [
        count(holder.get("step")) for holder in (*entries[:2], *entries[-1:], *(g.settings for g in optimizer.groups))
    ]
    optimizer.step = max((step for step in steps if step is not None), default=None)


def learning_rate(checkpoint: Checkpoint) -> Any:
    groups = [group for optimizer in checkpoint.optimizers for group in optimizer.groups]
    return number(groups[0].settings.get("lr")) if groups else None


def in_torch_terms(optimizer: Optimizer, report: Report) -> Optimizer:
    """Another framework's optimizer with the slot values, and the step per parameter, that PyTorch's read."""
    rule, state = dict(optimizer.rule), {name: dict(slots) for name, slots in optimizer.state.items()}
    scale = rule.pop("momentum_scale", 1)
    if not scale:
        report.lose("the momentum was scaled by a learning rate that is zero or unknown, so it cannot be converted")
    for slots in state.values():
        if scale != 1 and isinstance(momentum := slots.get("momentum_buffer"), Tensor):
            if scale:
                slots["momentum_buffer"] = weighted_sum([momentum], [1 / scale])
                report.add("cast", f"momentum, divided by {scale:g} to suit PyTorch's update rule")
            else:
                slots["momentum_buffer"] = zeros(momentum.dtype, momentum.shape)
        if optimizer.kind in _COUNTS_STEPS and optimizer.step is not None and slots.keys() - _MASTERS:
            slots.setdefault("step", full(dtypes.FLOAT32, (), optimizer.step))
    if rule.get("eps_before_correction"):
        report.add(
            "note",
            "the source adds eps before Adam's bias correction and PyTorch after it: updates will differ slightly",
        )
    return replace(optimizer, state=state, rule=rule)


def with_masters_as_weights(checkpoint: Checkpoint, report: Report) -> Checkpoint:
    """PyTorch's mixed precision keeps one copy, in float32, from which a 16-bit model loads the same rounded values."""
    # An optimizer that keeps masters in its own state dict needs them there.
    wrapped = [optimizer for optimizer in checkpoint.optimizers if "master_slot" not in optimizer.rule]
    if not (taken := replace(checkpoint, optimizers=wrapped).masters()):
        return checkpoint
    optimizers = []
    for optimizer in checkpoint.optimizers:
        state = {
            name: {slot: value for slot, value in slots.items() if slot not in _MASTERS or name not in taken}
            for name, slots in optimizer.state.items()
        }
        optimizers.append(replace(optimizer, state={name: slots for name, slots in state.items() if slots}))
    dtype = next(iter(taken.values())).dtype
    report.add(
        "cast",
        f"{counted(len(taken), 'tensor')} to {dtype}, taken from the master weights. To keep their precision, build "
        f"the model in {dtype} and train under mixed precision",
    )
    config = {key: dtype.name if key in ("dtype", "torch_dtype") else value for key, value in checkpoint.config.items()}
    return replace(checkpoint, weights=checkpoint.weights | taken, optimizers=optimizers, config=config)


def optimizer_tree(
    optimizer: Optimizer, *, by_name: bool = False, with_names: bool = False, spell: Callable[[str], str] = str
) -> dict[str, Any]:
    """A state dict for `load_state_dict`, keyed by index or `by_name`. `with_names` adds `param_names`."""
    groups = optimizer.groups or [Group(list(optimizer.state), {})]
    order = dict.fromkeys([*(name for group in groups for name in group.params), *optimizer.state])
    keys = {name: spell(name) if by_name else index for index, name in enumerate(order)}
    named = with_names and not optimizer.unnamed
    stored = dict.fromkeys(_MASTERS, optimizer.rule["master_slot"]) if "master_slot" in optimizer.rule else {}
    return {
        "state": {
            keys[name]: {stored.get(slot, slot): _own(value) for slot, value in slots.items()}
            for name, slots in optimizer.state.items()
        },
        "param_groups": [
            {
                **group.settings,
                "params": [keys[name] for name in group.params],
                **({"param_names": [spell(name) for name in group.params]} if named else {}),
            }
            for group in groups
        ],
    }


def _own(value: Any) -> Any:
    """torch counts steps in place, so entries that share a scalar would each advance it."""
    return copy(value) if isinstance(value, Tensor) else value
