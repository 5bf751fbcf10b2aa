"""The checks that a single resumed run must pass."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ...checkpoint.checkpoint import Checkpoint
from ...engine.jobs import collect_findings
from ...engine.runner import Resources, run
from ...native.rank import norm
from ...report import Report
from ..integrity import checksum_findings, replica_checks
from .results import ResumeFailedError, Step, Verification
from .trainee import Trainee

_FAR_AT_LEAST, _FAR_FRACTION = 0.75, 0.3
"""How far a loss may be from the recorded one, which was taken on another batch."""
_EXPLODED_FACTOR = 3


def require_consistent(view: Checkpoint, report: Report) -> None:
    """Training sees only the first of a tensor's stored copies, so the others are compared with it here."""
    checks = replica_checks(view)
    results = run([check.job for check in checks], Resources(), view.checksums)
    for finding in (*checksum_findings(view, results.corrupt), *collect_findings(checks, results.values)):
        if finding.severity == "error":
            raise ResumeFailedError(str(finding._replace(remedy=None)), tensor=finding.tensor)
        report.add("note", str(finding._replace(remedy=None, file=None)))


def require_finite(step: Step, trainee: Trainee) -> None:
    figures = {"loss": step.loss, "gradient": step.grad_norm, "update": step.update_norm}
    for what, figure in figures.items():
        if not math.isfinite(figure):
            stored, tensor = _first_stored_fault(trainee.loaded.view)
            non_finite = (name for name, update in trainee.updates.items() if not math.isfinite(update.norm))
            tensor = tensor or next(non_finite, None)
            where = stored or (f", first in {tensor}" if tensor else "")
            raise ResumeFailedError(f"the {what} of step {step.step} is {figure}{where}", step=step.step, tensor=tensor)


def require_finite_state(trainee: Trainee) -> None:
    """An infinite second moment, or a NaN in a tensor that no batch reached, leaves the steps finite."""
    slots = {f"{slot} of {each.name}": value for each in trainee.parameters for slot, value in each.values().items()}
    parameters = {name: value for name, value in trainee.tensors.items() if isinstance(value, torch.nn.Parameter)}
    for name, value in {**parameters, **slots}.items():
        if not math.isfinite(norm(value)) and not value.isfinite().all():
            raise ResumeFailedError(f"{name} is not finite after training", tensor=name.rpartition(" of ")[2])
    # Training does not read running statistics. A mask or an observer may hold infinities, but no buffer holds NaN.
    for name, value in trainee.buffers().items():
        if value.isnan().any():
            raise ResumeFailedError(f"{name} holds NaN after training", tensor=name)


def require_finite_evaluation(result: Verification) -> None:
    for when, loss in ("before", result.eval_before), ("after", result.eval_after):
        if loss is not None and not math.isfinite(loss):
            raise ResumeFailedError(f"the evaluation loss {when} training is {loss}")


def _first_stored_fault(view: Checkpoint) -> tuple[str, str | None]:
    slots = {key: (name, optimizer.state[name][slot]) for key, optimizer, name, slot in view.slots()}
    for key, (name, tensor) in ({f"model/{n}": (n, weight) for n, weight in view.weights.items()} | slots).items():
        values = tensor.torch()
        if not values.isfinite().all():
            return f": the stored {key} is not finite", name
        if key.endswith(("/exp_avg_sq", "/square_avg", "/sum")) and (values < 0).any():
            return f": the stored {key} has negative values", name
    return "", None


def require_stable_first_update(steps: Sequence[Step], trainee: Trainee) -> None:
    """Call this after each step. The first update shows in its own size, or in the second loss."""
    first, tensor, why = steps[0], None, None
    if len(steps) == 1:
        name, update = max(trainee.updates.items(), key=lambda item: item[1].excess)
        if update.excess > 1:
            tensor, why = name, f"it moves {name} {update.excess:.3g} times further than undamaged Adam moments could"
        elif first.update_ratio > 0.5:
            tensor = max(trainee.updates, key=lambda name: trainee.updates[name].norm)
            why = f"it is {first.update_ratio:.0%} of the size of the weights, and largest in {tensor}"
    elif len(steps) == 2 and steps[1].loss > _EXPLODED_FACTOR * abs(first.loss) + 1:
        why = f"the loss goes from {first.loss:.4g} to {steps[1].loss:.4g}"
    if why:
        raise ResumeFailedError(f"the first update explodes: {why}", step=first.step, tensor=tensor)


def require_near_recorded(first: Step, checkpoint: Checkpoint, report: Report) -> None:
    recorded = checkpoint.trainer.loss if checkpoint.trainer.loss is not None else checkpoint.trainer.best_loss
    if recorded is None or not math.isfinite(recorded):
        report.add("note", "the checkpoint records no loss to compare with; --expect-loss gives one")
    elif abs(first.loss - recorded) > max(_FAR_AT_LEAST, _FAR_FRACTION * abs(recorded)):
        reason = f"the loss is {first.loss:.4g}, far from the {recorded:.4g} that the checkpoint recorded"
        raise ResumeFailedError(reason, step=first.step)


def require_expected(steps: Sequence[Step], expected: Sequence[float], tolerance: float) -> None:
    for step, loss in zip(steps, expected, strict=False):
        if abs(step.loss - loss) > tolerance:
            reason = f"the loss of step {step.step} is {step.loss:.6f}, not the expected {loss} within {tolerance:g}"
            raise ResumeFailedError(reason, step=step.step)
