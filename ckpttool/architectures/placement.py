"""Applying split rules to a model: where each weight goes for given degrees, or why it cannot."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from ..checkpoint.checkpoint import Checkpoint, Layout
from ..errors import RefusedError, UsageError, missing_fact
from ..tensors.shapes import round_up
from ..tensors.sharding import Split, stage_layers
from ..tensors.tensor import Tensor
from ..text import shorten
from .quantized import quantized_sets
from .recognition import dimensions
from .rules import SplitRules, TensorRule, shipped_names


class Placement(NamedTuple):
    name: str
    """On its stage."""
    stage: int
    split: Split | None = None
    padded: int | None = None
    """The length of the split axis with padding, if it needs any."""

    def shards(self, tensor: Tensor, tp: int) -> list[Tensor]:
        """What each tensor-parallel rank holds of the weight, or of a slot shaped like it."""
        if self.split is None:
            return [tensor] * tp
        return self.split.shards(tensor.pad(self.split.axis, self.padded) if self.padded else tensor, tp)


def count_of(value: int | str, checkpoint: Checkpoint, sizes: dict[str, int]) -> int:
    """A number in a rule, which may be given as a config key."""
    if isinstance(value, int):
        return value
    found = sizes.get(value, checkpoint.config.get(value))
    if type(found) is not int or found < 1:
        raise missing_fact(
            "num_attention_heads" if value == "num_key_value_heads" else value, "to split without cutting a head"
        )
    return found


def split_of(
    rule: TensorRule, name: str, tensor: Tensor, checkpoint: Checkpoint, sizes: dict[str, int]
) -> Split | None:
    if rule.split is None:
        return None
    if not -tensor.ndim <= rule.split < tensor.ndim:
        raise RefusedError(f"its rule splits axis {rule.split}, but its shape is {list(tensor.shape)}", tensor=name)
    return Split(rule.split % tensor.ndim, [count_of(part, checkpoint, sizes) for part in rule.parts])


def place(
    checkpoint: Checkpoint, rules: SplitRules, layout: Layout, stage_sizes: Sequence[int] | None = None
) -> dict[str, Placement]:
    """A placement for each weight and each alias of a tied one."""
    tensors = checkpoint.with_aliases()
    tp, pp, vpp = layout.tp or 1, layout.pp or 1, layout.vpp or 1
    homes = (
        _stages(list(tensors), rules, pp, vpp, stage_sizes)
        if pp > 1
        else {name: Placement(name, 0) for name in tensors}
    )
    if tp == 1:
        return homes
    if bound := [*checkpoint.packed, *(names[0] for names in quantized_sets(checkpoint))]:
        message = f"quantized weights cannot be split apart from their scales: {shorten(bound)}"
        raise RefusedError(message, remedy="--tp 1 would work, with any --pp or --dp.")
    chosen = {name: rules.rule_for(name) for name in tensors}
    _require_covered(
        [name for name, rule in chosen.items() if rule is None],
        rules,
        "--tp 1 would work" if rules.tensors else "Only --tp 1 --pp 1 would work",
    )
    sizes, divisors = dimensions(checkpoint), {}
    for name, rule in chosen.items():
        split = split_of(rule, name, tensors[name], checkpoint, sizes) if rule else None
        if rule is None or split is None:
            continue
        length = tensors[name].shape[split.axis]
        if rule.pad:
            padded = checkpoint.facts.get("padded_vocab_size") or round_up(length, tp)
            if padded < length or padded % tp:
                raise UsageError(
                    f"padded_vocab_size {padded} must be at least {length} and a multiple of --tp {tp}", tensor=name
                )
            homes[name] = homes[name]._replace(split=split, padded=padded if padded > length else None)
            continue
        try:
            divisors[f"a length of {length} in {name}"] = gcd(*split.sizes(length))
        except ValueError as error:
            raise RefusedError(str(error), tensor=name, remedy="Check `parts` in its rule.") from None
        if rule.units is not None:
            units = count_of(rule.units, checkpoint, sizes)
            divisors = {
                f"{rule.units} = {units}" if isinstance(rule.units, str) else f"the {units} units of {name}": units,
                **divisors,
            }
        homes[name] = homes[name]._replace(split=split)
    if culprit := next((what for what, count in divisors.items() if count % tp), None):
        common = gcd(*divisors.values())
        possible = [degree for degree in range(1, min(common, 4096) + 1) if common % degree == 0]
        raise RefusedError(
            f"--tp {tp} does not divide {culprit}", remedy=f"These degrees would work: {shorten(possible, 12)}."
        )
    return homes


def _stages(
    names: list[str], rules: SplitRules, pp: int, vpp: int, sizes: Sequence[int] | None
) -> dict[str, Placement]:
    layer_of = {name: int(match[1]) for name in names if (match := rules.layer_in(name))}
    ends = {name: rule.stage if (rule := rules.rule_for(name)) else None for name in names if name not in layer_of}
    _require_covered(
        [name for name, stage in ends.items() if stage is None],
        rules,
        "--pp 1 would work" if rules.tensors else "Only --tp 1 --pp 1 would work",
    )
    layers = sorted(set(layer_of.values()))
    if sizes is None and len(layers) < pp * vpp:
        remedy = f"These degrees would work: --pp times --vpp from 1 to {max(len(layers), 1)}."
        raise RefusedError(f"{len(layers)} layers cannot fill {pp * vpp} pipeline chunks", remedy=remedy)
    try:
        stages = stage_layers(len(layers), pp, vpp, sizes)
    except ValueError as error:
        raise UsageError(f"--stage-layers does not fit: {error}") from None
    places = {
        layers[index]: (stage, local)
        for stage, chunks in enumerate(stages)
        for local, index in enumerate(index for chunk in chunks for index in chunk)
    }
    homes = {}
    for name in names:
        stage, local = places[layer_of[name]] if name in layer_of else (0 if ends[name] == "first" else pp - 1, 0)
        homes[name] = Placement(rules.renumbered(name, local) if rules.local_layer_numbers else name, stage)
    return homes


def _require_covered(uncovered: list[str], rules: SplitRules, otherwise: str) -> None:
    if uncovered:
        shipped = ", ".join(shipped_names())
        remedy = f"{otherwise}. Otherwise pass --rules with a TOML file that covers it, or one of: {shipped}."
        raise RefusedError(
            f"no rule in {rules.name} covers {shorten(uncovered)}"
            if rules.tensors
            else f"no rules are shipped for this model, with tensors like {shorten(uncovered, 2)}",
            remedy=remedy,
        )
