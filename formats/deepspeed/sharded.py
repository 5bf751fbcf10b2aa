"""Reading the `*_optim_states.pt` files of ZeRO stages 1 to 3: from flat partitions to slots by parameter."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Instance,
    Location,
    Optimizer,
    Tensor,
    expect,
    faults,
    load_into_memory,
    shorten,
    walk,
)

from ..codecs.pickles.numpy_values import number
from . import rules
from .expert_names import GROUP_NAME
from .folders import OPTIMIZER_FILE
from .models import ModelFiles, check_partitions, load_dicts, unsupported
from .partitions import (
    FlatGroup,
    Shape,
    Zero3SubGroup,
    teams,
    undo_round_robin,
)
from .settings import DATA_FIRST, is_enabled, setting, zero_setting

_WRAPPER = {"param_alignment_paddings?": list, "param_slice_mappings?": [{object: Instance}]}
_NUMBER = re.compile("[0-9]+")
_FIRST_MEMBER = 128
"""The name of a zip file's first member lies within this many bytes."""

Buffer = FlatGroup | Zero3SubGroup


class StageState(NamedTuple):
    """What was read of one pipeline stage's optimizer."""

    optimizer: Optimizer
    wrapper: Mapping[str, Any]
    """The state dict of DeepSpeed's wrapper around it, from the first rank."""
    experts: Mapping[str, Sequence[dict[str, Any]]] = {}
    """For each of a rank's own experts, the slots on each expert-parallel rank."""


def stage_of(wrapper: Mapping[str, Any], models: ModelFiles) -> int:
    """BF16_Optimizer does not record the stage."""
    stored = wrapper.get("zero_stage", zero_setting(models.config, "stage") or 0)
    stage = stored.args[0] if isinstance(stored, Instance) else stored
    if stage not in (0, 1, 2, 3) or (stage == 3) != models.per_rank:
        message = f"its optimizer is of ZeRO stage {stage}, but its model files are of another"
        raise faults.LAYOUT_MISMATCH.error(message, file=models.tag)
    return int(stage)


def _expert_ranks(settings: Mapping[str, Any], ranks: int, file: object) -> int:
    """How many different copies of a group there are."""
    if not settings.get("moe"):
        return 1
    match = GROUP_NAME.fullmatch(str(settings.get("name")))
    if not match or ranks % int(match[1]):
        message = f"a group of experts is called {settings.get('name')}, which is no EP size for {ranks} ranks"
        raise faults.LAYOUT_MISMATCH.error(message, file=file)
    return int(match[1])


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
            names = undo_round_robin(names, models.ranks // _expert_ranks(group, models.ranks, models.tag))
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
    _refuse_copies(models.flat_groups(pipeline_stage), state.optimizer, paths, sums, wrappers)
    refuse_renamed(paths, OPTIMIZER_FILE)
    return state


def read_partitions(
    models: ModelFiles, pipeline_stage: int, paths: Sequence[Location], wrappers: Sequence[Mapping[str, Any]]
) -> StageState:
    first, flats = wrappers[0], models.flat_groups(pipeline_stage)
    if first.get("ds_zero_partition_groups"):
        raise unsupported("mixture-of-experts (MoE) with ZeRO-3", models.tag)
    stage = stage_of(first, models)
    if not flats:
        raise faults.MALFORMED.error("it has no param_shapes to name the ZeRO files' data", file=models.paths[0])
    masters_key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    for wrapper, path in zip(wrappers, paths, strict=True):
        expect(wrapper, {masters_key: list, **_WRAPPER}, "optimizer_state_dict", path)
        for key in masters_key, "param_alignment_paddings", "param_slice_mappings":
            if (key == masters_key or wrapper.get(key)) and len(wrapper[key]) != len(flats):
                message = f"it has {len(wrapper[key])} flat buffers, but param_shapes describes {len(flats)}"
                raise faults.LAYOUT_MISMATCH.error(message, file=path)
    inner = [_inner_state(wrapper, stage, path) for wrapper, path in zip(wrappers, paths, strict=True)]
    _require_one_step(inner, paths)
    optimizer = Optimizer(groups=named_groups(inner[0]["param_groups"], flats, models, stage))
    gaps = first.get("param_alignment_paddings") or [None] * len(flats)
    copies = [_expert_ranks(g, len(paths), models.tag) for g in inner[0]["param_groups"] for _ in g["params"]]
    of_experts = [bool(group.get("moe")) for group in inner[0]["param_groups"] for _ in group["params"]]
    expected = [len(paths) // count for count in copies]
    for wrapper, path in zip(wrappers, paths, strict=True):
        counts = wrapper.get("partition_count", expected)
        if any(a != b for a, b in zip(counts if isinstance(counts, list) else [counts], expected, strict=False)):
            message = f"its partition_count is {counts}, but the checkpoint has {len(paths)} ranks"
            raise faults.LAYOUT_MISMATCH.error(message, file=path)
    experts: dict[str, list[dict[str, Any]]] = {}
    for index, shapes in enumerate(flats):
        if gaps[index] and len(expect(gaps[index], [int], "param_alignment_paddings", paths[0])) != len(shapes):
            message = f"its group {index} has {len(gaps[index])} tensors, but param_shapes lists {len(shapes)}"
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=paths[0])
        size = expected[index]
        buffer = Zero3SubGroup(shapes, size) if stage == 3 else FlatGroup(shapes, size, gaps[index])
        for team in teams(len(paths), copies[index], adjacent=bool(setting(models.config, DATA_FIRST))):
            files, label = (
                [paths[rank] for rank in team],
                f"{pipeline_stage}.{index}" + (f".{team[0]}" if team[0] else ""),
            )
            if isinstance(buffer, FlatGroup):
                _require_own_ranks(buffer, index, [wrappers[rank] for rank in team], files)
            entries = [{**inner[r]["state"].get(index, {}), "master": wrappers[r][masters_key][index]} for r in team]
            for name, slots in _slots(buffer, entries, files, label, models.checkpoint).items():
                optimizer.state.setdefault(name, slots)
                if of_experts[index]:
                    experts.setdefault(name, []).append(slots)
    if experts and not models.has_experts:
        raise faults.LAYOUT_MISMATCH.error("it has groups of experts, but the model file has none", file=paths[0])
    return StageState(optimizer, first, experts)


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
    wrappers: Sequence[Mapping[str, Any]],
) -> None:
    """Detect duplicated rank files. Once trained, only padding and repeated layers give two ranks equal checksums."""
    largest = max((prod(shape) for shapes in flats for shape in shapes.values()), default=0)
    if largest < 4 * len(paths) ** 2 or not any(len(slots) > 1 for slots in optimizer.state.values()):
        return
    seen: dict[tuple[int, ...], int] = {}
    for rank, crcs in enumerate(sums):
        twin = seen.setdefault(crcs, rank)
        if crcs and twin != rank and not _hold_like_layers(wrappers[twin], wrappers[rank]):
            raise faults.RANK_DUPLICATE.error(f"it holds the same data as {paths[twin].name}", file=paths[rank])


def _hold_like_layers(*wrappers: Mapping[str, Any]) -> bool:
    """Whether two ranks say that they hold the same parameters of different layers, which `--layers` can make equal."""
    ours, theirs = ([str(name) for group in w.get("param_slice_mappings") or () for name in group] for w in wrappers)
    return ours != theirs and [_NUMBER.sub("", name) for name in ours] == [_NUMBER.sub("", name) for name in theirs]


def refuse_renamed(paths: Sequence[Location], pattern: str) -> None:
    """Detect renamed rank files by the archive's root folder, which torch.save names after the file."""
    for path in paths:
        saved = re.search(pattern.replace(r"\.pt", "/"), path.head()[:_FIRST_MEMBER].decode("latin-1"))
        named = re.fullmatch(pattern, path.name)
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
