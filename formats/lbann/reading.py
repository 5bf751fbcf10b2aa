"""A shared or distributed checkpoint, from the files of all its ranks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Layout,
    Location,
    Replicas,
    Source,
    Tensor,
    UsageError,
    bytes_of,
    faults,
    require_ranks,
    shorten,
)

from ..codecs.patching import original_of
from . import folders, model_file, resuming, rng, rules, small_files, torch_names
from .dumps import read_dump
from .folders import MODEL_FILE, SMALL_FILE, CheckpointId, Step
from .grid import Blocks, Grid, infer_grids
from .layers import links_of
from .model_file import Matrix, ModelFile
from .optimizers import add_optimizers

Files = list[tuple[Source, ModelFile]]


def read_checkpoint(path: Location, facts: Mapping[str, Any], weights_only: bool = False) -> Checkpoint:
    step = folders.step_at(path) or _step_below(path)
    model = step.model or _require_one(folders.model_folders(step.folder or path), "models", path)
    has_state = step.folder is not None and (step.distributed or bool(step.folder.matches(SMALL_FILE)))
    if not has_state and MODEL_FILE not in model.names():
        checkpoint = read_dump(model, facts)
        if step.ident:
            checkpoint.trainer.epoch, checkpoint.trainer.step = step.ident.time
        return checkpoint
    ranks = _rank_folders(step)
    files = _model_files([folder / model.name for folder in ranks.values()] or [model])
    checkpoint = Checkpoint(naming="lbann")
    checkpoint.native["lbann"] = {"model_name": model.name}
    checkpoint.trainer.batch_size = files[0][1].mini_batch_size
    checkpoint.trainer.loss_scale = files[0][1].loss_scale
    slots = _add_weights(checkpoint, files, facts, step)
    if ranks and not weights_only:
        _add_trainer(checkpoint, ranks, step, facts)
    add_optimizers(checkpoint, files[0][1].weights, slots)
    source, first = files[0]
    holes = [(matrix.values_start, matrix.stop) for record in first.weights for matrix in record.matrices]
    checkpoint.native["lbann"] |= {"model": original_of(source).without_ranges(holes), "step": checkpoint.trainer.step}
    _note_what_lbann_cannot_load(checkpoint, files)
    if step.folder and step.ident:
        resuming.describe(checkpoint, folders.trainer_of(step.folder), step.ident)
    return checkpoint


def _require_one(found: list[Location], what: str, path: Location) -> Location:
    if len(found) > 1:
        message = f"it holds several {what}: {shorten(folder.name for folder in found)}"
        raise UsageError(message, file=path, remedy=f"Give the folder of one, such as {found[0]}.")
    return found[0]


def _step_below(path: Location) -> Step:
    """The newest checkpoint of a run, which is how a template is found, or the model of a save_model tree."""
    if trainers := folders.trainers(path):
        _require_one([trainer.folders[0] for trainer in trainers], "trainers", path)
        found = [save.path for save in trainers[0].saves() if not save.problem][-1:]
    else:
        found = folders.saved_models(path)
    step = folders.step_at(_require_one(found, "models", path)) if found else None
    if step is None:
        raise faults.FILE_MISSING.error("it is no LBANN checkpoint, and holds no complete one", file=path)
    return step


def _rank_folders(step: Step) -> dict[int, Location]:
    if not (step.folder and step.ident and step.distributed):
        return {0: step.folder} if step.folder else {}
    ranks = folders.checkpoints_in(step.folder.parent)[step.ident]
    require_ranks(ranks, max(ranks) + 1, step.folder.parent)
    return dict(sorted(ranks.items()))


def _model_files(model_folders: list[Location]) -> Files:
    def structure(model: ModelFile) -> list[object]:
        return [(r.name, r.optimizer, r.values[:3], [f.value for f in r.settings.values()]) for r in model.weights]

    files: Files = []
    for folder in model_folders:
        source = (folder / MODEL_FILE).open()
        model = model_file.parse(source, files[0][1].dialect if files else None)
        if files and repr(structure(model)) != repr(structure(files[0][1])):
            message = "its weights or optimizer settings are not those of rank 0; it is from another step or run"
            raise faults.STEP_MISMATCH.error(message, file=source)
        files.append((source, model))
    return files


def _add_weights(checkpoint: Checkpoint, files: Files, facts: Mapping[str, Any], step: Step) -> dict[str, Any]:
    """Returns the optimizer's slots by weights name."""
    source, first = files[0]
    sizes = {
        Blocks(*record.values[1:3], tuple(model.weights[index].values.block_shape for _, model in files)): record.name
        for index, record in enumerate(first.weights)
    }
    grids = infer_grids(sizes, len(files), facts if step.distributed else {}, step.folder or source)
    links = links_of(first, source)
    shapes = {link.framework: link.shape for link in links}
    slots = {}
    for index, record in enumerate(first.weights):
        copies = [(source, model.weights[index]) for source, model in files]
        rule = faults.REPLICAS_DIFFER if record.optimizer else faults.STATISTICS_DIFFER
        tensors = [
            _join_blocks(checkpoint, grids[0], Replicas(key, [], rule), [(s, r.matrices[number]) for s, r in copies])
            for number, key in enumerate([f"model/{record.name}", *(f"optim/{record.name}/{s}" for s in record.slots)])
        ]
        checkpoint.weights[record.name], *rest = (tensor.reshape(*shapes[record.name]) for tensor in tensors)
        slots[record.name] = dict(zip(record.slots, rest, strict=True))
    checkpoint.native["lbann"] |= {
        "links": torch_names.as_tree(links),
        "frozen": [record.name for record in first.weights if record.frozen],
        "grid": list(grids[0]) if step.distributed else None,
    }
    if step.distributed:
        checkpoint.details["process grid"] = str(grids[0]) if len(grids) == 1 else "not shown by the files"
    return slots


def _join_blocks(
    checkpoint: Checkpoint, grid: Grid, replicas: Replicas, matrices: list[tuple[Source, Matrix]]
) -> Tensor:
    blocks = [matrix.block(source) for source, matrix in matrices]
    distribution = matrices[0][1].distribution
    for ranks in grid.holders(distribution).values():
        if len(ranks) > 1 and blocks[ranks[0]].numel:
            # Compared as they are stored, which needs no transpose.
            copies = [(f"rank {rank}", blocks[rank].transposed()) for rank in ranks]
            checkpoint.replicas.append(replicas._replace(copies=copies))
    return grid.join(distribution, blocks)


def _small_files(folder: Location) -> dict[str, Location]:
    """By name without the ending."""
    return {match[1]: file for match, file in folder.matches(SMALL_FILE)}


def _add_trainer(checkpoint: Checkpoint, ranks: dict[int, Location], step: Step, facts: Mapping[str, Any]) -> None:
    small, trainer, native = _small_files(ranks[0]), checkpoint.trainer, checkpoint.native["lbann"]
    contexts = [_context(folder, step.ident) for folder in ranks.values()]
    trainer.step, trainer.epoch = contexts[0].step.value, contexts[0].epoch.value
    trainer.batch_size = trainer.batch_size or contexts[0].mini_batch_size
    if "trainer" in small:
        trainer.batch_size, seeds = small_files.trainer(small["trainer"].open())
        checkpoint.details["seeds"] = ", ".join(f"{name} {seed}" for name, seed in seeds.items())
    datasets = small_files.datasets(small["training_dc"].open()) if "training_dc" in small else []
    training = next((dataset for dataset in datasets if dataset.mode == small_files.TRAINING), None)
    trainer.samples = training.samples if training else None
    for name, file in small.items():
        if name.endswith("_dr"):
            small_files.require_reader(file.open())
        elif name.endswith("_ctx"):
            small_files.context(file.open())
    states = rng.read(ranks, step.distributed)
    trainer.rng = rng.without_spare_threads(states)
    if threads := rng.thread_count(states):
        checkpoint.details[rng.THREADS] = str(threads)
    stride = training.sample_stride.value if training and training.sample_stride else None
    count = len(ranks) if step.distributed else len(trainer.rng) or stride
    checkpoint.layout = Layout(dp=count)
    if stride and stride * facts.get("io_partitions", 1) != count:
        message = f"the data is read with a stride of {stride}, but there are files of {count} ranks"
        checkpoint.findings.append(rules.SAMPLE_STRIDE.finding(message, file=small["training_dc"]))
    missing = [f"{name}.bin" for name in ("training_dc", "training_dr") if name not in small]
    missing += [f"{folders.RNG_FOLDER}/{name}" for name in rng.missing_files(states, count or 1, step.distributed)]
    if missing:
        message = (
            f"{shorten(missing)} cannot be found; an exact resume needs every generator's state and the data order"
        )
        checkpoint.findings.append(rules.STATE_MISSING.finding(message, file=ranks[0]))
    parent = ranks[0].parent
    is_trainer = re.fullmatch(folders.DEFAULT_TRAINER, parent.name) or folders.Trainer([parent]).pointers()
    native |= {
        "files": {file.name: bytes_of(file.open()) for file in small.values()},
        "trainer": parent.name if is_trainer and step.ident else "trainer0",
        "algorithm": step.ident.algorithm if step.ident else "sgd",
        "hook": step.ident.hook if step.ident else "training_batch_begin",
        "ranks": count,
        "batch_size": trainer.batch_size,
    }


def _context(folder: Location, ident: CheckpointId | None) -> small_files.Context:
    file = _small_files(folder).get("training_ctx", folder / "training_ctx.bin")
    context = small_files.context(file.open())
    if ident and (context.epoch.value, context.step.value) != ident.time:
        message = f"it holds epoch {context.epoch.value} and step {context.step.value}, against its folder's name"
        raise faults.STEP_MISMATCH.error(message, file=file)
    return context


def _note_what_lbann_cannot_load(checkpoint: Checkpoint, files: Files) -> None:
    if sharded := [record.name for record in files[0][1].weights if record.sharded]:
        message = f"{shorten(sharded)} are sharded; LBANN loads such weights, and crashes in the first step"
        checkpoint.findings.append(rules.CANNOT_TRAIN.finding(message, file=files[0][0]))
    elif padded := [source for source, model in files if model.dialect.get("filler")]:
        message = "an empty block is followed by filler, where LBANN's loader loses its place"
        checkpoint.findings.append(rules.CANNOT_TRAIN.finding(message, file=padded[0], remedy=rules.NOT_RESUMED.remedy))
