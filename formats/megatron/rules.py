"""What can be wrong with a Megatron checkpoint in particular."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckpttool.adapter import Checkpoint, Finding, Location, Rule, faults

from . import folders

NATIVE = "megatron"
"""The key of `Checkpoint.native` for both formats."""

TRACKER = Rule(
    "megatron-tracker",
    "warning",
    "Megatron's tracker file is absent, unreadable or behind, so Megatron will not resume from this checkpoint.",
    f"Write this checkpoint's iteration into {folders.TRACKER}, beside its folder.",
    mendable=True,
)
OPTIMIZER_UNMATCHED = Rule(
    "megatron-optimizer-unmatched",
    "warning",
    "The optimizer's groups or buffers are not those that Megatron builds for these weights.",
    "Frozen weights and custom groups cause this. --weights-only converts the model alone.",
)
OPTIMIZER_DISPLACED = Rule(
    "megatron-optimizer-displaced",
    "error",
    "The distributed optimizer's master weights do not round to the weights, so its state is misplaced.",
    "Megatron 0.16 saves this for tied embeddings with PP and --dist-ckpt-optim-fully-reshardable. "
    "--weights-only converts the model alone.",
)
NEEDS_FLAG = Rule("megatron-needs-flag", "warning", "Megatron stops at a part that is absent, unless told to skip it.")
DATA_POSITION = Rule(
    "megatron-data-position",
    "warning",
    "The data position is absent or behind the scheduler, so a resumed run repeats samples.",
    "Check consumed_train_samples in the checkpoint's args.",
)
ARGS_MISMATCH = Rule(
    "megatron-args-mismatch", "warning", "The stored args contradict the tensors.", "Check what wrote the checkpoint."
)
ALL = (TRACKER, OPTIMIZER_UNMATCHED, OPTIMIZER_DISPLACED, NEEDS_FLAG, DATA_POSITION, ARGS_MISMATCH)


def findings(checkpoint: Checkpoint, path: Location) -> Iterator[Finding]:
    """What would stop or change a resume, though the weights can still be converted."""
    trainer, args = checkpoint.trainer, checkpoint.native[NATIVE]["args"]
    if re.fullmatch(folders.SAVE_FOLDER, path.name):
        yield from _tracker_findings(path)
    rows = checkpoint.facts.get("padded_vocab_size")
    if rows and args.get("padded_vocab_size") not in (None, rows):
        message = f"padded_vocab_size is {args['padded_vocab_size']}, but the embedding has {rows} rows"
        yield ARGS_MISMATCH.finding(message, file=path)
    if trainer.step is None or path.name == folders.RELEASE:
        return
    if missing := checkpoint.missing_optimizer:
        yield faults.FILE_MISSING.finding("the distributed optimizer's state is missing", file=missing)
    if checkpoint.optimizers and trainer.scheduler is None:
        remedy = "Resume with --no-load-optim, which also leaves out the optimizer."
        yield NEEDS_FLAG.finding("there is an optimizer but no opt_param_scheduler", file=path, remedy=remedy)
    if not trainer.rng and checkpoint.format == "megatron":
        yield NEEDS_FLAG.finding("there is no rng_state", file=path, remedy="Resume with --no-load-rng.")
    scheduled = (trainer.scheduler or {}).get("num_steps")
    if trainer.samples is None:
        yield DATA_POSITION.finding("consumed_train_samples is not stored", file=path)
    elif isinstance(scheduled, int) and scheduled > trainer.samples - min(checkpoint.extra_samples(), 0):
        message = f"the scheduler has counted {scheduled:,} samples, but consumed_train_samples is {trainer.samples:,}"
        yield DATA_POSITION.finding(message, file=path)


def _tracker_findings(path: Location) -> Iterator[Finding]:
    run = path.parent
    latest, tracker = folders.read_tracker(run), run / folders.TRACKER
    if latest is None:
        yield TRACKER.finding("it holds no iteration" if tracker.exists() else "it is missing", file=tracker)
        return
    order = [save.path.name for save in folders.saves(run)]
    if path.name in order[order.index(latest) + 1 :]:
        yield TRACKER.finding(f"it names {latest}, which is older than {path.name}", file=tracker)
