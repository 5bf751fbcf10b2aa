"""Writing a folder that Trainer resumes from, whichever framework the checkpoint comes from."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    Optimizer,
    OutputFile,
    Report,
    UsageError,
    WriteRequest,
    in_torch_terms,
    json_file,
    require_names,
    unknown_choice,
    with_masters_as_weights,
)
from ckpttool.architectures import Order, live_adapter_names, parameter_orders, parameters, version_in_memory

from ..codecs.model_folder import wants_torch_files
from ..hf.proof import require_fit
from ..hf.writing import companion_files, model_config, part_files
from ..torch.container import save
from ..torch.optimizers import optimizer_tree
from ..torch.training import ORDER_LOST
from . import FSDP_OPTIMIZER_FILE, FSDP_OPTIMIZER_FOLDER, GAUDI_CONFIG, NATIVE, OPTIMIZER_FILE, sharded
from .experts import require_known_fusion
from .groups import complete_for_dcp, for_trainer
from .models import is_adapter, model_files
from .rng import is_trainer_rng
from .state import trainer_files


class _Target(NamedTuple):
    fsdp: str
    gaudi: bool
    version: int


def checkpoint_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    native, report = checkpoint.native.get(NATIVE, {}), request.report
    target = _target(checkpoint, request)
    # A Trainer run read back from a container keeps its process count, and so its RNG states.
    own_ranks = native.get("processes") or sum(map(is_trainer_rng, checkpoint.trainer.rng))
    request = request._replace(layout=request.layout._replace(dp=request.layout.dp or own_ranks or 1))
    if native.get("torch files") and target.version == 4:
        request = request._replace(options={"weight_files": "bin", **request.options})
    checkpoint = with_masters_as_weights(_with_one_optimizer(checkpoint, report), report)
    checkpoint, gaudi_files = _convert_gaudi_files(checkpoint, target, report)
    config = {} if is_adapter(checkpoint) else _config(checkpoint, target, report)
    model = replace(checkpoint, config=config)
    if request.with_state:
        require_known_fusion(model, report)
    if is_adapter(model):
        files = [OutputFile(name, [data]) for name, data in model.files.items()]
    else:
        # The script builds the model, so a partial config with no `architectures` is not checked against.
        require_fit(model, config if "architectures" in config else {}, request)
        resumes_in_5 = request.with_state and target.version == 5
        files = companion_files(model, request, _with_rope_parameters(config) if resumes_in_5 else config)
    files += [*gaudi_files, *part_files(model, request), *model_files(model, target.fsdp, request)]
    if not request.with_state:
        return files

    live = replace(model, config={**checkpoint.config, **config})
    if live.optimizers:
        live.optimizers = [for_trainer(live, live.optimizers[0], request, gaudi=target.gaudi)]
        files += _optimizer_files(live, target, request)
    else:
        report.add("note", "there is no optimizer state, so Trainer will start the optimizer and the schedule afresh")
    if target.fsdp != "none":
        report.add("note", f"resume with FSDP and state_dict_type {target.fsdp.upper()}_STATE_DICT")
    elif native.get("fsdp", "none") != "none":
        report.add("note", f"the output is for Trainer without FSDP; --fsdp {native['fsdp']} keeps the source's form")
    wants_hpu = target.gaudi if target.gaudi or native.get("gaudi") else None
    return [*files, *trainer_files(live, request, gaudi=wants_hpu)]


def _target(checkpoint: Checkpoint, request: WriteRequest) -> _Target:
    native = checkpoint.native.get(NATIVE, {})

    def choice(option: str, default: object, *choices: str) -> str:
        value = request.options.get(option, default)
        text = "yes" if value is True else str(value).lower()
        if text not in choices:
            raise unknown_choice(f"value of --{option}", text, choices)
        return text

    keeps_form = request.resharding and request.with_state
    fsdp = choice("fsdp", native.get("fsdp", "none") if keeps_form else "none", "none", "full", "sharded")
    gaudi = choice("gaudi", "yes" if native.get("gaudi") else "no", "yes", "no") == "yes"
    held = version_in_memory(checkpoint) if request.with_state else None
    version = int(choice("transformers", 4 if gaudi else native.get("version") or held or 5, "4", "5"))
    if fsdp != "none" and not request.with_state:
        raise UsageError("FSDP's forms are only for resuming", remedy="Leave out --fsdp or --weights-only.")
    return _Target(fsdp, gaudi, version)


def _with_one_optimizer(checkpoint: Checkpoint, report: Report) -> Checkpoint:
    if len(checkpoint.optimizers) > 1:
        report.lose(f"Trainer has one optimizer, so only the first of {len(checkpoint.optimizers)} can be kept")
    return replace(checkpoint, optimizers=[in_torch_terms(o, report) for o in checkpoint.optimizers[:1]])


def _convert_gaudi_files(
    checkpoint: Checkpoint, target: _Target, report: Report
) -> tuple[Checkpoint, list[OutputFile]]:
    native = checkpoint.native.get(NATIVE, {})
    if target.gaudi and GAUDI_CONFIG not in checkpoint.files and not native.get("gaudi"):
        report.add("made up", f"{GAUDI_CONFIG}, with use_fused_adam off so that the optimizer stays torch's")
        switches = ("use_fused_adam", "use_fused_clip_norm", "use_torch_autocast", "use_dynamic_shapes")
        return checkpoint, [json_file(GAUDI_CONFIG, dict.fromkeys(switches, False))]
    if target.gaudi or not native.get("gaudi"):
        return checkpoint, []
    report.add("dropped", f"{GAUDI_CONFIG} and training_args.bin, which only optimum-habana can load")
    files = {name: data for name, data in checkpoint.files.items() if name != GAUDI_CONFIG}
    return replace(checkpoint, files=files, native={NATIVE: {**native, "arguments": None}}), []


def _config(checkpoint: Checkpoint, target: _Target, report: Report) -> dict[str, Any]:
    config = model_config(checkpoint, report)
    if not str(config.get("transformers_version")).startswith(f"{target.version}."):
        config.pop("transformers_version", None)
    return config


def _with_rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """Convert `rope_scaling` to `rope_parameters`. Trainer 5 crashes on version 4's form as it resumes."""
    scaling = config.get("rope_scaling")
    kind = scaling.get("rope_type", scaling.get("type")) if isinstance(scaling, dict) else None
    if kind not in ("llama3", "yarn", "longrope") or "rope_theta" not in config:
        return config
    parameters = {**config["rope_scaling"], "rope_type": kind, "rope_theta": config["rope_theta"]}
    return {"rope_parameters": parameters} | {key: value for key, value in config.items() if key != "rope_scaling"}


def _optimizer_files(checkpoint: Checkpoint, target: _Target, request: WriteRequest) -> list[OutputFile]:
    optimizer = checkpoint.optimizers[0]
    kept = set(optimizer.params)
    state = {checkpoint.ties.get(name, name): slots for name, slots in optimizer.state.items()}
    optimizer = replace(optimizer, state={n: slots for n, slots in state.items() if n in kept or n.startswith("#")})
    if target.fsdp == "none":
        tree = optimizer_tree(optimizer, with_names=_needs_names(checkpoint, optimizer, request))
        if optimizer.unnamed and wants_torch_files(request):
            tree[ORDER_LOST] = True
        return [OutputFile(OPTIMIZER_FILE, save(tree, request))]
    require_names(checkpoint, "for FSDP, which stores them by name")
    spell = live_adapter_names(checkpoint).__getitem__ if is_adapter(checkpoint) else str
    if target.fsdp == "full":
        return [OutputFile(FSDP_OPTIMIZER_FILE, save(optimizer_tree(optimizer, by_name=True, spell=spell), request))]
    tree = optimizer_tree(complete_for_dcp(optimizer, checkpoint.weights, request.report), by_name=True, spell=spell)
    return sharded.optimizer_files(tree, FSDP_OPTIMIZER_FOLDER, request)


def _needs_names(checkpoint: Checkpoint, optimizer: Optimizer, request: WriteRequest) -> bool:
    """Whether to store `param_names`, because a reader could not infer them. Trainer keeps them when it saves."""
    written = [group.params for group in optimizer.groups if group.params]
    # A reader on another machine may not find an adapter's base.
    as_read = replace(checkpoint, config={}, files={}) if is_adapter(checkpoint) else checkpoint
    orders = parameter_orders(as_read)
    if not orders or len(optimizer.groups) != 2:
        return True
    orders += [Order(parameters(checkpoint), "")] if wants_torch_files(request) else []
    return any(written != [names for names in order.trainer_groups() if names] for order in orders)
