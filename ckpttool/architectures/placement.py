"""Applying split rules to a model: where each weight goes for given degrees, or why it cannot."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from ..checkpoint.checkpoint import Checkpoint, Layout
from ..checkpoint.layout import Mesh
from ..engine.location import PathLike
from ..errors import RefusedError, UsageError, missing_fact
from ..tensors.shapes import round_up
from ..tensors.sharding import Split
from ..tensors.tensor import Tensor
from ..text import shorten
from .experts import expert_ranks
from .families import HF, find_family, is_shipped
from .plans import Plan, plan_for
from .quantized import quantized_sets
from .recognition import dimensions, recognise
from .rules import SplitRules, TensorRule, family_rules, load_rules, refusal, require_divisor
from .stages import stages_by_plan, stages_by_rules


class Placement(NamedTuple):
    name: str
    """On its stage."""
    stage: int
    split: Split | None = None
    padded: int | None = None
    """The length of the split axis with padding, if it needs any."""
    copies: int = 1
    """How many neighbouring tensor-parallel ranks hold each shard."""
    by_expert: bool = False
    """The split is among the expert-parallel ranks."""
    expert_rank: int | None = None
    """The one expert-parallel rank that holds it."""

    def holders(self, mesh: Mesh) -> list[list[int]]:
        """For each shard, the ranks that hold it, counted within the stage."""
        ranks = range(mesh.dp * mesh.tp)
        if self.split is None:
            return [list(ranks if self.expert_rank is None else ranks[self.expert_rank :: mesh.ep])]
        degree = mesh.ep if self.by_expert else mesh.tp
        return [
            [first + copy for first in ranks[offset::degree] for copy in range(self.copies)]
            for offset in range(0, degree, self.copies)
        ]

    def shards(self, tensor: Tensor, count: int) -> list[Tensor]:
        """Of the weight, or of a slot shaped like it."""
        if self.split is None:
            return [tensor]
        return self.split.shards(tensor.pad(self.split.axis, self.padded) if self.padded else tensor, count)


def rules_for(checkpoint: Checkpoint, given: PathLike | None) -> SplitRules | Plan:
    """The user's rules, else transformers' plan, else those of the model's family, else none."""
    if given is not None:
        return load_rules(given)
    found, model_type = recognise(checkpoint), checkpoint.config.get("model_type")
    name = next(iter(found.family.namings[found.naming].rules), None) if found else None
    if not found or (found.naming == HF and is_shipped(found.family)):
        has_own_rules = name and found and found.family is find_family(model_type)
        if (plan := plan_for(checkpoint)) and (plan.is_complete or not has_own_rules):
            return plan
    if found and name:
        return family_rules(found.family, found.naming, name)
    return SplitRules(f"the model type {model_type}" if model_type else "this model")


def _count_of(value: int | str, checkpoint: Checkpoint, sizes: dict[str, int]) -> int:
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
    return Split(rule.split % tensor.ndim, [_count_of(part, checkpoint, sizes) for part in rule.parts])


def place(
    checkpoint: Checkpoint, rules: SplitRules | Plan, layout: Layout, stage_sizes: Sequence[int] | None = None
) -> dict[str, Placement]:
    """A placement for each weight and each alias of a tied one."""
    names, mesh = list(checkpoint.with_aliases()), layout.mesh()
    if mesh.pp == 1:
        stages = {name: (name, 0) for name in names}
    elif isinstance(rules, Plan):
        stages = stages_by_plan(rules, mesh.pp, mesh.vpp, stage_sizes)
    else:
        stages = stages_by_rules(names, rules, mesh.pp, mesh.vpp, stage_sizes)
    homes = {name: Placement(*home) for name, home in stages.items()}
    experts = expert_ranks(checkpoint, mesh.ep) if mesh.ep > 1 else {}
    stacked = [name for name, rank in experts.items() if rank is None]
    if mesh.tp > 1 or stacked:
        bound = [*checkpoint.packed, *(names[0] for names in quantized_sets(checkpoint))]
        if bound := bound if mesh.tp > 1 else sorted({*bound} & {*stacked}):
            message = f"quantized weights cannot be split apart from their scales: {shorten(bound)}"
            raise RefusedError(message, remedy=f"--tp 1{' --ep 1' * bool(stacked)} would work, with any --pp or --dp.")
    if mesh.tp > 1:
        homes |= _split(checkpoint, rules, {name: homes[name] for name in names if name not in experts}, mesh.tp)
    for name, rank in experts.items():
        whole = homes[name]._replace(expert_rank=rank)
        homes[name] = whole._replace(split=Split(0), by_expert=True) if rank is None else whole
    return homes


def _split(
    checkpoint: Checkpoint, rules: SplitRules | Plan, homes: dict[str, Placement], tp: int
) -> dict[str, Placement]:
    tensors, chosen = checkpoint.with_aliases(), {name: rules.rule_for(name) for name in homes}
    if uncovered := [name for name, rule in chosen.items() if rule is None]:
        has_rules = isinstance(rules, Plan) or rules.tensors
        raise refusal(rules.why_uncovered(uncovered), "--tp 1" if has_rules else "Only --tp 1 --pp 1")
    names_keys = any(isinstance(n, str) for rule in chosen.values() if rule for n in (*rule.parts, rule.units))
    sizes = dimensions(checkpoint) if names_keys else dict[str, int]()
    units: dict[str, int] = {}
    copied: dict[str, int] = {}
    lengths: dict[str, int] = {}
    for name, rule in chosen.items():
        split = split_of(rule, name, tensors[name], checkpoint, sizes) if rule else None
        if rule is None or split is None:
            continue
        length, copies = tensors[name].shape[split.axis], 1
        if rule.pad:
            padded = checkpoint.facts.get("padded_vocab_size") or round_up(length, tp)
            if padded < length or padded % tp:
                raise UsageError(
                    f"padded_vocab_size {padded} must be at least {length} and a multiple of --tp {tp}", tensor=name
                )
            homes[name] = homes[name]._replace(split=split, padded=padded if padded > length else None)
            continue
        try:
            shortest = gcd(*split.sizes(length))
        except ValueError as error:
            raise RefusedError(str(error), tensor=name, remedy="Check `parts` in its rule.") from None
        may_copy = False
        if rule.units is not None:
            count = _count_of(rule.units, checkpoint, sizes)
            what = f"{rule.units} = {count}" if isinstance(rule.units, str) else f"the {count} heads in {name}"
            may_copy = rule.copy and length % count == 0
            (copied if may_copy else units)[what] = count
            copies = max(tp // count, 1) if may_copy else 1
        if not may_copy:
            lengths[f"a length of {length} in {name}"] = shortest
        homes[name] = homes[name]._replace(split=split, copies=copies)
    require_divisor("tp", tp, units | lengths, copied)
    return homes
