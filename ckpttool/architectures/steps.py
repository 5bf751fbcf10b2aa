"""The reversible steps by which a framework rearranges a family's tensors. Weights, biases and slots all take them."""

from collections.abc import Callable, Sequence

from ..engine.tables import Table
from ..tensors.build import full
from ..tensors.dtypes import FLOAT32
from ..tensors.elementwise import weighted_sum
from ..tensors.sharding import Split
from ..tensors.tensor import Tensor, concat

Sizes = Callable[[str], int]
"""Gives a dimension of the model by its config key, or refuses."""


class Step(Table):
    """One of several changes, each named by its key."""

    transpose: bool = False
    fuse: Sequence[str | int] = ()
    """Stack rows in this ratio."""
    groups: str | None = None
    """With `fuse`, each group's rows of every part stay together."""
    unfuse: Sequence[str | int] = ()
    add: float = 0
    """To each value, in float32. A norm may be stored as its distance from 1."""
    pile: int = 0
    """Cut the rows into so many equal parts, along a new first axis."""
    pair_rotary_rows: int = 0
    """Transformers rotates the two halves of a head against each other, and others adjacent rows.

    Only so many of the first tensors are reordered: queries and keys, but not values.
    """

    def __post_init__(self) -> None:
        if sum(map(bool, (self.transpose, self.fuse, self.unfuse, self.add, self.pile, self.pair_rotary_rows))) != 1:
            raise ValueError("a step must have exactly one of transpose, fuse, unfuse, add, pile and pair_rotary_rows")

    def apply(self, tensors: list[Tensor], size: Sizes, *, forwards: bool) -> list[Tensor]:
        if self.transpose:
            return [tensor.transposed() for tensor in tensors]
        if self.add:
            offsets = (full(FLOAT32, t.shape, self.add if forwards else -self.add) for t in tensors)
            return [weighted_sum([offset, t], [1, 1]) for offset, t in zip(offsets, tensors, strict=True)]
        if self.pile:
            if not forwards and any(tensor.shape[0] != self.pile for tensor in tensors):
                raise ValueError(f"its first axis must have length {self.pile}")
            return [
                t.reshape(self.pile, -1, *t.shape[1:]) if forwards else t.reshape(-1, *t.shape[2:]) for t in tensors
            ]
        if count := self.pair_rotary_rows:
            axes = (2, size("head_dim") // 2)[:: 1 if forwards else -1]
            rotated = (
                t.reshape(-1, *axes, t.numel // t.shape[0]).permute(0, 2, 1, 3).reshape(*t.shape)
                for t in tensors[:count]
            )
            return [*rotated, *tensors[count:]]
        groups, rest = size(self.groups) if self.groups else 1, tensors[0].shape[1:]
        grouped = [tensor.reshape(groups, -1, *rest) for tensor in tensors]
        if forwards == bool(self.fuse):
            return [concat(grouped, 1).reshape(-1, *rest)]
        ratio = Split(1, [size(part) if isinstance(part, str) else part for part in self.fuse or self.unfuse])
        return [part.reshape(-1, *rest) for part in grouped[0].split(ratio.sizes(grouped[0].shape[1]), 1)]
