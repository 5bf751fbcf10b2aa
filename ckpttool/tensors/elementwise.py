"""Tensors computed element by element from others: casts, scaling, and whatever an adapter needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from . import dtypes
from .build import sources_of
from .computed import Computed, Kernel
from .dtypes import DType
from .shapes import Shape
from .source import Reader
from .striped import Striped
from .tensor import Tensor, View, zeros

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ELEMENTS_AT_ONCE = 1 << 20


class Operation(ABC):
    """A picklable function of equally shaped blocks."""

    checks_values = False
    """Whether it reports results that are not finite."""

    @abstractmethod
    def apply(self, inputs: Sequence[Tensor], out: NDArray[Any], reader: Reader) -> None:
        """Read `inputs` through `reader`, and put the result's bits in `out`."""


class Mapped(Tensor):
    __slots__ = ("inputs", "operation")

    def __init__(self, operation: Operation, inputs: list[Tensor], dtype: DType) -> None:
        self.operation, self.inputs, self.dtype, self.shape = operation, inputs, dtype, inputs[0].shape

    def operands(self) -> Sequence[Tensor]:
        return self.inputs

    def uncropped(self) -> Tensor | None:
        return self.inputs[0].uncropped() if len(self.inputs) == 1 else None

    def fill(self, out: NDArray[Any], reader: Reader) -> None:
        if self.numel <= _ELEMENTS_AT_ONCE:
            self.operation.apply(self.inputs, out, reader)
            return
        # Halve the tensor to bound the operation's memory, along the axis that is outermost in the file.
        leaf = next(self.views())
        strides = leaf.strides if leaf.ndim == self.ndim else (0,) * self.ndim
        axis = max((axis for axis, length in enumerate(self.shape) if length > 1), key=strides.__getitem__)
        for start, stop in pairwise((0, self.shape[axis] // 2, self.shape[axis])):
            self.narrow(axis, start, stop).fill(out[(*(slice(None),) * axis, slice(start, stop))], reader)

    def _take(self, axis: int, indices: range) -> Tensor:
        return Mapped(self.operation, [tensor.take(axis, indices) for tensor in self.inputs], self.dtype)

    def _permute(self, order: Shape) -> Tensor:
        return Mapped(self.operation, [tensor.permute(*order) for tensor in self.inputs], self.dtype)

    def _reshape(self, shape: Shape) -> Tensor:
        return Mapped(self.operation, [tensor.reshape(*shape) for tensor in self.inputs], self.dtype)


def map_elements(operation: Operation, inputs: Sequence[Tensor], dtype: DType) -> Tensor:
    if any(tensor.shape != inputs[0].shape for tensor in inputs):
        raise ValueError(f"the shapes of {list(inputs)} differ")
    return Mapped(operation, list(inputs), dtype) if inputs[0].numel else zeros(dtype, inputs[0].shape)


def walk_nodes(tensors: Iterable[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """The tensors and all under them but views, each with a number that is the same in every process."""
    nodes = list(dict.fromkeys(tensors))
    seen = set(nodes)
    for place, node in enumerate(nodes):
        yield place, node
        if type(node) is not Striped or not node.stripes.are_plain:
            inner = [operand for operand in node.operands() if type(operand) is not View and operand not in seen]
            seen.update(inner)
            nodes += inner


def walk_operations(tensors: Iterable[Tensor]) -> Iterator[tuple[int, Operation | Kernel]]:
    """Each computation under `tensors`, with its node's number."""
    return ((place, node.operation) for place, node in walk_nodes(tensors) if isinstance(node, Mapped | Computed))


def checks_itself(tensor: Tensor) -> bool:
    """Whether it is computed, and reports values that are not finite. Another check would compute it again."""
    return type(tensor) is not View and any(operation.checks_values for _, operation in walk_operations([tensor]))


def changes_values(before: Sequence[Tensor], after: Sequence[Tensor]) -> bool:
    """Whether `after` has values that are neither zeros nor rearranged elements of `before`."""
    if not (new := set(after).difference(before)):
        return False
    computed = {id(operation) for _, operation in walk_operations(new)}
    if computed and not computed <= {id(operation) for _, operation in walk_operations(before)}:
        return True
    return not sources_of(new) <= sources_of([*before, zeros(dtypes.UINT8, ())])


class Rounding(NamedTuple):
    target: DType
    keep_nonzero: bool

    def apply(self, tensor: Tensor, out: NDArray[Any], reader: Reader) -> list[str]:
        """What became of values that the target cannot hold."""
        from .values import cast_into

        bits = tensor.peek(reader)
        losses = [f"overflow {self.target}"] if cast_into(out, self.target, bits, tensor.dtype) else []
        if self.keep_nonzero and ((out == 0) & (bits != 0)).any():
            losses.append(f"{self.target} rounds to zero")
        return losses


class _Cast(Operation):
    def __init__(self, rounding: Rounding, name: str) -> None:
        self.rounding, self.name = rounding, name

    def apply(self, inputs: Sequence[Tensor], out: NDArray[Any], reader: Reader) -> None:
        reader.losses.update(
            f"{self.name} has values that {loss}" for loss in self.rounding.apply(inputs[0], out, reader)
        )


class _JoinedCast(Operation):
    """One cast of tensors that lie end to end, between the offsets `bounds`. Only a loss makes it tell them apart."""

    def __init__(self, rounding: Rounding, names: list[str], bounds: list[int]) -> None:
        self.rounding, self.names, self.bounds = rounding, names, bounds

    def apply(self, inputs: Sequence[Tensor], out: NDArray[Any], reader: Reader) -> None:
        (view,) = inputs
        assert isinstance(view, View)
        if self.rounding.apply(view, out, reader):
            places = (min(max(bound - view.offset, 0) // view.dtype.itemsize, view.numel) for bound in self.bounds)
            for name, (start, stop) in zip(self.names, pairwise(places), strict=True):
                if start < stop:
                    _Cast(self.rounding, name).apply([view.narrow(0, start, stop)], out[start:stop], reader)


def rounding_of(item: object) -> Rounding | None:
    """None unless it is a cast."""
    return item.operation.rounding if type(item) is Mapped and type(item.operation) is _Cast else None


def joined_casts(casts: Sequence[Any], inputs: View) -> Tensor:
    """Casts with one rounding as one flat tensor. `inputs` holds the views that they read, end to end."""
    bounds = [*(each.inputs[0].offset for each in casts), inputs.offset + inputs.nbytes]
    operation = _JoinedCast(casts[0].operation.rounding, [each.operation.name for each in casts], bounds)
    return Mapped(operation, [inputs], casts[0].dtype)


def cast(tensor: Tensor, dtype: DType, name: str, keep_nonzero: bool = False) -> Tensor:
    """Round floats as torch does. An overflow is reported, under `name`, as a loss when the tensor is written."""
    if tensor.dtype == dtype:
        return tensor
    if not (tensor.dtype.is_float and dtype.is_float):
        raise ValueError(f"{name}: only floats can be cast, not {tensor.dtype} to {dtype}")
    if isinstance(tensor, Computed) and tensor.dtype == dtypes.FLOAT32 and dtype.itemsize < 4 and not keep_nonzero:
        return tensor.rounded_to(dtype)
    return map_elements(_Cast(Rounding(dtype, keep_nonzero), name), [tensor], dtype)


class _WeightedSum(Operation):
    def __init__(self, factors: Sequence[float]) -> None:
        self.factors = factors

    def apply(self, inputs: Sequence[Tensor], out: NDArray[Any], reader: Reader) -> None:
        import numpy as np

        from .values import cast_into, decode

        terms = [
            decode(tensor.peek(reader), tensor.dtype).astype(np.float64) * factor
            for tensor, factor in zip(inputs, self.factors, strict=True)
        ]
        cast_into(out, inputs[0].dtype, np.asarray(sum(terms[1:], terms[0])).view(np.uint64), dtypes.FLOAT64)


def weighted_sum(tensors: Sequence[Tensor], factors: Sequence[float]) -> Tensor:
    """The sum of float tensors times numbers, in the first tensor's dtype."""
    return map_elements(_WeightedSum(factors), tensors, tensors[0].dtype)
