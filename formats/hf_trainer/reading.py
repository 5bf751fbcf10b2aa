"""Reading a Trainer checkpoint, and relating its optimizer to its weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    Location,
    Optimizer,
    ReadRequest,
    RefusedError,
    UsageError,
    expect,
    faults,
    unwrapped_names,
)
from ckpttool.architectures import (
    LiveNames,
    has_separate_experts,
    saved_adapter_name,
    version_in_memory,
)

from ..codecs.model_folder import ADAPTER_FILES, read_companions
from ..hf.parts import MAIN, add_parts, find_parts, read_one_part
from ..torch.container import load_file
from ..torch.naming import DOES_NOT_FIT, LORA_PART, name_entries
from ..torch.optimizers import is_optimizer, read_optimizer
from ..torch.training import ORDER_LOST
from . import (
    ARGUMENTS_FILE,
    FSDP_OPTIMIZER_FILE,
    FSDP_OPTIMIZER_FOLDER,
    GAUDI_CONFIG,
    NATIVE,
    OPTIMIZER_FILE,
    RNG_FILE,
    STATE_FILE,
    STEP_FOLDER,
    sharded,
)
from .arguments import fields
from .experts import has_unknown_fusion, why_unnamed
from .models import add_second_copy, fsdp_form, is_adapter, read_model, with_config_ties
from .state import read_trainer_files

_ACCELERATE_SCHEDULER = "scheduler.bin"


class _View(NamedTuple):
    """The model as a major version of transformers holds it in memory."""

    version: int
    model: Checkpoint
    names: LiveNames


class _Origin(NamedTuple):
    """What the files say of the order in which the optimizer got its parameters."""

    order: list[str] | None
    """The order of the state dict, if the files keep it."""
    by_script: bool


def read_checkpoint(folder: Location, request: ReadRequest) -> Checkpoint:
    stored, places, part = Checkpoint(), find_parts(folder), request.options.get("part")
    if part is not None and (part, len(places)) != (MAIN, 1):
        return _one_part(read_one_part(folder, places, part, request), part)
    read_companions(folder, stored)
    add_parts(folder, places, stored)
    config, names, fsdp = {**stored.config, **request.facts}, folder.names(), fsdp_form(folder)
    stored = read_model(folder, stored, request)
    is_old = GAUDI_CONFIG in names or str(stored.config.get("transformers_version")).startswith(("3.", "4."))
    checkpoint, views = _views(stored, config, (4, 5) if is_old else (5, 4))
    if fsdp == "full":
        add_second_copy(folder, checkpoint, config)

    view, groups = views[0], None
    if not request.weights_only and (tree := _optimizer_tree(folder, checkpoint, request)) is not None:
        stored_order = list(stored.weights) if _keeps_order(folder, stored) and ORDER_LOST not in tree else None
        # Trainer builds two groups, of which optimum-habana drops an empty one. Any other optimizer is a script's.
        by_script = _is_accelerate_save(folder) or (len(tree["param_groups"]) != 2 and GAUDI_CONFIG not in names)
        view, groups = _add_optimizer(checkpoint, tree, views, request, _Origin(stored_order, by_script))
    if request.weights_only:
        checkpoint.native[NATIVE] = dict.fromkeys(("state", "arguments", "scaler", "processes"))
    else:
        read_trainer_files(folder, checkpoint, request.facts)
        _require_finished(folder, checkpoint)

    native, loadable = checkpoint.native[NATIVE], stored.with_aliases()
    native |= {
        "fsdp": fsdp,
        "gaudi": GAUDI_CONFIG in names or "Gaudi" in getattr(native["arguments"], "class_name", ""),
        "version": view.version,
        "groups": groups,
        "torch files": any(map(folder.glob, ("pytorch_model.bin*", ADAPTER_FILES[1]))),
        "not loaded": [name for name in view.model.weights if name not in loadable],
        "not loadable": [name for name in view.names.unknown if name not in loadable],
    }
    details = {
        "FSDP": fsdp != "none" and f"{fsdp} state dict",
        "Gaudi": native["gaudi"],
        "PEFT adapter": is_adapter(checkpoint),
        "transformers": checkpoint.config.get("transformers_version"),
        "planned steps": fields(native["state"]).get("max_steps"),
    }
    checkpoint.details |= {key: value for key, value in details.items() if value}
    return checkpoint


def _one_part(model: Checkpoint, name: str) -> Checkpoint:
    native = dict.fromkeys(("state", "arguments", "scaler", "processes", "groups"))
    model.native[NATIVE] = native | {"fsdp": "none", "gaudi": False, "version": 5, "not loaded": [], "not loadable": []}
    model.missing_optimizer = f"an optimizer for {name} alone"
    return model


def _views(stored: Checkpoint, config: Mapping[str, Any], versions: tuple[int, int]) -> tuple[Checkpoint, list[_View]]:
    """The model under its saved names, and its in-memory form for each possible version, the likelier first.

    The config's version may be that of the base model. Weights stored under live names settle it.
    """
    # A few saved names may happen to be another version's live ones.
    held = version_in_memory(replace(stored, config=dict(config)))
    forms = ((v, LiveNames(stored, config, v).to_saved(stored)) for v in versions if held in (v, None))
    shown, saved = next((form for form in forms if form[1] is not stored), (None, stored))
    checkpoint, views = saved if is_adapter(saved) else with_config_ties(saved, config), []
    for version in [shown] if shown else versions:
        names = LiveNames(checkpoint, config, version)
        views.append(_View(version, names.to_live(checkpoint), names))
    return checkpoint, views[:1] if views[0].model is views[-1].model else views


def _optimizer_tree(folder: Location, checkpoint: Checkpoint, request: ReadRequest) -> Any:
    preferred = (FSDP_OPTIMIZER_FOLDER, FSDP_OPTIMIZER_FILE, OPTIMIZER_FILE)
    order = {"sharded": preferred, "full": preferred[1:] + preferred[:1], "none": preferred[::-1]}[fsdp_form(folder)]
    name = next((name for name in order if name in folder.names()), None)
    if name is None:
        return None
    if name == FSDP_OPTIMIZER_FOLDER:
        tree = sharded.read_optimizer_tree(folder / name, checkpoint, request)
    else:
        tree = load_file(folder / name).into(checkpoint)
    if not is_optimizer(tree):
        raise faults.MALFORMED.error("expected an optimizer's `state` and `param_groups`", file=folder / name)
    return expect(tree, {"param_groups": [{"params": list, "param_names?": list}]}, file=folder / name)


def _keeps_order(folder: Location, stored: Checkpoint) -> bool:
    """One torch file keeps the order of the state dict, which serves for any model."""
    # PEFT lists what it saves besides LoRA's weights after them.
    is_lora_file = ADAPTER_FILES[1] in folder.names() and all(map(LORA_PART.search, stored.weights))
    has_torch_file = is_lora_file or "pytorch_model.bin" in folder.names()
    return has_torch_file and not folder.glob("*model.safetensors*") and fsdp_form(folder) == "none"


def _add_optimizer(
    checkpoint: Checkpoint, tree: Any, views: list[_View], request: ReadRequest, origin: _Origin
) -> tuple[_View, list[list[str]]]:
    """Add the optimizer under the saved names. Returns the view that it fits, and its groups in that view's names."""
    model_type = {**checkpoint.config, **request.facts}.get("model_type")
    optimizer = read_optimizer(tree)
    newest = max(views, key=lambda view: view.version)
    if optimizer.unnamed and checkpoint.parts:
        view, optimizer.named_by = views[0], "the files do not say which of the model's parts it trains"
        checkpoint.optimizers = [optimizer]
    elif optimizer.unnamed and has_unknown_fusion(newest.model, [optimizer]):
        view, optimizer.named_by = newest._replace(version=5), why_unnamed(model_type)
        checkpoint.optimizers = [optimizer]
    else:
        view, matched = _match_view(tree, views, request, origin)
        try:
            checkpoint.optimizers = view.names.to_saved(replace(view.model, optimizers=[matched])).optimizers
            optimizer = matched
        except RefusedError:
            optimizer.named_by = "the state of fused experts cannot be divided among them"
            checkpoint.optimizers = [optimizer]
    if model_type is None and has_separate_experts(checkpoint) and optimizer.groups and not optimizer.unnamed:
        # With no config to give the version, an entry for each expert shows it.
        view = view._replace(version=4)
    return view, [list(group.params) for group in optimizer.groups]


def _match_view(tree: Any, views: list[_View], request: ReadRequest, origin: _Origin) -> tuple[_View, Optimizer]:
    """The optimizer, named for the view that it fits."""
    results, errors = [], []
    for view in views:
        optimizer = read_optimizer(tree, _stored_to_model_names(tree, view.model))
        model = replace(view.model, optimizers=[optimizer], replicas=[])
        try:
            name_entries(model, request, stored_order=origin.order == list(model.weights), by_script=origin.by_script)
        except UsageError as error:
            errors.append(error)
            continue
        if all(name in model.weights for name in optimizer.params):
            return view, optimizer
        results.append((view, optimizer))
    if not results:
        raise errors[0]
    return min(results, key=lambda result: str(result[1].named_by).startswith(DOES_NOT_FIT))


def _stored_to_model_names(tree: Any, model: Checkpoint) -> dict[str, str]:
    names = (name for group in tree["param_groups"] for name in group.get("param_names") or group["params"])
    plain = unwrapped_names([name for name in names if isinstance(name, str)])
    saved = {name: new if new in model.weights else saved_adapter_name(new) for name, new in plain.items()}
    return {name: model.ties.get(new, new) for name, new in saved.items()}


def _require_finished(folder: Location, checkpoint: Checkpoint) -> None:
    names = folder.names()
    if STATE_FILE in names:
        return
    if _is_accelerate_save(folder):
        # accelerate's own `save_state` stores the model and optimizer as Trainer does.
        checkpoint.details["kind"] = "accelerate's save_state; its RNG and sampler files are not read"
        if _ACCELERATE_SCHEDULER in names:
            checkpoint.trainer.scheduler = dict(load_file(folder / _ACCELERATE_SCHEDULER).into(checkpoint))
    elif ARGUMENTS_FILE in names or folder.matches(RNG_FILE) or re.fullmatch(STEP_FOLDER, folder.name):
        checkpoint.findings.append(
            faults.UNFINISHED.finding(
                "the file is missing; Trainer writes it last, and cannot resume without it",
                file=folder / STATE_FILE,
                remedy="Use an earlier checkpoint, or convert with --weights-only.",
            )
        )
        return
    # With no trace of Trainer, a script has saved its optimizer beside a model folder.
    checkpoint.trainer.step = next((optimizer.step for optimizer in checkpoint.optimizers), None)


def _is_accelerate_save(folder: Location) -> bool:
    names = folder.names()
    return STATE_FILE not in names and (_ACCELERATE_SCHEDULER in names or bool(folder.glob("random_states_*.pkl")))
