"""Deleting the old checkpoints of a run. One goes only when a kept, valid one is shown to replace it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...engine.location import Location, PathLike, locate
from ...engine.resources import Progress, Resources
from ...engine.storage import Status
from ...errors import RefusedError, UsageError
from ...format import Save
from .. import seals
from ..chronology import members
from ..runs import Entry, Run
from .deleting import delete, empty_trash
from .planning import NEWEST, RECENT, Planner
from .references import keep_referenced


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
    planner = Planner(run, entries, max(keep, 1), Resources(jobs, memory, progress), quick)
    reasons = planner.reasons()
    result = Pruning(str(run.folder), list(map(Decision, entries, reasons)))
    if dry_run or not (yes or (confirm and confirm(result))):
        return result
    _require_unchanged(run, before, reasons, planner.relied_on)
    empty_trash(run)
    for save, reason in zip(run.saves, reasons, strict=True):
        if reason is None:
            delete(run, save)
    return result._replace(done=True)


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
    keep_referenced(now.folder, now.saves, referred)
    pinned = {save.path for save, reason in zip(now.saves, referred, strict=True) if reason}
    for save, stamps, reason in zip(run.saves, before, reasons, strict=True):
        changed = (reason in (None, NEWEST, RECENT) or save.path in relied_on) and _stamps(save) != stamps
        if changed or (reason is None and save.path in pinned):
            raise RefusedError("it changed after the plan was made", file=save.path, remedy="Nothing was deleted.")
