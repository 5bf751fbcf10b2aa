"""Experts, which transformers 5 fuses in memory and so in the optimizer, but saves one by one."""

from __future__ import annotations

from collections.abc import Iterable

from ckpttool.adapter import Checkpoint, Optimizer, Report, Tensor
from ckpttool.architectures import has_separate_experts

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


def require_known_fusion(live: Checkpoint, report: Report) -> None:
    if has_unknown_fusion(live, live.optimizers):
        model_type = live.fact("model_type", "to fuse the experts as the optimizer has them")
        report.lose(f"a resume skips the experts, since how {model_type} fuses them is not known", FROM_PRETRAINED)
