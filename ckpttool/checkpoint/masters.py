"""Master weights that are stored as the bits which their bfloat16 weights lack."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import faults
from ..tensors import dtypes
from ..tensors.elementwise import Operation, mapped
from ..tensors.source import Reader
from ..tensors.tensor import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray


class _AddRemainder(Operation):
    """Transformer Engine rounds the weight up where the remainder, read as a signed number, is negative."""

    def __init__(self, name: str) -> None:
        self.name = name

    def apply(self, inputs: Sequence[Tensor], out: NDArray[Any], reader: Reader) -> None:
        import numpy as np

        weight, remainder = inputs
        values = remainder.peek(reader).view(remainder.dtype.numpy())
        with np.errstate(invalid="ignore"):
            low = values.astype(np.int16)
        if not np.array_equal(low, values):
            raise faults.MALFORMED.error("its master weight's remainders are not 16-bit integers", tensor=self.name)
        out[...] = (weight.peek(reader).astype(np.uint32) << 16) + low.astype(np.int32).view(np.uint32)


def from_remainder(weight: Tensor, remainder: Tensor, name: str) -> Tensor:
    """The float32 master. `remainder` holds 16-bit integers, in any type that is wide enough."""
    return mapped(_AddRemainder(name), [weight, remainder], dtypes.FLOAT32)
