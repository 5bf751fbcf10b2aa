"""Reading a tag."""

from __future__ import annotations

from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Location,
    Optimizer,
    ReadRequest,
    Replicas,
    Tensor,
    faults,
    rename_weights,
    unwrapped_names,
)
from ckpttool.architectures import saved_adapter_name

from ..codecs.flat import apply_note
from ..codecs.model_folder import ADAPTER_CONFIG
from ..codecs.pickles.numpy_values import count, number
from ..torch.naming import name_entries
from ..torch.optimizers import describe, learning_rate
from . import folders, rules
from .affine import INFO
from .expert_ranks import ExpertRanks
from .models import ModelFiles, optimizer_paths, unsupported
from .settings import batch_size, differing_settings, read_scaler, schedule_of, setting, zero_setting
from .sharded import StageState, read_ranks, stage_of
from .tensor_ranks import TensorRanks
from .unsharded import read_unsharded


def read_tag(tag: Location, request: ReadRequest, universal: bool, checkpoint: Checkpoint) -> Checkpoint:
    models = ModelFiles(tag, checkpoint)
    if models.note and not checkpoint.config:
        apply_note(checkpoint, models.note)
    if universal and (models.tensor_ranks > 1 or models.has_experts):
        raise unsupported("universal tensor-parallel or MoE", tag)
    tensor_ranks = TensorRanks(models) if models.tensor_ranks > 1 else None
    experts = ExpertRanks(models) if models.has_experts else None
    if not (models.per_rank or models.is_pipeline):
        models.read_whole_weights()
    first = models.first
    has_own_optimizer = isinstance(first.get("optimizer"), dict)
    is_sharded = models.per_rank or (
        not has_own_optimizer and bool(first.get("param_shapes") or tag.matches(folders.OPTIMIZER_FILE))
    )
    has_weights = bool(tag.matches(folders.LAYER_FILE)) if models.is_pipeline else not models.per_rank
    if request.weights_only and (tensor_ranks or experts):
        states, is_sharded = [], False
    elif experts and not is_sharded and (has_own_optimizer or tag.matches(folders.EXPERT_OPTIMIZER_FILE)):
        states = [experts.read_unsharded(request)]
    elif request.weights_only and has_weights and not has_own_optimizer:
        states = [StageState(_listed_parameters(models, stage), {}) for stage in range(models.stages)]
        is_sharded = universal = False
    elif universal:
        from .universal import read_parameters

        states = read_parameters(models, request.weights_only)
    elif is_sharded:
        states = [read_ranks(models, stage, paths) for stage, paths in enumerate(optimizer_paths(models))]
    else:
        states = [read_unsharded(models, stage) for stage in range(models.stages)] if has_own_optimizer else []
    wrapper = states[0].wrapper if states else {}
    stage = stage_of(wrapper, models) if is_sharded or universal else 0
    native = checkpoint.native[folders.NATIVE] = models.native() | _wrapper_facts(wrapper, is_sharded)
    checkpoint.layout = models.layout(stage)

    optimizer = states[0].optimizer if states else Optimizer()
    if models.is_pipeline:
        from .pipeline import read_pipeline

        optimizer = read_pipeline(models, [state.optimizer for state in states], request, universal)
    elif models.per_rank:
        models.read_sliced_weights({name: slots["master"] for name, slots in optimizer.state.items()})
    elif tensor_ranks:
        optimizer = tensor_ranks.join([state.optimizer for state in states], request) if states else optimizer
        native["autotp"] = {"info": first[INFO], "ranks": models.tensor_ranks}
    elif experts:
        optimizer = experts.join(optimizer, states[0].experts) if states else optimizer
        native["experts"] = experts.native()
        checkpoint.layout = checkpoint.layout._replace(ep=max(experts.degrees, default=None))
    elif optimizer.unnamed and not native.get("fused"):
        buffers = set(native["buffers"])
        parameters = {name: tensor for name, tensor in checkpoint.weights.items() if name not in buffers}
        name_entries(Checkpoint(parameters, checkpoint.ties, [optimizer], config=checkpoint.config), request)
    if request.weights_only and not optimizer.state:
        optimizer = Optimizer()
    if optimizer.groups:
        checkpoint.optimizers.append(optimizer)
        _pair_masters(optimizer, models)
    _read_progress(models, states)
    if optimizer.groups:
        _describe(optimizer, models, states[0])
    if stage >= 2 and first.get("frozen_param_shapes", {}) is None:
        native["frozen_excluded"] = True
        message = "it was saved with exclude_frozen_parameters: if the model has frozen weights, they are not here"
        checkpoint.findings.append(rules.FROZEN_EXCLUDED.finding(message, file=models.paths[0]))
    name = tag.name.removesuffix("_universal") if universal else tag.name
    native["tag"] = None if name == f"global_step{checkpoint.trainer.step}" else name
    plain = unwrapped_names(checkpoint.with_aliases())
    if ADAPTER_CONFIG in checkpoint.files:
        plain = {stored: saved_adapter_name(ours) for stored, ours in plain.items()}
    native["wrapped"] = {ours: stored for stored, ours in plain.items()} if list(plain) != list(plain.values()) else {}
    return rename_weights(checkpoint, plain.__getitem__) if native["wrapped"] else checkpoint


def _listed_parameters(models: ModelFiles, stage: int) -> Optimizer:
    """The trained parameters that a model file lists. They reveal a pipeline's ties, and ungathered weights."""
    groups, weights = models.flat_groups(stage), models.checkpoint.with_aliases()
    for name, shape in (item for group in groups for item in group.items() if not models.is_pipeline):
        if name not in weights or weights[name].shape != shape:
            message = f"the module does not hold it with the shape {list(shape)} that it is trained in"
            raise rules.UNGATHERED.error(message, file=models.paths[stage], tensor=name, remedy="Use another save.")
    return Optimizer(groups=[Group(list(group), {}) for group in groups])


def _wrapper_facts(wrapper: Any, is_sharded: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "scaler": read_scaler(wrapper),
        "sharded": is_sharded,
        "elastic": isinstance(wrapper.get("base_optimizer_state"), list),
    }
    if "param_groups" in wrapper and "optimizer_state_dict" in wrapper:
        first = wrapper["optimizer_state_dict"]["param_groups"][0]
        facts["overridden_settings"] = differing_settings([first, *wrapper["param_groups"]])
    if "fp32_groups" in wrapper or "fp32_groups_flat" in wrapper:
        facts["fused"] = "fp32_groups_flat" in wrapper
    return facts


def _pair_masters(optimizer: Optimizer, models: ModelFiles) -> None:
    """Check each master against its weight. A master of the same dtype is only a replica, and is dropped."""
    checkpoint = models.checkpoint
    for name, slots in optimizer.state.items():
        master, weight = slots.get("master"), checkpoint.weights.get(name)
        if name.startswith("#") or not isinstance(master, Tensor):
            continue
        if weight is None or weight.shape != master.shape:
            found = "lacks it" if weight is None else f"has the shape {list(weight.shape)}"
            message = f"the optimizer trains it with shape {list(master.shape)}, but the module {found}"
            if weight is not None and weight.shape == (0,):
                message += ", a placeholder of ZeRO-3 or zero.Init that was never gathered"
                raise rules.UNGATHERED.error(message, file=models.paths[0], tensor=name, remedy="Use another save.")
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=models.paths[0], tensor=name)
        if weight.dtype == master.dtype:
            del slots["master"]
            if weight is not master:
                copies = [("the model file", weight), ("the optimizer's partitions", master)]
                checkpoint.replicas.append(Replicas(f"model/{name}", copies))
    optimizer.state = {name: slots for name, slots in optimizer.state.items() if slots}


def _read_progress(models: ModelFiles, states: list[StageState]) -> None:
    checkpoint, first = models.checkpoint, models.first
    trainer, scaler = checkpoint.trainer, checkpoint.native[folders.NATIVE]["scaler"]
    trainer.step, trainer.samples = count(first["global_steps"]), count(first.get("global_samples"))
    trainer.batch_size = batch_size(models.config, models.ranks)
    if models.tensor_ranks > 1:
        _count_samples_once(models)
    trainer.learning_rate = learning_rate(checkpoint)
    # A pipeline stage drops the groups that are empty on it, and its scheduler has a rate for each of the rest.
    fullest = max(range(len(states)), key=lambda stage: len(states[stage].optimizer.groups), default=0)
    scheduler = models.trees[fullest].get("lr_scheduler")
    trainer.scheduler = scheduler if isinstance(scheduler, dict) else None
    checkpoint.native[folders.NATIVE]["engine_scheduler"] = trainer.scheduler is not None
    if scaler and (scaler["dynamic"] or scaler["cur_scale"] != 1):
        trainer.loss_scale = number(scaler["cur_scale"])
    details = {
        "DeepSpeed version": str(first.get("ds_version") or ""),
        "skipped steps": count(first.get("skipped_steps")),
        "sub-group size": number(zero_setting(models.config, "sub_group_size")) if models.per_rank else None,
    }
    checkpoint.details |= {key: value for key, value in details.items() if value}


def _count_samples_once(models: ModelFiles) -> None:
    """Unless the script made the mesh first, DeepSpeed counts a sample once for each tensor-parallel rank."""
    trainer, ranks = models.checkpoint.trainer, models.tensor_ranks
    own = batch_size({key: v for key, v in models.config.items() if key != "train_batch_size"}, models.ranks)
    trainer.batch_size = own
    repeats = not own or trainer.samples != own * (trainer.step or 0)
    models.checkpoint.native[folders.NATIVE]["samples_once"] = not repeats
    if repeats and trainer.samples and not trainer.samples % ranks:
        trainer.samples //= ranks


def _describe(optimizer: Optimizer, models: ModelFiles, state: StageState) -> None:
    trainer, config = models.checkpoint.trainer, models.config
    describe(optimizer)
    if not optimizer.unnamed:
        optimizer.named_by = optimizer.named_by or "the names and shapes that DeepSpeed saved (param_shapes)"
    # DeepSpeed's own Adam keeps the kind of decay in the config, where even "Adam" means AdamW by default.
    configured = str(setting(config, "optimizer", "type")).lower()
    if optimizer.rule.get("decay_assumed") and configured in ("adam", "adamw"):
        del optimizer.rule["decay_assumed"]
        optimizer.kind = configured if setting(config, "optimizer", "params", "adam_w_mode") is False else "adamw"
    clipping = number(state.wrapper.get("clip_grad", setting(config, "gradient_clipping")))
    if clipping is not None:
        optimizer.rule["max_grad_norm"] = clipping
    if schedule := schedule_of(config, trainer.scheduler):
        optimizer.rule["schedule"] = schedule
    # Some wrappers take a step on zero gradients when they start, to allocate the optimizer's state.
    updates = (trainer.step or 0) - (count(models.first.get("skipped_steps")) or 0)
    if optimizer.step == updates + 1:
        optimizer.rule.setdefault("extra_steps", 1)
