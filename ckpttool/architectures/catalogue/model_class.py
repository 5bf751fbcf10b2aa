"""A catalogued class under one config: which tensors it has, and the names that each has in memory and when saved."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from .entry import NUMBER, Condition, Entry, Node, SavedAs, Tie, examples_of, nodes_of, template_of
from .store import Release

UNKNOWN = object()
"""The value of a key that the config lacks and would derive from others."""


class Conversion(NamedTuple):
    """A row of `Entry.saved` for one tensor, with its numbers filled in. `*` still counts experts."""

    live: str
    saved: list[str]
    how: str


@dataclass(frozen=True, eq=False)
class ModelClass:
    name: str
    releases: Sequence[Release]
    entry: Entry
    config: Mapping[str, Any]

    def setting(self, key: str) -> Any:
        """A config value by its dotted path, under any spelling, or its default."""
        *path, _ = key.split(".")
        part: Any = self.config
        for step in path:
            if not isinstance(part := part.get(step), Mapping):
                return UNKNOWN
        for spelling in (*self.entry["synonyms"].get(key, ()), key):
            if (name := spelling.rpartition(".")[2]) in part:
                return part[name]
        return self.entry["defaults"].get(key, UNKNOWN)

    def holds(self, condition: Condition | None) -> bool | None:
        """None if there is no condition, or the config does not say."""
        if condition is None or (value := self.setting(condition[0])) is UNKNOWN:
            return None
        return bool(value) == condition[1]

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return _tables(_Same(self.entry)).nodes

    def tensor(self, name: str) -> Node | None:
        """The tensor that has this name in memory."""
        node = self.nodes.get(template_of(name))
        return None if node is None or "children" in node else node

    def has_tensors(self, names: Iterable[str]) -> bool:
        """Whether each of these is a tensor's name in memory."""
        return None not in map(self.tensor, examples_of(names).values())

    def ties(self) -> list[Tie]:
        """Those that the config does not rule out. Of the switches that it may lack, only the embedding's is on."""

        def may_hold(when: Condition) -> bool:
            held = self.holds(when)
            return when[0].endswith("tie_word_embeddings") == when[1] if held is None else held

        return [tie for tie in map(Tie._make, self.entry["ties"]) if isinstance(tie.when, bool) or may_hold(tie.when)]

    def saved_as(self, live: str) -> Conversion | None:
        """None if the tensor is saved under its own name."""
        return next((row for row in _apply(self._rows[0], live) if row.how != "formerly"), None)

    def loaded_from(self, saved: str) -> list[Conversion]:
        """The tensors that a saved one goes into, unless it keeps its name."""
        return list(_apply(self._rows[1], saved))

    @cached_property
    def _rows(self) -> tuple[_Rows, _Rows]:
        return _tables(_Same(self.entry)).rows

    def parts(self) -> list[tuple[str, tuple[str, str, str]]]:
        return _tables(_Same(self.entry)).parts

    def with_part(self, prefix: str, path: str, inner: Entry) -> ModelClass:
        """With another model under `prefix`, whose config lies at `path`."""
        entry, start = self.entry, f"{prefix}."
        part = _with_key_prefix(inner["root"], path)
        rows = [row for row in map(SavedAs._make, entry["saved"]) if row.live.startswith(start)]
        saved = [row for row in map(SavedAs._make, entry["saved"]) if not row.live.startswith(start)]
        own = {row.live: row for row in map(SavedAs._make, inner["saved"]) if row.how != "formerly"}
        for how in ("renamed", "formerly"):
            # What the outer model does to the inner one's names shows in the prefix that they share when saved.
            steps = zip(*(row.saved[0].split(".") for row in rows if row.how == how), strict=False)
            shared = takewhile(lambda step: len(set(step)) == 1, steps)
            outer_prefix = "".join(f"{step[0]}." for step in shared) or start
            if outer_prefix == start and how == "formerly":
                continue
            for name, node in nodes_of(part):
                row = own.get(name, SavedAs(name, [name], "renamed"))
                if "children" not in node and (outer_prefix != start or name in own):
                    names = [outer_prefix + name for name in row.saved]
                    saved.append(SavedAs(start + name, names, how if row.how == "renamed" else row.how))
        grafted: Entry = {
            **entry,
            "root": _with_node(entry["root"], prefix.split("."), part),
            "saved": saved,
            "ties": [*entry["ties"], *(Tie(start + alias, start + owner, False) for alias, owner, _ in inner["ties"])],
            "defaults": {key: value for key, value in entry["defaults"].items() if not key.startswith(path)}
            | {path + key: value for key, value in inner["defaults"].items()},
            "synonyms": entry["synonyms"] | {path + key: others for key, others in inner["synonyms"].items()},
        }
        return replace(self, entry=grafted)


_Rows = dict[str, list[tuple[list[str], SavedAs]]]
_MARK = re.compile(rf"[#*]|{NUMBER.pattern}")


class _Same(NamedTuple):
    """An entry as a key. The store gives the same object each time."""

    entry: Entry

    def __hash__(self) -> int:
        return id(self.entry)


class _Tables(NamedTuple):
    nodes: dict[str, Node]
    parts: list[tuple[str, tuple[str, str, str]]]
    rows: tuple[_Rows, _Rows]
    """By live name, and by saved name."""


@lru_cache(maxsize=512)
def _tables(key: _Same) -> _Tables:
    nodes = dict(nodes_of(key.entry["root"]))
    by_live: _Rows = defaultdict(list)
    by_saved: _Rows = defaultdict(list)
    for row in map(SavedAs._make, key.entry["saved"]):
        for rows, name in ((by_live, row.live), *((by_saved, name) for name in row.saved)):
            rows[template_of(name).replace("*", "#")].append((_MARK.findall(name), row))
    parts = [(prefix, node["part"]) for prefix, node in nodes.items() if prefix and "part" in node]
    return _Tables(nodes, parts, (by_live, by_saved))


def _apply(rows: _Rows, name: str) -> Iterator[Conversion]:
    for marks, row in rows.get(template_of(name), ()):
        pairs = list(zip(marks, NUMBER.findall(name), strict=False))
        if all(mark in ("#", "*", number) for mark, number in pairs):
            numbers = [number for mark, number in pairs if mark == "#"]
            live, *saved = (pattern.replace("#", "{}").format(*numbers) for pattern in (row.live, *row.saved))
            yield Conversion(live, saved, row.how)


def _with_node(root: Node, path: Sequence[str], node: Node) -> Node:
    if not path:
        return node
    return {**root, "children": root["children"] | {path[0]: _with_node(root["children"][path[0]], path[1:], node)}}


def _with_key_prefix(node: Node, path: str) -> Node:
    result = node.copy()
    if "children" in node:
        result["children"] = {name: _with_key_prefix(child, path) for name, child in node["children"].items()}
    if "when" in node:
        result["when"] = (path + node["when"][0], node["when"][1])
    if "length" in node:
        result["length"] = path + node["length"]
    if "axes" in node:
        result["axes"] = {axis: path + key for axis, key in node["axes"].items()}
    return result
