"""--expect: the checkpoint against the resume that the user intends."""

from __future__ import annotations

import operator
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ... import registry
from ...checkpoint.checkpoint import Checkpoint, Layout
from ...errors import UsageError, unknown_choice
from ...findings import Finding
from ...tensors import dtypes
from ...text import shorten
from ..opening import Opened
from . import rules

_KEYS = ("step", *Layout._fields, "dtype", "format", "optimizer")
_PRESENT, _ABSENT = ("any", "true", "yes"), ("none", "false", "no")
_WHAT_CHANGES = {"dp": "the global batch, the data position or the random states"}


_BOUND = re.compile(r"([<>]=?)\s*([0-9]{1,18})")
_HOLDS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class _Bounds(list[tuple[str, int]]):
    """Limits on a stored number, where a plain value describes the resume."""


def parse_expectations(expect: Mapping[str, Any]) -> dict[str, Any]:
    """Parse --expect before opening anything, so that a typo is a usage error and not a failed validation."""
    return {key: _parse_value(key, str(value).strip()) for key, value in expect.items()}


def _parse_value(key: str, text: str) -> Any:
    if key not in _KEYS:
        raise unknown_choice("expectation", key, _KEYS)
    if key in ("dtype", "format", "optimizer") and text.startswith(("<", ">")):
        raise UsageError(f"--expect {key} takes no bound, as it is no number", remedy=f"Write {key}=VALUE.")
    if key == "dtype":
        return dtypes.parse(text)
    if key == "format":
        return registry.get(text).name
    if key == "optimizer":
        return text.lower()
    if bounds := [_BOUND.fullmatch(part.strip()) for part in text.split(",") if text[:1] in ("<", ">")]:
        if not all(bounds):
            raise UsageError(f"--expect {key} has the bound {text!r}", remedy=f"Write it like '{key}>=1000'.")
        return _Bounds((match[1], int(match[2])) for match in bounds if match)
    least = 0 if key in ("step", "zero") else 1
    if not (text.isascii() and text.isdigit() and int(text) >= least):
        raise UsageError(f"--expect {key} takes a whole number from {least} up, not {text!r}")
    return int(text)


def expectation_findings(opened: Opened, expect: Mapping[str, Any], given: str) -> Iterator[Finding]:
    """`given` is the path as the user wrote it, for the commands in the remedies."""
    checkpoint, source = opened.checkpoint, shlex.quote(given)
    stored = {
        "step": checkpoint.trainer.step,
        **dict.fromkeys(("tp", "pp", "vpp", "ep"), 1),
        **checkpoint.layout.known(),
    }
    for key, bounds in expect.items():
        for sign, limit in bounds if isinstance(bounds, _Bounds) else ():
            if (found := stored.get(key)) is None or not _HOLDS[sign](found, limit):
                has = f"it records no {key}" if found is None else f"its {key} is {found}"
                yield _failure(checkpoint, f"{has}, but {key}{sign}{limit} was expected", "Use another checkpoint.")
    expect = {key: value for key, value in expect.items() if not isinstance(value, _Bounds)}
    if "step" in expect:
        yield from _step(checkpoint, expect["step"])
    if expect.get("format", checkpoint.format) != checkpoint.format:
        remedy = f"Run `ckpttool convert {source} OUT --to {expect['format']}`."
        yield _failure(checkpoint, f"its format is {checkpoint.format}, not {expect['format']}", remedy)
    if "dtype" in expect:
        yield from _dtype(opened, expect["dtype"], source)
    if "optimizer" in expect:
        yield from _optimizer(opened, expect["optimizer"], source)
    yield from _degrees(opened, {axis: expect[axis] for axis in Layout._fields if axis in expect}, source)
    if "dp" in expect:
        yield from opened.adapter.rank_state_findings(checkpoint, expect["dp"])


def _failure(checkpoint: Checkpoint, message: str, remedy: str) -> Finding:
    return rules.EXPECT_FAILED.finding(message, file=checkpoint.path, remedy=remedy)


def _step(checkpoint: Checkpoint, step: int) -> Iterator[Finding]:
    found = checkpoint.trainer.step
    if found != step:
        message = f"it records no step, so a resume starts at 0, not {step}"
        remedy = "`ckpttool list` on the run folder shows the steps that were saved."
        yield _failure(checkpoint, message if found is None else f"it is at step {found}, not {step}", remedy)


def _dtype(opened: Opened, dtype: dtypes.DType, source: str) -> Iterator[Finding]:
    """The dtype of most elements counts, since norms and buffers often stay wider."""
    checkpoint, adapter, elements = opened.checkpoint, opened.adapter, Counter[dtypes.DType]()
    for tensor in checkpoint.weights.values():
        elements[tensor.dtype] += tensor.numel if tensor.dtype.is_float or not dtype.is_float else 0
    if not elements:
        yield rules.EXPECT_UNKNOWN.finding("it has no weights, and so no dtype", file=checkpoint.path)
    elif (found := elements.most_common(1)[0][0]) != dtype:
        message = f"the weights are {found}, not {dtype}; a loader casts them silently, or aborts"
        if adapter.can_write and not adapter.takes_template and dtype.name in (adapter.weight_dtypes or [dtype.name]):
            state = " --with-state" * (checkpoint.has_state and adapter.state == "on request")
            remedy = f"Run `ckpttool convert {source} OUT --to {adapter.name}{state} --dtype {dtype}`."
        else:
            remedy = (
                f"{adapter.name} cannot be written in {dtype}. `ckpttool convert {source} OUT --to safetensors "
                f"--dtype {dtype}` exports the weights."
            )
        yield _failure(checkpoint, message, remedy)


def _optimizer(opened: Opened, kind: str, source: str) -> Iterator[Finding]:
    checkpoint, to = opened.checkpoint, "" if opened.adapter.is_model_folder else " --to safetensors"
    kinds = [optimizer.kind for optimizer in checkpoint.optimizers]
    drop = f"`ckpttool convert {source} OUT{to} --weights-only` writes the model without it."
    if kind in _ABSENT:
        if kinds:
            yield _failure(checkpoint, "it has an optimizer, but none was expected", drop)
    elif not kinds:
        remedy = "Use a checkpoint that was saved with its optimizer."
        yield _failure(checkpoint, "it has no optimizer, so a resume starts a new one or aborts", remedy)
    elif kind not in (*_PRESENT, *kinds):
        if None in kinds:
            yield rules.EXPECT_UNKNOWN.finding(f"the files do not say if the optimizer is {kind}", file=checkpoint.path)
        else:
            yield _failure(checkpoint, f"the optimizer is {shorten(kinds)}, not {kind}", drop)


def _degrees(opened: Opened, degrees: dict[str, int], source: str) -> Iterator[Finding]:
    checkpoint, adapter = opened.checkpoint, opened.adapter
    saved = checkpoint.layout.known()
    # An unrecorded model-parallel degree is 1. An unrecorded dp or ZeRO stage is unknown.
    unsplit = dict.fromkeys(("tp", "pp", "vpp", "ep"), 1)
    other = {axis: degree for axis, degree in degrees.items() if degree != {**unsplit, **saved}.get(axis)}
    flags = " ".join(f"--{axis} {degree}" for axis, degree in other.items() if axis in adapter.axes)
    for axis, degree in other.items():
        outcome = adapter.on_resume(checkpoint, axis, degree)
        if outcome == "fine":
            continue
        if axis in adapter.axes:
            remedy = f"Run `ckpttool reshard {source} OUT {flags}`."
        else:
            remedy = f"Resume with the saved {axis}, or convert it to a format that `ckpttool formats` can reshard."
        found = f"it was saved with {axis} {saved.get(axis, 1)}"
        if axis not in saved and axis not in unsplit:
            message = f"the files do not record {axis}; unless it was {degree}, the resume {outcome}"
            yield rules.EXPECT_UNKNOWN.finding(message, file=checkpoint.path, remedy=remedy)
        elif outcome == "aborts":
            message = f"{found}, and {adapter.name} aborts when resumed with {axis} {degree}"
            yield rules.RESUME_ABORTS.finding(message, file=checkpoint.path, remedy=remedy)
        else:
            changes = _WHAT_CHANGES.get(axis, "which values each rank gets")
            message = f"{found}; with {axis} {degree}, {adapter.name} resumes but silently changes {changes}"
            yield rules.RESUME_CHANGES.finding(message, file=checkpoint.path, remedy=remedy)
