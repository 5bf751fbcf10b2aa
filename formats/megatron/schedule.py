"""Megatron's counters and learning-rate scheduler, both of which count samples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.adapter import Checkpoint, Report, RuleKey

from ..codecs.pickles.numpy_values import number
from .groups import Role, role_of_group

RULE_ARGS: dict[RuleKey, str] = {"max_grad_norm": "clip_grad", "extra_steps": "ckpttool_extra_steps"}
"""The arg that holds each entry of `Optimizer.rule`. `extra_steps` is how far Adam is ahead of the iteration."""
_STYLES = {"constant": "constant", "linear": "linear", "cosine": "cosine", "inverse_sqrt": "inverse-square-root"}


def neutral_rules(checkpoint: Checkpoint, args: Mapping[str, Any]) -> dict[RuleKey, Any]:
    """Clipping and the schedule, as `Optimizer.rule` gives them for every framework."""
    rules = {rule: args[arg] for rule, arg in RULE_ARGS.items() if args.get(arg) is not None}
    scheduler, batch = checkpoint.trainer.scheduler or {}, checkpoint.trainer.batch_size
    shape = next((shape for shape, style in _STYLES.items() if style == scheduler.get("lr_decay_style")), None)
    counts = {"position": "num_steps", "warmup": "lr_warmup_steps", "end": "lr_decay_steps"}
    needed = (*counts.values(), "max_lr", "min_lr")
    if shape and batch and all(number(scheduler.get(key)) is not None for key in needed):
        rules["schedule"] = {
            "shape": shape,
            "peak": number(scheduler["max_lr"]),
            "floor": number(scheduler["min_lr"]),
            "start": args.get("lr_warmup_init") or 0.0,
            **{key: number(scheduler[stored]) / batch for key, stored in counts.items()},
        }
    return rules


def with_counters(checkpoint: Checkpoint, args: dict[str, Any], report: Report) -> Checkpoint:
    """Set the iteration, data position and scheduler. A checkpoint with no step becomes a `release`."""
    trainer = checkpoint.trainer
    step = trainer.step if trainer.step is not None else next((o.step or 0 for o in checkpoint.optimizers), None)
    if not step and not checkpoint.optimizers:
        args.update(consumed_train_samples=0, consumed_valid_samples=0, skipped_train_samples=0, iteration=0)
        return replace(checkpoint, trainer=replace(trainer, step=None, scheduler=None, rng=[]))
    batch, samples = trainer.batch_size, trainer.samples
    if not batch and samples and step and not samples % step:
        batch = samples // step
    if samples is None:
        samples = round(((step or 0) if trainer.batches is None else trainer.batches) * (batch or 0))
        remedy = "" if batch else "; --assume global_batch_size=N puts it right"
        report.add("made up", f"the data position, consumed_train_samples = {samples}{remedy}")
    scheduler = trainer.scheduler
    if not checkpoint.optimizers:
        report.add("note", "there is no optimizer state: resume with --no-load-optim")
    if scheduler and scheduler.keys() & {"num_steps", "num_iters"}:
        # The two counts can differ, since the scheduler passes over skipped updates.
        if "num_steps" in scheduler:
            advance = samples - args.get("consumed_train_samples", samples)
            scheduler = {**scheduler, "num_steps": scheduler["num_steps"] + advance}
    else:
        scheduler = _scheduler(checkpoint, args, samples, batch, report) if checkpoint.optimizers else None
    args.update(consumed_train_samples=samples, global_batch_size=batch, iteration=step)
    return replace(checkpoint, trainer=replace(trainer, step=step, samples=samples, scheduler=scheduler))


def _scheduler(
    checkpoint: Checkpoint, args: dict[str, Any], samples: int, batch: int | None, report: Report
) -> dict[str, Any]:
    """Build a scheduler state, without which Megatron loads no optimizer."""
    optimizer = checkpoint.optimizers[0]
    settings = next(g.settings for n, g in enumerate(optimizer.groups) if role_of_group(g.settings, n) == Role.DECAYED)
    schedule = optimizer.rule.get("schedule") or {}
    if not (batch and schedule.get("shape") in _STYLES and schedule.get("warmup_shape", "linear") == "linear"):
        schedule = {"shape": "constant", "peak": settings["lr"]}
        message = f"a constant learning rate of {settings['lr']:g}; resume with --override-opt_param-scheduler"
        report.add("made up", f"{message} to use the run's own schedule from this position")
    else:
        report.add("note", "the schedule is kept: resume with --use-checkpoint-opt_param-scheduler")

    def in_samples(key: str, default: int) -> int:
        return round(schedule[key] * batch) if batch and schedule.get(key) is not None else default

    warmup, decay = in_samples("warmup", 0), settings["weight_decay"]
    end = max(in_samples("end", 1 << 62), warmup + 1)
    floor, style = schedule.get("floor", 0.0), _STYLES[schedule["shape"]]
    args.update(lr=schedule["peak"], min_lr=floor, lr_decay_style=style, lr_warmup_init=schedule.get("start", 0.0))
    return {
        "max_lr": schedule["peak"],
        "lr_warmup_steps": warmup,
        "num_steps": in_samples("position", samples),
        "lr_decay_style": style,
        "lr_decay_steps": end,
        "min_lr": floor,
        "start_wd": decay,
        "end_wd": decay,
        "wd_incr_style": "constant",
        "wd_incr_steps": end,
    }
