"""The trainer state and scheduler of each rank of a new layout."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from ckpttool.adapter import Checkpoint, Report, WriteRequest, missing_fact
from ckpttool.architectures import dimension

from ..codecs.data_position import Batching, batches_read
from ..llmc.transformer import HEAD, LLAMA_DEFAULTS
from . import example, trainer_state
from .merging import repeats_a_layer
from .target import NAME, Target
from .trainer_state import COUNTERS, DIMENSIONS, KEYS, State


def shared_values(checkpoint: Checkpoint, target: Target, has_adam: bool, request: WriteRequest) -> dict[str, Any]:
    """The trainer state of the last stage's first DP rank, with the keys in the generation's order."""
    trainer, grid, report = checkpoint.trainer, target.grid, request.report
    old = dict(target.native.get("state", {}))
    keys = list(old if target.keeps_variant else KEYS[target.generation])
    if old.get("cp_size", 1) > 1:
        report.add("note", f"resume without context parallelism; the source's cp_size was {old['cp_size']}")
    values = {
        **old,
        **(example.dimensions(checkpoint, target, old, request) if "n_layer" in keys else {}),
        **dict.fromkeys(COUNTERS, _counter(checkpoint, target, report)),
        "global_step": trainer.step or 0,
        "data_batch_stride": grid.dp,
        "best_loss": math.inf if trainer.best_loss is None else trainer.best_loss,
        "last_lr": _last_rate(checkpoint, old),
        "optimizer_type": "Adam" if has_adam or not target.model.is_gpt2 else "SGD",
        "checkpoint_format": target.mode,
        "ddp_size": grid.dp,
        "tp_size": grid.tp,
        "sp_size": grid.tp if target.has_sp else 1,
        "pp_size": grid.pp,
        "cp_size": 1,
    }
    if trainer.best_loss is not None and "best_loss" not in keys:
        report.add("dropped", "the best loss, which only --infinitrain-generation seed and seed-early store")
    values = {key: values[key] for key in keys}
    return values | trainer_state.note_of(_unstored_facts(checkpoint, target, values))


def rank_values(shared: Mapping[str, Any], place: Mapping[str, int], target: Target) -> dict[str, Any]:
    values = {key: value + place["dp"] if key in COUNTERS else value for key, value in shared.items()}
    if "best_loss" in values and place["pp"] < target.grid.pp - 1:
        values["best_loss"] = 0
    return values


def _last_rate(checkpoint: Checkpoint, old: Mapping[str, Any]) -> Any:
    """The command line's rate. It is never restored, and 0 stands for none."""
    rates = [group.settings.get("lr") for optimizer in checkpoint.optimizers for group in optimizer.groups]
    found = (checkpoint.trainer.learning_rate, *rates, old.get("last_lr"))
    return next((float(rate) for rate in found if isinstance(rate, int | float)), 0)


def _counter(checkpoint: Checkpoint, target: Target, report: Report) -> int:
    """The next loader batch of DP rank 0: a micro-batch without a pipeline, and a rank's whole share with one."""
    trainer, grid, old = checkpoint.trainer, target.grid, State(target.native.get("state", {}))
    if trainer.step is None and trainer.samples is None:
        return 0
    if old.values and trainer.batches is None and trainer.samples is None:
        if grid.pp == 1 and old.counter is not None and (old.counter % grid.dp == 0 or grid.dp == old.degree("ddp")):
            report.add(
                "assumed", "the run will resume with the source's --batch_size, on which the data position depends"
            )
            return old.counter
        if old.counter is not None:
            raise missing_fact("grad_accum", "to carry over a data position that does not follow from the step")
    batches = batches_read(trainer)
    if not batches:
        return 0
    if grid.pp > 1:
        Batching.of(grid.dp, grid.dp, trainer)  # Refuses a global batch that the ranks cannot share.
        if grid.dp != old.degree("ddp") or old.degree("pp") == 1:
            report.add(
                "assumed",
                "the run will resume with the same global batch (--total_batch_size), on which the data "
                "position depends",
            )
        return _round_up_batches(batches, report) * grid.dp
    if not old.values:
        batching = Batching.for_foreign(checkpoint, grid.dp)
    else:
        accumulation = checkpoint.facts.get("grad_accum")
        per_update = accumulation * old.degree("ddp") if accumulation else target.native["micro_batches"]
        if per_update is None:
            raise missing_fact("grad_accum", "to turn a pipeline's data position into micro-batches")
        batching = Batching.of(per_update, grid.dp, trainer)
    if not old.values or (old.degree("ddp"), old.degree("pp")) != (grid.dp, 1):
        report.add("assumed", batching.advice("--batch_size", trainer))
    return _round_up_batches(batches * batching.accumulation, report) * grid.dp


def _round_up_batches(batches: Fraction, report: Report) -> int:
    if batches.denominator > 1:
        report.add("note", "the data position lies inside a batch of the new layout, so the rest of that is skipped")
    return math.ceil(batches)


def _unstored_facts(checkpoint: Checkpoint, target: Target, values: Mapping[str, Any]) -> dict[str, Any]:
    """What reading the output would otherwise have to ask for or assume."""
    model, config = target.model, checkpoint.config
    if target.mode == "bin":
        return {}
    stated = tuple(values.get(key) for key in DIMENSIONS[:4])
    is_stated = stated == (model.layers, model.heads, model.key_heads, model.width)
    accumulation, rest = divmod(target.native.get("micro_batches") or 0, target.grid.dp)
    facts = {
        "grad_accum": accumulation if accumulation and not rest and target.grid.pp > 1 else None,
        "global_batch_size": checkpoint.trainer.batch_size or None,
        "vpp": target.vpp if target.grid.pp > 1 else None,
        "num_attention_heads": None if is_stated else model.heads,
        "vocab_size": config.get("vocab_size") if model.is_gpt2 and target.grid.tp > 1 else None,
        "tied": 1 if HEAD in checkpoint.ties and not target.build.on_cpu else None,
        "extra_steps": next((optimizer.rule.get("extra_steps") for optimizer in checkpoint.optimizers), None),
        "repeated_layers": 1 if target.grid.pp > 1 and repeats_a_layer(checkpoint, model) else None,
    }
    return facts if model.is_gpt2 else facts | {key: dimension(config, key) for key in LLAMA_DEFAULTS}


def scheduler_entries(checkpoint: Checkpoint, target: Target, report: Report) -> dict[str, list[Any]] | None:
    """The source's own entries, at the checkpoint's position and rate."""
    scheduler, entries = checkpoint.trainer.scheduler, target.native.get("scheduler")
    if not scheduler:
        return None
    if entries is None or target.generation not in ("lr-scheduler", target.native["generation"]):
        report.add("dropped", f"the scheduler's state: this {NAME} takes its rate from the command line")
        return None
    moved = scheduler["last_epoch"] - entries["last_step"][1]
    if not moved:
        return dict(entries)
    # In a sequence of schedules only the last one that has started advances, as in PyTorch.
    started = [key for key, (_, value) in entries.items() if key.endswith(".last_step") and value > 0]
    counting = ("last_step", max(started, default=None))
    return {
        key: [
            code,
            scheduler["_last_lr"][0] if key.endswith("recover_lr") else value + moved if key in counting else value,
        ]
        for key, (code, value) in entries.items()
    }
