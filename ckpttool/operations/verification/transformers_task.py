"""Batches and losses for the models of transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from ...architectures import decay_groups
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.rearrange import Move
from ...errors import UnsupportedError, UsageError
from ...report import Report
from .task import SUPPLY_MODEL, Arrays, Batch, Builder, Task, rows_of
from .transformers_model import build_model, dropouts, live_moves, silence_warnings

_IGNORED = -100
_MASK_EVERY = 7
_IMAGE_SIDE = 64
_OBJECTIVES = {
    "next token": ("CausalLM", "LMHeadModel"),
    "masked token": ("MaskedLM",),
    "copy": ("ConditionalGeneration",),
    "row class": ("SequenceClassification", "ImageClassification"),
    "token class": ("TokenClassification",),
}
"""By the ending of the class name."""


class TransformersTask(Task):
    def __init__(self, config: Mapping[str, Any], seq_len: int, vocabulary: int | None, report: Report) -> None:
        """`vocabulary` is the count of real tokens, where the model has padding rows too."""
        self.model, self.report = build_model(config), report
        self.arguments: tuple[Any, ...] = (config, seq_len, vocabulary, Report())
        self.module_name = type(self.model).__module__
        self.config, name = self.model.config, type(self.model).__name__
        self.description = f"{name} from transformers"
        self.has_dropout = bool(dropouts(self.config))
        self.objective = next((objective for objective, ends in _OBJECTIVES.items() if name.endswith(ends)), None)
        self.input = self.model.main_input_name
        if self.input == "input_ids":
            text = self.config.get_text_config()
            self.rows, self.seq_len = text.vocab_size, seq_len
            self.vocabulary = min(vocabulary or self.rows, self.rows)
            rotary = getattr(text, "rope_parameters", None) or getattr(text, "rope_theta", None)
            self.positions = None if rotary else getattr(text, "max_position_embeddings", None)
            if self.objective == "copy" and not self.config.is_encoder_decoder:
                self.objective = "next token"
            if self.objective == "row class" and text.pad_token_id is None:
                # A decoder scores the last token before the padding, and refuses a batch unless it has an id for it.
                text.pad_token_id = -1

    def set_training(self, dropout: bool) -> None:
        # Attention applies its dropout by a function, which only the mode of its module switches off.
        self.model.train(dropout)
        for module in self.model.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.train()

    def moves(self, checkpoint: Checkpoint) -> Sequence[Move]:
        return live_moves(self.model, checkpoint)

    def groupings(self) -> Sequence[Sequence[Sequence[str]]]:
        """One group, Trainer's two, or matrices apart from the rest."""
        trained = {name: value for name, value in self.model.named_parameters() if value.requires_grad}
        normed = {p for p, module in self.model.named_modules() if isinstance(module, torch.nn.LayerNorm)}
        decayed = {n for n in decay_groups(list(trained))[0] if n.rpartition(".")[0] not in normed}
        matrices = {name for name, value in trained.items() if value.ndim > 1}
        pairs = [[[n for n in trained if (n in first) == side] for side in (1, 0)] for first in (decayed, matrices)]
        return [[list(trained)], *pairs, *(pair[::-1] for pair in pairs)]

    def parameter_order(self) -> Sequence[str]:
        return list(dict(self.model.named_parameters()))

    def builder(self) -> Builder:
        return Builder(type(self), self.arguments, (__name__, self.module_name))

    def synthetic(self, step: int, rows: int, generator: Any) -> Batch:
        if self.seq_len:
            inputs = torch.randint(self.vocabulary, (rows, self.seq_len + 1), generator=generator)
        elif self.input == "pixel_values":
            side = getattr(self.config, "image_size", _IMAGE_SIDE)
            sides = (side, side) if isinstance(side, int) else side
            inputs = torch.randn((rows, getattr(self.config, "num_channels", 3), *sides), generator=generator)
        else:
            remedy = f"Pass --data with a safetensors file of its arguments. Or: {SUPPLY_MODEL}"
            raise UnsupportedError(f"{self.input} cannot be made up for {self.description}", remedy=remedy)
        arrays = {self.input: inputs}
        if self.objective in ("row class", "token class"):
            shape = (rows,) if self.objective == "row class" else inputs.shape
            labels = torch.randint(max(self.config.num_labels, 2), shape, generator=generator)
            arrays["labels"] = labels if self.config.num_labels > 1 else labels.float()
        return self.batch(arrays)

    def batch(self, arrays: Arrays) -> Batch:
        if len(arrays) == 1:
            arrays = {self.input: next(iter(arrays.values()))}
        if self.input not in arrays:
            raise UsageError(f"the data has {', '.join(arrays)}, but the model needs {self.input}")
        arrays = {key: value if value.is_floating_point() else value.long() for key, value in arrays.items()}
        if not self.seq_len:
            return arrays
        tokens = self._check_tokens(arrays["input_ids"])
        length = min(self.seq_len, tokens.shape[1])
        if self.positions and length > self.positions:
            raise UsageError(f"rows of {length} tokens do not fit the model's {self.positions} positions")
        batch = {key: value[:, :length] if value.shape == tokens.shape else value for key, value in arrays.items()}
        if self.objective == "next token":
            labels = arrays.get("labels", tokens)
            if "labels" not in arrays and "attention_mask" in arrays:
                labels = labels.masked_fill(arrays["attention_mask"] == 0, _IGNORED)
            batch["labels"] = functional.pad(labels, (0, 1), value=_IGNORED)[:, 1 : length + 1]
        elif self.objective == "masked token" and "labels" not in batch:
            hidden = torch.arange(length) % _MASK_EVERY == min(length - 1, _MASK_EVERY // 2)
            batch["labels"] = batch["input_ids"].masked_fill(~hidden, _IGNORED)
            batch["input_ids"] = batch["input_ids"].masked_fill(hidden, getattr(self.config, "mask_token_id", 0) or 0)
        elif self.objective == "copy":
            batch.setdefault("labels", batch["input_ids"])
        elif self.config.is_encoder_decoder and "labels" not in batch:
            batch.setdefault("decoder_input_ids", batch["input_ids"])
        return {key: value.contiguous() for key, value in batch.items()}

    def _check_tokens(self, tokens: Any) -> Any:
        if tokens.ndim != 2 or tokens.is_floating_point():
            raise UsageError(f"the data must be rows of whole numbers, not {tokens.dtype} {list(tokens.shape)}")
        if not 0 <= tokens.min() <= tokens.max() < self.rows:
            found = int(tokens.max() if tokens.min() >= 0 else tokens.min())
            raise UsageError(
                f"the data holds the token {found}, but the model has {self.rows}",
                remedy="It was probably made with another tokenizer.",
            )
        return tokens

    def weight(self, batch: Batch) -> int:
        labels = batch.get("labels")
        return rows_of(batch) if labels is None or labels.is_floating_point() else int((labels != _IGNORED).sum())

    def loss(self, batch: Batch) -> Any:
        with silence_warnings():
            if self.objective == "next token":
                output = self.model(**{key: value for key, value in batch.items() if key != "labels"})
                logits, labels = (
                    output.logits.to(torch.promote_types(output.logits.dtype, torch.float32)),
                    batch["labels"],
                )
                if logits.shape[-1] < self.vocabulary:
                    # Tensor parallelism has split the logits, and has given the model a loss that suits them.
                    loss = self.model.loss_function(logits, labels, self.rows, shift_labels=labels)
                else:
                    loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
                balance = getattr(output, "aux_loss", None)
                return loss + self.config.router_aux_loss_coef * balance if torch.is_tensor(balance) else loss
            output = self.model(**batch)
        if getattr(output, "loss", None) is not None:
            return output.loss
        self.report.add("assumed", "the model or the data has no labels, so the loss is the output's distance from 1")
        return (output[0] - 1).square().mean()
