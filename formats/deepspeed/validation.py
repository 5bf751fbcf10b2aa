"""Checks for checkpoints that DeepSpeed loads without an error, but resumes wrongly."""

from __future__ import annotations

from collections.abc import Iterator

from ckpttool.adapter import Check, Checkpoint, Finding, Location, Tensor, shorten

from . import folders, rules
from .settings import setting
from .trainer import check_model_copy
from .universal import SHARED_STEP, frozen_weights


def findings(checkpoint: Checkpoint, path: Location, universal: bool) -> Iterator[Finding | Check]:
    native = checkpoint.native.get(folders.NATIVE)
    if native is None:
        return
    if folders.is_trainer_folder(path):
        yield from check_model_copy(checkpoint, path)
    else:
        yield from _latest(checkpoint, path, universal)
    groups = [group for optimizer in checkpoint.optimizers for group in optimizer.groups]
    had_scheduler = setting(native["config"], "scheduler") or any("initial_lr" in group.settings for group in groups)
    if had_scheduler and checkpoint.trainer.scheduler is None:
        message = f"lr_scheduler is None, so the schedule would start again, and not at step {checkpoint.trainer.step}"
        yield rules.SCHEDULER_LOST.finding(message, file=path)
    if not universal:
        return
    stored = {stored: ours for ours, stored in native["wrapped"].items()}
    if frozen := frozen_weights(checkpoint, {stored.get(name, name) for name in native["buffers"]}):
        yield rules.UNIVERSAL_LOADER.finding(f"the frozen {shorten(frozen)} will keep their initial values", file=path)
    entries = (slots for optimizer in checkpoint.optimizers for slots in optimizer.state.values())
    if checkpoint.layout.zero == 3 and len(groups) > 1 and isinstance(next(entries, {}).get("step"), Tensor):
        yield rules.UNIVERSAL_LOADER.finding(SHARED_STEP, file=path)
    if overridden := native.get("overridden_settings"):
        message = f"the groups differ in {shorten(overridden)}, but at stage 3 all will get the first group's"
        yield rules.UNIVERSAL_LOADER.finding(message, file=path)


def _latest(checkpoint: Checkpoint, tag: Location, universal: bool) -> Iterator[Finding]:
    run, name = tag.parent, folders.LATEST[universal]
    latest = folders.latest_tag(run, universal)
    if latest is None:
        yield rules.LATEST.finding(f"{name} is missing or unreadable, so no checkpoint is loaded", file=run / name)
    elif latest != tag.name and folders.step_of(run / latest) < (checkpoint.trainer.step or 0):
        yield rules.LATEST.finding(f"{name} names {latest}, which is older than {tag.name}", file=run / name)
