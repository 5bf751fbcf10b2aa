"""Split rules for a catalogued model, from transformers' own plan for tensor parallelism."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from math import gcd
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..checkpoint.checkpoint import Checkpoint
from ..text import shorten
from .catalogue import ModelClass, class_with_names, classes_that_saved, model_classes
from .catalogue.entry import template_of
from .loading import RECOMPUTED, live_targets
from .rules import TensorRule
from .stacks import Pipeline, pipeline_of


class Style(NamedTuple):
    axis: int
    parts: int = 1
    stays_local: bool = False
    """Each rank computes on with its own share, so that share must be whole heads."""


_OUTPUTS, _INPUTS, _EMBEDDING = -2, -1, "embedding_rowwise"
STYLES: dict[str, Style | None] = {
    **dict.fromkeys(("colwise", "local_colwise", "unit_colwise"), Style(_OUTPUTS, stays_local=True)),
    **dict.fromkeys(("rowwise", "local_rowwise", "unit_rowwise"), Style(_INPUTS, stays_local=True)),
    **dict.fromkeys(("colwise_rep", "colwise_gather_output", _EMBEDDING), Style(_OUTPUTS)),
    **dict.fromkeys(("rowwise_rep", "rowwise_split_input", "embedding_colwise"), Style(_INPUTS)),
    **dict.fromkeys(("packed_rowwise", "local_packed_rowwise"), Style(_INPUTS, parts=2)),
    "packed_colwise": Style(_OUTPUTS, parts=2),
    "grouped_gemm": Style(0),
    # These only add communication.
    **dict.fromkeys(("all_reduce", "ep_router", "gather", "local", "local_params", "mla_kv_a_proj", "moe_tp_experts")),
    **dict.fromkeys(("replicate", "replicated_with_grad_allreduce", "sequence_parallel")),
}
_ATTENTION = re.compile(r"(attn|attention|mixer)\.")
_KEYS_OR_VALUES = re.compile(r"\.[kv]_proj\.")
_HEAD_COUNT = re.compile(r"^(?!linear|index|mamba).*(attention_heads|key_value_heads|kv_heads?|^n_heads?$|^num_heads$)")


class Plan:
    """How one checkpoint of a catalogued type is split. It stands in for `SplitRules`."""

    def __init__(self, checkpoint: Checkpoint, models: Sequence[ModelClass]) -> None:
        """`models` are the class in the save's own release, and then in others."""
        self.model_type = str(checkpoint.config["model_type"])
        self.shapes = checkpoint.shapes()
        self._later = [model for model in models[1:] if _has_plan(model)][:1]
        self.model, self.live = models[0], live_targets(models[0], self.shapes)
        for model in () if _has_plan(self.model) else self._later:
            if len(live := live_targets(model, self.shapes)) >= len(self.live):
                self.model, self.live = model, live
        self.has_plan = _has_plan(self.model)
        self._rules: dict[tuple[str, tuple[int, ...]], TensorRule | str] = {}

    @cached_property
    def pipeline(self) -> Pipeline:
        return pipeline_of(self.model, self.live, list(self.shapes))

    @property
    def is_complete(self) -> bool:
        return self.has_plan and len(self.live) == len(self.shapes)

    def rule_for(self, name: str) -> TensorRule | None:
        rule = self._rule_or_reason(name)
        return None if isinstance(rule, str) else rule

    def why_uncovered(self, names: Sequence[str]) -> str:
        reason = self._rule_or_reason(names[0])
        alike = (name for name in names if self._rule_or_reason(name) == reason)
        return f"the model type {self.model_type} {reason.format(shorten(alike)) if isinstance(reason, str) else ''}"

    def _rule_or_reason(self, name: str) -> TensorRule | str:
        key = (template_of(name), self.shapes[name])
        if key not in self._rules:
            self._rules[key] = self._derive(name)
        return self._rules[key]

    def _derive(self, name: str) -> TensorRule | str:
        if not self.has_plan:
            return "has no plan for tensor parallelism in transformers"
        if name not in self.live:
            return TensorRule(name) if re.search(RECOMPUTED, name) else "has no place for {}"
        live, ndim = self.live[name][0], len(self.shapes[name])
        styles = {_style_name(self.model, target) for target in self.live[name]} - {None} or self._vocabulary(name)
        if unknown := sorted(map(str, styles - STYLES.keys())):
            return f"splits {{}} in the style {unknown[0]}, which this release of ckpttool does not know"
        style = next(filter(None, (STYLES[each] for each in sorted(filter(None, styles)))), None)
        # A bias lies along the outputs, so it is whole where the inputs are split.
        if style is None or not ndim or (style.axis == _INPUTS and live.endswith(".bias")):
            return TensorRule(name)
        if (found := _as_saved(style, self.model, name, self.live[name])) is None:
            return "saves {} in another arrangement than transformers splits"
        axis, parts = found.axis % ndim, found.parts
        size = (self.model.tensor(live) or {}).get("axes", {}).get(str(axis), "")
        if _EMBEDDING in styles or size.endswith("vocab_size") or (not axis and ".lm_head." in f".{live}"):
            return TensorRule(name, axis, pad=True)
        if style.stays_local and _ATTENTION.search(live):
            return replace(self._by_heads(name, live, axis), parts=(1,) * parts)
        return TensorRule(name, axis, (1,) * parts)

    def _vocabulary(self, name: str) -> set[str | None]:
        """Older plans leave out the embedding, though they split the head that may be tied to it."""
        later = {_style_name(m, each) for m in self._later for each in live_targets(m, [name]).get(name, ())}
        return later & {_EMBEDDING}

    def _by_heads(self, name: str, live: str, axis: int) -> TensorRule:
        config = self._config_of(template_of(live))
        # A nested config may leave out its defaults, and --assume puts them at the top.
        queries, keys = (_head_counts(config, kind) or _head_counts(self.model.config, kind) for kind in (False, True))
        if not queries:
            return TensorRule(name, axis, units="num_attention_heads")
        if len(self.live[name]) > 1:
            return TensorRule(name, axis, units=gcd(*queries, *keys))
        if not _KEYS_OR_VALUES.search(live):
            return TensorRule(name, axis, units=gcd(*queries))
        query_rows, rows = (self.shapes.get(_KEYS_OR_VALUES.sub(f".{n}_proj.", name), (0,))[0] for n in "qk")
        head_dim = config.get("head_dim")
        if type(head_dim) is not int or head_dim < 1:
            head_dim = query_rows // max(queries) if len(queries) == 1 else 0
        shown = rows // head_dim if head_dim and rows % head_dim == 0 else 0
        # Layers may differ in their heads, so one is copied only where the shapes bear its count out.
        if shown and keys <= {shown}:
            return TensorRule(name, axis, units=shown, copy=True)
        return TensorRule(name, axis, units=gcd(*keys) or gcd(*queries))

    def _config_of(self, template: str) -> Mapping[str, Any]:
        """That of the tower which the tensor is in."""
        above = [node for path, node in self.model.nodes.items() if template.startswith(f"{path}.")]
        paths = [node["part"][0] if "part" in node else node.get("length", "").rpartition(".")[0] for node in above]
        config = self.model.config
        for step in filter(None, max(paths, key=len, default="").split(".")):
            config = config[step] if isinstance(config.get(step), Mapping) else {}
        return config


def _head_counts(config: Mapping[str, Any], of_keys: bool) -> set[int]:
    """Every count of query heads, or of key/value heads, that some layer may have."""
    counts: set[int] = set()
    for key, value in config.items():
        if key == "per_layer_config" and isinstance(value, Mapping):
            counts.update(*(_head_counts(own, of_keys) for own in value.values() if isinstance(own, Mapping)))
        elif _HEAD_COUNT.search(key) and bool(re.search("kv_|key_value", key)) == of_keys:
            counts.update(n for n in (value if isinstance(value, list) else [value]) if type(n) is int and n > 0)
    return counts


def _as_saved(style: Style, model: ModelClass, name: str, targets: Sequence[str]) -> Style | None:
    """What the style of the tensors in memory does to one that they are saved as. None if it is no split of that."""
    row = model.saved_as(targets[0])
    if row is None or row.how == "renamed" or name in targets:
        return style
    is_uniform = len({_style_name(model, target) for target in targets}) == 1
    if row.how == "other" or not style.axis or not is_uniform:
        return None
    if row.how == "transposed":
        return style._replace(axis=_INPUTS if style.axis == _OUTPUTS else _OUTPUTS)
    if style.axis == _INPUTS:
        return style
    # Pieces are joined by rows, so those of a packed tensor are its parts.
    parts, rest = divmod(style.parts * len(targets), len(row.saved))
    return None if rest else style._replace(parts=parts)


def _style_name(model: ModelClass, live: str) -> str | None:
    """A plan names a parameter, or the module that holds it."""
    template = template_of(live)
    node = model.nodes.get(template, {})
    module = {} if node.get("kind") == "buffer" else model.nodes.get(template.rpartition(".")[0], {})
    return node.get("tp") or module.get("tp")


def _has_plan(model: ModelClass) -> bool:
    """Some releases cut fused experts without regard to their gate, which cannot run."""
    styles = {path: node["tp"] for path, node in model.nodes.items() if "tp" in node}
    fused = [STYLES.get(style) for path, style in styles.items() if path.endswith("experts.gate_up_proj")]
    return bool(styles) and not any(style and style.stays_local for style in fused)


def plan_for(checkpoint: Checkpoint) -> Plan | None:
    """None if the catalogue lacks the config's model type."""
    config, names = checkpoint.config, checkpoint.with_aliases()
    every = model_classes({**config, "transformers_version": None}) if "model_type" in config else []
    own = class_with_names(classes_that_saved(config) or every, names) if every else None
    return Plan(checkpoint, [own, *(model for model in every if model.name == own.name)]) if own else None
