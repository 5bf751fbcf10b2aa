"""Element-cyclic distributions over a grid of ranks that is filled column by column."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import isqrt
from typing import Any, NamedTuple

from ckpttool.adapter import Tensor, UsageError, faults, interleave, missing_fact

Distribution = tuple[str, str]
HEIGHT_FACT = "grid_height"


class Grid(NamedTuple):
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.height} x {self.width}"

    @property
    def ranks(self) -> int:
        return self.height * self.width

    def cycle(self, code: str, rank: int) -> tuple[int, int]:
        """The first index that a rank holds along an axis, and the stride."""
        column, row = divmod(rank, self.height)
        if code in ("VC", "VR"):
            return rank if code == "VC" else column + self.width * row, self.ranks
        return (row, self.height) if code == "MC" else (column, self.width) if code == "MR" else (0, 1)

    def indices(self, distribution: Distribution, shape: Sequence[int], rank: int) -> list[range]:
        cycles = (self.cycle(code, rank) for code in distribution)
        return [range(first, length, stride) for (first, stride), length in zip(cycles, shape, strict=True)]

    def block(self, matrix: Tensor, distribution: Distribution, rank: int) -> Tensor:
        rows, columns = self.indices(distribution, matrix.shape, rank)
        return matrix.take(0, rows).take(1, columns)

    def holders(self, distribution: Distribution) -> dict[tuple[int, int], list[int]]:
        """The ranks that hold each block, by its first row and column."""
        found: dict[tuple[int, int], list[int]] = {}
        for rank in range(self.ranks):
            first_row, first_column = (self.cycle(code, rank)[0] for code in distribution)
            found.setdefault((first_row, first_column), []).append(rank)
        return found

    def join(self, distribution: Distribution, blocks: Sequence[Tensor]) -> Tensor:
        """Join the ranks' blocks into the whole matrix. A replicated block is taken from its lowest rank."""
        holders = self.holders(distribution)
        rows, columns = (range(self.cycle(code, 0)[1]) for code in distribution)
        return interleave([interleave([blocks[holders[row, column][0]] for row in rows]) for column in columns], 1)


def all_grids(ranks: int) -> list[Grid]:
    return [Grid(height, ranks // height) for height in range(1, ranks + 1) if ranks % height == 0]


def default_grid(ranks: int) -> Grid:
    return next(grid for grid in all_grids(ranks) if grid.height >= isqrt(ranks))


def given_grid(ranks: int, height: object) -> Grid:
    for grid in all_grids(ranks):
        if str(grid.height) == str(height):
            return grid
    raise UsageError(f"a grid of {ranks} ranks cannot have {height} rows", remedy="Give a divisor of the rank count.")


class Blocks(NamedTuple):
    """A matrix, and the size of each rank's block of it."""

    distribution: Distribution
    shape: tuple[int, int]
    sizes: tuple[tuple[int, int], ...]

    def indices(self, grid: Grid) -> Iterable[list[range]]:
        return (grid.indices(self.distribution, self.shape, rank) for rank in range(grid.ranks))

    def fits(self, grid: Grid) -> bool:
        return all(tuple(map(len, found)) == size for found, size in zip(self.indices(grid), self.sizes, strict=True))


def infer_grids(matrices: Mapping[Blocks, str], ranks: int, facts: Mapping[str, Any], folder: object) -> list[Grid]:
    """The grids that explain every block, the likeliest first. All of them give the same matrices."""
    candidates = [given_grid(ranks, facts[HEIGHT_FACT])] if HEIGHT_FACT in facts else all_grids(ranks)
    for blocks, name in matrices.items():
        candidates = [grid for grid in candidates if blocks.fits(grid)]
        if not candidates:
            given = f" with {facts[HEIGHT_FACT]} rows" if HEIGHT_FACT in facts else ""
            message = (
                f"its blocks fit no grid of {ranks} ranks{given}: rank folders are missing or mixed up, "
                "or the run used sub-grid parallelism, which cannot be read"
            )
            raise faults.RANK_MISSING.error(message, file=folder, tensor=name)
    for grid in candidates[1:]:
        for blocks in matrices:
            if any(a != b and all(a) for a, b in zip(blocks.indices(grid), blocks.indices(candidates[0]), strict=True)):
                raise missing_fact(HEIGHT_FACT, f"to choose between the grids {candidates[0]} and {grid}")
    return sorted(candidates, key=lambda grid: grid != default_grid(ranks))
