"""Which saves of a run stay, and why."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from itertools import dropwhile

from ...checkpoint.checkpoint import Checkpoint
from ...engine.location import STAGING_SUFFIX, Location, locate
from ...engine.resources import Resources
from ...errors import CkptError, InternalError
from ...format import Match, Save
from ...tensors.inert import walk
from ...text import shorten
from ..chronology import members
from ..destination import canonical_path
from ..discovery import match
from ..history import divergences
from ..runs import Entry, Run
from ..save_names import series_of
from .references import POINTER, keep_referenced
from .replacing import Contents, what_is_lost, why_unrelated

NEWEST, RECENT = "it is the newest valid checkpoint", "it is among the newest"
_IDLE_SECONDS = 3600
"""An incomplete save that was touched more recently may still have a writer."""
_SCORE = re.compile(r"([A-Za-z]*)[-_=]?([0-9]+\.[0-9]+)")
_SCRIPT_STATE = re.compile(
    r"([a-z]+_)*(scheduler|scaler|sampler|rng|states?|meta|metadata|config|args)(_[0-9]+)?\.(json|ya?ml|pkl|bin|pth?)"
)
_UNFINISHED = (".tmp", ".partial", ".incomplete", ".lock", STAGING_SUFFIX)


class Planner:
    """Decides from the newest save to the oldest, comparing each with the later saves that are kept."""

    def __init__(self, run: Run, entries: list[Entry], keep: int, resources: Resources, quick: bool) -> None:
        self.run, self.entries, self.keep, self.resources, self.quick = run, entries, keep, resources, quick
        self.kept: list[Contents] = []
        """The later saves that stay and pass a quick validation, the newest first."""
        self.relied_on: set[Location] = set()
        self._faults: dict[tuple[Location, bool], str | None] = {}

    def reasons(self) -> list[str | None]:
        run, reasons = self.run, list[str | None]()
        best = _best(run.saves, self.entries) | _best_by_name(run.saves) | self._last_good()
        for number, save in reversed(list(enumerate(run.saves))):
            entry, contents = self.entries[number], None
            try:
                contents = Contents.of(save, run.read_anyway(save), is_script=not run.frameworks)
                needed = self._why_needed(contents, entry)
            except InternalError:
                raise
            except (CkptError, OSError) as error:
                needed = f"it could not be checked: {entry.problem or error}"
            reason = needed or save.pinned or best.get(number) or _why_unsafe_to_delete(run, save, entry)
            if reason and contents and not entry.problem and not self._fault(save, quick=True):
                self.kept.append(contents)
            reasons.insert(0, reason)
        newest = [
            save for save, reason in zip(run.saves, reasons, strict=True) if reason == NEWEST and not run.frameworks
        ]
        recorded = _best_by_record(run, [contents.checkpoint for contents in self.kept])
        used = {file: f"{new.save.path.name} has tensors in it" for new in self.kept for file in new.files_elsewhere()}
        for number, save in enumerate(run.saves):
            users = (used[file.path] for member in members(save) for file in member.files() if file.path in used)
            reasons[number] = reasons[number] or next(users, None)
            # A script may save two networks side by side, and have written only one of the next pair so far.
            partners = (f"it may belong with {other.path.name}" for other in newest if other.step == save.step)
            reasons[number] = reasons[number] or recorded.get(save.path.name) or next(partners, None)
        keep_referenced(run.folder, run.saves, reasons)
        return reasons

    def _last_good(self) -> dict[int, str]:
        """Where a run diverged, it has to go on from the save before, unless it recovered."""
        saves = self.run.saves
        marks = divergences(saves, [self.run.vitals(save, self.resources, sampled=True) for save in saves])
        newest = {series_of(save): number for number, save in enumerate(saves) if not self.entries[number].problem}
        return {
            good: f"it is from before the run diverged: in {saves[number].path.name}, {marks[number][1]}"
            for number in newest.values()
            if number in marks
            for good in marks[number][0]
        }

    def _why_needed(self, old: Contents, entry: Entry) -> str | None:
        series = [new for new in self.kept if series_of(new.save) == series_of(old.save)]
        objections = [why_unrelated(old, new, self.run.order) for new in series]
        later = [new for new, objection in zip(series, objections, strict=True) if not objection]
        # Skip broken saves until one is valid, so that they do not count towards --keep.
        later = list(dropwhile(lambda new: self._fault(new.save, self.quick), later))
        steps = {new.save.step for new in later}
        if len(steps) < self.keep or old.save.step in steps:
            if fault := entry.problem or self._fault(old.save, self.quick or bool(later)):
                return f"it is not valid, but too recent to delete: {fault}"
            return RECENT if later else next(filter(None, objections), NEWEST)
        # Damage is no reason to keep it. This call is here to raise if it cannot be validated at all.
        self.run.fault(old.save, self.resources, quick=True)
        if elsewhere := old.files_elsewhere():
            return f"its tensors are also in {shorten(elsewhere)}"
        for new in later:
            if not what_is_lost(old, new) and not self._fault(new.save, self.quick):
                self.relied_on.add(new.save.path)
                return None
        return what_is_lost(old, later[0])

    def _fault(self, save: Save, quick: bool) -> str | None:
        """The save's first validation error, cached. Failing to validate it counts as an error."""
        if (save.path, quick) not in self._faults:
            try:
                fault = self._faults.get((save.path, False)) or self.run.fault(save, self.resources, quick)
            except InternalError:
                raise
            except (CkptError, OSError) as error:
                fault = f"it could not be checked: {error}"
            self._faults[save.path, quick] = fault
        return self._faults[save.path, quick]


def _best(saves: list[Save], entries: list[Entry]) -> dict[int, str]:
    """Each save records the best loss so far, so the first with the lowest is the one that reached it."""
    if any("best" in (entry.pinned or "") for entry in entries):
        return {}
    losses: dict[str, list[tuple[float, int]]] = {}
    for number, (save, entry) in enumerate(zip(saves, entries, strict=True)):
        if entry.best_loss is not None and entry.best_loss < float("inf"):
            losses.setdefault(series_of(save), []).append((entry.best_loss, number))
    return {min(series)[1]: "it has the best loss" for series in losses.values()}


def _best_by_name(saves: list[Save]) -> dict[int, str]:
    """Callbacks put scores in names: `model-07-0.31.keras`. Unless one is called a loss, either end may be the best."""
    series: dict[tuple[str, int, str], list[tuple[float, int]]] = {}
    for number, save in enumerate(saves):
        for place, (label, score) in enumerate(_SCORE.findall(save.path.name)):
            series.setdefault((series_of(save), place, label.lower()), []).append((float(score), number))
    return {
        extreme(scores)[1]: "its name may hold the best score"
        for (_, _, label), scores in series.items()
        if min(scores)[0] < max(scores)[0]
        for extreme in ((min,) if "loss" in label else (min, max))
    }


def _best_by_record(run: Run, kept: list[Checkpoint]) -> dict[str, str]:
    """The names in a callback's state, such as Lightning's `best_k_models`. Its `last.ckpt` has the newest record."""
    others = []
    for _, path in run.folder.matches(POINTER):
        with suppress(CkptError):
            others += [run.read_anyway(Save(0, path))] if match(path) > Match.WEAK else []
    return {
        re.split(r"[/\\]", text.rstrip("/"))[-1]: f"{locate(checkpoint.path).name} records it among the best"
        for checkpoint in (*kept, *others)
        for where, value in walk(checkpoint.native)
        if any("best" in key for key in where[-2:] if isinstance(key, str))
        for text in (where[-1], value)
        if isinstance(text, str)
    }


def _why_unsafe_to_delete(run: Run, save: Save, entry: Entry) -> str | None:
    """A reason to keep an old save: it may be in use, a link, or more than a checkpoint."""
    if "best" in save.path.name.lower():
        return "its name calls it the best"
    if entry.state == "unknown":
        return f"it could not be opened: {entry.problem}"
    if entry.state == "broken" and time.time() - entry.modified < _IDLE_SECONDS:
        return f"it may still be being written: {entry.problem}"
    adapter = run.adapter_of(save)
    if adapter is None:
        return "it is not recognised as a checkpoint"
    for member in members(save):
        if member.is_local and not canonical_path(member).startswith(canonical_path(run.folder)):
            return f"{member.name} is a link that leads out of the run folder"
        if member.is_local and os.path.islink(member.path):
            return f"{member.name} is a link"
        if busy := [name for name in member.storage.names(member.path) if name.endswith(_UNFINISHED)]:
            return f"it may still be being written: it holds {shorten(busy)}"
    # What is left of a broken save may be detected as a simpler format than the one that wrote it.
    unexpected = min((owner.unexpected_files(save.path) for owner in (adapter, *run.frameworks)), key=len)
    # Allow a script's own state files. The save that replaces this one is known to have them too.
    unexpected = [name for name in unexpected if run.frameworks or not _SCRIPT_STATE.fullmatch(name)]
    return f"it also holds {shorten(unexpected)}, which is no part of a checkpoint" if unexpected else None
