"""Checks for what InfiniTrain's loader aborts on or ignores. A fault that only stops a resume allows a conversion."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ckpttool.adapter import (
    Check,
    Checkpoint,
    Compare,
    Finding,
    Gap,
    Job,
    Location,
    Rule,
    dtypes,
    faults,
    file_of,
    shorten,
)

from ..llmc.transformer import infer_model
from .sharding import causal_mask, key_prefix

_REWRITE = "`ckpttool reshard SRC DST` writes a copy that resumes."

HEAD_LOST = Rule(
    "head-lost",
    "warning",
    "InfiniTrain's bin mode saved a GPT-2 without the head that it had trained apart from the embedding.",
    "The head cannot be recovered. Save with --checkpoint_format=pth.",
)
RANK_COUNTER = Rule(
    "rank-counter",
    "error",
    "An InfiniTrain rank's batch counter is not the one for its place in the layout.",
    "Rank folders were swapped, copied or edited. Copy the checkpoint again.",
)
ZERO_MISALIGNED = Rule(
    "zero-misaligned",
    "warning",
    "InfiniTrain's ZeRO cut its moments at offsets that match no parameter.",
    "Only the weights can be used; pass --weights-only.",
)
WILL_NOT_LOAD = Rule("will-not-load", "error", "InfiniTrain aborts on a key, a dtype or a file of this save.", _REWRITE)
NO_OPTIMIZER = Rule(
    "no-optimizer-file",
    "warning",
    "An InfiniTrain save of an Adam run at step 0 has no optimizer file.",
    "The seed generations start with empty moments, and later ones abort.",
)
BIN_UNDER_DDP = Rule(
    "bin-under-ddp", "warning", "InfiniTrain cannot resume a model.bin that it saved under DDP.", _REWRITE
)
NO_SCHEDULER = Rule(
    "no-scheduler-file",
    "warning",
    "A generation of InfiniTrain that saves its scheduler has no file for it.",
    "Unless the rate is constant, a resumed run starts its schedule again.",
)
UNKNOWN_TENSOR = Rule("unknown-tensor", "warning", "A model file holds a tensor that InfiniTrain's loader ignores.")
STOCK_DIMENSIONS = Rule(
    "built-in-dimensions", "note", "The recorded dimensions are the program's built-in ones, not the model's."
)
PADDED = Rule(
    "vocabulary-unknown",
    "note",
    "A tensor-parallel GPT-2 does not record how many of its rows are tokens.",
    "Pass --assume vocab_size=N to leave the padding out.",
)
TRAILING_BYTES = Rule("unread-bytes", "note", "A file goes on after its last record, which InfiniTrain ignores.")
WRONG_MASK = Rule(
    "wrong-mask", "error", "A stored attention mask is not causal.", "Leave it out with --exclude to have it rebuilt."
)

RULES = (
    *(HEAD_LOST, RANK_COUNTER, ZERO_MISALIGNED, WILL_NOT_LOAD, NO_OPTIMIZER, BIN_UNDER_DDP, NO_SCHEDULER),
    *(UNKNOWN_TENSOR, STOCK_DIMENSIONS, PADDED, TRAILING_BYTES, WRONG_MASK),
)


def resume_findings(checkpoint: Checkpoint, path: Location) -> Iterator[Finding | Check]:
    native, layout = checkpoint.native["infinitrain"], checkpoint.layout
    model = infer_model(checkpoint, "InfiniTrain")
    if not checkpoint.optimizers:
        rule = WILL_NOT_LOAD if checkpoint.trainer.step else NO_OPTIMIZER
        message = f"optimizer.{native['mode']} is missing, so Adam's moments are lost"
        yield rule.finding(message, file=path, remedy=faults.USE_EARLIER if checkpoint.trainer.step else None)
    if native["generation"] == "lr-scheduler" and checkpoint.trainer.scheduler is None and checkpoint.trainer.step:
        yield NO_SCHEDULER.finding("lr_scheduler.ckpt is missing", file=path)
    if "header" in native:
        if layout.dp != 1:
            yield BIN_UNDER_DDP.finding("model.bin lacks the `module.` prefix that a DDP run expects", file=path)
        return
    expected = key_prefix(layout.mesh())
    if native["prefixes"] != [expected] and native["state"].get("cp_size", 1) == 1:
        message = f"with {layout} every model key must {'have' if expected else 'lack'} the prefix `module.`"
        yield WILL_NOT_LOAD.finding(message, file=path)
    if narrow := [key for key, tensor in checkpoint.tensors().items() if tensor.dtype != dtypes.FLOAT32]:
        yield WILL_NOT_LOAD.finding(f"InfiniTrain's tensors are float32, unlike {shorten(narrow)}", file=path)
    if absent := [name for name in model.masks() if name not in checkpoint.weights]:
        yield WILL_NOT_LOAD.finding(f"the attention mask {shorten(absent)} is missing", file=path)
    if stored := {name: checkpoint.weights[name] for name in model.masks() if name in checkpoint.weights}:
        mask = causal_mask(model.positions or 0)
        for name, tensor in stored.items():
            yield Check(Job(Compare(), [tensor, mask]), partial(_mask_findings, name, file_of(tensor)))


def _mask_findings(name: str, file: str | None, gaps: list[Gap]) -> Iterator[Finding]:
    if gaps[0].differing:
        yield WRONG_MASK.finding(f"{gaps[0].differing:,} elements are not a causal mask's", file=file, tensor=name)
