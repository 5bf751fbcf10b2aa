"""The files beside the weights. Any that is not known to be bookkeeping counts."""

from __future__ import annotations

from typing import Any

from ...architectures.side_files import GENERATION_CONFIG, is_bookkeeping
from ...checkpoint.checkpoint import Checkpoint
from ...engine.jobs import Job
from ...engine.measures import Compare
from ...engine.runner import Resources, run
from ...errors import DamagedError
from ...tensors import tree_json
from ...tensors.tensor import Tensor
from ...text import shorten
from . import Outcome, against, can_store, format_of
from .configs import differing_settings, settings_of

_TEXT_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".py")
_LARGEST_JSON = 1 << 26


def compare_files(
    a: Checkpoint, b: Checkpoint, outcome: Outcome, resources: Resources, *, weights_only: bool, any_dtype: bool
) -> None:
    ours, theirs = ({n: data for n, data in side.files.items() if not is_bookkeeping(n)} for side in (a, b))
    if a.files_are_rebuilt != b.files_are_rebuilt and (ours or theirs):
        unlike = [
            name for name in {**ours, **theirs} if not name.endswith(".jinja") or name not in ours.keys() & theirs
        ]
        outcome.not_compared.append(f"{shorten(unlike)}, since one format keeps their content in its own form")
        ours, theirs = ({n: data for n, data in side.items() if n not in unlike} for side in (ours, theirs))
    for label, holder, other, names in ("A", a, b, ours.keys() - theirs), ("B", b, a, theirs.keys() - ours):
        has_place = _has_place_for_files(other, holder)
        lost = [name for name in sorted(names) if has_place and not (weights_only and name.endswith(_TEXT_SUFFIXES))]
        if has_place and format_of(other).state == "never" and holder.config and not other.config and not weights_only:
            outcome.add("config", "config", f"only in {label}")
        for name in lost:
            outcome.add("file", name, f"only in {label}")
        if rest := sorted(names.difference(lost)):
            outcome.not_compared.append(f"{shorten(rest)}, which only {label} holds")
    shared = [name for name in ours if name in theirs]
    alike = [name for name in shared if ours[name].shape == theirs[name].shape]
    results = run([Job(Compare(), (ours[name], theirs[name])) for name in alike], resources).values if alike else []
    equal = {name for name, gaps in zip(alike, results, strict=True) if not (gaps and gaps[0].differing)}
    for name in shared:
        if name not in equal:
            _compare_contents(name, ours[name], theirs[name], outcome, any_dtype)


def _has_place_for_files(side: Checkpoint, other: Checkpoint) -> bool:
    """A container or a trainer's format may have been written without files. A model folder always has a place."""
    adapter = format_of(side)
    is_folder = can_store(side, "files") and not adapter.is_container
    return bool(side.files.keys() - {GENERATION_CONFIG}) or (
        is_folder and (adapter.state == "never" or side.format == other.format)
    )


def _compare_contents(name: str, first: Tensor, second: Tensor, outcome: Outcome, any_dtype: bool) -> None:
    x, y = (_json_in(data) if name.endswith(".json") else None for data in (first, second))
    if x is None or y is None:
        outcome.add("file", name, "the bytes differ")
    elif "config" in name and isinstance(x, dict) and isinstance(y, dict):
        for key, ours, theirs in differing_settings(settings_of(x), settings_of(y)):
            if not (any_dtype and key.endswith("dtype")):
                outcome.add("config", f"{name} {key}", against(ours, theirs))
    elif x != y:
        outcome.add("file", name, "the contents differ")


def _json_in(data: Tensor) -> Any:
    try:
        return tree_json.parse(data.tobytes(), object) if data.nbytes <= _LARGEST_JSON else None
    except DamagedError:
        return None
