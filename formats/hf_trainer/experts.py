"""Experts, which transformers 5 fuses in memory and so in the optimizer, but saves one by one."""

from __future__ import annotations

from collections.abc import Iterable

from ckpttool.adapter import Checkpoint, Optimizer, Report, Tensor, missing_fact
from ckpttool.architectures import has_experts_of, has_live_names

FROM_PRETRAINED = "Build the model with from_pretrained on this folder."
GIVE_TYPE = "--assume model_type=VALUE, or --config with the model's config.json"


def has_unknown_fusion(model: Checkpoint, optimizers: Iterable[Optimizer], model_type: object) -> bool:
    """Whether the slots are those of fused experts, and it is not known how the model's own make those up."""
    if not has_experts_of(model, 4) or has_live_names(model_type):
        return False
    shapes = {tensor.shape for tensor in model.weights.values()}
    slots = (slot for optimizer in optimizers for entry in optimizer.state.values() for slot in entry.values())
    return any(isinstance(slot, Tensor) and slot.ndim == 3 and slot.shape not in shapes for slot in slots)


def why_unnamed(model_type: object) -> str:
    if model_type is None:
        return f"they are those of fused experts, and dividing them needs the model's type: pass {GIVE_TYPE}"
    return f"they are those of fused experts, and how {model_type} fuses them is not known"


def check_unmoved_experts(checkpoint: Checkpoint, source_version: int | None, version: int, report: Report) -> None:
    """Judge writing any experts as they are, for a resume with `version` of transformers."""
    model_type, other = checkpoint.config.get("model_type"), 4 if version == 5 else 5
    has_fused_slots = has_unknown_fusion(checkpoint, checkpoint.optimizers, model_type)
    has_others_weights = has_experts_of(checkpoint, other)
    if not (has_fused_slots or has_others_weights):
        return
    if model_type is None:
        raise missing_fact("model_type", f"to arrange the experts for transformers {version}")
    if version != source_version:
        report.lose(
            f"how transformers {version} holds {model_type}'s experts is not known, so it may skip them",
            f"--transformers {other} writes them as they are.",
        )
    elif has_fused_slots:
        report.add(
            "note", f"a resume skips the experts, since how {model_type} fuses them is not known. {FROM_PRETRAINED}"
        )
