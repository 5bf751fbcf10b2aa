"""Actions that look at values: how two tensors differ, and what one holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .jobs import Action, Block

_CHUNK = 1 << 16


class Gap(NamedTuple):
    """How many elements differ, by how much at most, and the flat index of the first."""

    differing: int = 0
    largest: float = 0.0
    largest_relative: float = 0.0
    first: int | None = None

    def plus(self, other: Gap) -> Gap:
        first = other.first if self.first is None else self.first
        return Gap(self.differing + other.differing, max(self[1], other[1]), max(self[2], other[2]), first)


class Compare(Action[list[Gap]]):
    """The gap from the first tensor to each other one. NaN equals NaN. `exact` also tells 0.0 from -0.0."""

    def __init__(self, atol: float = 0.0, rtol: float = 0.0, exact: bool = False) -> None:
        self.atol, self.rtol, self.exact = atol, rtol, exact

    def run(self, blocks: Sequence[Block], start: int) -> list[Gap]:
        return [self._gap(blocks[0], other, start) for other in blocks[1:]]

    def merge(self, first: list[Gap], second: list[Gap]) -> list[Gap]:
        return [one.plus(other) for one, other in zip(first, second, strict=True)]

    def _gap(self, first: Block, second: Block, start: int) -> Gap:
        import numpy as np

        from ..tensors.values import decode

        ours, theirs = first.bits(), second.bits()
        same_type = first.dtype == second.dtype
        word = "u8" if ours.nbytes % 8 == 0 else "u1"
        if same_type and np.array_equal(ours.view(word), theirs.view(word)):
            return Gap()
        total = Gap()
        for offset in range(0, ours.size, _CHUNK):
            part = slice(offset, offset + _CHUNK)
            a, b = decode(ours[part], first.dtype), decode(theirs[part], second.dtype)
            wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
            with np.errstate(all="ignore"):
                differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
                if self.exact and same_type:
                    differs = ours[part] != theirs[part]
                size = np.abs(b.astype(wide))
                gap = np.abs(a.astype(wide) - b.astype(wide))
                if self.atol or self.rtol:
                    differs &= ~(np.isfinite(gap) & (gap <= self.atol + self.rtol * size))
                if differs.any():
                    gap = np.nan_to_num(gap[differs], nan=np.inf, posinf=np.inf)
                    scale = np.maximum(size[differs], np.abs(a[differs].astype(wide)))
                    relative = np.nan_to_num(np.where(gap > 0, gap / scale, 0), nan=np.inf, posinf=np.inf)
                    where = start + offset + int(differs.argmax())
                    total = total.plus(Gap(gap.size, float(gap.max()), float(relative.max()), where))
        return total


class Distance(Action[tuple[float, float]]):
    """The squared norms of the second tensor minus the first, and of the first."""

    def run(self, blocks: Sequence[Block], start: int) -> tuple[float, float]:
        import numpy as np

        first, second = (block.values() for block in blocks)
        with np.errstate(all="ignore"):
            gap, size = (float(np.einsum("i,i", x, x, dtype=np.float64)) for x in (second - first, first))
        return gap, size

    def merge(self, first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
        return first[0] + second[0], first[1] + second[1]


class Statistics(NamedTuple):
    """Statistics of the finite elements. Complex numbers count by their magnitude."""

    finite: int = 0
    non_finite: int = 0
    zeros: int = 0
    min: float = math.inf
    max: float = -math.inf
    mean: float = 0.0
    squared_deviations: float = 0.0

    @property
    def std(self) -> float:
        return math.sqrt(self.squared_deviations / max(self.finite, 1))

    @property
    def norm(self) -> float:
        return math.sqrt(self.squared_deviations + self.finite * self.mean * self.mean)


class Summarise(Action[Statistics]):
    def run(self, blocks: Sequence[Block], start: int) -> Statistics:
        import numpy as np

        from ..tensors.values import decode

        bits, total = blocks[0].bits(), Statistics()
        for offset in range(0, bits.size, _CHUNK):
            found = decode(bits[offset : offset + _CHUNK], blocks[0].dtype)
            with np.errstate(all="ignore"):
                values = (np.abs(found) if found.dtype.kind == "c" else found).astype(np.float64)
                if not math.isfinite(values.sum()):
                    values = values[np.isfinite(values)]
                part = Statistics(values.size, found.size - values.size, values.size - int(np.count_nonzero(values)))
                if values.size:
                    part = part._replace(min=float(values.min()), max=float(values.max()), mean=float(values.mean()))
                    values -= part.mean
                    part = part._replace(squared_deviations=float(np.einsum("i,i", values, values)))
            total = self.merge(total, part)
        return total

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        finite = first.finite + second.finite
        share, shift = second.finite / max(finite, 1), second.mean - first.mean
        return Statistics(
            finite,
            first.non_finite + second.non_finite,
            first.zeros + second.zeros,
            min(first.min, second.min),
            max(first.max, second.max),
            first.mean + shift * share,
            first.squared_deviations + second.squared_deviations + shift * shift * first.finite * share,
        )
