"""Writing what verl resumes from, at any world size."""

from __future__ import annotations

import re
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Ordered,
    OutputFile,
    RefusedError,
    UsageError,
    WriteRequest,
    json_file,
    map_tree,
    shorten,
    walk,
)

from ..codecs.model_folder import ADAPTER_CONFIG
from ..codecs.parts import detach_part, require_only_parts
from ..codecs.spellings import stored_names
from ..dcp.dtensor_writing import Cutter, Pattern
from ..hf_trainer.rng import states_for
from ..torch.container import save
from .folders import FSDP_CONFIG, LOADER_FILE, MODEL_FOLDER, NATIVE, STEP_FOLDER, TRACKER
from .optimizers import optimizer_trees

_OWN_POSITION = ("dataset_state", "dataset_iter_state", "sampler_state", "sampler_iter_state")


def checkpoint_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    if (native := checkpoint.native.get(NATIVE)) is None:
        raise RefusedError(
            "only a checkpoint that verl saved shows how its run shards the model",
            remedy="To start a verl run from this model, write it with --to hf and give that folder as model.path.",
        )
    require_only_parts(checkpoint, ["critic/"], request.report)
    if not (native["is step"] and request.with_state):
        return _model_files(checkpoint, request, "")
    number = checkpoint.trainer.step if native["number"] is None else native["number"]
    named = re.fullmatch(STEP_FOLDER, request.name)
    if number is None or (named and int(named[1]) != number):
        message = f"verl takes the step from the folder's name, and this save is of step {number}"
        raise UsageError(message, remedy="Name the source and the output after their step, as global_step_N.")
    top = "" if named else f"global_step_{number}/"
    files = _model_files(checkpoint, request, f"{top}actor/" if "loader" in native else top)
    if "critic" in native:
        critic = detach_part(checkpoint, "critic", native["critic"])
        own, actors = critic.layout.dp, len(native["pattern"]["groups"]) if native["pattern"] else 1
        if own != actors and request.layout.dp != actors:
            message = f"the actor was saved by {actors} ranks and the critic by {own}, so one --dp does not suit both"
            raise RefusedError(message, remedy="Reshard each with --part.")
        for_critic = request if own == actors else request._replace(layout=critic.layout)
        files += _model_files(critic, for_critic, f"{top}critic/")
    if "loader" in native:
        files.append(OutputFile(top + LOADER_FILE, save(native["loader"], request)))
    if named:
        request.report.add("note", "resume with trainer.resume_mode=resume_path, and the output as resume_from_path")
        return files
    request.report.add("note", "to resume, set verl's trainer.default_local_dir to the output folder")
    return [*files, OutputFile(TRACKER, [str(number).encode()])]


def _model_files(checkpoint: Checkpoint, request: WriteRequest, top: str) -> list[OutputFile]:
    native, weights = checkpoint.native[NATIVE], checkpoint.with_aliases()
    # Which of a new layer's tensors the ranks hold whole is known only if none is.
    spelled = native["names"] if native["whole"] else stored_names(native["names"], checkpoint)
    if changed := weights.keys() ^ spelled.keys():
        message = f"verl loads exactly the weights that it saved, and {shorten(sorted(changed))} would differ"
        raise RefusedError(message, remedy="Leave out --include, --exclude, --rename and --layers, or pass --to hf.")
    cutter = _cutter(checkpoint, request)
    # On one rank FSDP1 shards nothing.
    is_unsharded = cutter.world == 1 and (native["settings"].get("FSDP_version") == 1 or not native["pattern"])
    whole = set(weights if is_unsharded else native["whole"])
    cut = {name: [t] * cutter.world if name in whole else cutter.cut(t) for name, t in weights.items()}
    names = spelled.items()
    trees: dict[str, list[Any]] = {
        "model": [Ordered({stored: cut[name][rank] for name, stored in names}) for rank in range(cutter.world)]
    }
    if checkpoint.optimizers:
        trees["optim"] = optimizer_trees(checkpoint, cutter)
    if request.with_state and "extra" in native:
        trees["extra_state"] = _extra_states(checkpoint, cutter.world, request)
    if len(trees) < 3:
        contents = ",".join({"optim": "optimizer", "extra_state": "extra"}.get(kind, kind) for kind in trees)
        request.report.add("note", f"resume with checkpoint.load_contents=[{contents}]")
    files = [
        OutputFile(f"{top}{kind}_world_size_{cutter.world}_rank_{rank}.pt", save(tree, request))
        for kind, by_rank in trees.items()
        for rank, tree in enumerate(by_rank)
    ]
    if request.with_state and "loaders" in native:
        loaders = _loader_states(native["loaders"], checkpoint.layout.dp or 1, cutter.world, request)
        files += [OutputFile(f"{top}data_{rank}.pt", save(tree, request)) for rank, tree in enumerate(loaders)]
    carried = {f"{MODEL_FOLDER}/{name}": data for name, data in checkpoint.files.items() if name != ADAPTER_CONFIG}
    if sorted({tensor.dtype.name for tensor in weights.values()}) == native["dtypes"] and not checkpoint.is_edited:
        carried |= native["copies"]
    elif native["copies"]:
        request.report.add("dropped", f"{shorten(native['copies'])}, which are exports of the model as it was before")
    files += [OutputFile(top + name, [data]) for name, data in (carried | native["kept"]).items()]
    if checkpoint.config:
        files.append(json_file(f"{top}{MODEL_FOLDER}/config.json", checkpoint.config, sort_keys=True))
    if native["settings"]:
        files.append(json_file(top + FSDP_CONFIG, {**native["settings"], "world_size": cutter.world}))
    return files


def _cutter(checkpoint: Checkpoint, request: WriteRequest) -> Cutter:
    """The mesh is the one that verl's `create_device_mesh` makes."""
    native, world = checkpoint.native[NATIVE], request.layout.dp or checkpoint.layout.dp or 1
    pattern = Pattern(**native["pattern"]) if native["pattern"] else None
    given = str(request.options.get("fsdp_size", pattern.mesh[1] if pattern and pattern.mesh[1:] else -1))
    if not re.fullmatch(r"-1|[1-9][0-9]{0,6}", given):
        raise UsageError(f"--fsdp-size takes -1 or a number of ranks, not {given!r}")
    size = world if given == "-1" else min(int(given), world)
    if world % size:
        raise UsageError(f"{world} ranks cannot be in groups of fsdp_size {size}", remedy="Pass another --fsdp-size.")
    cutter = Cutter(pattern, (world,) if size == world else (world // size, size), ("ddp", "fsdp"))
    if native["settings"].get("FSDP_version") != 2 and not cutter.knows_groups:
        raise RefusedError(
            "FSDP1 gathers each weight through process groups whose names in the new HSDP run are not known",
            remedy="Pass --fsdp-size -1, and resume with that fsdp_size.",
        )
    if size != world or "fsdp_size" in request.options:
        request.report.add("note", f"resume with fsdp_config.fsdp_size={given}")
    return cutter


def _extra_states(checkpoint: Checkpoint, world: int, request: WriteRequest) -> list[dict[str, Any]]:
    native = checkpoint.native[NATIVE]
    others = native.get("extra by rank") or [native["extra"]] * world
    if world != checkpoint.layout.dp:
        if keys := dict.fromkeys(key for own in others for key in own):
            request.report.lose(f"the extra state has {shorten(keys)}, which is not known, so every rank gets rank 0's")
        others = others[:1] * world
    states = [{"lr_scheduler": checkpoint.trainer.scheduler, **own} for own in others]
    if not checkpoint.trainer.rng:
        return states
    # Each rank stores only its own device's generator.
    return [
        {
            **state,
            "rng": {"random" if k == "python" else k: v[0] if isinstance(v, list) else v for k, v in rng.items()},
        }
        for state, rng in zip(states, states_for(checkpoint, world, request.report), strict=True)
    ]


def _loader_states(states: list[Any], old: int, new: int, request: WriteRequest) -> list[Any]:
    """Supervised training deals the samples to the ranks in turn, so each has read an equal share of them."""
    if old == new:
        return states
    fields = [(path[-1], value) for state in states for path, value in walk(state) if path]
    counts = [value for key, value in fields if key == "samples_yielded"]
    is_even = bool(counts) and all(type(n) is int and n == counts[0] and n * old % new == 0 for n in counts)
    if not is_even or len(states) * new % old or any(key in _OWN_POSITION and value for key, value in fields):
        message = f"the position in data_*.pt cannot be divided among {new} ranks, so verl would start the epoch anew"
        request.report.lose(message, "Choose a --dp that divides data.train_batch_size.")
        return []

    def rescaled(node: Any) -> Any:
        has_count = isinstance(node, dict) and "samples_yielded" in node
        return {**node, "samples_yielded": counts[0] * old // new} if has_count else node

    request.report.add("note", "the data position holds if data.train_batch_size and the sequence parallelism stay")
    return [map_tree(states[0], rescaled)] * (len(states) * new // old)
