"""Growing or cutting the vocabulary."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from ...architectures.anatomy import language_config
from ...architectures.loading import best_fit
from ...architectures.recognition import recognise
from ...checkpoint.checkpoint import Checkpoint, Optimizer
from ...checkpoint.optimizers.kinds import DIVISOR_SLOTS, KINDS
from ...checkpoint.optimizers.masters import with_whole_masters
from ...checkpoint.rearrange import has_shape_of, require_scalar
from ...errors import RefusedError, UsageError
from ...report import Report
from ...tensors.computed import reduce_blocks, repeat_row
from ...tensors.elementwise import cast
from ...tensors.tensor import Tensor, concat
from ...text import shorten
from . import ModelEdit


@dataclass(frozen=True)
class ResizeVocabulary(ModelEdit):
    """New rows are the mean of the old. So are their second moments, or the first updates would be large."""

    size: int
    slots = "change"

    def edit(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        if self.size < 1:
            raise UsageError(f"--resize-vocab must be at least 1, not {self.size}")
        axes = _vocabulary_axes(checkpoint)
        old = next(checkpoint.weights[name].shape[axis] for name, axis in axes.items())
        checkpoint = with_whole_masters(checkpoint, axes)
        optimizers = [self._optimizer(optimizer, checkpoint, axes) for optimizer in checkpoint.optimizers]
        masters = checkpoint.masters()
        resized = {
            name: self._resized(checkpoint.weights[name], axis, name, masters.get(name)) for name, axis in axes.items()
        }
        how = "; new rows are the mean of the old" + ", and so are their second moments" * bool(optimizers)
        report.add(
            "changed", f"the vocabulary of {shorten(axes)} from {old:,} to {self.size:,}{how * (self.size > old)}"
        )
        return replace(
            checkpoint,
            weights=checkpoint.weights | resized,
            optimizers=optimizers,
            config=self._config(checkpoint.config, old, report),
            facts=checkpoint.facts.without("padded_vocab_size"),
        )

    def _resized(self, tensor: Tensor, axis: int, name: str, precise: Tensor | None = None) -> Tensor:
        """`precise` gives the mean, so that a weight stays its master's rounding."""
        if (count := self.size - tensor.shape[axis]) <= 0:
            return tensor.narrow(axis, 0, self.size)
        if not tensor.dtype.is_float:
            message = f"it holds {tensor.dtype.name} numbers for each token, which have no mean to give the new tokens"
            raise RefusedError(message, tensor=name, remedy="This model's vocabulary can only be cut.")
        order = (axis, *(other for other in range(tensor.ndim) if other != axis))
        rows = (precise or tensor).permute(*order)
        matrix = rows.reshape(rows.shape[0], prod(rows.shape[1:]))
        mean = reduce_blocks(matrix, (matrix.shape[0], 1), "mean", name)
        new = cast(repeat_row(mean, count, name), tensor.dtype, name).reshape(count, *rows.shape[1:])
        return concat([tensor, new.permute(*map(order.index, range(tensor.ndim)))], axis)

    def _optimizer(self, optimizer: Optimizer, checkpoint: Checkpoint, axes: Mapping[str, int]) -> Optimizer:
        def resized(name: str, slot: str, value: Any) -> Any:
            weight, axis = checkpoint.weights[name], axes[name]
            if not has_shape_of(value, weight):
                require_scalar(name, slot, value)
                return value
            if slot == "master" or self.size <= weight.shape[axis]:
                return self._resized(value, axis, name)
            if optimizer.presumed_kind() not in KINDS:
                message = f"the optimizer is of no known kind, so its {slot} cannot be given new rows"
                raise RefusedError(message, tensor=name, remedy="Pass --reset-optimizer or --weights-only.")
            is_square = slot in (*DIVISOR_SLOTS, "acc_delta")
            return self._resized(value, axis, name) if is_square else value.pad(axis, self.size)

        own = (name for name in axes if name in optimizer.state)
        state = {name: {slot: resized(name, slot, v) for slot, v in optimizer.state[name].items()} for name in own}
        return replace(optimizer, state=optimizer.state | state)

    def _config(self, config: Mapping[str, Any], old: int, report: Report) -> dict[str, Any]:
        result, text = dict(config), language_config(config)
        for key, value in config.items():
            ids = value if isinstance(value, list) else [value]
            if key.endswith(("token_id", "token_index")) and any(type(n) is int and self.size <= n < old for n in ids):
                report.lose(f"the config's {key} is {value}, and the vocabulary would end before it")
            if value is text:
                result[key] = self._config(value, old, report)
        return result | ({"vocab_size": self.size} if config and (text is config or "vocab_size" in config) else {})


def _vocabulary_axes(checkpoint: Checkpoint) -> dict[str, int]:
    """Each weight that has a row or column for each token of the language model."""
    config, shapes = checkpoint.config, checkpoint.shapes()
    section = next((f"{key}." for key, part in config.items() if part is language_config(config)), "")
    axes: dict[str, int] = {}
    if (fit := best_fit(config, shapes)) and not fit.unexpected:
        for name, (live, *_) in fit.live.items():
            own = (fit.model.tensor(live) or {}).get("axes", {}).items()
            for axis in (int(axis) for axis, key in own if key in ("vocab_size", f"{section}vocab_size")):
                axes[checkpoint.ties.get(name, name)] = axis
    elif (found := recognise(checkpoint)) and not found.unexpected():
        axes = dict.fromkeys(found.vocabulary_names(checkpoint), 0)
    sizes = {shapes[name][axis] for name, axis in axes.items()}
    # Some models have a few more rows in their embedding than in their head.
    rows = {size + more for size in sizes for more in (0, 1)}
    others = [
        name
        for name, weight in checkpoint.weights.items()
        if "embed_tokens" in name and name not in axes
        if name.endswith("embed_tokens.weight") or (weight.ndim == 2 and weight.shape[0] in rows)
    ]
    if config.get("is_encoder_decoder"):
        # One embedding may serve two stacks that each have a setting for its size.
        others += [key for key, value in config.items() if key.endswith("_vocab_size") and value in [*sizes]]
    if len(sizes) != 1 or others:
        message = (
            f"it is not known which tensors of this {config.get('model_type', 'unknown')} model have a vocabulary axis"
        )
        raise RefusedError(message, file=checkpoint.path, remedy="Pass --config, or add it with `ckpttool catalogue`.")
    return axes
