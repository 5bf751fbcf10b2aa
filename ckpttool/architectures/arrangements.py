"""The reversible steps by which a framework rearranges a family's tensors. Weights, biases and slots all take them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ..tensors.sharding import Split
from ..tensors.tensor import Tensor, concat

Sizes = Callable[[str], int]
"""Gives a dimension of the model by its config key, or refuses."""


class Step(Protocol):
    def apply(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]: ...

    def undo(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]: ...


class Transpose:
    def apply(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        return [tensor.transposed() for tensor in tensors]

    undo = apply


class Fuse(NamedTuple):
    """Stack rows in the ratio of `parts`. With `groups`, each group's rows of every part stay together."""

    parts: tuple[str | int, ...]
    groups: str | None = None

    def apply(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        count, rest = size(self.groups) if self.groups else 1, tensors[0].shape[1:]
        return [concat([tensor.reshape(count, -1, *rest) for tensor in tensors], 1).reshape(-1, *rest)]

    def undo(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        rest = tensors[0].shape[1:]
        grouped = tensors[0].reshape(size(self.groups) if self.groups else 1, -1, *rest)
        ratio = Split(1, [size(part) if isinstance(part, str) else part for part in self.parts])
        return [part.reshape(-1, *rest) for part in grouped.split(ratio.sizes(grouped.shape[1]), 1)]


class Inverse(NamedTuple):
    step: Step

    def apply(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        return self.step.undo(tensors, size)

    def undo(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        return self.step.apply(tensors, size)


class PairRotaryRows(NamedTuple):
    """Transformers rotates the two halves of a head against each other, and others adjacent rows.

    The first `tensors` of the list are reordered: queries and keys, but not values.
    """

    tensors: int

    def apply(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        return self._swap(tensors, 2, size("head_dim") // 2)

    def undo(self, tensors: list[Tensor], size: Sizes) -> list[Tensor]:
        return self._swap(tensors, size("head_dim") // 2, 2)

    def _swap(self, tensors: list[Tensor], outer: int, inner: int) -> list[Tensor]:
        rotated = [
            tensor.reshape(-1, outer, inner, tensor.numel // tensor.shape[0]).permute(0, 2, 1, 3).reshape(*tensor.shape)
            for tensor in tensors[: self.tensors]
        ]
        return [*rotated, *tensors[self.tensors :]]
