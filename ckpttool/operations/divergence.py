"""Finding a model that has diverged: from its log, from a sample of its weights, and while it is copied."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from ..checkpoint.checkpoint import Checkpoint
from ..engine.adjacent import runs
from ..engine.decoding import Decoded
from ..engine.jobs import Check, Job, collect_findings
from ..engine.runner import Resources, run
from ..findings import Finding
from ..tensors import dtypes
from ..tensors.elementwise import checks_itself
from ..tensors.inert import walk
from ..tensors.tensor import Tensor

_LOGGED = re.compile(r"(?!.*(best|min))(.*[_/])?(loss|losses|grad_norm)")


def logs_divergence(checkpoint: Checkpoint) -> bool:
    """Whether a recorded loss or gradient norm is not finite. It may only be a step that a loss scaler skipped."""
    logged = (
        value
        for where, value in walk(checkpoint.native)
        if isinstance(value, float) and not math.isfinite(value)
        if any(isinstance(key, str) and _LOGGED.fullmatch(key.lower()) for key in where[-2:])
    )
    return not math.isfinite(checkpoint.trainer.loss or 0) or next(logged, None) is not None


def _sample_has_nan(checkpoint: Checkpoint) -> bool:
    """One step with a NaN loss spreads NaN to nearly every weight, so a few elements show it."""
    weights = checkpoint.weights or checkpoint.part_weights()
    floats = [tensor for tensor in weights.values() if tensor.dtype.is_float and tensor.numel]
    chosen = dict.fromkeys(floats[place] for place in (0, len(floats) // 2, -1) if floats)
    return any(math.isnan(_sample(tensor).numpy().item()) for tensor in chosen)


def _sample(tensor: Tensor) -> Tensor:
    """The middle element, or an early one where reaching the middle means decoding half of a chunk."""
    is_compressed = any(isinstance(view.source, Decoded) for view in islice(tensor.views(), 1))
    places = (min(n // 2, 4) if is_compressed else n // 2 for n in tensor.shape)
    return tensor[tuple(slice(place, place + 1) for place in places)]


def require_finite(checkpoint: Checkpoint, resources: Resources) -> None:
    """Read all weights only if the log or a sample gives a reason to."""
    if logs_divergence(checkpoint) or _sample_has_nan(checkpoint):
        for finding in _findings(_finite_checks(checkpoint.weights | checkpoint.part_weights()), resources):
            raise finding.error()


def copy_checks(checkpoint: Checkpoint, dtype: str | None) -> list[Check]:
    """NaN checks for a write: always with a cast, and for a plain copy only if the logged loss diverged."""
    if not dtype:
        return _finite_checks(checkpoint.weights | checkpoint.part_weights()) if logs_divergence(checkpoint) else []
    # A wider type is made from the masters, so those are what the copy reads.
    size, weights = dtypes.parse(dtype).itemsize, checkpoint.weights
    masters = {name: master for name, master in checkpoint.masters().items() if size > weights[name].dtype.itemsize}
    return _finite_checks(weights | masters | checkpoint.part_weights())


def _finite_checks(weights: dict[str, Tensor]) -> list[Check]:
    """Checks for NaN and Inf in the weights. Masks and the like may be infinite, as in `validate`."""
    from .validation.numbers import Count
    from .validation.rules import NON_FINITE
    from .validation.values import ValueScan

    def judge(name: str, tensor: Tensor, counts: Any) -> Iterator[Finding]:
        if _has_non_finite(counts):
            findings = ValueScan(Checkpoint({name: tensor})).findings([counts])
            yield from (finding for finding in findings if finding.code == NON_FINITE.code)

    def check(tensor: Tensor, judge: Callable[[Any], Iterable[Finding]]) -> Check:
        return Check(Job(Count((), (), (), holes=False), [tensor]), judge)

    def alone(members: list[tuple[str, Tensor]]) -> list[Check]:
        return [check(tensor, partial(judge, name, tensor)) for name, tensor in members]

    def judge_run(members: list[tuple[str, Tensor]], counts: Any) -> list[Finding]:
        return _findings(alone(members), Resources()) if _has_non_finite(counts) else []

    floats = [item for item in weights.items() if item[1].dtype.is_float and not checks_itself(item[1])]
    checks, done = list[Check](), 0
    for start, stop, (joined,) in runs(item[1:] for item in floats):
        checks += [*alone(floats[done:start]), check(joined, partial(judge_run, floats[start:stop]))]
        done = stop
    return checks + alone(floats[done:])


def _has_non_finite(counts: Any) -> bool:
    (tally,) = counts.tallies
    return bool(tally.nan or tally.positive_infinity or tally.negative_infinity)


def _findings(checks: list[Check], resources: Resources) -> list[Finding]:
    return collect_findings(checks, run([check.job for check in checks], resources).values)
