"""What is at a path: its format, or the saves of a run folder."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from .. import faults, registry
from ..checkpoint.checkpoint import Checkpoint
from ..engine.location import Location
from ..errors import CkptError, UsageError
from ..format import Format, Match, ReadRequest, Save
from .save_names import SaveName, parse

_RANK = re.compile(r"rank|shard|-of-|(?<![a-z])(part|[tpdm]p|gpu|node|worker|proc|process)[-_=]?[0-9]", re.IGNORECASE)
_STATE = re.compile(r"optim(?!ized|al)|(?<![a-z])(opt|sched|scheduler|rng|scaler)(?![a-z])", re.IGNORECASE)
_COPY = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
_METADATA = ReadRequest({}, {}, metadata_only=True)
_MAX_SAMPLES = 4
"""How many saves of a series are opened to classify it. Each costs a request on an object store."""

_Series = list[tuple[SaveName, Location]]


def detect(path: Location, request: ReadRequest) -> Format | None:
    with faults.attribute_errors(path):
        scores = {adapter: adapter.detect(path, request) for adapter in registry.formats().values()}
    best = max(scores.values(), default=Match.NO)
    winners = [adapter for adapter, score in scores.items() if score == best > Match.NO]
    if len(winners) > 1:
        names = " and ".join(adapter.name for adapter in winners)
        raise UsageError(f"it could be read as {names}", file=path, remedy="Choose with --from.")
    return winners[0] if winners else None


def match(path: Location, request: ReadRequest = _METADATA) -> Match:
    """How clearly any format recognises the path."""
    with faults.attribute_errors(path):
        return max(adapter.detect(path, request) for adapter in registry.formats().values())


def snapshot_of(path: Location) -> Location:
    """The revision to open in a folder of the hub's cache, `models--owner--name`. Any other path is itself."""
    if not (path.name.startswith("models--") and "snapshots" in path.names()):
        return path
    revisions, main = (path / "snapshots").names(), (path / "refs/main").head().decode("ascii", "replace").strip()
    if main not in revisions and len(revisions) != 1:
        message = f"this cached model has {len(revisions)} revisions, and none of them is main"
        raise UsageError(message, file=path, remedy="Give one of the folders in its snapshots/.")
    return path / "snapshots" / (main if main in revisions else revisions[0])


def saves_in(folder: Location, request: ReadRequest = _METADATA) -> list[Save]:
    """The checkpoints of a run folder in the order of their steps."""
    with faults.attribute_errors(folder):
        lists = [saves for adapter in registry.formats().values() if (saves := adapter.saves(folder))]
    if len(lists) > 1:
        return sorted({save.path: save for saves in lists for save in saves}.values(), key=lambda save: save.step)
    return lists[0] if lists else _script_saves(folder, request)


def _script_saves(folder: Location, request: ReadRequest) -> list[Save]:
    """The saves of a custom script: `step_100.pt`, `ckpt-100/`, `7.pt`, `epoch=1-step=100.ckpt`."""
    named = [(name, folder / entry) for entry in folder.names() if not _RANK.search(entry) and (name := parse(entry))]
    # Some scripts count the steps of each epoch anew.
    named.sort(key=lambda item: (item[0].epoch, item[0].step))
    series: dict[str, _Series] = {}
    for name, path in named:
        if not _STATE.search(path.name):
            series.setdefault(name.series, []).append((name, path))
    labelled = [found for found in series.values() if found[0][0].label in ("step", "checkpoint")]
    runs = list(filter(_is_run, labelled))
    # Numbered files may also be the shards of one checkpoint, so require that no format reads the folder itself.
    if not runs and len(series) > len(labelled) and not match(folder, request):
        runs = [found for found in series.values() if found not in labelled and _is_run(found)]
    runs = [found for found in runs if not _COPY.search(found[0][1].name)] or runs
    paths = {path for found in runs for _, path in found}
    companions: dict[tuple[int, int], list[Location]] = {}
    for name, path in named:
        if len(runs) == 1 and path not in paths and (_STATE.search(path.name) or _COPY.search(path.name)):
            companions.setdefault((name.epoch, name.step), []).append(path)
    return [Save(name.step, path, companions.get((name.epoch, name.step), ())) for name, path in named if path in paths]


class Sample(NamedTuple):
    """An opened save, with the number in its name."""

    number: int
    checkpoint: Checkpoint


def _is_run(series: _Series) -> bool:
    """Whether numbered entries are steps. `ckpt_0`, `ckpt_1`, ... may also be the ranks of a single save."""
    # The newest may be unfinished.
    looked_at = series[-_MAX_SAMPLES:]
    if not any(match(path) > Match.WEAK for _, path in reversed([series[0], *looked_at])):
        return False
    label, numbers = series[0][0].label, [name.step for name, _ in series]
    from_zero = numbers == list(range(len(numbers)))
    is_dense = any(later - earlier == 1 for earlier, later in pairwise(numbers))
    if label == "step" or not (from_zero or is_dense or (label == "name" and len(series) > 1)):
        return True
    samples = [Sample(name.step, checkpoint) for name, path in looked_at if (checkpoint := _read(path))]
    pairs = list(pairwise(samples))
    if label == "name" or (from_zero and label == "other"):
        return bool(pairs) and all(name_tracks_progress(*pair) for pair in pairs)
    if any(a.checkpoint.weights.keys() != b.checkpoint.weights.keys() for a, b in pairs if label != "checkpoint"):
        return False
    if any(_differ_at_same_step(a.checkpoint, b.checkpoint) for a, b in pairs):
        return False
    if not from_zero or (label == "checkpoint" and any(_has_model_config(checkpoint) for _, checkpoint in samples)):
        return True
    if len(series) == 1:
        return any(checkpoint.trainer.epoch in (0, 1) or checkpoint.trainer.step == 0 for _, checkpoint in samples)
    return bool(pairs) and all(progress(a.checkpoint) < progress(b.checkpoint) for a, b in pairs)


def _read(path: Location) -> Checkpoint | None:
    with faults.attribute_errors(path), suppress(CkptError):
        if (adapter := detect(path, _METADATA)) and adapter.can_read:
            checkpoint = adapter.read(path, _METADATA)
            checkpoint.path = str(path)
            return checkpoint
    return None


def _has_model_config(checkpoint: Checkpoint) -> bool:
    """A model that comes with its config is saved by one rank for all."""
    return "model_type" in checkpoint.config


def progress(checkpoint: Checkpoint) -> tuple[float, int]:
    """The stored epoch and step; 0 where unknown."""
    return checkpoint.trainer.epoch or 0, checkpoint.trainer.step or 0


def _differ_at_same_step(first: Checkpoint, second: Checkpoint) -> bool:
    """Different weights at the same step belong to another rank or another run."""
    return progress(first) == progress(second) != (0, 0) and not have_equal_weights(first, second)


def name_tracks_progress(earlier: Sample, later: Sample) -> bool:
    """Whether the stored step or epoch grows as the number in the name does, counted from 0 or from 1."""
    return any(
        a < b and any(a * (later.number + shift) == b * (earlier.number + shift) for shift in (-1, 0, 1))
        for a, b in zip(progress(earlier.checkpoint), progress(later.checkpoint), strict=True)
    )


def have_equal_weights(first: Checkpoint, second: Checkpoint) -> bool:
    from ..engine.jobs import Job
    from ..engine.measures import Compare
    from ..engine.runner import Resources, run

    pairs = ([tensor, second.weights[name]] for name, tensor in first.weights.items() if tensor.numel)
    return first.weights.keys() == second.weights.keys() and all(
        a.shape == b.shape and not run([Job(Compare(), [a, b])], Resources()).values[0][0].differing for a, b in pairs
    )
