"""--verify: resume from the staged output and from its source before the output is committed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...architectures.base_model import adapter_settings
from ...checkpoint.checkpoint import Checkpoint, TrainerState
from ...engine.location import Location
from ...errors import CkptError, UnsupportedError
from ...format import WriteRequest
from ...report import Report
from ...transforms import Transform, apply_transforms
from ...transforms.lora import MergeLora
from ...transforms.quantizing import Dequantize, QuantizeFp8
from ..opening import reopen
from .naming import apply_request
from .request import Request, expected_loss_tolerance, require_extra
from .results import Verification


@dataclass(frozen=True)
class ResumeCheck:
    """A hook for `execute`. The output is resumed as it was written, and the source after the write's `transforms`."""

    source: Checkpoint
    transforms: Sequence[Transform]
    format: str
    request: WriteRequest
    model: str | Callable[..., Any] | None
    native: bool = False

    def __post_init__(self) -> None:
        require_extra()

    def __call__(self, output: Location) -> None:
        result = self._compare(reopen(output, self.format, self.source, self.request.layout.vpp))
        if not (result.ok or result.steps or self.native):
            raise CkptError(
                f"the source cannot be resumed, so the output could not be verified and was discarded: {result.reason}",
                remedy="Write it without --verify, then run verify SOURCE --against OUTPUT with the flags it needs.",
            )
        if not result.ok:
            raise CkptError(f"the output failed --verify and was discarded: {result.reason}")
        self._require_merged(result)
        for entry in result.report:
            self.request.report.add(entry.kind, f"for --verify, {entry.message}")
        self.request.report.add("note", f"verified: {result.reason}")

    def _require_merged(self, merged: Verification) -> None:
        """Both sides of the comparison were merged by ckpttool, so PEFT judges the merge itself."""
        from .session import run_session

        edits = [t for t in self.transforms if t.changes == "model"]
        merge, others = next(iter(edits), None), edits[1:]
        if not isinstance(merge, MergeLora) or self.model is not None:
            return
        if others or not adapter_settings(self.source) or any(isinstance(t, QuantizeFp8) for t in self.transforms):
            self.request.report.add("note", "--verify did not compare the merge with PEFT's own model")
            return
        tolerance = expected_loss_tolerance(merge.base or self.source)
        request = Request(steps=1, weights_only=True, base=merge.base, expected=merged.losses[:1], tolerance=tolerance)
        result = run_session([replace(self.source, trainer=TrainerState(merged.step))], request)
        if not result.ok:
            raise CkptError(f"the merged model differs from PEFT's and was discarded: in PEFT, {result.reason}")
        self.request.report.add("note", "the merged model has the loss that PEFT computes from the adapter")

    def _compare(self, opened: Checkpoint) -> Verification:
        """Resume the source under its own names if possible, so that a renaming that changes the model fails."""
        from .session import run_session

        request = Request(model=self.model, weights_only=not self.request.with_state)
        edits, renames = ([t for t in self.transforms if t.changes == what] for what in ("model", "names"))
        written = replace(opened, path="the output")
        if any(isinstance(each, QuantizeFp8) for each in self.transforms):
            # Rounding to 8 bits is meant to change the loss, so the source is rounded too.
            edits += [QuantizeFp8(), Dequantize(False)]
            written = Dequantize(False).apply(written, Report(True))
            self.request.report.add(
                "note", "--verify rounds the source to fp8 too, so it does not show what that costs"
            )
        edited, report = apply_request(self.source, replace(request, transforms=edits), Report(True)), Report(True)

        def against(source: Checkpoint) -> Verification:
            return run_session([source, written], request, native=(1, opened) if self.native else None)

        renamed = apply_transforms(edited, renames, report)
        if not renames or any(entry.kind == "lost" for entry in report.entries):
            return against(edited)
        with suppress(UnsupportedError):
            if (result := against(edited)).steps:
                return result
        return against(renamed)
