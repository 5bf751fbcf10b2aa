"""Writing a model folder as `save_pretrained` would."""

from __future__ import annotations

import sys
from pathlib import PurePath
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Ordered,
    OutputFile,
    RefusedError,
    Report,
    Tensor,
    WriteRequest,
    is_diffusers,
    json_file,
    parse_size,
    shorten,
)
from ckpttool.architectures import (
    complete_config,
    hides_untied_head,
    implied_ties,
    portable_config,
    with_own_class,
)

from ..codecs.model_folder import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    DIFFUSERS_FILES,
    LORA_FILES,
    MODULE_LIST,
    PIPELINE_INDEX,
    wants_torch_files,
)
from ..safetensors import container as safetensors
from .file_names import SINGLE_FILES, index_names, stem_of, with_variant

_DEFAULT_SHARD_SIZE = "50GB"


def model_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    files = [
        *companion_files(checkpoint, request),
        *part_files(checkpoint, request),
        *weight_files(checkpoint, request),
    ]
    # Without its index a pipeline does not load, so that marks it as complete.
    return sorted(files, key=lambda file: file.path == PIPELINE_INDEX)


def part_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    """The parts' weights. Their other files are among the whole's."""
    from .proof import require_part_fits

    files = []
    for model, folder, _ in checkpoint.parts.values():
        require_part_fits(model, request)
        own = weight_files(model, request, is_part=True)
        files += [OutputFile(f"{folder}/{file.path}" if folder else file.path, file.segments) for file in own]
    return files


def is_lora_file(checkpoint: Checkpoint) -> bool:
    """diffusers' adapter, whose settings are in the file's metadata."""
    is_named = (checkpoint.weight_file or PurePath(checkpoint.path).name) in LORA_FILES
    return is_named and not checkpoint.config and any("lora" in name for name in checkpoint.weights)


def _file_kind(checkpoint: Checkpoint) -> tuple[str, str]:
    """The names of the safetensors file and of the torch file."""
    if is_lora_file(checkpoint):
        return LORA_FILES
    if is_diffusers(checkpoint.config) or stem_of(checkpoint.weight_file or "") == stem_of(DIFFUSERS_FILES[0]):
        return DIFFUSERS_FILES
    return ADAPTER_FILES if is_adapter(checkpoint) else SINGLE_FILES


def is_adapter(checkpoint: Checkpoint) -> bool:
    """PEFT's adapter weights, which have their own file name and no model config."""
    return ADAPTER_CONFIG in checkpoint.files and all(name.startswith("base_model.") for name in checkpoint.weights)


def model_config(checkpoint: Checkpoint, report: Report) -> dict[str, Any]:
    """The config to write. With no facts at all there is none, since even the model's type would be a guess."""
    if is_diffusers(checkpoint.config):
        return checkpoint.config
    config = portable_config(complete_config(checkpoint, report), report) if checkpoint.config else {}
    stored, config = config, with_own_class(config, checkpoint.shapes())
    if config != stored:
        own, wrapper = (shorten(each["architectures"]) for each in (config, stored))
        report.add("note", f"the config now names the model's class {own}, and not its wrapper {wrapper}")
    tied = {**config, "tie_word_embeddings": True}
    if checkpoint.optimizers and hides_untied_head(config):
        return tied
    shared = implied_ties(tied, checkpoint.weights).items() & checkpoint.ties.items() if config else set()
    if shared <= implied_ties(config, checkpoint.weights).items():
        return config
    if "tie_word_embeddings" not in config:
        return tied
    if checkpoint.optimizers:
        raise RefusedError(
            f"tie_word_embeddings is false, but {shorten(dict(shared))} was trained as one with the embedding",
            remedy="Pass --assume tie_word_embeddings=true to resume, or --weights-only for an untied copy.",
        )
    return config


def companion_files(
    checkpoint: Checkpoint, request: WriteRequest, config: dict[str, Any] | None = None
) -> list[OutputFile]:
    files = [OutputFile(name, [data]) for name, data in checkpoint.files.items() if name != "config.json"]
    if config := config or model_config(checkpoint, request.report):
        files.append(json_file("config.json", config, sort_keys=True))
    return files


def weight_files(checkpoint: Checkpoint, request: WriteRequest, *, is_part: bool = False) -> list[OutputFile]:
    """One file, or shards and then their index."""
    if checkpoint.parts and not checkpoint.weights:
        return []
    as_torch, kind = wants_torch_files(request), _file_kind(checkpoint)
    metadata = checkpoint.native.get("safetensors") if kind == LORA_FILES else None
    if metadata and as_torch:
        request.report.lose("a .bin file has no place for the adapter's alpha", "Leave out --weight-files.")
    restored = implied_ties(model_config(checkpoint, request.report), checkpoint.weights)
    # safetensors cannot tie: a name that transformers ties by itself is left out, and any other is a copy.
    aliases = {alias: owner for alias, owner in checkpoint.ties.items() if as_torch or restored.get(alias) != owner}
    if aliases and not as_torch:
        request.report.add(
            "note", f"tied tensors that the config does not tie are written as copies: {shorten(aliases)}"
        )
    limit = parse_size(request.options.get("max_shard_size", _DEFAULT_SHARD_SIZE))
    # The loaders of adapters and of sentence-transformers' own modules read no index.
    is_module = "model_type" not in checkpoint.config and (is_part or MODULE_LIST in checkpoint.files)
    is_one_file = kind in (ADAPTER_FILES, LORA_FILES) or (kind == SINGLE_FILES and is_module)
    shards = _shards(checkpoint.weights, sys.maxsize if is_one_file else limit)
    for alias, owner in aliases.items():
        next(shard for shard in shards if owner in shard)[alias] = checkpoint.weights[owner]

    variant = "".join((checkpoint.weight_file or "").split(".")[1:-1])
    single = with_variant(kind[as_torch], variant)
    stem, _, extension = single.rpartition(".")
    names = [f"{stem}-{number + 1:05d}-of-{len(shards):05d}.{extension}" for number in range(len(shards))]
    if as_torch:
        from ..torch.container import save

        contents = [save(Ordered(shard), request) for shard in shards]
    else:
        contents = [safetensors.save(shard, metadata) for shard in shards]
    if len(shards) == 1:
        return [OutputFile(single, contents[0])]
    weights = checkpoint.weights.values()
    index = {
        "metadata": {"total_parameters": sum(t.numel for t in weights), "total_size": sum(t.nbytes for t in weights)},
        "weight_map": {name: file for file, shard in zip(names, shards, strict=True) for name in shard},
    }
    return [
        *map(OutputFile, names, contents),
        json_file(index_names(kind[as_torch], variant)[0], index, sort_keys=True),
    ]


def _shards(weights: dict[str, Tensor], limit: int) -> list[dict[str, Tensor]]:
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in weights.items():
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards
