"""Which parameter each optimizer entry belongs to, judged by the model that was built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from ...checkpoint.checkpoint import Checkpoint, Group, Optimizer
from ...checkpoint.rearrange import Move
from ...errors import RefusedError
from ...report import Report
from ...tensors.tensor import Tensor
from ...text import shorten
from .parameters import FACTORED_SLOTS
from .results import ResumeFailedError
from .task import Task

_GIVE_ORDER = "--param-order gives the order of the training script"


def require_model_order(checkpoint: Checkpoint, task: Task, moves: Sequence[Move]) -> None:
    """A loader pairs entries with parameters by position, so names that rest on an order must follow the model's."""
    places = {name: place for place, name in enumerate(task.parameter_order())}
    for parts in (move.targets for move in moves if move.targets[1:] and places.keys() >= {*move.targets}):
        # Parameters that are saved as one tensor stand together, where the first of them is.
        places |= dict.fromkeys(parts, min(map(places.__getitem__, parts)))
    for optimizer in checkpoint.optimizers:
        if not optimizer.names_assumed or "--param-order" in (optimizer.named_by or ""):
            continue
        for group in optimizer.groups:
            for first, second in pairwise(name for name in group.params if name in places):
                if places[first] > places[second]:
                    raise ResumeFailedError(
                        f"the optimizer's entries were named by {optimizer.named_by}, with {first} before {second}, "
                        f"but the model has them the other way round; {_GIVE_ORDER}",
                        tensor=first,
                    )


def names_by_order(checkpoint: Checkpoint, task: Task, report: Report) -> dict[str, str]:
    """The parameter of each entry that has only an index, if the model's parameters fit the entries in one way."""
    if not any(optimizer.unnamed for optimizer in checkpoint.optimizers):
        return {}
    groups = [(o, group.params) for o in checkpoint.optimizers for group in o.groups if group.params]
    stored = [index for _, indices in groups for index in indices]
    fits = {
        tuple(name for names in grouping for name in names)
        for grouping in task.groupings()
        if _fits(groups, [names for names in grouping if names], task.tensors())
    }
    if len(fits) != 1 or len(checkpoint.optimizers) > 1:
        sizes = shorten(len(indices) for _, indices in groups)
        raise RefusedError(
            f"the optimizer's groups of {sizes} entries have no parameter names, and the model does not show them",
            file=checkpoint.path,
            remedy=f"{_GIVE_ORDER}. Or give a --model factory that returns the groups' names, or pass --weights-only.",
        )
    report.add("assumed", "the optimizer's entries, which have no names, are in the order of the model's parameters")
    return dict(zip(stored, fits.pop(), strict=True))


def _fits(
    groups: Sequence[tuple[Optimizer, list[str]]], names: Sequence[Sequence[str]], live: Mapping[str, Any]
) -> bool:
    return [len(indices) for _, indices in groups] == list(map(len, names)) and all(
        name in live and value.shape == live[name].shape
        for (optimizer, indices), own in zip(groups, names, strict=True)
        for index, name in zip(indices, own, strict=True)
        for slot, value in optimizer.state.get(index, {}).items()
        if isinstance(value, Tensor) and value.numel > 1 and slot not in FACTORED_SLOTS
    )


def with_entries_named(checkpoint: Checkpoint, names: Mapping[str, str]) -> Checkpoint:
    optimizers = [
        replace(
            optimizer,
            groups=[Group([names.get(n, n) for n in group.params], group.settings) for group in optimizer.groups],
            state={names.get(name, name): slots for name, slots in optimizer.state.items()},
        )
        for optimizer in checkpoint.optimizers
    ]
    return replace(checkpoint, optimizers=optimizers)
