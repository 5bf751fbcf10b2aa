"""Which family and naming a checkpoint has, and what its tensors prove about its dimensions."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..checkpoint.checkpoint import Checkpoint
from ..errors import UsageError, missing_fact
from ..tensors.tensor import Tensor
from .arrangements import Transpose
from .config import COUNTS, dimension, spellings
from .families import FAMILIES, GPT2, OWN, Family, Link, pattern


class Architecture(NamedTuple):
    family: Family
    naming: str
    headless: bool = False
    """The names lack the family's base prefix."""

    def link(self, role: str) -> Link | None:
        """The module that holds a role, in this naming."""
        own = self.family.roles.get(role)
        if own is not None and self.naming == OWN:
            return Link(own.removeprefix(self.family.base) if self.headless else own, [own])
        scheme = self.family.schemes.get(self.naming)
        return next((link for link in scheme.links if own in link.own), None) if scheme else None

    def weights(self, role: str, checkpoint: Checkpoint) -> list[tuple[re.Match[str], Tensor]]:
        link = self.link(role)
        if link is None:
            return []
        fullmatch, end = pattern(link.native).fullmatch, link.native.rpartition("}")[2] + ".weight"
        found = ((fullmatch(name), name) for name in (*checkpoint.weights, *checkpoint.ties) if name.endswith(end))
        return [(match, tensor) for match, name in found if match and (tensor := checkpoint[name]).ndim == 2]

    def vocabulary_names(self, checkpoint: Checkpoint) -> list[str]:
        """The weights with a row for each token."""
        links = filter(None, map(self.link, ("embedding", "head")))
        return [
            name
            for link in links
            for kind in ("weight", "bias")
            if (name := f"{link.native}.{kind}") in checkpoint.weights
        ]


def recognise(checkpoint: Checkpoint) -> Architecture | None:
    """By the names, and by shapes where two namings share names. A family must have every role but its head."""
    for family in FAMILIES:
        namings = [checkpoint.naming] if checkpoint.naming else [OWN, *family.schemes]
        candidates = [Architecture(family, naming) for naming in namings if naming == OWN or naming in family.schemes]
        for candidate in [*candidates, *([Architecture(family, OWN, headless=True)] if OWN in namings else [])]:
            if all(candidate.weights(role, checkpoint) for role in family.roles if role != "head") and _fits(
                candidate, checkpoint
            ):
                return candidate
    return None


def _fits(architecture: Architecture, checkpoint: Checkpoint) -> bool:
    # A model that is dense only in its first layers has a dense family's names there.
    if "{expert}" not in architecture.family.roles["mlp output"] and any(".experts." in n for n in checkpoint.weights):
        return False
    if architecture.family is GPT2:
        rows, columns = _matrix(architecture, "fused attention", checkpoint)
        return columns == 3 * rows
    # Without a gate it is another family's MLP under the same names.
    links = architecture.family.schemes[architecture.naming].links if architecture.naming != OWN else ()
    gate = next((link for link in links if any(own.endswith(("gate_proj", ".w1")) for own in link.own)), None)
    gates = [
        t for name, t in checkpoint.weights.items() if gate and pattern(gate.native).fullmatch(name) and t.ndim == 2
    ]
    width = _matrix(architecture, "mlp output", checkpoint)[1]
    return gate is None or (bool(gates) and gates[0].shape[0] == width * len(gate.own))


def _matrix(architecture: Architecture, role: str, checkpoint: Checkpoint) -> tuple[int, ...]:
    """The shape of the first weight with a role, with the family's own orientation."""
    link, shape = architecture.link(role), architecture.weights(role, checkpoint)[0][1].shape
    return shape[::-1] if link and any(isinstance(step, Transpose) for step in link.steps) else shape


def _measured(architecture: Architecture, checkpoint: Checkpoint) -> dict[str, int]:
    rows, hidden = _matrix(architecture, "embedding", checkpoint)
    places = [match.groupdict() for match, _ in architecture.weights("mlp output", checkpoint)]
    mlp = _matrix(architecture, "mlp output", checkpoint)
    sizes = {
        "vocabulary_rows": rows,
        "hidden_size": hidden,
        "num_hidden_layers": 1 + max(int(p["layer"]) for p in places),
    }
    if "expert" in places[0]:
        sizes["num_local_experts"] = 1 + max(int(place["expert"]) for place in places)
    if architecture.family is GPT2:
        positions = _matrix(architecture, "positions", checkpoint)[0]
        return {
            **sizes,
            "intermediate_size": mlp[0],
            "max_position_embeddings": positions,
            "query_width": hidden,
            "key_width": hidden,
        }
    query, key = _matrix(architecture, "attention output", checkpoint)[1], _matrix(architecture, "key", checkpoint)[0]
    link = architecture.link("key")
    fused = link is not None and len(link.own) > 1
    return {
        **sizes,
        "intermediate_size": mlp[1],
        "query_width": query,
        "key_width": (key - query) // 2 if fused else key,
    }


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
        sizes.update(_measured(architecture, checkpoint))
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
        key: f"the tensors have {value}"
        for key, value in _measured(architecture, checkpoint).items()
        if dimension(config, key) not in (None, value)
    }
    rows, vocabulary = sizes["vocabulary_rows"], sizes.get("vocab_size")
    may_be_padded = architecture.naming != OWN or ("padded_vocab_size", rows) in checkpoint.facts.items()
    if vocabulary is not None and (vocabulary > rows or (vocabulary < rows and not may_be_padded)):
        wrong["vocab_size"] = f"the embedding has {rows} rows"
    for key, width, what in (
        ("num_attention_heads", "query_width", "query"),
        ("num_key_value_heads", "key_width", "key"),
    ):
        if key in sizes and sizes[key] * sizes["head_dim"] != sizes[width]:
            culprit = key if dimension(config, key) is not None else "num_attention_heads"
            wrong.setdefault(culprit, f"{sizes[width]} {what} rows are not {sizes[key]} heads of {sizes['head_dim']}")
    for key, found in wrong.items():
        for name in (name for name in spellings(key) if name in config):
            yield name, f"{name} is {config[name]}, but {found}"
