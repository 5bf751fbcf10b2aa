"""Converting another framework's optimizer into the one that a DeepSpeed engine loads."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Optimizer,
    RefusedError,
    Report,
    WriteRequest,
    complete_groups,
    in_torch_terms,
    require_names,
    shorten,
    sort_groups,
)
from ckpttool.architectures import order_to_write

from ..torch.naming import given_order
from .folders import TRAINER

_KEEP_PYTORCH_ORDER = ("torch", TRAINER, "dcp")


def for_deepspeed(optimizer: Optimizer, checkpoint: Checkpoint, stage: int, request: WriteRequest) -> Optimizer:
    report = request.report
    require_names(checkpoint, "to lay out DeepSpeed's buffers")
    optimizer = in_torch_terms(optimizer, report)
    groups = complete_groups(optimizer, checkpoint.trainer.learning_rate, "DeepSpeed")
    if optimizer.presumed_kind() in ("adam", "adamw", "lamb"):
        # DeepSpeed's own optimizers read this from each group, with no default.
        groups = [Group(p, {"bias_correction": s.get("correct_bias", True), **s}) for p, s in groups]
    if unknown := [name for group in groups for name in group.params if name not in checkpoint.weights]:
        raise RefusedError(f"the optimizer trains {shorten(unknown)}, which the model lacks")
    # A script may hand its optimizer frozen parameters, which ZeRO leaves out. The Trainer never does.
    if stage and optimizer.state and TRAINER not in checkpoint.native:
        groups = [_without_frozen(group, optimizer, report) for group in groups]
    return _sort_params(replace(optimizer, groups=[group for group in groups if group.params]), checkpoint, request)


def _without_frozen(group: Group, optimizer: Optimizer, report: Report) -> Group:
    if stateless := [name for name in group.params if not optimizer.state.get(name)]:
        report.add("assumed", f"{shorten(stateless)} is frozen, since the optimizer has no state for it")
    return Group([name for name in group.params if optimizer.state.get(name)], group.settings)


def _sort_params(optimizer: Optimizer, checkpoint: Checkpoint, request: WriteRequest) -> Optimizer:
    """The loader ignores names, so each group must be in the order in which the resuming script builds it."""
    report, groups = request.report, optimizer.groups
    given = given_order(checkpoint, request.options)
    sources = (checkpoint.format, *checkpoint.native)
    order = [name for names in given for name in names] or order_to_write(checkpoint, [g.params for g in groups])
    is_known, ordered = set(optimizer.params).issubset(order), sort_groups(optimizer, order)
    if not given and any(source in _KEEP_PYTORCH_ORDER for source in sources):
        if is_known and ordered.params != optimizer.params:
            report.add(
                "assumed",
                "the resuming script gives its optimizer each group's parameters in the source's order, which is "
                "not that of named_parameters(); "
                "--param-order changes it",
            )
        return optimizer
    if not is_known:
        message = "the order in which the resuming script lists its parameters is unknown, and DeepSpeed ignores names"
        raise RefusedError(message, remedy="Give it with --param-order, or the model's type with --config.")
    report.add(
        "assumed",
        f"the resuming script builds the source's {len(groups)} parameter groups, each in named_parameters() order",
    )
    return ordered
