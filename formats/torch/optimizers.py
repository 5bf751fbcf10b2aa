"""PyTorch's optimizer and scheduler state dicts, to and from the checkpoint model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    MASTER_SLOTS,
    Checkpoint,
    Group,
    Optimizer,
    Report,
    Tensor,
    complete_groups,
    expect,
    faults,
    shorten,
    torch_switches,
)

from ..codecs.pickles.numpy_values import count, number
from .tensors import unwrap_parameter

_TE_MASTER_SLOT = "master_param"
"""Transformer Engine's slot name, for both a master weight and its remainder."""
_STATE_DICT = {"state": dict, "param_groups": [{"params": list | tuple}]}


def is_optimizer(node: object) -> bool:
    return isinstance(node, dict) and isinstance(node.get("state"), dict) and isinstance(node.get("param_groups"), list)


def is_scheduler(node: object) -> bool:
    return (
        isinstance(node, dict)
        and "last_epoch" in node
        and any(key in node for key in ("base_lrs", "_last_lr", "patience"))
    )


def read_optimizer(tree: Mapping[str, Any], renames: Mapping[str, str] | None = None) -> Optimizer:
    """Entries are named where the dict names them, and `#<index>` otherwise. `renames` maps stored names to ours."""
    renames = renames or {}
    optimizer = Optimizer()
    names: dict[Any, str] = {}
    for group in expect(tree, _STATE_DICT, "optimizer")["param_groups"]:
        keys = list(group["params"])
        if group.get("param_names"):
            expect(group["param_names"], (str,) * len(keys), "an optimizer group's param_names")
        for key, given in zip(keys, group.get("param_names") or keys, strict=True):
            if not isinstance(key, int | str) or key in names:
                raise faults.MALFORMED.error("the optimizer's groups list a parameter twice, or by no index or name")
            names[key] = renames.get(given, given) if isinstance(given, str) else f"#{len(names)}"
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        optimizer.groups.append(Group([names[key] for key in keys], settings))
    for key, slots in tree["state"].items():
        if key not in names and not isinstance(key, str):
            names[key] = f"#{len(names)}"
            optimizer.named_by = "it has state for an index that no group lists"
        name = names.get(key) or renames.get(key, key)
        entries = slots.items() if isinstance(slots, dict) else [("value", slots)]
        entry = optimizer.state[name] = {str(slot): unwrap_parameter(value) for slot, value in entries}
        if isinstance(master := entry.get(_TE_MASTER_SLOT), Tensor) and entry.keys().isdisjoint(MASTER_SLOTS):
            entry["master" if master.dtype.is_float else "master_remainder"] = entry.pop(_TE_MASTER_SLOT)
            optimizer.rule["master_slot"] = _TE_MASTER_SLOT
    if names and not optimizer.unnamed:
        optimizer.named_by = "the names stored with the optimizer"
    describe(optimizer)
    return optimizer


def style_of(tree: Mapping[str, Any]) -> dict[str, Any]:
    """How a state dict is stored, so that it can be written so again."""
    groups = tree["param_groups"]
    return {
        "by_name": any(isinstance(key, str) for group in groups for key in group["params"]),
        "with_names": any("param_names" in group for group in groups),
        "other": {key: value for key, value in tree.items() if key not in _STATE_DICT},
    }


def with_entries_renamed(optimizer: Optimizer, names: Mapping[str, str]) -> Optimizer:
    groups = [Group([names.get(name, name) for name in group.params], group.settings) for group in optimizer.groups]
    return replace(optimizer, groups=groups, state={names.get(n, n): slots for n, slots in optimizer.state.items()})


def describe(optimizer: Optimizer) -> None:
    """Work out the kind and step of an optimizer whose groups and slots are PyTorch's."""
    optimizer.kind = optimizer.recognised_kind()
    groups = [group.settings for group in optimizer.groups]
    is_silent = optimizer.kind in ("adamw", "radam") and groups[0].keys().isdisjoint(
        ("decoupled_weight_decay", "adam_w_mode")
    )
    if is_silent and any(settings.get("weight_decay") for settings in groups):
        optimizer.rule["decay_assumed"] = True
    if groups and type(extra := groups[0].get("extra_steps")) is int:
        optimizer.rule["extra_steps"] = extra
    # A few entries are enough: each is a read, which on an object store is a request.
    entries = list(optimizer.state.values())
    steps = [
        count(holder.get("step")) for holder in (*entries[:2], *entries[-1:], *(g.settings for g in optimizer.groups))
    ]
    optimizer.step = max((step for step in steps if step is not None), default=None)


def learning_rate(checkpoint: Checkpoint) -> Any:
    groups = [group for optimizer in checkpoint.optimizers for group in optimizer.groups]
    return number(groups[0].settings.get("lr")) if groups else None


def require_bias_correction(settings: Mapping[str, Any], framework: str, report: Report) -> None:
    """For a framework whose Adam always has it. Those of DeepSpeed, Apex and transformers can turn it off."""
    if False in (settings.get("bias_correction"), settings.get("correct_bias")):
        report.lose(f"the source's Adam has no bias correction, and {framework}'s has")


def torch_groups(optimizer: Optimizer, checkpoint: Checkpoint, loader: str, report: Report) -> list[Group]:
    """A loaded group replaces the live one whole, so it needs every setting that PyTorch's update reads."""
    groups = []
    base_rates = (checkpoint.trainer.scheduler or {}).get("base_lrs")
    switches = torch_switches(optimizer.kind)
    for index, (params, stored) in enumerate(complete_groups(optimizer, checkpoint.trainer.learning_rate, loader)):
        settings = {**switches, **stored}
        if added := [key for key in switches if key not in stored]:
            report.add(
                "made up", f"default values for the optimizer's settings {shorten(added, 8)}, which {loader} asks for"
            )
        if isinstance(base_rates, list) and len(base_rates) == len(optimizer.groups):
            settings.setdefault("initial_lr", base_rates[index])
        groups.append(Group(params, settings))
    return groups


def names_were_given(options: Mapping[str, Any]) -> bool:
    """Whether the user helped to name the entries. Writers then store the names, so that no reader need ask again."""
    return not options.keys().isdisjoint(("frozen", "param_order"))


def optimizer_tree(
    optimizer: Optimizer, *, by_name: bool = False, with_names: bool = False, spell: Callable[[str], str] = str
) -> dict[str, Any]:
    """A state dict for `load_state_dict`, keyed by index or `by_name`. `with_names` adds `param_names`."""
    groups = optimizer.groups or [Group(list(optimizer.state), {})]
    order = dict.fromkeys([*(name for group in groups for name in group.params), *optimizer.state])
    keys = {name: spell(name) if by_name else index for index, name in enumerate(order)}
    named = with_names and not optimizer.unnamed
    stored = dict.fromkeys(MASTER_SLOTS, optimizer.rule["master_slot"]) if "master_slot" in optimizer.rule else {}
    return {
        "state": {
            keys[name]: {stored.get(slot, slot): _unshare(value) for slot, value in slots.items()}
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


def _unshare(value: Any) -> Any:
    """Copy a tensor. torch increments `step` in place, so entries must not share one."""
    return copy(value) if isinstance(value, Tensor) else value
