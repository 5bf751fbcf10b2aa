"""The state of a run as a checkpoint in the source's own names, dtypes and layout, and writing that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ... import registry
from ...checkpoint.checkpoint import Checkpoint, Group, Optimizer, TrainerState
from ...checkpoint.optimizers.schedulers import like
from ...engine.location import Location
from ...errors import CkptError, DamagedError, RefusedError, UnsupportedError, UsageError
from ...report import Report
from ...tensors.elementwise import cast
from ...tensors.tensor import Tensor
from ..opening import reopen
from .parameters import TrainedParameter
from .request import Request
from .rules import UpdateRule
from .tracing import view_of_torch
from .trainee import RNG_KEY, Trainee

_FLAT_FILE = "state.safetensors"


def snapshot(trainee: Trainee, rows: int, loss: float | None) -> Checkpoint:
    """The result shares memory with the live tensors, so write it before the next step."""
    source = trainee.loaded.source
    trained = trainee.loaded.trace.to_stored_names(trainee.tensors, source.weights)
    weights = {name: _cast_like(old, trained.get(name, old), name) for name, old in source.weights.items()}
    stored = source.optimizers if trainee.loaded.view.optimizers else []
    optimizers = [
        _optimizer(trainee, rule, groups, stored[number] if stored else None)
        for number, (rule, groups) in enumerate(zip(trainee.rules, trainee.trained, strict=True))
    ]
    trainer = _trainer_state(trainee, rows, loss)
    return replace(
        source, weights=weights, optimizers=optimizers, trainer=trainer, replicas=[], checksums=[], findings=[]
    )


def _cast_like(old: object, new: Tensor, name: str) -> Tensor:
    return cast(new, old.dtype, name) if isinstance(old, Tensor) and old.dtype.is_float else new


def _optimizer(
    trainee: Trainee, rule: UpdateRule, groups: list[list[TrainedParameter]], old: Optimizer | None
) -> Optimizer:
    trace, indices, used = trainee.loaded.trace, trainee.loaded.indices, rule.optimizer
    old = old or Optimizer()

    def entries(name: str) -> list[str]:
        if name in indices:
            return [indices[name]]
        origins = trace.origins(name)
        return [origin for origin in origins if origin in listed] or origins

    listed = {*old.settings_of(), *old.state}
    parameters = [each for group in groups for each in group]
    values = {each.name: each.values() for each in parameters}
    state = {name: dict(slots) for name, slots in old.state.items()}
    for slot in dict.fromkeys(slot for slots in values.values() for slot in slots):
        live = {name: slots[slot] for name, slots in values.items() if slot in slots}
        following = {
            n: value for n, value in live.items() if n not in indices and value.shape == trainee.tensors[n].shape
        }
        before = {name: slots[slot] for name, slots in old.state.items() if isinstance(slots.get(slot), Tensor)}
        carried = trace.to_stored_names(following, before)
        for name, value in live.items():
            for entry in entries(name):
                new = carried[entry] if name in following else view_of_torch(value)
                state.setdefault(entry, {})[slot] = _cast_like(before.get(entry), new, entry)
    for each in parameters:
        for entry in entries(each.name):
            if "step" in state.get(entry, ()):
                state[entry]["step"] = like(state[entry]["step"], each.step)

    step, new_groups = (used.step or 0) + trainee.taken, []
    for number, (group, rate) in enumerate(zip(used.groups, rule.rates[trainee.taken], strict=True)):
        kept = old.groups[number] if number < len(old.groups) else Group([], group.settings)
        names = kept.params or list(dict.fromkeys(entry for each in groups[number] for entry in entries(each.name)))
        counted = {"step": like(kept.settings["step"], step)} if "step" in kept.settings else {}
        new_groups.append(Group(names, {**kept.settings, **group.settings, "lr": rate, **counted}))
    update_rule = dict(old.rule)
    if "position" in (schedule := update_rule.get("schedule") or {}):
        update_rule["schedule"] = {**schedule, "position": schedule["position"] + trainee.taken}
    return replace(old, kind=used.kind, groups=new_groups, state=state, step=step, rule=update_rule)


def _trainer_state(trainee: Trainee, rows: int, loss: float | None) -> TrainerState:
    old, taken = trainee.loaded.source.trainer, trainee.taken
    rates = trainee.rules[0].rates[taken]
    rng = [{**tree, RNG_KEY: view_of_torch(state)} for tree, state in zip(old.rng, trainee.generators, strict=False)]
    return replace(
        old,
        step=trainee.first_step + taken,
        samples=None if old.samples is None else old.samples + taken * rows,
        batches=None if old.batches is None else old.batches + taken,
        learning_rate=rates[0],
        loss=old.loss if loss is None else loss,
        scheduler=old.scheduler and _advance_scheduler(old.scheduler, taken, rates),
        rng=rng or old.rng,
    )


def _advance_scheduler(scheduler: Mapping[str, Any], taken: int, rates: list[float]) -> dict[str, Any]:
    counters = ("last_epoch", "_step_count")
    advanced = {key: scheduler[key] + taken for key in counters if isinstance(scheduler.get(key), int)}
    return {**scheduler, **advanced, **({"_last_lr": rates} if "_last_lr" in scheduler else {})}


def write_save(
    state: Checkpoint, kept: Location | None, scratch: Location, request: Request, report: Report
) -> str | None:
    """Write in the source's format, to `kept` if that is given, and return the path to reload.

    Where that format cannot hold all the state, the flat form is what gets reloaded.
    """
    target, convert = registry.get(state.format), request.convert
    assert convert is not None
    path, written, why = kept or scratch / "save", False, f"{target.name} stores no optimizer"

    def write(**arguments: Any) -> None:
        # Pass a string, since this Location has cached that the path does not exist.
        done = convert(state, str(path), to=target.name, force=request.force, sync=path is kept, **arguments)
        for entry in done.report if kept else ():
            report.add(entry.kind, f"in the checkpoint saved midway, {entry.message}")

    if target.state != "never" and "optimizer" in target.keeps:
        try:
            write(with_state=True)
            written = True
            if not any(state.slots()) or any(reopen(path, None, state, state.layout.vpp).slots()):
                return str(path)
        except (RefusedError, UnsupportedError, UsageError) as error:
            why = f"{target.name} cannot store this state ({error.message})"
        except DamagedError as error:
            raise CkptError(f"the checkpoint saved midway cannot be read: {error}") from error
    if kept and not written:
        write(allow_loss=True)
    if not request.reload:
        return None
    report.add("note", f"the checkpoint that is saved midway and reloaded is one safetensors file, since {why}")
    convert(state, scratch / _FLAT_FILE, with_state=True, sync=False)
    return str(scratch / _FLAT_FILE)
