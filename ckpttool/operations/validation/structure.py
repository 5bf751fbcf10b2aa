"""The rules about which weights there are and their shapes, against the config and the known model families."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import PurePath
from weakref import WeakKeyDictionary

from ...architectures.base_model import ADAPTER_CONFIG
from ...architectures.catalogue.entry import by_template
from ...architectures.families import HF, find_family
from ...architectures.loading import Fit, best_fit, may_be_empty
from ...architectures.peft import has_lora
from ...architectures.recognition import Architecture, candidates, contradictions, recognise
from ...architectures.ties import config_ties
from ...architectures.wrappers import wrapper_classes
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.rearrange import unwrapped_names
from ...engine.jobs import Check, Job
from ...engine.measures import Compare, Gap
from ...errors import UsageError
from ...findings import Finding
from ...format import Format
from ...tensors.build import file_of
from ...text import shorten
from . import rules

_FITS: WeakKeyDictionary[Checkpoint, Fit | None] = WeakKeyDictionary()
_EXPERT = re.compile(r"experts\.([0-9]{1,9})\.")


def structure_findings(checkpoint: Checkpoint, adapter: Format) -> Iterator[Finding]:
    if not checkpoint.weights and not checkpoint.tensors():
        yield rules.NO_TENSORS.finding("it holds no weights and no optimizer state", file=checkpoint.path)
    # Only an adapter must have weights. Other container files may be a script's small state files.
    is_adapter = "adapter" in PurePath(checkpoint.path).name
    if not (checkpoint.weights or checkpoint.parts) and checkpoint.format and (is_adapter or not adapter.is_container):
        yield rules.EMPTY_WEIGHT.finding("its weight file holds no tensors", file=checkpoint.path)
    if wrappers := wrapper_classes(checkpoint.config):
        yield rules.WRAPPER_CLASS.finding(f"the config's architectures names {shorten(wrappers)}", file=checkpoint.path)
    # Report empty or prefixed weights alone, since the config mismatches that follow would hide the cause.
    causes = [*_placeholders(checkpoint), *(() if adapter.is_container else _wrapped_names(checkpoint))]
    found = causes or [*_against_config(checkpoint), *_against_family(checkpoint)]
    yield from found or _against_catalogue(checkpoint, adapter)


def catalogue_fit(checkpoint: Checkpoint, adapter: Format) -> Fit | None:
    if checkpoint not in _FITS:
        _FITS[checkpoint] = _catalogue_fit(checkpoint, adapter)
    return _FITS[checkpoint]


def _catalogue_fit(checkpoint: Checkpoint, adapter: Format) -> Fit | None:
    """A model folder must fit its config. Elsewhere a script may have put the model inside one of its own."""
    if "model_type" not in checkpoint.config or checkpoint.naming or _has_packed_modules(checkpoint):
        return None
    shapes = checkpoint.shapes()
    is_scripts = "architectures" not in checkpoint.config or has_lora(shapes)
    is_folder = adapter.is_model_folder and not (checkpoint.optimizers and is_scripts)
    if ADAPTER_CONFIG in checkpoint.files or (fit := best_fit(checkpoint.config, shapes)) is None:
        return None
    is_whole = "architectures" in checkpoint.config and "padded_vocab_size" not in checkpoint.facts
    return fit if is_folder or (is_whole and not fit.unexpected) else None


def _against_catalogue(checkpoint: Checkpoint, adapter: Format) -> Iterator[Finding]:
    if (fit := catalogue_fit(checkpoint, adapter)) is None:
        return
    model, file = f"the config's {fit.model.name}", checkpoint.path
    for name in fit.missing:
        yield rules.TENSOR_MISSING.finding(f"{model} needs it, but it is missing", file=file, tensor=f"model/{name}")
    for name in fit.unexpected:
        yield rules.TENSOR_UNEXPECTED.finding(f"{model} has no place for it", file=file, tensor=f"model/{name}")
    for name, why in fit.mismatched.items():
        yield rules.CONFIG_MISMATCH.finding(why, file=file, tensor=f"model/{name}")


def _has_packed_modules(checkpoint: Checkpoint) -> bool:
    """PyTorch's quantized modules have other tensors than plain ones. One format's own blocks change no name."""
    return any(not form.only_for for form in checkpoint.packed.values())


def known_family(checkpoint: Checkpoint) -> Architecture | None:
    """The architecture, if it is certain which tensors the model has. Many others borrow a family's names."""
    if "quantization_config" in checkpoint.config or _has_packed_modules(checkpoint):
        return None
    family = find_family(checkpoint.config.get("model_type"))
    # Where layers may differ from each other, the catalogue knows better.
    if family and not family.spec.lends_names and checkpoint.naming is None:
        return None
    if found := recognise(checkpoint):
        return found if found.naming != HF or found.family is family else None
    # A model that lacks one of the tensors that it is recognised by still has most of the others.
    shapes = checkpoint.shapes()
    partial = candidates(family, HF, shapes) if family and checkpoint.naming is None else ()
    return next((each for each in partial if any(each.matrices("mlp_output"))), None)


def _placeholders(checkpoint: Checkpoint) -> Iterator[Finding]:
    empty = {
        name: tensor.shape
        for name, tensor in checkpoint.weights.items()
        if 0 in tensor.shape and tensor.dtype.is_float and (name.endswith(("weight", "bias")) or ".lora_" in name)
    }
    for name, shape in empty.items():
        if len(empty) > 1 or not may_be_empty(checkpoint.config, name, shape):
            message = f"it has shape {list(shape)}, and so no values"
            yield rules.EMPTY_WEIGHT.finding(message, file=checkpoint.path, tensor=f"model/{name}")


def _wrapped_names(checkpoint: Checkpoint) -> Iterator[Finding]:
    wrapped = {name: plain for name, plain in unwrapped_names(checkpoint.weights).items() if name != plain}
    if wrapped and "model_type" in checkpoint.config:
        name, plain = next(iter(wrapped.items()))
        message = f"{len(wrapped):,} names have a wrapper's prefix; this one should be {plain}"
        yield rules.WRAPPER_PREFIX.finding(message, file=file_of(checkpoint.weights[name]), tensor=f"model/{name}")


def _against_config(checkpoint: Checkpoint) -> Iterator[Finding]:
    try:
        messages = [message for _, message in contradictions(checkpoint)] if checkpoint.config else []
    except UsageError as error:
        messages = [error.message]
    return (rules.CONFIG_MISMATCH.finding(message, file=checkpoint.path) for message in messages)


def _against_family(checkpoint: Checkpoint) -> Iterator[Finding]:
    known = known_family(checkpoint)
    if (architecture := known or recognise(checkpoint)) is None:
        return
    stem, names = architecture.roles["mlp_output"].name.partition("{layer}")[0], checkpoint.with_aliases()
    layers: dict[int, list[str]] = defaultdict(list)
    derived = {n for kind, alike in by_template(names).items() if architecture.family.is_derived(kind) for n in alike}
    in_layer = re.compile(re.escape(stem) + r"([0-9]{1,9})(\..+)").fullmatch
    for match in filter(None, map(in_layer, filterfalse(derived.__contains__, names))):
        layers[int(match[1])].append(match[2])
    if not layers:
        return
    if absent := max(layers) + 1 - len(layers):
        first = next(number for number in range(len(layers)) if number not in layers)
        message = f"layer {first} has no tensors; of the layers up to {max(layers)}, {absent:,} are missing"
        yield rules.TENSOR_MISSING.finding(message, file=checkpoint.path, tensor=f"model/{stem}{first}.*")
    if known:
        for name in _required_names(checkpoint, known, stem, layers):
            if name not in names:
                message = f"a {known.family.model_type} model needs it, but it is missing"
                yield rules.TENSOR_MISSING.finding(message, file=checkpoint.path, tensor=f"model/{name}")
        yield from _uneven_layers(checkpoint, stem, layers)


def _required_names(
    checkpoint: Checkpoint, architecture: Architecture, stem: str, layers: dict[int, list[str]]
) -> list[str]:
    """What the family always has, and what most of this model's layers have.

    Other namings than Hugging Face's also cover variants with other norms, or with experts in some layers only. For
    those, only what most layers have is required, and only within modules that the layer has.
    """
    usual = [end for end, n in Counter(end for ends in layers.values() for end in ends).items() if 2 * n >= len(layers)]
    if architecture.naming != HF:
        dense = not any("experts." in end for ends in layers.values() for end in ends)
        shared = [end for end in usual if dense or not end.startswith((".mlp.", ".moe.", ".feed_forward."))]
        return [f"{stem}{number}{end}" for number in layers for end in shared]
    experts = sorted({int(match[1]) for end in usual if (match := _EXPERT.search(end))})
    always = architecture.missing(checkpoint.config, layers, experts)
    shared = [f"{stem}{number}{end}" for number in layers for end in usual if end.endswith((".weight", ".bias"))]
    return list(dict.fromkeys([*always, *(name for name in shared if "lora" not in name)]))


def _uneven_layers(checkpoint: Checkpoint, stem: str, layers: dict[int, list[str]]) -> Iterator[Finding]:
    names = checkpoint.with_aliases()
    first: dict[str, str] = {}
    for number in sorted(layers):
        for end in layers[number]:
            name = f"{stem}{number}{end}"
            model = first.setdefault(end, name)
            if names[name].shape != names[model].shape and "lora" not in end:
                message = f"it has shape {list(names[name].shape)}, but {model} has {list(names[model].shape)}"
                yield rules.CONFIG_MISMATCH.finding(message, file=file_of(names[name]), tensor=f"model/{name}")


def tie_checks(checkpoint: Checkpoint) -> Iterator[Finding | Check]:
    """Weights that the config ties and the files hold twice."""
    weights = checkpoint.weights
    if checkpoint.config.get("tie_word_embeddings") is not True:
        return
    for alias, owner in config_ties(checkpoint.config, weights).items():
        if alias in weights and owner in weights:
            yield _tie_check(checkpoint, alias, owner)


def _tie_check(checkpoint: Checkpoint, alias: str, owner: str) -> Finding | Check:
    copy, original = checkpoint.weights[alias], checkpoint.weights[owner]

    def finding(how: str) -> Finding:
        message = f"the config ties it to {owner}, but {how}"
        return rules.TIE_BROKEN.finding(message, file=file_of(copy), tensor=f"model/{alias}")

    def judge(gaps: list[Gap]) -> Iterator[Finding]:
        if gaps[0].differing:
            yield finding(f"{gaps[0].differing:,} of {copy.numel:,} elements differ, by up to {gaps[0].largest:.3g}")

    if copy.shape != original.shape:
        return finding(f"their shapes are {shorten([list(copy.shape), list(original.shape)])}")
    return Check(Job(Compare(), [original, copy]), judge)
