"""Reading a folder of `save_state`. The first model is the checkpoint's own, and the others travel beside it."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Layout,
    Location,
    Optimizer,
    ReadRequest,
    Ref,
    Tensor,
    expect,
    faults,
    limits,
    map_tree,
    rename_weights,
    unwrapped_names,
    walk,
)

from ..codecs.model_folder import read_companions
from ..codecs.parts import attach_part, chosen_part
from ..codecs.pickles.numpy_values import number
from ..hf.folder import read_weight_file
from ..hf_trainer import sharded
from ..hf_trainer.models import with_config_ties
from ..torch.container import load_file
from ..torch.naming import name_entries, parameter_shape
from ..torch.optimizers import learning_rate, read_optimizer, style_of
from . import CUSTOM, MODEL, NATIVE, OPTIMIZER, OTHER_STATE, OWN_FILES, RNG_FILE, SCHEDULER, is_hooked
from .hooks import read_hooked
from .rng import from_stored
from .schedule import per_update


def read_checkpoint(folder: Location, request: ReadRequest) -> Checkpoint:
    files, hooked = _numbered(folder, MODEL, "model"), is_hooked(folder)
    if not (files or hooked):
        raise faults.FILE_MISSING.error("the model's file is missing", file=folder / "model.safetensors")
    names = [f"model_{index}" if index else "model" for index in range(len(files) or 1)]
    part = None if hooked else chosen_part(names, request)
    main = names.index(part or "model")
    models = [_read_model(file, request, index == main) for index, file in enumerate(files)]
    models = models or [read_hooked(folder, request)]
    if models[main].native[NATIVE].get("is part"):
        models[main].missing_optimizer = "an optimizer for this part alone"
        return models[main]
    checkpoint = models[main]
    if request.weights_only:
        return checkpoint
    for index, file in enumerate(_numbered(folder, OPTIMIZER, "optimizer")):
        _add_optimizer(models, main, index, file, request)
    native, trainer = checkpoint.native[NATIVE], checkpoint.trainer
    schedulers = {file.name: _load_dict(file, checkpoint) for file in _numbered(folder, SCHEDULER, "scheduler")}
    native["updates"] = [optimizer.step for model in models for optimizer in model.optimizers]
    trainer.step = next((optimizer.step for optimizer in checkpoint.optimizers), None)
    trainer.learning_rate = learning_rate(checkpoint)
    _add_rng(checkpoint, folder)
    # With a scheduler for each optimizer, they were prepared in the same order.
    if native["optimizers"] and len(schedulers) == len(native["updates"]):
        own = [*schedulers.values()][native["optimizers"][0]["index"]]
        trainer.scheduler = per_update(own, trainer.step, checkpoint.layout.dp)
    checkpoint.is_numbered_freely = True
    if hooked and not (checkpoint.trainer.rng and (checkpoint.optimizers or not schedulers)):
        lost = "optimizer.bin" if checkpoint.trainer.rng else "random_states_0.pkl"
        checkpoint.findings.append(faults.FILE_MISSING.finding("the file is missing", file=folder / lost))
    if len(names) > 1:
        checkpoint.details["parts"] = names
        if part:
            native["is part"] = True
            return checkpoint
    native |= {"schedulers": schedulers, "state": _other_state(checkpoint, folder)}
    others = zip(names[1:], models[1:], strict=True)
    native["parts"] = {name: attach_part(checkpoint, name, model) for name, model in others}
    return checkpoint


def _numbered(folder: Location, pattern: str, what: str) -> list[Location]:
    """In the order in which they were prepared. Of two files for one model, the one that `load_state` prefers."""
    found: dict[int, Location] = {}
    for match, file in sorted(folder.matches(pattern), key=lambda pair: ("fsdp" in pair[0][0], "safe" in pair[0][0])):
        found[int(next(filter(None, match.groups()), 0))] = file
    if absent := [index for index in range(len(found)) if index not in found]:
        message = f"the file of {what} {absent[0]} is missing, though {found[max(found)].name} is there"
        raise faults.FILE_MISSING.error(message, file=folder)
    return [found[index] for index in range(len(found))]


def _load_dict(file: Location, checkpoint: Checkpoint) -> Any:
    return expect(load_file(file).into(checkpoint), dict, "a state dict", file)


def _read_model(file: Location, request: ReadRequest, is_main: bool) -> Checkpoint:
    model = Checkpoint()
    if re.fullmatch(r"\D*(_0)?", file.name):
        read_companions(file.parent, model, only_known=True)
        model.files = {name: data for name, data in model.files.items() if not re.fullmatch(OWN_FILES, name)}
    if file.is_dir():
        sharded.read_weights(file, model, request)
    else:
        read_weight_file(file, model)
    plain = unwrapped_names(model.with_aliases())
    model = rename_weights(model, plain.__getitem__)
    model = with_config_ties(model, {**model.config, **(request.facts if is_main else {})})
    model.native[NATIVE] = {"file": file.name, "names": {new: old for old, new in plain.items()}, "optimizers": []}
    return model


def _add_optimizer(models: list[Checkpoint], main: int, index: int, file: Location, request: ReadRequest) -> None:
    model = models[index if index < len(models) else 0]
    tree = sharded.read_optimizer_tree(file, model, request) if file.is_dir() else _load_dict(file, models[main])
    spelling = {old: model.ties.get(new, new) for new, old in model.native[NATIVE]["names"].items()}
    optimizer, style = read_optimizer(tree, spelling), style_of(tree)
    # FSDP pairs them by their number. Otherwise nothing records which model an optimizer trains.
    is_paired = style["by_name"] or len(models) == 1
    owners = [model] if is_paired else [each for each in models if _may_train(optimizer, each)]
    model = model if model in owners or not owners else owners[0]
    if len(owners) == 1 and not model.parts:
        alone = Checkpoint(model.weights, model.ties, [optimizer], config=model.config, files=model.files)
        own = request if model is models[main] else ReadRequest({}, {})
        name_entries(alone, own, stored_order=model.native[NATIVE]["file"].endswith(".bin"))
    elif optimizer.unnamed:
        optimizer.named_by = "the files do not say which of the models it trains"
    model.optimizers.append(optimizer)
    model.native[NATIVE]["optimizers"].append({"index": index, "file": file.name, **style})


def _may_train(optimizer: Optimizer, model: Checkpoint) -> bool:
    shapes = Counter(shape for slots in optimizer.state.values() if (shape := parameter_shape(slots)) is not None)
    return shapes <= Counter(tensor.shape for tensor in model.weights.values())


def _add_rng(checkpoint: Checkpoint, folder: Location) -> None:
    files = {int(match[1]): file for match, file in folder.matches(RNG_FILE)}
    world = max(checkpoint.layout.dp or 0, max(files, default=-1) + 1)
    limits.check(world, limits.RANKS, "the number of processes", folder)
    trees = {rank: _load_dict(file, checkpoint) for rank, file in sorted(files.items())}
    checkpoint.trainer.rng = [from_stored(trees[rank], files[rank]) if rank in files else None for rank in range(world)]
    checkpoint.layout = Layout(dp=world or None)
    checkpoint.native[NATIVE]["batches"] = next((tree.get("step") for tree in trees.values()), None)


def _other_state(checkpoint: Checkpoint, folder: Location) -> dict[str, Any]:
    """By file name. The tensors of a registered object, such as an EMA copy, become extras."""
    _numbered(folder, CUSTOM, "registered object")
    trees = {file.name: load_file(file).into(checkpoint) for _, file in folder.matches(OTHER_STATE)}
    refs: dict[int, Ref] = {}
    for name in (name for name in trees if re.fullmatch(CUSTOM, name)):
        for path, node in walk(trees[name]):
            if isinstance(node, Tensor) and node.dtype.is_float and node.ndim and id(node) not in refs:
                key = f"{name.removesuffix('.pkl')}/{'.'.join(map(str, path))}"
                key += f"#{len(refs)}" if key in checkpoint.extras else ""
                checkpoint.extras[key], refs[id(node)] = node, Ref("extra", key)
    if isinstance(scaler := trees.get("scaler.pt"), dict):
        checkpoint.trainer.loss_scale = number(scaler.get("scale"))
    return {name: map_tree(tree, lambda node: refs.get(id(node), node)) for name, tree in trees.items()}
