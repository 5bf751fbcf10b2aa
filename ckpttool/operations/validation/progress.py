"""The rules about trainer state: steps, learning rate, random states and data position."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress

from ... import faults, registry
from ...checkpoint.checkpoint import Checkpoint, Optimizer
from ...checkpoint.optimizers.kinds import DIVISOR_SLOTS
from ...errors import CkptError
from ...findings import Finding
from ...tensors.inert import walk
from ...tensors.tensor import Tensor
from ..opening import Opened
from . import rules

_NUMBER = re.compile(r"[0-9]{1,18}")
_STEP_IN_NAME = re.compile(r"(?<![a-z])(?:step|iter)[-_=]?([0-9]{1,18})(?![0-9k])", re.IGNORECASE)


def progress_findings(opened: Opened) -> Iterator[Finding]:
    checkpoint = opened.checkpoint
    if (step := checkpoint.trainer.step) is not None:
        # A container holds whatever a script calls its step; a framework's format gives it one meaning.
        if opened.adapter.is_container:
            yield from _script_step_findings(opened, step)
        else:
            yield from _step_in_name(opened, step)
            yield from _framework_step_findings(checkpoint, step)
        yield from _data_position(checkpoint, step)
    yield from _schedule(checkpoint)
    yield from _random_states(checkpoint)
    if (loss := checkpoint.trainer.loss) is not None and not math.isfinite(loss):
        yield rules.DIVERGED.finding(f"the last recorded loss is {loss}", file=checkpoint.path)


def _scheduler_steps(checkpoint: Checkpoint) -> int | None:
    """A scheduler that waits for a plateau counts evaluations instead."""
    scheduler = checkpoint.trainer.scheduler or {}
    steps = scheduler.get("last_epoch")
    return steps if type(steps) is int and "patience" not in scheduler else None


def _may_be_skipped(checkpoint: Checkpoint, count: int, step: int) -> bool:
    """A loss scaler skips the updates that overflow: many at first, and few later."""
    return checkpoint.trainer.loss_scale not in (None, 1) and 0 <= step - count <= 32 + step // 20


def _step_in_name(opened: Opened, step: int) -> Iterator[Finding]:
    numbers = {int(number) for number in _NUMBER.findall(opened.path.name)}
    if step in numbers or not numbers or opened.checkpoint.is_numbered_freely:
        return
    # Only a framework's own naming says that a number is a step.
    parent, name = opened.path.parent, opened.path.name
    with faults.attribute_errors(parent), suppress(CkptError, OSError):
        saves = (save for adapter in registry.formats().values() for save in adapter.saves(parent))
        named = next((save.step for save in saves if save.path.name == name and save.step in numbers), None)
        if named is not None:
            message = f"its name says step {named:,}, but it holds step {step:,}"
            yield faults.STEP_MISMATCH.finding(message, file=opened.path)


def _framework_step_findings(checkpoint: Checkpoint, step: int) -> Iterator[Finding]:
    scheduled = _scheduler_steps(checkpoint)
    # Accelerate advances a scheduler once for each process.
    fitting = (None, step, step * (checkpoint.layout.dp or 1))
    if scheduled is not None and scheduled not in fitting and not _may_be_skipped(checkpoint, scheduled, step):
        message = f"the trainer is at step {step:,}, but the scheduler at {scheduled:,}"
        yield faults.STEP_MISMATCH.finding(message, file=checkpoint.path)
    for optimizer in checkpoint.optimizers:
        if (count := optimizer.step) is None:
            continue
        # A mixed-precision wrapper may take an empty step to allocate its state.
        updates = {count, count - optimizer.rule.get("extra_steps", 0)}
        if step in updates or _may_be_skipped(checkpoint, min(updates), step):
            continue
        if _is_fresh(optimizer):
            yield _fresh_finding(checkpoint, step)
            continue
        # A reset optimizer lags behind the trainer, but its scheduler would have been reset too.
        rule = faults.STEP_MISMATCH if count > step or scheduled is not None else rules.STEP_DOUBTFUL
        yield rule.finding(f"the trainer is at step {step:,}, but the optimizer at {count:,}", file=checkpoint.path)


def _fresh_finding(checkpoint: Checkpoint, step: int) -> Finding:
    message = f"the run is at step {step:,}, but the optimizer is new"
    return rules.FRESH_OPTIMIZER.finding(message, file=checkpoint.path)


def _is_fresh(optimizer: Optimizer) -> bool:
    """A count of 0 beside moments with a history is damage. A few of their values tell the two apart."""
    slots = (value for entry in optimizer.state.values() for slot, value in entry.items() if slot in DIVISOR_SLOTS)
    moments = [value for value in slots if isinstance(value, Tensor)]
    samples = (moment.flatten()[:256].tobytes() for moment in moments[:: len(moments) // 8 + 1])
    return optimizer.step == 0 and not any(any(sample) for sample in samples)


def _script_step_findings(opened: Opened, step: int) -> Iterator[Finding]:
    checkpoint, name = opened.checkpoint, opened.path.name

    def finding(what: str, count: int) -> Finding:
        return rules.STEP_DOUBTFUL.finding(f"it is at step {step:,}, but {what} {count:,}", file=checkpoint.path)

    if (match := _STEP_IN_NAME.search(name)) and abs(int(match[1]) - step) > 1:
        yield finding("its name says", int(match[1]))
    counted = [(o.step, o.rule.get("extra_steps", 0)) for o in checkpoint.optimizers if o.step is not None]
    counts = [count - extra for count, extra in counted]
    if counts and not any(
        _same_progress(step, n) or _may_be_skipped(checkpoint, n, step) for n in [*counts, sum(counts)]
    ):
        is_fresh = all(map(_is_fresh, checkpoint.optimizers))
        yield _fresh_finding(checkpoint, step) if is_fresh else finding("the optimizer at", counted[0][0])
    scheduled, epoch = _scheduler_steps(checkpoint), checkpoint.trainer.epoch
    fitting = [step, *counts, step * (checkpoint.layout.dp or 1) if opened.adapter.schedules_by_rank else step]
    if scheduled is not None and not any(_same_progress(count, scheduled) for count in fitting):
        per_epoch = scheduled < step if epoch is None else abs(scheduled - epoch) <= 1
        if not per_epoch:
            yield finding("the scheduler at", scheduled)


def _same_progress(step: int, count: int) -> bool:
    """Scripts count from 0 or 1, and some count every micro-batch of an accumulated update."""
    return abs(step - count) <= 1 or (0 < count < step and step % count == 0)


def _schedule(checkpoint: Checkpoint) -> Iterator[Finding]:
    scheduler, file = checkpoint.trainer.scheduler, checkpoint.path
    rates = [[group.settings.get("lr") for group in optimizer.groups] for optimizer in checkpoint.optimizers]
    if broken := [lr for found in rates for lr in found if isinstance(lr, float) and not math.isfinite(lr)]:
        yield rules.NON_FINITE.finding(f"the learning rate is {broken[0]}", file=file)
    if scheduler is None:
        if any("initial_lr" in group.settings for optimizer in checkpoint.optimizers for group in optimizer.groups):
            yield rules.SCHEDULER_MISSING.finding("the optimizer has initial_lr, but there is no scheduler", file=file)
    elif not checkpoint.optimizers:
        if "last_epoch" in scheduler:
            yield rules.OPTIMIZER_MISSING.finding("the scheduler was saved, but no optimizer", file=file)
    elif last := _floats(scheduler.get("_last_lr")):
        comparable = [found for found in map(_floats, rates) if len(found) == len(last)]
        if comparable and not any(
            all(map(_close, found, other)) for other in _last_rates(checkpoint, last) for found in comparable
        ):
            ours, theirs = next(pair for pair in zip(comparable[0], last, strict=True) if not _close(*pair))
            message = f"the optimizer's learning rate is {ours:g}, but the scheduler last set {theirs:g}"
            yield rules.LR_MISMATCH.finding(message, file=file)


def _last_rates(checkpoint: Checkpoint, first: list[float]) -> Iterator[list[float]]:
    """Of schedulers that are chained, only the last leaves its rate in the optimizer."""
    yield first
    for where, value in walk(checkpoint.native):
        if where[-1:] == ("_last_lr",) and "_schedulers" in where and len(rates := _floats(value)) == len(first):
            yield rates


def _floats(values: object) -> list[float]:
    return values if isinstance(values, list) and all(isinstance(value, int | float) for value in values) else []


def _close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5)


def _random_states(checkpoint: Checkpoint) -> Iterator[Finding]:
    states, layout = checkpoint.trainer.rng, checkpoint.layout
    saved = sum(state is not None for state in states)
    model_ranks = (layout.tp or 1) * (layout.pp or 1)
    world = model_ranks * layout.dp if layout.dp else len(states)
    # Data-parallel replicas may share one state.
    complete = saved == len(states) and (saved >= world or saved in (0, model_ranks, model_ranks * (layout.ep or 1)))
    if not complete:
        message = f"there are random states for {saved:,} of {max(world, len(states)):,} ranks"
        yield rules.RNG_INCOMPLETE.finding(message, file=checkpoint.path)


def _data_position(checkpoint: Checkpoint, step: int) -> Iterator[Finding]:
    samples, batch = checkpoint.trainer.samples, checkpoint.trainer.batch_size
    if samples is None or not batch:
        return
    # Short last batches and a batch-size ramp leave the position lower, but not by half.
    batches = -((checkpoint.extra_samples() - samples) // batch)
    if not (step <= 2 * batches <= 2 * step or _may_be_skipped(checkpoint, step, batches)):
        message = f"{samples:,} samples were consumed, but {step:,} steps of {batch:,} make {step * batch:,}"
        yield rules.SAMPLES_MISMATCH.finding(message, file=checkpoint.path)
