"""The edits that people make before a resume. Each keeps the optimizer in step."""

from __future__ import annotations

from dataclasses import replace

from ...architectures.families import HF
from ...architectures.peft import has_lora
from ...architectures.translation import translate
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.rearrange import require_names
from ...errors import RefusedError
from ...quantization import method_of
from ...report import Report
from ...text import shorten
from .. import Transform


class ModelEdit(Transform):
    """A change of the model's shape. It is made under Hugging Face's names, in which the config describes the model."""

    def edit(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        raise NotImplementedError

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        if method_of(checkpoint.config) or checkpoint.packed:
            raise RefusedError("a quantized model cannot be edited", file=checkpoint.path, remedy="Pass --dequantize.")
        if has_lora(checkpoint.weights):
            raise RefusedError("an adapter cannot be edited", file=checkpoint.path, remedy="Pass --merge-lora.")
        if checkpoint.extras:
            message = (
                f"{shorten(checkpoint.extras)} are stored with the model but are no part of it, and would no "
                "longer fit it"
            )
            remedy = "Leave them out with --exclude 'extra/*', or if they are another model, choose one with --part."
            raise RefusedError(message, file=checkpoint.path, remedy=remedy)
        require_names(checkpoint, "to edit the model")
        checkpoint = replace(checkpoint, is_edited=True)
        if checkpoint.naming is None:
            return self.edit(checkpoint, report)
        return translate(self.edit(translate(checkpoint, HF, report), report), checkpoint.naming, report)
