"""Which variable each optimizer entry of a Keras 3 file belongs to.

Entries follow `model.trainable_variables`. A file gives that order only in part: within a layer, among layers of one
class, and for a whole model if it has its config. Names are given when just one order fits the entries' shapes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool.adapter import Tensor, expect, natural_order

_SUBLAYER_ORDERS = (
    ("query_dense", "key_dense", "value_dense", "output_dense"),
    ("_query_dense", "_key_dense", "_value_dense", "_output_dense"),
    ("forward_layer", "backward_layer"),
)
_MAX_SEARCH_STATES = 200_000

Fits = dict[int, set[tuple[str, ...]]]
"""For each count of entries consumed, up to two name sequences: enough to detect an ambiguity."""


class Layer(NamedTuple):
    variables: list[str]
    """The layer's direct variables, without those that are never trained."""
    chains: list[list[Layer]]
    """Its sublayers. Each chain is in order, but how the chains interleave is unknown."""
    frozen: bool = False

    def names(self, with_frozen: bool = True) -> Iterator[str]:
        yield from self.variables if with_frozen or not self.frozen else ()
        for chain in self.chains:
            for layer in chain:
                yield from layer.names(with_frozen)


def model_layers(weights: Mapping[str, Tensor], attributes: Mapping[str, Mapping[str, Any]], config: Any) -> Layer:
    children: dict[str, dict[str, None]] = defaultdict(dict)
    for name in sorted(weights, key=natural_order):
        parts = name.split("/")
        for depth in range(len(parts)):
            children["".join(f"{part}/" for part in parts[:depth])][parts[depth]] = None

    def given_name(path: str) -> str:
        return str(attributes.get(f"{path}vars", {}).get("name", ""))

    def trained(path: str) -> list[str]:
        own = [f"{path}vars/{index}" for index in children.get(f"{path}vars/", ())]
        own = [name for name in own if name in weights]
        shapes = {weights[name].shape for name in own}
        kind = path.rstrip("/").rpartition("/")[2]
        if "batch_normalization" in kind + given_name(path) or (len(own) == 4 and [*map(len, shapes)] == [1]):
            return own[:-2]
        is_fixed = re.fullmatch(r"(spectral_)?normalization(_\d+)?", kind)
        return [name for name in own if weights[name].dtype.is_float and not is_fixed]

    def chains_in(path: str, serialized: Mapping[str, Any], frozen: bool, is_list: bool) -> list[list[Layer]]:
        below = [part for part in children[path] if part != "vars" and f"{path}{part}/" in children]
        for order in _SUBLAYER_ORDERS:
            if below and set(below) <= set(order):
                return [[layer(f"{path}{part}/", {}, frozen) for part in order if part in below]]
        expect(serialized.get("layers", ()), [{"config": {"name?": str}}], "the config's layers")
        listed = {entry["config"].get("name"): entry["config"] for entry in serialized.get("layers", ())}
        paths = {given_name(f"{path}{part}/"): f"{path}{part}/" for part in below}
        if is_list and len(paths) == len(below) and paths.keys() <= listed.keys():
            return [[layer(paths[name], own, frozen) for name, own in listed.items() if name in paths]]
        by_class: dict[str, list[Layer]] = defaultdict(list)
        lists = []
        for part in below:
            inner = f"{path}{part}/"
            if part == "layers" or ("vars" in attributes and f"{inner}vars" not in attributes):
                lists += chains_in(inner, serialized, frozen, is_list=True)
            else:
                by_class[re.sub(r"_\d+$", "", part) if is_list else part].append(layer(inner, {}, frozen))
        return [*by_class.values(), *lists]

    def layer(path: str, serialized: Mapping[str, Any], frozen: bool) -> Layer:
        frozen = not serialized.get("trainable", not frozen)
        return Layer(trained(path), chains_in(path, serialized, frozen, is_list=False), frozen)

    return layer("", (config or {}).get("config") or {}, frozen=False)


class _TooManyOrdersError(Exception):
    pass


def infer_order(
    model: Layer, weights: Mapping[str, Tensor], wanted: Sequence[tuple[int, ...]], frozen: Collection[str]
) -> tuple[tuple[str, ...] | None, str]:
    """The variable names for entries of the `wanted` shapes, or None if ambiguous; and the reason."""
    budget = iter(range(_MAX_SEARCH_STATES))

    def keep(fits: Fits, end: int, ways: set[tuple[str, ...]]) -> None:
        fits[end] = set(list(fits.get(end, set()) | ways)[:2])

    def fit(layer: Layer, start: int, trained: Collection[str], may_skip: bool) -> Fits:
        own = tuple(name for name in layer.variables if name in trained)
        begun: Fits = {start: {()}} if may_skip else {}
        if [weights[name].shape for name in own] == list(wanted[start : start + len(own)]):
            begun[start + len(own)] = {own}
        level = {(0,) * len(layer.chains): begun} if begun else {}
        for _ in range(sum(map(len, layer.chains))):
            following: dict[tuple[int, ...], Fits] = defaultdict(dict)
            for done, fits in level.items():
                for number, chain in enumerate(layer.chains):
                    if done[number] == len(chain):
                        continue
                    after = (*done[:number], done[number] + 1, *done[number + 1 :])
                    for position, ways in fits.items():
                        if next(budget, None) is None:
                            raise _TooManyOrdersError
                        for end, more in fit(chain[done[number]], position, trained, may_skip).items():
                            keep(following[after], end, {way + rest for way in ways for rest in more})
            level = following
        return next(iter(level.values()), {})

    everything = set(model.names()).difference(frozen)
    for trained, may_skip in ((everything & set(model.names(False)), False), (everything, False), (everything, True)):
        if len(trained) == len(wanted) or (may_skip and len(trained) > len(wanted)):
            try:
                ways = fit(model, 0, trained, may_skip).get(len(wanted), set())
            except _TooManyOrdersError:
                return None, "the file leaves too many orders of the layers open"
            if len(ways) == 1:
                return ways.pop(), "the only order of the layers that the file and the entries' shapes allow"
            if ways:
                return None, "the file does not say in which order its layers are, or which were frozen"
    return None, f"its {len(wanted)} entries do not fit the model's {len(everything)} variables"
