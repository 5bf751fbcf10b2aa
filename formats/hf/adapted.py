"""Writing a whole PEFT model as its base and its adapter."""

from __future__ import annotations

import re
from dataclasses import replace

from ckpttool.adapter import Checkpoint, Location, OutputFile, Segment, WriteRequest, drop_weights, rename_weights
from ckpttool.architectures import saved_adapter_name, with_saved_names

from ..codecs.model_folder import ADAPTER_CONFIG, ADAPTER_FILES
from ..safetensors import container as safetensors

ADAPTER_FOLDER = "lora_adapter"
_LORA = re.compile(r"\.lora_[AB]\.default\.weight$")
_PREFIX = "base_model.model."


def holds_base(checkpoint: Checkpoint) -> bool:
    """Whether it is a base model with a plain LoRA adapter inside, and the configs of both."""
    names = checkpoint.with_aliases()
    own = [name for name in names if re.search(r"\.(lora_|modules_to_save|original_module)", name)]
    has_configs = ADAPTER_CONFIG in checkpoint.files and "model_type" in checkpoint.config
    is_whole = all(_LORA.search(name) and _LORA.sub(".base_layer.weight", name) in names for name in own)
    return has_configs and bool(own) and is_whole and all(name.startswith(_PREFIX) for name in names)


def is_own_adapter(folder: Location) -> bool:
    """Whether it is the sub-folder that `split_adapter` writes, with nothing else in it."""
    own = {ADAPTER_CONFIG, ADAPTER_FILES[0]}
    return folder.name == ADAPTER_FOLDER and set(folder.names()) == own and own <= set(folder.parent.names())


def split_adapter(checkpoint: Checkpoint, request: WriteRequest) -> tuple[Checkpoint, list[OutputFile]]:
    """Servers take the adapter as a folder. transformers applies only one beside the base, so it is there too."""
    adapter = {name: tensor for name, tensor in checkpoint.weights.items() if _LORA.search(name)}
    base = drop_weights(checkpoint, adapter)
    base = rename_weights(base, lambda name: name.removeprefix(_PREFIX).replace(".base_layer.", "."))
    files = dict(checkpoint.files)
    contents: dict[str, list[Segment]] = {
        ADAPTER_CONFIG: [files.pop(ADAPTER_CONFIG)],
        ADAPTER_FILES[0]: safetensors.save({saved_adapter_name(name): tensor for name, tensor in adapter.items()}),
    }
    request.report.add(
        "note",
        "the model's weights are the untrained base. transformers applies the adapter if PEFT is installed; give "
        f"any other loader {ADAPTER_FOLDER}/ too, or write one model with --merge-lora",
    )
    written = [OutputFile(top + name, data) for top in (f"{ADAPTER_FOLDER}/", "") for name, data in contents.items()]
    return with_saved_names(replace(base, files=files)), written
