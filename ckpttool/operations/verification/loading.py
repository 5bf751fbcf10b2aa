"""From a checkpoint to a model that fits it exactly. No weight is read yet."""

from __future__ import annotations

from typing import NamedTuple

from ...architectures.recognition import contradictions, recognise
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.optimizers.masters import with_whole_masters
from ...errors import UnsupportedError
from ...report import Report
from ...text import shorten
from . import naming
from .layer_task import LayerTask
from .request import Request, require_extra
from .results import ResumeFailedError
from .task import SUPPLY_MODEL, Task
from .tracing import Trace
from .user_task import UserTask


class RunSettings(NamedTuple):
    """The settings that all runs of one verification share."""

    request: Request
    seq_len: int
    softmax_rows: int | None = None
    """Where two checkpoints pad their vocabulary differently, the rows that both have."""
    vocabulary: int | None = None
    """The size of the vocabulary without padding."""


class LoadedModel(NamedTuple):
    source: Checkpoint
    view: Checkpoint
    """The same state, under the names of the live model."""
    task: Task
    trace: Trace
    indices: dict[str, str]
    """By parameter, the index of each optimizer entry that was stored without a name."""


def load_model(source: Checkpoint, terms: RunSettings, report: Report) -> LoadedModel:
    request, source = terms.request, with_whole_masters(source, source.weights)
    chosen = naming.apply_request(source, request, report)
    task: Task | None = None if request.model is None else UserTask(request.model, source)
    translates = task is None or not _has_names_of(task, chosen)

    def in_saved_names(checkpoint: Checkpoint, report: Report) -> Checkpoint:
        return naming.in_torch_names(checkpoint, report, terms.softmax_rows) if translates else checkpoint

    saved = in_saved_names(chosen, report)
    task = task or _stored_task(saved, terms, report)
    moves, shapes = task.moves(saved), task.shapes()
    view = naming.fit_to_model(saved, moves, shapes)
    names = naming.names_by_order(view, task.groups(), report)

    def to_model(checkpoint: Checkpoint) -> Checkpoint:
        silent = Report()
        requested = naming.apply_request(checkpoint, request, silent)
        return naming.fit_to_model(in_saved_names(requested, silent), moves, shapes)

    indices = {name: index for index, name in names.items()}
    return LoadedModel(source, naming.with_entries_named(view, names), task, Trace(source, to_model), indices)


def _has_names_of(task: Task, checkpoint: Checkpoint) -> bool:
    """Whether the user's model is written in the checkpoint's own names and shapes, not PyTorch's usual ones."""
    tensors = task.tensors()
    return all(name in tensors and tensors[name].shape == weight.shape for name, weight in checkpoint.weights.items())


def _stored_task(checkpoint: Checkpoint, terms: RunSettings, report: Report) -> Task:
    config = checkpoint.config
    if isinstance(config.get("layers"), list) and config["layers"] and "model_type" not in config:
        return LayerTask(checkpoint, report)
    if any(".lora_" in name for name in checkpoint.weights):
        message = "it holds LoRA adapters, which transformers alone cannot build"
        raise UnsupportedError(message, file=checkpoint.path, remedy=SUPPLY_MODEL)
    if "model_type" not in config and not recognise(checkpoint):
        unknown = f"names like {shorten(checkpoint.weights, 2)} are of no known architecture"
        raise UnsupportedError(
            f"the model cannot be built: {config.get('layers_unknown') or unknown}",
            file=checkpoint.path,
            remedy="Pass --config with a config.json of transformers, or --model package.module:factory.",
        )
    for _, message in contradictions(checkpoint):
        raise ResumeFailedError(f"the config does not fit the tensors: {message}")
    require_extra("transformers")
    from .transformers_task import TransformersTask

    return TransformersTask(checkpoint, terms.seq_len, terms.vocabulary, report)
