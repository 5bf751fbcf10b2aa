"""Undoing what flattening does to the state dicts of optimizers and schedulers."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from ckpttool.adapter import Global, Instance, Tensor, expect

from ..torch.optimizers import is_scheduler
from .container import Contents, comparable
from .index import Path

COUNTER = Global("collections", "Counter")
_SCHEDULER_BASE = {
    *("base_lrs", "last_epoch", "verbose"),
    *("_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial"),
}


def implied_paths(entries: Mapping[str, Any]) -> dict[str, Path]:
    """The nesting that keys reveal by themselves, for a save with no planner data."""
    grouped = [match for key in entries if (match := re.fullmatch(r"(.+)\.param_groups\.(.+)\.(\w+)", key))]
    optimizers = {match[1]: match[2].isdigit() for match in grouped}
    schedulers = {key.removesuffix(".last_epoch") for key in entries if key.endswith(".last_epoch")}
    names = {name for match in grouped if match[3] == "params" for name in entries[match[0]] if isinstance(name, str)}
    names |= {match[2] for match in grouped if match[3] != "params" and not match[2].isdigit()}
    shortest = min(sorted(names), key=len, default="")
    prefixes = (key.removesuffix(shortest) for key in entries if shortest and key.endswith(f".{shortest}"))
    model = next((prefix for prefix in prefixes if all(prefix + name in entries for name in names)), None)

    def path(key: str) -> Path:
        for top, is_nested in optimizers.items():
            if match := re.fullmatch(rf"{re.escape(top)}\.((state|param_groups)\.(.+)\.(\w+))", key):
                member = int(match[3]) if match[2] == "param_groups" and match[3].isdigit() else match[3]
                return (top, match[2], member, match[4]) if is_nested else (top, match[1])
        top, _, field = key.rpartition(".")
        if top in schedulers:
            return top, field
        return (model[:-1], key.removeprefix(model)) if model and key.startswith(model) else (key,)

    return {key: path(key) for key in entries}


def restore_tree(contents: Contents) -> tuple[dict[str, Any], bool]:
    """The saved tree as PyTorch's own `state_dict` methods give it, and whether an optimizer was stored flat."""
    tree, is_flat = contents.tree(), False
    first_rank = {id(contents.entries[key]): pieces[0].rank for key, pieces in contents.pieces.items() if pieces}
    stored_whole = {id(value) for value in contents.entries.values()}
    pending: list[Any] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            if any(key.startswith("param_groups.") for key in node if isinstance(key, str)):
                _unflatten_optimizer(node, first_rank)
                is_flat = True
            elif isinstance(node.get("param_groups"), list):
                _restore_optimizer(node)
            elif is_scheduler(node):
                _restore_scheduler(node)
        children = node.values() if isinstance(node, dict) else node
        pending += [child for child in children if isinstance(child, dict | list) and id(child) not in stored_whole]
    return tree, is_flat


def _restore_optimizer(node: dict[str, Any]) -> None:
    """Undo DCP's changes: it turns indices into strings, and omits an empty state."""
    expect(node, {"param_groups": [{"params": list | tuple}], "state?": dict}, "optimizer")
    keys = {str(key): key for group in node["param_groups"] for key in group["params"]}
    state = node.get("state") or {}
    node["state"] = {keys.get(key, key): state[key] for key in [*keys, *state] if key in state}


def _unflatten_optimizer(node: dict[str, Any], first_rank: Mapping[int, int]) -> None:
    """Each parameter has its own copy of its group's settings, so parameters with equal settings are one group."""
    settings: dict[str, dict[str, Any]] = {}
    state: dict[str, dict[str, Any]] = {}
    for key in [key for key in node if key.startswith("param_groups.")]:
        name, _, setting = key.removeprefix("param_groups.").rpartition(".")
        settings.setdefault(name, {})[setting] = node.pop(key)
    for key in [key for key in node if key.startswith("state.")]:
        rest = key.removeprefix("state.")
        ends = (match.start() for match in reversed(list(re.finditer(r"\.", rest))))
        name = next((rest[:end] for end in ends if rest[:end] in settings), rest.rpartition(".")[0])
        state.setdefault(name, {})[rest[len(name) + 1 :]] = node.pop(key)

    stage = {
        name: first_rank.get(id(value), 0)
        for name, slots in state.items()
        for value in slots.values()
        if isinstance(value, Tensor) and value.ndim
    }
    names = list(settings)
    if stage.keys() == settings.keys() and all(stage[a] >= stage[b] for a, b in pairwise(names)):
        # The planner lists a pipeline's last stage first.
        names.sort(key=stage.__getitem__)
    groups: dict[str, dict[str, Any]] = {}
    for name in names:
        has_names = settings[name].pop("param_names", None) is not None
        text = json.dumps(comparable(dict(sorted(settings[name].items()))))
        group = groups.setdefault(text, {**settings[name], "params": []})
        group["params"].append(name)
        if has_names:
            group["param_names"] = group["params"]
    node.update(
        state={name: state[name] for name in [*names, *state] if name in state}, param_groups=[*groups.values()]
    )


def _restore_scheduler(node: dict[str, Any]) -> None:
    milestones = node.get("milestones")
    if isinstance(milestones, dict) and all(str(step).isdigit() for step in milestones):
        node["milestones"] = Instance(COUNTER, ({int(step): count for step, count in milestones.items()},))
    if node.keys() <= _SCHEDULER_BASE and isinstance(node.get("base_lrs"), list):
        # Only LambdaLR has no other keys: DCP omitted the empty states of its lambdas.
        node["lr_lambdas"] = [{} for _ in node["base_lrs"]]
