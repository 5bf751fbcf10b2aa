"""What the catalogue holds for one transformers class. Entries are plain JSON, typed here."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypedDict

NUMBER = re.compile(r"[0-9](?:(?<![^.\0].)|(?<=\.expert_.))[0-9]{0,8}(?![^.\0])")
"""A place in a list of modules, within a tensor's name. Starting with the digit makes the search much faster."""

Condition = tuple[str, bool]
"""A config key, by its dotted path, and whether it must be set or unset."""


class Node(TypedDict, total=False):
    """A module, or a tensor if it has no children. The items of a list of modules share one child, `#`."""

    children: dict[str, Node]
    forms: list[list[str]]
    """Each list of children that was seen, in order. Absent if that is always all of them."""
    when: Condition
    """It exists exactly if this holds."""
    length: str
    """The config key that gives the length of this list."""
    part: tuple[str, str, str]
    """The config path, model type and class of a whole model inside another. The config may choose another type."""
    tp: str
    """Its style in transformers' plan for tensor parallelism."""
    kind: Literal["frozen", "buffer"]
    """Absent for a parameter that is trained."""
    decay: bool | None
    """Whether Trainer gives it weight decay. Absent means that it does, and None that it varies along a list."""
    float32: list[str]
    """The 16-bit types under which transformers keeps it in float32."""
    axes: dict[str, str]
    """The config keys that give its size, by axis."""


class Tie(NamedTuple):
    alias: str
    owner: str
    when: Condition | bool
    """True if always, and False if only under settings that no one key decides."""


class SavedAs(NamedTuple):
    """A tensor's name in memory, and its names in a saved model. `#` carries a number over; `*` counts experts."""

    live: str
    saved: list[str]
    how: Literal["renamed", "formerly", "experts", "split", "part", "transposed", "other"]
    """`formerly` is a name that is saved only if it was loaded. `experts` unstacks, then cuts rows as `split` does.

    Each `part` is an equal share of the saved tensor's rows, in the order in which they are listed.
    """


class Entry(TypedDict):
    base: str
    """The prefix that the names of the model without its head lack."""
    root: Node
    ties: list[Tie]
    saved: list[SavedAs]
    optional: list[str]
    """Regular expressions for the tensors that the loader does not miss."""
    ignored: list[str]
    """Regular expressions for the tensors that the loader skips on purpose."""
    defaults: dict[str, Any]
    """The default of each config key that the entry names."""
    synonyms: dict[str, list[str]]


@lru_cache(maxsize=1 << 18)
def template_of(name: str) -> str:
    return sys.intern(NUMBER.sub("#", name))


def by_template(names: Iterable[str]) -> Mapping[str, Sequence[str]]:
    """The names that differ only in their numbers, in order. A large model has few such kinds."""
    return _by_template(tuple(names))


@lru_cache(maxsize=4)
def _by_template(names: tuple[str, ...]) -> dict[str, list[str]]:
    # One search of all the names takes half as long as a search of each.
    templates = NUMBER.sub("#", "\0".join(names)).split("\0")
    groups = defaultdict(list)
    for template, name in zip(
        templates if len(templates) == len(names) else map(template_of, names), names, strict=True
    ):
        groups[template].append(name)
    return dict(groups)


def examples_of(names: Iterable[str]) -> dict[str, str]:
    """The last name of each template."""
    return {template: alike[-1] for template, alike in by_template(names).items()}


def nodes_of(node: Node, path: str = "") -> Iterator[tuple[str, Node]]:
    """The node and all below it, each with its template."""
    yield path, node
    for name, child in node.get("children", {}).items():
        yield from nodes_of(child, f"{path}.{name}" if path else name)
