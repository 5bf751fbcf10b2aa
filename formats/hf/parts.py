"""A folder of several models: a diffusers pipeline, sentence-transformers' modules, or PEFT's named adapters."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ckpttool.adapter import Checkpoint, DamagedError, Location, ModelPart, ReadRequest, unknown_choice
from ckpttool.architectures import files_in

from ..codecs.model_folder import (
    ADAPTER_CONFIG,
    DIFFUSERS_PATTERNS,
    MODULE_LIST,
    PIPELINE_INDEX,
    WEIGHT_PATTERNS,
    components,
    named_adapters,
    read_companions,
)
from .file_names import weight_sets
from .folder import read_model
from .manifests import dense_findings, listed_folders, lost_findings

MAIN = "default"
"""The model in the top folder. PEFT calls it so."""


class Place(NamedTuple):
    folder: str
    variant: str = ""


def find_parts(folder: Location, others: Iterable[str] = ()) -> dict[str, Place]:
    """Every model by its name. `others` are sub-folders that the caller knows to hold one."""
    paths = ["", *(listed.path for listed in listed_folders(folder)), *others]
    if not any(map(folder.glob, (*WEIGHT_PATTERNS, DIFFUSERS_PATTERNS[0]))):
        paths += [*components(folder), *named_adapters(folder)]
    places = {}
    for path in dict.fromkeys(paths):
        variants = sorted(weight_sets(_at(folder, path)))
        # Beside a transformers model, variants count as copies for other runtimes.
        if "" in variants and not path and not folder.glob(DIFFUSERS_PATTERNS[0]):
            variants = [""]
        for variant in variants:
            is_main = not variant or len(variants) == 1
            places[(path or MAIN) if is_main else f"{path}.{variant}".lstrip(".")] = Place(path, variant)
    return places


def _at(folder: Location, path: str) -> Location:
    return folder / path if path else folder


def part_folders(folder: Location) -> set[str]:
    """The entries that belong to the model although no pattern names them."""
    paths = [*(place.folder for place in find_parts(folder).values()), *(each.path for each in listed_folders(folder))]
    return {path.partition("/")[0] for path in paths}


def without_parts(folder: Location, names: list[str]) -> list[str]:
    try:
        parts = part_folders(folder) if names else set()
    except DamagedError:
        return names
    return [name for name in names if name not in parts]


def read_folder(folder: Location, request: ReadRequest) -> Checkpoint:
    places = find_parts(folder)
    if (name := request.options.get("part")) is not None:
        return read_one_part(folder, places, name, request)
    if MAIN in places or not (places or PIPELINE_INDEX in folder.names()):
        checkpoint = read_model(folder, request.facts, places.get(MAIN, Place("")).variant)
    else:
        read_companions(folder, checkpoint := Checkpoint())
    add_parts(folder, places, checkpoint)
    return checkpoint


def add_parts(folder: Location, places: dict[str, Place], checkpoint: Checkpoint) -> None:
    """Add every model but the main one. `checkpoint` has the folder's files."""
    listed = listed_folders(folder)
    checkpoint.findings += [finding for each in listed for finding in lost_findings(folder, each)]
    for name, (path, variant) in places.items():
        if name == MAIN:
            continue
        inner, prefix = _at(folder, path), f"{path}/" if path else ""
        model = read_model(inner, {}, variant)
        model.format, model.path = "hf", str(inner)
        if any(each.path == path and each.kind == "Dense" for each in listed):
            model.findings += dense_findings(model)
        checkpoint.findings += model.findings
        checkpoint.checksums += model.checksums
        stored = {prefix + file: data for file, data in files_in(inner, weight_sets(inner)[variant]).items()}
        checkpoint.parts[name] = ModelPart(model, path, stored)
        if path:
            own = model.files | files_in(inner, {"config.json"}.intersection(inner.names()))
            rest = {file: data for file, data in checkpoint.files.items() if not file.startswith(prefix)}
            checkpoint.files = rest | {prefix + file: data for file, data in own.items()}
    for part in checkpoint.parts.values():
        checkpoint.files = {file: data for file, data in checkpoint.files.items() if file not in part.stored}


def read_one_part(folder: Location, places: dict[str, Place], name: str, request: ReadRequest) -> Checkpoint:
    """One model, as if it had been saved alone."""
    if name not in places:
        raise unknown_choice("part", name, places)
    path, variant = places[name]
    model = read_model(_at(folder, path), request.facts, variant)
    if variant and model.weight_file:
        model.weight_file = model.weight_file.replace(f".{variant}.", ".")
    if path and ADAPTER_CONFIG in model.files:
        # The adapters share the tokenizer.
        read_companions(folder, top := Checkpoint(), only_known=True)
        model.files = top.files | model.files
    if any(place.folder for place in places.values()):
        whole = {*part_folders(folder), MODULE_LIST, PIPELINE_INDEX}
        model.files = {file: data for file, data in model.files.items() if file.partition("/")[0] not in whole}
    return model
