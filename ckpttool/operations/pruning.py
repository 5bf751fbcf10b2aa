"""Deleting the old checkpoints of a run. Whatever is in doubt is kept."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ..engine.local import close_idle_files, sync
from ..engine.location import STAGING_SUFFIX, Location, PathLike, Status, locate
from ..engine.resources import Progress, Resources
from ..errors import CkptError, RefusedError, UsageError
from ..format import Save
from ..model.build import file_of
from ..model.inert import walk
from ..text import some
from . import seals
from .runs import Entry, Run, members

_QUIET_SECONDS = 3600
"""An incomplete save that was touched more recently may still have a writer."""
_POINTER = r"(?i).*(latest|last|best|current|resume).*|checkpoint"
_SCORE = re.compile(r"([A-Za-z]*)[-_=]?([0-9]+\.[0-9]+)")
_POINTER_BYTES = 512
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
    jobs: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
    **opening: Any,
) -> Pruning:
    """Plan to keep the newest `keep` checkpoints of a run. It deletes only with `yes`, or if `confirm` agrees.

    The newest that is kept must pass `validate`; with `quick`, without its values being read.
    """
    if keep < 0:
        raise UsageError(f"--keep must not be negative, but it is {keep}")
    run = Run(path, **opening)
    before = [_stamps(save) for save in run.saves]
    entries = [run.entry(save) for save in run.saves]
    reasons = _newest(run, entries, keep, Resources(jobs, memory, progress), quick)
    best = _best(entries) | _best_by_name(run.saves) | _best_by_record(run, reasons)
    for number, (save, entry) in enumerate(zip(run.saves, entries, strict=True)):
        protected = save.pinned or best.get(number) or _doubt(run, save, entry)
        reasons[number] = reasons[number] or protected or None
    _keep_what_is_referred_to(run.folder, run.saves, reasons)
    result = Pruning(str(run.folder), list(map(Decision, entries, reasons)))
    if dry_run or not (yes or (confirm and confirm(result))):
        return result
    _require_unchanged(run, before, reasons)
    for name in run.folder.storage.names(run.folder.path):
        if name.startswith(".") and name.endswith(_TRASH):
            run.folder.storage.remove((run.folder / name).path)
    for save, reason in zip(run.saves, reasons, strict=True):
        if reason is None:
            _delete(run, save)
    return result._replace(done=True)


def _newest(run: Run, entries: list[Entry], keep: int, resources: Resources, quick: bool) -> list[str | None]:
    """Count steps from the newest valid checkpoint down, so that broken ones never take the place of good ones."""
    reasons: list[str | None] = [None] * len(entries)
    steps: set[int] = set()
    for number in reversed(range(len(entries))):
        entry = entries[number]
        if steps and len(steps) >= keep and entry.step not in steps:
            break
        if fault := entry.problem or run.fault(run.saves[number], resources, quick or bool(steps)):
            reasons[number] = f"it is too new to delete, though not valid: {fault}"
        else:
            reasons[number] = _RECENT if steps else _NEWEST
            steps.add(entry.step)
    return reasons


def _best(entries: list[Entry]) -> dict[int, str]:
    """Each save records the best loss so far, so the first with the lowest is the one that reached it."""
    if any("best" in (entry.pinned or "") for entry in entries):
        return {}
    losses = [(e.best_loss, n) for n, e in enumerate(entries) if e.best_loss is not None and e.best_loss < float("inf")]
    return {min(losses)[1]: "it has the best loss"} if losses else {}


def _best_by_name(saves: list[Save]) -> dict[int, str]:
    """Callbacks put scores in names: `model-07-0.31.keras`. Unless one is called a loss, either end may be the best."""
    series: dict[tuple[int, str], list[tuple[float, int]]] = {}
    for number, save in enumerate(saves):
        for place, (label, score) in enumerate(_SCORE.findall(save.path.name)):
            series.setdefault((place, label.lower()), []).append((float(score), number))
    return {
        extreme(scores)[1]: "its name may hold the best score"
        for (_, label), scores in series.items()
        if min(scores)[0] < max(scores)[0]
        for extreme in ((min,) if "loss" in label else (min, max))
    }


def _best_by_record(run: Run, reasons: list[str | None]) -> dict[int, str]:
    """A callback's state in the newest save may name the best one, as `best_model_path` does."""
    if _NEWEST not in reasons:
        return {}
    newest = run.saves[reasons.index(_NEWEST)]
    named = {
        re.split(r"[/\\]", value.rstrip("/"))[-1]
        for where, value in walk(run.open(newest).checkpoint.native)
        if isinstance(value, str) and where and str(where[-1]).startswith("best")
    }
    why = f"{newest.path.name} records it as the best"
    return {number: why for number, save in enumerate(run.saves) if save.path.name in named}


def _doubt(run: Run, save: Save, entry: Entry) -> str | None:
    """Why an old save is not certain to be a mere checkpoint that nobody is writing."""
    if "best" in save.path.name.lower():
        return "its name calls it the best"
    if entry.state == "unknown":
        return f"it could not be opened: {entry.problem}"
    if entry.state == "broken" and time.time() - entry.modified < _QUIET_SECONDS:
        return f"it may still be being written: {entry.problem}"
    adapter = run.adapter_of(save)
    if adapter is None:
        return "it is not recognised as a checkpoint"
    for member in members(save):
        if member.is_local and not _real(member).startswith(_real(run.folder)):
            return f"{member.name} is a link that leads out of the run folder"
        if member.is_local and os.path.islink(member.path):
            return f"{member.name} is a link"
        if busy := [name for name in member.storage.names(member.path) if name.endswith(_UNFINISHED)]:
            return f"it may still be being written: it holds {some(busy)}"
    # What is left of a broken save may be detected as a simpler format than the one that wrote it.
    strangers = min((owner.strangers(save.path) for owner in (adapter, *run.frameworks)), key=len)
    return f"it also holds {some(strangers)}, which is no part of a checkpoint" if strangers else None


def _real(path: Location) -> str:
    return (os.path.realpath(path.path).replace(os.sep, "/") if path.is_local else path.path).rstrip("/") + "/"


def _keep_what_is_referred_to(folder: Location, saves: list[Save], reasons: list[str | None]) -> None:
    """By a pointer file, by a link such as `best -> step-10`, or by a kept save that shares or links to its files."""
    owned = {member.path for save in saves for member in members(save)}
    entries = [folder / name for name in sorted(folder.storage.names(folder.path)) if not name.endswith(_TRASH)]
    others = [entry for entry in entries if entry.path not in owned]
    for pointer in others:
        if re.fullmatch(_POINTER, pointer.name) and pointer.is_file() and pointer.source().size <= _POINTER_BYTES:
            text = pointer.head().decode(errors="replace")
            for number, save in enumerate(saves):
                if _names(text, save):
                    reasons[number] = reasons[number] or f"{pointer.name} names it"
    holders = [(other.name, [other]) for other in others]
    holders += [(save.path.name, members(save)) for save, reason in zip(saves, reasons, strict=True) if reason]
    places = [tuple(map(_real, members(save))) for save in saves]
    for name, held in holders:
        targets = {place for member in held for path in (member, *_links(member)) for place in _way_to(path)}
        for number, save in enumerate(saves):
            if reasons[number] is None and any(target.startswith(places[number]) for target in targets):
                reasons[number] = f"{name} refers to it"
                holders.append((save.path.name, members(save)))


def _names(text: str, save: Save) -> bool:
    """Whether a pointer's text has the save's name, with or without its extension, or its step as a word."""
    stem = re.sub(r"\.[A-Za-z][A-Za-z0-9.]*$", "", save.path.name)
    by_name = rf"(?<![\w-]){re.escape(stem)}(?![\w-])"
    return bool(re.search(rf"{by_name}|(?<![\w.:/-])0*{save.step}(?![\w.:/-])|:0*{save.step}[,}}]", text))


def _way_to(path: Location) -> Iterator[str]:
    """Where a path ends up, and each link that it passes on the way there."""
    yield _real(path)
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
    """Asked of the storage anew, not of what the locations remember."""
    fresh = [locate(member.path) for member in members(save)]
    return {file.path: file.status() for file in seals.files_of(fresh)}


def _require_unchanged(run: Run, before: list[dict[str, Status | None]], reasons: list[str | None]) -> None:
    """A confirmation can take long, and the trainer may be saving or pruning meanwhile."""
    now = Run(run.folder.path)
    referred = [save.pinned for save in now.saves]
    _keep_what_is_referred_to(now.folder, now.saves, referred)
    pinned = {save.path for save, reason in zip(now.saves, referred, strict=True) if reason}
    for save, stamps, reason in zip(run.saves, before, reasons, strict=True):
        changed = reason in (None, _NEWEST, _RECENT) and _stamps(save) != stamps
        if changed or (reason is None and save.path in pinned):
            raise RefusedError("it changed after the plan was made", file=save.path, remedy="Nothing was deleted.")


def _delete(run: Run, save: Save) -> None:
    """No moment leaves a part that passes for the whole: a completion marker goes first, then the weights."""
    weights: set[str | None] = set()
    with suppress(CkptError):
        weights = set(map(file_of, run.open(save).checkpoint.weights.values()))
    close_idle_files()

    def urgency(member: Location) -> tuple[bool, bool]:
        files = list(member.files())
        return any(file.source().size for file in files), not any(file.path in weights for file in files)

    storage = run.folder.storage
    doomed = sorted((member for member in members(save) if member.exists()), key=urgency)
    doomed += [seal for seal in seals.seals_of(save.path) if seal.parent == save.path.parent]
    if not run.folder.is_local:
        for file in sorted((file for member in doomed for file in member.files()), key=urgency):
            storage.remove(file.path)
        for member in doomed:
            if storage.status(member.path):
                storage.remove(member.path)
        return
    # A rename is atomic however large the folder is, and nothing looks for checkpoints under the hidden name.
    trash = (run.folder / f".{save.path.name[:50]}{_TRASH}").path
    os.mkdir(trash)
    for number, member in enumerate(doomed):
        if os.path.lexists(member.path):
            os.rename(member.path, os.path.join(trash, f"{number}-{member.name[:50]}"))
    sync(run.folder.path)
    storage.remove(trash)
