"""A catalogued model as a pipeline: its layers in the order that they run, and the layer beside each other tensor.

The catalogue has the order in which modules are built. Where that differs from the order of running, their names tell.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from .catalogue import ModelClass
from .catalogue.entry import NUMBER, template_of
from .loading import RECOMPUTED

_LAYERS = re.compile(r"(layers?|blocks?|stages?|(^|\.)h)$")
_TOWER = re.compile(r"vision|visual|image|video|audio|speech|codec|vqmodel|tokenizer")
_BRIDGE = re.compile(r"encoder|projector|connector|qformer|resampler|aligner|adapter")
_AFTER_TEXT = re.compile(r"(codec|vqmodel|tower|tokenizer).*\.decoder|talker|token2wav|code2wav|depth_decoder|_head\.")
_OUTPUT = re.compile(
    r"head|final|pooler|classifier|score|output|unembed|merger|post|(^|_)(out|f|after)$|^(norm|cls|embedding_norm)$|^vocab_"
)
_INPUT = re.compile(r"emb|^w[tp]e$|^shared$|patch|position|^relative_|per_layer|altup|(^|_)(pre|in|input)(_|$)")
_TOWERS, _BRIDGES, _TEXT, _LATER = range(4)


class Pipeline(NamedTuple):
    """Layers are counted through all stacks."""

    stacks: dict[str, int]
    """How many layers each has."""
    text_layers: int
    """Those from the first layer of the language model on."""
    layer_of: dict[str, int]
    """For each tensor that has a place. -1 is before the first layer, and the number of layers after the last."""


def pipeline_of(model: ModelClass, live: Mapping[str, Sequence[str]], names: Sequence[str]) -> Pipeline:
    """`live` has the names in memory of those stored `names` that the catalogue knows."""
    lists = _layer_lists(model)
    inside: dict[str, tuple[str, int]] = {}
    for name, (target, *_) in live.items():
        if (match := NUMBER.search(target)) and (path := target[: match.start() - 1]) in lists:
            inside[name] = (path, int(match[0]))
    layers = sorted(set(inside.values()), key=lambda at: (_phase(at[0]), lists[at[0]], at[1]))
    if not layers:
        return Pipeline({}, 0, dict.fromkeys(names, 0))
    index, spans = {at: number for number, at in enumerate(layers)}, defaultdict(list)
    for (path, _), number in index.items():
        spans[path].append(number)
    built = {path: number for number, path in enumerate(model.nodes)}
    layer_of = {name: index[at] for name, at in inside.items()}
    for name in live.keys() - inside.keys():
        number, is_after = _beside(template_of(live[name][0]), spans, built)
        layer_of[name] = number + (number == len(layers) - 1 if is_after else -(number == 0))
    layer_of |= _strays([name for name in names if name not in live], layer_of)
    text = sum(len(span) for path, span in spans.items() if _phase(path) >= _TEXT)
    return Pipeline({path: len(span) for path, span in spans.items()}, text, layer_of)


def shared_by_layers(model: ModelClass, live: Mapping[str, Sequence[str]]) -> list[str]:
    """The weights of one layer that others use too. A save has each once, and does not say which layers use it."""
    stacks = tuple(f"{path}.#." for path in _layer_lists(model))
    owners = {tie.owner for tie in model.ties() if tie.owner.startswith(stacks)}
    return [name for name, targets in live.items() if template_of(targets[0]) in owners] if owners else []


def _layer_lists(model: ModelClass) -> dict[str, int]:
    """The outermost lists of modules that are layers, not single projections, numbered as they are built."""
    paths = [
        path
        for path, node in model.nodes.items()
        if "#" not in path and ("length" in node or _LAYERS.search(path))
        if any("children" in part for part in node.get("children", {}).get("#", {}).get("children", {}).values())
    ]
    return {path: number for number, path in enumerate(paths)}


@cache
def _phase(path: str) -> int:
    phases = ((_AFTER_TEXT, _LATER), (_TOWER, _TOWERS), (_BRIDGE, _BRIDGES))
    return next((phase for words, phase in phases if words.search(path)), _TEXT)


def _beside(template: str, spans: Mapping[str, list[int]], built: Mapping[str, int]) -> tuple[int, bool]:
    """The layer next to a tensor that is in none, and whether the tensor comes after it."""
    steps = template.split(".")
    for depth in reversed(range(len(steps))):
        scope = "".join(f"{step}." for step in steps[:depth])
        if near := [path for path in spans if path.startswith(scope)]:
            break
    phases = set(map(_phase, near))
    main = [path for path in near if _phase(path) == max(phases - {_LATER}, default=_LATER)]
    module = steps[depth]
    feeds_text = _TEXT in phases and _phase(module) < _TEXT and not re.search("head|vocab|decoder", module)
    towers = [spans[path][-1] for path in near if _phase(path) < _TEXT]
    if feeds_text and towers and _BRIDGE.search(module):
        return max(towers), True
    if feeds_text or (_INPUT.search(module) and not _OUTPUT.search(module)):
        return spans[main[0]][0], False
    if _OUTPUT.search(module):
        return spans[main[-1]][-1], True
    earlier = [path for path in main if built[path] < built[template]]
    return (spans[earlier[-1]][-1], True) if earlier else (spans[main[0]][0], False)


def _strays(names: Sequence[str], layer_of: Mapping[str, int]) -> dict[str, int]:
    """A tensor that the class lacks, such as a quantization scale, goes with its module if that lies in one place."""

    def modules(name: str) -> list[str]:
        return list(accumulate(f"{step}." for step in name.split(".")[:-1]))

    places = defaultdict(set)
    for name, layer in layer_of.items() if names else ():
        for module in modules(name):
            places[module].add(layer)
    found = {}
    for name in names:
        near = next((places[module] for module in reversed(modules(name)) if module in places), set())
        if len(near) == 1 or re.search(RECOMPUTED, name):
            found[name] = min(near, default=-1)
    return found
