"""The order of a model's parameters, and the groups that training loops divide them into, without the model's code."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ..errors import RefusedError, missing_fact
from ..model.checkpoint import Checkpoint
from ..text import some
from .config import config_ties
from .order_tables import PEFT_PARTS, PEFT_PREFIX, TABLES, Table

_BUFFER = re.compile(r"(^|\.)(running_mean|running_var|num_batches_tracked|(original_)?inv_freq|masked_bias)$")
_OWN_PARAMETERS = {"weight": -2, "bias": -1}
# The `ln_` modules are exempt from decay by their type, nn.LayerNorm, which no file records.
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|\.)norm($|\.)|_norm($|\.)|(^|\.)ln_(\d|f)\.")

_Tree = dict[str, tuple[int, "_Tree"]]


class Order(NamedTuple):
    names: list[str]
    source: str
    """Where it comes from, such as `the parameter order of Llama`."""


def parameters(checkpoint: Checkpoint) -> list[str]:
    """The weights in their stored order, without those that are plainly buffers or second copies of a tied weight."""
    weights = checkpoint.weights
    copies = config_ties(checkpoint.config, weights) if checkpoint.config else {}
    return [
        name
        for name, tensor in weights.items()
        if (tensor.dtype.is_float or tensor.dtype.name.startswith("complex"))
        and not _BUFFER.search(name)
        and not (name.endswith("attn.bias") and tensor.ndim == 4)
        and copies.get(name) not in weights
    ]


def parameter_orders(checkpoint: Checkpoint) -> list[Order]:
    """Each order that `named_parameters()` may have: none for an unknown family, several if the names fit several."""
    model_type, names = checkpoint.config.get("model_type"), parameters(checkpoint)
    orders: dict[tuple[str, ...], Order] = {}
    tables = {n: table for n, table in enumerate(TABLES) if model_type is None or model_type in table.model_types}
    if model_type and isinstance(version := checkpoint.config.get("transformers_version"), str):
        own = {n: table for n, table in tables.items() if version.startswith(table.releases)}
        tables = own or {n: table for n, table in tables.items() if not table.releases}
    for number, table in tables.items():
        if ordered := _sorted_by(table, _tree(number), names, checkpoint.ties):
            how = "" if model_type else ", whose names it has"
            orders.setdefault(tuple(ordered), Order(ordered, f"the parameter order of {table.family}{how}"))
    return list(orders.values())


def parameter_order(checkpoint: Checkpoint) -> list[str]:
    """The order of `named_parameters()` in transformers, or a refusal that says what to pass.

    Where the config names no release, it is the order of the latest.
    """
    orders = parameter_orders(checkpoint)
    if len(orders) > 1 and not checkpoint.config.get("model_type"):
        raise missing_fact("model_type", "to tell the order of the model's parameters")
    if not orders:
        raise RefusedError(why_unknown(checkpoint), remedy="Give the order with --param-order.")
    return orders[0].names


def why_unknown(checkpoint: Checkpoint) -> str:
    model_type = checkpoint.config.get("model_type")
    model = f"this {model_type} model" if model_type else f"a model with names like {some(checkpoint.weights, 2)}"
    return f"the parameter order of {model} is not known"


def decay_groups(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """The two groups of the transformers Trainer: with weight decay, and without."""
    groups: tuple[list[str], list[str]] = ([], [])
    for name in names:
        groups[bool(_NO_DECAY.search(name.lower()))].append(name)
    return groups


def _tree_of(modules: Sequence[str]) -> _Tree:
    root: _Tree = {}
    for module in modules:
        node = root
        for part in module.split("."):
            node = node.setdefault(part, (len(node), {}))[1]
    return root


_PEFT_TREE = _tree_of(PEFT_PARTS)


@cache
def _tree(number: int) -> _Tree:
    return _tree_of(TABLES[number].modules)


def _place(node: _Tree, name: str) -> tuple[int, ...] | None:
    """A sort key that lists a module's own parameters before its children's; None if the name is not in the tree."""
    place = []
    parts = name.split(".")
    for depth, part in enumerate(parts, 1):
        node = node or _PEFT_TREE
        if part in node:
            rank, node = node[part]
        elif "#" in node and re.fullmatch("[0-9]{1,9}", part):
            rank, node = int(part), node["#"][1]
        elif part in _OWN_PARAMETERS and depth == len(parts):
            rank = _OWN_PARAMETERS[part]
        else:
            return None
        place.append(rank)
    return tuple(place)


def _sorted_by(table: Table, tree: _Tree, names: Collection[str], ties: dict[str, str]) -> list[str] | None:
    for base in dict.fromkeys(("", table.base)):
        places = {}
        for name in names:
            if (place := _place(tree, base + name.removeprefix(PEFT_PREFIX))) is None:
                break
            places[name] = place
        else:
            # A tied parameter is listed where its first name is, whichever name owns it here.
            for alias, owner in ties.items():
                if owner in places and (place := _place(tree, base + alias.removeprefix(PEFT_PREFIX))):
                    places[owner] = min(places[owner], place)
            return sorted(places, key=places.__getitem__)
    return None
