"""What `validate` counts in a block of values.

Each count starts with a cheap test, mostly an integer maximum over the bits. Only a block that fails it is
scanned in full.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...engine.jobs import Action, Block
from ...tensors.dtypes import DType
from ...tensors.values import BLOCK_ELEMENTS, FIRST_NON_FINITE, Excess, decode, rounding_error, scratch_arrays

Bits = NDArray[Any]
Run = tuple[int, int]

SHORTEST_HOLE = 512
"""Bytes in a disk sector."""
MOST_HOLES = 4
"""More runs of zeros than this are a pattern, not damage."""


class Tally(NamedTuple):
    """`zeros` is counted only in blocks that are all zeros or not finite, which is enough to recognise a mask."""

    nan: int = 0
    positive_infinity: int = 0
    negative_infinity: int = 0
    negative: int = 0
    zeros: int = 0


class Bound(NamedTuple):
    """`|exp_avg| <= factor * sqrt(exp_avg_sq + floor)`, for the job's tensors at these two places."""

    exp_avg: int
    exp_avg_sq: int
    factor: float
    floor: float


class Counts(NamedTuple):
    tallies: list[Tally]
    beyond_bound: list[Excess]
    from_master: list[Excess]
    holes: list[Run] | None
    """Runs of zeros in the weight, by flat index; None if they are a pattern."""


class Count(Action[Counts]):
    """All value rules for one parameter. Its weight, if it is among the tensors, comes first."""

    def __init__(self, squares: Sequence[int], bounds: Sequence[Bound], masters: Sequence[int], holes: bool) -> None:
        self.squares, self.bounds, self.masters, self.holes = squares, bounds, masters, holes

    def run(self, blocks: Sequence[Block], start: int) -> Counts:
        bits, dtypes = [block.bits() for block in blocks], [block.dtype for block in blocks]
        with np.errstate(all="ignore"):
            beyond = [_beyond_bound(bits, dtypes, bound) for bound in self.bounds]
            tallies = {place: _tally(bits[place], dtypes[place], is_squares=True) for place in self.squares}
            for (mean, square, _, _), excess in zip(self.bounds, beyond, strict=True):
                # A first moment within the bound of a finite second moment is finite, so it needs no scan.
                if excess is None and tallies[square] == Tally() and bits[mean][0]:
                    tallies[mean] = Tally()
            return Counts(
                [tallies.get(at) or _tally(bits[at], dtypes[at], is_squares=False) for at in range(len(bits))],
                [excess or Excess() for excess in beyond],
                [rounding_error(bits[0], dtypes[0], bits[place], dtypes[place]) for place in self.masters],
                _holes(bits[0], start) if self.holes else None,
            )

    def merge(self, first: Counts, second: Counts) -> Counts:
        return Counts(
            [Tally(*map(int.__add__, a, b)) for a, b in zip(first.tallies, second.tallies, strict=True)],
            list(map(Excess.plus, first.beyond_bound, second.beyond_bound)),
            list(map(Excess.plus, first.from_master, second.from_master)),
            _merge_runs(first.holes, second.holes),
        )


def _tally(bits: Bits, dtype: DType, is_squares: bool) -> Tally:
    if limit := FIRST_NON_FINITE.get(dtype.name):
        # As unsigned numbers, negative values rank highest; as signed ones, positive values do.
        sign, top = 1 << (8 * dtype.itemsize - 1), int(bits.max())
        if top == 0:
            return Tally(zeros=bits.size)
        negatives_pass = sign <= top < (sign + 1 if is_squares else sign + limit)
        if top < limit or (negatives_pass and int(bits.view(f"i{dtype.itemsize}").max()) < limit):
            return Tally()
    values = decode(bits, dtype)
    zeros = int(np.count_nonzero(values == 0))
    if values.dtype.kind == "c":
        values = np.concatenate([values.real, values.imag])
    nan, above, below = (int(np.count_nonzero(test(values))) for test in (np.isnan, np.isposinf, np.isneginf))
    return Tally(nan, above, below, int(np.count_nonzero(values < 0)) - below, zeros)


def _beyond_bound(bits: list[Bits], dtypes: list[DType], bound: Bound) -> Excess | None:
    """None if every element is within the bound, which a NaN is not."""
    excess = None
    for start in range(0, bits[0].size, BLOCK_ELEMENTS):
        mean, square = (decode(bits[at][start : start + BLOCK_ELEMENTS], dtypes[at]) for at in bound[:2])
        (over,) = scratch_arrays(mean.size, np.result_type(mean, square))
        np.multiply(mean, 1 / bound.factor, out=over)
        over *= over
        over -= square
        if not over.max() <= bound.floor:
            # NaN and negative moments have rules of their own.
            beyond = (over > bound.floor) & (square >= 0) & np.isfinite(mean)
            ratios = np.abs(mean[beyond]) / np.sqrt(square[beyond].astype(np.float64))
            excess = (excess or Excess()).plus(Excess(ratios.size, float(ratios.max(initial=0))))
    return excess


def _holes(bits: Bits, start: int) -> list[Run] | None:
    """The long runs of zeros, and any at the block's ends, which may continue in the next block."""
    shortest = SHORTEST_HOLE // bits.itemsize
    if bits[-1] and np.count_nonzero(probes := bits[::shortest]) == probes.size:
        return []
    zero = np.concatenate([[False], bits == 0, [False]])
    changes = zero[1:] != zero[:-1]
    if np.count_nonzero(changes) > 16 + bits.size // 16:
        return None
    runs = np.flatnonzero(changes).reshape(-1, 2)
    runs = runs[(runs[:, 1] - runs[:, 0] >= shortest) | (runs[:, 0] == 0) | (runs[:, 1] == bits.size)]
    return _merge_runs([], [(start + low, start + high) for low, high in runs.tolist()])


def _merge_runs(first: list[Run] | None, second: list[Run] | None) -> list[Run] | None:
    if first is None or second is None or len(first) + len(second) > 64 * MOST_HOLES:
        return None
    if first and second and first[-1][1] == second[0][0]:
        return [*first[:-1], (first[-1][0], second[0][1]), *second[1:]]
    return first + second


class Read(Action[list[float]]):
    """The values of tensors with one element."""

    def run(self, blocks: Sequence[Block], start: int) -> list[float]:
        return [float(block.values()[0]) for block in blocks]

    def merge(self, first: list[float], second: list[float]) -> list[float]:
        return first
