"""From a checkpoint to a model that fits it exactly. No weight is read yet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...architectures.base_model import adapter_settings
from ...architectures.completion import complete_config
from ...architectures.peft import has_lora
from ...architectures.recognition import contradictions, recognise
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.optimizers.masters import with_whole_masters
from ...checkpoint.rearrange import Move
from ...errors import RefusedError, UnsupportedError, UsageError
from ...quantization import dequantize
from ...report import Report
from ...text import shorten
from ...transforms.lora import MergeLora
from ..opening import open_model
from . import naming
from .entry_names import names_by_order, require_model_order, with_entries_named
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
    is_alone: bool = False
    """There is no second checkpoint."""


class LoadedModel(NamedTuple):
    source: Checkpoint
    view: Checkpoint
    """The same state, under the names of the live model."""
    task: Task
    trace: Trace
    indices: dict[str, str]
    """By parameter, the index of each optimizer entry that was stored without a name."""
    moves: Sequence[Move]
    """From the names that the model is saved under to those of `view`."""


def load_model(source: Checkpoint, terms: RunSettings, report: Report) -> LoadedModel:
    request, source = terms.request, with_whole_masters(source, source.weights)
    chosen = naming.apply_request(source, request, report)
    task: Task | None = None if request.model is None else UserTask(request.model, source)
    if task is None and has_lora(chosen.weights):
        task, translates = _adapter_task(chosen, terms, report), False
    elif request.base is not None and terms.is_alone:
        raise UsageError("--base is for a LoRA adapter, without --model", file=source.path)
    else:
        translates = task is None or not _has_names_of(task, chosen)

    def in_saved_names(checkpoint: Checkpoint, report: Report) -> Checkpoint:
        return naming.in_torch_names(checkpoint, report, terms.softmax_rows) if translates else checkpoint

    saved = in_saved_names(chosen, report)
    task = task or _stored_task(saved, terms, report)
    moves, shapes = task.moves(saved), task.shapes()
    view = naming.fit_to_model(saved, moves, shapes)
    if saved.weights.keys() <= source.weights.keys():
        require_model_order(view, task, moves)
    names = names_by_order(view, task, report)

    def to_model(checkpoint: Checkpoint) -> Checkpoint:
        silent = Report()
        requested = naming.apply_request(checkpoint, request, silent)
        return naming.fit_to_model(in_saved_names(requested, silent), moves, shapes)

    indices = {name: index for index, name in names.items()}
    return LoadedModel(source, with_entries_named(view, names), task, Trace(source, to_model), indices, moves)


def _has_names_of(task: Task, checkpoint: Checkpoint) -> bool:
    """Whether the user's model is written in the checkpoint's own names and shapes, not PyTorch's usual ones."""
    tensors = task.tensors()
    return all(name in tensors and tensors[name].shape == weight.shape for name, weight in checkpoint.weights.items())


def _stored_task(checkpoint: Checkpoint, terms: RunSettings, report: Report) -> Task:
    config = checkpoint.config
    if isinstance(config.get("layers"), list) and config["layers"] and "model_type" not in config:
        return LayerTask(checkpoint, report)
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

    return TransformersTask(complete_config(checkpoint, Report()), terms.seq_len, terms.vocabulary, report)


def with_base(checkpoint: Checkpoint, request: Request) -> Checkpoint | None:
    """For an adapter that PEFT will run, the whole model. Merging reads no value."""
    if request.model is not None or not has_lora(checkpoint.weights):
        return None
    return _find_base(checkpoint, request).apply(replace(checkpoint, optimizers=[]), Report(True))


def _find_base(adapter: Checkpoint, request: Request) -> MergeLora:
    try:
        return MergeLora.of(adapter, request.base, None, lambda base: open_model(base).checkpoint, False)
    except (RefusedError, UnsupportedError) as error:
        remedy = error.remedy if "--base" in (error.remedy or "") else SUPPLY_MODEL
        raise UnsupportedError(error.message.replace("merge", "build"), file=adapter.path, remedy=remedy) from error


def _adapter_task(adapter: Checkpoint, terms: RunSettings, report: Report) -> Task:
    found = _find_base(adapter, terms.request)
    base = Checkpoint()
    if found.base is not None:
        base = naming.in_torch_names(dequantize(replace(found.base, optimizers=[]), report), report)
        report.add("note", f"the adapter's base model is {base.path}")
    # Merging settles the head's class and a resized vocabulary.
    config = complete_config(found.apply(replace(adapter, optimizers=[]), Report(True)), Report())
    if "tie_word_embeddings" in base.config:
        config["tie_word_embeddings"] = base.config["tie_word_embeddings"]
    require_extra("transformers")
    require_extra("peft")
    from .peft_task import PeftTask

    return PeftTask(config, terms.seq_len, terms.vocabulary, report, adapter_settings(adapter), base, list(adapter))
