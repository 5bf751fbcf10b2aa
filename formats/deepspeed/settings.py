"""A run's DeepSpeed config and loss scaler: what they mean for the files, and how they change with the layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.adapter import DType, Global, Instance, Report, dtypes, expect

SUB_GROUP_SIZE = 1_000_000_000
DATA_FIRST = "use_data_before_expert_parallelism"
"""The setting that makes the ranks that share an expert adjacent."""
_SCALERS = "deepspeed.runtime.fp16.loss_scaler"
_DYNAMIC_SCALER = {
    "cur_scale": 65536.0,
    "dynamic": True,
    "cur_iter": 0,
    "last_overflow_iter": -1,
    "scale_factor": 2.0,
    "scale_window": 1000,
    "min_scale": 1,
    "delayed_shift": 2,
    "cur_hysteresis": 2,
    "consecutive_hysteresis": False,
    "raise_error_at_min_scale": True,
    "dtype": Global("torch", "float16"),
}
_SCALER_SETTINGS = {"loss_scale_window": "scale_window", "min_loss_scale": "min_scale", "hysteresis": "delayed_shift"}
SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "scale_factor", "scale_window", "cur_hysteresis")
"""What stage 0 keeps of a loss scaler, as plain keys."""

Config = Mapping[str, Any]


def setting(config: Any, *path: str) -> Any:
    """A nested config value, or None if it is absent or "auto"."""
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return None if config == "auto" else config


def zero_setting(config: Config, *path: str) -> Any:
    return setting(config, "zero_optimization", *path)


def precision_of(config: Config) -> DType:
    if setting(config, "fp16", "enabled"):
        return dtypes.FLOAT16
    is_bf16 = setting(config, "bf16", "enabled") or setting(config, "bfloat16", "enabled")
    return dtypes.BFLOAT16 if is_bf16 else dtypes.FLOAT32


def uses_bf16_optimizer(config: Config, stage: int) -> bool:
    """BF16_Optimizer partitions like stage 1, but never reorders or aligns."""
    accumulates_in_fp32 = setting(config, "data_types", "grad_accum_dtype") == "fp32"
    offloads = zero_setting(config, "offload_optimizer", "device") == "cpu"
    at_stage_1 = stage == 1 and accumulates_in_fp32 and not offloads
    return precision_of(config) == dtypes.BFLOAT16 and (stage == 0 or at_stage_1)


def is_enabled(config: Config, stage: int, how: str) -> bool:
    """Whether `round_robin_gradients` or `parameter_alignment` is in effect."""
    return bool(zero_setting(config, how)) and stage in (1, 2) and not uses_bf16_optimizer(config, stage)


def batch_size(config: Config, ranks: int) -> int | None:
    whole, micro = setting(config, "train_batch_size"), setting(config, "train_micro_batch_size_per_gpu")
    if type(whole) is int:
        return whole
    steps = setting(config, "gradient_accumulation_steps") or 1
    return micro * steps * ranks if type(micro) is type(steps) is int else None


def for_layout(config: Config, stage: int, precision: DType) -> dict[str, Any]:
    """The config of the run that would have written this stage and precision."""
    zero = setting(config, "zero_optimization")
    changed = {**config, "zero_optimization": {**(zero if isinstance(zero, dict) else {}), "stage": stage}}
    if precision_of(config) != precision:
        changed.pop("bfloat16", None)
        for key, dtype in ("fp16", dtypes.FLOAT16), ("bf16", dtypes.BFLOAT16):
            section = expect(setting(config, key) or {}, dict, f"the DeepSpeed config's {key}")
            changed[key] = {**section, "enabled": precision == dtype}
    return changed


def for_batch(config: Config, batch: int, ranks: int, report: Report) -> dict[str, Any]:
    """The config that makes the same global batch from another number of ranks."""
    if batch % ranks:
        report.add("note", f"the global batch of {batch} does not divide among {ranks} ranks, so it will change")
    share = max(batch // ranks, 1)
    steps, micro = (setting(config, key) for key in ("gradient_accumulation_steps", "train_micro_batch_size_per_gpu"))
    if type(steps) is not int or steps < 1 or share % steps:
        steps = share // micro if type(micro) is int and micro > 0 and not share % micro else 1
    if not batch % ranks:
        report.add(
            "note",
            f"to keep the global batch of {batch}, resume with train_micro_batch_size_per_gpu={share // steps} and "
            f"gradient_accumulation_steps={steps}",
        )
    return {
        **config,
        "train_batch_size": share * ranks,
        "train_micro_batch_size_per_gpu": share // steps,
        "gradient_accumulation_steps": steps,
    }


def schedule_of(config: Config, scheduler: Any) -> dict[str, Any] | None:
    """DeepSpeed's own warm-up schedules, in the terms of `Optimizer.rule`."""
    shape = {"WarmupLR": "constant", "WarmupDecayLR": "linear"}.get(str(setting(config, "scheduler", "type")))
    given = setting(config, "scheduler", "params") or {}
    values = {"warmup_min_lr": 0.0, "warmup_num_steps": 1000, **given}
    needed = ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", *(["total_num_steps"] if shape == "linear" else [])]
    if shape is None or not all(isinstance(values.get(key), int | float) for key in needed):
        return None
    decay = {"end": values["total_num_steps"], "floor": values["warmup_min_lr"]} if shape == "linear" else {}
    return {
        "shape": shape,
        "peak": values["warmup_max_lr"],
        "start": values["warmup_min_lr"],
        "warmup": max(values["warmup_num_steps"], 2),
        "warmup_shape": values.get("warmup_type", "log"),
        "position": max(setting(scheduler, "last_batch_iteration") or 0, 0),
        **decay,
    }


def differing_settings(param_groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """The first group's hyperparameters that another group does not share."""
    first = param_groups[0]
    return [key for key in first if key != "params" and any(group.get(key) != first[key] for group in param_groups)]


def read_scaler(tree: Mapping[str, Any]) -> dict[str, Any] | None:
    """The loss scaler's fields, from the object of stages 1 to 3 or the plain keys of stage 0."""
    scaler = tree.get("loss_scaler")
    fields = scaler.state if isinstance(scaler, Instance) else {key: tree[key] for key in SCALER_FIELDS if key in tree}
    if not isinstance(fields, dict) or "cur_scale" not in fields:
        return None
    return {"dynamic": bool(tree.get("dynamic_loss_scale")), **fields}


def dynamic_scaler(config: Config, fields: Mapping[str, Any]) -> dict[str, Any]:
    """A dynamic scaler with these fields, and the config's or DeepSpeed's defaults for the rest."""
    given = {field: setting(config, "fp16", key) for key, field in _SCALER_SETTINGS.items()}
    if type(power := setting(config, "fp16", "initial_scale_power")) is int and 0 <= power < 128:
        given["cur_scale"] = 2**power
    return {**_DYNAMIC_SCALER, **{field: value for field, value in given.items() if value is not None}, **fields}


def scaler_entries(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The loss scaler as stages 1 to 3 store it."""
    kind = Global(_SCALERS, "DynamicLossScaler" if fields["dynamic"] else "LossScaler")
    scaler = Instance(kind, state=dict(fields), how="new")
    return {"loss_scaler": scaler, "dynamic_loss_scale": fields["dynamic"], "overflow": False}
