"""The config and other files beside the weights in a Hugging Face model folder. Other formats have them too."""

from __future__ import annotations

from itertools import islice

from ckpttool.adapter import Checkpoint, Location, Option, WriteRequest, expect, faults, unknown_choice
from ckpttool.architectures import LOGS, MODEL_FILES, files_in, matches

MAX_SHARD_SIZE = Option(
    "max_shard_size", "The largest weight file of a model folder, such as 5GB (default 50GB).", "SIZE"
)
WEIGHT_FILES = Option("weight_files", "The kind of weight files in a model or rank folder: safetensors or bin.", "KIND")
WEIGHT_PATTERNS = ("model.safetensors*", "model-*.safetensors", "pytorch_model.bin*", "pytorch_model-*.bin")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
DIFFUSERS_FILES = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
LORA_FILES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
DIFFUSERS_PATTERNS = ("diffusion_pytorch_model[.-]*", *LORA_FILES)
PIPELINE_INDEX, MODULE_LIST = "model_index.json", "modules.json"
_OTHER_COPIES = (
    "diffusion_flax_model*",
    *("model.*.safetensors*", "pytorch_model*", "tf_model*", "flax_model*", "rust_model.ot", "consolidated*"),
    *("*.gguf", "*.onnx*", "*.tflite", "onnx", "openvino", "coreml", "metal", "original"),
)
"""The same weights for other runtimes, which a cast or a rename would leave stale."""
_TRAINING_STATE = (
    *("optimizer*", "scheduler*.pt", "scheduler*.bin", "scaler.pt", "rng_state*", "random_states_*", "sampler*.bin"),
    *("trainer_state.json", "training_args.bin", "custom_checkpoint_*", "dl_state_dict*", "*checkpoint-*"),
    *("global_step*", "latest", "latest_universal", "zero_to_fp32.py", "zero_to_torch.py"),
)
_NOT_CARRIED = (*WEIGHT_PATTERNS, *ADAPTER_FILES, *_OTHER_COPIES, *_TRAINING_STATE, *LOGS)
_MAX_FILES = 1000


def read_companions(folder: Location, checkpoint: Checkpoint, *, only_known: bool = False) -> None:
    """Read the config, and keep every file that is neither weights nor training state: the model may need it.

    `only_known` keeps just the usual model files, for a folder that also holds another format's.
    """
    names = [name for name in folder.names() if not only_known or matches(name, (*MODEL_FILES, "*.py"))]
    names = [name for name in names if name == ".gitattributes" or not matches(name, _NOT_CARRIED)]
    if "config.json" in names:
        file = folder / "config.json"
        checkpoint.config = expect(file.read_json(), {"architectures?": list | str}, file=file)
        names.remove("config.json")
    for name in names:
        if next(islice((folder / name).files(), _MAX_FILES, None), None):
            message = f"it holds over {_MAX_FILES:,} files, which are not taken for a part of the model"
            checkpoint.findings.append(faults.LEFT_OUT.finding(message, file=folder / name, remedy="Move it away."))
        else:
            checkpoint.files |= files_in(folder, [name])


def _sub_folders(folder: Location) -> list[Location]:
    names = (name for name in folder.names() if not matches(name, (*_TRAINING_STATE, *LOGS)))
    return [folder / name for name in names if (folder / name).is_dir()]


def named_adapters(folder: Location) -> list[str]:
    """PEFT saves each adapter but `default` in a sub-folder, and a model card only at the top."""
    return [
        inner.name
        for inner in _sub_folders(folder)
        if {ADAPTER_CONFIG, *ADAPTER_FILES}.intersection(inner.names()) and "README.md" not in inner.names()
    ]


def components(folder: Location) -> list[str]:
    """The sub-folders with weights, if one is diffusers'. Its training scripts save them with no model_index.json."""
    inner = _sub_folders(folder)
    if not any(each.glob(DIFFUSERS_PATTERNS[0]) for each in inner):
        return []
    return [each.name for each in inner if any(map(each.glob, (*WEIGHT_PATTERNS, *DIFFUSERS_PATTERNS)))]


def wants_torch_files(request: WriteRequest) -> bool:
    kind = request.options.get("weight_files", "safetensors")
    if kind not in ("safetensors", "bin", "torch"):
        raise unknown_choice("kind of weight files", kind, ("safetensors", "bin"))
    return bool(kind != "safetensors")
