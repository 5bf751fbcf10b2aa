"""What training changed: the weights' differences summed by layer and by kind of module."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from ...engine.jobs import Job
from ...engine.measures import Distance
from ...engine.runner import Resources, run
from ...tensors.elementwise import cast
from ...tensors.tensor import Tensor
from ..layers import kind_of, layer_of

Key = TypeVar("Key")


class Change(NamedTuple):
    tensors: int
    changed: int
    """Those that differ by more than a cast from one side's type to the other's."""
    relative: float
    """The norm of B - A over that of A, in the changed tensors."""


class Changes(NamedTuple):
    by_layer: dict[int, Change]
    by_kind: dict[str, Change]

    def titled(self) -> dict[str, Mapping[Any, Change]]:
        return {"layer": self.by_layer, "kind of module": self.by_kind}


def sum_changes(
    pairs: Mapping[str, tuple[Tensor, Tensor]], differing: Collection[str], resources: Resources
) -> Changes:
    """`pairs` are by flat key. Only the `differing` are read again."""
    weights = {
        key.removeprefix("model/"): (a, b)
        for key, (a, b) in pairs.items()
        if key.startswith("model/") and a.dtype.is_float and b.dtype.is_float
    }
    jobs = {
        name: Job(Distance(), _in_one_type(name, *weights[name])) for name in weights if f"model/{name}" in differing
    }
    if not jobs:
        return Changes({}, {})
    results = zip(jobs, run(list(jobs.values()), resources).values, strict=True)
    squares = {name: result for name, result in results if result[0]}

    def summed(group_of: Callable[[str], Key | None]) -> dict[Key, Change]:
        groups: dict[Key, list[str]] = defaultdict(list)
        for name in weights:
            if (group := group_of(name)) is not None:
                groups[group].append(name)
        return {
            group: _change(len(names), [squares[n] for n in names if n in squares]) for group, names in groups.items()
        }

    return Changes(dict(sorted(summed(layer_of).items())), summed(kind_of))


def _in_one_type(name: str, a: Tensor, b: Tensor) -> list[Tensor]:
    narrower = min(b.dtype, a.dtype, key=lambda dtype: dtype.itemsize)
    return [cast(a, narrower, name), cast(b, narrower, name)]


def _change(count: int, squares: list[tuple[float, float]]) -> Change:
    gap, size = (sum(each[side] for each in squares) for side in (0, 1))
    return Change(count, len(squares), math.sqrt(gap / size) if size else math.inf if gap else 0.0)
