"""Casting weights and optimizer slots to another float type."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .. import registry
from ..architectures.config import with_dtype
from ..architectures.loading import float32_weights
from ..architectures.quantized import quantized_sets, scale_names
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.optimizers.kinds import DIVISOR_SLOTS, MASTER_SLOTS
from ..checkpoint.optimizers.masters import check_master, with_whole_masters
from ..errors import RefusedError, UsageError
from ..report import Report
from ..tensors import dtypes
from ..tensors.elementwise import cast
from ..tensors.tensor import Tensor
from ..text import pluralize, shorten
from . import Transform
from .parts import with_each_part

_OVERFLOW = ("casts do not overflow",)


def _float_type(name: str) -> dtypes.DType:
    dtype = dtypes.parse(name)
    if not dtype.is_float or dtype.name == "float8_e8m0fnu":
        raise UsageError(
            f"only floats are cast, and {dtype} is no float type to cast to", remedy="Try fp32, bf16 or fp16."
        )
    return dtype


@dataclass(frozen=True)
class Cast(Transform):
    """Cast float weights. Where a wider type is asked for, master weights replace their rounded copies.

    What the model keeps in float32 stays so, unless it is trained and the target `trains_masters` in its place.
    """

    dtype: str
    trains_masters: bool
    format: str | None = None
    """The one that is written."""
    changes, pending = "storage", _OVERFLOW

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        dtype = _float_type(self.dtype)
        checkpoint = with_each_part(checkpoint, self.apply, report)
        quantized = {member for members in quantized_sets(checkpoint) for member in members} | set(
            scale_names(checkpoint)
        )
        quantized |= {name for name, form in checkpoint.packed.items() if form.kind == "quantized"}
        masters = checkpoint.masters()
        changed, from_master, kept = [], [], []
        target = registry.get(self.format) if self.format else None
        precise = float32_weights(checkpoint.config, checkpoint.weights, dtype.name) if dtype.itemsize < 4 else set()
        precise.difference_update(*(optimizer.params for optimizer in checkpoint.optimizers if self.trains_masters))

        def convert(name: str, tensor: Tensor) -> Tensor:
            if not tensor.dtype.is_float or tensor.dtype == dtype or name in quantized:
                return tensor
            if target and dtype.itemsize < 4 and target.stays_float32(name, tensor.shape):
                return tensor
            if name in precise:
                kept.append(name)
                return cast(tensor, dtypes.FLOAT32, name)
            if name in masters and dtype.itemsize > tensor.dtype.itemsize:
                from_master.append(name)
                return cast(check_master(masters[name], tensor, name), dtype, name)
            changed.append(name)
            return cast(tensor, dtype, name)

        weights = {name: convert(name, tensor) for name, tensor in checkpoint.weights.items()}
        if sparse := [name for name in changed if name in checkpoint.packed]:
            report.lose(f"the sparse tensors {shorten(sparse)} must be densified to be cast")
        if changed:
            report.add("cast", f"{pluralize(len(changed), 'tensor')} to {dtype}")
        if kept:
            report.add("note", f"{shorten(kept)} stay in float32, as the model keeps them when it runs in {dtype}")
        if from_master:
            report.add("cast", f"{pluralize(len(from_master), 'tensor')} to {dtype}, taken from the master weights")
        elif changed and any(
            MASTER_SLOTS.intersection(o.state.get(name, ())) for o in checkpoint.optimizers for name in o.unnamed
        ):
            report.add("note", "the master weights were not used, because they have no parameter names")
        if changed and dtype.itemsize == 1:
            report.add("note", "every float weight is rounded with no scales, which is not quantization")
        if changed and checkpoint.extras:
            report.add("note", f"tensors that are no part of the model are not cast: {shorten(checkpoint.extras)}")
        if changed and (parts := [path for path in checkpoint.files if path.endswith((".safetensors", ".bin", ".pt"))]):
            report.add("note", f"the files {shorten(parts)} are copied as they are, and not cast")
        if quantized:
            report.add("note", f"quantized weights and their scales are not cast: {shorten(sorted(quantized))}")
        config = with_dtype(checkpoint.config, dtype.name)
        packed = {name: form for name, form in checkpoint.packed.items() if name not in sparse}
        result = replace(
            with_whole_masters(checkpoint, {*changed, *from_master}), weights=weights, config=config, packed=packed
        )
        return _with_originals_as_masters(result, checkpoint, report) if self.trains_masters else result


def widens(checkpoint: Checkpoint, name: str) -> bool:
    size = _float_type(name).itemsize
    return any(t.dtype.is_float and t.dtype.itemsize < min(size, 4) for t in checkpoint.weights.values())


def _with_originals_as_masters(narrowed: Checkpoint, original: Checkpoint, report: Report) -> Checkpoint:
    """Trained float32 weights that were cast to a narrower type go on as their own masters."""
    precise = {
        name: weight
        for name, weight in original.weights.items()
        if weight.dtype == dtypes.FLOAT32 and narrowed.weights[name].dtype.itemsize < 4
    }
    optimizers = []
    for optimizer in narrowed.optimizers:
        trained = (name for name in (*optimizer.state, *optimizer.params) if name in precise)
        entries = {name: {"master": precise[name], **optimizer.state.get(name, {})} for name in trained}
        optimizers.append(replace(optimizer, state=optimizer.state | entries))
        if entries:
            report.add("note", "the float32 weights become the master weights")
    return replace(narrowed, optimizers=optimizers)


@dataclass(frozen=True)
class CastState(Transform):
    """Cast optimizer slots. Scalars such as `step`, and master weights, keep their type."""

    dtype: str
    changes, slots, pending = "storage", "change", _OVERFLOW

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        dtype = _float_type(self.dtype)
        codes = (
            key for key, o, parameter, slot in checkpoint.slots() if o.state[parameter][slot].dtype == dtypes.UINT8
        )
        if quantized := [*checkpoint.nested_state(), *codes]:
            message = f"the optimizer keeps {shorten(quantized, 2)} in a quantized or nested form, which cannot be cast"
            raise RefusedError(message, remedy="Leave out --state-dtype.")
        optimizers = [optimizer.editable() for optimizer in checkpoint.optimizers]
        result, count = replace(checkpoint, optimizers=optimizers), 0
        for key, optimizer, parameter, slot in list(result.slots()):
            tensor = optimizer.state[parameter][slot]
            if tensor.ndim and tensor.dtype.is_float and tensor.dtype != dtype and slot not in (*MASTER_SLOTS, "step"):
                optimizer.state[parameter][slot] = cast(tensor, dtype, key, keep_nonzero=slot in DIVISOR_SLOTS)
                count += 1
        if count:
            report.add("cast", f"{pluralize(count, 'optimizer tensor')} to {dtype}")
        return result
