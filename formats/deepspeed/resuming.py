"""What a script must tell DeepSpeed to resume a checkpoint."""

from __future__ import annotations

from typing import Any

from ckpttool.adapter import Checkpoint, Location, NativeLoader, UnsupportedError, dtypes

from ..codecs.model_folder import ADAPTER_CONFIG
from . import folders
from .settings import setting, zero_setting

_LAYOUT_SETTINGS = ("sub_group_size", "round_robin_gradients", "parameter_alignment", "elastic_checkpoint")
"""Only these are taken from the stored config, which may also name paths to write to and code to run."""
_BUCKET = 1 << 22


def loader_for(checkpoint: Checkpoint, path: Location, universal: bool) -> NativeLoader:
    native, layout = checkpoint.native.get(folders.NATIVE), checkpoint.layout
    is_tag = not folders.is_trainer_folder(path)
    if native is None or "experts" in native or path.matches(folders.LAYER_FILE) or (layout.pp or 1) > 1:
        raise UnsupportedError("--native cannot build a DeepSpeed pipeline, MoE or reward model", file=path)
    stored, stage = native["config"], layout.zero or 0
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": _BUCKET, "allgather_bucket_size": _BUCKET}
    zero |= {key: value for key in _LAYOUT_SETTINGS if isinstance(value := zero_setting(stored, key), int | float)}
    types = {weight.dtype for weight in checkpoint.weights.values()}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": zero | ({"elastic_checkpoint": True} if native["elastic"] else {}),
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": dtypes.BFLOAT16 in types},
        "fp16": {"enabled": dtypes.FLOAT16 in types},
        "checkpoint": {"load_universal": universal},
    }
    if dtypes.FLOAT16 in types and native["scaler"] and not native["scaler"]["dynamic"]:
        config["fp16"] = {"enabled": True, "loss_scale": native["scaler"]["cur_scale"]}
    if setting(stored, "data_types", "grad_accum_dtype") == "fp32" and not zero_setting(stored, "offload_optimizer"):
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if (layout.tp or 1) > 1:
        config["tensor_parallel"] = {"autotp_size": layout.tp}
    settings = {
        "config": config,
        "fused": bool(native.get("fused")),
        "adapter": ADAPTER_CONFIG in checkpoint.files,
        "is_tag": is_tag,
        "step": checkpoint.trainer.step,
    }
    return NativeLoader(f"{__package__}.native", "DeepSpeed's load_checkpoint", layout, ("deepspeed",), settings)
