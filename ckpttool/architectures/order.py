"""The order of a model's parameters, and the groups that Trainer divides them into, without the model's code."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from itertools import combinations, filterfalse, product
from typing import Any, NamedTuple

from ..checkpoint.checkpoint import Checkpoint
from ..errors import RefusedError, missing_fact
from ..tensors.tensor import Tensor
from ..text import natural_order, shorten
from . import peft
from .base_model import ADAPTER_CONFIG, adapter_settings, base_config
from .catalogue import ModelClass, any_model, classes_that_saved, is_between_releases
from .catalogue.entry import Node, template_of
from .kinds import is_plainly_buffer, weight_kinds
from .loading import has_own_code
from .ties import class_ties, config_ties

# The `ln_` modules are exempt from decay by their type, nn.LayerNorm, which no file records.
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|\.)norm($|\.)|_norm($|\.)|(^|\.)ln_(\d|f)\.")
_PLAIN: Node = {"children": {"weight": {}, "bias": {"decay": False}, "trainable_tokens_delta": {}}}
_MOST_ORDERS = 64
_Siblings = tuple[int, frozenset[str]]
"""A module of the catalogue, and the children that it has here."""


class Order(NamedTuple):
    names: list[str]
    source: str
    """Where it comes from, such as `the parameter order of LlamaForCausalLM`."""
    decays: dict[str, bool] | None = None
    """Whether Trainer gives a parameter weight decay, where that is known better than its name tells."""
    frozen: frozenset[str] = frozenset()
    """What the model freezes by itself."""
    first_names: dict[str, str] | None = None
    """The alias under which `named_parameters()` lists a tied weight, where that is not its owner."""

    def trainer_groups(self) -> tuple[list[str], list[str]]:
        """The two groups of the transformers Trainer: with weight decay, and without."""
        groups: tuple[list[str], list[str]] = ([], [])
        for name in self.names:
            if name not in self.frozen:
                groups[not (self.decays or {}).get(name, not _NO_DECAY.search(name.lower()))].append(name)
        return groups


def decay_groups(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """Trainer's two groups, judged by the names alone."""
    return Order(list(names), "").trainer_groups()


def parameters(checkpoint: Checkpoint) -> list[str]:
    """The weights that an optimizer can train, in their stored order, and a tied one once."""
    kinds = weight_kinds(checkpoint)
    return [name for name in _candidates(checkpoint) if kinds[name] != "buffer"]


def _candidates(checkpoint: Checkpoint) -> list[str]:
    """With the buffers that only the catalogue knows of, since they help to tell a module's form."""
    weights = checkpoint.weights
    copies = config_ties(checkpoint.config, weights)
    return [
        name
        for name, tensor in weights.items()
        if (tensor.dtype.is_float or tensor.dtype.name.startswith("complex"))
        and not is_plainly_buffer(name, tensor)
        and copies.get(name) not in weights
    ]


def parameter_orders(checkpoint: Checkpoint) -> list[Order]:
    """Each order that `named_parameters()` may have, the newest release's first. None for an unknown model."""
    names = _candidates(checkpoint)
    is_adapter = ADAPTER_CONFIG in checkpoint.files and all(name.startswith(peft.PREFIX) for name in names)
    config = _adapted_config(checkpoint) if is_adapter else checkpoint.config
    orders = _orders_for(config, names, checkpoint)
    if is_adapter and orders and "model_type" in config:
        orders = [order._replace(source=f"the parameter order of its {config['model_type']} base") for order in orders]
    elif is_adapter and "model_type" in config and not has_own_code(config):
        # A script may adapt only a part of its base, such as the language model.
        orders = _orders_for({}, names, checkpoint)
    trained = {name for optimizer in checkpoint.optimizers for name in optimizer.params}
    untrained = peft.untrained_in_adapter(checkpoint)
    return [order._replace(frozen=(order.frozen | untrained) - trained) for order in orders]


def _adapted_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The base's config names the class that saved it, but the script may have loaded it with another head."""
    mapping = adapter_settings(checkpoint).get("auto_mapping")
    name = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    return {**base_config(checkpoint), "architectures": [name] if name else None}


def _orders_for(config: Mapping[str, Any], names: list[str], checkpoint: Checkpoint) -> list[Order]:
    if has_own_code(config) or not names:
        return []
    if "model_type" not in config:
        return _orders([any_model()], names, checkpoint)
    models = classes_that_saved(config)
    if is_between_releases(config):
        # If the names changed between its neighbours, so may the order have.
        known = {model.name for model in models if _orders([model], names, checkpoint)}
        is_stable = all(_orders([model], names, checkpoint) for model in models if model.name in known)
        return _orders(models, names, checkpoint) if is_stable else []
    if (orders := _orders(models, names, checkpoint)) or not models:
        return orders
    # Names that its own release has only on disk are live in earlier ones.
    return _orders(classes_that_saved({**config, "transformers_version": None}), names, checkpoint)


def parameter_order(checkpoint: Checkpoint) -> Order:
    """The order to write for transformers, or a refusal that says what to pass.

    Where the config names no release, it is the order of the latest.
    """
    orders = parameter_orders(checkpoint)
    if len({repr(order.trainer_groups()) for order in orders}) > 1 and not checkpoint.config.get("model_type"):
        raise missing_fact("model_type", "to tell the order of the model's parameters")
    if not orders:
        raise RefusedError(why_unknown(checkpoint), remedy="Give the order with --param-order.")
    return orders[0]


def order_to_write(checkpoint: Checkpoint, groups: Iterable[Collection[str]]) -> list[str]:
    """An order to sort these groups by. Empty if it is unknown, or with no model type could be one of several."""
    orders = [order.names for order in parameter_orders(checkpoint)]
    members = [set(group) for group in groups]
    results = {tuple(name for group in members for name in order if name in group) for order in orders}
    return orders[0] if orders and (len(results) == 1 or checkpoint.config.get("model_type")) else []


def why_unknown(checkpoint: Checkpoint) -> str:
    model_type = base_config(checkpoint).get("model_type")
    model = f"this {model_type} model" if model_type else f"a model with names like {shorten(checkpoint.weights, 2)}"
    return f"the parameter order of {model} is not known"


def _orders(models: list[ModelClass], names: list[str], checkpoint: Checkpoint) -> list[Order]:
    orders: list[Order] = []
    present = set(names)
    for model in models:
        ties = dict(class_ties(model, present)) | {a: owner for a, owner in checkpoint.ties.items() if owner in present}
        for base in dict.fromkeys(("", f"{model.entry['base']}.")):
            tree: dict[str, Any] = {}
            for name in (*names, *ties):
                *modules, last = (base + name.removeprefix(peft.PREFIX)).split(".")
                module = tree
                for part in modules:
                    module = module.setdefault(part, {}) if isinstance(module, dict) else {}
                if isinstance(module, dict):
                    module.setdefault(last, name)
            if found := list(_walks(model, tree, ties, checkpoint.weights, len({*names, *ties}))):
                orders += [
                    order for order in found if all(order[2:] != o[2:] or order.names != o.names for o in orders)
                ]
                break
    return orders


class _Unordered(Exception):
    """A name is not the model's, or two siblings were never seen together."""


def _walks(
    model: ModelClass, tree: dict[str, Any], ties: dict[str, str], weights: Mapping[str, Tensor], size: int
) -> Iterator[Order]:
    """An order for each combination of the ways in which modules with these children have been seen to list them."""
    options: dict[_Siblings, list[list[str]]] = {}
    is_partial = all(name.startswith(peft.PREFIX) for name in weights)
    by_number = cache(natural_order)
    nodes: dict[str, Node] = {}
    settled: dict[int, list[str]] = {}
    """The names in each module that has only one order."""

    def walk(node: Node, module: dict[str, Any], chosen: dict[_Siblings, list[str]]) -> list[str]:
        kinds = {name: template_of(f".{name}")[1:] for name in module if name not in peft.PARTS}
        key = (id(node), frozenset(kinds.values()))
        if key not in options:
            options[key] = _sibling_orders(node, key[1], is_partial)
        order = chosen.get(key, options[key][0])
        inside = [
            (node["children"][kinds[name]], module[name])
            for name in sorted(kinds, key=lambda name: (order.index(kinds[name]), by_number(name)))
        ]
        for part in filter(module.__contains__, peft.PARTS):
            inner = module[part].get("default", module[part]) if isinstance(module[part], dict) else module[part]
            inside.append((node if part in peft.COPIES else _PLAIN, inner))
        names, is_settled = list[str](), len(options[key]) == 1
        for child, below in inside:
            if isinstance(below, dict):
                names += settled.get(id(below)) or walk(child, below, chosen)
                is_settled = is_settled and id(below) in settled
            else:
                names.append(below)
                nodes[below] = child
        if is_settled:
            settled[id(module)] = names
        return names

    def decays(owner: str, name: str) -> bool:
        # Where a list holds unlike modules, a vector that is not exempt by its name belongs to a LayerNorm.
        decay = nodes[name].get("decay", True)
        return weights[owner].ndim > 1 and "bias" not in owner if decay is None else decay

    try:
        is_whole = len(walk(model.entry["root"], tree, {})) == size
    except _Unordered:
        return
    if not is_whole or math.prod(map(len, options.values())) > _MOST_ORDERS:
        return
    buffers = {name for name, node in nodes.items() if node.get("kind") == "buffer"}
    tied = {*ties, *ties.values()}
    untied = [name for name in nodes if name not in tied and name not in buffers]
    untied_decays = {name: decays(name, name) for name in untied}
    untied_frozen = frozenset(name for name in untied if nodes[name].get("kind") == "frozen")
    for choice in product(*options.values()):
        chosen = dict(zip(options, choice, strict=True))
        names = list(filterfalse(buffers.__contains__, walk(model.entry["root"], tree, chosen)))
        # A tied parameter is listed where its first name is, whichever name owns it here.
        first: dict[str, str] = {}
        for name in filter(tied.__contains__, names):
            first.setdefault(ties.get(name, name), name)
        yield Order(
            list(dict.fromkeys(map(ties.get, names, names))),
            f"the parameter order of {model.name}",
            untied_decays | {owner: decays(owner, name) for owner, name in first.items()},
            untied_frozen | {owner for owner, name in first.items() if nodes[name].get("kind") == "frozen"},
            {owner: name for owner, name in first.items() if name != owner},
        )


def _sibling_orders(node: Node, kinds: frozenset[str], is_partial: bool) -> list[list[str]]:
    """`is_partial` says that the module may have more children, as it has around an adapter."""
    children = node.get("children", {})
    if not kinds <= children.keys():
        raise _Unordered
    forms = node.get("forms", [list(children)])
    exact = [form for form in forms if kinds == set(form) and not is_partial]
    wider = exact or [form for form in forms if kinds.issubset(form)]
    if wider:
        return [*map(list, dict.fromkeys(tuple(kind for kind in form if kind in kinds) for form in wider))]
    # Switches that were only seen apart: each pair must have been seen together, and always the same way round.
    before = {pair for form in forms for pair in combinations([kind for kind in form if kind in kinds], 2)}
    order = sorted(kinds, key=lambda kind: sum(later == kind for _, later in before))
    if before != set(combinations(order, 2)):
        raise _Unordered
    return [order]
