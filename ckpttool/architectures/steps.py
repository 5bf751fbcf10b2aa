"""The reversible steps by which a framework rearranges a family's tensors. Weights, biases and slots all take them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..tensors.sharding import Split
from ..tensors.tensor import Tensor, concat

Sizes = Callable[[str], int]
"""Gives a dimension of the model by its config key, or refuses."""


class Transpose(NamedTuple):
    transpose: bool

    def apply(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        return [tensor.transposed() if self.transpose else tensor for tensor in tensors]

    def undo(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        return self.apply(tensors, size)


class Fuse(NamedTuple):
    """Stack rows in the ratio of `fuse`. With `groups`, each group's rows of every part stay together."""

    fuse: Sequence[str | int]
    groups: str | None = None

    def apply(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        count, rest = size(self.groups) if self.groups else 1, tensors[0].shape[1:]
        return [concat([tensor.reshape(count, -1, *rest) for tensor in tensors], 1).reshape(-1, *rest)]

    def undo(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        rest = tensors[0].shape[1:]
        grouped = tensors[0].reshape(size(self.groups) if self.groups else 1, -1, *rest)
        ratio = Split(1, [size(part) if isinstance(part, str) else part for part in self.fuse])
        return [part.reshape(-1, *rest) for part in grouped.split(ratio.sizes(grouped.shape[1]), 1)]


class Unfuse(NamedTuple):
    unfuse: Sequence[str | int]

    def apply(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        return Fuse(self.unfuse).undo(tensors, size)

    def undo(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        return Fuse(self.unfuse).apply(tensors, size)


class PairRotaryRows(NamedTuple):
    """Transformers rotates the two halves of a head against each other, and others adjacent rows.

    Only so many of the first tensors are reordered: queries and keys, but not values.
    """

    pair_rotary_rows: int

    def apply(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        return self._swap(tensors, 2, size("head_dim") // 2)

    def undo(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        return self._swap(tensors, size("head_dim") // 2, 2)

    def _swap(self, tensors: list[Tensor], outer: int, inner: int) -> list[Tensor]:
        rotated = [
            tensor.reshape(-1, outer, inner, tensor.numel // tensor.shape[0]).permute(0, 2, 1, 3).reshape(*tensor.shape)
            for tensor in tensors[: self.pair_rotary_rows]
        ]
        return [*rotated, *tensors[self.pair_rotary_rows :]]


Step = Transpose | Fuse | Unfuse | PairRotaryRows
