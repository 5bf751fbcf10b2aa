"""The parts of `diff` other than comparing values, and how they say what they found."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ... import registry
from ...checkpoint.checkpoint import Checkpoint
from ...format import Format, Part


class Difference(NamedTuple):
    kind: str
    """`only in A`, `only in B`, `shape`, `dtype`, `values`, `config`, `file` or `state`."""
    name: str
    message: str
    differing: int | None = None
    elements: int | None = None
    max_abs: float | None = None
    max_rel: float | None = None


@dataclass
class Outcome:
    differences: list[Difference] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def add(self, kind: str, name: str, message: str) -> None:
        self.differences.append(Difference(kind, name, message))


def format_of(checkpoint: Checkpoint) -> Format:
    return registry.formats().get(checkpoint.format) or Format()


def can_store(checkpoint: Checkpoint, part: Part) -> bool:
    return part in format_of(checkpoint).keeps


def is_same(x: Any, y: Any, *, rounded: bool = True) -> bool:
    """With `rounded`, numbers may differ as they do once a framework stores them in float32, or with six digits."""
    if isinstance(x, list | tuple) and isinstance(y, list | tuple):
        return len(x) == len(y) and all(is_same(*pair, rounded=rounded) for pair in zip(x, y, strict=True))
    if isinstance(x, float) and isinstance(y, float):
        tolerance = 5e-6 if rounded and not (x.is_integer() and y.is_integer()) else 0
        return math.isclose(x, y, rel_tol=tolerance) or (math.isnan(x) and math.isnan(y))
    return bool(x == y)


def against(x: Any, y: Any) -> str:
    return " against ".join("nothing" if value is None else f"{value!r:.60}" for value in (x, y))
