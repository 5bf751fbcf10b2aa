"""The `*_model_states.pt` files of a tag: which ranks they stand for, and the weights and counters in them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Layout,
    Location,
    Ordered,
    Replicas,
    Tensor,
    UnsupportedError,
    cast,
    check_shape,
    expect,
    faults,
    limits,
    require_ranks,
    shorten,
)

from ..torch.container import load_file, load_files
from ..torch.state_dicts import add_weights, named_tensors
from . import rules
from .affine import INFO
from .expert_names import AUTOEP
from .folders import EXPERT_FILE, LAYER_FILE, MODEL_FILE, OPTIMIZER_FILE
from .layer_names import layer_of, state_dict_name
from .partitions import Shape, Zero3SubGroup, undo_round_robin
from .settings import setting, zero_setting

_MODEL_FILE = {
    "module": dict | None,
    "dp_world_size": int,
    "global_steps": object,
    "mp_world_size?": int,
    "buffer_names?": [str],
    "param_shapes?": list | dict,
    "frozen_param_shapes?": {str: tuple},
    "frozen_param_fragments?": dict,
    "shared_params?": {str: str},
    "checkpoint_parallel_dimensions?": {"tp_degree?": int},
}
_DERIVED_KEYS = frozenset(
    (
        *("module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"),
        *("shared_params", "lr_scheduler", "global_steps", "global_samples", "dp_world_size", "mp_world_size"),
        *("checkpoint_parallel_dimensions", "ds_config"),
    )
)
"""The keys that the writer recomputes. All others, such as the client state, are copied."""


def load_dicts(paths: Sequence[Location], checkpoint: Checkpoint, schema: Any) -> Iterator[dict[str, Any]]:
    for path, loaded in zip(paths, load_files(paths), strict=True):
        yield dict(expect(loaded.into(checkpoint), schema, file=path))


def shapes_in(tree: Mapping[str, Any], file: object) -> dict[str, Shape]:
    return {str(name): check_shape(shape, str(name), file) for name, shape in tree.items()}


def unsupported(what: str, tag: Location) -> UnsupportedError:
    return UnsupportedError(
        f"DeepSpeed {what} checkpoints are not supported",
        file=tag,
        remedy="Load it in DeepSpeed, and save the gathered model from there.",
    )


class ModelFiles:
    """One file for each pipeline stage or tensor-parallel rank or, at ZeRO stage 3, for each rank."""

    def __init__(self, tag: Location, checkpoint: Checkpoint) -> None:
        self.tag, self.checkpoint = tag, checkpoint
        _refuse_by_names(tag)
        found = tag.matches(MODEL_FILE)
        self.per_rank = any(match["dp"] for match, _ in found)
        if not found:
            name = "mp_rank_00_model_states.pt, or zero_pp_rank_N_mp_rank_00_model_states.pt at stage 3,"
            raise faults.FILE_MISSING.error(f"{name} is missing", file=tag)
        if self.per_rank and not all(match["dp"] for match, _ in found):
            raise faults.INDEX_CONFLICT.error("it has model files of ZeRO stage 3 and of another stage", file=tag)
        self.paths = [path for _, path in found]
        loaded = load_file(self.paths[0])
        self.note = loaded.note
        self.first = first = dict(expect(loaded.into(checkpoint), _MODEL_FILE, file=self.paths[0]))
        # A run that was given its config as a file saves only the file's name.
        self.stores_config = isinstance(first.get("ds_config"), dict)
        self.config: dict[str, Any] = first["ds_config"] if self.stores_config else {}
        self.is_pipeline = not isinstance(first["module"], dict)
        self.ranks = limits.check(first["dp_world_size"], limits.RANKS, "dp_world_size", self.paths[0])
        self.stages = first.get("mp_world_size") or 1
        """The number of model-parallel ranks, which without a pipeline are tensor-parallel ones."""
        self.tensor_ranks = 1 if self.is_pipeline else self.stages
        self.has_experts = bool(first.get("num_experts") or first.get(AUTOEP) or tag.matches(EXPERT_FILE))
        self._refuse_by_content(any(int(match["mp"]) for match, _ in found))
        self._live_names: dict[str, str] = {}
        self._use_live_names(first)
        if self.per_rank:
            require_ranks((int(match["dp"]) for match, _ in found), self.ranks, tag, "the model file of rank")
        else:
            unit = "stage" if self.is_pipeline else "TP rank"
            require_ranks((int(match["mp"]) for match, _ in found), self.stages, tag, f"the model file of {unit}")
        self.trees = [
            first,
            *map(self._check_against_first, self.paths[1:], load_dicts(self.paths[1:], checkpoint, _MODEL_FILE)),
        ]
        self.round_robin = None if self.stores_config or self.per_rank else self._detect_round_robin()
        if self.round_robin:
            self.config = {"zero_optimization": {"round_robin_gradients": True}}

    def _detect_round_robin(self) -> bool | None:
        """Infer `round_robin_gradients` from the order of the flat buffers. None if the order does not tell."""
        groups = [list(group) for stage in range(self.stages) for group in self.flat_groups(stage)]
        if self.is_pipeline:
            # A module lists its tied layers before the others.
            places = {name: -1 if (n := layer_of(name)) is None else n for group in groups for name in group}
        else:
            places = {name: place for place, name in enumerate(self.first["module"])}
        stored = [[places.get(name, -1) for name in group] for group in groups]
        in_order = [sorted(group) for group in stored]
        with_it = [undo_round_robin(group, self.ranks) for group in stored] == in_order
        return None if with_it == (stored == in_order) else with_it

    def _use_live_names(self, tree: dict[str, Any]) -> None:
        """Rename a file's state dict keys to the `named_parameters()` names that its other entries use."""
        groups = expect(tree.get("param_shapes") or [], [{str: tuple | list}], "param_shapes", self.tag)
        others = (tree.get(key) or () for key in ("frozen_param_shapes", "shared_params", "buffer_names"))
        names = (name for names in (*groups, *others) for name in names)
        self._live_names |= {plain: name for name in names if (plain := state_dict_name(name)) != name}
        if self.is_pipeline:
            return
        stored = expect(tree["module"], {str: object}, "module", self.tag)
        tree["module"] = module = Ordered((self.live_name(key), value) for key, value in stored.items())
        module.state = stored.state if isinstance(stored, Ordered) else None
        # exclude_frozen_parameters removes a tied weight only under its first name.
        for alias, owner in (tree.get("shared_params") or {}).items():
            if owner not in module and not any(alias in group or owner in group for group in groups):
                module.pop(alias, None)

    def live_name(self, key: str) -> str:
        """The name of a state dict's entry in `named_parameters()`."""
        return self._live_names.get(key, key)

    def _refuse_by_content(self, several_model_ranks: bool) -> None:
        first, config = self.first, self.config
        tensor_ranks = setting(first, "checkpoint_parallel_dimensions", "tp_degree") or 1
        is_cut = tensor_ranks > 1 or (not self.is_pipeline and (self.stages > 1 or several_model_ranks))
        if self.has_experts and (is_cut or self.is_pipeline or self.per_rank):
            raise unsupported("mixture-of-experts (MoE) with TP, a pipeline or ZeRO-3", self.tag)
        if is_cut and (self.is_pipeline or self.per_rank or not setting(first, INFO, "affine_map")):
            raise unsupported("tensor-parallel (other than AutoTP with its affine map, at ZeRO 0 to 2)", self.tag)
        if zero_setting(config, "offload_optimizer", "device") == "nvme":
            raise unsupported("NVMe-offload", self.tag)
        if 0 < (zero_setting(config, "mics_shard_size") or 0) < self.ranks:
            raise unsupported("MiCS", self.tag)
        if isinstance(first.get("param_shapes"), dict):
            raise unsupported("0.5 and older", self.tag)

    def _check_against_first(self, path: Location, tree: dict[str, Any]) -> dict[str, Any]:
        for key, rule in ("global_steps", faults.STEP_MISMATCH), ("dp_world_size", faults.LAYOUT_MISMATCH):
            if tree[key] != self.first[key]:
                message = f"its {key} is {tree[key]}, but that of {self.paths[0].name} is {self.first[key]}"
                raise rule.error(f"{message}: the files are from different saves", file=path)
        if not self.per_rank:
            self._use_live_names(tree)
        else:
            if tree.get("param_shapes") != self.first.get("param_shapes"):
                raise faults.LAYOUT_MISMATCH.error(f"its parameters are not those of {self.paths[0].name}", file=path)
            # Drop what every rank's file repeats. With hundreds of ranks it would be most of the memory.
            module, buffers = expect(tree["module"], dict, "module", path), self.first.get("buffer_names") or ()
            tree["module"] = {name: module.get(name, module.get(state_dict_name(name))) for name in buffers}
            for key in "param_shapes", "frozen_param_shapes", "ds_config":
                tree[key] = self.first.get(key)
        return tree

    def layout(self, stage: int) -> Layout:
        return Layout(dp=self.ranks, tp=self.tensor_ranks, pp=self.stages // self.tensor_ranks, zero=stage)

    def flat_groups(self, stage: int) -> list[dict[str, Shape]]:
        """The tensors of each flat buffer of a pipeline stage."""
        return [shapes_in(group, self.paths[stage]) for group in self.trees[stage].get("param_shapes") or ()]

    def native(self) -> dict[str, Any]:
        derived = _DERIVED_KEYS | ({"num_experts", AUTOEP} if self.has_experts else set())
        derived |= {INFO} if self.tensor_ranks > 1 or self.first.get(AUTOEP) else set()
        clients = [{key: value for key, value in tree.items() if key not in derived} for tree in self.trees]
        module = self.first["module"] if isinstance(self.first["module"], dict) else {}
        tensors = named_tensors(module)
        return {
            "config": self.config,
            "lacks_config": not self.stores_config,
            "round_robin_unknown": not (self.stores_config or self.per_rank) and self.round_robin is None,
            "clients": clients[:1] if all(client == clients[0] for client in clients) else clients,
            "buffers": list(dict.fromkeys(name for tree in self.trees for name in tree.get("buffer_names") or ())),
            "extra_state": {name: value for name, value in module.items() if name not in tensors},
            "module_versions": module.state if isinstance(module, Ordered) else None,
            "records_dimensions": "checkpoint_parallel_dimensions" in self.first,
        }

    def read_whole_weights(self) -> None:
        """Stages 0 to 2 store the whole state dict. A tie's owner is the name that the optimizer uses."""
        named = named_tensors(self.first["module"])
        trained = {name for group in self.flat_groups(0) for name in group}
        owners = {id(tensor): name for name, tensor in named.items() if name in trained}
        ties = {name: owners[id(t)] for name, t in named.items() if id(t) in owners and name not in trained}
        add_weights(self.checkpoint, {name: t for name, t in named.items() if name not in ties}, self.paths[0])
        self.checkpoint.ties |= ties

    def read_sliced_weights(self, masters: Mapping[str, Tensor]) -> None:
        """Stage 3 stores placeholders. Trained weights are cast from masters, and frozen ones joined from slices."""
        checkpoint, path = self.checkpoint, self.paths[0]
        frozen = shapes_in(self.first.get("frozen_param_shapes") or {}, path)
        shared, buffers = self.first.get("shared_params") or {}, set(self.first.get("buffer_names") or ())
        named = named_tensors(self.first["module"])
        for name, stored in named.items():
            if name in masters:
                checkpoint.weights[name] = cast(masters[name], stored.dtype, name)
            elif name in frozen:
                checkpoint.weights[name] = self._join_frozen(name, frozen[name])
            elif shared.get(name) in masters or shared.get(name) in frozen:
                checkpoint.ties[name] = shared[name]
            elif stored.shape == (0,) and name not in buffers:
                message = "it has shape [0], and no rank holds its values: it was frozen or tied, and not gathered"
                remedy = "Old releases do not save such weights at stage 3. Take it from the base model."
                raise rules.UNGATHERED.error(message, file=path, tensor=name, remedy=remedy)
            else:
                checkpoint.weights[name] = stored
                copies = [(f"rank {rank}", tree["module"].get(name)) for rank, tree in enumerate(self.trees)]
                if name in buffers and all(getattr(copy, "shape", None) == stored.shape for _, copy in copies):
                    checkpoint.replicas.append(Replicas(f"model/{name}", copies, faults.STATISTICS_DIFFER))
        if lacking := [name for name in (*masters, *frozen) if name not in named]:
            raise faults.MALFORMED.error(f"its module lacks the parameter {shorten(lacking)}", file=path)

    def _join_frozen(self, name: str, shape: Shape) -> Tensor:
        layout = Zero3SubGroup({name: shape}, self.ranks)
        slices = [(tree.get("frozen_param_fragments") or {}).get(name) for tree in self.trees]
        return layout.join(check_partitions(slices, self.paths, [{layout.size}] * self.ranks, name))[name]


def check_partitions(
    found: Sequence[Any], paths: Sequence[Location], lengths: Sequence[set[int]], what: str
) -> list[Tensor]:
    """Each rank's partition, flattened. All must exist, with one dtype and one of the allowed `lengths`."""
    for part, path, allowed in zip(found, paths, lengths, strict=True):
        if not isinstance(part, Tensor):
            raise faults.SHARDS_DO_NOT_TILE.error(f"this rank's part of {what} is missing", file=path)
        if part.numel not in allowed or part.dtype != found[0].dtype:
            raise faults.SHARDS_DO_NOT_TILE.error(
                f"this rank's part of {what} has {part.numel:,} {part.dtype} elements, but the parameters' shapes and "
                f"{len(paths)} ranks make it {' or '.join(f'{n:,}' for n in sorted(allowed))} of {found[0].dtype}",
                file=path,
            )
    return [part.flatten() for part in found]


def _refuse_by_names(tag: Location) -> None:
    if "offloaded_tensors" in tag.names():
        raise unsupported("NVMe-offload", tag)
    sliced = any(match["dp"] and int(match["mp"]) for match, _ in tag.matches(MODEL_FILE))
    if sliced or any(int(match["tp"] or 0) for match, _ in tag.matches(LAYER_FILE)):
        raise unsupported("tensor-parallel ZeRO-3 or pipeline", tag)


def optimizer_paths(models: ModelFiles) -> list[list[Location]]:
    """The ZeRO files of each pipeline stage, by rank."""
    by_stage: dict[int, list[tuple[int, Location]]] = {}
    for match, path in models.tag.matches(OPTIMIZER_FILE):
        by_stage.setdefault(int(match["mp"]), []).append((int(match["dp"]), path))
    if not by_stage:
        whole = not (models.per_rank or models.is_pipeline)
        raise faults.RANK_MISSING.error(
            f"the ZeRO files (*zero_pp_rank_N_mp_rank_00_optim_states.pt) of all {models.ranks} ranks are missing",
            file=models.tag,
            remedy="The weights alone can be had with --weights-only." if whole else None,
        )
    unit = "stage" if models.is_pipeline else "TP rank"
    require_ranks(by_stage, models.stages, models.tag, f"every optim_states file of {unit}")
    for stage, files in by_stage.items():
        where = f"{unit} {stage}'s optim_states file" if models.is_pipeline or stage else "the optim_states file"
        require_ranks((rank for rank, _ in files), models.ranks, models.tag, f"{where} of rank")
    return [[path for _, path in sorted(by_stage[stage], key=lambda file: file[0])] for stage in range(models.stages)]
