"""Carrying out a write: stage, copy while checking, commit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import faults
from ..checkpoint.checkpoint import Checkpoint
from ..engine.commit import Staging, open_staging
from ..engine.jobs import Check, collect_findings
from ..engine.location import SEAL_PATTERN, Location, locate, seals_of
from ..engine.output import OutputFile
from ..engine.runner import Resources, Results
from ..engine.writer import Work
from ..errors import CkptError, RefusedError
from ..report import Entry, Report
from ..tensors.build import sources_of
from ..tensors.inert import nodes_in
from ..tensors.source import MemorySource
from ..tensors.tensor import Tensor
from ..text import format_size
from .destination import entries, require_no_overlap, require_replaceable
from .integrity import checksum_findings

if TYPE_CHECKING:
    from ..engine.remote_commit import RemoteStaging


class Plan(NamedTuple):
    inputs: Sequence[Checkpoint]
    """The source, and every other checkpoint whose tensors are read."""
    files: Sequence[OutputFile]
    checks: Sequence[Check]
    """They need values, so they run during the copy and can stop the commit."""
    destination: Location
    intent: str = ""
    """The transforms and options that shaped it."""
    given: Location | None = None
    """SRC as the user gave it, which may be a whole run."""

    def require_no_overlap(self) -> None:
        targets = entries(self.destination, self.files)
        held: list[object] = [segment for file in self.files for segment in file.segments]
        if existing := [target for target in targets if target.exists()]:
            # A new entry may go into a run folder, but nothing of the source is replaced, whether it is copied or not.
            require_no_overlap(existing, filter(None, [self.given]))
            parts = [[source.tensors(), source.files, source.native, source.trainer.rng] for source in self.inputs]
            held += nodes_in(parts, Tensor)
        files = sources_of(tensor for tensor in held if isinstance(tensor, Tensor))
        names = [file.name for file in files if not isinstance(file, MemorySource)]
        require_no_overlap(targets, filter(None, [*(source.path for source in self.inputs), *names]))

    def require_replaceable(self, force: bool) -> None:
        if self.destination.is_dir() and any(not file.path for file in self.files):
            raise RefusedError("it is a folder, but the output is a file", file=self.destination, remedy="Name a file.")
        for target in entries(self.destination, self.files):
            require_replaceable(target, force, {file.path.partition("/")[0] for file in self.files})

    def require_writable(self, force: bool) -> None:
        """For a dry run: the refusals of `execute` that need no writing."""
        self.require_no_overlap()
        self.require_replaceable(force)

    def sizes(self) -> dict[str, int]:
        """By the files' paths in DST, or by DST's own name if it is one file."""
        return {file.path or self.destination.name: file.size for file in self.files}

    def check_results(self, results: Results, report: Report) -> None:
        for source in self.inputs:
            for finding in checksum_findings(source, (bad for bad in results.corrupt if bad[0] in source.checksums)):
                raise finding.error()
        findings = collect_findings(self.checks, results.values)
        if diverged := [finding for finding in findings if finding.code == "non-finite"]:
            first = diverged[0]
            more = f", and {len(diverged) - 1:,} more weights are not finite" if len(diverged) > 1 else ""
            report.lose(f"{first.tensor}: {first.message}{more}", "Use an earlier checkpoint.")
        for finding in (finding for finding in findings if finding not in diverged):
            if finding.code in (faults.REPLICAS_DIFFER.code, faults.REPLICAS_DRIFTED.code):
                own_remedy = finding.remedy if finding.remedy != faults.REPLICAS_DIFFER.remedy else None
                report.lose(f"{finding.tensor}: {finding.message}; only the first can be kept", own_remedy or "")
            elif finding.code == faults.TRAINED_PADDING.code:
                remedy = finding.remedy or "Keep them with --assume vocab_size=<the padded size>."
                report.lose(f"{finding.tensor}: {finding.message}", remedy)
            elif finding.severity == "error":
                raise finding.error()
            else:
                report.add("note", f"in the source, {finding}")


def written_json(sizes: Mapping[str, int], report: Sequence[Entry]) -> dict[str, Any]:
    """The fields of --json that every command which writes a checkpoint has."""
    return {
        "files": [{"path": path, "size": size} for path, size in sizes.items()],
        "report": [entry._asdict() for entry in report],
    }


def execute(
    plan: Plan,
    report: Report,
    resources: Resources,
    *,
    force: bool,
    sync: bool,
    resume: bool = False,
    before_commit: Sequence[Callable[[Location], None]] = (),
) -> None:
    """`before_commit` gets the staged output, and may raise to discard it."""
    if len({(file.path, file.beside) for file in plan.files}) != len(plan.files):
        raise CkptError("two output files would have the same name", file=plan.destination)
    plan.require_no_overlap()
    staging: AbstractContextManager[Staging | RemoteStaging]
    if plan.destination.is_local:
        staging = open_staging(plan.destination.path, sync=sync, resume=resume)
    else:
        from ..engine import remote_commit

        staging = remote_commit.open_staging(
            plan.destination.path, readable=bool(before_commit), resume=resume, force=force
        )
    checksums = [checksum for source in plan.inputs for checksum in source.checksums]
    work = Work(plan.files, [check.job for check in plan.checks], checksums, report.lose, plan.intent)
    stage, replaced = None, None
    try:
        with staging as stage:
            # List DST only now, because opening the staging may have restored it after a killed run.
            replaced = stage.listing(plan.files)
            plan.require_replaceable(force)
            plan.check_results(stage.write(work, resources), report)
            if resume:
                note = f"resumed after {format_size(stage.reused)}" if stage.reused else "there was nothing to resume"
                report.add("note", note)
            for hook in before_commit:
                hook(stage.output)
            stage.commit(plan.files, replaced)
    except KeyboardInterrupt:
        if stage and stage.is_committed():
            raise KeyboardInterrupt(f"{plan.destination} was already committed, and is whole") from None
        raise KeyboardInterrupt("nothing was committed. A long write can go on with --resume") from None
    except OSError as error:
        what = "it is in place, but flushing or tidying up failed" if stage and stage.is_committed() else None
        message = f"{what or 'it could not be written'}: {error.strerror or error}"
        raise CkptError(message, file=plan.destination, remedy="Check the free space and permissions.") from error
    finally:
        if stage and replaced and stage.is_committed():
            _remove_seals(plan.destination, report)


def _remove_seals(destination: Location, report: Report) -> None:
    if not fnmatchcase(destination.name, SEAL_PATTERN):
        for seal in seals_of(locate(destination.path)):
            seal.storage.remove(seal.path)
            report.add("dropped", "the SHA-256 list that `ckpttool seal` made for the replaced checkpoint")
