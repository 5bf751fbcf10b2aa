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
_DRIFT, _DOUBT = 5.0, 0.25
"""Multiples of both jumps from a run's best save: the one shows a slow divergence, the other may be its start."""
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


def divergences(saves: Sequence[Save], found: Sequence[Vitals]) -> dict[int, tuple[list[int], str]]:
    """For the index of each save that diverged, those of its series to go back to, and what was seen."""
    series: dict[str, list[int]] = defaultdict(list)
    best: dict[str, int] = {}
    marks = {}
    for number, (save, now) in enumerate(zip(saves, found, strict=True)):
        good = series[name := series_of(save)]
        earlier = [*((each, 1.0) for each in good[: -_RECENT - 1 : -1]), *([(best[name], _DRIFT)] if good else [])]
        seen = ((each, signs) for each, times in earlier if (signs := list(_signs(now, found[each], times))))
        if first := next(seen, None):
            is_doubtful = any(_signs(found[good[-1]], found[best[name]], _DOUBT))
            what = f"since {saves[first[0]].path.name}, {' and '.join(first[1])}"
            marks[number] = ([good[-1], best[name] if is_doubtful else first[0]], what)
        elif now != Vitals():
            good.append(number)
            best[name] = min(number, best.get(name, number), key=lambda each: _rank(found[each]))
    return marks


def _rank(save: Vitals) -> tuple[float, float]:
    """The lowest loss is best, and without losses the smallest weights."""
    return (save.loss, 0) if save.loss is not None and math.isfinite(save.loss) else (math.inf, save.weight_norm or 0)


def _signs(now: Vitals, before: Vitals, times: float) -> Iterator[str]:
    old, new = before.loss, now.loss
    is_known = old is not None and math.isfinite(old)
    if is_known and old is not None and new is not None and not new <= old + times * _LOSS_JUMP * max(1, abs(old)):
        yield f"the loss went from {old:.4g} to {new:.4g}"
    if before.weight_norm and now.weight_norm and now.weight_norm > times * _NORM_JUMP * before.weight_norm:
        growth = now.weight_norm / before.weight_norm
        yield (
            f"the weights grew {growth:,.0f} times larger" if math.isfinite(growth) else "the weights became NaN or Inf"
        )
