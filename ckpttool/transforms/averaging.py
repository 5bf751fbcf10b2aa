"""The weighted mean of several models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ..architectures.live_names import with_saved_names
from ..architectures.peft import has_lora
from ..architectures.quantized import quantized_sets
from ..architectures.translation import translate
from ..checkpoint.checkpoint import Checkpoint, TrainerState
from ..checkpoint.optimizers.masters import check_master
from ..errors import RefusedError
from ..report import Report
from ..tensors import dtypes
from ..tensors.computed import ELEMENTS_IN_CACHE
from ..tensors.elementwise import Operation, map_elements
from ..tensors.source import Reader
from ..tensors.tensor import Tensor
from ..text import pluralize, shorten
from . import Transform, apply_transforms
from .naming import Unwrap

if TYPE_CHECKING:
    from numpy.typing import NDArray


class _Mean(Operation):
    checks_values = True

    def __init__(self, weights: Sequence[float], dtype: dtypes.DType, name: str) -> None:
        self.weights, self.dtype, self.name = weights, dtype, name

    def apply(self, inputs: Sequence[Tensor], out: NDArray[Any], reader: Reader) -> None:
        import numpy as np

        from ..tensors.values import decode, store

        terms = [tensor.peek(reader).reshape(-1) for tensor in inputs]
        result = out.reshape(-1) if out.flags.c_contiguous else np.empty(out.size, out.dtype)
        for start in range(0, out.size, ELEMENTS_IN_CACHE):
            part = slice(start, start + ELEMENTS_IN_CACHE)
            with np.errstate(all="ignore"):
                values = (decode(bits[part], tensor.dtype) for bits, tensor in zip(terms, inputs, strict=True))
                first, *rest = (
                    x if weight == 1 else x * weight for x, weight in zip(values, self.weights, strict=True)
                )
                total: Any = np.add(first, rest[0], dtype=np.float64 if self.dtype == dtypes.FLOAT64 else np.float32)
                for term in rest[1:]:
                    total += term
                total /= sum(self.weights)
            store(result[part], self.dtype, total, self.name, reader.losses)
        if not out.flags.c_contiguous:
            out[...] = result.reshape(out.shape)


@dataclass(frozen=True)
class Average(Transform):
    """Applied to the last model. Each of the `others` comes with the transforms that it needs first."""

    others: Sequence[tuple[Checkpoint, Sequence[Transform]]]
    weights: Sequence[float]
    unrounded: bool = False

    @property
    def inputs(self) -> Sequence[Checkpoint]:
        return [each for other, steps in self.others for each in (other, *(c for step in steps for c in step.inputs))]

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        models = [*(apply_transforms(other, steps, report) for other, steps in self.others), checkpoint]
        from_masters = [model.path for model in models if model.masters()]
        plain = replace(checkpoint, optimizers=[], trainer=TrainerState())
        *models, plain = _in_common_names([*map(_precise_model, models), plain], report)
        last, states = models[-1], [model.with_aliases() for model in models]
        for model, state in zip(models[:-1], states, strict=False):
            _require_same_tensors(model, state, last, states[-1])
        if has_lora(last.weights):
            message = "averaging LoRA adapters does not give the average of the adapted models"
            report.lose(message, "Pass --merge-lora to average the merged models.")
        ties = {a: owner for a, owner in last.ties.items() if all(state[a] is state[owner] for state in states)}
        stored = {name: tensor.dtype for name, tensor in plain.with_aliases().items()}

        def mean(name: str) -> Tensor:
            tensors = [state[name] for state in states]
            if not tensors[-1].dtype.is_float:
                return tensors[-1]
            dtype = dtypes.FLOAT32 if self.unrounded and stored[name].itemsize < 4 else stored[name]
            return map_elements(_Mean(self.weights, dtype, name), tensors, dtype)

        weights = {name: mean(name) for name in states[-1] if name not in ties}
        shares = ", ".join(f"{m.path} x {w / sum(self.weights):.3g}" for m, w in zip(models, self.weights, strict=True))
        report.add("note", f"the mean of {shares}")
        if from_masters:
            report.add("note", f"the float32 master weights of {pluralize(len(from_masters), 'source')} were used")
        if kept := [name for name, tensor in weights.items() if not tensor.dtype.is_float]:
            report.add("note", f"tensors that are not floats come from the last source: {shorten(kept)}")
        if checkpoint.has_state or checkpoint.extras:
            report.add("dropped", "training state, which cannot be averaged")
        return replace(last, weights=weights, ties=ties, optimizers=[], extras={})


def _precise_model(checkpoint: Checkpoint) -> Checkpoint:
    """Only the model, from its masters where it has them."""
    if checkpoint.packed or quantized_sets(checkpoint):
        raise RefusedError("quantized weights cannot be averaged", file=checkpoint.path, remedy="Pass --dequantize.")
    weights = checkpoint.weights
    masters = {name: check_master(master, weights[name], name) for name, master in checkpoint.masters().items()}
    return replace(checkpoint, weights=weights | masters, optimizers=[], trainer=TrainerState())


def _in_common_names(models: list[Checkpoint], report: Report) -> list[Checkpoint]:
    config = models[-1].config
    for rename in (
        lambda model: Unwrap().apply(model, report),
        lambda model: translate(replace(model, config=config | model.config), "hf", report, strict=False),
        with_saved_names,
    ):
        shapes = [model.shapes() for model in models]
        if any(each != shapes[-1] for each in shapes) or len({model.naming for model in models}) > 1:
            models = [rename(model) for model in models]
    return models


def _require_same_tensors(
    model: Checkpoint, ours: dict[str, Tensor], last: Checkpoint, theirs: dict[str, Tensor]
) -> None:
    def form(tensor: Tensor | None) -> str:
        return f"{'float' if tensor.dtype.is_float else tensor.dtype} {list(tensor.shape)}" if tensor else "nothing"

    for name in {**ours, **theirs}:
        if (mine := form(ours.get(name))) != (other := form(theirs.get(name))):
            message = f"it holds {mine} here, but {last.path} holds {other}"
            raise RefusedError(message, file=model.path, tensor=name, remedy="Only saves of one model can be averaged.")
