"""The run that will resume from what is written: its layout, precision, config, optimizer and loss scaler."""

from __future__ import annotations

from collections import Counter
from copy import copy
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    ADAMS,
    Checkpoint,
    DamagedError,
    DType,
    Group,
    Optimizer,
    RefusedError,
    Tensor,
    UsageError,
    WriteRequest,
    drop_weights,
    dtypes,
    locate,
    rename_weights,
    require_names,
    shorten,
    with_extra_steps,
)
from ckpttool.architectures import live_adapter_names, weight_kinds

from ..codecs.model_folder import ADAPTER_CONFIG
from ..codecs.spellings import stored_names
from ..torch.naming import matching_weights
from . import settings
from .expert_names import NUMBERED
from .folders import NATIVE, TRAINER
from .layer_names import prefix_of
from .optimizer_fitting import for_deepspeed
from .partitions import round_robin, undo_round_robin

_VERSION = "0.20.3"
"""The DeepSpeed version to write when the source is another format."""
_PRECISIONS = (dtypes.FLOAT32, dtypes.BFLOAT16, dtypes.FLOAT16)


class Target:
    def __init__(self, checkpoint: Checkpoint, request: WriteRequest, universal: bool) -> None:
        self.request, self.universal = request, universal
        self.native: dict[str, Any] = checkpoint.native.get(NATIVE) or {}
        checkpoint = drop_weights(checkpoint, checkpoint.weights.keys() & self.native.get("adapter_only", ()))
        wrapped = stored_names(self.native.get("wrapped") or {}, checkpoint)
        if wrapped.keys() >= checkpoint.with_aliases().keys() and not request.unwrap:
            checkpoint = rename_weights(checkpoint, wrapped.__getitem__)
        is_saved_adapter = not self.native and ADAPTER_CONFIG in checkpoint.files
        if is_saved_adapter:
            checkpoint = _trained_part_in_memory(checkpoint, request)
        self.lacks_frozen = is_saved_adapter or bool(self.native.get("frozen_excluded"))
        self.checkpoint, self.step = checkpoint, checkpoint.trainer.step or 0
        given = _given_config(request)
        self.config_is_known = bool(given or (self.native.get("config") and not self.native.get("lacks_config")))
        self.is_pipeline = "pipeline" in self.native and self._has_pipeline_names()
        self.ranks = request.layout.dp or checkpoint.layout.dp or 1
        self.stages = request.layout.pp or (checkpoint.layout.pp if self.is_pipeline else None) or 1
        self.tensor_ranks = self._degree("tp", "autotp", settings.setting(given, "tensor_parallel", "autotp_size"))
        self.expert_ranks = self._degree("ep", "experts", settings.setting(given, "expert_parallel", "autoep_size"))
        self.stage = self._stage(given)
        self.optimizer = self._optimizer()
        self.precision = self._precision()
        self.config = self._config(given)
        self.scaler = self._scaler(given)
        clients = self.native.get("clients") or [{}]
        self.version: str = clients[0].get("ds_version") or _VERSION
        self.is_elastic = bool(self.native.get("elastic")) and bool(self.optimizer.groups)
        # Older releases partition bf16 training even at stage 0.
        was_sharded = self.native.get("sharded") and checkpoint.layout.zero == 0 and self.precision == dtypes.BFLOAT16
        self.is_sharded = bool(self.optimizer.groups) and bool(self.stage or was_sharded)
        self._require_supported()
        if self.native.get("round_robin_unknown") and self.native.get("sharded") and checkpoint.layout.zero in (1, 2):
            self._resolve_round_robin(given)

    @property
    def is_adam(self) -> bool:
        return self.optimizer.kind in ADAMS

    @property
    def trained(self) -> set[str]:
        return set(self.optimizer.params)

    def holding(self, weights: dict[str, Tensor], optimizer: Optimizer) -> Target:
        """The same run, as seen by a rank that holds only part of the model."""
        part = copy(self)
        ties = {alias: owner for alias, owner in self.checkpoint.ties.items() if owner in weights}
        part.checkpoint, part.optimizer = replace(self.checkpoint, weights=weights, ties=ties), optimizer
        return part

    def buffers(self) -> set[str]:
        """The weights that are not parameters. Any other weight outside the optimizer is frozen."""
        checkpoint, options = self.checkpoint, self.request.options
        weights, recorded = checkpoint.weights, set(self.native.get("buffers") or ())
        if self.native and recorded <= checkpoint.with_aliases().keys():
            return {name for name in weights if name in recorded or name.endswith("_extra_state")} - self.trained
        kinds = weight_kinds(replace(checkpoint, optimizers=[self.optimizer]))
        found = {name for name, t in weights.items() if kinds[name] == "buffer" or not t.dtype.is_float}
        found |= (recorded & weights.keys()) | matching_weights(checkpoint, options, "buffers")
        unclear = [name for name, kind in kinds.items() if kind == "untrained" and name not in found]
        frozen = matching_weights(checkpoint, options, "frozen") if unclear else set()
        # Below stage 3 the module holds both kinds whole.
        if self.stage == 3 and not self.native and (unclear := [name for name in unclear if name not in frozen]):
            raise RefusedError(
                f"ZeRO stage 3 stores buffers and frozen parameters differently, and nothing shows which "
                f"{shorten(unclear, 2)} is",
                remedy="Pass --config with the model's config.json, or name them with --buffers or --frozen.",
            )
        return found - self.trained

    def _has_pipeline_names(self) -> bool:
        known = {prefix for _, prefix in self.native["pipeline"]["files"]}
        return all(prefix in known if known else prefix for prefix in map(prefix_of, self.checkpoint.weights))

    def _degree(self, axis: str, key: str, configured: Any) -> int:
        asked = getattr(self.request.layout, axis)
        kept = getattr(self.checkpoint.layout, axis) if key in self.native else None
        if configured and (type(configured) is not int or configured != (asked or configured)):
            message = f"--ds-config is for {axis} {configured}, not {asked}"
            raise UsageError(message, remedy=f"Pass --{axis} {configured}.")
        return int(asked or configured or kept or 1)

    def _stage(self, given: dict[str, Any]) -> int:
        asked, configured = self.request.layout.zero, settings.zero_setting(given, "stage")
        if None not in (asked, configured) and asked != configured:
            raise UsageError(
                f"--ds-config is for ZeRO stage {configured}, not {asked}", remedy=f"Pass --zero {configured}."
            )
        stage = next((n for n in (asked, configured, self.checkpoint.layout.zero) if n is not None), None)
        if not any(optimizer.groups or optimizer.state for optimizer in self.checkpoint.optimizers):
            if self.universal or asked == 3:
                what = "a universal checkpoint" if self.universal else "ZeRO stage 3"
                message = f"{what} keeps its weights with the optimizer's state, and there is no optimizer"
                raise RefusedError(
                    message,
                    remedy="Pass --to deepspeed --zero 0, or export the model with `ckpttool convert SRC DST --to hf`.",
                )
            self.request.report.add("note", "there is no optimizer: load with load_module_only=True, at stage 0 to 2")
            return 0
        if stage is None or (self.universal and not stage):
            stage = 1 if self.is_pipeline else 2
            self.request.report.add(
                "assumed",
                "the run will resume at ZeRO stage 1 or 2, which read the same files; --zero chooses another stage",
            )
        return int(stage)

    def _optimizer(self) -> Optimizer:
        checkpoint, report = self.checkpoint, self.request.report
        if len(checkpoint.optimizers) > 1:
            report.lose(
                f"a DeepSpeed engine has one optimizer, so only the first of {len(checkpoint.optimizers)} is kept"
            )
        optimizer = checkpoint.optimizers[0] if checkpoint.optimizers else Optimizer()
        # DeepSpeed's own wrappers may be one step ahead, which a reader expects.
        if optimizer.rule.get("extra_steps") != 1 or any("extra_steps" in own for _, own in optimizer.groups):
            optimizer = with_extra_steps(optimizer)
        if self.native or not (optimizer.groups or optimizer.state):
            # DeepSpeed removes empty groups, but at stage 3 not those that hold only frozen parameters.
            keeps_empty = self.stage == checkpoint.layout.zero == 3 or self.is_pipeline
            return replace(optimizer, groups=[group for group in optimizer.groups if group.params or keeps_empty])
        return for_deepspeed(optimizer, checkpoint, self.stage, self.request)

    def _precision(self) -> DType:
        weights, sizes = self.checkpoint.weights, Counter[DType]()
        trained = [weights[name] for name in self.optimizer.params if name in weights]
        for tensor in trained or [tensor for tensor in weights.values() if tensor.dtype in _PRECISIONS]:
            sizes[tensor.dtype] += tensor.numel
        if odd := [dtype for dtype in sizes if dtype not in _PRECISIONS]:
            raise RefusedError(f"DeepSpeed does not train {odd[0]} weights", remedy="Pass --dtype fp32, bf16 or fp16.")
        return max(sizes, key=sizes.__getitem__, default=dtypes.FLOAT32)

    def _config(self, given: dict[str, Any]) -> dict[str, Any]:
        config = settings.for_layout(given or self.native.get("config") or {}, self.stage, self.precision)
        if len({settings.is_enabled(c, self.stage, "round_robin_gradients") for c in (given or config, config)}) > 1:
            raise RefusedError(
                f"round_robin_gradients gives {self.precision} files another order than the run of --ds-config has",
                remedy="Take it out of the config: BF16_Optimizer ignores it.",
            )
        batch = self.checkpoint.trainer.batch_size
        if batch and not given and (self.ranks != self.checkpoint.layout.dp or not self.native):
            config = settings.for_batch(config, batch, self.ranks, self.request.report)
        for section, key, degree in (
            ("tensor_parallel", "autotp_size", self.tensor_ranks),
            ("expert_parallel", "autoep_size", self.expert_ranks),
        ):
            if isinstance(config.get(section), dict) or (key == "autotp_size" and degree > 1):
                config[section] = {**(config.get(section) or {}), key: degree}
        if self.tensor_ranks > 1 and not given and "train_micro_batch_size_per_gpu" in config:
            # Whether this counts tensor-parallel ranks depends on the script.
            config.pop("train_batch_size", None)
        if "gradient_clipping" not in config and "max_grad_norm" in self.optimizer.rule:
            config["gradient_clipping"] = self.optimizer.rule["max_grad_norm"]
        if (clipping := settings.setting(given, "gradient_clipping")) is not None:
            self.optimizer.rule = {**self.optimizer.rule, "max_grad_norm": clipping}
        return config

    def _scaler(self, given: dict[str, Any]) -> dict[str, Any] | None:
        """The loss scaler to write. With None the resumed run keeps its own, which only stages 1 and 2 allow."""
        stored, scale = self.native.get("scaler"), self.checkpoint.trainer.loss_scale
        precision = dtypes.FLOAT16 if settings.precision_of(given) == dtypes.FLOAT16 else self.precision
        if stored and settings.precision_of(self.native["config"]) == precision:
            return settings.dynamic_scaler(self.config, stored) if stored["dynamic"] else dict(stored)
        in_fp16 = precision == dtypes.FLOAT16
        if in_fp16 and (fixed := settings.setting(given, "fp16", "loss_scale")):
            return {"cur_scale": fixed, "dynamic": False}
        # PyTorch's mixed precision scales the loss although its weights are in fp32.
        if in_fp16 or (not self.native and not given and self.precision == dtypes.FLOAT32 and scale not in (None, 1)):
            fields = settings.dynamic_scaler(self.config, {"cur_scale": scale} if scale else {})
            self.request.report.add("made up", f"a dynamic loss scaler at {fields['cur_scale']:g}, for fp16 training")
            return fields
        if stored and stored["dynamic"]:
            self.request.report.add("dropped", f"the dynamic loss scaler, which {self.precision} training does not use")
        return None if self.stage in (1, 2) else {"cur_scale": 1.0, "dynamic": False}

    def _resolve_round_robin(self, given: dict[str, Any]) -> None:
        """Take `round_robin_gradients`, which the source does not show, from --ds-config, or refuse if it matters."""
        groups, ranks = self.optimizer.groups, self.checkpoint.layout.dp or 1
        undone = [Group(undo_round_robin(group.params, ranks), group.settings) for group in groups]
        if given:
            if settings.is_enabled(given, self.checkpoint.layout.zero or 0, "round_robin_gradients"):
                self.optimizer = replace(self.optimizer, groups=undone)
            return
        new_ranks = self.ranks if self.stage in (1, 2) else 1
        if not self.universal and [round_robin(g.params, new_ranks) for g in undone] != [g.params for g in groups]:
            raise RefusedError(
                "the new order of the flat buffers depends on round_robin_gradients, and the checkpoint neither stores "
                "its config nor shows that setting",
                file=self.checkpoint.path,
                remedy="Pass the run's DeepSpeed config with --ds-config.",
            )

    def _require_supported(self) -> None:
        has_experts = "experts" in self.native
        if not has_experts and (self.expert_ranks > 1 or any(map(NUMBERED.fullmatch, self.checkpoint.weights))):
            raise RefusedError(
                "experts' files can be written only for a source that DeepSpeed's MoE layers or AutoEP saved",
                remedy=(
                    "Leave out --ep, or let DeepSpeed divide the whole model that `ckpttool convert SRC DST --to "
                    "torch` writes."
                ),
            )
        if self.tensor_ranks > 1 and (has_experts or self.is_pipeline):
            raise RefusedError("a pipeline or an MoE model cannot be written with AutoTP", remedy="Pass --tp 1.")
        if (self.tensor_ranks > 1 or has_experts) and (self.universal or self.stage == 3):
            message = "AutoTP and MoE can be written only as native files for ZeRO stages 0 to 2"
            raise RefusedError(
                message, remedy="Pass --to deepspeed --zero 1" + ("." if has_experts else ", or --tp 1.")
            )
        if self.stages > 1 and not self.is_pipeline:
            message = "only a PipelineModule's checkpoint, under its own names, can be written in several stages"
            raise RefusedError(message, remedy="Pass --pp 1.")
        if self.is_pipeline and self.stage > 1:
            raise RefusedError(f"DeepSpeed's pipelines do not run at ZeRO stage {self.stage}", remedy="Pass --zero 1.")
        if not self.optimizer.groups:
            return
        if self.is_pipeline and self.precision == dtypes.BFLOAT16 and not self.is_sharded:
            raise RefusedError("at stage 0 a bf16 pipeline saves only one rank's optimizer", remedy="Pass --zero 1.")
        if self.is_elastic and (self.universal or self.stage not in (1, 2)):
            message = "an elastic checkpoint does not store the optimizer's hyperparameters, which this target needs"
            raise RefusedError(message, remedy="Write --to deepspeed with --zero 1 or 2, or pass --weights-only.")
        if self.is_sharded or settings.precision_of(self.native.get("config") or {}) != self.precision:
            require_names(self.checkpoint, "to lay out DeepSpeed's buffers")


def _trained_part_in_memory(adapter: Checkpoint, request: WriteRequest) -> Checkpoint:
    """DeepSpeed loads all frozen weights or none. Those that PEFT saved stay in a Trainer folder's own copy."""
    live = rename_weights(adapter, live_adapter_names(adapter).__getitem__)
    frozen = [name for name, kind in weight_kinds(adapter).items() if kind == "frozen" and name in live.weights]
    if frozen and not (request.with_state and TRAINER in adapter.native):
        request.report.lose(f"DeepSpeed cannot hold {shorten(frozen, 2)} without the rest of the adapter's base")
    return drop_weights(live, frozen)


def _given_config(request: WriteRequest) -> dict[str, Any]:
    if "ds_config" not in request.options:
        return {}
    try:
        return locate(request.options["ds_config"]).read_json()
    except DamagedError as error:
        raise UsageError(error.message, file=error.file, remedy="--ds-config takes DeepSpeed's JSON config.") from error
