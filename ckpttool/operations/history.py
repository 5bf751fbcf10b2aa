"""How a run went from save to save: its loss and norms, and where it diverged although every value is finite."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..checkpoint.checkpoint import Checkpoint
from ..engine.jobs import Job
from ..engine.measures import Summarise
from ..engine.runner import Resources, run
from ..format import Save
from ..tensors.inert import walk
from ..tensors.tensor import Tensor
from .layers import layer_of
from .save_names import series_of

_LOSS_JUMP, _NORM_JUMP = 2.0, 10
"""A loss that rises by this much, and by this many times its size; a norm that grows this many times."""
_RECENT = 3
_SAMPLED_TENSORS, _SAMPLED_REMOTELY, _SAMPLED_ELEMENTS = 256, 16, 1024


class Vitals(NamedTuple):
    loss: float | None = None
    grad_norm: float | None = None
    weight_norm: float | None = None
    """Of all float matrices together."""
    layer_norms: dict[int, float] = {}  # noqa: RUF012


def vitals(checkpoint: Checkpoint, resources: Resources, *, sampled: bool) -> Vitals:
    """`sampled` estimates the norms from a few elements of each matrix."""
    matrices = {n: t for n, t in sorted(checkpoint.weights.items()) if t.dtype.is_float and t.ndim > 1 and t.numel}
    # A causal mask may hold a huge negative number.
    matrices = {name: tensor for name, tensor in matrices.items() if not name.endswith(("mask", "attn.bias"))}
    parts = dict(_sample(matrices)) if sampled else matrices
    squares: dict[int | None, float] = defaultdict(float)
    results = run([Job(Summarise(), [part]) for part in parts.values()], resources).values
    for name, found in zip(parts, results, strict=True):
        square = math.inf if found.non_finite else found.norm * found.norm
        squares[layer_of(name)] += square * matrices[name].numel / parts[name].numel
    logged = [v for where, v in walk(checkpoint.native) if where[-1:] == ("grad_norm",) and isinstance(v, float)]
    by_layer = dict(sorted((layer, math.sqrt(total)) for layer, total in squares.items() if layer is not None))
    whole = math.sqrt(sum(squares.values())) if squares else None
    return Vitals(checkpoint.trainer.loss, logged[-1] if logged else None, whole, by_layer)


def _sample(matrices: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    is_remote = any(view.source.is_remote for tensor in list(matrices.values())[:1] for view in tensor.views())
    step = -(-len(matrices) // (_SAMPLED_REMOTELY if is_remote else _SAMPLED_TENSORS)) or 1
    for name, tensor in list(matrices.items())[::step]:
        rows = max(_SAMPLED_ELEMENTS * tensor.shape[0] // tensor.numel, 1)
        start = max(tensor.shape[0] - rows, 0) // 2
        yield name, tensor[start : start + rows, :_SAMPLED_ELEMENTS]


def divergences(saves: Sequence[Save], found: Sequence[Vitals]) -> dict[int, tuple[int, str]]:
    """For the index of each save that diverged, that of the last good one of its series, and what was seen."""
    series: dict[str, list[int]] = defaultdict(list)
    marks = {}
    for number, (save, now) in enumerate(zip(saves, found, strict=True)):
        good = series[series_of(save)]
        if signs := list(_signs(now, [found[each] for each in good[-_RECENT:]])):
            marks[number] = (good[-1], f"since {saves[good[-1]].path.name}, {' and '.join(signs)}")
        elif now != Vitals():
            good.append(number)
    return marks


def _signs(now: Vitals, before: Sequence[Vitals]) -> Iterator[str]:
    best = min((each.loss for each in before if each.loss is not None and math.isfinite(each.loss)), default=None)
    if best is not None and now.loss is not None and not now.loss <= best + _LOSS_JUMP * max(1, abs(best)):
        yield f"the loss went from {best:.4g} to {now.loss:.4g}"
    least = min((each.weight_norm for each in before if each.weight_norm), default=None)
    if least and now.weight_norm and now.weight_norm > _NORM_JUMP * least:
        growth = now.weight_norm / least
        yield (
            f"the weights grew {growth:,.0f} times larger" if math.isfinite(growth) else "the weights became NaN or Inf"
        )
