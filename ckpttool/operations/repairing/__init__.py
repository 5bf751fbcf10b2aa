"""`repair`: mend files in an overlay of the source, then values in the opened checkpoint, and write the result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ... import registry
from ...engine.location import Location, PathLike, locate
from ...engine.resources import Progress, Resources
from ...errors import CkptError, RefusedError, UsageError
from ...findings import Finding
from ...format import ReadRequest
from ...report import Entry, Report
from ..facts import given_facts
from ..opening import Openable
from ..writing import execute, written_json
from .examining import Examiner
from .planning import plan_repair


class Repair(NamedTuple):
    """What was written or, after a dry run, what would be."""

    source: str
    destination: str
    format: str
    was_sound: bool
    """Nothing needed mending, so the output is a copy."""
    found: list[Finding]
    """What was wrong."""
    files: dict[str, int]
    """Sizes by name."""
    report: list[Entry]
    dry_run: bool

    def to_json(self) -> dict[str, Any]:
        return {
            "schema_version": 1,
            **self._asdict(),
            "found": [finding._asdict() for finding in self.found],
            **written_json(self.files, self.report),
        }


def repair(
    source: Openable,
    destination: PathLike,
    *,
    previous: Openable | None = None,
    source_format: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    assume: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    force: bool = False,
    allow_loss: bool = False,
    sync: bool = True,
    jobs: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Repair:
    """Write a sound checkpoint in the source's format and layout, or raise `RefusedError` with what cannot be mended.

    The arguments are the flags of `ckpttool repair`. Of a run folder it takes the newest save, even if that is broken.
    """
    request = ReadRequest(given_facts(config, assume), registry.given_options(options))
    examiner = Examiner(source_format, request, Resources(jobs, memory, progress))
    # Losses are collected first, so that --allow-loss is only suggested where it leads to a sound checkpoint.
    report, target = Report(allow_loss=True), locate(str(destination))
    earlier = None if previous is None else _files_of(previous)
    planned = plan_repair(_files_of(source), target, earlier, examiner, report)
    if dry_run or (_losses(report) and not allow_loss):
        planned.rehearse(examiner)
    if (losses := _losses(report)) and not allow_loss:
        message = f"it can be repaired, but not exactly: {'; '.join(losses)}"
        raise RefusedError(message, file=planned.source, remedy="Pass --allow-loss to accept the loss.")
    report.allow_loss = allow_loss
    plan = planned.plan
    if dry_run:
        plan.require_writable(force)
    else:

        def check(output: Location) -> None:
            planned.require_sound(output, examiner)

        execute(plan, report, examiner.resources, force=force, sync=sync, before_commit=[check])
    where = str(planned.source), str(target), planned.format
    return Repair(*where, planned.was_sound, planned.found, plan.sizes(), report.entries, dry_run)


def _files_of(given: Openable) -> Location:
    """A repair is of files, so an opened checkpoint stands for those that it was read from."""
    if not isinstance(given, Mapping):
        return locate(given)
    from ..diff import diff

    if not (path := getattr(given, "path", "")) or not diff(given, path):
        remedy = "Give its path, or write it with `convert` first."
        raise UsageError("only files can be repaired, and this was made or changed in memory", remedy=remedy)
    return locate(path)


def _losses(report: Report) -> list[str]:
    return [entry.message for entry in report.entries if entry.kind in ("lost", "made up")]


def repair_flags(source: Location, destination: Location, settings: Mapping[str, Any]) -> list[str] | None:
    """The flags with which `repair` mends what `validate` found with these settings, or None if it cannot."""
    options = registry.given_options({key: settings[key] for key in registry.options() if key in settings})
    request = ReadRequest(given_facts(settings.get("config"), settings.get("assume")), options)
    resources = Resources(settings.get("jobs"), settings.get("memory"))
    examiner = Examiner(settings.get("source_format"), request, resources, bool(settings.get("quick")))
    report = Report(allow_loss=True)
    try:
        planned = plan_repair(source, destination, None, examiner, report)
        planned.rehearse(examiner)
    except (CkptError, OSError):
        return None
    return None if planned.was_sound else ["--allow-loss"] * bool(_losses(report))
