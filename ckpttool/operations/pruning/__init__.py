"""Deleting the old checkpoints of a run. One goes only when a kept, valid one is shown to replace it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import dropwhile
from typing import Any, NamedTuple

from ..checkpoint.checkpoint import Checkpoint
from ..engine.local import close_idle_files, sync
from ..engine.location import STAGING_SUFFIX, Location, PathLike, locate, seals_of
from ..engine.resources import Progress, Resources
from ..engine.storage import Status
from ..errors import CkptError, InternalError, RefusedError, UsageError
from ..format import Match, Save
from ..tensors.build import file_of
from ..tensors.inert import walk
from ..text import shorten
from . import seals
from .chronology import members
from .discovery import match
from .history import divergences
from .replacing import Contents, what_is_lost, why_unrelated
from .runs import Entry, Run
from .save_names import series_of

_IDLE_SECONDS = 3600
"""An incomplete save that was touched more recently may still have a writer."""
_POINTER = r"(?i).*(latest|last|best|current|resume|top[-_]?k).*|checkpoint"
_SCORE = re.compile(r"([A-Za-z]*)[-_=]?([0-9]+\.[0-9]+)")
_POINTER_BYTES = 64 << 20
_SCRIPT_STATE = re.compile(
    r"([a-z]+_)*(scheduler|scaler|sampler|rng|states?|meta|metadata|config|args)(_[0-9]+)?\.(json|ya?ml|pkl|bin|pth?)"
)
_MOST_LINKS = 40
_UNFINISHED = (".tmp", ".partial", ".incomplete", ".lock", STAGING_SUFFIX)
_NEWEST, _RECENT = "it is the newest valid checkpoint", "it is among the newest"
_TRASH = f".pruned{STAGING_SUFFIX}"


class Decision(NamedTuple):
    checkpoint: Entry
    kept: str | None
    """Why it stays; None if it is to be deleted."""


class Pruning(NamedTuple):
    path: str
    plan: list[Decision]
    """Oldest first."""
    done: bool = False
    """Whether the plan was carried out."""

    @property
    def to_delete(self) -> list[Entry]:
        return [decision.checkpoint for decision in self.plan if decision.kept is None]

    def to_json(self) -> dict[str, Any]:
        plan = [
            {**entry._asdict(), "action": "keep" if kept else "delete", "reason": kept} for entry, kept in self.plan
        ]
        return {"schema_version": 1, "path": self.path, "done": self.done, "checkpoints": plan}


def prune(
    path: PathLike,
    keep: int,
    *,
    yes: bool = False,
    confirm: Callable[[Pruning], bool] | None = None,
    dry_run: bool = False,
    quick: bool = False,
    order: str | None = None,
    jobs: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
    **opening: Any,
) -> Pruning:
    """Plan to keep the newest `keep` checkpoints of a run. It deletes only with `yes`, or if `confirm` agrees.

    A checkpoint goes only if one that stays replaces it and passes `validate`; with `quick`, without its values being
    read. That one must have both a higher step and a later time, unless `order` says that `step` or `time` decides.
    """
    if keep < 0:
        raise UsageError(f"--keep must not be negative, but it is {keep}")
    run = Run(path, order=order, **opening)
    before = [_stamps(save) for save in run.saves]
    entries = [run.entry(save) for save in run.saves]
    judge = _Planner(run, entries, max(keep, 1), Resources(jobs, memory, progress), quick)
    reasons = judge.reasons()
    result = Pruning(str(run.folder), list(map(Decision, entries, reasons)))
    if dry_run or not (yes or (confirm and confirm(result))):
        return result
    _require_unchanged(run, before, reasons, judge.relied_on)
    for name in run.folder.storage.names(run.folder.path):
        if name.startswith(".") and name.endswith(_TRASH):
            run.folder.storage.remove((run.folder / name).path)
    for save, reason in zip(run.saves, reasons, strict=True):
        if reason is None:
            _delete(run, save)
    return result._replace(done=True)


class _Planner:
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
            save for save, reason in zip(run.saves, reasons, strict=True) if reason == _NEWEST and not run.frameworks
        ]
        recorded = _best_by_record(run, [contents.checkpoint for contents in self.kept])
        used = {file: f"{new.save.path.name} has tensors in it" for new in self.kept for file in new.files_elsewhere()}
        for number, save in enumerate(run.saves):
            users = (used[file.path] for member in members(save) for file in member.files() if file.path in used)
            reasons[number] = reasons[number] or next(users, None)
            # A script may save two networks side by side, and have written only one of the next pair so far.
            partners = (f"it may belong with {other.path.name}" for other in newest if other.step == save.step)
            reasons[number] = reasons[number] or recorded.get(save.path.name) or next(partners, None)
        _keep_referenced(run.folder, run.saves, reasons)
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
            return _RECENT if later else next(filter(None, objections), _NEWEST)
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
    for _, path in run.folder.matches(_POINTER):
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
        if member.is_local and not _canonical_path(member).startswith(_canonical_path(run.folder)):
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


def _canonical_path(path: Location) -> str:
    return (os.path.realpath(path.path).replace(os.sep, "/") if path.is_local else path.path).rstrip("/") + "/"


def _keep_referenced(folder: Location, saves: list[Save], reasons: list[str | None]) -> None:
    """Keep saves that a pointer file, a link such as `best -> step-10`, or a kept save refers to."""
    owned = {member.path for save in saves for member in members(save)}
    entries = [folder / name for name in sorted(folder.storage.names(folder.path)) if not name.endswith(_TRASH)]
    others = [entry for entry in entries if entry.path not in owned]
    for pointer in others:
        if re.fullmatch(_POINTER, pointer.name) and (encoding := _text_encoding(pointer)):
            is_too_long = pointer.source().size > _POINTER_BYTES
            text = "" if is_too_long else pointer.source().head(_POINTER_BYTES).decode(encoding, "replace")
            for number, save in enumerate(saves):
                if not reasons[number] and (is_too_long or _mentions(text, save)):
                    reasons[number] = f"{pointer.name} " + ("is too long to search" if is_too_long else "names it")
    holders = [(other.name, [other]) for other in others]
    holders += [(save.path.name, members(save)) for save, reason in zip(saves, reasons, strict=True) if reason]
    places = [tuple(map(_canonical_path, members(save))) for save in saves]
    for name, held in holders:
        targets = {place for member in held for path in (member, *_links(member)) for place in _follow_links(path)}
        for number, save in enumerate(saves):
            if reasons[number] is None and any(target.startswith(places[number]) for target in targets):
                reasons[number] = f"{name} refers to it"
                holders.append((save.path.name, members(save)))


def _text_encoding(file: Location) -> str | None:
    head = file.head()
    return "utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8" if head and b"\0" not in head else None


def _mentions(text: str, save: Save) -> bool:
    """Whether a pointer's text has the save's name, with or without its extension, or its step as a word."""
    stem = re.sub(r"\.[A-Za-z][A-Za-z0-9.]*$", "", save.path.name)
    by_name = rf"(?<![\w-]){re.escape(stem)}(?![\w-])"
    return bool(re.search(rf"{by_name}|(?<![\w.:/-])0*{save.step}(?![\w.:/-])|:0*{save.step}[,}}]", text))


def _follow_links(path: Location) -> Iterator[str]:
    """Where a path ends up, and each link that it passes on the way there."""
    yield _canonical_path(path)
    hop = path.path
    for _ in range(_MOST_LINKS):
        if not (path.is_local and os.path.islink(hop)):
            return
        folder, name = os.path.split(os.path.join(os.path.dirname(hop), os.readlink(hop)).rstrip(os.sep))
        hop = os.path.join(os.path.realpath(folder), name)
        yield hop.replace(os.sep, "/") + "/"


def _links(path: Location) -> Iterator[Location]:
    if path.is_local and not os.path.islink(path.path):
        for folder, folders, files in os.walk(path.path):
            found = (os.path.join(folder, name) for name in (*folders, *files))
            yield from (Location(link, path.storage) for link in found if os.path.islink(link))


def _stamps(save: Save) -> dict[str, Status | None]:
    """The current size and time of each file, bypassing what `Location` has cached."""
    fresh = [locate(member.path) for member in members(save)]
    return {file.path: file.status() for file in seals.files_of(fresh)}


def _require_unchanged(
    run: Run, before: list[dict[str, Status | None]], reasons: list[str | None], relied_on: set[Location]
) -> None:
    """A confirmation can take long, and the trainer may be saving or pruning meanwhile."""
    now = Run(run.folder.path)
    referred = [save.pinned for save in now.saves]
    _keep_referenced(now.folder, now.saves, referred)
    pinned = {save.path for save, reason in zip(now.saves, referred, strict=True) if reason}
    for save, stamps, reason in zip(run.saves, before, reasons, strict=True):
        changed = (reason in (None, _NEWEST, _RECENT) or save.path in relied_on) and _stamps(save) != stamps
        if changed or (reason is None and save.path in pinned):
            raise RefusedError("it changed after the plan was made", file=save.path, remedy="Nothing was deleted.")


def _delete(run: Run, save: Save) -> None:
    """Remove the completion marker first and then the weights, so that a half-deleted save never looks complete."""
    weights: set[str | None] = set()
    with suppress(CkptError):
        weights = set(map(file_of, run.open(save).checkpoint.weights.values()))
    close_idle_files()

    def urgency(member: Location) -> tuple[bool, bool]:
        files = list(member.files())
        return any(file.source().size for file in files), not any(file.path in weights for file in files)

    storage = run.folder.storage
    to_delete = sorted((member for member in members(save) if member.exists()), key=urgency)
    to_delete += [seal for seal in seals_of(save.path) if seal.parent == save.path.parent]
    if not run.folder.is_local:
        for file in sorted((file for member in to_delete for file in member.files()), key=urgency):
            storage.remove(file.path)
        for member in to_delete:
            if storage.status(member.path):
                storage.remove(member.path)
        return
    # A rename is atomic however large the folder is, and nothing looks for checkpoints under the hidden name.
    trash = (run.folder / f".{save.path.name[:50]}{_TRASH}").path
    os.mkdir(trash)
    for number, member in enumerate(to_delete):
        if os.path.lexists(member.path):
            os.rename(member.path, os.path.join(trash, f"{number}-{member.name[:50]}"))
    sync(run.folder.path)
    storage.remove(trash)
