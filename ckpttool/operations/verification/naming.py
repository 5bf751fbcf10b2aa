"""From a checkpoint's names and arrangement to the model's. Nothing here reads a value, so it can be traced."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...architectures.config import dimension
from ...architectures.families import HF
from ...architectures.loading import best_fit
from ...architectures.recognition import dimensions, recognise
from ...architectures.translation import tie, translate, unrecorded_settings, with_vocabulary
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.rearrange import Move, drop_weights, rearrange
from ...errors import UnsupportedError
from ...faults import TRAINED_PADDING
from ...report import Report
from ...text import pluralize, shorten
from ...transforms import apply_transforms
from ...transforms.naming import Translate
from .request import Request
from .results import ResumeFailedError

BATCH_COUNTER = "num_batches_tracked"
"""Only PyTorch keeps this buffer of a batch norm."""
_EXCLUDE = "--exclude leaves out tensors that are meant to be unused"


class Shapes(NamedTuple):
    """What a live model needs from a checkpoint."""

    tensors: Mapping[str, tuple[int, ...]]
    """A tied tensor is here once."""
    ties: Mapping[str, str]


def apply_request(checkpoint: Checkpoint, request: Request, report: Report) -> Checkpoint:
    if request.weights_only:
        checkpoint = replace(checkpoint, optimizers=[])
    checkpoint = apply_transforms(checkpoint, request.transforms, report)
    if checkpoint.packed or "quantization_config" in checkpoint.config:
        remedy = "Verify the plain weights, before --quantize or after `ckpttool convert --dequantize`."
        raise UnsupportedError("sparse or quantized weights cannot be trained", file=checkpoint.path, remedy=remedy)
    return checkpoint


def softmax_rows(checkpoint: Checkpoint) -> int | None:
    """How many rows of the vocabulary take part in the softmax. Some frameworks train their padding rows."""
    found = recognise(checkpoint)
    if found is None:
        return None
    rows = dimensions(checkpoint)["vocabulary_rows"]
    trains_all = found.naming == HF or found.family.namings[found.naming].pads_vocabulary
    return rows if trains_all else dimension(checkpoint.config, "vocab_size") or rows


def in_torch_names(checkpoint: Checkpoint, report: Report, rows: int | None = None) -> Checkpoint:
    """The names of transformers for a known family, and otherwise PyTorch's. `rows` cuts the vocabulary."""
    found, trained = recognise(checkpoint), softmax_rows(checkpoint)
    if found is None or trained is None:
        try:
            return Translate("torch").apply(checkpoint, report)
        except UnsupportedError:
            if checkpoint.naming:
                raise
            return translate(checkpoint, HF, report, strict=False)
    lenient, usual = Report(allow_loss=True), unrecorded_settings(checkpoint, found)
    for key, value in usual.items():
        report.add("assumed", f"{key} = {value}, the framework's default; --assume {key}=VALUE changes it")
    # Mllama's embedding has more rows than its vocabulary by design.
    fit = found.naming == HF and best_fit(checkpoint.config, checkpoint.shapes())
    padded = {} if fit and not fit.faults else {"vocab_size": trained}
    own = translate(replace(checkpoint, config={**checkpoint.config, **usual, **padded}), HF, lenient)
    for kind, message in lenient.entries:
        if kind == "lost":
            raise ResumeFailedError(f"in a {found.family.model_type} model, {message}; {_EXCLUDE}")
        report.add(kind, message)
    own = drop_weights(own, list(filter(found.family.is_derived, own.with_aliases())))
    if rows is None or rows >= trained:
        return own
    cut = with_vocabulary(own, rows, Report())
    replicas = [copies for copies in cut.replicas if copies.rule != TRAINED_PADDING]
    return replace(cut, config={**cut.config, "vocab_size": rows}, replicas=replicas)


def fit_to_model(checkpoint: Checkpoint, moves: Sequence[Move], model: Shapes) -> Checkpoint:
    """Apply the model's own moves and ties. Any tensor that is then missing, unused or misshapen fails the resume."""
    checkpoint = rearrange(checkpoint, moves)
    for alias, owner in model.ties.items():
        if alias in checkpoint.weights and owner in checkpoint.weights:
            trained = {name for optimizer in checkpoint.optimizers for name in optimizer.state}
            checkpoint = tie(checkpoint, *((owner, alias) if alias in trained - {owner} else (alias, owner)))
    # The model and the checkpoint may store a tied tensor under different names.
    for alias, owner in model.ties.items():
        if alias in checkpoint.weights and owner not in checkpoint.weights:
            ties = {name: first for name, first in checkpoint.ties.items() if name != owner}
            checkpoint = rearrange(replace(checkpoint, ties=ties), [Move([alias], [owner])])
    weights = checkpoint.weights
    if weights and weights.keys().isdisjoint(model.tensors):
        raise UnsupportedError(
            f"its names are like {shorten(weights, 2)}, but the model's are like {shorten(model.tensors, 2)}",
            file=checkpoint.path,
            remedy="Match them with --names or --rename, or supply the model with --model.",
        )
    for alias, owner in checkpoint.ties.items():
        if alias in model.tensors:
            raise ResumeFailedError(f"the checkpoint ties {alias} to {owner}, but the model does not", tensor=alias)
    if missing := [name for name in model.tensors if name not in weights and not name.endswith(BATCH_COUNTER)]:
        raise ResumeFailedError(
            f"the checkpoint lacks {pluralize(len(missing), 'tensor')} of the model: {shorten(missing)}",
            tensor=missing[0],
        )
    if unused := [name for name in weights if name not in model.tensors]:
        raise ResumeFailedError(f"the model does not use {shorten(unused)}; {_EXCLUDE}", tensor=unused[0])
    for name, weight in weights.items():
        if weight.shape != model.tensors[name]:
            shapes = f"{list(weight.shape)} in the checkpoint but {list(model.tensors[name])} in the model"
            raise ResumeFailedError(f"{name} has the shape {shapes}", tensor=name)
    return checkpoint
