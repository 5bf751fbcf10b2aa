"""One weight with its adapter added, rounded where PEFT rounds. A `ValueError` says what does not fit."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any

from ...tensors import dtypes
from ...tensors.computed import Box, Kernel, computed, floats, held, reduce_blocks
from ...tensors.elementwise import cast
from ...tensors.shapes import round_up
from ...tensors.source import Reader
from ...tensors.tensor import Tensor, concat, stack

if TYPE_CHECKING:
    from numpy.typing import NDArray

_TERMS = 256
"""OpenBLAS cuts a longer sum in pieces."""


def _product(left: Tensor, right: Tensor, box: Box) -> NDArray[Any]:
    """Each element summed term by term, as torch does, so that it does not depend on the box.

    BLAS sums in another order at the edges of its tiles: it keeps even and odd terms apart, and has other code for one
    row or a few columns. So every other term is zero here, and both factors are padded.
    """
    import numpy as np

    rows = np.zeros((max(box.shape[0], 2), 2 * left.shape[1]), np.float32)
    rows[: box.shape[0], ::2] = held(left)[box.rows]
    columns = _spaced_columns(right, box.columns.start, box.columns.stop)
    product: NDArray[Any] = rows[:, :_TERMS] @ columns[:_TERMS]
    for start in range(_TERMS, len(columns), _TERMS):
        product += rows[:, start : start + _TERMS] @ columns[start : start + _TERMS]
    return product[: box.shape[0], : box.shape[1]]


@lru_cache(maxsize=4)
def _spaced_columns(right: Tensor, start: int, stop: int) -> NDArray[Any]:
    import numpy as np

    columns = np.zeros((2 * right.shape[0], round_up(stop - start, 16)), np.float32)
    columns[::2, : stop - start] = held(right)[:, start:stop]
    return columns


class _AddProduct(Kernel):
    """weight + scaling x left @ right. With `delta_type`, the second term is first rounded to that."""

    def __init__(self, scaling: float, delta_type: dtypes.DType | None) -> None:
        self.scaling, self.delta_type = scaling, delta_type

    def regions(self, box: Box) -> Sequence[Box | None]:
        return [box, None, None]

    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        import numpy as np

        from ...tensors.values import cast_into, decode

        weight, left, right = inputs
        delta = _product(left, right, box)
        if self.scaling != 1:
            delta *= self.scaling
        if self.delta_type:
            bits = np.empty(delta.shape, self.delta_type.bits())
            cast_into(bits, self.delta_type, delta.view(np.uint32), dtypes.FLOAT32)
            delta = decode(bits, self.delta_type).astype(np.float32, copy=False)
        delta += floats(weight, reader)
        return delta


class _Rescale(Kernel):
    """weight x (magnitude / norm), where those two are a row or a column."""

    def __init__(self, block: Sequence[int]) -> None:
        self.block = tuple(block)

    def regions(self, box: Box) -> Sequence[Box | None]:
        return [box, *[box.blocks(self.block)] * 2]

    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        weight, magnitude, norm = (floats(tensor, reader) for tensor in inputs)
        return magnitude / norm * weight  # type: ignore[no-any-return]


def add_product(
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    rank: int,
    scaling: float,
    name: str,
    *,
    transposed: bool,
    rounds: bool = False,
) -> Tensor:
    """In float32. A `transposed` weight is inputs by outputs. With `rounds`, the product is rounded first."""
    if not (weight.dtype.is_float and a.dtype.is_float and b.dtype.is_float) or min(weight.ndim, a.ndim, b.ndim) < 2:
        raise ValueError(f"expected float matrices, found {weight}, {a} and {b}")
    if a.shape[0] != rank:
        raise ValueError(f"the adapter's config gives it rank {rank}, but lora_A has shape {list(a.shape)}")
    matrix, right, left = (t.reshape(t.shape[0], prod(t.shape[1:])) for t in (weight, a, b))
    if transposed:
        left, right = right.transposed(), left.transposed()
    if (*left.shape, right.shape[1]) != (matrix.shape[0], right.shape[0], matrix.shape[1]):
        raise ValueError(f"it has shape {list(weight.shape)}, but lora_B is {list(b.shape)} and lora_A {list(a.shape)}")
    kernel = _AddProduct(scaling, weight.dtype if rounds and weight.dtype.itemsize < 4 else None)
    return computed(kernel, [matrix, left, right], dtypes.FLOAT32, matrix.shape, name).reshape(*weight.shape)


def with_magnitudes(weight: Tensor, magnitudes: Tensor, name: str, *, transposed: bool) -> Tensor:
    """DoRA: each output's weights are scaled to a trained length."""
    matrix = weight.reshape(weight.shape[0], prod(weight.shape[1:]))
    block = (matrix.shape[0], 1) if transposed else (1, matrix.shape[1])
    norms = reduce_blocks(matrix, block, "norm", name)
    inputs = [matrix, magnitudes.reshape(*norms.shape), norms]
    return computed(_Rescale(block), inputs, dtypes.FLOAT32, matrix.shape, name).reshape(*weight.shape)


def add_to_experts(
    weight: Tensor, a: Tensor, b: Tensor, rank: int, scaling: float, name: str, *, transposed: bool
) -> Tensor:
    """An expert has adjacent rows of A, but every n-th column of B."""
    count = weight.shape[0]
    if a.ndim != 2 or b.ndim != 2 or not a.shape[0] == b.shape[1] == count * rank:
        raise ValueError(f"{count} experts of rank {rank} do not fit lora_A {list(a.shape)} and lora_B {list(b.shape)}")
    factors = zip(a.chunk(count), (b[:, expert::count] for expert in range(count)), strict=True)
    return stack(
        [
            add_product(weight[n], *pair, rank, scaling, name, transposed=transposed, rounds=True)
            for n, pair in enumerate(factors)
        ]
    )


def with_rows(weight: Tensor, tokens: Sequence[int], rows: Tensor, name: str) -> Tensor:
    """Trainable tokens replace their rows."""
    if rows.shape != (len(tokens), *weight.shape[1:]) or not all(0 <= token < weight.shape[0] for token in tokens):
        raise ValueError(f"{len(tokens)} tokens and their rows {list(rows.shape)} do not fit {list(weight.shape)}")
    parts, start = [], 0
    for token, row in sorted({token: row for row, token in enumerate(tokens)}.items()):
        parts += [weight[start:token], cast(rows[row : row + 1], weight.dtype, name)]
        start = token + 1
    return concat([*parts, weight[start:]])
