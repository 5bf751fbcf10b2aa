"""Reading a model folder: weights, config and the files that travel with them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Location,
    Tensor,
    UnsupportedError,
    faults,
    is_diffusers,
    read_ahead,
    shorten,
    walk,
)
from ckpttool.architectures import implied_ties

from ..codecs.magic import is_torch_file
from ..codecs.model_folder import ADAPTER_CONFIG, ADAPTER_FILES, DIFFUSERS_FILES, LORA_FILES, read_companions
from ..codecs.rank_files import shard_findings
from ..codecs.unread import identify
from ..safetensors import DCP_RANK_FILES, dcp_shards
from ..safetensors import container as safetensors
from .file_names import ALL_FILES, SINGLE_FILES, index_names, stem_of, weight_sets, with_variant


def read_model(folder: Location, facts: Mapping[str, Any], variant: str = "") -> Checkpoint:
    """The one model that lies in the folder itself."""
    checkpoint = Checkpoint()
    read_companions(folder, checkpoint)
    single = read_weights(folder, checkpoint, variant)
    if variant or single in (*DIFFUSERS_FILES, *LORA_FILES):
        checkpoint.weight_file = with_variant(single, variant)
    stem = single.partition(".")[0]
    checkpoint.files = {name: data for name, data in checkpoint.files.items() if stem_of(name) != stem}
    for name in (name for name in ADAPTER_FILES if single in SINGLE_FILES and name in folder.names()):
        message = f"the adapter {name}, which transformers may apply, lies beside a whole model and is not read"
        remedy = "Move the adapter's files into a folder of their own, and convert that too."
        checkpoint.findings.append(faults.LEFT_OUT.finding(message, file=folder / name, remedy=remedy))
        checkpoint.files.pop(ADAPTER_CONFIG, None)
    for config in checkpoint.config, {**checkpoint.config, **facts}:
        checkpoint.ties |= implied_ties(config, checkpoint.with_aliases())
    return checkpoint


def read_weights(folder: Location, checkpoint: Checkpoint, variant: str = "") -> str:
    """Add the weights that the library would load: safetensors before .bin, and a single file before an index.

    Returns the kind of file, by its name without a variant.
    """
    names = folder.names()
    for plain in (*(DIFFUSERS_FILES if is_diffusers(checkpoint.config) else ()), *ALL_FILES):
        single = with_variant(plain, variant)
        index = next((folder / name for name in index_names(plain, variant) if name in names), None)
        if single in names:
            read_weight_file(folder / single, checkpoint)
            if index and set(weight_map(index).values()) != {single}:
                message = f"it names shards, but {single} is there too, and a loader may take that instead"
                checkpoint.findings.append(faults.INDEX_CONFLICT.finding(message, file=index))
            return plain
        if index:
            _read_shards(folder, index, checkpoint)
            return plain
    if shards := [name for name in weight_sets(folder).get(variant, ()) if "-of-" in name]:
        plain = f"{stem_of(shards[0])}.{shards[0].rpartition('.')[2]}"
        raise faults.FILE_MISSING.error("the shards' index is missing", file=folder / index_names(plain, variant)[0])
    if folder.glob(DCP_RANK_FILES):
        raise UnsupportedError(
            "it has DCP's file for each rank", file=folder, remedy="Read it with --from safetensors."
        )
    others = [name for name in names if name.endswith((".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack"))]
    if not others and (unread := identify(folder)):
        raise UnsupportedError(unread[0], file=folder, remedy=unread[1])
    remedy = f"If {shorten(others)} holds them, give that file as the path." if others else None
    usual = DIFFUSERS_FILES if is_diffusers(checkpoint.config) else SINGLE_FILES
    usual = ADAPTER_FILES if ADAPTER_CONFIG in names else usual
    raise faults.FILE_MISSING.error(
        f"there are no weights: {' and '.join(usual)} are missing", file=folder, remedy=remedy
    )


def read_weight_file(path: Location, checkpoint: Checkpoint) -> list[str]:
    """Add the tensors of a safetensors or torch file, and return their names."""
    named: dict[str, Any]
    if path.name.endswith(".safetensors") and not is_torch_file(path):
        named, metadata = safetensors.load(path.open())
        dcp_shards.require_whole_tensors(path, metadata, in_folder=True)
        checkpoint.findings += shard_findings(metadata, path)
        checkpoint.weights.update(named)
        if path.name in LORA_FILES and metadata not in ({}, {"format": "pt"}):
            # diffusers keeps the adapter's rank and alpha there.
            checkpoint.native["safetensors"] = metadata
    else:
        from ..torch.container import load_file
        from ..torch.state_dicts import add_weights, named_tensors

        tree = load_file(path).into(checkpoint)
        named = named_tensors(tree)
        add_weights(checkpoint, named, path)
        entries = tree if isinstance(tree, dict) else {}
        for key, value in entries.items():
            if isinstance(value, dict | list) and any(isinstance(node, Tensor) for _, node in walk(value)):
                message = f"the tensors nested in {key} are no entries of a state dict, and are not read"
                remedy = "Give this file as the path."
                checkpoint.findings.append(faults.LEFT_OUT.finding(message, file=path, remedy=remedy))
    return list(named)


def weight_map(index: Location) -> dict[str, str]:
    mapping = index.read_json().get("weight_map")
    if not (isinstance(mapping, dict) and mapping and all(isinstance(file, str) for file in mapping.values())):
        raise faults.MALFORMED.error("expected a weight_map from tensor names to file names", file=index)
    return mapping


def _read_shards(folder: Location, index: Location, checkpoint: Checkpoint) -> None:
    wanted: dict[str, list[str]] = {}
    for name, file in weight_map(index).items():
        wanted.setdefault(file, []).append(name)
    if absent := [file for file in wanted if not (folder / file).is_file()]:
        raise faults.FILE_MISSING.error(
            f"{index.name} names the shard {shorten(absent)}, which is missing", file=folder / absent[0]
        )
    file_of_name: dict[str, str] = {}
    files = sorted(wanted)
    paths = read_ahead([folder / file for file in files], tails=files[0].endswith(".bin"))
    for file, path in zip(files, paths, strict=True):
        found = read_weight_file(path, checkpoint)
        remedy = "The shard is from another save; copy the folder again."
        if lacking := sorted(set(wanted[file]).difference(found)):
            message = f"{index.name} puts {shorten(lacking)} in this shard, which lacks it"
            raise faults.INDEX_CONFLICT.error(message, file=folder / file, tensor=lacking[0], remedy=remedy)
        for name in found:
            if file_of_name.setdefault(name, file) != file:
                raise faults.INDEX_CONFLICT.error(
                    f"it is also in {file_of_name[name]}", file=folder / file, tensor=name, remedy=remedy
                )
    counted = {match[1] for file in wanted if (match := re.search(r"-of-0*(\d+)\.", file))}
    if counted and counted != {str(len(wanted))}:
        message = f"it names {len(wanted)} shards, whose own names count {shorten(sorted(counted))}"
        checkpoint.findings.append(faults.INDEX_CONFLICT.finding(message, file=index))
