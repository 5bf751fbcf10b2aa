"""A LoRA adapter on its frozen base, built by PEFT."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import peft
import torch

from ...architectures.peft import PREFIX, saved_adapter_name
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.rearrange import Move, rearrange
from ...errors import UsageError
from ...report import Report
from ...text import shorten
from ...transforms.lora.settings import Settings
from .task import Builder, wrap_errors
from .transformers_model import live_moves
from .transformers_task import TransformersTask

_PASSED_ON = (*Settings.__struct_fields__, "layers_pattern", "bias", "lora_bias", "lora_dropout")
"""An adapter's other settings only start its weights, or name code to import."""


class PeftTask(TransformersTask):
    def __init__(
        self,
        config: Mapping[str, Any],
        seq_len: int,
        vocabulary: int | None,
        report: Report,
        settings: Mapping[str, Any],
        base: Checkpoint,
        stored: Sequence[str],
    ) -> None:
        """`stored` are the checkpoint's names. `base` gives the model's other tensors."""
        super().__init__(config, seq_len, vocabulary, report)
        self.arguments += (settings, base, stored)
        filled = self._load_base(rearrange(base, live_moves(self.model, base)).with_aliases())
        given = {key: value for key, value in settings.items() if key in _PASSED_ON and value is not None}
        with wrap_errors("PEFT"), warnings.catch_warnings(action="ignore"):
            self.model = peft.get_peft_model(self.model, peft.LoraConfig(**given))
        self.description = f"{self.description} with LoRA from PEFT"
        self.has_dropout |= bool(settings.get("lora_dropout"))
        tensors, names = super().tensors(), set(stored)
        self.own = {n for n, t in tensors.items() if t.requires_grad or names & {n, saved_adapter_name(n)}}
        filled |= {id(tensors[name]) for name in self.own}
        # PEFT keeps the original of a module that it trains a copy of, and never runs it.
        if absent := [n for n, t in tensors.items() if id(t) not in filled and ".original_module." not in n]:
            lacking = shorten(name.removeprefix(PREFIX).replace(".base_layer", "") for name in absent)
            message = f"the base model has no {lacking} of the shape that the adapter needs"
            raise UsageError(
                message, file=base.path or None, remedy="Pass --base with the model that it was trained on."
            )

    def _load_base(self, weights: Mapping[str, Any]) -> set[int]:
        filled = set()
        for name, tensor in super().tensors().items():
            if name in weights and weights[name].shape == tensor.shape:
                with torch.no_grad():
                    tensor.copy_(weights[name].torch())
                filled.add(id(tensor))
        return filled

    def builder(self) -> Builder:
        return replace(built := super().builder(), modules=(*built.modules, __name__))

    def tensors(self) -> dict[str, Any]:
        return {name: tensor for name, tensor in super().tensors().items() if name in self.own}

    def moves(self, checkpoint: Checkpoint) -> Sequence[Move]:
        stored, live = checkpoint.with_aliases(), self.tensors()
        saved = {name: saved_adapter_name(name) for name in live if name not in stored}
        moves = [Move([old], [name]) for name, old in saved.items() if old in stored and old not in live]
        moved = {move.sources[0] for move in moves}
        # PEFT may save a trained copy under its own name too.
        return moves + [Move([n], []) for n in stored if n not in live and n not in moved and n in saved.values()]
