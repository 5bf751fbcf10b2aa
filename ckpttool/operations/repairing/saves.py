"""Which save is repaired, which files belong to it, and which save came before it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from ... import registry
from ...checkpoint.checkpoint import Checkpoint
from ...engine.location import Location, PathLike, locate
from ...errors import CkptError, RefusedError, UsageError
from ...format import Match, ReadRequest, Save
from ...report import Report
from ...tensors.dtypes import FLOAT32
from ...tensors.elementwise import cast
from ...text import shorten
from ..chronology import members, require_newest, require_one_series
from ..discovery import match, saves_in, snapshot_of
from ..save_names import series_of
from .examining import Examiner, errors_in

_VOLATILE = {"transformers_version", "_name_or_path", "use_cache", "architectures", "dtype", "torch_dtype"}
_SAMPLED_WEIGHTS, _SAMPLED_ELEMENTS = 32, 4096


def absolute(path: Location) -> Location:
    return Location(os.path.abspath(path.path), path.storage) if path.is_local else path


def choose_save(given: Location, request: ReadRequest, report: Report) -> tuple[Location, list[Save]]:
    """The save to repair, and the saves of its run up to it."""
    if not given.exists():
        raise UsageError("there is no such file or folder", file=given)
    path = snapshot_of(absolute(given))
    saves = saves_in(path, request) if path.is_dir() and match(path, request) <= Match.MODEL else []
    if not saves:
        with suppress(CkptError, OSError):
            saves = saves_in(path.parent, request)
        place = next((number for number, save in enumerate(saves) if path in members(save)), -1)
        return path, saves[: place + 1]
    if not any(adapter.saves(path) for adapter in registry.formats().values()):
        saves = require_one_series(saves, path)
    while saves[1:] and not any(file for member in members(saves[-1]) for file in member.files()):
        report.add("dropped", f"{saves.pop().path.name}, of which no file is there")
    require_newest(saves[-1], saves[:-1])
    report.add("note", f"using {saves[-1].path}, the newest save of the run")
    return saves[-1].path, saves


class Previous:
    """The save that lends what is lost. It is looked for, and validated, only when it is needed."""

    def __init__(self, given: PathLike | None, saves: list[Save], examiner: Examiner) -> None:
        self._given = None if given is None else absolute(locate(given))
        self._saves, self._examiner = saves, examiner
        self.is_used = False

    def __call__(self) -> Checkpoint | None:
        self.is_used = True
        return self._found

    @cached_property
    def _found(self) -> Checkpoint | None:
        for path in [self._given] if self._given else self._earlier():
            opened, findings = self._examiner._replace(source_format=None).examine(path)
            whole = {rule.code for rule in opened.adapter.rules() if rule.whole} if opened else set()
            errors = [finding for finding in errors_in(findings) if finding.code not in whole]
            if opened and not errors:
                return opened.checkpoint
            if self._given:
                message = f"the previous save is not sound either: {errors[0]._replace(remedy=None)}"
                raise RefusedError(message, remedy="Give --previous one that validates.")
        return None

    def _earlier(self) -> Iterator[Location]:
        for save in reversed(self._saves[:-1]):
            if not save.problem and series_of(save) == series_of(self._saves[-1]):
                yield save.path

    def require_same_model(self, checkpoint: Checkpoint) -> None:
        if self.is_used and (previous := self._found) and (why := _difference(previous, checkpoint)):
            message = f"it is no earlier save of the model in {checkpoint.path}: {why}"
            raise RefusedError(message, file=previous.path, remedy="Give --previous a save of the same run.")


def _difference(old: Checkpoint, new: Checkpoint) -> str | None:
    ours, theirs = ({name: t.shape for name, t in (c.with_aliases() | c.part_weights()).items()} for c in (new, old))
    if odd := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        return f"they differ in the tensors {shorten(odd)}"
    if odd := [k for k in sorted(old.config.keys() & new.config.keys() - _VOLATILE) if old.config[k] != new.config[k]]:
        return f"their configs differ in {shorten(odd)}"
    if new.trainer.step is not None and (old.trainer.step or 0) > new.trainer.step:
        return f"it is from step {old.trainer.step}, after {new.trainer.step}"
    return None if _are_related(old, new) else "their weights are no more alike than those of two separate runs"


def _are_related(old: Checkpoint, new: Checkpoint) -> bool:
    """Saves of one run correlate, and separate initializations do not. Only finite values count."""
    import numpy as np

    ours, theirs = (c.with_aliases() | c.part_weights() for c in (new, old))
    names = [name for name, t in ours.items() if t.dtype.is_float and t.ndim > 1 and t.numel > 1]
    total, count = 0.0, 0
    for name in names[:: len(names) // _SAMPLED_WEIGHTS + 1]:
        samples = (cast(t.reshape(t.numel)[:_SAMPLED_ELEMENTS], FLOAT32, name) for t in (ours[name], theirs[name]))
        a, b = (sample.numpy().astype(np.float64) for sample in samples)
        finite = np.isfinite(a) & np.isfinite(b)
        a, b = a[finite], b[finite]
        if a.size > 1 and a.std() and b.std():
            total, count = total + float(np.corrcoef(a, b)[0, 1]) * a.size, count + a.size
    # Chance gives a correlation of about 1 / sqrt(count).
    return not count or bool(total / count > min(0.5, 5 / count**0.5))
