"""Reading a step of verl, or one of its models."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Layout,
    Location,
    ReadRequest,
    Replicas,
    Tensor,
    expect,
    faults,
    from_bytes,
    require_ranks,
    shorten,
)
from ckpttool.architectures import config_ties, files_in, saved_adapter_name, tie

from ..codecs.model_folder import ADAPTER_CONFIG, WEIGHT_PATTERNS, read_companions
from ..codecs.parts import attach_part, chosen_part
from ..dcp.container import Contents, comparable
from ..dcp.dtensor_writing import Pattern, pattern_of
from ..dcp.dtensors import add_entry, with_pieces
from ..torch.container import load_file, load_files
from ..torch.naming import LORA_PART
from ..torch.optimizers import learning_rate
from . import OPTIMIZER_BEHIND, folders
from .folders import ADAPTER_FOLDER, FSDP_CONFIG, LOADER_FILE, LORA_META, MODEL_FOLDER, NATIVE
from .optimizers import add_optimizer

_PEFT_PREFIX = "base_model.model."
_EXTRA_STATE = {"lr_scheduler?": dict, "rng?": {"cpu": Tensor, "numpy": object, "random": object}}
_Ranks = list[tuple[Location, Any]]


def read_checkpoint(path: Location, request: ReadRequest) -> Checkpoint:
    if folders.is_model(path):
        chosen_part([path.name], request)
        return _read_model(path, request)
    roles = [role for role in folders.ROLES if role in path.names()]
    if part := chosen_part(roles, request):
        return _read_model(path / part, request)
    if "actor" not in roles:
        remedy = "--part critic reads the critic."
        raise faults.FILE_MISSING.error("the actor is missing", file=path / "actor", remedy=remedy)
    checkpoint = _read_model(path / "actor", request)
    if request.weights_only:
        return checkpoint
    if LOADER_FILE not in path.names():
        message = "it is written last, and without it verl starts the data afresh"
        raise faults.FILE_MISSING.error(f"the file is missing; {message}", file=path / LOADER_FILE)
    native = checkpoint.native[NATIVE]
    native |= {"loader": load_file(path / LOADER_FILE).into(checkpoint), "is step": True}
    if "critic" in roles:
        native["critic"] = attach_part(checkpoint, "critic", _read_model(path / "critic", request))
        checkpoint.details["parts"] = roles
    return checkpoint


def _read_model(folder: Location, request: ReadRequest) -> Checkpoint:
    checkpoint, names = Checkpoint(), folder.names()
    settings: dict[str, Any] = {}
    if FSDP_CONFIG in names:
        file = folder / FSDP_CONFIG
        settings = expect(file.read_json(), {"FSDP_version": int, "world_size": int}, file=file)
    files = _rank_files(folder, settings.get("world_size"), request.weights_only)
    checkpoint.layout = Layout(dp=len(files["model"]))
    if MODEL_FOLDER in names:
        read_companions(folder / MODEL_FOLDER, checkpoint)
    native: dict[str, Any] = {"settings": settings, "kept": {}, "copies": {}}
    checkpoint.native[NATIVE] = native

    def load(kind: str) -> _Ranks:
        found = zip(files[kind], load_files(files[kind]), strict=True)
        return [(file, expect(loaded.into(checkpoint), dict, "the saved object", file)) for file, loaded in found]

    pattern = _add_weights(checkpoint, load("model"), folder)
    _add_adapter_config(checkpoint, folder)
    optimizers = load("optim") if "optim" in files else []
    checkpoint = _with_ties(checkpoint, {**checkpoint.config, **request.facts}, optimizers)
    if optimizers:
        add_optimizer(checkpoint, optimizers, pattern.mesh[-1] if pattern else len(optimizers), request)
    if "extra_state" in files:
        _add_extra_state(checkpoint, load("extra_state"))
    _add_progress(checkpoint, folder)
    if not request.weights_only:
        _add_other_files(checkpoint, folder)
    details = {"FSDP": settings.get("FSDP_version"), "HSDP mesh": pattern and pattern.mesh[1:] and list(pattern.mesh)}
    checkpoint.details |= {key: value for key, value in details.items() if value}
    return checkpoint


def _rank_files(folder: Location, world: int | None, weights_only: bool) -> dict[str, list[Location]]:
    """By kind, in the order of the ranks."""
    found = [(m[1], int(m[2]), int(m[3]), file) for m, file in folder.matches(folders.RANK_FILE)]
    found = [entry for entry in found if entry[0] == "model" or not weights_only]
    if not any(kind == "model" for kind, *_ in found):
        raise faults.FILE_MISSING.error("there is no model_world_size_*_rank_*.pt", file=folder)
    if len(sizes := {size for _, size, *_ in found} | ({world} if world is not None else set())) > 1:
        message = f"its files and {FSDP_CONFIG} are for the world sizes {shorten(sorted(sizes))}"
        raise faults.LAYOUT_MISMATCH.error(message, file=folder, remedy="Keep only the files of one save.")
    size, files = sizes.pop(), {}
    for kind in dict.fromkeys(kind for kind, *_ in found):
        ranks = sorted(((rank, file) for own, _, rank, file in found if own == kind), key=lambda pair: pair[0])
        require_ranks((rank for rank, _ in ranks), size, folder / f"{kind}_world_size_{size}_rank_*.pt")
        files[kind] = [file for _, file in ranks]
    return files


def _add_weights(checkpoint: Checkpoint, ranks: _Ranks, folder: Location) -> Pattern | None:
    contents, first = Contents(), ranks[0][1]
    expect(first, {str: object}, "a state dict", ranks[0][0])
    for file, tree in ranks:
        if list(tree) != list(first):
            message = f"it lists other tensors than rank 0, such as {shorten(map(str, tree.keys() ^ first.keys()))}"
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=file)
    trees = [with_pieces(tree, rank, file, []) for rank, (file, tree) in enumerate(ranks)]
    # What PEFT saves by itself has no adapter name in it.
    is_adapter_alone = all(map(LORA_PART.search, first))
    spelling = {saved_adapter_name(name) if is_adapter_alone else name: name for name in first}
    for name, stored in spelling.items():
        add_entry(contents, name, [(rank, tree[stored]) for rank, tree in enumerate(trees)], folder)
        checkpoint.weights[name] = expect(contents.entries[name], Tensor, name, ranks[0][0])
    for name, boxes in contents.copies.items():
        checkpoint.replicas += [Replicas(f"model/{name}", [(f"rank {p.rank}", p.tensor) for p in box]) for box in boxes]
    pattern = pattern_of(ranks)
    checkpoint.native[NATIVE] |= {
        "names": spelling,
        "dtypes": sorted({tensor.dtype.name for tensor in checkpoint.weights.values()}),
        "whole": [name for name, stored in spelling.items() if isinstance(first[stored], Tensor)],
        "pattern": pattern and pattern._asdict(),
    }
    return pattern


def _add_adapter_config(checkpoint: Checkpoint, folder: Location) -> None:
    modules = [
        name[: m.start()].removeprefix(_PEFT_PREFIX) for name in checkpoint.weights if (m := LORA_PART.search(name))
    ]
    if not modules:
        return
    if (own := folder / ADAPTER_FOLDER / ADAPTER_CONFIG).is_file():
        checkpoint.files |= files_in(own.parent, [own.name])
    elif LORA_META in folder.names():
        file = folder / LORA_META
        meta = expect(file.read_json(), {"r": int, "lora_alpha": int | float, "task_type?": str}, file=file)
        # A short name would also adapt modules that the run left out.
        short = {module.rpartition(".")[2] for module in modules}
        plain = (name.removeprefix(_PEFT_PREFIX).rpartition(".")[0] for name in checkpoint.weights)
        is_all = any(".base_layer." in name for name in checkpoint.weights) and not any(
            module.rpartition(".")[2] in short for module in plain
        )
        config = {"peft_type": "LORA", **meta, "target_modules": sorted(short if is_all else set(modules))}
        checkpoint.files[ADAPTER_CONFIG] = from_bytes(json.dumps(config, indent=2).encode())


def _with_ties(checkpoint: Checkpoint, config: Mapping[str, Any], optimizers: _Ranks) -> Checkpoint:
    """A tied head is stored twice. If the optimizer lists both copies, the run did not tie them."""
    groups = expect(optimizers[0][1], {"param_groups": [{"params": list}]})["param_groups"] if optimizers else []
    whole = set(checkpoint.native[NATIVE]["whole"])
    if sum(len(group["params"]) for group in groups) == len(checkpoint.weights.keys() - whole) > 0:
        return checkpoint
    names = {name.removeprefix(_PEFT_PREFIX).replace(".base_layer.", "."): name for name in checkpoint.weights}
    for alias, owner in config_ties(config, names).items():
        if alias in names and owner in names:
            checkpoint = tie(checkpoint, names[alias], names[owner])
    return checkpoint


def _add_extra_state(checkpoint: Checkpoint, ranks: _Ranks) -> None:
    trainer = checkpoint.trainer
    trainer.scheduler = ranks[0][1].get("lr_scheduler")
    for file, tree in ranks:
        expect(tree, _EXTRA_STATE, "the extra state", file)
        if comparable(tree.get("lr_scheduler")) != comparable(trainer.scheduler):
            checkpoint.findings.append(faults.STEP_MISMATCH.finding("its scheduler is not rank 0's", file=file))
        if rng := tree.get("rng"):
            trainer.rng.append({"python" if key == "random" else key: value for key, value in rng.items()})
    others = [{key: value for key, value in tree.items() if key not in ("lr_scheduler", "rng")} for _, tree in ranks]
    checkpoint.native[NATIVE] |= {"extra": others[0], **({"extra by rank": others} if any(others) else {})}


def _add_progress(checkpoint: Checkpoint, folder: Location) -> None:
    """The scheduler counts the steps that trained this model, and each of those may be several updates."""
    trainer, step_folder = checkpoint.trainer, folder.parent if folder.name in folders.ROLES else folder
    number, scheduled = folders.number_of(step_folder), (trainer.scheduler or {}).get("last_epoch")
    updates = next((optimizer.step for optimizer in checkpoint.optimizers), None)
    trainer.step = next((count for count in (scheduled, number, updates) if type(count) is int), None)
    trainer.learning_rate = learning_rate(checkpoint)
    checkpoint.native[NATIVE] |= {"number": number, "is step": folders.number_of(folder) is not None}
    if trainer.step is None:
        return
    if number:
        # The actor waits out critic_warmup, and asynchronous trainers number a save after several steps.
        waited = trainer.step < number and folder.name == "actor" and "critic" in step_folder.names()
        checkpoint.is_numbered_freely = waited or (trainer.step > number and trainer.step % number == 0)
    # An edit records how far it moved the two apart, and `validate` judges a new optimizer itself.
    if updates and updates - trainer.step != checkpoint.optimizers[0].rule.get("extra_steps", 0):
        checkpoint.optimizers[0].rule["extra_steps"] = updates - trainer.step
        if updates < trainer.step:
            message = f"it is at step {trainer.step:,}, but the optimizer at {updates:,}"
            checkpoint.findings.append(OPTIMIZER_BEHIND.finding(message, file=folder))


def _add_other_files(checkpoint: Checkpoint, folder: Location) -> None:
    native, names = checkpoint.native[NATIVE], folder.names()
    native["kept"] = files_in(folder, [name for name in names if name == LORA_META])
    exported = [file.name for pattern in WEIGHT_PATTERNS for file in (folder / MODEL_FOLDER).glob(pattern)]
    native["copies"] = files_in(folder, [name for name in names if name == ADAPTER_FOLDER])
    native["copies"] |= files_in(folder, [f"{MODEL_FOLDER}/{name}" for name in exported])
    if loaders := {int(match[1]): file for match, file in folder.matches(folders.RANK_LOADER_FILE)}:
        require_ranks(loaders, max(loaders) + 1, folder / "data_*.pt")
        native["loaders"] = [load_file(loaders[rank]).into(checkpoint) for rank in sorted(loaders)]
