"""A snapshot's counters and optimizers in the checkpoint's terms."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckpttool.adapter import Checkpoint, Group, Optimizer, Tensor, TrainerState, faults, shorten

from . import rules, scala
from .java import JavaObject
from .modules import ArrayView, Module
from .snapshot import Snapshot


class Kind(NamedTuple):
    name: str | None
    slots: dict[str, str]
    """PyTorch's names by key of the state table."""
    settings: dict[str, str]


_ADAM = Kind("adam", {"s": "exp_avg", "r": "exp_avg_sq"}, {"Epsilon": "eps"})
_KINDS = {
    "SGD": Kind("sgd", {"dfdx": "momentum_buffer"}, {name: name for name in ("momentum", "dampening", "nesterov")}),
    "Adam": _ADAM,
    "ParallelAdam": _ADAM,
    "Adagrad": Kind("adagrad", {"paramVariance": "sum"}, {"learningRateDecay": "lr_decay"}),
    "RMSprop": Kind("rmsprop", {"sumSquare": "square_avg"}, {"decayRate": "alpha", "Epsilon": "eps"}),
    "Adadelta": Kind(
        "adadelta", {"paramVariance": "square_avg", "accDelta": "acc_delta"}, {"decayRate": "rho", "Epsilon": "eps"}
    ),
    "Adamax": Kind("adamax", {"m": "exp_avg", "u": "exp_inf"}, {"Epsilon": "eps"}),
    "Ftrl": Kind("ftrl", {"accum": "accum", "linear": "linear"}, {}),
}
SCRATCH = ("denom", "rms", "paramStd", "delta", "deltaParameters", "decayParameters")
"""Temporary tensors of a state table, which every update recomputes."""


def kind_of(method: JavaObject) -> Kind:
    return _KINDS.get(method.simple_name, Kind(None, {}, {}))


def counters(table: JavaObject) -> dict[str, Any]:
    values = {key: scala.unbox(value) for key, value in scala.entries(table).items() if isinstance(key, str)}
    return {key: value for key, value in values.items() if isinstance(value, int | float)}


def history(method: JavaObject) -> dict[str, ArrayView]:
    """The tensors of an optimizer's state table, scratch included."""
    tensors = {key: value for key, value in scala.entries(method.fields["state"]).items() if scala.is_tensor(value)}
    return {str(key): found for key, tensor in tensors.items() if (found := scala.tensor_of(tensor, str(key)))}


def flat_order(root: Module, file_name: str) -> dict[str, ArrayView]:
    """The parameters that the optimizer in this file owns, as they lie in its flat vectors."""
    name = file_name.removeprefix("optimMethod-").rpartition(".")[0]
    owner = next((module for module in root.walk() if name in (module.given_name, module.name)), None)
    if owner is None:
        raise rules.HISTORY_MISMATCH.error(f"it optimizes {name}, and the model has no such module")
    distinct = {found.place: (name, found) for name, found in reversed(owner.parameters().items())}
    parameters = dict(reversed(distinct.values()))
    if len({found.array.offset for found in parameters.values()}) > 1:
        return parameters
    return dict(sorted(parameters.items(), key=lambda item: item[1].offset))


def trainer_state(snapshot: Snapshot) -> TrainerState:
    """BigDL's counters are those of the next iteration, and start at 1."""
    values: dict[str, Any] = {}
    for name, table in _tables_of_counters(snapshot):
        found = counters(table)
        if snapshot.number is not None and found.get("neval", snapshot.number) != snapshot.number:
            message = f"it was saved before iteration {found['neval']}, but is named for {snapshot.number}"
            raise faults.STEP_MISMATCH.error(message, file=snapshot.files[name].source)
        values |= found
    number = values.get("neval", snapshot.number)
    return TrainerState(
        step=number - 1 if number else None,
        epoch=values["epoch"] - 1 if values.get("epoch") else None,
        loss=values.get("Loss"),
        learning_rate=values.get("learningRate"),
    )


def _tables_of_counters(snapshot: Snapshot) -> Iterator[tuple[str, JavaObject]]:
    for name, method in snapshot.methods.items():
        # LocalOptimizer stores an Option instead, with the iteration just finished. That one is skipped.
        if getattr(scala.entries(method.fields["state"]).get("neval"), "simple_name", None) == "Integer":
            yield name, method.fields["state"]
    if snapshot.state:
        yield next(name for name in snapshot.files if name.startswith("state.")), snapshot.state


def add_training(checkpoint: Checkpoint, snapshot: Snapshot) -> None:
    checkpoint.trainer = trainer_state(snapshot)
    for name, method in snapshot.methods.items():
        with faults.attribute_errors(snapshot.files[name].source):
            checkpoint.optimizers.append(_optimizer(checkpoint, name, method, flat_order(snapshot.root, name)))
    if checkpoint.optimizers:
        checkpoint.trainer.learning_rate = checkpoint.optimizers[0].groups[0].settings.get("lr")
    model = snapshot.files[snapshot.model_file].source
    owned = {name for optimizer in checkpoint.optimizers for name in optimizer.groups[0].params}
    unowned = [name for name in snapshot.root.parameters() if name not in owned and name not in checkpoint.ties]
    if snapshot.number is not None and len(snapshot.files) == 1:
        message = f"no state.{snapshot.number} or optimMethod-*.{snapshot.number} is beside it; the epoch is unknown"
        checkpoint.findings.append(rules.NO_PARTNER.finding(message, file=model))
    elif owned and unowned:
        checkpoint.findings.append(rules.NO_PARTNER.finding(f"no optimizer file covers {shorten(unowned)}", file=model))
    if any(optimizer.state for optimizer in checkpoint.optimizers):
        message = "the optimizer has history (momentum or Adam moments), which BigDL itself discards when it resumes"
        checkpoint.findings.append(rules.HISTORY_IGNORED.finding(message, file=model))
    else:
        what = "only the optimizer's settings" if checkpoint.optimizers else "no optimizer"
        message = f"BigDL saved {what}: there is no momentum and there are no Adam moments, so they restart at zero"
        checkpoint.findings.append(rules.NO_HISTORY.finding(message, file=model))


def _optimizer(checkpoint: Checkpoint, file_name: str, method: JavaObject, owned: dict[str, ArrayView]) -> Optimizer:
    kind, updates = kind_of(method), counters(method.fields["state"]).get("evalCounter")
    optimizer = Optimizer(kind.name, [Group(list(owned), _settings(method))], step=updates)
    optimizer.named_by = "offsets in the model's flat vector"
    if kind.name == "adam":
        optimizer.rule["eps_before_correction"] = True
    _apply_schedule(checkpoint, optimizer, method, checkpoint.trainer.step if updates is None else updates)
    sizes = [found.tensor.numel for found in owned.values()]
    for key, found in history(method).items():
        flat: Tensor = found.tensor
        if key in kind.slots:
            if flat.shape != (sum(sizes),):
                message = (
                    f"its history {key} has shape {list(flat.shape)}, but the module has {sum(sizes):,} parameters"
                )
                raise rules.HISTORY_MISMATCH.error(message)
            for (name, parameter), part in zip(owned.items(), flat.split(sizes), strict=True):
                optimizer.state.setdefault(name, {})[kind.slots[key]] = part.reshape(*parameter.tensor.shape)
        elif key not in SCRATCH:
            checkpoint.extras[f"{file_name.rpartition('.')[0]}.{key}"] = flat
    if not optimizer.state:
        optimizer.rule["saves_no_history"] = True
    return optimizer


def _settings(method: JavaObject) -> dict[str, Any]:
    stored, kind = scala.settings_of(method), kind_of(method)
    if not kind.settings:
        return {"lr" if key == "learningRate" else key: value for key, value in stored.items()}
    settings = {"lr": stored.get("learningRate", 1.0), "weight_decay": stored.get("weightDecay", 0.0)}
    settings |= {ours: stored[theirs] for theirs, ours in kind.settings.items()}
    if "beta1" in stored:
        settings["betas"] = (stored["beta1"], stored["beta2"])
    if settings.get("dampening") == sys.float_info.max:
        settings["dampening"] = settings["momentum"]
    return settings | ({"eps": 1e-10} if kind.name == "adagrad" else {})


def _apply_schedule(checkpoint: Checkpoint, optimizer: Optimizer, method: JavaObject, updates: int | None) -> None:
    """Set `lr` to the next update's rate if the schedule is known, and otherwise to the last update's."""
    settings, schedule = optimizer.groups[0].settings, method.fields.get("learningRateSchedule")
    origin = {"peak": settings.get("lr"), "position": updates or 0}
    if any(scala.is_tensor(method.fields.get(key)) for key in ("learningRates", "weightDecays")):
        optimizer.rule["per_element_settings"] = True
    if isinstance(schedule, JavaObject) and (name := schedule.simple_name.removeprefix("SGD$")) != "Default":
        stored = scala.settings_of(schedule)
        checkpoint.trainer.scheduler = checkpoint.trainer.scheduler or {"name": name, **stored}
        settings["initial_lr"] = settings["lr"]
        if name == "Step" and updates is not None:
            every, gamma = max(stored["stepSize"], 1), stored["gamma"]
            optimizer.rule["schedule"] = {"shape": "step", "every": every, "gamma": gamma, **origin}
            settings["lr"] *= gamma ** (updates // every)
        elif stored.get("currentRate"):
            settings["lr"] = -stored["currentRate"]
    elif (decay := method.fields.get("learningRateDecay")) and "lr_decay" not in settings and "lr" in settings:
        optimizer.rule["schedule"] = {"shape": "inverse_time", "decay": decay, **origin}
        settings["initial_lr"] = settings["lr"]
        settings["lr"] /= 1 + decay * (updates or 0)
    elif "lr" in settings and not settings.get("lr_decay"):
        optimizer.rule["schedule"] = {"shape": "constant", **origin}
