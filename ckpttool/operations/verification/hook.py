"""--verify: resume from the staged output and from its source before the output is committed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...architectures.config import RUN_FACTS
from ...engine.location import Location
from ...errors import CkptError, MissingFactError
from ...format import Format, WriteRequest
from ...model.checkpoint import Checkpoint
from ..opening import open_sound
from .request import Request, require_extra


class ResumeCheck:
    """A hook for `execute`. `model` is a factory, as for `verify`."""

    def __init__(
        self,
        source: Checkpoint,
        target: Format,
        request: WriteRequest,
        *,
        model: str | Callable[..., Any] | None = None,
        exclude: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
    ) -> None:
        require_extra()
        self.source, self.target, self.request = source, target, request
        self.resume = Request(
            model=model, weights_only=not request.with_state, reload=False, exclude=exclude, rename=rename or {}
        )

    def __call__(self, output: Location) -> None:
        from .session import run_session

        written = replace(reopened(output, self.target.name, self.source, self.request.layout.vpp), path="the output")
        result = run_session([self.source, written], self.resume)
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


def reopened(path: Location, format_name: str | None, source: Checkpoint, vpp: int | None) -> Checkpoint:
    """Open what was written from `source`. It gets the source's facts only if it needs them, as they hide its own."""
    layout = {"vpp": vpp} if vpp else {}
    try:
        return open_sound(path, format_name, assume=layout).checkpoint
    except MissingFactError:
        facts = {key: value for key, value in source.config.items() if key not in RUN_FACTS}
        return open_sound(path, format_name, facts, layout).checkpoint
