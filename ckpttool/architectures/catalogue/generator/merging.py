"""Adding one release's observations to a catalogue."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..entry import Entry, Node, nodes_of
from ..store import ANY_TYPE, ModelType, Record, Release, write_store
from .observing import Observations
from .summary import summarise


def add_release(known: ModelType, release: Release, classes: Sequence[Observations]) -> ModelType:
    """A class that has not changed keeps its entry, and gains the release. Those of one class stay together."""
    releases = {(record.name, record.text): {*record.releases} - {release} for record in known.records}
    for seen in classes:
        releases.setdefault((seen.name, json.dumps(summarise(seen), separators=(",", ":"))), set()).add(release)
    records = [Record(name, sorted(own), text) for (name, text), own in releases.items() if own]
    keys = dict(known.keys)
    for key in (key for seen in classes[:1] for key in seen.probes[0].settings):
        if "." not in key and not key.startswith("_"):
            span = [release, *keys.get(key, ())]
            keys[key] = [min(span), max(span)]
    synonyms = {other: key for seen in classes[:1] for other, key in seen.synonyms.items() if "." not in other}
    return ModelType(keys, known.synonyms | synonyms, sorted(records))


def save(path: Path, model_types: Mapping[str, ModelType]) -> None:
    root = _union([record.entry["root"] for known in model_types.values() for record in known.records])
    entry = Entry(base="", root=root, ties=[], saved=[], optional=[], ignored=[], defaults={}, synonyms={})
    union = ModelType({}, {}, [Record(ANY_TYPE, [], json.dumps(entry, separators=(",", ":")))])
    write_store(path, {**model_types, ANY_TYPE: union}, _always_float32(model_types))


def _union(nodes: Sequence[Node]) -> Node:
    """Every form of each module, and of each tensor what all classes agree on."""
    modules = [node for node in nodes if "children" in node]
    if not modules:
        decays = {node.get("decay", True) for node in nodes}
        tensor: Node = {} if decays == {True} else {"decay": False if decays == {False} else None}
        return tensor | {"kind": "buffer"} if all(node.get("kind") == "buffer" for node in nodes) else tensor
    children = defaultdict(list)
    for name, child in (item for module in modules for item in module["children"].items()):
        children[name].append(child)
    forms = sorted({tuple(form) for module in modules for form in module.get("forms", [list(module["children"])])})
    union: Node = {"children": {name: _union(below) for name, below in children.items()}}
    return union | {"forms": [*map(list, forms)]} if len(forms) > 1 else union


def _always_float32(model_types: Mapping[str, ModelType]) -> Iterator[str]:
    """The last parts of names, such as a router's bias, that most types' newest releases keep in float32."""
    votes: dict[str, dict[str, bool]] = defaultdict(dict)
    for model_type, known in model_types.items():
        newest = max(known.records, key=lambda record: record.releases[-1])
        for name, node in nodes_of(newest.entry["root"]):
            if "children" not in node:
                votes[name.rpartition(".")[2]][model_type] = "bfloat16" in node.get("float32", ())
    return (name for name, kept in votes.items() if "_" in name and sum(kept.values()) > max(len(kept) / 2, 1))
