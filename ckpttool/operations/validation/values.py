"""The rules about values. A parameter's weight and slots are one job, so that each byte is read once."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ...checkpoint.checkpoint import Checkpoint, Optimizer
from ...checkpoint.optimizers.kinds import DIVISOR_SLOTS
from ...engine.jobs import Job
from ...findings import Finding, Rule
from ...tensors.build import file_of
from ...tensors.shapes import Shape
from ...tensors.tensor import Reshaped, Tensor
from ...tensors.values import SPACING, UNDERFLOW
from ...text import pluralize, shorten
from . import adam, rules
from .numbers import MOST_HOLES, SHORTEST_HOLE, Bound, Count, Counts, Read, Tally
from .structure import known_family

_SUMS_OF_SQUARES = DIVISOR_SLOTS | {"exp_avg_sq_row", "exp_avg_sq_col", "acc_delta"}
_MASK = re.compile(r"mask|causal|(attn|attention)[._]bias$", re.IGNORECASE)
_RUNNING_EXTREME = re.compile(r"(^|[._])(min|max)_vals?$|(^|[._])best[^.]*$")
_ADAPTER = re.compile(r"lora|adapter", re.IGNORECASE)
_WEIGHT = re.compile(r"(weight|kernel|embeddings)(:0)?$")


class _Member(NamedTuple):
    key: str
    tensor: Tensor
    optimizer: Optimizer | None = None
    slot: str | None = None

    def finding(self, rule: Rule, message: str) -> Finding:
        return rule.finding(message, file=file_of(self.tensor), tensor=self.key)


class _Parameter(NamedTuple):
    """The tensors of one name and shape, and how they are scanned."""

    name: str
    members: list[_Member]
    action: Count
    limits: list[adam.Limit]
    """One for each of the action's bounds."""
    tensors: list[Tensor]
    row: int
    """The elements in a row, in the order of the scan."""


class ValueScan:
    """Run `jobs`, and give their results to `findings`."""

    def __init__(self, checkpoint: Checkpoint, sound: Collection[str] = ()) -> None:
        """`sound` names weights that need no scan."""
        self._checkpoint = checkpoint
        self._settings = {optimizer: optimizer.settings_of() for optimizer in checkpoint.optimizers}
        self._counters: list[_Member] = []
        sets: dict[tuple[str, Shape], list[_Member]] = defaultdict(list)
        for name, member in _members(checkpoint, sound):
            tensor = member.tensor
            if member.slot == "step" and tensor.numel == 1 and tensor.dtype.kind in ("float", "int", "uint"):
                self._counters.append(member)
            elif tensor.numel and tensor.dtype.kind in ("float", "complex"):
                sets[name, tensor.shape].append(member)
        self._parameters = [self._parameter(name, members) for (name, _), members in sets.items()]
        self.jobs = [
            *(Job(parameter.action, parameter.tensors) for parameter in self._parameters),
            *(Job(Read(), [counter.tensor]) for counter in self._counters),
        ]

    def findings(self, results: Sequence[Any]) -> Iterator[Finding]:
        scanned: list[tuple[_Parameter, Counts]] = list(zip(self._parameters, results, strict=False))
        for parameter, counts in scanned:
            yield from _impossible_values(parameter, counts)
            yield from _broken_bounds(parameter, counts)
            yield from _mismatched_masters(parameter, counts)
            yield from _holes(parameter, counts)
        yield from self._zero_weights(scanned)
        for optimizer in self._checkpoint.optimizers:
            yield from self._zero_moments(optimizer, scanned)
            yield from self._uneven_steps(optimizer, [values[0] for values in results[len(scanned) :]])

    def _parameter(self, name: str, members: list[_Member]) -> _Parameter:
        first = members[0]
        is_weight = first.key.startswith("model/") and name not in self._checkpoint.packed
        places = {(m.optimizer, m.slot): place for place, m in enumerate(members) if m.tensor.dtype in SPACING}
        bounds, limits = [], []
        for optimizer, settings in self._settings.items():
            mean, square = places.get((optimizer, "exp_avg")), places.get((optimizer, "exp_avg_sq"))
            if mean is None or square is None:
                continue
            if limit := adam.limit(optimizer, optimizer.state[name], settings.get(name, {}), self._updates(optimizer)):
                narrow = min(members[place].tensor.dtype.itemsize for place in (mean, square)) < 4
                floor = 2 * UNDERFLOW[members[square].tensor.dtype] / (1 - limit.beta2)
                bounds.append(Bound(mean, square, limit.factor * (1.5 if narrow else 1.03), floor))
                limits.append(limit)
        comparable = is_weight and first.tensor.dtype in SPACING
        count = Count(
            squares=[place for place, member in enumerate(members) if member.slot in _SUMS_OF_SQUARES],
            bounds=bounds,
            masters=[place for (_, slot), place in places.items() if slot == "master" and comparable],
            holes=comparable and first.tensor.ndim > 1 and bool(_WEIGHT.search(name)) and not _MASK.search(name),
        )
        return _Parameter(name, members, count, limits, *_in_storage_order([member.tensor for member in members]))

    def _updates(self, optimizer: Optimizer) -> int | None:
        """An upper bound on the updates made. It takes the larger step count, since either may be wrong."""
        return max(optimizer.step, self._checkpoint.trainer.step or 0) + 1 if optimizer.step else None

    @cached_property
    def _is_known_model(self) -> bool:
        return known_family(self._checkpoint) is not None

    def _zero_weights(self, scanned: list[tuple[_Parameter, Counts]]) -> Iterator[Finding]:
        checkpoint = self._checkpoint
        weights = [
            (parameter, counts)
            for parameter, counts in scanned
            if parameter.members[0].key.startswith("model/") and _WEIGHT.search(parameter.name)
        ]
        zero = [(p, counts) for p, counts in weights if _is_zero(p, counts.tallies[0]) and p.tensors[0].numel > 1]
        nothing_else = len(zero) == len(weights) > 1
        # Some weights start at zero, and the first update of a warm-up has a learning rate of zero.
        if checkpoint.trainer.step in (0, 1) and not nothing_else:
            return
        for parameter, counts in zero:
            weight = parameter.members[0]
            if (_ADAPTER.search(parameter.name) and not nothing_else) or _MASK.search(parameter.name):
                continue
            trained = not all(_is_zero(parameter, tally) for tally in counts.tallies)
            message = f"all of its {weight.tensor.numel:,} values are zero"
            if weight.tensor.ndim > 1:
                certain = trained or nothing_else or self._is_known_model
                yield weight.finding(rules.ZERO_WEIGHT if certain else rules.ZERO_TENSOR, message)
            elif trained or (checkpoint.naming is None and self._is_known_model):
                yield weight.finding(rules.ZERO_TENSOR, message)

    def _zero_moments(self, optimizer: Optimizer, scanned: list[tuple[_Parameter, Counts]]) -> Iterator[Finding]:
        if not optimizer.step:
            return
        squares = []
        for parameter, counts in scanned:
            for bound, limit in zip(parameter.action.bounds, parameter.limits, strict=True):
                mean = parameter.members[bound.exp_avg]
                if mean.optimizer is optimizer:
                    no_mean, no_square = (_is_zero(parameter, counts.tallies[place]) for place in bound[:2])
                    squares.append(no_square)
                    # Long without gradients, exp_avg underflows well before exp_avg_sq does.
                    if no_mean and not no_square and limit.beta1 ** min(abs(optimizer.step), 10**6) > 1e-20:
                        yield mean.finding(rules.ZERO_MOMENTS, "exp_avg is all zeros, but exp_avg_sq is not")
        if squares and all(squares):
            message = f"every exp_avg_sq is all zeros after {pluralize(optimizer.step, 'update')}"
            yield rules.ZERO_MOMENTS.finding(message, file=self._checkpoint.path)

    def _uneven_steps(self, optimizer: Optimizer, values: list[float]) -> Iterator[Finding]:
        steps = []
        for counter, value in zip(self._counters, values, strict=True):
            if counter.optimizer is optimizer and 0 <= value < float("inf"):
                steps.append((counter, value))
            elif counter.optimizer is optimizer:
                yield counter.finding(rules.NON_FINITE, f"the step count is {value}")
        latest = max((value for _, value in steps), default=0)
        if behind := [(counter, value) for counter, value in steps if 0 < value < latest]:
            found = shorten(f"{value:.0f}" for value in sorted({value for _, value in behind}))
            message = (
                f"{len(behind):,} of {len(steps):,} parameters are at step {found} and the others at {latest:.0f}: "
                "they had no gradient in some steps, or their file is from an earlier save"
            )
            yield behind[0][0].finding(rules.STEP_DOUBTFUL, message)


def _members(checkpoint: Checkpoint, sound: Collection[str]) -> Iterator[tuple[str, _Member]]:
    for name, tensor in checkpoint.weights.items():
        if name not in sound:
            yield name, _Member(f"model/{name}", tensor)
    for key, optimizer, name, slot in checkpoint.slots():
        yield name, _Member(key, optimizer.state[name][slot], optimizer, slot)
    for key, tensor in checkpoint.nested_state().items():
        yield key, _Member(key, tensor)
    for name, tensor in checkpoint.extras.items():
        yield f"extra/{name}", _Member(f"extra/{name}", tensor)


def _in_storage_order(tensors: list[Tensor]) -> tuple[list[Tensor], int]:
    """The tensors, rearranged alike so that reading them in order reads their files in order, and a row's length."""
    row = tensors[0].shape[-1] if tensors[0].ndim else 1
    bases = [tensor.base for tensor in tensors if isinstance(tensor, Reshaped)]
    if len(bases) == len(tensors) and len({base.shape for base in bases}) == 1:
        tensors = bases
    order = Counter(map(_axes_by_stride, tensors)).most_common(1)[0][0]
    if list(order) == sorted(order):
        return tensors, row
    permuted = [tensor.permute(*order) for tensor in tensors]
    return permuted, permuted[0].shape[-1]


def _axes_by_stride(tensor: Tensor) -> tuple[int, ...]:
    leaf = next(tensor.views(), None)
    axes = range(tensor.ndim)
    if leaf is None or leaf.ndim != tensor.ndim:
        return tuple(axes)
    moving = [axis for axis in axes if leaf.shape[axis] > 1 and leaf.strides[axis]]
    ordered = iter(sorted(moving, key=lambda axis: -leaf.strides[axis]))
    return tuple(next(ordered) if axis in moving else axis for axis in axes)


def _is_zero(parameter: _Parameter, tally: Tally) -> bool:
    return tally.zeros == parameter.tensors[0].numel


def _impossible_values(parameter: _Parameter, counts: Counts) -> Iterator[Finding]:
    for member, tally in zip(parameter.members, counts.tallies, strict=True):
        total, infinite = member.tensor.numel, tally.positive_infinity + tally.negative_infinity
        if tally.nan or (infinite and not _may_be_infinite(parameter, tally)):
            message = f"it holds {tally.nan:,} NaN and {infinite:,} Inf in {total:,} values"
            yield member.finding(rules.NON_FINITE, message)
        if tally.negative and member.slot in _SUMS_OF_SQUARES:
            yield member.finding(rules.NEGATIVE_MOMENT, f"{tally.negative:,} of its {total:,} values are negative")


def _may_be_infinite(parameter: _Parameter, tally: Tally) -> bool:
    """Whether it is a buffer that may hold Inf: an additive mask, or a running minimum or maximum with no data."""
    if any(member.optimizer for member in parameter.members):
        return False
    only_mask_values = tally.zeros + tally.negative_infinity == parameter.tensors[0].numel
    is_mask = _MASK.search(parameter.name) or (only_mask_values and not _WEIGHT.search(parameter.name))
    return bool(_RUNNING_EXTREME.search(parameter.name) or (is_mask and not tally.positive_infinity))


def _broken_bounds(parameter: _Parameter, counts: Counts) -> Iterator[Finding]:
    for bound, limit, excess in zip(parameter.action.bounds, parameter.limits, counts.beyond_bound, strict=True):
        if excess.elements:
            betas = f"the betas {limit.beta1:g} and {limit.beta2:g}" if limit.certain else "Adam's usual betas"
            yield parameter.members[bound.exp_avg_sq].finding(
                rules.ADAM_BOUND if limit.certain else rules.ADAM_BOUND_LIKELY,
                f"|exp_avg| is up to {excess.worst:.3g} times sqrt(exp_avg_sq) in {excess.elements:,} of "
                f"{parameter.tensors[0].numel:,} elements, but {betas} allow {limit.factor:.3g} at most",
            )


def _mismatched_masters(parameter: _Parameter, counts: Counts) -> Iterator[Finding]:
    weight = parameter.members[0].tensor
    for place, excess in zip(parameter.action.masters, counts.from_master, strict=True):
        if excess.elements:
            yield parameter.members[place].finding(
                rules.MASTER_MISMATCH,
                f"{excess.elements:,} of {weight.numel:,} master values do not round to the {weight.dtype} weight; "
                f"they are up to {excess.worst:.3g} away",
            )


def _holes(parameter: _Parameter, counts: Counts) -> Iterator[Finding]:
    """Whole rows of zeros are padding or pruning, so only runs that start or end inside a row count."""
    weight, row = parameter.members[0], parameter.row
    size = weight.tensor.dtype.itemsize
    runs = [(low, high) for low, high in counts.holes or () if (high - low) * size >= SHORTEST_HOLE]
    # Allow two elements of slack, since a value next to a padding row may be zero by chance.
    ragged = [(low, high) for low, high in runs if -low % row > 2 or high % row > 2]
    if 0 < len(ragged) <= MOST_HOLES:
        low, high = ragged[0]
        yield weight.finding(rules.ZEROED_RANGE, f"{(high - low) * size:,} bytes from element {low:,} on are all zero")
