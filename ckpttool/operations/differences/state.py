"""Training state other than tensors: counters, the optimizer's settings, the scheduler and random states."""

from __future__ import annotations

import re
from itertools import zip_longest
from typing import Any

from ...checkpoint.checkpoint import Checkpoint
from ...engine.crc import crc32
from ...engine.output import stream
from ...tensors import tree_json
from ...tensors.build import item
from ...tensors.inert import Ref, children, walk
from ...tensors.tensor import Tensor
from ...text import shorten
from . import Outcome, against, can_store, format_of, is_same

_SHARED_SETTINGS = (
    *("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad", "alpha"),
    *("maximize", "centered", "lr_decay", "rho", "momentum_decay"),
)
"""The group settings that mean the same in every framework."""
_IMPLEMENTATION = (
    *("foreach", "fused", "capturable", "differentiable"),
    *("verbose", "_get_lr_called_within_step", "_is_initial"),
)
"""Keys of a group or a scheduler that vary with PyTorch's release or the device, and change no update."""
_AFFECTS_RESUME = re.compile(
    r"(?i)(?<![a-z])(rngs?|random_?states?|scheduler|scaler|sampler|(data_?)?loader(_state)?|hyper_parameters|hparams"
    r"|model_args)(_states?)?(_dict)?(\.|$)|\.(model_)?config\."
)
_BOOKKEEPING = re.compile(r"^progress\.|log_history|total_flos|(_dir|_path|run_name|version|time|timestamp)(\.|$)")


def compare_state(a: Checkpoint, b: Checkpoint, outcome: Outcome) -> None:
    """State that only one side has is a difference if the other format could store it. If not, it is skipped."""
    ours, theirs = (_fields(side, all_settings=a.format == b.format) for side in (a, b))
    same_ranks = a.layout.mesh() == b.layout.mesh()
    same_framework = a.format == b.format or bool(a.native.keys() & b.native.keys())
    if "rng" in ours and "rng" in theirs:
        _compare_rng(a, b, outcome, same_ranks and same_framework)
        del ours["rng"], theirs["rng"]
    differing: dict[str, list[tuple[str, Any, Any]]] = {}
    for key in (key for key in ours if key in theirs):
        x, y = _comparable(ours[key]), _comparable(theirs[key])
        if not is_same(x, y):
            field, _, name = key.partition("/")
            differing.setdefault(field, []).append((name, x, y))
    for field, cases in differing.items():
        name, x, y = cases[0]
        where = f" for {shorten(case[0] for case in cases)}" if name else ""
        outcome.add("state", field, against(x, y) + where)
    for label, known, other, side in ("A", ours, theirs, b), ("B", theirs, ours, a):
        has_place = {
            "optimizer": not side.optimizers,
            "scheduler": same_framework and can_store(side, "scheduler"),
            "rng": same_framework and same_ranks and can_store(side, "rng") and not _has_shared_rng(side),
            "loss_scale": a.format == b.format,
            "step": a.format == b.format,
        }
        fields = dict.fromkeys(key.partition("/")[0].partition(".")[0] for key in known if key not in other)
        for field in (field for field in fields if has_place.get(field)):
            part = "some of it is " if field == "scheduler" and side.trainer.scheduler else ""
            outcome.add("state", field, f"{part}only in {label}; --weights-only ignores it")
        rest = [f for f in fields if not has_place.get(f) and (side.optimizers or not f.startswith("optimizer"))]
        if rest:
            outcome.not_compared.append(f"{shorten(rest, 8)}, which only {label} records")
    _compare_native(a, b, outcome, same_ranks and a.layout == b.layout)


def _compare_rng(a: Checkpoint, b: Checkpoint, outcome: Outcome, same_ranks: bool) -> None:
    if a.naming != b.naming or not (same_ranks or len(a.trainer.rng) == len(b.trainer.rng)):
        outcome.not_compared.append("the RNG states, which are for other ranks or another framework")
        return
    respelled = False
    for rank, (x, y) in enumerate(zip_longest(a.trainer.rng, b.trainer.rng)):
        if _comparable(x) == _comparable(y):
            continue
        # Another format may store an array as a list, or leave out a device's generator.
        ours, theirs = _leaves(x), _leaves(y)
        shared = [ours[key] == theirs[key] for key in ours if key in theirs]
        if a.format == b.format or not (shared and all(shared)):
            outcome.add("state", "rng", f"the states differ, first on rank {rank}")
            return
        respelled = True
    if respelled:
        outcome.not_compared.append("the RNG states that the two formats store differently")


def _has_shared_rng(checkpoint: Checkpoint) -> bool:
    """One generator for all ranks, which a format keeps among its own fields."""
    return any(isinstance(node, Tensor) and "rng" in str(path) for path, node in walk(checkpoint.native))


def _fields(checkpoint: Checkpoint, *, all_settings: bool) -> dict[str, Any]:
    state = checkpoint.trainer.known()
    state.pop("loss", None)
    scheduler = state.pop("scheduler", {})
    state |= {
        f"scheduler.{key}": _collapse_groups(value) for key, value in scheduler.items() if key not in _IMPLEMENTATION
    }
    for number, optimizer in enumerate(checkpoint.optimizers):
        label = f"optimizer {number}" if number else "optimizer"
        state[label] = True
        state |= {f"{label} {key}": value for key in ("kind", "step") if (value := getattr(optimizer, key)) is not None}
        if optimizer.kind == "adam" and all(group.settings.get("weight_decay") == 0 for group in optimizer.groups):
            # Without weight decay, Adam and AdamW are the same.
            state[f"{label} kind"] = "adamw"
        for name, settings in optimizer.settings_of().items():
            keys = (key for key in settings if key in _SHARED_SETTINGS or (all_settings and key not in _IMPLEMENTATION))
            state |= {f"{label} {key}/{name}": settings[key] for key in keys}
        for name, slots in optimizer.state.items():
            state |= {
                f"{label} {slot}/{name}": value
                for slot, value in slots.items()
                if slot == "step" or isinstance(value, int | float)
            }
    return state


def _collapse_groups(value: Any) -> Any:
    """A scheduler has an entry for each group, and frameworks split or drop groups."""
    if not isinstance(value, list):
        return value
    entries = [_comparable(entry) or None for entry in value]
    return value[0] or None if entries and all(entry == entries[0] for entry in entries) else value


def _compare_native(a: Checkpoint, b: Checkpoint, outcome: Outcome, same_layout: bool) -> None:
    """Compare format-specific fields. They count as differences only where the name shows that a resume uses them."""
    for name in {**a.native, **b.native}:
        if not (same_layout and name in a.native and name in b.native):
            if any(format_of(side).state != "never" and name in side.native for side in (a, b)):
                sides = [label for label, side in (("A", a), ("B", b)) if name in side.native]
                why = "since the layouts differ" if sides[1:] else f"which only {sides[0]} has"
                outcome.not_compared.append(f"the {name}-specific settings and records, {why}")
            continue
        ours, theirs = _leaves(a.native[name]), _leaves(b.native[name])
        keys = [key for key in {**ours, **theirs} if not is_same(ours.get(key), theirs.get(key))]
        keys = [key for key in keys if not _BOOKKEEPING.search(key)]
        parts = dict.fromkeys(key[: found.end()].rstrip(".") for key in keys if (found := _AFFECTS_RESUME.search(key)))
        for part in parts:
            outcome.add("state", part.removeprefix("tree."), "the states differ")
        unknown = [key for key in keys if not _AFFECTS_RESUME.search(key)]
        # What a format keeps beside a file's own `tree` only says where things lie in it.
        has_tree = any(key.partition(".")[0] == "tree" for key in {**ours, **theirs})
        entries = [key.removeprefix("tree.") for key in unknown if not has_tree or key.startswith("tree.")]
        if entries:
            outcome.not_compared.append(f"entries that differ but are not known to affect a resume: {shorten(entries)}")
        if len(entries) < len(unknown):
            outcome.not_compared.append("how the two files arrange their contents, which differs")


def _leaves(tree: Any) -> dict[str, Any]:
    """The tree's leaves by dotted path, without the `Ref` placeholders."""
    return {
        ".".join(map(str, path)): _comparable(node)
        for path, node in walk(tree)
        if not isinstance(node, Ref) and next(children(node), None) is None
    }


def _comparable(value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel == 1:
        return item(value)
    if isinstance(value, list | tuple) and all(_is_number(part) for part in value):
        return [item(part) if isinstance(part, Tensor) else part for part in value]
    if isinstance(value, str | int | float):
        return value
    return tree_json.encode(value, lambda tensor: str([crc32(block) for block in stream([tensor])]))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel == 1)
