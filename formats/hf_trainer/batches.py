"""Keeping the data position when the number of processes changes.

Trainer stores no position: it skips `global_step` batches of whatever size the resumed run has.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ckpttool.adapter import Checkpoint, Report

from . import NATIVE
from .arguments import fields, positive, splits_batches

_DEFAULT_ROWS = 8


class Batch(NamedTuple):
    rows: int
    """For each process and forward pass."""
    accumulation: int | None


def batch_for(checkpoint: Checkpoint, processes: int, report: Report) -> Batch:
    """The settings to resume with, which are also reported."""
    native = checkpoint.native.get(NATIVE, {})
    rows = positive(fields(native.get("state")).get("train_batch_size"))
    accumulation = positive(fields(native.get("arguments")).get("gradient_accumulation_steps"))
    accumulation = accumulation or checkpoint.facts.get("grad_accum")
    before, total = native.get("processes"), checkpoint.trainer.batch_size
    if rows and (before in (None, processes) or splits_batches(native["arguments"])):
        return Batch(rows, accumulation)
    given = checkpoint.facts.get("train_batch_size")
    on = f"on {processes} {'processes' if processes > 1 else 'process'}"
    if rows and not total:
        return _for_unknown_accumulation(rows, rows * before, processes, on, report)
    if not total:
        if not given:
            report.add(
                "made up",
                f"train_batch_size {_DEFAULT_ROWS}, since the source's batch size is unknown. transformers 4 takes it "
                "over per_device_train_batch_size; --assume train_batch_size=N sets it",
            )
        return Batch(given or _DEFAULT_ROWS, accumulation)
    share, left = divmod(total, processes)
    if left:
        _report_position_change(total, processes, on, "update", report)
        return Batch(given or rows or max(share, 1), accumulation)
    # Never raise the per-device batch size: a larger one may not fit in memory.
    limit = given or rows or max(share // (accumulation or 1), 1)
    divisors = (
        d for low in range(1, math.isqrt(min(share, 1 << 40)) + 1) if not share % low for d in (low, share // low)
    )
    rows = max(divisor for divisor in divisors if divisor <= limit)
    kept = "the batch and the data position" if native else "the batch"
    report.add(
        "note",
        f"to keep {kept} ({total} samples per update), resume {on} with per_device_train_batch_size={rows} and "
        f"gradient_accumulation_steps={share // rows}, or any others whose product is {share}",
    )
    return Batch(rows, share // rows)


def _for_unknown_accumulation(rows: int, per_pass: int, processes: int, on: str, report: Report) -> Batch:
    if per_pass % processes:
        _report_position_change(per_pass, processes, on, "accumulation step", report)
        return Batch(rows, None)
    report.add(
        "note",
        f"to keep the batch and the data position, resume {on} with "
        f"per_device_train_batch_size={per_pass // processes} and the same gradient_accumulation_steps",
    )
    return Batch(per_pass // processes, None)


def _report_position_change(total: int, processes: int, on: str, per: str, report: Report) -> None:
    below = total // processes
    nearest = " or ".join(f"{share} (for {share * processes})" for share in (below, below + 1) if share)
    product = " times gradient_accumulation_steps" if per == "update" else ""
    report.add(
        "note",
        f"no batch size keeps {total} samples per {per} {on}, so the data position will move: Trainer skips "
        f"global_step batches of the new size. The nearest per_device_train_batch_size{product} is {nearest}. "
        f"To keep the position, use a number of processes that divides {total}",
    )
