"""Carrying llm.c's data position to another process count. One of its samples is a micro-batch of every rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from math import gcd
from typing import NamedTuple

from ckpttool.adapter import Change, Checkpoint, Report, Tensor, WriteRequest, with_count

from ..codecs.data_position import Batching, batches_read, micro_batches, require_batch_size
from .state_file import State

SourceRanks = Sequence[tuple[State, Tensor | None]]
"""The header and shuffled order of each of the source's ranks, if the source is llm.c's."""


class Loader(NamedTuple):
    shard: int
    sample: int
    tail: Tensor | None = None


def loaders(checkpoint: Checkpoint, old: SourceRanks, request: WriteRequest) -> list[Loader]:
    ranks, report, trainer = request.layout.dp or 1, request.report, checkpoint.trainer
    if not old:
        batching = Batching.for_foreign(checkpoint, ranks)
        report.add("assumed", f"llm.c reads one token file in order; {batching.advice('-b', trainer)}")
        return [Loader(0, int(batches_read(trainer) * batching.accumulation))] * ranks
    first = old[0][0]
    if first.shuffles and not request.options.get("llmc_unshuffled"):
        return _shuffling_loaders(old, ranks, report)
    if first.shuffles:
        report.add("dropped", "the shuffled order, as asked: some samples of this epoch are repeated, and some skipped")
    elif not first.shard and (
        per_update := micro_batches(first.sample * len(old), first.step, len(old), checkpoint.facts)
    ):
        batching = Batching.of(per_update, ranks, trainer)
        if ranks != len(old):
            report.add("assumed", batching.advice("-b", trainer))
        return [Loader(0, int(batches_read(trainer) * batching.accumulation))] * ranks
    if first.has_byte_offset:
        if ranks == len(old):
            return [Loader(state.shard, state.sample) for state, _ in old]
        report.lose("this older state file has a position in bytes, so the loader would start its shard again")
        return [Loader(first.shard % (1 << 32), 0)] * ranks
    # Shuffling ranks may be in different shards. Without shuffling they all share one position.
    consumed = first.sample * len(old)
    shrink = ranks // gcd(consumed, ranks)
    if ranks != len(old):
        change = f" divided by {shrink}" if shrink > 1 else ""
        report.add(
            "assumed",
            f"the run will resume with the source's batch size (-b){change}, on which the data position depends",
        )
    return [Loader(first.shard, consumed * shrink // ranks)] * ranks


def _shuffling_loaders(old: SourceRanks, ranks: int, report: Report) -> list[Loader]:
    """Keep the shuffled orders, valid only at the same sample size. Each rank takes that of a source rank."""
    if ranks != len(old):
        report.add(
            "assumed",
            f"the run will resume with the source's -b times {Fraction(len(old), ranks)}; with shuffled "
            "data llm.c stops on any "
            "other; --llmc-unshuffled lifts that",
        )
    if ranks % len(old):
        report.add("dropped", "the exact data position: each rank shuffles alone, so samples are repeated and skipped")
    followed = (old[rank * len(old) // ranks] for rank in range(ranks))
    return [Loader(state.shard, state.sample, tail) for state, tail in followed]


def with_change(checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
    if change.about == "optimizer":
        raise change.refusal("llm.c takes the optimizer's settings from its command line or source", "Change it there.")
    if change.key == "step":
        # llm.c has one count for the run and for Adam.
        return replace(checkpoint, optimizers=[with_count(o, change.value) for o in checkpoint.optimizers])
    if change.key == "samples":
        if "llmc" in checkpoint.native and change.before.trainer.batches is None:
            raise change.refusal("this loader shuffles, or is past its first shard", "Leave it out.")
        require_batch_size(checkpoint, change)
    return checkpoint if change.about == "model" or change.key == "samples" else None
