"""--verify: resume from the staged output and from its source before the output is committed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...checkpoint.checkpoint import Checkpoint
from ...engine.location import Location
from ...errors import CkptError, MissingFactError, UnsupportedError
from ...format import Format, WriteRequest
from ...report import Report
from ..opening import open_sound
from .naming import chosen
from .request import Request, require_extra
from .results import Verification


class ResumeCheck:
    """A hook for `execute`. `model` is a factory, as for `verify`.

    The output is resumed as it was written. `exclude`, `names` and `rename` are the conversion's, for the source.
    """

    def __init__(
        self,
        source: Checkpoint,
        target: Format,
        request: WriteRequest,
        *,
        model: str | Callable[..., Any] | None = None,
        exclude: Sequence[str] = (),
        names: str | None = None,
        rename: Mapping[str, str] | None = None,
    ) -> None:
        require_extra()
        self.source, self.target, self.request = source, target, request
        self.resume = Request(model=model, weights_only=not request.with_state, reload=False)
        self.changes = replace(self.resume, exclude=exclude, names=names, rename=rename or {})

    def __call__(self, output: Location) -> None:
        written = replace(reopened(output, self.target.name, self.source, self.request.layout.vpp), path="the output")
        result = self._compared(written)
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

    def _compared(self, written: Checkpoint) -> Verification:
        """The source keeps its own names if it can be resumed under them, so new ones that change the model fail."""
        from .session import run_session

        def resumed(source: Checkpoint) -> Verification:
            return run_session([source, written], self.resume)

        own = chosen(self.source, replace(self.changes, names=None, rename={}), Report())
        report = Report(allow_loss=True)
        renamed = chosen(self.source, self.changes, report) if self.changes.names or self.changes.rename else None
        if renamed is None or any(entry.kind == "lost" for entry in report.entries):
            return resumed(own)
        with suppress(UnsupportedError):
            result = resumed(own)
            if result.steps:
                return result
        return resumed(renamed)


def reopened(path: Location, format_name: str | None, source: Checkpoint, vpp: int | None) -> Checkpoint:
    """Open what was written from `source`. It gets the source's facts only if it needs them, as they hide its own."""
    layout = {"vpp": vpp} if vpp else {}
    try:
        return open_sound(path, format_name, assume=layout).checkpoint
    except MissingFactError:
        return open_sound(path, format_name, source.config, layout).checkpoint
