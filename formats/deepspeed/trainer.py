"""A tag inside a transformers Trainer folder, which also has a copy of the weights that a resume never reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ckpttool.adapter import (
    Change,
    Check,
    Checkpoint,
    Compare,
    DamagedError,
    Finding,
    Gap,
    Job,
    Location,
    OutputFile,
    ReadRequest,
    Tensor,
    cast,
    faults,
    file_of,
    shorten,
)
from ckpttool.architectures import with_saved_names

from ..codecs.model_folder import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHT_PATTERNS, read_companions
from ..hf.folder import read_model, read_weight_file, read_weights
from ..hf.writing import companion_files, model_files
from ..hf_trainer import SCALER_FILE, SCHEDULER_FILE, STATE_FILE, HfTrainer
from ..safetensors import container as safetensors
from . import rules
from .expert_names import with_transformers_names
from .folders import LATEST, NATIVE, latest_tag
from .reading import read_tag
from .target import Target


def read_trainer_folder(folder: Location, request: ReadRequest, universal: bool) -> Checkpoint:
    from ..hf_trainer.state import read_trainer_files

    if request.weights_only and (copy := _read_model_copy(folder, request)):
        return copy
    tag = latest_tag(folder, universal)
    if request.weights_only and tag is None and len(tags := folder.glob("global_step*")) == 1:
        tag = tags[0].name
    if tag is None:
        remedy = "Write the name of the global_step folder into it, or open that folder itself."
        message = "it is missing or unreadable, and DeepSpeed finds the save by it"
        raise faults.FILE_MISSING.error(message, file=folder / LATEST[universal], remedy=remedy)
    if not (folder / tag).is_dir():
        raise faults.FILE_MISSING.error(f"{LATEST[universal]} names this folder, which is missing", file=folder / tag)
    if not (request.weights_only or (folder / STATE_FILE).exists()):
        remedy = f"Use an earlier checkpoint, or open {tag} itself."
        raise faults.UNFINISHED.error(f"{STATE_FILE}, which is written last, is missing", file=folder, remedy=remedy)
    checkpoint = Checkpoint()
    read_companions(folder, checkpoint)
    checkpoint = read_tag(folder / tag, request, universal, checkpoint)
    if adapter := _adapter_copy(folder):
        _add_frozen_embeddings(checkpoint, adapter)
    if not request.weights_only:
        engines = checkpoint.trainer.batch_size, checkpoint.trainer.samples
        read_trainer_files(folder, checkpoint, request.facts)
        if (checkpoint.layout.tp or 1) > 1:
            # The Trainer's files count processes, of which several share each sample.
            checkpoint.trainer.batch_size, checkpoint.trainer.samples = engines
    checkpoint.native[NATIVE]["model_copy"] = _has_model_copy(folder)
    checkpoint.native[NATIVE]["scheduler_file"] = SCHEDULER_FILE in folder.names()
    checkpoint.details["inside"] = "a transformers Trainer folder"
    return checkpoint


def _read_model_copy(folder: Location, request: ReadRequest) -> Checkpoint | None:
    """The folder's copy of the model, unless it is absent, damaged or ZeRO-3's placeholders."""
    try:
        copy = read_model(folder, request.facts)
    except DamagedError:
        return None
    return copy if copy.weights and all(tensor.numel for tensor in copy.weights.values()) else None


def _has_model_copy(folder: Location) -> bool:
    return any(folder.glob(pattern) for pattern in WEIGHT_PATTERNS)


def _adapter_copy(folder: Location) -> Location | None:
    return next((folder / name for name in ADAPTER_FILES if name in folder.names()), None)


def _add_frozen_embeddings(checkpoint: Checkpoint, adapter: Location) -> None:
    """Add the embeddings that PEFT saves with the adapter. DeepSpeed leaves them out because they are frozen."""
    copy = Checkpoint(checksums=checkpoint.checksums, findings=checkpoint.findings)
    read_weight_file(adapter, copy)
    known = checkpoint.with_aliases()
    frozen = {name: tensor for name, tensor in copy.with_aliases().items() if tensor.numel and name not in known}
    checkpoint.weights |= frozen
    checkpoint.native[NATIVE]["adapter_only"] = list(frozen)


def check_model_copy(checkpoint: Checkpoint, folder: Location) -> Iterator[Finding | Check]:
    """Damage to the copy does not stop a conversion, which takes the weights from DeepSpeed's files."""
    from ..hf_trainer.checks import lost_configs

    yield from lost_configs(folder)
    copy = Checkpoint()
    try:
        if not (_has_model_copy(folder) or _adapter_copy(folder)):
            return
        read_weights(folder, copy)
    except DamagedError as error:
        yield Finding.of(error)
        return
    yield from copy.findings
    remedy = "`ckpttool convert SRC DST --to hf` writes the weights from the ZeRO files."
    if not copy.weights:
        message = "the folder's copy of the weights holds no tensors"
        yield rules.UNGATHERED.finding(message, file=_adapter_copy(folder) or folder, remedy=remedy)
    weights = {**with_saved_names(replace(checkpoint, optimizers=[])).with_aliases(), **checkpoint.with_aliases()}
    pairs = {name: (weights[name], tensor) for name, tensor in copy.weights.items() if name in weights}
    if wrong := [name for name, (ours, theirs) in pairs.items() if ours.shape != theirs.shape]:
        ours, theirs = pairs[wrong[0]]
        rule = faults.REPLICAS_DIFFER if theirs.numel else rules.UNGATHERED
        cause = "" if theirs.numel else ": ZeRO-3 saved its placeholders without gathering them"
        message = f"the folder's copy of {shorten(wrong)} has shape {list(theirs.shape)}, not {list(ours.shape)}{cause}"
        yield rule.finding(message, file=file_of(theirs) or folder, tensor=wrong[0], remedy=remedy)
    for name, (ours, theirs) in pairs.items():
        if ours.shape == theirs.shape and ours.dtype.is_float == theirs.dtype.is_float:
            expected = cast(ours, theirs.dtype, name) if theirs.dtype.is_float else ours
            yield Check(Job(Compare(), [expected, theirs]), partial(_differs, name, theirs))


def _differs(name: str, copy: Tensor, gaps: list[Gap]) -> Iterator[Finding]:
    if gaps[0].differing:
        message = (
            f"it differs from DeepSpeed's weight in {gaps[0].differing:,} elements, by up to {gaps[0].largest:.3g}"
        )
        remedy = "A conversion uses DeepSpeed's weights, as a resume does."
        yield faults.REPLICAS_DIFFER.finding(message, file=file_of(copy), tensor=f"model/{name}", remedy=remedy)


def trainer_folder_files(checkpoint: Checkpoint, target: Target) -> list[OutputFile]:
    """The Trainer's files for the new number of processes, with trainer_state.json last."""
    from ..hf_trainer.state import for_tensor_ranks, trainer_files

    request = target.request._replace(layout=target.request.layout._replace(dp=target.ranks * target.tensor_ranks))
    if target.tensor_ranks > 1 or (checkpoint.layout.tp or 1) > 1:
        checkpoint = for_tensor_ranks(checkpoint, target.ranks, target.tensor_ranks, request.report)
    if ADAPTER_CONFIG in checkpoint.files:
        model = [OutputFile(name, [data]) for name, data in checkpoint.files.items() if name not in ADAPTER_FILES]
        model += [OutputFile(ADAPTER_FILES[0], safetensors.save(checkpoint.with_aliases()))]
    else:
        alone = replace(checkpoint, optimizers=[])
        saved = with_saved_names(with_transformers_names(alone, request.report) or alone)
        write = model_files if target.native.get("model_copy", True) else companion_files
        model = write(replace(saved, optimizers=checkpoint.optimizers), request)
    # The engine holds the loss scaler, and the scheduler too if DeepSpeed's config makes it.
    has_scheduler = target.native.get("scheduler_file", True)
    optimizers = [target.optimizer] if has_scheduler and target.optimizer.groups else []
    own = trainer_files(replace(checkpoint, optimizers=optimizers), request)
    return [*model, *(f for f in own if f.path != SCALER_FILE and (has_scheduler or f.path != SCHEDULER_FILE))]


def with_trainer_change(checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
    return HfTrainer().set_value(checkpoint, change)
