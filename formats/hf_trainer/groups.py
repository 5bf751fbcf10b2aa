"""Arranging an optimizer in Trainer's groups and order, since `load_state_dict` matches entries by position."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    ADAMS,
    KINDS,
    Checkpoint,
    Group,
    Optimizer,
    RefusedError,
    Report,
    Tensor,
    WriteRequest,
    adam_step,
    complete_groups,
    dtypes,
    full,
    require_names,
    shorten,
    torch_switches,
    with_extra_steps,
)
from ckpttool.architectures import decay_groups, parameter_order, parameter_orders

from ..codecs.pickles.numpy_values import number
from ..torch.naming import given_order
from ..torch.optimizers import require_bias_correction
from . import NATIVE

_OPTIMS = ("adamw", "sgd", "adagrad", "rmsprop")
"""The optimizers that Trainer's `optim` can name."""


def for_trainer(checkpoint: Checkpoint, optimizer: Optimizer, request: WriteRequest, *, gaudi: bool) -> Optimizer:
    """`checkpoint` has the names that the model has in memory."""
    native = checkpoint.native.get(NATIVE, {})
    groups = _saved_groups(optimizer, native.get("groups"))
    if groups is None:
        groups = _regroup(checkpoint, optimizer, request)
        optimizer = _with_step_counts(optimizer, checkpoint.trainer.step, request.report)
    elif native["gaudi"] and not gaudi:
        groups = _from_gaudi(groups, checkpoint, optimizer, request.report)
    if gaudi and not all(group.params for group in groups):
        request.report.add("dropped", "the optimizer's empty group, as optimum-habana does")
        groups = [group for group in groups if group.params]
    return with_extra_steps(replace(optimizer, groups=groups))


def _saved_groups(optimizer: Optimizer, saved: list[list[str]] | None) -> list[Group] | None:
    """The groups in the order that Trainer saved. None if a group has gained a parameter since."""
    if saved is None or len(saved) != len(optimizer.groups):
        return None
    groups = []
    for names, group in zip(saved, optimizer.groups, strict=True):
        present = set(group.params)
        if not present.issubset(names):
            return None
        groups.append(Group([name for name in names if name in present], group.settings))
    return groups


def _from_gaudi(groups: list[Group], checkpoint: Checkpoint, optimizer: Optimizer, report: Report) -> list[Group]:
    if "correct_bias" in groups[0].settings:
        report.add("assumed", "the state of Habana's FusedAdamW means the same as that of torch's AdamW")
        groups = _convert_groups(checkpoint, replace(optimizer, groups=groups), report)
    if len(groups) != 1:
        return groups
    report.add("made up", "the optimizer's empty group, which optimum-habana leaves out")
    empty = Group([], {**groups[0].settings, "weight_decay": 0.0})
    return [groups[0], empty] if decay_groups(groups[0].params)[0] else [empty, groups[0]]


def _regroup(checkpoint: Checkpoint, optimizer: Optimizer, request: WriteRequest) -> list[Group]:
    require_names(replace(checkpoint, optimizers=[optimizer]), "to put them in Trainer's order")
    report = request.report
    converted = _convert_groups(checkpoint, optimizer, report)
    settings = {checkpoint.ties.get(name, name): group.settings for group in converted for name in group.params}
    given = given_order(checkpoint, request.options)
    lists = given if len(given) > 1 else _trainer_groups(checkpoint, given, converted, report)
    placed = {name for names in lists for name in names}
    if unexpected := [
        name for name in {**settings, **optimizer.state} if checkpoint.ties.get(name, name) not in placed
    ]:
        report.lose(f"the optimizer has state for {shorten(unexpected)}, which Trainer's model has no parameter for")
    if frozen := [name for names in lists for name in names if name not in settings]:
        report.add("note", f"the optimizer leaves out {shorten(frozen)}: freeze the same parameters to resume")
    groups = []
    for names in ([name for name in names if name in settings] for names in lists):
        first = settings[names[0]] if names else {**converted[0].settings, "weight_decay": 0.0}
        if other := next((name for name in names if settings[name] != first), None):
            keys = [key for key in {**first, **settings[other]} if first.get(key) != settings[other].get(key)]
            report.lose(
                f"Trainer puts {names[0]} and {other} in one group, but their {shorten(keys)} differ; the "
                "first's is kept",
                "For an optimizer of your own, give its groups with --param-order.",
            )
        groups.append(Group(names, dict(first)))
    return groups


def _with_step_counts(optimizer: Optimizer, run_step: int | None, report: Report) -> Optimizer:
    """Add a `step` to each entry that lacks one. torch's Adam cannot load moments without it."""
    uncounted = [name for name, slots in optimizer.state.items() if "exp_avg_sq" in slots and "step" not in slots]
    if not uncounted or optimizer.presumed_kind() not in ADAMS:
        return optimizer
    step = adam_step(optimizer, run_step, "Trainer")
    if optimizer.step is None:
        report.add(
            "assumed", f"Adam has taken {step} steps, as the run has, since the source's optimizer records no count"
        )
    counted = {name: {"step": full(dtypes.FLOAT32, (), step), **optimizer.state[name]} for name in uncounted}
    return replace(optimizer, state=optimizer.state | counted, step=step)


def _trainer_groups(
    checkpoint: Checkpoint, given: list[list[str]], groups: list[Group], report: Report
) -> tuple[list[str], list[str]]:
    """Trainer's two groups in the model's order. For an unknown model, the weights and optimizer must agree on it."""
    orders = parameter_orders(checkpoint)
    if given:
        return orders[0]._replace(names=given[0]).trainer_groups() if orders else _groups_by_name(checkpoint, given[0])
    is_ambiguous = len({repr(order.trainer_groups()) for order in orders}) > 1 and not checkpoint.config.get(
        "model_type"
    )
    if is_ambiguous or not orders:
        lists = [group.params for group in groups]
        names = [name for group in lists for name in group]
        places = {name: place for place, name in enumerate(checkpoint.weights)}
        if places.keys() >= set(names):
            # Scripts sort parameters and containers sort tensors, so a sorted order proves nothing.
            is_sorted = all(group == sorted(group) for group in lists)
            agree = all(group == sorted(group, key=places.__getitem__) for group in lists)
            is_informative = not is_sorted or (agree and list(places) != sorted(places))
            if is_informative and tuple(lists) == decay_groups(names):
                report.add(
                    "assumed",
                    "the source's two parameter groups, with and without weight decay, list their parameters in "
                    "Trainer's order",
                )
                return decay_groups(names)
            if is_informative and agree:
                report.add("note", "the parameters are in the order that the stored weights and the optimizer share")
                return _groups_by_name(checkpoint, sorted(names, key=places.__getitem__))
    return parameter_order(checkpoint).trainer_groups()


def _groups_by_name(checkpoint: Checkpoint, names: list[str]) -> tuple[list[str], list[str]]:
    """Split by name, or refuse: Trainer also exempts every `nn.LayerNorm` from decay, which names do not show."""
    decayed, not_decayed = decay_groups(names)
    weights = checkpoint.with_aliases()
    vectors = [name for name in decayed if name.endswith(".weight") and name in weights and weights[name].ndim == 1]
    if unclear := [name for name in vectors if name.removesuffix("weight") + "running_mean" not in weights]:
        raise RefusedError(
            f"Trainer's groups depend on whether {shorten(unclear)} belongs to a LayerNorm, which the files "
            "do not show",
            remedy="Pass --param-order with two JSON lists: the decayed parameters, then the biases and LayerNorms.",
        )
    return decayed, not_decayed


def _convert_groups(checkpoint: Checkpoint, optimizer: Optimizer, report: Report) -> list[Group]:
    """A loaded group replaces the live one whole, so it needs every setting that the update reads."""
    groups = complete_groups(optimizer, checkpoint.trainer.learning_rate, "Trainer")
    return [Group(group.params, _settings(group.settings, checkpoint, optimizer, report)) for group in groups]


def _settings(source: dict[str, Any], checkpoint: Checkpoint, optimizer: Optimizer, report: Report) -> dict[str, Any]:
    kind, rate = _kind(optimizer, report), number(source["lr"])
    if kind in _OPTIMS:
        read = ("weight_decay", "maximize", "changed_betas", *KINDS[kind].numbers, *KINDS[kind].variants)
        kept = {key: source[key] for key in read if source.get(key) is not None and key != "decoupled_weight_decay"}
        settings = {**torch_switches(kind), **kept, "lr": rate}
    else:
        settings = {**source, "lr": rate}
    if optimizer.kind == "adam" and settings["weight_decay"]:
        report.lose("the source adds weight decay to the gradient, and Trainer's AdamW decouples it")
    if kind == "adamw":
        require_bias_correction(source, "Trainer", report)
    if (peak := _peak(source, rate, optimizer, checkpoint.facts.get("learning_rate"))) is not None:
        settings["initial_lr"] = peak
    return settings


def _peak(source: dict[str, Any], rate: float, optimizer: Optimizer, given: float | None) -> Any:
    if "initial_lr" in source:
        return number(source["initial_lr"])
    peak = optimizer.rule.get("schedule", {}).get("peak", given)
    first = number(optimizer.groups[0].settings.get("lr")) if optimizer.groups else None
    # A schedule is that of the first group, and the others keep their ratio to it.
    return peak * rate / first if peak is not None and first and first != rate else peak


def _kind(optimizer: Optimizer, report: Report) -> str:
    if optimizer.kind in ADAMS:
        return "adamw"
    if optimizer.state and optimizer.presumed_kind() == "adamw":
        report.add("assumed", "the optimizer is AdamW, since it has Adam's moments and no settings that say otherwise")
        return "adamw"
    how = f'optim="{optimizer.kind}"' if optimizer.kind in _OPTIMS else "an optimizer of the source's class"
    report.add("note", f"the optimizer is not AdamW: resume with {how}")
    return optimizer.kind or "unknown"


def complete_for_dcp(optimizer: Optimizer, weights: dict[str, Tensor], report: Report) -> Optimizer:
    """`dcp.load` asks for every key of the live optimizer, with a tensor for each step."""
    from ..dcp.writing import with_started_entries

    if optimizer.kind not in ADAMS:
        return optimizer
    groups = [
        Group(g.params, {**torch_switches("adamw"), "initial_lr": g.settings.get("lr"), **g.settings})
        for g in optimizer.groups
    ]
    started = with_started_entries(optimizer, weights, report).state
    state = {
        name: {k: full(dtypes.FLOAT32, (), v) if type(v) in (int, float) else v for k, v in started[name].items()}
        for name in optimizer.params
    }
    return replace(optimizer, groups=groups, state=state)
