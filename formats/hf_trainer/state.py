"""Trainer's own files: everything in a checkpoint but the model and the optimizer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    DamagedError,
    Location,
    OutputFile,
    Report,
    WriteRequest,
    expect,
    faults,
    json_file,
    limits,
)

from ..codecs.pickles.numpy_values import count, number
from ..torch.container import load_file, save
from ..torch.optimizers import learning_rate
from . import ARGUMENTS_FILE, NATIVE, RNG_FILE, SCALER_FILE, SCHEDULER_FILE, STATE_FILE
from .arguments import arguments_for, fields, for_processes, positive, process_count, schedule_of, splits_batches
from .batches import Batch, batch_for
from .rng import file_names, states_for

INTERVALS = {"logging_steps": 1, "save_steps": 500, "eval_steps": 500}
_CONTROL = ("should_epoch_stop", "should_evaluate", "should_log", "should_save", "should_training_stop")


def best_folder(folder: Location) -> str | None:
    """The folder name in `best_model_checkpoint`. None for a damaged file, which `read` reports."""
    try:
        best = (folder / STATE_FILE).read_json().get("best_model_checkpoint")
    except DamagedError:
        return None
    return best.replace("\\", "/").rstrip("/").rpartition("/")[2] if isinstance(best, str) else None


def read_trainer_files(folder: Location, checkpoint: Checkpoint, facts: Mapping[str, Any]) -> None:
    """Add what the folder's files say, any of which may be absent. Call it once the optimizer and layout are read."""

    def stored(name: str) -> Any:
        return load_file(folder / name).into(checkpoint) if name in folder.names() else None

    trainer = checkpoint.trainer
    state = (folder / STATE_FILE).read_json() if STATE_FILE in folder.names() else None
    arguments, scaler, scheduler = stored(ARGUMENTS_FILE), stored(SCALER_FILE), stored(SCHEDULER_FILE)
    for name, tree in (SCALER_FILE, scaler), (SCHEDULER_FILE, scheduler):
        if not isinstance(tree, dict | None):
            raise faults.MALFORMED.error(f"expected a state dict, found {type(tree).__name__}", file=folder / name)
    expect(scheduler or {}, {"base_lrs?": list | tuple}, file=folder / SCHEDULER_FILE)
    expect(scaler or {"scale": 1}, {"scale": object}, file=folder / SCALER_FILE)
    trainer.scheduler = scheduler or trainer.scheduler
    trainer.loss_scale = number(fields(scaler).get("scale")) or trainer.loss_scale
    trainer.learning_rate = learning_rate(checkpoint) if checkpoint.optimizers else trainer.learning_rate

    rng_files = {int(match[1] or -1): match[0] for match, _ in folder.matches(RNG_FILE)}
    processes = process_count(arguments) or checkpoint.layout.dp or (max(*rng_files, 0) + 1 if rng_files else None)
    if processes:
        limits.check(processes, limits.RANKS, "the number of processes", folder)
        ranks = [-1] if processes == 1 else range(processes)
        if any(rank in rng_files for rank in ranks):
            trainer.rng = [stored(rng_files[rank]) if rank in rng_files else None for rank in ranks]
        checkpoint.layout = checkpoint.layout._replace(dp=checkpoint.layout.dp or processes)
    checkpoint.native[NATIVE] = {"state": state, "arguments": arguments, "scaler": scaler, "processes": processes}
    if state is not None:
        _read_progress(state, checkpoint, folder / STATE_FILE)
        _read_batch(checkpoint, facts)
    schedule = schedule_of(arguments, scheduler, positive(fields(state).get("max_steps")))
    for optimizer in checkpoint.optimizers:
        if "max_grad_norm" in fields(arguments):
            optimizer.rule.setdefault("max_grad_norm", number(fields(arguments)["max_grad_norm"]) or 0.0)
        if schedule and (scheduler or not trainer.scheduler):
            optimizer.rule.setdefault("schedule", schedule)


def _read_progress(state: dict[str, Any], checkpoint: Checkpoint, file: Location) -> None:
    trainer, step = checkpoint.trainer, count(state.get("global_step"))
    if step is None or step < 0:
        raise faults.MALFORMED.error(f"expected a count for global_step, found {state.get('global_step')!r}", file=file)
    if trainer.step not in (None, step):
        message = f"global_step is {step}, but the other files are from step {trainer.step}"
        checkpoint.findings.append(faults.STEP_MISMATCH.finding(message, file=file))
    trainer.step, trainer.epoch = step, number(state.get("epoch"))
    expect(state, {"log_history?": list}, file=file)
    history = [entry for entry in state.get("log_history") or () if isinstance(entry, dict)]
    trainer.loss = next((number(entry["loss"]) for entry in reversed(history) if "loss" in entry), None)
    evaluations = (number(entry.get("eval_loss")) for entry in history)
    trainer.best_loss = min((loss for loss in evaluations if loss is not None and math.isfinite(loss)), default=None)


def _read_batch(checkpoint: Checkpoint, facts: Mapping[str, Any]) -> None:
    native, trainer = checkpoint.native[NATIVE], checkpoint.trainer
    given = fields(native["arguments"])
    rows = positive(native["state"].get("train_batch_size"))
    if accumulation := positive(given.get("gradient_accumulation_steps")):
        checkpoint.facts["grad_accum"] = accumulation
    accumulation = accumulation or facts.get("grad_accum")
    copies = 1 if splits_batches(native["arguments"]) else native["processes"]
    # With tensor or context parallelism, several processes share each row.
    if rows and accumulation and copies and not given.get("parallelism_config"):
        trainer.batch_size = rows * accumulation * copies
        trainer.samples = trainer.batch_size * (trainer.step or 0)


def trainer_files(checkpoint: Checkpoint, request: WriteRequest, *, gaudi: bool | None = None) -> list[OutputFile]:
    """The files for `request.layout.dp` processes, with trainer_state.json last.

    The optimizer must have the groups that are written. `gaudi` says whether Gaudi's RNG state is wanted.
    """
    native, report, processes = checkpoint.native.get(NATIVE, {}), request.report, request.layout.dp or 1
    batch = batch_for(checkpoint, processes, report)
    trees = {SCHEDULER_FILE: scheduler_state(checkpoint, report), ARGUMENTS_FILE: native.get("arguments")}
    if trees[ARGUMENTS_FILE] and native["processes"] != processes:
        trees[ARGUMENTS_FILE] = for_processes(native["arguments"], processes, *batch)
    if native.get("scaler"):
        trees[SCALER_FILE] = {**native["scaler"], "scale": checkpoint.trainer.loss_scale or native["scaler"]["scale"]}
    elif checkpoint.trainer.loss_scale not in (None, 1) and not native:
        report.add("dropped", "the loss scale, since a scaler.pt stops a resume that does not use fp16")
    if checkpoint.trainer.rng or checkpoint.optimizers:
        trees |= _rng_files(checkpoint, processes, gaudi, report)
    # The arguments are only a record: a resumed run has its own.
    files = [
        OutputFile(name, save(tree, request._replace(with_state=name != ARGUMENTS_FILE)))
        for name, tree in trees.items()
        if tree is not None
    ]
    return [*files, json_file(STATE_FILE, progress_state(checkpoint, batch, report), sort_keys=True)]


def for_tensor_ranks(checkpoint: Checkpoint, dp: int, tp: int, report: Report) -> Checkpoint:
    """What `trainer_files` needs for `dp` groups of `tp` adjacent processes, which share samples and random numbers."""
    native, trainer, before = dict(checkpoint.native[NATIVE]), replace(checkpoint.trainer), checkpoint.layout.mesh()
    if (before.dp, before.tp) != (dp, tp):
        one_each = replace(checkpoint, trainer=replace(trainer, rng=trainer.rng[:: before.tp]))
        trainer.rng = [state for state in states_for(one_each, dp * tp, report)[:dp] for _ in range(tp)]
    trainer.batch_size = trainer.batch_size and trainer.batch_size * tp
    native["processes"] = before.dp * tp
    if rows := fields(native["arguments"]).get("per_device_train_batch_size"):
        native["arguments"] = for_processes(native["arguments"], before.dp * tp, rows, None)
    return replace(checkpoint, trainer=trainer, native={**checkpoint.native, NATIVE: native})


def _rng_files(checkpoint: Checkpoint, processes: int, gaudi: bool | None, report: Report) -> dict[str, Any]:
    if gaudi and processes > 1 and not any("hpu" in fields(tree) for tree in checkpoint.trainer.rng):
        report.add("dropped", "RNG state: on Gaudi, a file without hpu state stops a resume on several processes")
        return {}
    states = states_for(checkpoint, processes, report)
    if gaudi is False and any("hpu" in state for state in states):
        report.add("dropped", "the hpu RNG state")
        states = [{key: value for key, value in state.items() if key != "hpu"} for state in states]
    return dict(zip(file_names(processes), states, strict=True))


def scheduler_state(checkpoint: Checkpoint, report: Report) -> dict[str, Any] | None:
    """Trainer's schedulers are `LambdaLR`s, whose state is a position and a base rate for each group."""
    old, is_own = checkpoint.trainer.scheduler or {}, NATIVE in checkpoint.native
    fits_trainer = "last_epoch" in old and (is_own or "lr_lambdas" in old)
    if not checkpoint.optimizers:
        return old if fits_trainer else None
    optimizer = checkpoint.optimizers[0]
    settings = [group.settings for group in optimizer.groups]
    stored_bases = old.get("base_lrs", settings)
    same_groups = is_own or stored_bases == [group.get("initial_lr") for group in settings]
    if fits_trainer and same_groups and len(stored_bases) == len(settings):
        return old
    position = count(old.get("last_epoch")) if fits_trainer else None
    position = (checkpoint.trainer.step or optimizer.step or 0) if position is None else position
    made: dict[str, Any] = {
        "last_epoch": position,
        "_step_count": position + 1,
        "_last_lr": [number(group.get("lr")) for group in settings],
        "lr_lambdas": [None] * len(settings),
    }
    # Omit an unknown peak rate, so that the resumed run's learning_rate applies.
    bases = [number(group.get("initial_lr")) for group in settings]
    if None not in bases:
        made["base_lrs"] = bases
    if not fits_trainer:
        arguments = arguments_for(optimizer.rule)
        report.add(
            "made up",
            f"{SCHEDULER_FILE} at step {position}, with "
            + (
                f"the peak rate {bases[0]:g}"
                if bases and "base_lrs" in made
                else "no peak rate (give the resumed run its learning_rate)"
            )
            + ". The schedule's shape comes from the arguments of the resumed run"
            + (f"; the source's were {arguments}" if arguments else ""),
        )
    return {**{key: v for key, v in old.items() if fits_trainer and not isinstance(v, list)}, **made}


def progress_state(checkpoint: Checkpoint, batch: Batch, report: Report) -> dict[str, Any]:
    trainer = checkpoint.trainer
    step = next((s for s in (trainer.step, *(o.step for o in checkpoint.optimizers)) if s is not None), 0)
    state = dict(checkpoint.native.get(NATIVE, {}).get("state") or _first_state(checkpoint, step, report))
    if state["global_step"] != step and state["global_step"] and state.get("epoch"):
        state["epoch"] *= step / state["global_step"]
    history = list(state.get("log_history") or ())
    if trainer.loss is not None and (state["global_step"] != step or not history):
        history.append({"loss": trainer.loss, "step": step})
    return {**state, "global_step": step, "train_batch_size": batch.rows, "log_history": history}


def _first_state(checkpoint: Checkpoint, step: int, report: Report) -> dict[str, Any]:
    intervals = {key: checkpoint.facts.get(key, value) for key, value in INTERVALS.items()}
    report.add(
        "made up",
        f"{STATE_FILE} at step {step}, with {', '.join(f'{key} {value}' for key, value in intervals.items())}. Trainer "
        "takes these over its arguments, and --assume sets them. It skips that many updates of its own data order. "
        "A callback of your own that saves state needs an entry in stateful_callbacks",
    )
    return {
        **intervals,
        "global_step": step,
        "epoch": checkpoint.trainer.epoch,
        # Trainer's next save fails unless each of its callbacks has an entry. An empty list restores nothing.
        "stateful_callbacks": {
            "TrainerControl": {"args": dict.fromkeys(_CONTROL, False), "attributes": {}},
            "EarlyStoppingCallback": [],
        },
    }
