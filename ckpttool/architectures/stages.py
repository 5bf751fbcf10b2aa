"""Which pipeline stage holds each tensor."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

from ..errors import RefusedError, UsageError
from ..tensors.sharding import stage_layers
from ..text import shorten
from .plans import Plan
from .rules import SplitRules, refusal
from .stacks import shared_by_layers

_NEARLY_ALL = 0.95
Home = tuple[str, int]
"""A tensor's name on its stage, and the stage."""


def stages_by_rules(
    names: Sequence[str], rules: SplitRules, pp: int, vpp: int, sizes: Sequence[int] | None
) -> dict[str, Home]:
    layer_of = {name: int(match[1]) for name in names if (match := rules.layer_in(name))}
    ends = {name: rule.stage if (rule := rules.rule_for(name)) else None for name in names if name not in layer_of}
    if uncovered := [name for name, stage in ends.items() if stage is None]:
        raise refusal(rules.why_uncovered(uncovered), "--pp 1" if rules.tensors else "Only --tp 1 --pp 1")
    layers = sorted(set(layer_of.values()))
    places = {layers[index]: place for index, place in _deal(len(layers), pp, vpp, sizes).items()}
    homes = {}
    for name in names:
        stage, local = places[layer_of[name]] if name in layer_of else (0 if ends[name] == "first" else pp - 1, 0)
        homes[name] = (rules.renumbered(name, local) if rules.local_layer_numbers else name, stage)
    return homes


def stages_by_plan(plan: Plan, pp: int, vpp: int, sizes: Sequence[int] | None) -> dict[str, Home]:
    stacks, text_layers, layer_of = plan.pipeline
    count = sum(stacks.values())
    if uncovered := [name for name in plan.shapes if name not in layer_of]:
        raise refusal(f"the model type {plan.model_type} has no place for {shorten(uncovered)}", "--pp 1")
    if shared := shared_by_layers(plan.model, plan.live):
        raise refusal(f"several layers of the model type {plan.model_type} share {shorten(shared, 1)}", "--pp 1")
    if sizes and sum(sizes) == text_layers:
        sizes = [sizes[0] + count - text_layers, *sizes[1:]]
    elif sizes is None and count >= pp * vpp:
        sizes = _default_sizes(plan, pp * vpp)
    listed = shorten((f"{layers} in {path}" for path, layers in stacks.items()), 9)
    what = f" The layers of the model type {plan.model_type} are: {listed or 'none'}."
    places = {-1: (0, 0), **_deal(count, pp, vpp, sizes, what), count: (pp - 1, 0)}
    return {name: (name, places[layer_of[name]][0]) for name in plan.shapes}


def _default_sizes(plan: Plan, chunks: int) -> list[int] | None:
    """None for equal counts of layers."""
    stacks, _, layer_of = plan.pipeline
    count, sizes = sum(stacks.values()), Counter[int]()
    for name, layer in layer_of.items():
        sizes[layer] += prod(plan.shapes[name])
    weights = [sizes[layer] for layer in range(count)]
    if len(stacks) == 1 and not _is_lopsided(weights, chunks):
        return None
    heaviest = weights.index(max(weights))
    weights[0] += sizes[-1]
    weights[-1] += sizes[count]
    counts = _balanced(weights, chunks)
    if (share := sizes[heaviest] / max(sizes.total(), 1)) > _NEARLY_ALL:
        message = f"layer {heaviest} of this {plan.model_type} model has {share:.0%} of the parameters"
        remedy = f"To have such stages anyway, pass --stage-layers {','.join(map(str, counts))}."
        raise RefusedError(f"{message}, so the other stages would be almost empty", remedy=remedy)
    return counts


def _is_lopsided(weights: Sequence[int], chunks: int) -> bool:
    """Whether equal counts of layers would leave a chunk under a quarter of its share."""
    lightest = min(sum(weights[layer] for layer in layers) for (layers,) in stage_layers(len(weights), chunks))
    return 4 * chunks * lightest < sum(weights)


def _balanced(weights: Sequence[int], chunks: int) -> list[int]:
    """The counts of layers that give each chunk about the same number of parameters."""
    totals, bounds, count = [0, *accumulate(weights)], [0], len(weights)
    for left in range(chunks, 1, -1):
        goal = totals[bounds[-1]] + (totals[-1] - totals[bounds[-1]]) / left
        above = bisect_left(totals, goal)
        nearest = above - (above > 0 and goal - totals[above - 1] < totals[above] - goal)
        bounds.append(min(max(nearest, bounds[-1] + 1), count - left + 1))
    return [stop - start for start, stop in pairwise([*bounds, count])]


def _deal(count: int, pp: int, vpp: int, sizes: Sequence[int] | None, layers: str = "") -> dict[int, tuple[int, int]]:
    """Each layer's stage, and its number there."""
    if sizes is None and count < pp * vpp:
        remedy = f"These degrees would work: --pp times --vpp from 1 to {max(count, 1)}.{layers}"
        raise RefusedError(f"{count} layers cannot fill {pp * vpp} pipeline chunks", remedy=remedy)
    try:
        stages = stage_layers(count, pp, vpp, sizes)
    except ValueError as error:
        raise UsageError(f"--stage-layers does not fit: {error}", remedy=layers.strip() or None) from None
    return {
        index: (stage, local)
        for stage, chunks in enumerate(stages)
        for local, index in enumerate(index for chunk in chunks for index in chunk)
    }
