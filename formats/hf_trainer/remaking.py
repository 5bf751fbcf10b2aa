"""Making Trainer's own files again where they are lost or torn, whatever stores the model and optimizer."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Changes,
    Checkpoint,
    Facts,
    Location,
    MendRequest,
    RefusedError,
    Segment,
    bytes_of,
    faults,
    is_torn,
    json_file,
    locate,
    schedulers,
    shorten,
)

from ..codecs.pickles.numpy_values import number
from ..torch.container import load_file, save
from . import ARGUMENTS_FILE, NATIVE, RNG_FILE, SCALER_FILE, SCHEDULER_FILE, STATE_FILE, STEP_FOLDER
from .arguments import fields, positive
from .batches import Batch
from .rng import file_names, states_for
from .state import INTERVALS, progress_state, scheduler_state

_Files = dict[Location, list[Segment] | None]


def torn_trainer_files(folder: Location) -> list[Location]:
    """Those that are there, but cannot be read."""
    pickles = [folder / name for name in (ARGUMENTS_FILE, SCALER_FILE, SCHEDULER_FILE)]
    pickles += [file for _, file in folder.matches(RNG_FILE)]
    torn = [file for file in pickles if file.exists() and is_torn(file, load_file)]
    state = folder / STATE_FILE
    return [*torn, state] if state.exists() and is_torn(state, Location.read_json) else torn


def remake_trainer_files(
    folder: Location, checkpoint: Checkpoint, torn: list[Location], request: MendRequest, *, has_scheduler: bool
) -> Changes:
    """`checkpoint` was read without the `torn` files."""
    native, files = checkpoint.native[NATIVE], _Files()
    for file in (file for file in torn if file.name in (ARGUMENTS_FILE, SCALER_FILE)):
        files[file] = _borrowed(file.name, request)
        if files[file] is None:
            request.report.lose(f"{file.name} is torn, and is left out")
    is_unfinished = any(finding.code == faults.UNFINISHED.code for finding in request.findings)
    lacks_state = native["state"] is None and (is_unfinished or folder / STATE_FILE in torn)
    # The arguments say how many RNG files there are. A script's own save has none of Trainer's files.
    if files or (native["state"] is None and not lacks_state):
        return files
    step = _step(folder, checkpoint) if lacks_state else checkpoint.trainer.step or 0
    checkpoint = replace(checkpoint, trainer=replace(checkpoint.trainer, step=step, loss=None))
    if has_scheduler and (folder / SCHEDULER_FILE in torn or SCHEDULER_FILE not in folder.names()):
        files[folder / SCHEDULER_FILE] = save(_scheduler(folder, checkpoint, request), request.write)
    if checkpoint.optimizers:
        files |= _random_states(folder, checkpoint, torn, request)
    if lacks_state:
        state = _state(folder, checkpoint, request)
        files[folder / STATE_FILE] = list(json_file(STATE_FILE, state, sort_keys=True).segments)
    return files


def _borrowed(name: str, request: MendRequest) -> list[Segment] | None:
    earlier = request.previous()
    if not earlier or not (file := locate(earlier.path) / name).is_file():
        return None
    request.report.lose(f"{name} is taken from {earlier.path}")
    return [bytes_of(file.source())]


def _step(folder: Location, checkpoint: Checkpoint) -> int:
    """A loss scaler skips updates, which then only the folder's name counts."""
    named = int(match[1]) if (match := re.fullmatch(STEP_FOLDER, folder.name)) else None
    counts = [o.step - o.rule.get("extra_steps", 0) for o in checkpoint.optimizers if o.step is not None]
    known = [checkpoint.trainer.step, *counts, positive((checkpoint.trainer.scheduler or {}).get("last_epoch")), named]
    step = next((step for step in known if step is not None), None)
    if step is None:
        message = f"{STATE_FILE} is lost, and neither an optimizer nor the folder's name gives the step"
        raise RefusedError(message, file=folder, remedy="Name the folder checkpoint-STEP.")
    return max(step, named or 0) if checkpoint.native[NATIVE]["scaler"] else step


def _scheduler(folder: Location, checkpoint: Checkpoint, request: MendRequest) -> dict[str, Any] | None:
    earlier, optimizer = request.previous(), checkpoint.optimizers[0]
    old, step = (earlier.trainer.scheduler if earlier else None) or {}, checkpoint.trainer.step or 0
    if earlier and type(old.get("last_epoch")) is int and earlier.trainer.step is not None:
        position = old["last_epoch"] + (0 if "patience" in old else step - earlier.trainer.step)
        request.report.lose(f"{SCHEDULER_FILE} is that of {earlier.path}, moved to step {step}")
        return schedulers.at_position(old, position, [number(group.settings.get("lr")) for group in optimizer.groups])
    if not all("initial_lr" in group.settings for group in optimizer.groups):
        message = "it is lost, and the optimizer does not hold the schedule's peak"
        raise RefusedError(message, file=folder / SCHEDULER_FILE, remedy="Name an earlier save with --previous.")
    request.report.lose(f"{SCHEDULER_FILE} is made up for step {step}")
    return scheduler_state(replace(checkpoint, trainer=replace(checkpoint.trainer, scheduler=None)), request.report)


def _random_states(folder: Location, checkpoint: Checkpoint, torn: list[Location], request: MendRequest) -> _Files:
    count, files = checkpoint.native[NATIVE]["processes"] or 1, _Files()
    names = file_names(count)
    lost = [name for name in names if folder / name in torn or not (folder / name).exists()]
    if len(lost) == len(names) and folder.matches(RNG_FILE) and not torn:
        return files
    files |= {folder / name: data for name in lost if (data := _borrowed(name, request))}
    if rest := [name for name in lost if folder / name not in files]:
        request.report.lose(f"{shorten(rest)} is made up")
        states = dict(zip(names, states_for(checkpoint, count, request.report), strict=True))
        files |= {folder / name: save(states[name], request.write) for name in rest}
    return files


def _state(folder: Location, checkpoint: Checkpoint, request: MendRequest) -> dict[str, Any]:
    earlier, native = request.previous(), checkpoint.native[NATIVE]
    old, given = earlier.native.get(NATIVE, {}).get("state") if earlier else None, fields(native["arguments"])
    rows = positive(given.get("per_device_train_batch_size"))
    rows = positive(fields(old).get("train_batch_size")) or (rows and rows * (positive(given.get("_n_gpu")) or 1))
    if not rows:
        message = f"it is lost, and {ARGUMENTS_FILE} does not give the batch size"
        raise RefusedError(message, file=folder / STATE_FILE, remedy="Name an earlier save with --previous.")
    end, intervals = positive(given.get("max_steps")), {}
    for key in INTERVALS:
        # A value below 1 is a fraction of the run.
        if (value := number(given.get(key))) and (value >= 1 or end):
            intervals[key] = math.ceil(value * (end or 0)) if value < 1 else int(value)
    facts = Facts({**intervals, **request.read.facts})
    known = replace(checkpoint, native={NATIVE: {"state": old}}, facts=facts)
    origin = f"that of {earlier.path}, without the log since," if earlier and old else "made up, without a log,"
    request.report.lose(f"{STATE_FILE} is {origin} at step {checkpoint.trainer.step}")
    return {**({"max_steps": end} if end else {}), **progress_state(known, Batch(rows, None), request.report)}
