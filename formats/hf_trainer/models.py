"""The model of a Trainer checkpoint, in each form: a model folder, a PEFT adapter, or FSDP's full or sharded state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Location,
    Ordered,
    OutputFile,
    ReadRequest,
    Replicas,
    UnsupportedError,
    WriteRequest,
    rename_weights,
    unwrapped_names,
)
from ckpttool.architectures import LiveNames, config_ties, live_adapter_names, saved_adapter_name, tie, with_saved_names

from ..codecs.model_folder import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHT_PATTERNS, named_adapters, wants_torch_files
from ..hf.folder import read_weight_file, read_weights
from ..hf.parts import without_parts
from ..hf.writing import weight_files
from ..safetensors import container as safetensors
from ..torch.container import save
from ..torch.naming import LORA_PART
from . import FSDP_MODEL_FILE, FSDP_MODEL_FOLDER, sharded

_PER_RANK_FILE = r"(pytorch_model_fsdp|optimizer)(_\d+)?_rank\d+\.bin|rank\d+-of-\d+-.*|optimizer\.pt_.*"


def fsdp_form(folder: Location) -> str:
    return "sharded" if FSDP_MODEL_FOLDER in folder.names() else "full" if FSDP_MODEL_FILE in folder.names() else "none"


def is_adapter(checkpoint: Checkpoint) -> bool:
    """Whether the weights are those that PEFT saves, without the model around them."""
    names = checkpoint.weights
    has_peft_names = ADAPTER_CONFIG in checkpoint.files or any(map(LORA_PART.search, names))
    return has_peft_names and all(saved_adapter_name(name) == name for name in names)


def read_model(folder: Location, checkpoint: Checkpoint, request: ReadRequest) -> Checkpoint:
    """The checkpoint with the weights that a resume would load, without wrapper prefixes."""
    _refuse_unsupported(folder)
    form = fsdp_form(folder)
    if form == "sharded":
        sharded.read_weights(folder / FSDP_MODEL_FOLDER, checkpoint, request)
    elif form == "full":
        read_weight_file(folder / FSDP_MODEL_FILE, checkpoint)
    elif adapter := adapter_file(folder):
        read_weight_file(adapter, checkpoint)
    elif not checkpoint.parts or any(map(folder.glob, WEIGHT_PATTERNS)):
        read_weights(folder, checkpoint)
    plain = unwrapped_names(checkpoint.with_aliases())
    if form == "none" and (wrapped := [name for name in plain if plain[name] != name]):
        checkpoint.wrapper_prefix = checkpoint.details["wrapper prefix"] = wrapped[0].removesuffix(plain[wrapped[0]])
    has_base = any(name.endswith("base_layer.weight") and "embed" not in name and "head" not in name for name in plain)
    if form == "full" and not has_base:
        plain = {name: saved_adapter_name(new) for name, new in plain.items()}
    return rename_weights(checkpoint, plain.__getitem__)


def with_config_ties(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """safetensors leaves a tied name out, and FSDP stores a copy under it."""
    for alias, owner in config_ties(config, checkpoint.with_aliases()).items():
        if alias in checkpoint.ties or owner not in checkpoint.weights:
            continue
        if alias in checkpoint.weights:
            checkpoint = tie(checkpoint, alias, owner)
        else:
            checkpoint.ties[alias] = owner
    return checkpoint


def unexpected_files(folder: Location, unmatched: list[str]) -> list[str]:
    return without_parts(folder, unmatched)


def adapter_file(folder: Location) -> Location | None:
    """The adapter's weights, unless a model's are there to be loaded instead."""
    if any(map(folder.glob, WEIGHT_PATTERNS)):
        return None
    present = [name for name in ADAPTER_FILES if name in folder.names()]
    return folder / (present or ADAPTER_FILES)[0] if present or ADAPTER_CONFIG in folder.names() else None


def _refuse_unsupported(folder: Location) -> None:
    if per_rank := folder.matches(_PER_RANK_FILE):
        raise UnsupportedError(
            "Trainer's files for single ranks (LOCAL_STATE_DICT, use_dcp=False, XLA, SageMaker) are not read",
            file=per_rank[0][1],
            remedy="Save with FULL_STATE_DICT or SHARDED_STATE_DICT.",
        )
    is_whole_model = fsdp_form(folder) != "none" or any(map(folder.glob, WEIGHT_PATTERNS))
    if is_whole_model and (named := named_adapters(folder)):
        message = "named adapters beside FSDP's or a whole model's files are not read"
        raise UnsupportedError(message, file=folder / named[0], remedy="Open each adapter's folder for its weights.")


def add_second_copy(folder: Location, checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
    """Record the model folder beside FSDP's full state dict as a replica, so that the two are compared."""
    if not any(map(folder.glob, WEIGHT_PATTERNS)):
        return
    copy = Checkpoint(checksums=checkpoint.checksums, findings=checkpoint.findings)
    read_weights(folder, copy)
    for name, tensor in LiveNames(copy, config).to_saved(copy).weights.items():
        first = checkpoint.weights.get(name)
        if first is not None and first.dtype == tensor.dtype:
            copies = [(FSDP_MODEL_FILE, first), ("the model folder", tensor)]
            checkpoint.replicas.append(Replicas(f"model/{name}", copies))


def model_files(live: Checkpoint, form: str, request: WriteRequest) -> list[OutputFile]:
    """A resume loads by the names in memory. The second copy of FSDP's full form is for `from_pretrained`."""
    if form == "none":
        return _loadable_files(live, request)
    if form == "sharded":
        return sharded.model_files(live.with_aliases(), FSDP_MODEL_FOLDER, request)
    spell = live_adapter_names(live).__getitem__ if is_adapter(live) else str
    whole = Ordered({spell(name): tensor for name, tensor in live.with_aliases().items()})
    return [
        *_loadable_files(with_saved_names(replace(live, optimizers=[])), request),
        OutputFile(FSDP_MODEL_FILE, save(whole, request)),
    ]


def _loadable_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    if not is_adapter(checkpoint):
        return weight_files(checkpoint, request)
    if ADAPTER_CONFIG not in checkpoint.files:
        request.report.add("note", f"the source has no {ADAPTER_CONFIG}; PEFT needs one to load the adapter by itself")
    weights = checkpoint.with_aliases()
    if wants_torch_files(request):
        return [OutputFile(ADAPTER_FILES[1], save(Ordered(weights), request))]
    return [OutputFile(ADAPTER_FILES[0], safetensors.save(weights))]
