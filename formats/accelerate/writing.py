"""Writing what `Accelerator.load_state` resumes from, in the source's form, for any number of processes."""

from __future__ import annotations

import re
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Ordered,
    OutputFile,
    Ref,
    RefusedError,
    WriteRequest,
    json_file,
    map_tree,
    shorten,
)

from ..codecs.parts import detach_part, require_only_parts
from ..codecs.spellings import stored_names
from ..hf.writing import part_files, weight_files
from ..hf_trainer import sharded
from ..hf_trainer.rng import states_for
from ..safetensors import container as safetensors
from ..torch.container import save
from ..torch.optimizers import names_were_given, optimizer_tree
from . import LOADER, NATIVE
from .rng import to_stored
from .schedule import rescaled


def checkpoint_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    if (native := checkpoint.native.get(NATIVE)) is None:
        raise RefusedError(
            "only a folder that save_state wrote shows what the script prepares, and in which order",
            remedy="Pass --to torch, and load its state dicts in the script.",
        )
    if native.get("is part"):
        raise RefusedError("load_state needs every model that was saved", remedy="Leave out --part.")
    world = request.layout.dp or checkpoint.layout.dp or 1
    request = request._replace(layout=request.layout._replace(dp=world))
    files = [OutputFile(name, [data]) for name, data in checkpoint.files.items()]
    if checkpoint.config:
        files.append(json_file("config.json", checkpoint.config, sort_keys=True))
    files += _model_files(checkpoint, request)
    if not request.with_state:
        return files
    require_only_parts(checkpoint, ["custom_checkpoint_", *(f"{name}/" for name in native["parts"])], request.report)
    for name, record in native["parts"].items():
        files += _model_files(detach_part(checkpoint, name, record), request)
    files += [OutputFile(name, save(tree, request)) for name, tree in _state_trees(checkpoint, world, request).items()]
    return files


def _model_files(model: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    """A model, and its optimizers."""
    native = model.native[NATIVE]
    file, names = native["file"], stored_names(native["names"], model)

    def spell(name: str) -> str:
        return name if request.unwrap else str(names.get(name, name))

    weights = {spell(name): t for name, t in model.with_aliases().items() if name in names or name in model.weights}
    if not file:
        files = [*part_files(model, request), *weight_files(model, request)]
    elif file.endswith(".safetensors"):
        files = [OutputFile(file, safetensors.save(weights))]
    elif file.endswith(".bin"):
        files = [OutputFile(file, save(Ordered(weights), request))]
    else:
        files = sharded.model_files(weights, file, request)
    for optimizer, style in zip(model.optimizers, native["optimizers"], strict=False):
        with_names = style["with_names"] or names_were_given(request.options)
        tree = optimizer_tree(optimizer, by_name=style["by_name"], with_names=with_names, spell=spell)
        tree |= style["other"]
        if style["file"].endswith(".bin"):
            files.append(OutputFile(style["file"], save(tree, request)))
        else:
            files += sharded.optimizer_files(tree, style["file"], request)
    return files


def _state_trees(checkpoint: Checkpoint, world: int, request: WriteRequest) -> dict[str, Any]:
    native, report, old = checkpoint.native[NATIVE], request.report, checkpoint.layout.dp

    def fill(node: Any) -> Any:
        if isinstance(node, Ref) and node.key not in checkpoint.extras:
            raise RefusedError("load_state needs it", tensor=node.key, remedy="Leave out --include and --exclude.")
        return checkpoint.extras[node.key] if isinstance(node, Ref) else node

    trees = {**native["schedulers"], **map_tree(native["state"], fill)}
    if world != (old or 1):
        report.add(
            "note",
            "the number of processes changes, so change the script's batch size or gradient accumulation to keep the "
            "global batch",
        )
        for name in () if request.options.get("keep_schedule") else native["schedulers"]:
            if old is None:
                report.lose(f"how many processes stepped {name} is not known", "--keep-schedule leaves it as it is.")
            else:
                trees[name] = rescaled(name, trees[name], native["updates"], old, world, report)
        if loaders := [name for name in trees if re.fullmatch(LOADER, name)]:
            if 1 in (old, world):
                message = f"{shorten(loaders)} cannot be kept: one process has another kind of sampler than several"
                report.lose(message, "The script can then find its place with skip_first_batches.")
                trees = {name: tree for name, tree in trees.items() if name not in loaders}
            else:
                report.add("note", f"{shorten(loaders)} counts batches, so batch size x processes must stay the same")
    like: dict[str, Any] = next(filter(None, checkpoint.trainer.rng), {})
    batches = {} if native["batches"] is None else {"step": native["batches"]}
    for rank, state in enumerate(states_for(checkpoint, world, report) if like or world > 1 else ()):
        trees[f"random_states_{rank}.pkl"] = {**batches, **to_stored(state, like)}
    return trees
