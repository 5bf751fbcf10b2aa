"""From the builds of one class to its entry. A rule is recorded only if every build obeys it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..entry import NUMBER, Condition, Entry, Node, Tie, nodes_of, template_of
from .observing import Observations
from .probing import SIZES, modules_of
from .saving import generalise


def summarise(seen: Observations) -> Entry:
    settings = [probe.settings for probe in seen.probes]
    varied = {key: [values[key] for values in settings] for key in settings[0]}
    varied = {key: values for key, values in varied.items() if any(value != values[0] for value in values)}
    root = _tree(seen, varied)
    nodes = dict(nodes_of(root))
    _describe_tensors(seen, nodes, varied)
    for name, part in seen.parts.items():
        if name in nodes:
            nodes[name]["part"] = part
    for pattern, style in seen.tp_plan.items():
        if pattern.replace("*", "#") in nodes:
            nodes[pattern.replace("*", "#")]["tp"] = style
    ties = list(_ties(seen, varied))
    keys = {tie.when[0] for tie in ties if isinstance(tie.when, tuple)}
    for node in nodes.values():
        keys.update(filter(None, (node.get("when", [None])[0], node.get("length"), *node.get("axes", {}).values())))
    synonyms = {key: sorted(other for other, own in seen.synonyms.items() if own == key) for key in sorted(keys)}
    return {
        "base": seen.base,
        "root": root,
        "ties": ties,
        "saved": generalise(seen.saved),
        "optional": [*seen.listed["_keys_to_ignore_on_load_missing"], *seen.listed["_keys_to_ignore_on_save"]],
        "ignored": seen.listed["_keys_to_ignore_on_load_unexpected"],
        "defaults": {key: seen.defaults[key] for key in sorted(keys) if key in seen.defaults},
        "synonyms": {key: others for key, others in synonyms.items() if others},
    }


def _tree(seen: Observations, varied: Mapping[str, list[Any]]) -> Node:
    builds = [modules_of(probe.weights) for probe in seen.probes]

    def node_for(path: str) -> Node:
        instances = [(number, children) for number, build in enumerate(builds) for children in build.get(path, ())]
        if not instances:
            return {}
        forms = [(number, tuple(dict.fromkeys(template_of(f".{c}")[1:] for c in own))) for number, own in instances]
        distinct = list(dict.fromkeys(form for _, form in forms))
        names = dict.fromkeys(child for form in sorted(distinct, key=len, reverse=True) for child in form)
        children = {child: node_for(f"{path}.{child}" if path else child) for child in names}
        for child, below in children.items():
            if when := _condition([(number, child in form) for number, form in forms], varied):
                below["when"] = when
        node: Node = {"children": children}
        if len(distinct) > 1:
            node["forms"] = [list(form) for form in sorted(distinct)]
        lengths = [(number, sum(bool(NUMBER.search(f".{c}")) for c in own)) for number, own in instances]
        if key := _key_for(lengths, varied):
            node["length"] = key
        return node

    return node_for("")


def _condition(cases: Sequence[tuple[int, bool]], varied: Mapping[str, list[Any]]) -> Condition | None:
    """The one setting that decides whether something is there, given whether it is in each build."""
    if len({present for _, present in cases}) < 2:
        return None
    fits = [
        (key, wanted)
        for key, values in varied.items()
        for wanted in (True, False)
        # A count of layers that are unlike the others decides for some of them only.
        if not (type(values[0]) is int and re.search("dense|layer", key))
        if all((bool(values[number]) == wanted) == present for number, present in cases)
    ]
    return fits[0] if len(fits) == 1 else None


def _key_for(sizes: Sequence[tuple[int, int]], varied: Mapping[str, list[Any]]) -> str | None:
    """The one setting that equals a size in each build."""
    if len({size for _, size in sizes}) < 2:
        return None
    fits = [key for key, values in varied.items() if all(values[number] == size for number, size in sizes)]
    return fits[0] if len(fits) == 1 else None


def _describe_tensors(seen: Observations, nodes: Mapping[str, Node], varied: Mapping[str, list[Any]]) -> None:
    wanted = {*SIZES, *(key.rpartition(".")[2] for other, key in seen.synonyms.items() if other.endswith(SIZES))}
    sizes = {key: values for key, values in varied.items() if re.sub(r".*\.", "", key) in wanted or "experts" in key}
    cases = defaultdict(list)
    for number, probe in enumerate(seen.probes):
        for name, weight in probe.weights.items():
            cases[template_of(name)].append((number, weight))
    for name, found in cases.items():
        node, weights = nodes[name], [weight for _, weight in found]
        if all(weight.kind != "parameter" for weight in weights):
            node["kind"] = "buffer" if weights[0].kind == "buffer" else "frozen"
        if node.get("kind") != "buffer" and (decays := {weight.decays for weight in weights}) != {True}:
            node["decay"] = False if decays == {False} else None
        if weights[0].is_float32 or _matches(seen.listed["_keep_in_fp32_modules_strict"], name):
            node["float32"] = ["bfloat16", "float16"]
        elif _matches(seen.listed["_keep_in_fp32_modules"], name):
            node["float32"] = ["float16"]
        for axis in range(min(len(weight.shape) for weight in weights)):
            if key := _key_for([(number, weight.shape[axis]) for number, weight in found], sizes):
                node.setdefault("axes", {})[str(axis)] = key


def _matches(patterns: Sequence[str], template: str) -> bool:
    return any(re.search(pattern.replace("*", ".*"), template.replace("#", "0")) for pattern in patterns)


def _ties(seen: Observations, varied: Mapping[str, list[Any]]) -> Iterator[Tie]:
    builds = [
        {(template_of(name), template_of(w.owner)) for name, w in probe.weights.items() if w.owner != name}
        for probe in seen.probes
    ]
    names = [set(map(template_of, probe.weights)) for probe in seen.probes]
    for alias, owner in sorted(set().union(*builds)):
        cases = [(number, (alias, owner) in ties) for number, ties in enumerate(builds) if alias in names[number]]
        yield Tie(alias, owner, _condition(cases, varied) or all(tied for _, tied in cases))
