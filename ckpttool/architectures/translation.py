"""Moving a checkpoint, optimizer state included, from one naming of its family to another."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .. import faults
from ..checkpoint.checkpoint import Checkpoint, Replicas
from ..checkpoint.optimizers.state import sort_groups
from ..checkpoint.rearrange import Move, drop_weights, has_shape_of, rearrange, rename_weights, require_names
from ..errors import RefusedError, UnsupportedError, unknown_choice
from ..findings import Rule
from ..report import Report
from ..tensors.tensor import Tensor, zeros
from ..text import shorten
from .config import dimension
from .families import HF, Family, find_family, shipped_families
from .live_names import as_saved, has_fused_experts
from .moves import moves_of
from .order import order_to_write
from .quantized import quantized_sets
from .recognition import Architecture, dimensions, recognise
from .ties import config_ties
from .zero_buffers import with_zero_buffers, without_zero_buffers

_TIED_COPIES_DIFFER = faults.REPLICAS_DIFFER._replace(remedy="To keep both, pass --assume tie_word_embeddings=false.")


def translate(checkpoint: Checkpoint, naming: str | None, report: Report, *, strict: bool = True) -> Checkpoint:
    """Give the checkpoint `naming`. Unless `strict`, one of no known family may keep names that may be its own."""
    if naming is None or naming == checkpoint.naming:
        return checkpoint
    own = None if naming == HF else find_family(checkpoint.config.get("model_type"))
    if naming != HF and not (own and naming in own.namings.keys() - own.spec.aliases.keys()):
        families = [*filter(None, [own]), *shipped_families()]
        known = {name: name for family in families for name in family.namings}
        known |= {alias: name for family in families for alias, name in family.spec.aliases.items()}
        if naming not in known:
            raise unknown_choice("naming", naming, known)
        if (naming := known[naming]) == checkpoint.naming:
            return checkpoint
    # A format with the family's own names knows whether its loader wants them as saved or as in memory.
    if checkpoint.naming is None and (strict or naming != HF):
        if has_fused_experts(checkpoint):
            checkpoint.fact("model_type", "to separate the fused experts")
        checkpoint = as_saved(checkpoint, report)
    found = recognise(checkpoint)
    if found is None and naming == HF and checkpoint.naming is None and not strict:
        return _with_config_ties(checkpoint)
    if found is None or naming not in found.family.namings:
        model_type = checkpoint.config.get("model_type") or (found and found.family.model_type)
        what = f"a {model_type} model" if model_type else "a model"
        what += "" if found else f" with names like {shorten(checkpoint.weights, 2)}"
        raise UnsupportedError(f"{what} cannot be given {naming} names", remedy=_who_can(naming))
    if found.family.spec.needs_biases and not strict and (found.naming, naming) != (HF, HF):
        checkpoint = _with_biases(checkpoint, found, report)
    unrecorded = {} if strict and found.naming == naming else unrecorded_settings(checkpoint, found)
    if usual := [f"{key}={value}" for key, value in unrecorded.items()]:
        report.lose(
            f"the files do not record {', '.join(unrecorded)}, so the output would use {', '.join(usual)}, and compute "
            "other results if the run did not",
            f"Pass --assume {' --assume '.join(usual)} or the run's own values, or --config with the model's "
            "config.json.",
        )
    if found.naming == naming:
        return _with_config_ties(checkpoint) if naming == HF else replace(checkpoint, naming=naming)
    require_names(checkpoint, "to move to another framework")
    if quantized := quantized_sets(checkpoint):
        message = "quantized weights cannot be moved to another framework"
        raise RefusedError(message, tensor=quantized[0][0], remedy="Pass --dequantize.")
    checkpoint = to_hf_names(checkpoint, found, report)
    if naming == HF:
        return checkpoint
    _require_model_type(checkpoint, found, naming)
    checkpoint = _apply_mappings(checkpoint, found.family, naming, report, from_hf=True)
    return replace(with_zero_buffers(checkpoint, found.family.namings[naming], report), naming=naming)


def unrecorded_settings(checkpoint: Checkpoint, found: Architecture) -> dict[str, Any]:
    """The framework's usual value of each setting that the model computes with and the files lack."""
    defaults = found.family.namings[found.naming].defaults
    return {key: value for key, value in defaults.items() if dimension(checkpoint.config, key) is None}


def _who_can(naming: str) -> str:
    able = ", ".join(family.model_type for family in shipped_families() if naming in family.namings)
    return (
        f"Only these model types have {naming} names: {able}. --to safetensors keeps the names that the tensors have."
    )


def _require_model_type(checkpoint: Checkpoint, found: Architecture, naming: str) -> None:
    """Many models borrow a family's names and arrange their elements otherwise, so the config has the last word."""
    model_type, family = checkpoint.config.get("model_type"), found.family
    if family.namings[naming].needs_model_type:
        checkpoint.fact("model_type", f"because several models have these {naming} names, and arrange them differently")
    foreign = [name for glob in family.namings[naming].foreign for name in fnmatch.filter(checkpoint.weights, glob)]
    # A variant may have a place for what its base does not.
    if foreign and foreign[0] in found.unexpected():
        model_type = f"a model with {foreign[0]}"
    if model_type not in (None, family.model_type):
        raise UnsupportedError(
            f"{model_type} has {family.base}'s names, but how it is arranged under {naming} names is not known",
            remedy=_who_can(naming),
        )


def _with_biases(checkpoint: Checkpoint, found: Architecture, report: Report) -> Checkpoint:
    """A framework may leave out biases that transformers needs. Zeros compute the same, and every loader takes them."""
    if any(match[0].removesuffix("weight") + "bias" in checkpoint.weights for match in found.matrices("mlp_output")):
        return checkpoint
    unbiased = {match[0] for role in ("embedding", "positions", "head") for match in found.matrices(role)}
    output_axis = -1 if found.roles["mlp_output"].module.transposed else 0
    weights = {}
    for name, weight in checkpoint.weights.items():
        weights[name] = weight
        if name.endswith(".weight") and name not in unbiased:
            bias = name.removesuffix("weight") + "bias"
            weights[bias] = checkpoint.weights.get(bias, zeros(weight.dtype, (weight.shape[output_axis],)))
    added = shorten(name for name in weights if name not in checkpoint.weights)
    if checkpoint.optimizers:
        report.lose(
            f"the target would train {added}, which the source lacks", "Pass --weights-only for the model alone."
        )
    report.add("made up", f"zeros for {added}, because the source has no biases")
    return replace(checkpoint, weights=weights)


def to_hf_names(
    checkpoint: Checkpoint, found: Architecture, report: Report, *, keep_unexpected: bool = False
) -> Checkpoint:
    """The family's full Hugging Face names, without padding or the buffers that a model computes for itself.

    A weight that the family has no name for is a loss, unless `keep_unexpected` leaves it under the name that it has.
    """
    family = found.family
    if derived := list(filter(family.is_derived, checkpoint.with_aliases())):
        report.add("dropped", f"buffers that the model computes for itself: {shorten(derived)}")
        checkpoint = drop_weights(checkpoint, derived)
    head, embedding = (family.hf_name(role) for role in ("head", "embedding"))
    if found.naming == HF:
        base = family.spec.base_prefix if found.headless else ""
        return _with_config_ties(
            rename_weights(checkpoint, lambda name: name if name.startswith(head) else base + name)
        )
    _require_model_type(checkpoint, found, found.naming)
    naming, config = family.namings[found.naming], dict(checkpoint.config)
    if differences := checkpoint.facts.get("computes_differently"):
        report.lose(f"the model uses {shorten(differences, 6)}, so the target would compute other results")
    config |= unrecorded_settings(checkpoint, found)
    checkpoint = without_zero_buffers(checkpoint, naming, report)
    if "vocab_size" in config or "padded_vocab_size" in checkpoint.facts or naming.pads_vocabulary:
        checkpoint = with_vocabulary(
            checkpoint, checkpoint.fact("vocab_size", "to tell tokens from padding rows"), report
        )
    checkpoint = replace(
        checkpoint, config=config, facts=checkpoint.facts.without("padded_vocab_size", "computes_differently")
    )
    result = _apply_mappings(checkpoint, family, found.naming, report, from_hf=False, keep_unexpected=keep_unexpected)
    result.naming = None
    head, embedding = f"{head}.weight", f"{embedding}.weight"
    if head not in result.weights and embedding in result.weights and config.get("tie_word_embeddings") is not False:
        if head not in result.ties and "tie_word_embeddings" not in config:
            report.add("assumed", "the output head is tied to the embedding, since the source stores no head")
        result.ties = {head: embedding, **result.ties}
    result.config["tie_word_embeddings"] = head in result.ties or embedding in result.ties
    return _in_model_order(result)


def _in_model_order(checkpoint: Checkpoint) -> Checkpoint:
    """Loaders pair optimizer state with parameters by position, and the other framework had an order of its own."""
    groups = [group.params for optimizer in checkpoint.optimizers for group in optimizer.groups]
    order = order_to_write(checkpoint, groups) if groups else ()
    return replace(checkpoint, optimizers=[sort_groups(optimizer, order) for optimizer in checkpoint.optimizers])


def naming_moves(checkpoint: Checkpoint, family: Family, naming: str, *, from_hf: bool) -> list[Move]:
    """What becomes of each weight on its way to or from Hugging Face's names."""
    sizes, names = dimensions(checkpoint), checkpoint.with_aliases()
    layers = sizes["num_hidden_layers"] if from_hf and family.spec.prediction_layers else None
    return [
        move
        for mapping in family.mappings[naming]
        for move in moves_of(mapping, names, sizes.__getitem__, layers, from_hf)
    ]


def _apply_mappings(
    checkpoint: Checkpoint, family: Family, naming: str, report: Report, *, from_hf: bool, keep_unexpected: bool = False
) -> Checkpoint:
    moves, names = naming_moves(checkpoint, family, naming, from_hf=from_hf), checkpoint.with_aliases()
    for move in moves:
        if absent := [source for source in move.sources if source not in names]:
            present = next(source for source in move.sources if source in names)
            raise RefusedError(f"it must be fused with {shorten(absent)}, which is absent", tensor=present)
    placed = {source for move in moves for source in move.sources}
    unexpected = [] if keep_unexpected else [name for name in names if name not in placed]
    predicting = prediction_layers(checkpoint) if from_hf and unexpected else ()
    if spare := [name for name in unexpected if name.startswith(predicting)]:
        layers = shorten(f"{prefix}*" for prefix in predicting)
        report.add(
            "dropped", f"{layers} ({len(spare)} tensors) for multi-token prediction, which transformers skips too"
        )
    if lost := [name for name in unexpected if not name.startswith(predicting)]:
        remedy = "If the model's results do not depend on them, leave them out with --exclude."
        report.lose(f"the target has no place for {shorten(lost)} in a {family.model_type} model", remedy)
    return rearrange(checkpoint, [*moves, *(Move([name], []) for name in unexpected)])


def prediction_layers(checkpoint: Checkpoint) -> tuple[str, ...]:
    """The prefixes of the layers after the model's last that the config announces, unless they are being trained."""
    if (found := recognise(checkpoint)) is None:
        return ()
    spec, stem = found.family.spec, found.family.hf_name("mlp_output").partition("{layer}")[0]
    count = checkpoint.config.get(spec.prediction_layers or "")
    if type(count) is not int or checkpoint.optimizers:
        return ()
    first = dimensions(checkpoint)["num_hidden_layers"]
    prefixes = (f"{stem}{first + number}." for number in range(min(count, len(checkpoint.weights))))
    return tuple(prefix for prefix in prefixes if f"{prefix}{spec.prediction_input}" in checkpoint.weights)


def with_vocabulary(
    checkpoint: Checkpoint, rows: int, report: Report, names: Sequence[str] | None = None
) -> Checkpoint:
    """Pad or cut the embedding and head (or `names`) to `rows`. Cutting rows that are not zero is a loss."""
    if names is None:
        found = recognise(checkpoint)
        names = found.vocabulary_names(checkpoint) if found else []
    changed = [name for name in names if checkpoint.weights[name].shape[0] != rows]
    if not changed:
        return checkpoint
    require_names(checkpoint, "to resize the vocabulary")
    cut = []
    for name in changed:
        weight = checkpoint.weights[name]
        if weight.shape[0] < rows:
            report.add("padded", f"{name} from {weight.shape[0]} to {rows} rows, with zeros")
        else:
            report.add("dropped", f"the {weight.shape[0] - rows} padding rows of {name}")
            padding = weight.narrow(0, rows, weight.shape[0])
            cut.append(
                Replicas(
                    f"model/{name}",
                    [("zeros", zeros(padding.dtype, padding.shape)), ("padding", padding)],
                    faults.TRAINED_PADDING,
                )
            )

    def resize(tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.pad(0, rows) if tensor.shape[0] < rows else tensor.narrow(0, 0, rows) for tensor in tensors]

    resized = rearrange(checkpoint, [Move([name], [name], resize) for name in changed])
    return replace(resized, replicas=[*resized.replicas, *cut])


def tie(checkpoint: Checkpoint, alias: str, owner: str, rule: Rule = faults.REPLICAS_DIFFER) -> Checkpoint:
    """Make two stored weights one. That they are equal is checked when they are written, and a difference is a loss."""
    copies = [Replicas(f"model/{owner}", [(name, checkpoint.weights[name]) for name in (owner, alias)], rule)]
    for optimizer in checkpoint.optimizers:
        kept = optimizer.state.get(owner, {})
        copies += [
            Replicas(f"optim/{owner}/{slot}", [(owner, kept[slot]), (alias, value)], rule)
            for slot, value in optimizer.state.get(alias, {}).items()
            if slot in kept and has_shape_of(value, checkpoint.weights[alias])
        ]
    ties = {name: owner if held_by == alias else held_by for name, held_by in checkpoint.ties.items()}
    result = rearrange(replace(checkpoint, ties=ties), [Move([alias], [])])
    return replace(result, ties={**result.ties, alias: owner}, replicas=[*result.replicas, *copies])


def _with_config_ties(checkpoint: Checkpoint) -> Checkpoint:
    """A loader that ties by the config would silently overwrite one of two different copies."""
    for alias, owner in config_ties(checkpoint.config, checkpoint.weights).items():
        if checkpoint.ties.get(owner) == alias or alias not in checkpoint.weights:
            continue
        checkpoint = tie(checkpoint, alias, owner, _TIED_COPIES_DIFFER)
    return checkpoint
