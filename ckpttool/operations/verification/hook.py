"""--verify: resume from the staged output and from its source before the output is committed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...checkpoint.checkpoint import Checkpoint
from ...engine.location import Location
from ...errors import CkptError, UnsupportedError
from ...format import WriteRequest
from ...report import Report
from ...transforms import Transform, apply_transforms
from ..opening import reopen
from .naming import apply_request
from .request import Request, require_extra
from .results import Verification


@dataclass(frozen=True)
class ResumeCheck:
    """A hook for `execute`. The output is resumed as it was written, and the source after the write's `transforms`."""

    source: Checkpoint
    transforms: Sequence[Transform]
    format: str
    request: WriteRequest
    model: str | Callable[..., Any] | None

    def __post_init__(self) -> None:
        require_extra()

    def __call__(self, output: Location) -> None:
        written = replace(reopen(output, self.format, self.source, self.request.layout.vpp), path="the output")
        result = self._compare(written)
        if not (result.ok or result.steps):
            raise CkptError(
                f"the source cannot be resumed, so the output could not be verified and was discarded: {result.reason}",
                remedy="Write it without --verify, then run verify SOURCE --against OUTPUT with the flags it needs.",
            )
        if not result.ok:
            raise CkptError(f"the output failed --verify and was discarded: {result.reason}")
        for entry in result.report:
            self.request.report.add(entry.kind, f"for --verify, {entry.message}")
        self.request.report.add("note", f"verified: {result.reason}")

    def _compare(self, written: Checkpoint) -> Verification:
        """Resume the source under its own names if possible, so that a renaming that changes the model fails."""
        from .session import run_session

        request = Request(model=self.model, weights_only=not self.request.with_state)
        edits, renames = ([t for t in self.transforms if t.changes == what] for what in ("model", "names"))
        edited, report = apply_request(self.source, replace(request, transforms=edits), Report(True)), Report(True)
        renamed = apply_transforms(edited, renames, report)
        if not renames or any(entry.kind == "lost" for entry in report.entries):
            return run_session([edited, written], request)
        with suppress(UnsupportedError):
            if (result := run_session([edited, written], request)).steps:
                return result
        return run_session([renamed, written], request)
