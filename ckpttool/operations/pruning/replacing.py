"""Whether one save of a run makes another unnecessary."""

from __future__ import annotations

import re
from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from ...checkpoint.checkpoint import Checkpoint
from ...errors import CkptError
from ...format import Save
from ...tensors.build import sources_of
from ...tensors.inert import walk
from ...tensors.source import MemorySource
from ...text import shorten
from ..chronology import SAME_TIME, members, written_at
from ..discovery import Sample, have_equal_weights, match, name_tracks_progress, progress
from ..opening import open_sound
from ..save_names import parse

_NATIVE_DEPTH = 4
"""Deep enough for the entries of a script's dict, such as a sampler's state, and not for their contents."""
_SMALLEST_INTERVAL = 5


class Contents(NamedTuple):
    save: Save
    checkpoint: Checkpoint
    written: float
    state: dict[str, None]
    """What it holds besides weights, in words, the most important first."""
    is_script: bool
    """It was saved by a custom script, so the number in its name may not be a step."""

    @classmethod
    def of(cls, save: Save, checkpoint: Checkpoint, is_script: bool) -> Contents:
        state = dict.fromkeys([*_state(checkpoint), *_files(save, is_script)])
        return cls(save, checkpoint, written_at(save), state, is_script)

    def files_elsewhere(self) -> list[str]:
        """Files of its tensors that deleting the save would leave behind."""
        paths = {file.path for member in members(self.save) for file in member.files()}
        sources = sources_of(self.checkpoint.weights.values())
        return sorted(s.name for s in sources if not isinstance(s, MemorySource) and s.name not in paths)


def _state(checkpoint: Checkpoint) -> Iterator[str]:
    for number, optimizer in enumerate(checkpoint.optimizers):
        yield f"optimizer {number + 1}" if number else "optimizer"
        yield from (f"{slot} of {name}" for name, slots in optimizer.state.items() for slot in slots)
    known = checkpoint.trainer.known().keys() - {"loss", "best_loss"}
    yield from ("RNG state" if field == "rng" else field.replace("_", " ") for field in sorted(known))
    yield from checkpoint.extras
    for where, value in walk(checkpoint.native):
        if value is not None and 1 < len(where) <= _NATIVE_DEPTH and all(isinstance(key, str) for key in where):
            yield _without_numbers(".".join(map(str, where[1:])))


def _files(save: Save, is_script: bool) -> Iterator[str]:
    """The save's file names without their numbers and hashes, since the step and the count of shards may change."""
    for member in members(save):
        # A script's optimizer_100.pt is not read with its model_100.pt, so nothing else has shown it to be whole.
        if is_script and member != save.path and match(member):
            try:
                open_sound(member, metadata_only=True)
            except CkptError:
                continue
        start = "" if member == save.path else member.name
        names = (start + file.path.removeprefix(member.path) for file in member.files())
        yield from (f"file {_without_numbers(name.lstrip('/'))}" for name in names if name)


def _without_numbers(text: str) -> str:
    return re.sub(r"[0-9a-f]{32,}|[0-9]+(\.[0-9]+)?", "N", text)


def why_unrelated(old: Contents, new: Contents, order: str | None) -> str | None:
    """Why `new` may not be a later save of the same run as `old`, or None if it is one."""
    name = new.save.path.name
    ours, theirs = old.checkpoint.shapes(), new.checkpoint.shapes()
    if odd := [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]:
        return f"{name} has other tensors: {shorten(odd, 2)}"
    if order is None and old.written > new.written + SAME_TIME:
        return f"it was written after {name}; if that is only because the run was copied, pass --order step"
    stored = [(a, b) for a, b in zip(progress(old.checkpoint), progress(new.checkpoint), strict=True) if a and b]
    if order != "time" and next((a > b for a, b in stored if a != b), False):
        return f"it holds a later step than {name}"
    if order != "step" and old.is_script and not _numbers_are_steps(old, new):
        return f"nothing shows that the numbers in its name and in {name} count steps; if they do, pass --order step"
    return None


def _numbers_are_steps(old: Contents, new: Contents) -> bool:
    """`model_1.pt` and `model_2.pt` may be an ensemble, and `vit_224.pt` and `vit_384.pt` two models."""
    name = parse(old.save.path.name)
    if name is None or name.label in ("step", "checkpoint") or name.series.count("*") > 1:
        return True
    if name_tracks_progress(Sample(old.save.step, old.checkpoint), Sample(new.save.step, new.checkpoint)):
        return True
    if name.label != "model":
        return False
    is_periodic = gcd(old.save.step, new.save.step) >= _SMALLEST_INTERVAL
    return is_periodic or have_equal_weights(old.checkpoint, new.checkpoint)


def what_is_lost(old: Contents, new: Contents) -> str | None:
    """What `old` holds that the later save `new` lacks, or None."""
    name, theirs = new.save.path.name, new.checkpoint.with_aliases()
    if lost := next((part for part in old.state if part not in new.state), None):
        return f"{name} has no {lost}"
    weights = old.checkpoint.weights.items()
    if narrower := [key for key, tensor in weights if theirs[key].dtype.itemsize < tensor.dtype.itemsize]:
        return f"{name} has less precise weights: {shorten(narrower, 2)}"
    return None
