"""Writing the `*_optim_states.pt` files of ZeRO stages 1 to 3."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckpttool.adapter import (
    Global,
    Group,
    Instance,
    Ordered,
    OutputFile,
    Tensor,
    dtypes,
)

from ..torch.container import save
from .partitions import (
    FlatGroup,
    Zero3SubGroup,
    alignment_gaps,
    round_robin,
    sub_groups,
    teams,
)
from .settings import DATA_FIRST, SUB_GROUP_SIZE, is_enabled, scaler_entries, setting, uses_bf16_optimizer, zero_setting
from .sharded import Buffer
from .slots import flat_partitions
from .target import Target

_FRAGMENT = Global("deepspeed.utils.tensor_fragment", "fragment_address")
_STAGE = Global("deepspeed.runtime.zero.config", "ZeroStageEnum")
_ALIGNMENT_BYTES = 16


def buffers_of(groups: Sequence[Group], target: Target) -> list[list[Buffer]]:
    """The flat buffers that DeepSpeed will make of each group."""
    weights, config = target.checkpoint.weights, target.config

    def of_group(names: list[str], ranks: int) -> Iterator[Buffer]:
        if target.stage == 3:
            limit = zero_setting(config, "sub_group_size")
            for members in sub_groups(
                {n: weights[n] for n in names}, ranks, SUB_GROUP_SIZE if limit is None else limit
            ):
                yield Zero3SubGroup({name: weights[name].shape for name in members}, ranks)
            return
        order = round_robin(names, ranks) if is_enabled(config, target.stage, "round_robin_gradients") else names
        shapes = {name: weights[name].shape for name in order}
        is_aligned = is_enabled(config, target.stage, "parameter_alignment")
        multiple = _ALIGNMENT_BYTES // weights[names[0]].dtype.itemsize if is_aligned else 1
        yield FlatGroup(shapes, ranks, alignment_gaps(shapes, multiple))

    return [
        list(of_group(g.params, target.ranks // (target.expert_ranks if g.settings.get("moe") else 1))) for g in groups
    ]


def param_groups_of(groups: Sequence[Group], buffers: Sequence[Sequence[Buffer]]) -> list[dict[str, Any]]:
    numbers = iter(range(sum(map(len, buffers))))
    return [{**g.settings, "params": [next(numbers) for _ in own]} for g, own in zip(groups, buffers, strict=True)]


def shared_entries(buffers: Sequence[Buffer], target: Target) -> dict[str, Any]:
    """What the wrapper's state dict has on every rank."""
    entries = scaler_entries(target.scaler) if target.scaler else {}
    if target.stage:
        entries["zero_stage"] = Instance(_STAGE, (target.stage,))
    if target.stage == 3:
        return {**entries, "partition_count": target.ranks}
    if (clipping := target.optimizer.rule.get("max_grad_norm")) is not None:
        entries["clip_grad"] = clipping
    # Without this key DeepSpeed takes the files whether or not the run aligns its parameters.
    if target.config_is_known and not uses_bf16_optimizer(target.config, target.stage):
        entries["param_alignment_paddings"] = [buffer.gaps for buffer in buffers if isinstance(buffer, FlatGroup)]
    return {**entries, "partition_count": [buffer.ranks for buffer in buffers], "ds_version": target.version}


def rank_files(
    groups: Sequence[Group], by_group: Sequence[Sequence[Buffer]], model_rank: int, holders: Sequence[Target]
) -> Iterator[OutputFile]:
    """`holders` has what each expert-parallel rank holds; without experts there is one."""
    buffers, target = [buffer for own in by_group for buffer in own], holders[0]
    states: list[list[dict[str, Any]]] = [[{} for _ in buffers] for _ in range(target.ranks)]
    places = [[0] * len(buffers) for _ in range(target.ranks)]
    for index, buffer in enumerate(buffers):
        sharing = teams(target.ranks, target.ranks // buffer.ranks, adjacent=bool(setting(target.config, DATA_FIRST)))
        for holder, team in zip(holders, sharing, strict=False):
            scalars, partitions = flat_partitions(buffer, holder)
            for place, rank in enumerate(team):
                states[rank][index] = scalars | {slot: parts[place] for slot, parts in partitions.items()}
                places[rank][index] = place
    fragments = [buffer.fragments() for buffer in buffers if isinstance(buffer, FlatGroup)]
    shared, param_groups = shared_entries(buffers, target), param_groups_of(groups, by_group)
    prefix = "bf16_" if target.precision == dtypes.BFLOAT16 else ""
    for rank, entries in enumerate(states):
        masters = [entry.pop("master") for entry in entries]
        inner = {"state": {index: entry for index, entry in enumerate(entries) if entry}, "param_groups": param_groups}
        if target.stage == 3:
            own = {"optimizer_state_dict": inner, "fp32_flat_groups": masters}
        else:
            held = [buffer.unpadded_size(place) for buffer, place in zip(buffers, places[rank], strict=True)]
            own = _partition_entries(inner, masters, held, target)
            own["param_slice_mappings"] = [_slice_mapping(f[n]) for f, n in zip(fragments, places[rank], strict=True)]
        tree = {"optimizer_state_dict": {**shared, **own}, "ds_config": target.config, "ds_version": target.version}
        name = f"{prefix}zero_pp_rank_{rank}_mp_rank_{model_rank:02d}_optim_states.pt"
        yield OutputFile(name, save(tree, target.request, root=name.removesuffix(".pt")))


def _partition_entries(inner: dict[str, Any], masters: list[Tensor], held: list[int], target: Target) -> dict[str, Any]:
    def unpadded(value: Any, index: int) -> Any:
        return value.narrow(0, 0, held[index]) if isinstance(value, Tensor) and value.ndim else value

    keeps_padding = uses_bf16_optimizer(target.config, target.stage)
    entries = {
        "base_optimizer_state": inner,
        "single_partition_of_fp32_groups": masters if keeps_padding else [*map(unpadded, masters, range(len(held)))],
        "group_paddings": [master.numel - length for master, length in zip(masters, held, strict=True)],
    }
    if not target.is_elastic:
        return entries
    states = [{slot: unpadded(v, n) for slot, v in inner["state"].get(n, {}).items()} for n in range(len(held))]
    step = inner["param_groups"][0].get("step")
    return {**entries, "base_optimizer_state": states, **({} if step is None else {"base_optimizer_state_step": step})}


def _slice_mapping(fragments: Mapping[str, tuple[int, int]]) -> Ordered:
    return Ordered(
        (name, Instance(_FRAGMENT, state={"numel": length, "start": start}, how="new"))
        for name, (length, start) in fragments.items()
    )
