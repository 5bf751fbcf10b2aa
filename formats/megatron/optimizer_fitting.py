"""Converting any checkpoint's optimizer into the one that Megatron builds for its model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    MOMENTS,
    WEIGHTS_ONLY,
    Checkpoint,
    Group,
    Optimizer,
    RefusedError,
    Report,
    Tensor,
    WriteRequest,
    adam_step,
    cast,
    complete_groups,
    dtypes,
    full,
    has_shape_of,
    in_torch_terms,
    merge_optimizers,
    pluralize,
    require_names,
    shorten,
    zeros,
)

from ..codecs.pickles.numpy_values import count, number
from ..torch.optimizers import require_bias_correction
from .groups import GROUP_SETTINGS, Role, role_of_parameter, setting_of
from .names import ENGINE, Dialect, parse
from .rules import NATIVE, OPTIMIZER_UNMATCHED
from .schedule import RULE_ARGS


def with_megatron_optimizer(
    checkpoint: Checkpoint, args: dict[str, Any], dialect: Dialect, request: WriteRequest
) -> Checkpoint:
    """At most one optimizer, with a group for each role and exactly the slots that Megatron loads."""
    report, was_zero = request.report, args.get("use_distributed_optimizer")
    zero = bool(was_zero if request.layout.zero is None else request.layout.zero)
    require_names(checkpoint, "to put its state in Megatron's order")
    source = _single_optimizer(checkpoint, report)
    args["no_save_optim"] = None if source else True
    if source is None:
        return replace(checkpoint, optimizers=[])
    for finding in checkpoint.findings:
        if finding.code == OPTIMIZER_UNMATCHED.code:
            report.lose(f"{finding.message}, so its groups and their settings cannot be kept", WEIGHTS_ONLY)
    if checkpoint.native.get(NATIVE, {}).get("remainders"):
        report.lose(
            "its precision-aware optimizer stores master weights as remainders, and only whole ones can be written",
            "The result resumes only without --use-precision-aware-optimizer.",
        )
        args["use_precision_aware_optimizer"] = False
    adam = source.kind != "sgd"
    if zero and not adam:
        raise RefusedError("Megatron's distributed optimizer is only for Adam", remedy="Pass --zero 0.")
    if request.layout.zero in (2, 3):
        report.add("note", "Megatron's distributed optimizer shards as ZeRO stage 1 does")
    args.update(use_distributed_optimizer=zero, optimizer="adam" if adam else "sgd")
    if args.get("overlap_param_gather_with_optimizer_step"):
        args["overlap_param_gather_with_optimizer_step"] = False
    args.update({arg: source.rule[rule] for rule, arg in RULE_ARGS.items() if rule in source.rule})

    parameters = {name: tensor for name, tensor in checkpoint.weights.items() if parse(name).is_parameter}
    is_own = bool(source.groups) and all("wd_mult" in group.settings for group in source.groups)
    step = adam_step(source, checkpoint.trainer.step if adam else checkpoint.trainer.step or 0, "Megatron")
    if len(steps := _steps(source)) > 1:
        report.lose(
            f"its parameters are at steps {shorten(sorted(steps))}, but Megatron's all get {step}", WEIGHTS_ONLY
        )
    groups = _groups(checkpoint, source, parameters, args, is_own, report)
    state = _state(source, parameters, zero, report)
    if adam:
        # torch's Adam reads its step from each parameter. The fused ones read it from the group, and Transformer
        # Engine's refuses it anywhere else.
        is_torch = "amsgrad" in groups[0].settings
        had_steps = any("step" in slots for slots in source.state.values())
        may_be_torch = dialect.implementation != ENGINE
        per_parameter = not zero and (is_torch or (had_steps if is_own and not was_zero else may_be_torch))
        if per_parameter:
            for slots in state.values():
                slots["step"] = full(dtypes.FLOAT32, (), step)
        for group in groups:
            group.settings.pop("step", None)
            group.settings.update({"step": step} if zero or not is_torch else {})
    return replace(checkpoint, optimizers=[replace(source, groups=groups, state=state, step=step)])


def _steps(optimizer: Optimizer) -> set[int]:
    """The distinct steps. A step tensor that many parameters share is read only once."""
    stored = {id(slots["step"]): slots["step"] for slots in optimizer.state.values() if "step" in slots}
    return {step for step in map(count, stored.values()) if step is not None}


def _single_optimizer(checkpoint: Checkpoint, report: Report) -> Optimizer | None:
    # Before its first step an optimizer has nothing to resume, but plain SGD never has any state.
    optimizers = [o for o in checkpoint.optimizers if o.state or (o.kind == "sgd" and checkpoint.trainer.step)]
    if not optimizers:
        return None
    first = optimizers[0]
    kind = first.presumed_kind()
    if kind not in ("adam", "adamw", "sgd"):
        report.lose(f"Megatron has Adam and SGD, but not {first.kind or 'an unknown optimizer'}", WEIGHTS_ONLY)
        return None
    if (merged := merge_optimizers(optimizers)) is None:
        report.lose(f"Megatron has one optimizer, and these {len(optimizers)} cannot be joined", WEIGHTS_ONLY)
        return None
    if kind == "adam" and any(group.settings.get("weight_decay") for group in merged.groups):
        report.lose("the source adds weight decay to the gradient, but Megatron's Adam decouples it")
    merged = replace(merged, kind=kind)
    return in_torch_terms(merged, report) if first.rule.keys() & {"momentum_scale", "eps_before_correction"} else merged


def _groups(
    checkpoint: Checkpoint,
    source: Optimizer,
    parameters: Mapping[str, Tensor],
    args: dict[str, Any],
    is_own: bool,
    report: Report,
) -> list[Group]:
    members: dict[Role, list[str]] = defaultdict(list)
    for name, tensor in parameters.items():
        members[role_of_parameter(name, tensor, args)].append(name)
    given = source.settings_of()
    found = {role: next((given[name] for name in names if name in given), {}) for role, names in members.items()}
    if is_own and all(found.values()):
        settings = {role: dict(found[role]) for role in members}
    else:
        for group in source.groups:
            require_bias_correction(group.settings, "Megatron", report)
            if group.settings.get("maximize"):
                report.lose("the source's optimizer maximizes its objective, and Megatron's minimizes it")
        shared = _shared_settings(checkpoint, source, found[Role.DECAYED], args)
        settings = {role: _settings(shared, role) for role in members}
    changed = [
        f"{key} of {name}"
        for role, names in members.items()
        for name in names
        for key in GROUP_SETTINGS
        if setting_of(given.get(name, {}), key) not in (None, setting_of(settings[role], key))
    ]
    if changed:
        message = f"Megatron would change the {shorten(changed)}: it has one set of settings, and decays only matrices"
        report.lose(message, WEIGHTS_ONLY)
    return [Group(members[role], settings[role]) for role in sorted(members)]


def _shared_settings(
    checkpoint: Checkpoint, source: Optimizer, given: dict[str, Any], args: dict[str, Any]
) -> dict[str, Any]:
    one_group = replace(source, groups=[Group(list(source.state), given)])
    given = complete_groups(one_group, checkpoint.trainer.learning_rate, "Megatron")[0].settings
    shared: dict[str, Any] = {key: float(number(given[key])) for key in ("lr", "weight_decay")}
    args.update(shared)
    shared |= {key: given[key] for key in ("changed_betas", "extra_samples") if key in given}
    if source.kind == "sgd":
        args["sgd_momentum"] = momentum = float(number(given["momentum"]))
        return {**shared, "momentum": momentum, **{key: given.get(key, 0) for key in ("dampening", "nesterov")}}
    first, second, eps = (float(number(value)) for value in (*given["betas"], given["eps"]))
    args.update(adam_beta1=first, adam_beta2=second, adam_eps=eps)
    return {**shared, "betas": (first, second), "eps": eps, "bias_correction": True, "decoupled_weight_decay": True}


def _settings(shared: Mapping[str, Any], role: Role) -> dict[str, Any]:
    """With no `max_lr` or `min_lr`, which would override those of the run's scheduler."""
    decays = float(role != Role.NOT_DECAYED)
    identity = {"is_expert_parallel": False, "wd_mult": decays, "lr_mult": 1.0, "is_decoupled_lr": False}
    return {
        **identity,
        "default_config": role != Role.OWN_RATE,
        **shared,
        "weight_decay": shared["weight_decay"] * decays,
    }


def _state(
    source: Optimizer, parameters: Mapping[str, Tensor], zero: bool, report: Report
) -> dict[str, dict[str, Any]]:
    stored = {slot for slots in source.state.values() for slot, value in slots.items() if value is not None}
    kept = MOMENTS if source.kind != "sgd" else [slot for slot in stored if slot == "momentum_buffer"]
    if others := sorted(stored - {*kept, "master", "step"}):
        report.lose(f"Megatron's optimizer has no place for {shorten(others)}", WEIGHTS_ONLY)
    state: dict[str, dict[str, Any]] = {}
    fresh, rebuilt = [], []
    for name, weight in parameters.items():
        slots = {slot: value for slot, value in source.state.get(name, {}).items() if has_shape_of(value, weight)}
        if not slots.keys() >= {*kept}:
            fresh.append(name)
        state[name] = {slot: slots.get(slot, zeros(dtypes.FLOAT32, weight.shape)) for slot in kept}
        if zero or weight.dtype != dtypes.FLOAT32:
            state[name]["master"] = slots.get("master", weight)
            if state[name]["master"].dtype != dtypes.FLOAT32:
                rebuilt.append(name)
        state[name] = {slot: cast(value, dtypes.FLOAT32, name) for slot, value in state[name].items()}
    if fresh:
        report.lose(
            f"{shorten(fresh)} has no optimizer state, but Megatron trains it, starting from zeros", WEIGHTS_ONLY
        )
    if rebuilt:
        report.add("made up", f"fp32 masters for {pluralize(len(rebuilt), 'weight')}, from their rounded values")
    return state
