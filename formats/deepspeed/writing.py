"""Writing the folder that `load_checkpoint` is given: a tag, and the `latest` file that names it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Ordered,
    OutputFile,
    RefusedError,
    Size,
    Tensor,
    WriteRequest,
    dtypes,
    has_shape_of,
    shorten,
    zeros,
)
from ckpttool.architectures import drop_files

from ..codecs.flat import note_of
from ..torch.container import save
from ..torch.optimizers import is_scheduler
from .affine import INFO
from .autotp import tensor_rank_targets
from .folders import LATEST, TRAINER
from .layer_names import prefix_of, state_dict_name
from .moe import Experts
from .partitions import Shape, Zero3SubGroup
from .reward import is_reward_model, reward_files
from .settings import SUB_GROUP_SIZE
from .stages import Layers
from .target import Target
from .trainer import trainer_folder_files
from .universal import parameter_files
from .unsharded import unsharded_state
from .zero_files import buffers_of, rank_files


def checkpoint_files(
    checkpoint: Checkpoint,
    request: WriteRequest,
    universal: bool,
    *,
    tag: str | None = None,
    client: Mapping[str, Any] | None = None,
) -> list[OutputFile]:
    """A trainer that saves through DeepSpeed may give the `tag`, and its `client` state for a source that has none."""
    if is_reward_model(checkpoint) and not (checkpoint.optimizers or universal):
        return reward_files(checkpoint, request)
    in_trainer_folder = request.with_state and TRAINER in checkpoint.native
    target = Target(checkpoint, request, universal)
    if not in_trainer_folder:
        target.checkpoint = drop_files(target.checkpoint, request.report, resumes=checkpoint.has_state)
    _report(target, in_trainer_folder)
    tag = (tag or target.native.get("tag") or f"global_step{target.step}") + ("_universal" if universal else "")
    files = [OutputFile(f"{tag}/{file.path}", file.segments) for file in _tag_files(target, client or {})]
    files.append(OutputFile(LATEST[universal], [tag.encode()]))
    return [*files, *trainer_folder_files(checkpoint, target)] if in_trainer_folder else files


def _report(target: Target, in_trainer_folder: bool) -> None:
    checkpoint, report, optimizer = target.checkpoint, target.request.report, target.optimizer
    if checkpoint.trainer.rng and not in_trainer_folder:
        report.add("dropped", "RNG state, which DeepSpeed leaves to the training script")
    if optimizer.groups and checkpoint.trainer.step is None:
        report.add("made up", "global_steps = 0, since the source has no step")
    if target.stage == 3 and not target.config_is_known:
        report.add("assumed", f"sub_group_size = {SUB_GROUP_SIZE:g}, DeepSpeed's default; --ds-config changes it")
    is_new_run = not (target.native.get("sharded") and checkpoint.layout.zero in (1, 2))
    if target.stage in (1, 2) and is_new_run and not (target.config_is_known or target.universal):
        report.add("note", "the files are for a config without round_robin_gradients; --ds-config gives another")
    was_flat = target.native.get("sharded")
    if target.is_sharded and not was_flat and optimizer.presumed_kind() in (None, "muon", "adafactor"):
        report.lose(
            f"ZeRO hands its optimizer flat pieces of the weights, on which {optimizer.kind or 'this unknown one'} may "
            "compute other updates than on whole tensors",
            "Pass --zero 0, or --weights-only.",
        )
    weights = {name: checkpoint.weights.get(name) for name in optimizer.params}
    rounded = [
        name
        for name, weight in weights.items()
        if weight
        and weight.dtype != dtypes.FLOAT32
        and not has_shape_of(optimizer.state.get(name, {}).get("master"), weight)
    ]
    if rounded:
        report.add("made up", f"fp32 master weights, widened from the 16-bit weights, for {shorten(rounded)}")


def _tag_files(target: Target, client: Mapping[str, Any]) -> Iterator[OutputFile]:
    groups = target.optimizer.groups
    if "experts" in target.native:
        experts = Experts(target)
        yield from experts.files()
        yield from _model_rank_files(experts.groups, 0, experts.ranks, {**client, **experts.entries()}, experts.experts)
        return
    if target.tensor_ranks > 1:
        for rank, (part, info) in enumerate(tensor_rank_targets(target)):
            yield from _model_rank_files(list(enumerate(groups)), rank, [part], {**client, INFO: info})
        return
    members = [list(enumerate(group.params for group in groups))]
    if target.is_pipeline:
        layers = Layers(target)
        members = layers.stage_members()
        # DeepSpeed's converter leaves the layer files out, and with them frozen weights and buffers.
        if layers.files or not target.universal:
            yield from layers.layer_files()
    if target.universal and any([index for index, _ in own] != list(range(len(own))) for own in members):
        message = "a stage lacks one of the first groups, so the universal loader would give it another's settings"
        raise RefusedError(message, remedy="Pass --to deepspeed.")
    for stage, listed in enumerate(members):
        own = [(index, Group(names, groups[index].settings)) for index, names in listed]
        yield from _model_rank_files(own, stage, [target], client)
    if target.universal:
        yield from parameter_files(target)


def _model_rank_files(
    listed: Sequence[tuple[int, Group]],
    rank: int,
    holders: Sequence[Target],
    more: Mapping[str, Any],
    stored_apart: Collection[str] = (),
) -> Iterator[OutputFile]:
    """The files of one pipeline stage or tensor-parallel rank. Each group comes with its index in the source."""
    groups, target = [group for _, group in listed], holders[0]
    buffers = buffers_of(groups, target) if target.is_sharded else []
    if target.is_sharded and not target.universal:
        yield from rank_files(groups, buffers, rank, holders)
    entries = {
        "module": None if target.is_pipeline else _module(target, stored_apart),
        "optimizer": unsharded_state(groups, target) if groups and not target.is_sharded else None,
        "param_shapes": _param_shapes([b.shapes for of_group in buffers for b in of_group], groups, target),
        "lr_scheduler": _scheduler(target, [index for index, _ in listed]),
    }
    yield from _model_files(entries, more, rank, target)


def _sizes(shapes: Mapping[str, Shape]) -> Ordered:
    return Ordered((name, Size(shape)) for name, shape in shapes.items())


def _param_shapes(
    flats: Sequence[Mapping[str, Shape]], groups: Sequence[Group], target: Target
) -> list[Ordered] | None:
    """DeepSpeed omits `param_shapes` at stage 0 and never loads it. It is written anyway, to keep the names."""
    if not target.is_sharded and not target.optimizer.unnamed:
        flats = [{name: target.checkpoint.weights[name].shape for name in group.params} for group in groups]
    return [_sizes(shapes) for shapes in flats] or None


def _scheduler(target: Target, groups: Sequence[int]) -> dict[str, Any] | None:
    """The scheduler's state, with a rate for each group that the engine will have."""
    checkpoint, scheduler = target.checkpoint, target.checkpoint.trainer.scheduler
    if scheduler is None or not target.native.get("engine_scheduler", True):
        return None
    if not target.native and not is_scheduler(scheduler):
        target.request.report.add("dropped", "the scheduler's state, which is not that of a PyTorch scheduler")
        return None
    position = target.optimizer.rule.get("schedule", {}).get("position")
    if position and "last_batch_iteration" in scheduler:
        return {**scheduler, "last_batch_iteration": int(position)}
    before = checkpoint.optimizers[0].groups if checkpoint.optimizers else []
    if len(before) != len(target.optimizer.groups) and "experts" not in target.native:
        trained = target.trained
        kept = [index for index, group in enumerate(before) if not trained.isdisjoint(group.params)]
        groups = [kept[index] for index in groups] if before else []
    return {
        key: [value[index] for index in groups] if isinstance(value, list) and len(value) == len(before) else value
        for key, value in scheduler.items()
    }


def _model_files(entries: dict[str, Any], more: Mapping[str, Any], stage: int, target: Target) -> Iterator[OutputFile]:
    checkpoint, native, buffers, trained = target.checkpoint, target.native, target.buffers(), target.trained
    frozen = {name: t for name, t in checkpoint.weights.items() if name not in trained and name not in buffers}
    saves_frozen = target.stage >= 2 and (bool(frozen) or not target.lacks_frozen)
    prefixes = {prefix_of(name) for shapes in entries["param_shapes"] or () for name in shapes}
    dimensions = {"checkpoint_parallel_dimensions": {"pp_degree": target.stages, "tp_degree": target.tensor_ranks}}
    model_ranks, repeats = target.stages * target.tensor_ranks, 1 if native.get("samples_once") else target.tensor_ranks
    samples = {} if checkpoint.trainer.samples is None else {"global_samples": checkpoint.trainer.samples * repeats}
    common = {
        "module": entries["module"],
        "buffer_names": [
            n for n in checkpoint.weights if n in buffers and (target.stages == 1 or prefix_of(n) in prefixes)
        ],
        **entries,
        "frozen_param_shapes": _sizes({name: tensor.shape for name, tensor in frozen.items()})
        if saves_frozen
        else None,
        "shared_params": dict(checkpoint.ties) if target.is_sharded else None,
        "global_steps": target.step,
        **samples,
        "dp_world_size": target.ranks,
        "mp_world_size": model_ranks,
        **(dimensions if native.get("records_dimensions", True) else {}),
        "ds_config": target.config,
    }
    note = (
        note_of(Checkpoint(config=checkpoint.config, facts=checkpoint.facts))
        if TRAINER not in checkpoint.native
        else None
    )
    if target.stage < 3:
        fragments = {"frozen_param_fragments": Ordered(frozen) if saves_frozen else None}
        tree = {**common, **fragments, **_client_state(target, stage, model_ranks), **more}
        name = f"mp_rank_{stage:02d}_model_states"
        yield OutputFile(f"{name}.pt", save(tree, target.request, note, root=name))
        return
    slices = {name: Zero3SubGroup({name: tensor.shape}, target.ranks).split(frozen) for name, tensor in frozen.items()}
    ranks_are_equal = not slices and len(native.get("clients") or ()) < 2
    for rank in range(target.ranks):
        own = Ordered((name, by_rank[rank]) for name, by_rank in slices.items()) if saves_frozen else None
        tree = {**common, "frozen_param_fragments": own, **_client_state(target, rank, target.ranks), **more}
        # Only rank 0 has the note. If the other ranks are equal, they reuse rank 1's bytes.
        if rank < 2 or not ranks_are_equal:
            segments = save(tree, target.request, None if rank else note)
        yield OutputFile(f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt", segments)


def _module(target: Target, stored_apart: Collection[str]) -> Ordered:
    buffers, ties = target.buffers(), target.checkpoint.ties

    def stored(name: str, tensor: Tensor) -> Tensor:
        is_buffer = ties.get(name, name) in buffers
        return tensor if target.stage < 3 or is_buffer else zeros(tensor.dtype, [0])

    module = Ordered(
        (state_dict_name(name), stored(name, tensor))
        for name, tensor in target.checkpoint.with_aliases().items()
        if ties.get(name, name) not in stored_apart
    )
    module |= target.native.get("extra_state") or {}
    module.state = target.native.get("module_versions")
    return module


def _client_state(target: Target, number: int, count: int) -> dict[str, Any]:
    """The client state and the engine's minor counters, for model file `number` of `count`."""
    clients = target.native.get("clients") or [{}] if target.request.with_state else [{}]
    if 1 < len(clients) != count:
        target.request.report.add(
            "dropped", "the client_state of all but the first rank or stage; every rank now gets the first one's"
        )
    client = clients[number if len(clients) == count else 0]
    # DeepSpeed's converter to the universal form refuses a checkpoint that lacks this.
    convertible = {INFO: {"universal_checkpoint_version": 0.4}} if target.stage else {}
    defaults = {"data_sampler": None, "random_ltd": None, "skipped_steps": 0, "ds_version": target.version}
    # Older releases look this key up when they load.
    older: dict[str, Any] = {} if target.native else {"sparse_tensor_module_names": set()}
    return {**defaults, **convertible, **older, **client}
