"""The moves that one row of a family file makes in a model, in either direction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from .. import limits
from ..checkpoint.rearrange import Move
from ..tensors.tensor import Tensor, stack
from .families.family import Mapping, pattern
from .steps import Sizes, Step

_Run = Callable[[list[Tensor]], list[Tensor]]


def moves_of(
    mapping: Mapping, names: dict[str, Tensor], size: Sizes, layers: int | None, from_hf: bool
) -> Iterator[Move]:
    """Within the first `layers`. Where only one side numbers its experts, the other stacks them."""
    before, after = (mapping.hf_names, [mapping.name]) if from_hf else ([mapping.name], mapping.hf_names)
    run = partial(_run_steps, mapping.steps, size, from_hf)
    are_apart = ["{expert}" in side[0] for side in (before, after)]
    stacks: dict[tuple[str | None, str], int] = {}

    def named(side: Sequence[str], layer: str | None, leaf: str, experts: Iterable[object]) -> list[str]:
        leaf = "" if mapping.bare and side is not mapping.hf_names else leaf
        return [*dict.fromkeys(name.format(layer=layer, expert=expert) + leaf for expert in experts for name in side)]

    for match in filter(None, map(pattern(before[0]).fullmatch, names)):
        layer, expert, leaf = match.groupdict().get("layer"), match.groupdict().get("expert"), match["leaf"]
        if layers and layer and int(layer) >= layers:
            continue
        if mapping.bare:
            if leaf != (".weight" if from_hf else ""):
                continue
            leaf = ".weight"
        if are_apart[0] == are_apart[1]:
            sources, targets = (named(side, layer, leaf, [expert]) for side in (before, after))
            yield Move(sources, targets, run if mapping.steps else None)
        else:
            count = int(expert) + 1 if expert else next(iter(names[match[0]].shape), 1)
            stacks[layer, leaf] = max(stacks.get((layer, leaf), 0), count)
    for (layer, leaf), count in stacks.items():
        limits.check(count, limits.RANKS, "the number of experts")
        sources, targets = (named(side, layer, leaf, range(count)) for side in (before, after))
        yield Move(sources, targets, partial(_stack_experts if are_apart[0] else _unstack_experts, run, count))


def _stack_experts(run: _Run, count: int, tensors: list[Tensor]) -> list[Tensor]:
    each = len(tensors) // count
    experts = (run(tensors[first : first + each]) for first in range(0, len(tensors), each))
    return [stack(parts) for parts in zip(*experts, strict=True)]


def _unstack_experts(run: _Run, count: int, tensors: list[Tensor]) -> list[Tensor]:
    return [part for expert in range(count) for part in run([tensor[expert] for tensor in tensors])]


def _run_steps(steps: Sequence[Step], size: Sizes, forwards: bool, tensors: list[Tensor]) -> list[Tensor]:
    for step in steps if forwards else reversed(steps):
        tensors = step.apply(tensors, size, forwards=forwards)
    return tensors
