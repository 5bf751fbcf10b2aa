"""An inspection in a few labelled lines, for a terminal or a page."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..architectures.anatomy import adapter_of
from ..checkpoint.checkpoint import Optimizer, TrainerState
from ..text import format_size, pluralize, shorten
from .inspect import Inspection, describe_optimizer

_SIZE_WORDS = {
    "num_hidden_layers": "{} layers",
    "hidden_size": "width {}",
    "num_attention_heads": "{} heads",
    "num_key_value_heads": "{} KV heads",
    "num_local_experts": "{} experts",
    "num_experts_per_tok": "{} experts per token",
    "shared_experts": "{} shared experts",
    "vocab_size": "vocabulary {}",
    "naming": "{} tensor names",
}
_ADAPTER_WORDS = {
    "kind": "{}",
    "base": "base {}",
    "rank": "rank {}",
    "alpha": "alpha {}",
    "targets": "targets {}",
    "modules_to_save": "also trains {}",
}


def overview(result: Inspection) -> list[tuple[str, str]]:
    checkpoint, elements, counts = result.checkpoint, result.dtypes(), result.parameter_sizes()
    model = result.architecture(counts) or {
        "name": checkpoint.config.get("_class_name", "unknown" if checkpoint.weights or not checkpoint.parts else "")
    }
    shares = [f"{name} {count / max(sum(elements.values()), 1):.0%}" for name, count in elements.items()]
    buffers = len(checkpoint.weights) + len(checkpoint.part_weights()) - len(counts)
    besides = f", besides {pluralize(buffers, 'buffer')}" if buffers else ""
    sizes = [_size(words, model[key]) for key, words in _SIZE_WORDS.items() if model.get(key)]
    optimizers = [line for optimizer in checkpoint.optimizers for line in _optimizer(optimizer)]
    lines = [
        ("path", checkpoint.path),
        ("format", checkpoint.format),
        ("size", format_size(result.size)),
        ("parameters", f"{sum(counts.values()):,} in {pluralize(len(counts), 'tensor')}{besides}"),
        ("dtypes", ", ".join(shares)),
        ("quantized", result.quantization or ""),
        ("architecture", ", ".join([str(model["name"]), *sizes])),
        ("active", f"{model['active_parameters']:,} parameters for each token" if "active_parameters" in model else ""),
        ("towers", "; ".join(map(_tower, model.get("towers", ())))),
        *(("part", _part(part)) for part in result.parts()),
        ("adapter", _adapter(adapter_of(checkpoint) or {})),
        ("layout", str(checkpoint.layout) or "not sharded, or not recorded"),
        ("step", "not recorded" if checkpoint.trainer.step is None else f"{checkpoint.trainer.step:,}"),
        ("trainer", ", ".join(_trainer(checkpoint.trainer))),
        *(optimizers or [("optimizer", "none")]),
        ("tied", shorten(f"{alias} = {owner}" for alias, owner in checkpoint.ties.items())),
        ("sparse or quantized", shorten(f"{name} ({form.kind})" for name, form in checkpoint.packed.items())),
        ("other tensors", shorten(checkpoint.extras)),
        ("other files", shorten(checkpoint.files)),
        *((label, _detail(value)) for label, value in checkpoint.details.items()),
    ]
    return [(label, text) for label, text in lines if text]


def _detail(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key}: {entry}" for key, entry in value.items()]
    if isinstance(value, bool):
        return "yes" if value else "no"
    return shorten(value, 8) if isinstance(value, list) else str(value)


def _size(words: str, value: object) -> str:
    return (re.sub(r"(layer|head|expert)s", r"\1", words) if value == 1 else words).format(value)


def _part(part: Mapping[str, Any]) -> str:
    about = [part["class"], f"{part['parameters']:,} parameters", *part["dtypes"]]
    return f"{part['name']}: {', '.join(filter(None, about))}"


def _tower(tower: Mapping[str, Any]) -> str:
    return f"{tower['name']}: {tower['type']}" + (
        f", {tower['parameters']:,} parameters" if tower["parameters"] else ""
    )


def _adapter(adapter: Mapping[str, Any]) -> str:
    values = {key: shorten(value, 8) if isinstance(value, list) else value for key, value in adapter.items()}
    return "; ".join(words.format(values[key]) for key, words in _ADAPTER_WORDS.items() if values.get(key))


def _trainer(trainer: TrainerState) -> Iterator[str]:
    for key, value in trainer.known().items():
        if isinstance(value, int | float) and key != "step":
            yield f"{key.replace('_', ' ')} {value:{'g' if isinstance(value, float) else ','}}"
    if trainer.scheduler:
        yield "scheduler"
    if trainer.rng:
        yield f"RNG state of {pluralize(len(trainer.rng), 'rank')}"


def _optimizer(optimizer: Optimizer) -> Iterator[tuple[str, str]]:
    about = describe_optimizer(optimizer)
    slots = (
        f"{', '.join(about['slots'])} for {pluralize(about['entries'], 'parameter')}" if about["slots"] else "no state"
    )
    yield "optimizer", f"{about['kind'] or 'unknown kind'}, {pluralize(about['groups'], 'group')}; {slots}"
    how = about["named_by"]
    if about["unnamed"]:
        yield (
            "optimizer state",
            f"not matched to a weight for {pluralize(about['unnamed'], 'parameter')}" + (f": {how}" if how else ""),
        )
    elif how and about["slots"]:
        yield "optimizer state", f"matched to the weights by {how}"
