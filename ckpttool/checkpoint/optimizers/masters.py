"""Master weights: an optimizer's precise copies, stored whole or as the bits that their bfloat16 weights lack."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ... import faults
from ...findings import Rule
from ...report import Report
from ...tensors import dtypes
from ...tensors.elementwise import Mapped, Operation, map_elements
from ...tensors.source import Reader
from ...tensors.tensor import Tensor
from ...text import pluralize
from .kinds import MASTER_SLOTS

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..checkpoint import Checkpoint

MASTER_MISMATCH = Rule(
    "master-mismatch",
    "error",
    "A weight is not its master copy rounded up or down.",
    "Resuming replaces the weights by the masters. Use an earlier checkpoint, or keep the weights alone with "
    "`ckpttool convert SRC DST --weights-only`.",
)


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
    return map_elements(_AddRemainder(name), [weight, remainder], dtypes.FLOAT32)


class _CheckMaster(Operation):
    def __init__(self, name: str) -> None:
        self.name = name

    def apply(self, inputs: Sequence[Tensor], out: NDArray[Any], reader: Reader) -> None:
        from ...tensors.values import SPACING, rounding_error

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


def check_master(master: Tensor, weight: Tensor, name: str) -> Tensor:
    """The master, which fails as it is read unless it rounds to the weight."""
    for derived, origin in (weight, master), (master, weight):
        if isinstance(derived, Mapped) and derived.inputs[0] is origin:
            return master
    return map_elements(_CheckMaster(name), [master, weight], master.dtype)


def with_whole_masters(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """Turn the `master_remainder` of these weights into a full master, which other optimizers can use."""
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


def with_masters_as_weights(checkpoint: Checkpoint, report: Report) -> Checkpoint:
    """Replace the weights by their masters, since PyTorch's mixed precision keeps only the float32 copy."""
    # An optimizer that keeps masters in its own state dict needs them there.
    wrapped = [optimizer for optimizer in checkpoint.optimizers if "master_slot" not in optimizer.rule]
    if not (taken := replace(checkpoint, optimizers=wrapped).masters()):
        return checkpoint
    optimizers = []
    for optimizer in checkpoint.optimizers:
        state = {
            name: {slot: value for slot, value in slots.items() if slot not in MASTER_SLOTS or name not in taken}
            for name, slots in optimizer.state.items()
        }
        optimizers.append(replace(optimizer, state={name: slots for name, slots in state.items() if slots}))
    dtype = next(iter(taken.values())).dtype
    report.add(
        "cast",
        f"{pluralize(len(taken), 'tensor')} to {dtype}, taken from the master weights. To keep their precision, build "
        f"the model in {dtype} and train under mixed precision",
    )
    config = {key: dtype.name if key in ("dtype", "torch_dtype") else value for key, value in checkpoint.config.items()}
    return replace(checkpoint, weights=checkpoint.weights | taken, optimizers=optimizers, config=config)
