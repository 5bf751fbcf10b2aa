"""Experts, which transformers 5 fuses in memory and so in the optimizer, but saves one by one."""

from __future__ import annotations

from collections.abc import Iterable

from ckpttool.adapter import Checkpoint, Optimizer, Report, Tensor, missing_fact
from ckpttool.architectures import has_fused_experts, has_separate_experts

FROM_PRETRAINED = "Build the model with from_pretrained on this folder."
GIVE_TYPE = "--assume model_type=VALUE, or --config with the model's config.json"


def has_unknown_fusion(live: Checkpoint, optimizers: Iterable[Optimizer]) -> bool:
    """Whether the optimizer has slots of fused experts, in a model whose way of fusing them is unknown."""
    if not has_separate_experts(live):
        return False
    shapes = {tensor.shape for tensor in live.weights.values()}
    slots = (slot for optimizer in optimizers for entry in optimizer.state.values() for slot in entry.values())
    return any(isinstance(slot, Tensor) and slot.ndim == 3 and slot.shape not in shapes for slot in slots)


def why_unnamed(model_type: object) -> str:
    if model_type is None:
        return f"they are those of fused experts, and dividing them needs the model's type: pass {GIVE_TYPE}"
    return f"they are those of fused experts, and how {model_type} fuses them is not known"


def check_expert_layout(checkpoint: Checkpoint, source_version: int | None, version: int, report: Report) -> None:
    """Report a loss if transformers `version` could not resume from the experts as they are stored."""
    model_type, other = checkpoint.config.get("model_type"), 4 if version == 5 else 5
    has_fused_slots = has_unknown_fusion(checkpoint, checkpoint.optimizers)
    has_others_weights = has_separate_experts(checkpoint) if version == 5 else has_fused_experts(checkpoint)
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
        report.lose(f"a resume skips the experts, since how {model_type} fuses them is not known", FROM_PRETRAINED)
