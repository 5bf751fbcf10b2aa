"""Which family and naming a checkpoint has, and what its tensors prove about its dimensions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from operator import attrgetter, itemgetter
from typing import Any

from ..checkpoint.checkpoint import Checkpoint
from ..errors import UsageError, missing_fact
from .catalogue import model_classes
from .catalogue.entry import by_template
from .config import COUNTS, dimension, spellings
from .families import HF, Family, find_family, is_shipped, shipped_families
from .families.family import Mapping, pattern

Shape = tuple[int, ...]
_NUMBERED = re.compile(r"\.[0-9]{1,9}\.")


@dataclass(frozen=True)
class Architecture:
    """A family under one of its namings, and what one checkpoint's tensors show of it."""

    family: Family = field(compare=False)
    naming: str
    headless: bool
    """The names lack the family's base prefix."""
    shapes: dict[str, Shape] = field(compare=False, repr=False)

    @cached_property
    def mappings(self) -> list[Mapping]:
        prefix = self.family.spec.base_prefix if self.headless else ""
        return [each._replace(name=each.name.removeprefix(prefix)) for each in self.family.mappings[self.naming]]

    @cached_property
    def roles(self) -> dict[str, Mapping]:
        """Where dense and sparse layers share a role, the first module that the model has."""
        with_role = [mapping for mapping in reversed(self.mappings) if mapping.module.role]
        return {str(m.module.role): m for m in (*with_role, *filter(self._shape_of, with_role))}

    @cached_property
    def _examples(self) -> dict[str, Shape]:
        return _examples_of(self.shapes)

    def matrices(self, role: str) -> Iterator[re.Match[str]]:
        """The weights with a role."""
        return (match for mapping in self.mappings if mapping.module.role == role for match in self._matches(mapping))

    def _matches(self, mapping: Mapping) -> list[re.Match[str]]:
        end, axes = mapping.name.rpartition("}")[2], 2 + mapping.module.stacked + mapping.module.piled
        ends, shapes = (end, f"{end}.weight"), self.shapes
        likely = [name for name in shapes if name.endswith(ends) and len(shapes[name]) == axes]
        return list(filter(None, map(pattern(mapping.name).fullmatch, likely)))

    def _example(self, mapping: Mapping) -> Shape | None:
        name = mapping.name.format(layer=0, expert=0)
        return self._examples.get(f"{name}.weight", self._examples.get(name))

    def _shape_of(self, mapping: Mapping) -> Shape:
        """Outputs by inputs, of a module's first weight. Empty if there is none."""
        shape = (self._example(mapping) or ())[mapping.module.stacked :]
        if mapping.module.piled:
            shape = (shape[0] * shape[1], shape[2]) if len(shape) == 3 else ()
        return shape[:: -1 if mapping.module.transposed else 1] if len(shape) == 2 else ()

    def _shape(self, role: str) -> Shape:
        return self._shape_of(self.roles[role]) if role in self.roles else ()

    @property
    def has_experts(self) -> bool:
        return any(self._shape_of(m) for m in self.mappings if m.has_experts and m.module.role == "mlp_output")

    def vocabulary_names(self, checkpoint: Checkpoint) -> list[str]:
        """The weights with a row for each token."""
        modules = [self.roles[role].name for role in ("embedding", "head") if role in self.roles]
        return [name for m in modules for leaf in ("weight", "bias") if (name := f"{m}.{leaf}") in checkpoint.weights]

    def fits(self) -> bool:
        """By the names, and by shapes where two namings share names."""
        if not all(self._shape(role) for role in self.roles if role not in ("head", "mlp_input")):
            return False
        # A model that is dense only in its first layers has a dense family's names there.
        if not self.has_experts and any(".experts." in name for name in self._examples):
            return False
        if any(self._example(m) != (self.sizes[m.module.length],) for m in self.mappings if m.module.length):
            return False
        if (qkv := self._shape("qkv")) and qkv[0] != 3 * qkv[1]:
            return False
        # With or without a gate, an MLP has the same names.
        first = self.roles.get("mlp_input") if self.naming != HF else None
        return not first or self._shape("mlp_input")[:1] == (self._shape("mlp_output")[1] * first.module.holds,)

    def unexpected(self) -> list[str]:
        naming = self.family.namings[self.naming]
        known = [*(m.name for m in self.mappings), *(naming.layer_prefix + name for name in naming.zeros)]
        kinds = {name for name in self._examples if not any(pattern(each).fullmatch(name) for each in known)}
        return [name for name in self.shapes if _NUMBERED.sub(".0.", name) in kinds] if kinds else []

    def misfit(self) -> tuple[int, ...]:
        """Least for the family with a place for most tensors, then with fewest modules absent, then with most proof."""
        absent = sum(self._example(m) is None for m in self.mappings if not m.module.optional)
        is_shared = self.naming != HF and self.family.namings[self.naming].needs_model_type
        return len(self.unexpected()), absent, is_shared, -sum(bool(m.module.length) for m in self.mappings)

    def may_be_guessed(self, has_type: bool) -> bool:
        """Whether the tensors alone may choose this family."""
        if not self.has_experts and any(mapping.has_experts for mapping in self.mappings):
            return False
        return self.family.spec.lends_names or self.naming != HF or not (has_type or self.unexpected())

    def missing(self, config: dict[str, Any], layers: Iterable[int], experts: Iterable[int]) -> list[str]:
        """The weights that the family always has, and an untied head if the config names the class that has one."""
        classes = config.get("architectures")
        has_head = not self.headless and isinstance(classes, list) and self.family.spec.class_name in classes
        head = "head" if has_head and config.get("tie_word_embeddings") is False else ""
        needed = (
            mapping.name for mapping in self.mappings if not mapping.module.optional or mapping.module.role == head
        )
        modules = dict.fromkeys(
            template.format(layer=layer, expert=expert)
            for template in needed
            for layer in layers
            for expert in (experts if "{expert}" in template else [0])
        )
        return [f"{name}.weight" for name in modules if self.shapes.keys().isdisjoint((name, f"{name}.weight"))]

    @cached_property
    def sizes(self) -> dict[str, int]:
        rows, hidden = self._shape("embedding")
        sizes, counts = {"vocabulary_rows": rows, "hidden_size": hidden}, dict[str, int]()
        for mapping in self.mappings:
            key = mapping.module.inputs or ("intermediate_size" if mapping.module.role == "mlp_output" else None)
            if key and (shape := self._shape_of(mapping)):
                sizes[key] = shape[1]
            if key and mapping.module.stacked and (stacked := self._example(mapping)):
                sizes["num_local_experts"] = stacked[0]
        for mapping in (mapping for mapping in self.mappings if mapping.module.role == "mlp_output"):
            matches, places = self._matches(mapping), pattern(mapping.name).groupindex
            for number, key in (("layer", "num_hidden_layers"), ("expert", "num_local_experts")):
                if matches and number in places:
                    counts[key] = max(counts.get(key, 0), 1 + max(map(int, set(map(itemgetter(number), matches)))))
        sizes |= counts
        if positions := self._shape("positions"):
            sizes["max_position_embeddings"] = positions[0]
        if "latent" in self.roles:
            return sizes
        if "qkv" in self.roles:
            return sizes | {"query_width": hidden, "key_width": hidden}
        query, keys = self._shape("attention_output")[1], self._shape("key")[0]
        is_fused = self.roles["key"].module.holds > 1
        return sizes | {"query_width": query, "key_width": (keys - query) // 2 if is_fused else keys}


def recognise(checkpoint: Checkpoint) -> Architecture | None:
    """The family of the config's `model_type`, or else the shipped one whose names the tensors have.

    Many types borrow a family's names. They can be measured and split, but `translate` does not move them.
    """
    names, shapes = tuple(checkpoint.weights), tuple(map(attrgetter("shape"), checkpoint.weights.values()))
    model_type, ties = checkpoint.config.get("model_type"), tuple(checkpoint.ties.items())
    return _resolve(find_family(model_type), bool(model_type), checkpoint.naming, names, shapes, ties)


@lru_cache(maxsize=4)
def _resolve(
    family: Family | None,
    has_type: bool,
    naming: str | None,
    names: tuple[str, ...],
    their_shapes: tuple[Shape, ...],
    ties: tuple[tuple[str, str], ...],
) -> Architecture | None:
    shapes = dict(zip(names, their_shapes, strict=True))
    shapes |= {alias: shapes[owner] for alias, owner in ties if owner in shapes}
    if family and (fitting := list(filter(Architecture.fits, candidates(family, naming, shapes)))):
        # The releases of a framework share most of their names.
        return min(fitting, key=Architecture.misfit) if fitting[1:] else fitting[0]
    if not any(name.endswith(".weight") for name in shapes):
        return None
    examples = _examples_of(shapes)
    every = (each for family in shipped_families() for each in candidates(family, naming, examples))
    # A later one is a variant, and counts only if it fits better.
    best = min((e for e in every if e.fits() and e.may_be_guessed(has_type)), key=Architecture.misfit, default=None)
    return best and replace(best, shapes=shapes)


def _examples_of(shapes: dict[str, Shape]) -> dict[str, Shape]:
    """The first tensor of each kind, with 0 for its numbers."""
    return {_NUMBERED.sub(".0.", names[0]): shapes[names[0]] for names in reversed([*by_template(shapes).values()])}


def candidates(family: Family, naming: str | None, shapes: dict[str, Shape]) -> Iterator[Architecture]:
    yield from (Architecture(family, name, False, shapes) for name in family.namings if naming in (None, name))
    if naming in (None, HF):
        yield Architecture(family, HF, True, shapes)


class Dimensions(dict[str, int]):
    """A model's sizes by config key. Asking for one that is unknown refuses, and names the flag."""

    def __missing__(self, key: str) -> int:
        needed = "num_attention_heads" if key in ("head_dim", "num_key_value_heads") else key
        raise missing_fact(needed, "to arrange this model's tensors")


def dimensions(checkpoint: Checkpoint) -> Dimensions:
    """What the config says and the tensors prove. `query_width`, `key_width` and `vocabulary_rows` are row counts."""
    sizes = Dimensions({key: value for key in COUNTS if (value := dimension(checkpoint.config, key)) is not None})
    for name, value in sizes.items():
        if type(value) is not int or value < 1:
            raise UsageError(f"{name} must be a positive whole number, not {value!r}", file=checkpoint.path)
    architecture = recognise(checkpoint)
    if architecture:
        stated, further = sizes.get("num_hidden_layers", 0), architecture.family.spec.prediction_layers
        sizes.update(architecture.sizes)
        # Published models hold layers for multi-token prediction after their last, and transformers skips them.
        count = checkpoint.config.get(further, 1) if further and stated and architecture.naming == HF else 0
        if type(count) is int and 0 < sizes["num_hidden_layers"] - stated <= count:
            sizes["num_hidden_layers"] = stated
        if "latent" in architecture.roles:
            if "num_attention_heads" in sizes:
                sizes.setdefault("num_key_value_heads", sizes["num_attention_heads"])
            return sizes
    query, key = sizes.get("query_width", sizes.get("hidden_size")), sizes.get("key_width")
    if query and "num_attention_heads" in sizes:
        sizes.setdefault("head_dim", max(query // sizes["num_attention_heads"], 1))
    elif key and "num_key_value_heads" in sizes:
        sizes.setdefault("head_dim", max(key // sizes["num_key_value_heads"], 1))
    if query and "head_dim" in sizes:
        sizes.setdefault("num_attention_heads", query // sizes["head_dim"])
        sizes.setdefault("num_key_value_heads", key // sizes["head_dim"] if key else sizes["num_attention_heads"])
    return sizes


def contradictions(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    """Each config key that the tensors contradict, under every spelling, with a message."""
    architecture = recognise(checkpoint)
    if architecture is None or "quantization_config" in checkpoint.config:
        return
    sizes, config = dimensions(checkpoint), checkpoint.config
    wrong: dict[str, Any] = {
        key: f"the tensors have {sizes[key]}"
        for key in architecture.sizes
        if dimension(config, key) not in (None, sizes[key])
    }
    rows, vocabulary = sizes["vocabulary_rows"], sizes.get("vocab_size")
    may_be_padded = architecture.naming != HF or ("padded_vocab_size", rows) in checkpoint.facts.items()
    has_spare_rows = vocabulary is not None and vocabulary < rows and not may_be_padded
    if (vocabulary or 0) > rows or (has_spare_rows and not _reserves_rows(config, architecture)):
        wrong["vocab_size"] = f"the embedding has {rows} rows"
    for key, width, what in (
        ("num_attention_heads", "query_width", "query"),
        ("num_key_value_heads", "key_width", "key"),
    ):
        if key in sizes and width in sizes and sizes[key] * sizes["head_dim"] != sizes[width]:
            culprit = key if dimension(config, key) is not None else "num_attention_heads"
            wrong.setdefault(culprit, f"{sizes[width]} {what} rows are not {sizes[key]} heads of {sizes['head_dim']}")
    for key, found in wrong.items():
        for name in (name for name in spellings(key) if name in config):
            yield name, f"{name} is {config[name]}, but {found}"


def _reserves_rows(config: dict[str, Any], architecture: Architecture) -> bool:
    """Whether the class has an embedding that is not as long as the vocabulary, though its head is."""
    model, roles = next(iter(model_classes(config)), None), architecture.roles
    if model is None or "head" not in roles:
        return False
    embedding, head = (model.tensor(f"{roles[role].name}.weight") or {} for role in ("embedding", "head"))
    return "0" not in embedding.get("axes", "0") and head.get("axes", {}).get("0") == "vocab_size"


def fits_added_family(checkpoint: Checkpoint) -> bool:
    """Whether its tensors are just those in a family file from outside, whose type the catalogue may lack."""
    found = recognise(checkpoint)
    if found is None or found.naming != HF or is_shipped(found.family):
        return False
    layers, experts = (range(found.sizes.get(key, 0)) for key in ("num_hidden_layers", "num_local_experts"))
    return not (
        found.unexpected() or found.missing(checkpoint.config, layers, experts) or any(contradictions(checkpoint))
    )
