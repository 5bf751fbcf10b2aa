"""Using master weights: in the place of their weights, or in a format that stores them whole."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..checkpoint.checkpoint import Checkpoint
from ..findings import Rule
from ..tensors.elementwise import Mapped, Operation, mapped
from ..tensors.source import Reader
from ..tensors.tensor import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

MASTER_MISMATCH = Rule(
    "master-mismatch",
    "error",
    "A weight is not its master copy rounded up or down.",
    "Resuming replaces the weights by the masters. Use an earlier checkpoint, or keep the weights alone with "
    "`ckpttool convert --weights-only`.",
)


class _CheckMaster(Operation):
    def __init__(self, name: str) -> None:
        self.name = name

    def apply(self, inputs: Sequence[Tensor], out: NDArray[Any], reader: Reader) -> None:
        from ..tensors.values import SPACING, rounding_error

        master, weight = inputs
        bits = master.bits(reader)
        if {master.dtype, weight.dtype} <= SPACING.keys():
            excess = rounding_error(weight.bits(reader).reshape(-1), weight.dtype, bits.reshape(-1), master.dtype)
            if excess.elements:
                raise MASTER_MISMATCH.error(
                    f"its master copy, from which --dtype takes the precise values, is up to {excess.worst:.3g} away "
                    f"from the {weight.dtype} weight",
                    tensor=self.name,
                    remedy="Convert with --weights-only and without --dtype; then cast that result.",
                )
        out[...] = bits


def checked_master(master: Tensor, weight: Tensor, name: str) -> Tensor:
    """The master, which fails as it is read unless it rounds to the weight."""
    for derived, origin in (weight, master), (master, weight):
        if isinstance(derived, Mapped) and derived.inputs[0] is origin:
            return master
    return mapped(_CheckMaster(name), [master, weight], master.dtype)


def with_whole_masters(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """A remainder means something only beside its bfloat16 weight, and to the optimizer that wrote it."""
    masters = checkpoint.masters()

    def whole(name: str, slots: dict[str, Any]) -> dict[str, Any]:
        if "master_remainder" not in slots or name not in names or name not in masters:
            return slots
        return {**{slot: value for slot, value in slots.items() if slot != "master_remainder"}, "master": masters[name]}

    optimizers = [
        replace(optimizer, state={name: whole(name, slots) for name, slots in optimizer.state.items()})
        for optimizer in checkpoint.optimizers
    ]
    return replace(checkpoint, optimizers=optimizers)
