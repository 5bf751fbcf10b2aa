"""Universal checkpoints: a folder for each parameter under `zero/`, with whole tensors.

Stages 1 and 2 write one variant and stage 3 another. Each variant loads only in the stages that write it.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Location,
    Optimizer,
    OutputFile,
    RefusedError,
    Tensor,
    cast,
    dtypes,
    faults,
    shorten,
)

from ..torch.container import load_files, save
from .models import ModelFiles, load_dicts
from .partitions import Shape
from .settings import differing_settings
from .sharded import StageState, named_groups, stage_of
from .slots import flat_slots
from .target import Target
from .zero_files import buffers_of, param_groups_of, shared_entries

SHARED_STEP = (
    "at stage 3 DeepSpeed's universal loader gives all groups one step tensor, which a torch optimizer then advances "
    "once for each; clone it after loading"
)
_MASTER_FILE = "fp32"
_STAGE_3_SLOTS = {"master", "exp_avg", "exp_avg_sq"}


def read_parameters(models: ModelFiles, masters_only: bool) -> list[StageState]:
    folder = models.tag / "zero"
    (wrapper,) = load_dicts([folder / "optimizer_state.pt"], models.checkpoint, {"param_groups": list})
    stage, by_stage = stage_of(wrapper, models), [models.flat_groups(number) for number in range(models.stages)]
    shapes = {name: shape for flats in by_stage for flat in flats for name, shape in flat.items()}
    slots = [_MASTER_FILE, *(path.name.removesuffix(".pt") for name in shapes for path in (folder / name).glob("*.pt"))]
    places = list(product(shapes, [_MASTER_FILE] if masters_only else dict.fromkeys(slots)))
    paths = [folder / name / f"{slot}.pt" for name, slot in places]
    state: dict[str, dict[str, Any]] = {name: {} for name in shapes}
    for (name, slot), path, loaded in zip(places, paths, load_files(paths), strict=True):
        value = _read_slot(loaded.into(models.checkpoint), path, shapes[name])
        state[name]["master" if slot == _MASTER_FILE else slot] = value
    # Stage 3 keeps the step in rank 0's optimizer state, whose flat tensors are unused.
    for index, entry in wrapper.get("optimizer_state_dict", {}).get("state", {}).items():
        if "step" in entry:
            for name in by_stage[0][index]:
                state[name].setdefault("step", entry["step"])
    states = []
    for flats in by_stage:
        # DeepSpeed's loader pairs groups in order, so a stage with fewer groups has the first ones.
        groups = named_groups(wrapper["param_groups"][: None if stage == 3 else len(flats)], flats, models, stage)
        own = {name: state[name] for group in groups for name in group.params}
        states.append(StageState(Optimizer(groups=groups, state=own), wrapper))
    return states


def _read_slot(tree: Any, path: Location, shape: Shape) -> Any:
    value = tree.get("param") if isinstance(tree, dict) else tree
    if path.name == "step.pt":
        return value
    if not isinstance(value, Tensor) or value.shape not in (shape, (prod(shape),)):
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else "no tensor"
        raise faults.SHARDS_DO_NOT_TILE.error(f"expected shape {list(shape)}, found {found}", file=path)
    return value.reshape(*shape)


def parameter_files(target: Target) -> Iterator[OutputFile]:
    groups, request = target.optimizer.groups, target.request
    by_group = buffers_of(groups, target)
    buffers = [buffer for own in by_group for buffer in own]
    steps = {}
    for index, buffer in enumerate(buffers):
        scalars, tensors = flat_slots(list(buffer.shapes), target)
        steps[index] = {"step": scalars.get("step", target.optimizer.step or 0)}
        if target.stage == 3 and tensors.keys() != _STAGE_3_SLOTS:
            raise RefusedError(
                "a stage 3 universal checkpoint holds Adam's two moments only", remedy="Use --to deepspeed."
            )
        if others := scalars.keys() - {"step"}:
            request.report.lose(f"a universal checkpoint has no place for the optimizer's {shorten(sorted(others))}")
        for name in buffer.shapes:
            if "/" in name or "\0" in name or not name.strip("."):
                raise RefusedError(
                    "its name cannot be that of a folder", tensor=name, remedy="Change it with --rename."
                )
            for slot, by_name in tensors.items():
                tensor = cast(by_name[name], dtypes.FLOAT32, name)
                tree = tensor.flatten() if target.stage == 3 else {"cat_dim": 0, "param": tensor}
                yield OutputFile(f"zero/{name}/{_MASTER_FILE if slot == 'master' else slot}.pt", save(tree, request))
            if target.stage < 3 and "step" in scalars:
                yield OutputFile(f"zero/{name}/step.pt", save(scalars["step"], request))
    param_groups = param_groups_of(groups, by_group)
    shared = {**shared_entries(buffers, target), "param_groups": param_groups}
    if target.stage == 3:
        shared["optimizer_state_dict"] = {"state": steps, "param_groups": _common_settings(param_groups, target)}
        if len(steps) > 1 and isinstance(steps[0]["step"], Tensor):
            request.report.add("note", SHARED_STEP)
    if frozen := frozen_weights(target.checkpoint, target.buffers()):
        request.report.add(
            "note", f"DeepSpeed's universal loader leaves frozen weights as initialised: {shorten(frozen)}"
        )
    yield OutputFile("zero/optimizer_state.pt", save(shared, request))


def _common_settings(param_groups: list[dict[str, Any]], target: Target) -> list[dict[str, Any]]:
    """Only the settings that all groups share, since stage 3's loader applies the first group's to all."""
    if differing := differing_settings(param_groups):
        message = (
            f"the groups differ in {shorten(differing)}, which the resuming script must set, as stage 3 cannot load it"
        )
        target.request.report.add("note", message)
    return [{key: value for key, value in group.items() if key not in differing} for group in param_groups]


def frozen_weights(checkpoint: Checkpoint, buffers: set[str]) -> list[str]:
    trained = {name for optimizer in checkpoint.optimizers for name in optimizer.params}
    return [name for name in checkpoint.weights if name not in trained and name not in buffers]
