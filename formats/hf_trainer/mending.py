"""Repairs of a Trainer checkpoint's model files and optimizer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Changes,
    Checkpoint,
    Group,
    Location,
    MendRequest,
    Optimizer,
    Segment,
    Tensor,
    dtypes,
    faults,
    full,
    is_torn,
    locate,
    overlaid,
    schedules,
    shorten,
    torch_switches,
    zero_moments,
)
from ckpttool.architectures import LiveNames, parameter_orders, with_saved_names

from ..codecs.model_folder import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHT_PATTERNS
from ..codecs.pickles.numpy_values import number
from ..hf.folder import read_weight_file, read_weights
from ..hf.mending import mend_indexes
from ..torch.container import load_file, save
from ..torch.optimizers import optimizer_tree
from . import (
    FSDP_MODEL_FILE,
    FSDP_OPTIMIZER_FILE,
    FSDP_OPTIMIZER_FOLDER,
    NATIVE,
    OPTIMIZER_FILE,
    RNG_FILE,
    SCHEDULER_FILE,
)
from .arguments import enum_value, fields, positive, schedule_of
from .checks import WRONG_FORM
from .models import fsdp_form, is_adapter, model_files
from .reading import read_checkpoint
from .remaking import remake_trainer_files, torn_trainer_files


def mend(folder: Location, request: MendRequest) -> Changes:
    if changes := mend_indexes(folder, request) or _model_copies(folder, request):
        return changes
    if not request.findings:
        return {}
    names, torn = folder.names(), torn_trainer_files(folder)
    file = folder / (FSDP_OPTIMIZER_FILE if fsdp_form(folder) == "full" else OPTIMIZER_FILE)
    had_optimizer = file.exists() or (
        (SCHEDULER_FILE in names or folder.matches(RNG_FILE)) and not folder.glob("optimizer*")
    )
    is_named = any(finding.file == str(file) and finding.code == faults.CHECKSUM.code for finding in request.findings)
    is_lost = bool(had_optimizer) and fsdp_form(folder) != "sharded" and (is_named or is_torn(file, load_file))
    if any(str(finding.file).startswith(str(folder / FSDP_OPTIMIZER_FOLDER)) for finding in request.findings):
        return {}
    checkpoint = read_checkpoint(overlaid(folder, dict.fromkeys([*torn, *[file] * is_lost])), request.read)
    if is_lost:
        return _fresh_optimizer(checkpoint, file, request)
    return remake_trainer_files(folder, checkpoint, torn, request, has_scheduler=bool(checkpoint.optimizers))


def copy_files(folder: Location) -> list[Location]:
    """The files from which `from_pretrained` loads."""
    return [file for pattern in (*WEIGHT_PATTERNS, *ADAPTER_FILES) for file in folder.glob(pattern)]


def _read_copy(folder: Location) -> None:
    read_weights(folder, copy := Checkpoint())
    if not copy.weights or not all(tensor.numel for tensor in copy.weights.values()):
        raise faults.FILE_EMPTY.error("it holds no weights", file=folder)


def _model_copies(folder: Location, request: MendRequest) -> Changes:
    """Beside FSDP's state dict lies a model folder or an adapter with the same weights."""
    form, stored, own = fsdp_form(folder), copy_files(folder), folder / FSDP_MODEL_FILE
    is_own_torn = (form == "full" or (form == "none" and FSDP_OPTIMIZER_FILE in folder.names())) and is_torn(
        own, lambda file: read_weight_file(file, Checkpoint())
    )
    is_expected = form == "full" or (form == "sharded" and bool(stored) and ADAPTER_CONFIG in folder.names())
    is_copy_torn = is_expected and (is_own_torn or bool(stored)) and is_torn(folder, _read_copy)
    # accelerate saves an optimizer.bin without FSDP too.
    if is_own_torn == is_copy_torn or (form == "none" and not request.findings):
        return {}
    hidden: dict[Location, list[Segment] | None] = dict.fromkeys([own] if is_own_torn else stored)
    checkpoint = read_checkpoint(overlaid(folder, hidden), request.read._replace(weights_only=True))
    if is_own_torn and not (form == "full" or any(f.code == WRONG_FORM.code for f in request.findings)):
        return {}
    if is_own_torn and any(t.dtype.is_float and t.dtype.itemsize < 4 for t in checkpoint.weights.values()):
        request.report.lose(f"{own.name} is made from the model folder, whose weights may have been rounded")
    live = LiveNames(checkpoint, checkpoint.config, checkpoint.native[NATIVE]["version"]).to_live(checkpoint)
    if is_own_torn:
        files = model_files(live, "full", request.write)[-1:]
    else:
        files = model_files(with_saved_names(live), "none", request.write)
    request.report.add("changed", f"{shorten(f.path for f in files)} is made again from the save's other copy")
    return hidden | {folder / file.path: list(file.segments) for file in files}


def _fresh_optimizer(checkpoint: Checkpoint, file: Location, request: MendRequest) -> Changes:
    """Nothing if the files do not say which optimizer it was, or at which step."""
    native, earlier, scheduler = checkpoint.native[NATIVE], request.previous(), checkpoint.trainer.scheduler
    step = (scheduler or {}).get("last_epoch") if native["state"] is None else checkpoint.trainer.step
    if type(step) is not int:
        return {}
    if earlier and earlier.optimizers and (source := locate(earlier.path) / file.name).is_file():
        tree, origin = _emptied(load_file(source).tree), earlier.path
    elif optimizer := _from_arguments(checkpoint, request):
        by_name = file.name == FSDP_OPTIMIZER_FILE
        tree, origin = optimizer_tree(optimizer, by_name=by_name, with_names=True), "its arguments"
    else:
        return {}
    rates = (scheduler or {}).get("_last_lr")
    if not isinstance(rates, list) or len(rates) != len(tree["param_groups"]):
        end = positive(fields(native["state"]).get("max_steps"))
        if not (schedule := schedule_of(native["arguments"], None, end)):
            return {}
        share = schedules.rate({**schedule, "peak": 1}, step)
        rates = [share * number(group.get("initial_lr", schedule["peak"])) for group in tree["param_groups"]]
    groups = zip(tree["param_groups"], rates, strict=True)
    tree["param_groups"] = [{**group, "lr": rate, "extra_steps": -step} for group, rate in groups]
    request.report.lose(f"{file.name} is torn, so the optimizer starts afresh with the settings of {origin}")
    return {file: save(tree, request.write)}


def _emptied(tree: Any) -> dict[str, Any]:
    """Adam's slots are zeroed. Any other optimizer makes its own at the first update."""
    state = {
        key: {slot: full(value.dtype, value.shape, 0) for slot, value in slots.items()}
        for key, slots in tree["state"].items()
        if slots.keys() == {"step", "exp_avg", "exp_avg_sq"} and all(isinstance(v, Tensor) for v in slots.values())
    }
    return {"state": state if len(state) == len(tree["state"]) else {}, "param_groups": tree["param_groups"]}


def _from_arguments(checkpoint: Checkpoint, request: MendRequest) -> Optimizer | None:
    native = checkpoint.native[NATIVE]
    given = fields(native["arguments"])
    kind = enum_value(given.get("optim"))
    live = LiveNames(checkpoint, checkpoint.config, native["version"]).to_live(replace(checkpoint, optimizers=[]))
    orders = {repr(order.trainer_groups()): order.trainer_groups() for order in parameter_orders(live)}
    if kind not in ("adamw_torch", "adamw_torch_fused") or len(orders) != 1 or native["gaudi"] or checkpoint.parts:
        return None
    if is_adapter(checkpoint) and native["fsdp"] != "none":
        return None
    (lists,) = orders.values()
    if len((checkpoint.trainer.scheduler or {}).get("base_lrs", lists)) != len(lists):
        return None
    settings = {
        "betas": (given["adam_beta1"], given["adam_beta2"]),
        "eps": given["adam_epsilon"],
        "initial_lr": given["learning_rate"],
        **torch_switches("adamw"),
        "fused": kind == "adamw_torch_fused" or None,
    }
    decays = given["weight_decay"], 0.0
    groups = [Group(names, {**settings, "weight_decay": decay}) for names, decay in zip(lists, decays, strict=True)]
    weights = {name: live[name] for names in lists for name in names}
    state = {name: {"step": full(dtypes.FLOAT32, (), 0), **zero_moments(t, t.dtype)} for name, t in weights.items()}
    request.report.add("assumed", "that Trainer built the optimizer itself, and that no saved weight is frozen")
    return Optimizer("adamw", groups, state, 0)
