"""The `*_optim_states.pt` files of ZeRO stages 1 to 3: flat partitions to slots by parameter, and back."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    Global,
    Group,
    Instance,
    Location,
    Optimizer,
    Ordered,
    OutputFile,
    Tensor,
    dtypes,
    expect,
    faults,
    load_into_memory,
    shorten,
    walk,
)

from ..codecs.pickles.numpy_values import number
from ..torch.container import save
from . import rules
from .folders import OPTIMIZER_FILE
from .models import ModelFiles, check_partitions, load_dicts, unsupported
from .partitions import FlatGroup, Shape, Zero3SubGroup, alignment_gaps, round_robin, sub_groups, undo_round_robin
from .settings import SUB_GROUP_SIZE, is_enabled, scaler_entries, uses_bf16_optimizer, zero_setting
from .slots import flat_slots
from .target import Target

_FRAGMENT = Global("deepspeed.utils.tensor_fragment", "fragment_address")
_STAGE = Global("deepspeed.runtime.zero.config", "ZeroStageEnum")
_WRAPPER = {"param_alignment_paddings?": list, "param_slice_mappings?": [{object: Instance}]}
_ALIGNMENT_BYTES = 16
_FIRST_MEMBER = 128
"""The name of a zip file's first member lies within this many bytes."""

Buffer = FlatGroup | Zero3SubGroup


class StageState(NamedTuple):
    """What was read of one pipeline stage's optimizer."""

    optimizer: Optimizer
    wrapper: Mapping[str, Any]
    """The state dict of DeepSpeed's wrapper around it, from the first rank."""


def stage_of(wrapper: Mapping[str, Any], models: ModelFiles) -> int:
    """BF16_Optimizer does not record the stage."""
    stored = wrapper.get("zero_stage", zero_setting(models.config, "stage") or 0)
    stage = stored.args[0] if isinstance(stored, Instance) else stored
    if stage not in (0, 1, 2, 3) or (stage == 3) != models.per_rank:
        message = f"its optimizer is of ZeRO stage {stage}, but its model files are of another"
        raise faults.LAYOUT_MISMATCH.error(message, file=models.tag)
    return int(stage)


def named_groups(
    param_groups: Sequence[Mapping[str, Any]], flats: Sequence[Mapping[str, Shape]], models: ModelFiles, stage: int
) -> list[Group]:
    """The groups as the training script made them: without sub-groups, and without the round-robin order."""
    expect(param_groups, [{"params": [int]}], "param_groups", models.tag)
    listed = [index for group in param_groups for index in group["params"]]
    if listed != list(range(len(flats))):
        message = f"its optimizer has {len(listed)} flat buffers, but param_shapes describes {len(flats)}"
        raise faults.LAYOUT_MISMATCH.error(message, file=models.tag)
    if stage == 3:
        expect(models.first["module"], {name: Tensor for flat in flats for name in flat}, "module", models.paths[0])
    groups = []
    for group in param_groups:
        names = [name for index in group["params"] for name in flats[index]]
        if is_enabled(models.config, stage, "round_robin_gradients"):
            names = undo_round_robin(names, models.ranks)
        elif stage == 3 and len({models.first["module"][name].dtype for name in names}) > 1:
            members = set(names)
            names = [name for name in models.first["module"] if name in members]
        groups.append(
            Group(names, {key: value for key, value in group.items() if key not in ("params", "param_names")})
        )
    return groups


def read_ranks(models: ModelFiles, pipeline_stage: int, paths: Sequence[Location]) -> StageState:
    checkpoint, wrappers, sums = models.checkpoint, [], []
    before = len(checkpoint.checksums)
    for tree in load_dicts(paths, checkpoint, {"optimizer_state_dict": dict}):
        wrappers.append(tree["optimizer_state_dict"])
        sums.append(tuple(checksum.crc32 for checksum in checkpoint.checksums[before:]))
        before = len(checkpoint.checksums)
    state = read_partitions(models, pipeline_stage, paths, wrappers)
    _refuse_copies(models.flat_groups(pipeline_stage), state.optimizer, paths, sums)
    _refuse_renamed(paths)
    return state


def read_partitions(
    models: ModelFiles, pipeline_stage: int, paths: Sequence[Location], wrappers: Sequence[Mapping[str, Any]]
) -> StageState:
    first, flats = wrappers[0], models.flat_groups(pipeline_stage)
    if first.get("ds_zero_partition_groups"):
        raise unsupported("mixture-of-experts (MoE)", models.tag)
    stage = stage_of(first, models)
    if not flats:
        raise faults.MALFORMED.error("it has no param_shapes to name the ZeRO files' data", file=models.paths[0])
    masters_key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    for wrapper, path in zip(wrappers, paths, strict=True):
        expect(wrapper, {masters_key: list, **_WRAPPER}, "optimizer_state_dict", path)
        counts = wrapper.get("partition_count", len(paths))
        if any(count != len(paths) for count in (counts if isinstance(counts, list) else [counts])):
            message = f"its partition_count is {counts}, but the checkpoint has {len(paths)} ranks"
            raise faults.LAYOUT_MISMATCH.error(message, file=path)
        for key in masters_key, "param_alignment_paddings", "param_slice_mappings":
            if (key == masters_key or wrapper.get(key)) and len(wrapper[key]) != len(flats):
                message = f"it has {len(wrapper[key])} flat buffers, but param_shapes describes {len(flats)}"
                raise faults.LAYOUT_MISMATCH.error(message, file=path)
    inner = [_inner_state(wrapper, stage, path) for wrapper, path in zip(wrappers, paths, strict=True)]
    _require_one_step(inner, paths)
    optimizer = Optimizer(groups=named_groups(inner[0]["param_groups"], flats, models, stage))
    gaps = first.get("param_alignment_paddings") or [None] * len(flats)
    for index, shapes in enumerate(flats):
        if gaps[index] and len(expect(gaps[index], [int], "param_alignment_paddings", paths[0])) != len(shapes):
            message = f"its group {index} has {len(gaps[index])} tensors, but param_shapes lists {len(shapes)}"
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=paths[0])
        buffer = Zero3SubGroup(shapes, len(paths)) if stage == 3 else FlatGroup(shapes, len(paths), gaps[index])
        if isinstance(buffer, FlatGroup):
            _require_own_ranks(buffer, index, wrappers, paths)
        entries = [
            {**state["state"].get(index, {}), "master": wrapper[masters_key][index]}
            for state, wrapper in zip(inner, wrappers, strict=True)
        ]
        optimizer.state |= _slots(buffer, entries, paths, f"{pipeline_stage}.{index}", models.checkpoint)
    return StageState(optimizer, first)


def _inner_state(wrapper: Mapping[str, Any], stage: int, path: Location) -> Mapping[str, Any]:
    """The wrapped optimizer's state dict. An elastic checkpoint has only a list of states, and no hyperparameters."""
    key = "optimizer_state_dict" if stage == 3 else "base_optimizer_state"
    inner = wrapper.get(key)
    if isinstance(inner, list):
        step = {"step": wrapper["base_optimizer_state_step"]} if "base_optimizer_state_step" in wrapper else {}
        inner = {"state": dict(enumerate(inner)), "param_groups": [{**step, "params": [n]} for n in range(len(inner))]}
    return dict(expect(inner, {"state": {object: dict}, "param_groups": [dict]}, key, path))


def _require_one_step(inner: Sequence[Mapping[str, Any]], paths: Sequence[Location]) -> None:
    def progress(state: Mapping[str, Any]) -> dict[str, Any]:
        group, entry = next(iter(state["param_groups"]), dict[str, Any]()), state["state"].get(0, {})
        return {"step": number(entry.get("step", group.get("step"))), "learning rate": number(group.get("lr"))}

    expected = progress(inner[0])
    for state, path in zip(inner[1:], paths[1:], strict=True):
        for what, value in progress(state).items():
            if value != expected[what]:
                found, wanted = (f"{n:g}" if n is not None else "unset" for n in (value, expected[what]))
                message = f"its optimizer's {what} is {found}, but that of {paths[0].name} is {wanted}"
                raise faults.STEP_MISMATCH.error(f"{message}: the ranks are from different steps", file=path)


def _require_own_ranks(
    buffer: FlatGroup, index: int, wrappers: Sequence[Mapping[str, Any]], paths: Sequence[Location]
) -> None:
    """Detect swapped rank files. Slice mappings can be wrong, so only an exact match with another rank counts."""
    expected = buffer.fragments()
    for rank, (wrapper, path) in enumerate(zip(wrappers, paths, strict=True)):
        mapping = (wrapper.get("param_slice_mappings") or [{}] * (index + 1))[index]
        states = {name: at.state for name, at in mapping.items() if at.state}
        expect(states, {object: {"numel": object, "start": object}}, "param_slice_mappings", path)
        found = {name: (state["numel"], state["start"]) for name, state in states.items()}
        if found and found != expected[rank] and found in expected:
            message = f"it is named for rank {rank}, but holds the partition of rank {expected.index(found)}"
            raise faults.RANK_DUPLICATE.error(message, file=path)


def _refuse_copies(
    flats: Sequence[Mapping[str, Shape]],
    optimizer: Optimizer,
    paths: Sequence[Location],
    sums: Sequence[tuple[int, ...]],
) -> None:
    """Detect duplicated rank files. Once trained, ranks with more than padding never have equal checksums."""
    largest = max((prod(shape) for shapes in flats for shape in shapes.values()), default=0)
    if largest < 4 * len(paths) ** 2 or not any(len(slots) > 1 for slots in optimizer.state.values()):
        return
    seen: dict[tuple[int, ...], Location] = {}
    for path, crcs in zip(paths, sums, strict=True):
        if crcs and seen.setdefault(crcs, path) != path:
            raise faults.RANK_DUPLICATE.error(f"it holds the same data as {seen[crcs].name}", file=path)


def _refuse_renamed(paths: Sequence[Location]) -> None:
    """Detect renamed rank files by the archive's root folder, which torch.save names after the file."""
    for path in paths:
        saved = re.search(OPTIMIZER_FILE.replace(r"\.pt", "/"), path.head()[:_FIRST_MEMBER].decode("latin-1"))
        named = re.fullmatch(OPTIMIZER_FILE, path.name)
        if saved and named and saved.groups() != named.groups():
            message = f"it was saved as {saved[0][:-1]}.pt, so it holds another rank's partition"
            raise faults.RANK_DUPLICATE.error(message, file=path)


def _slots(
    buffer: Buffer, entries: Sequence[Mapping[str, Any]], paths: Sequence[Location], label: str, checkpoint: Checkpoint
) -> dict[str, dict[str, Any]]:
    lengths = [{buffer.size, buffer.unpadded_size(rank)} for rank in range(buffer.ranks)]
    first = entries[0]
    flat = [slot for slot, value in first.items() if isinstance(value, Tensor) and value.ndim and slot != "step"]
    # Quantized and factored optimizers keep tensors of other sizes beside, or instead of, the usual ones.
    opaque = [
        slot for slot in flat if slot not in ("master", "exp_avg", "exp_avg_sq") and first[slot].numel not in lengths[0]
    ]
    opaque += dict.fromkeys(path[0] for path, node in walk(first) if len(path) > 1 and isinstance(node, Tensor))
    if opaque:
        for rank, entry in enumerate(entries):
            checkpoint.extras |= {
                ".".join(map(str, (f"zero.{label}.rank{rank}", *path))): node
                for path, node in walk(entry)
                if isinstance(node, Tensor) and path[0] != "master" and (len(path) > 1 or path[0] in flat)
            }
        message = (
            f"the optimizer's {shorten(opaque)} cannot be divided among parameters, so its state is shown rank by rank"
        )
        checkpoint.findings.append(rules.OPAQUE_STATE.finding(message, file=paths[0]))
    state: dict[str, dict[str, Any]] = {name: {} for name in buffer.shapes}
    for slot in ["master"] if opaque else dict.fromkeys(slot for entry in entries for slot in entry):
        if slot in flat or slot == "master" or slot not in first:
            what = f"{slot} of the group with {shorten(buffer.shapes, 1)}"
            values = buffer.join(check_partitions([entry.get(slot) for entry in entries], paths, lengths, what))
        else:
            values = dict.fromkeys(
                state, load_into_memory(first[slot]) if isinstance(first[slot], Tensor) else first[slot]
            )
        for name, value in values.items():
            state[name][str(slot)] = value
    return state


def buffers_of(groups: Sequence[Group], target: Target) -> list[list[Buffer]]:
    """The flat buffers that DeepSpeed will make of each group."""
    weights, config, ranks = target.checkpoint.weights, target.config, target.ranks

    def of_group(names: list[str]) -> Iterator[Buffer]:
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

    return [list(of_group(group.params)) for group in groups]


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
    return {**entries, "partition_count": [target.ranks] * len(buffers), "ds_version": target.version}


def rank_files(
    groups: Sequence[Group], by_group: Sequence[Sequence[Buffer]], pipeline_stage: int, target: Target
) -> Iterator[OutputFile]:
    buffers = [buffer for own in by_group for buffer in own]
    states: list[list[dict[str, Any]]] = [[{} for _ in buffers] for _ in range(target.ranks)]
    for index, buffer in enumerate(buffers):
        scalars, tensors = flat_slots(list(buffer.shapes), target)
        for slot, values in scalars.items():
            for state in states:
                state[index][slot] = values
        for slot, by_name in tensors.items():
            for state, partition in zip(states, buffer.split(by_name), strict=True):
                state[index][slot] = partition
    fragments = [buffer.fragments() for buffer in buffers if isinstance(buffer, FlatGroup)]
    shared, param_groups = shared_entries(buffers, target), param_groups_of(groups, by_group)
    prefix = "bf16_" if target.precision == dtypes.BFLOAT16 else ""
    for rank, entries in enumerate(states):
        masters = [entry.pop("master") for entry in entries]
        inner = {"state": {index: entry for index, entry in enumerate(entries) if entry}, "param_groups": param_groups}
        if target.stage == 3:
            own = {"optimizer_state_dict": inner, "fp32_flat_groups": masters}
        else:
            own = _partition_entries(inner, masters, [buffer.unpadded_size(rank) for buffer in buffers], target)
            own["param_slice_mappings"] = [_slice_mapping(by_rank[rank]) for by_rank in fragments]
        tree = {"optimizer_state_dict": {**shared, **own}, "ds_config": target.config, "ds_version": target.version}
        name = f"{prefix}zero_pp_rank_{rank}_mp_rank_{pipeline_stage:02d}_optim_states.pt"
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
