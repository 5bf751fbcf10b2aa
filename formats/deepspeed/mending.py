"""Repairs from what a save holds twice: ZeRO-3's model files, and a Trainer folder's copy of the model."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Changes,
    Checkpoint,
    DamagedError,
    Location,
    MendRequest,
    OutputFile,
    RefusedError,
    Segment,
    bytes_of,
    expect,
    faults,
    is_torn,
    limits,
    overlaid,
    shorten,
)
from ckpttool.architectures import config_ties, with_saved_names

from ..codecs.model_folder import ADAPTER_CONFIG, ADAPTER_FILES, read_companions
from ..hf.folder import read_weights
from ..hf.mending import mend_indexes
from ..hf.writing import weight_files
from ..hf_trainer.mending import copy_files
from ..hf_trainer.remaking import remake_trainer_files, torn_trainer_files
from ..hf_trainer.state import read_trainer_files
from ..safetensors import container as safetensors
from ..torch.container import load_file, save
from ..torch.state_dicts import named_tensors
from . import folders, rules
from .expert_names import with_transformers_names
from .layer_names import state_dict_name
from .reading import read_tag

_CONSTANT_BUFFER = re.compile(r"mask|inv_freq|position_ids|(attn|attention)\.bias$")


def mend(path: Location, request: MendRequest, universal: bool) -> Changes:
    if not folders.is_trainer_folder(path):
        return _rank_files(path, path, request) if folders.is_tag(path) else {}
    named = folders.latest_tag(path, universal)
    if named is None or not (path / named).is_dir():
        tags = [tag for tag in path.glob("global_step*") if folders.is_universal(tag) == universal]
        if len(tags) != 1:
            return {}
        request.report.add("changed", f"{folders.LATEST[universal]} now says {tags[0].name}")
        return {path / folders.LATEST[universal]: [tags[0].name.encode()]}
    tag = path / named
    if changes := _rank_files(tag, path, request) or _indexes(path, request):
        return changes
    if any(str(finding.file).startswith(str(tag)) for finding in request.findings):
        return {}
    checkpoint = Checkpoint()
    read_companions(path, checkpoint)
    checkpoint = read_tag(tag, request.read, universal, checkpoint)
    if (changes := _model_copy(path, checkpoint, request)) or not request.findings:
        return changes
    torn = torn_trainer_files(path)
    read_trainer_files(overlaid(path, dict.fromkeys(torn)), checkpoint, request.read.facts)
    is_lost = checkpoint.trainer.scheduler is None and any(
        "initial_lr" in group.settings for optimizer in checkpoint.optimizers for group in optimizer.groups
    )
    has_scheduler = is_lost or any(file.name == "scheduler.pt" for file in torn)
    return remake_trainer_files(path, checkpoint, torn, request, has_scheduler=has_scheduler)


def _rank_files(tag: Location, folder: Location, request: MendRequest) -> Changes:
    """At stage 3 every rank writes the same model file, but for its buffers and its slices of frozen weights."""
    found = [file for match, file in tag.matches(folders.MODEL_FILE) if match["dp"] and not int(match["mp"])]
    whole = [file for file in found if not is_torn(file, load_file)] if request.findings else []
    corrupt = {finding.file for finding in request.findings if finding.code == faults.CHECKSUM.code}
    whole = [file for file in whole if str(file) not in corrupt]
    tree = load_file(whole[0]).tree if whole else None
    if not isinstance(tree, dict) or type(ranks := tree.get("dp_world_size")) is not int:
        return {}
    names = (f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(min(ranks, limits.RANKS)))
    kept = set(whole)
    if not (lost := [tag / name for name in names if tag / name not in kept]):
        return {}
    if frozen := tree.get("frozen_param_fragments"):
        message = f"it is lost or torn, and no other file holds its slices of the frozen {shorten(frozen)}"
        raise RefusedError(message, file=lost[0], remedy=faults.COPY_AGAIN)
    if own := [name for name in tree.get("buffer_names") or () if not _CONSTANT_BUFFER.search(str(name))]:
        request.report.lose(f"the buffers {shorten(own)} may differ by rank, and are taken from {whole[0].name}")
    request.report.add("changed", f"{shorten(file.name for file in lost)} is a copy of {whole[0].name}")
    changes: dict[Location, list[Segment]] = {file: [bytes_of(whole[0].source())] for file in lost}
    if lost[0].name.startswith("zero_pp_rank_0_") and (ties := _ties(tree, lost[0], folder, request)):
        changes[lost[0]] = save({**tree, "shared_params": ties}, request.write)
    return changes


def _ties(tree: dict[str, Any], file: Location, folder: Location, request: MendRequest) -> dict[str, str]:
    """Only rank 0 records which placeholders are other names of a trained weight."""
    groups = expect(tree.get("param_shapes") or [], [{str: tuple | list}], "param_shapes", file)
    trained = {name for group in groups for name in group}
    known = {*map(state_dict_name, [*trained, *(tree.get("buffer_names") or ())])}
    aliases = [name for name, t in named_tensors(tree.get("module")).items() if t.shape == (0,) and name not in known]
    if not aliases:
        return {}
    read_companions(folder, described := Checkpoint(), only_known=True)
    ties = config_ties({**described.config, **request.read.facts}, {*trained, *aliases})
    if not ties.keys() >= set(aliases) and (earlier := request.previous()):
        ties = earlier.ties
        request.report.lose(f"that {shorten(aliases)} is tied is taken from {earlier.path}")
    if not all(ties.get(name) in trained for name in aliases):
        message = f"it is lost or torn, and only it said which weight {shorten(aliases)} is tied to"
        raise RefusedError(message, file=file, remedy="Pass the model's config.json as --config, or --previous.")
    return {name: ties[name] for name in aliases}


def _indexes(folder: Location, request: MendRequest) -> Changes:
    try:
        return mend_indexes(folder, request)
    except DamagedError:
        return {}


def _model_copy(folder: Location, checkpoint: Checkpoint, request: MendRequest) -> Changes:
    stored, copy, is_adapter = copy_files(folder), Checkpoint(), ADAPTER_CONFIG in checkpoint.files
    # Unless it is told to gather them, ZeRO-3 saves no copy.
    if not stored and not is_adapter and (checkpoint.layout.zero == 3 or not request.findings):
        return {}
    places = {str(folder), *map(str, stored)}
    is_broken = is_torn(folder, lambda _: read_weights(folder, copy))
    found = {f.code for f in request.findings if f.file in places}
    if not is_broken and not found & {rules.UNGATHERED.code, faults.REPLICAS_DIFFER.code, faults.CHECKSUM.code}:
        return {}
    if any(finding.code == "non-finite" for finding in request.findings):
        return {}
    if not is_broken and faults.REPLICAS_DIFFER.code in found:
        request.report.lose("the folder's copy of the model differs from DeepSpeed's weights, which are kept")
    model = replace(checkpoint, optimizers=[])
    if is_adapter:
        if absent := [name for name in copy.weights if name not in model]:
            message = f"DeepSpeed's files do not hold {shorten(absent)}"
            raise RefusedError(message, file=stored[0], remedy="Take it from the base model.")
        files = [OutputFile(ADAPTER_FILES[0], safetensors.save(model.with_aliases()))]
    elif checkpoint.native[folders.NATIVE].get("frozen_excluded"):
        return {}
    else:
        files = weight_files(with_saved_names(with_transformers_names(model, request.report) or model), request.write)
    request.report.add("changed", f"{shorten(file.path for file in files)} is made again from DeepSpeed's files")
    hidden: dict[Location, list[Segment] | None] = dict.fromkeys(stored)
    return hidden | {folder / file.path: list(file.segments) for file in files}
