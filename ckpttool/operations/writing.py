"""Carrying out a write: stage, copy while checking, commit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import faults
from ..engine.commit import staged
from ..engine.jobs import Check, judged
from ..engine.location import Location, locate
from ..engine.output import OutputFile
from ..engine.runner import Resources, Results
from ..engine.writer import write_files
from ..errors import CkptError
from ..model.checkpoint import Checkpoint
from ..model.tensor import Tensor
from ..report import Report
from .destination import entries, require_apart, require_replaceable
from .integrity import checksum_findings


class Plan(NamedTuple):
    source: Checkpoint
    files: Sequence[OutputFile]
    checks: Sequence[Check]
    """They need values, so they run during the copy and can stop the commit."""
    destination: Location

    def require_writable(self, force: bool) -> bool:
        """Say whether the write replaces anything."""
        tensors = (segment for file in self.files for segment in file.segments if isinstance(segment, Tensor))
        read = {view.source.name for tensor in tensors for view in tensor.views()}
        targets = entries(self.destination, self.files)
        require_apart(targets, [name for name in (self.source.path, *read) if name not in ("", "memory")])
        return any([require_replaceable(target, force) for target in targets])  # noqa: C419

    def judge(self, results: Results, report: Report) -> None:
        for finding in checksum_findings(self.source, results.corrupt):
            raise finding.error()
        for finding in judged(self.checks, results.values):
            if finding.code in (faults.REPLICAS_DIFFER.code, faults.REPLICAS_DRIFTED.code):
                report.lose(f"{finding.tensor}: {finding.message}; only the first can be kept")
            elif finding.code == faults.TRAINED_PADDING.code:
                report.lose(
                    f"{finding.tensor}: {finding.message}", "Keep them with --assume vocab_size=<the padded size>."
                )
            elif finding.severity == "error":
                raise finding.error()
            else:
                report.add("note", str(finding))


def execute(
    plan: Plan,
    report: Report,
    resources: Resources,
    *,
    force: bool,
    sync: bool,
    before_commit: Sequence[Callable[[Location], None]] = (),
) -> None:
    """`before_commit` gets the staged output, and may raise to discard it."""
    try:
        with staged(plan.destination.path) as staging:
            replace = plan.require_writable(force)
            staging.require_space(sum(file.size for file in plan.files))
            files = {staging.path_of(file): file for file in plan.files}
            if len(files) != len(plan.files):
                raise CkptError("two output files would have the same name", file=plan.destination)
            jobs = [check.job for check in plan.checks]
            plan.judge(
                write_files(files, jobs, plan.source.checksums, resources, on_loss=report.lose, sync=sync), report
            )
            for hook in before_commit:
                hook(locate(staging.output))
            staging.commit(plan.files, replace=replace, sync=sync)
    except OSError as error:
        message = f"it could not be written: {error.strerror or error}"
        raise CkptError(
            message, file=plan.destination, remedy="Nothing was changed. Check free space and permissions."
        ) from error
