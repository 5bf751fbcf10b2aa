"""Whether transformers would load a set of tensors into the model that a config describes, as the catalogue tells."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from itertools import filterfalse
from typing import Any, NamedTuple

from ..text import shorten
from . import diffusers
from .catalogue import ModelClass, float32_names, is_between_releases, key_of, look_up, model_classes, names_own_code
from .catalogue.entry import NUMBER, Node, by_template, template_of

Shapes = Mapping[str, tuple[int, ...]]

_OLD_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
RECOMPUTED = r"(^|\.)(inv_freq|position_ids|masked_bias)$"
"""Buffers that older releases saved, and that a model now makes for itself."""
_ONLY_FOR_TRAINING = r"(num_batches_tracked|masked_spec_embed)$"
"""No output depends on these, and published models lack them."""
_ROUTER_BIAS = "expert_bias"
"""What trainers other than transformers call the bias that balances the experts."""
_MOST_MISSING = 1000


class Fit(NamedTuple):
    """How stored tensors fit one class."""

    model: ModelClass
    live: dict[str, list[str]]
    """For each stored name that has a place, the tensors in memory that it goes into."""
    missing: list[str]
    unexpected: list[str]
    mismatched: dict[str, str]
    """Why a stored tensor's shape is not the config's."""

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.mismatched)

    def __str__(self) -> str:
        problems = [
            f"needs {shorten(self.missing)}, which the checkpoint lacks" if self.missing else "",
            f"has no place for {shorten(self.unexpected)}" if self.unexpected else "",
            *(f"does not fit {name}: {why}" for name, why in list(self.mismatched.items())[:1]),
        ]
        return f"the config's {self.model.name} {', and '.join(filter(None, problems))}"


def best_fit(config: Mapping[str, Any], shapes: Shapes, *, any_class: bool = False) -> Fit | None:
    """The newest class that the tensors fit, or else the nearest. None if the catalogue cannot tell."""
    if is_quantized(config) or has_own_code(config):
        return None
    fits = []
    for model in model_classes(config, any_class=any_class):
        fits.append(fit(model, shapes))
        if not fits[-1].faults:
            return fits[-1]
    # A script's own subclass may have any further heads.
    classes = {str(name).removeprefix("FSDP") for name in config.get("architectures") or ()}
    is_subclass = classes and not any(found.model.name in classes for found in fits)
    best = None if is_subclass else min(fits, key=lambda found: found.faults, default=None)
    # A release that is not catalogued may have saved the model under names of its own.
    return None if best and best.unexpected and is_between_releases(config) else best


def may_be_empty(config: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> bool:
    """Whether a matrix outside the layers may have no rows: their count can be the difference of two settings."""
    nodes = [model.tensor(name) for model in model_classes(config)] if not NUMBER.search(name) else []
    has_columns = len(shape) == 2 and shape[1] > 0
    return has_columns and any(node is not None and node.get("axes", {}).keys() == {"1"} for node in nodes)


def is_quantized(config: Mapping[str, Any]) -> bool:
    return bool(config.get("quantization_config"))


def float32_weights(config: Mapping[str, Any], names: Collection[str], dtype: str) -> set[str]:
    """The tensors that transformers keeps in float32 when it loads the model in a narrower type."""
    if diffusers.is_diffusers(config):
        return diffusers.float32_weights(config, names)
    endings = tuple(f".{name}" for name in (*float32_names(), _ROUTER_BIAS))
    kept = {name for name in names if f".{name}".endswith(endings)}
    wanted = "bfloat16" if dtype == "bfloat16" else "float16"
    for model in model_classes(config):
        if marked := {name for name, node in model.nodes.items() if wanted in node.get("float32", ())}:
            for alike in by_template(names).values():
                if not marked.isdisjoint(map(template_of, _destinations(model, alike[-1]))):
                    kept.update(alike)
    return kept


def has_own_code(config: Mapping[str, Any]) -> bool:
    """Whether it is remote code that the user has not catalogued."""
    return names_own_code(config) and not look_up(key_of(config)).records


def live_targets(model: ModelClass, names: Collection[str]) -> dict[str, list[str]]:
    """For each stored name that has a place, the tensors in memory that it goes into."""
    if model.has_tensors(names):
        return {name: [name] for name in names}

    @cache
    def stack_of(module: str, leaf: str) -> list[str]:
        found = _destinations(model, f"{module}.experts.0.{leaf}")
        return [] if any(".experts.0." in name for name in found) else found

    def destinations(name: str) -> list[str]:
        """Experts that are saved apart and held together are most of a large model, and all go the same way."""
        module, experts, rest = name.partition(".experts.")
        number, _, leaf = rest.partition(".")
        is_expert = experts and number.isascii() and number.isdigit() and len(number) < 10
        return (is_expert and stack_of(module, leaf)) or _destinations(model, name)

    return {name: found for name in names if (found := destinations(name))}


def fit(model: ModelClass, shapes: Shapes) -> Fit:
    are_live = model.has_tensors(shapes)
    live = live_targets(model, shapes)
    stored_as = {target: name for name, targets in live.items() for target in targets}
    tree: dict[str, Any] = {}
    for name in stored_as:
        module = tree
        for part in name.split("."):
            module = module.setdefault(part, {})
    absent: list[str] = []
    surplus: list[str] = []
    _compare(model, model.entry["root"], tree, "", absent, surplus)

    templates = by_template(stored_as).keys()
    sharing: dict[str, set[str]] = defaultdict(set)
    for alias, owner, _ in model.ties():
        sharing[owner] |= {alias, owner}
    shared = {name for names in sharing.values() if names & templates for name in names}
    missing = [
        name
        for name in _without(absent, [*model.entry["optional"], _ONLY_FOR_TRAINING])
        if template_of(name) not in shared
    ]
    if not are_live:
        rows = (model.saved_as(name) for name in missing)
        missing = [row.saved[0] if row else name for name, row in zip(missing, rows, strict=True)]
        missing += _absent_pieces(model, live)
    unexpected = [name for name in shapes if name not in live] + [stored_as[name] for name in surplus]
    unexpected = [name for name in unexpected if not (name.endswith("attn.bias") and len(shapes[name]) == 4)]
    unexpected = _without(unexpected, [*model.entry["ignored"], RECOMPUTED])
    return Fit(model, live, missing, unexpected, _mismatches(model, live, shapes))


def _without(names: list[str], patterns: list[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if not any(re.search(pattern, name) for pattern in patterns)]


def own_spelling(model: ModelClass, name: str) -> str | None:
    """`from_pretrained` adds or takes off the prefix of the model without its head, and knows some old spellings."""
    base = model.entry["base"] + "."
    plain = [name, *(name.removesuffix(old) + new for old, new in _OLD_ENDINGS.items() if name.endswith(old))]
    spellings = (spelling for each in plain for spelling in (each, base + each, each.removeprefix(base)))
    return next((each for each in spellings if model.loaded_from(each) or model.tensor(each) is not None), None)


def _destinations(model: ModelClass, name: str) -> list[str]:
    if (spelling := own_spelling(model, name)) is None:
        return []
    return list(dict.fromkeys(row.live for row in model.loaded_from(spelling))) or [spelling]


def _compare(
    model: ModelClass, node: Node, stored: dict[str, Any], prefix: str, absent: list[str], surplus: list[str]
) -> None:
    """Gather the tensors that a module lacks, and those that its config leaves out."""
    children = node.get("children")
    if children is None or len(absent) > _MOST_MISSING:
        return
    kinds = {name: template_of(f".{name}")[1:] for name in stored}
    decided = {kind: held for kind, child in children.items() if (held := model.holds(child.get("when"))) is not None}
    free = set(kinds.values()) - decided.keys()
    forms = node.get("forms", [list(children)])
    # A child is needed if the module was never seen without it, beside the children that it has here.
    forms = [form for form in forms if free.issubset(form)] or forms
    needed = [kind for kind in children if decided.get(kind, all(kind in form for form in forms))]
    length = model.setting(node["length"]) if "length" in node else None
    for kind in needed:
        count = min(length, len(stored) + _MOST_MISSING) if type(length) is int else int(kind not in kinds.values())
        for name in [kind.replace("#", str(number)) for number in range(count)] if "#" in kind else [kind]:
            kinds.setdefault(name, kind)
    for name, kind in kinds.items():
        beyond = type(length) is int and "#" in kind and int(NUMBER.findall(f".{name}")[0]) >= length
        if beyond or decided.get(kind) is False:
            surplus.extend(_leaves(prefix + name, stored[name]))
        elif "children" in children[kind]:
            _compare(model, children[kind], stored.get(name, {}), f"{prefix}{name}.", absent, surplus)
        elif name not in stored:
            absent.append(prefix + name)


def _leaves(path: str, module: dict[str, Any]) -> Iterator[str]:
    if not module:
        yield path
    for name, child in module.items():
        yield from _leaves(f"{path}.{name}", child)


def _absent_pieces(model: ModelClass, live: Mapping[str, list[str]]) -> Iterator[str]:
    """Of the tensors that are saved in several pieces, such as a layer's experts, those pieces that are not there."""
    pieces: dict[str, list[str]] = defaultdict(list)
    for name, targets in live.items():
        if name not in targets:
            pieces[targets[0]].append(name)
    for target, names in pieces.items():
        row = model.saved_as(target)
        if row and (len(row.saved) > 1 or "*" in row.saved[0]) and model.loaded_from(names[0]):
            key = (model.tensor(target) or {}).get("axes", {}).get("0")
            count = model.setting(key) if key and row.how == "experts" else None
            count = count if type(count) is int else -(-len(names) // len(row.saved))
            experts = range(min(count, len(names) + _MOST_MISSING))
            expected = [saved.replace("*", expert) for expert in map(str, experts) for saved in row.saved]
            yield from filterfalse(live.__contains__, expected)


def _mismatches(model: ModelClass, live: Mapping[str, Collection[str]], shapes: Shapes) -> dict[str, str]:
    wrong: dict[str, dict[str, str]] = defaultdict(dict)
    confirmed, saved_as = set(), cache(model.saved_as)
    for name, targets in live.items():
        target = next(iter(targets))
        if name != target and (row := saved_as(target)) and row.how != "renamed":
            continue
        for axis, key in (model.tensor(target) or {}).get("axes", {}).items():
            if type(size := model.setting(key)) is not int:
                continue
            if shapes[name][int(axis) :][:1] == (size,):
                confirmed.add(key)
            else:
                wrong[key][name] = f"it has shape {list(shapes[name])}, but {key} is {size}"
    # An axis may equal the model's width only by default, as that of the queries does until head_dim is set.
    certain = (key for key in wrong if key not in confirmed or key.endswith("vocab_size"))
    return {name: why for key in certain for name, why in wrong[key].items()}
