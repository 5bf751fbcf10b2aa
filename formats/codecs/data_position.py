"""The position of a data loader that counts micro-batches, but stores neither their size nor the accumulation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from math import gcd
from typing import Any, NamedTuple

from ckpttool.adapter import Change, Checkpoint, Finding, RefusedError, Report, Rule, TrainerState

DATA_POSITION = Rule(
    "data-position",
    "warning",
    "The data loader's position does not fit the step, so a resumed run may repeat or skip samples.",
    "That is expected only if the batch size changed during the run.",
)


def micro_batches(consumed: int, step: int, dp: int, facts: Mapping[str, Any]) -> int | None:
    """Micro-batches per update over all ranks: from `grad_accum`, or else `consumed / step` if that is exact."""
    if accumulation := facts.get("grad_accum"):
        return int(accumulation) * dp
    return consumed // step if consumed and step and consumed % (step * dp) == 0 else None


def set_position(trainer: TrainerState, batches: Fraction | None) -> None:
    if batches is not None:
        trainer.batches = int(batches) if batches.denominator == 1 else float(batches)


def position_findings(batches: Fraction | None, step: int, file: object) -> list[Finding]:
    if batches == step:
        return []
    where = "no whole number of micro-batches a step" if batches is None else f"{float(batches):g} global batches"
    return [DATA_POSITION.finding(f"after {step} steps the loader has read {where}", file=file)]


def with_step(checkpoint: Checkpoint, report: Report) -> Checkpoint:
    """If the trainer records no step, take the optimizer's. The data position is derived from it."""
    step = next((optimizer.step for optimizer in checkpoint.optimizers if optimizer.step is not None), None)
    if checkpoint.trainer.step is not None or step is None:
        return checkpoint
    report.add("assumed", f"the source records no step, so its optimizer's, {step}, is used")
    return replace(checkpoint, trainer=replace(checkpoint.trainer, step=step))


def require_batch_size(checkpoint: Checkpoint, change: Change) -> None:
    if not checkpoint.trainer.batch_size:
        raise change.refusal(
            "the loader counts batches, whose size is not stored", "Pass --assume global_batch_size=N."
        )


def batches_read(trainer: TrainerState) -> Fraction:
    """The position in global batches. A source that records none is taken to have read one for each step."""
    if trainer.samples is not None and trainer.batch_size:
        return Fraction(trainer.samples, trainer.batch_size)
    if trainer.batches is not None:
        return Fraction(trainer.batches).limit_denominator(1 << 20)
    return Fraction(trainer.step or 0)


class Batching(NamedTuple):
    """How `dp` ranks keep the global batch: each accumulates `accumulation` micro-batches, `shrink` times smaller."""

    dp: int
    accumulation: int
    shrink: int

    @classmethod
    def of(cls, per_update: int, dp: int, trainer: TrainerState) -> Batching:
        shrink = dp // gcd(per_update, dp)
        if trainer.batch_size and trainer.batch_size % (per_update * shrink):
            raise RefusedError(
                f"a global batch of {trainer.batch_size} cannot be {per_update * shrink} equal micro-batches",
                remedy="Choose a --dp that divides it, and check --assume grad_accum.",
            )
        return cls(dp, per_update * shrink // dp, shrink)

    @classmethod
    def for_foreign(cls, checkpoint: Checkpoint, dp: int) -> Batching:
        """For another framework's run: its own accumulation if that is known, and otherwise none."""
        accumulation = checkpoint.facts.get("grad_accum")
        per_update = accumulation * (checkpoint.layout.dp or 1) if accumulation else dp
        return cls.of(per_update, dp, checkpoint.trainer)

    def advice(self, flag: str, trainer: TrainerState) -> str:
        """The micro-batch size to resume with. The framework accepts a wrong one silently."""
        count = self.accumulation * self.dp
        size = trainer.batch_size // count if trainer.batch_size else f"1/{count} of the global batch"
        change = f" (the source's divided by {self.shrink})" if self.shrink > 1 else ""
        premise = f"the data position holds for the same global batch with grad_accum {self.accumulation}"
        return f"{premise}: resume with {flag} set to {size}{change}"
