"""Moving a checkpoint, optimizer state included, from one naming of its family to another."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .. import faults
from ..checkpoint.checkpoint import Checkpoint, Group, Replicas
from ..checkpoint.rearrange import Move, follows, rearrange, renamed, require_names, without
from ..errors import RefusedError, UnsupportedError, missing_fact, unknown_choice
from ..findings import Rule
from ..report import Report
from ..tensors.tensor import Tensor, zeros
from ..text import some
from .arrangements import Sizes, Step
from .computation import rope_scaling
from .config import SYNONYMS, dimension
from .families import FAMILIES, GPT2, NAMINGS, OWN, SAME_NAMING, Family, Scheme, pattern
from .live_names import as_saved, has_experts_of
from .order import order_to_write
from .quantized import quantized_sets
from .recognition import Architecture, dimensions, recognise
from .ties import config_ties

_GPT2_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "max_position_embeddings")
_LLAMA_KEYS = (*_GPT2_KEYS, "num_key_value_heads", "head_dim", "num_local_experts")
_GPT2_END_OF_TEXT = 50256
_TIED_COPIES_DIFFER = faults.REPLICAS_DIFFER._replace(remedy="To keep both, pass --assume tie_word_embeddings=false.")


def translate(checkpoint: Checkpoint, naming: str | None, report: Report, *, strict: bool = True) -> Checkpoint:
    """Give the checkpoint `naming`. Unless `strict`, one of no known family may keep names that may be its own."""
    naming = SAME_NAMING.get(naming, naming) if naming else None
    if naming is None or naming == checkpoint.naming:
        return checkpoint
    if naming not in NAMINGS:
        raise unknown_choice("naming", naming, [*NAMINGS, *SAME_NAMING])
    # A format with the family's own names knows whether its loader wants them as saved or as in memory.
    if checkpoint.naming is None and (strict or naming != OWN):
        if has_experts_of(checkpoint, 5):
            checkpoint.fact("model_type", "to separate the fused experts")
        checkpoint = as_saved(checkpoint, report)
    found = recognise(checkpoint)
    if found is None and naming == OWN and checkpoint.naming is None and not strict:
        return _with_config_ties(checkpoint)
    if found is None or (naming != OWN and naming not in found.family.schemes):
        able = ", ".join(family.name for family in FAMILIES if naming == OWN or naming in family.schemes)
        what = f"a {found.family.name} model" if found else f"a model with names like {some(checkpoint.weights, 2)}"
        raise UnsupportedError(f"{what} cannot be given {naming} names", remedy=f"The families that can are: {able}.")
    if found.family is GPT2 and not strict and (found.naming, naming) != (OWN, OWN):
        checkpoint = _with_biases(checkpoint, found, report)
    if found.naming == naming:
        return _with_config_ties(checkpoint) if naming == OWN else replace(checkpoint, naming=naming)
    require_names(checkpoint, "to move to another framework")
    if quantized := quantized_sets(checkpoint):
        raise RefusedError("quantized weights cannot be moved to another framework", tensor=quantized[0][0])
    own = in_own_names(checkpoint, found, report)
    if naming == OWN:
        return own
    _require_model_type(own, found.family, naming)
    return replace(_rearranged(own, found.family.schemes[naming], report, to_native=True), naming=naming)


def _require_model_type(checkpoint: Checkpoint, family: Family, naming: str) -> None:
    """Many models borrow a family's names and arrange their elements otherwise, so the config has the last word."""
    scheme, model_type = family.schemes[naming], checkpoint.config.get("model_type")
    known = scheme.model_types or list(family.model_types)
    if model_type is None and scheme.model_types and any(".q_norm." in name for name in checkpoint.weights):
        model_type = "a model with query norms"
    if model_type is not None and model_type not in known:
        raise UnsupportedError(
            f"{model_type} has {family.name}'s names, but how it is arranged under {naming} names is not known",
            remedy=f"Only {', '.join(known)} can be moved. --to safetensors keeps the names that the tensors have.",
        )


def _with_biases(checkpoint: Checkpoint, found: Architecture, report: Report) -> Checkpoint:
    """nanoGPT and Megatron can leave GPT-2's biases out. Zeros compute the same, and every loader takes them."""
    modules = (match[0].removesuffix("weight") for match, _ in found.weights("mlp output", checkpoint))
    if any(f"{module}bias" in checkpoint.weights for module in modules):
        return checkpoint
    unbiased = {f"{link.native}.weight" for link in map(found.link, ("embedding", "positions", "head")) if link}
    weights = {}
    for name, weight in checkpoint.weights.items():
        weights[name] = weight
        if name.endswith(".weight") and name not in unbiased:
            bias, length = name.removesuffix("weight") + "bias", weight.shape[-1 if found.naming == OWN else 0]
            weights[bias] = checkpoint.weights.get(bias, zeros(weight.dtype, (length,)))
    added = some(name for name in weights if name not in checkpoint.weights)
    if checkpoint.optimizers:
        report.lose(
            f"the target would train {added}, which the source lacks", "Pass --weights-only for the model alone."
        )
    report.add("made up", f"zeros for {added}, because the source has no biases")
    return replace(checkpoint, weights=weights)


def in_own_names(
    checkpoint: Checkpoint, found: Architecture, report: Report, *, keep_strays: bool = False
) -> Checkpoint:
    """The family's full Hugging Face names, without padding or the buffers that a model computes for itself.

    A weight that the family has no name for is a loss, unless `keep_strays` leaves it under the name that it has.
    """
    if derived := [name for name in checkpoint.with_aliases() if re.fullmatch(found.family.derived, name)]:
        report.add("dropped", f"buffers that the model computes for itself: {some(derived)}")
        checkpoint = without(checkpoint, derived)
    if found.naming == OWN:
        head, base = found.family.roles["head"], found.family.base * found.headless
        return _with_config_ties(renamed(checkpoint, lambda name: name if name.startswith(head) else base + name))
    _require_model_type(checkpoint, found.family, found.naming)
    scheme, config = found.family.schemes[found.naming], dict(checkpoint.config)
    if differences := checkpoint.facts.get("computes_differently"):
        report.lose(f"the model uses {some(differences, 6)}, so the target would compute other results")
    for key, value in scheme.defaults.items():
        if dimension(config, key) is None:
            config[key] = value
            report.add("assumed", f"{key} = {value}, the framework's default; --assume {key}=VALUE changes it")
    if "vocab_size" in config or "padded_vocab_size" in checkpoint.facts or scheme.pads_vocabulary:
        checkpoint = with_vocabulary(
            checkpoint, checkpoint.fact("vocab_size", "to tell tokens from padding rows"), report
        )
    checkpoint = replace(
        checkpoint, config=config, facts=checkpoint.facts.without("padded_vocab_size", "computes_differently")
    )
    own = _rearranged(checkpoint, scheme, report, to_native=False, keep_strays=keep_strays)
    own.naming = None
    head, embedding = (f"{found.family.roles[role]}.weight" for role in ("head", "embedding"))
    if head not in own.weights and embedding in own.weights and config.get("tie_word_embeddings") is not False:
        if head not in own.ties and "tie_word_embeddings" not in config:
            report.add("assumed", "the head is the embedding, since none is stored")
        own.ties = {head: embedding, **own.ties}
    own.config["tie_word_embeddings"] = head in own.ties or embedding in own.ties
    return _in_model_order(own)


def _in_model_order(checkpoint: Checkpoint) -> Checkpoint:
    """Loaders pair optimizer state with parameters by position, and the other framework had an order of its own."""
    groups = [group.params for optimizer in checkpoint.optimizers for group in optimizer.groups]
    places = {name: place for place, name in enumerate(order_to_write(checkpoint, groups) if groups else ())}

    def ordered(group: Group) -> Group:
        return Group(sorted(group.params, key=lambda name: places.get(name, len(places))), group.settings)

    return replace(checkpoint, optimizers=[replace(o, groups=[*map(ordered, o.groups)]) for o in checkpoint.optimizers])


def _rearranged(
    checkpoint: Checkpoint, scheme: Scheme, report: Report, *, to_native: bool, keep_strays: bool = False
) -> Checkpoint:
    size = dimensions(checkpoint).__getitem__
    names = checkpoint.with_aliases()
    moves, placed = [], set()
    for link in scheme.links:
        before, after = (link.own, [link.native]) if to_native else ([link.native], link.own)
        for match in filter(None, map(pattern(before[0]).fullmatch, names)):
            sources, targets = (
                [f"{t.format(**match.groupdict())}.{match['kind']}" for t in side] for side in (before, after)
            )
            if absent := [name for name in sources if name not in names]:
                raise RefusedError(f"it must be fused with {some(absent)}, which is absent", tensor=sources[0])
            moves.append(
                Move(sources, targets, partial(_run_steps, link.steps, size, to_native) if link.steps else None)
            )
            placed.update(sources)
    strays = [] if keep_strays else [name for name in names if name not in placed]
    if strays:
        remedy = "If the model's results do not depend on them, leave them out with --exclude."
        report.lose(f"the target has no place for {some(strays)}", remedy)
    return rearrange(checkpoint, [*moves, *(Move([name], []) for name in strays)])


def _run_steps(steps: Sequence[Step], size: Sizes, forwards: bool, tensors: list[Tensor]) -> list[Tensor]:
    for step in steps if forwards else reversed(steps):
        tensors = (step.apply if forwards else step.undo)(tensors, size)
    return tensors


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
            if slot in kept and follows(value, checkpoint.weights[alias])
        ]
    ties = {name: owner if held_by == alias else held_by for name, held_by in checkpoint.ties.items()}
    result = rearrange(replace(checkpoint, ties=ties), [Move([alias], [])])
    return replace(result, ties={**result.ties, alias: owner}, replicas=[*result.replicas, *copies])


def _with_config_ties(checkpoint: Checkpoint) -> Checkpoint:
    """A loader that ties by the config would silently overwrite one of two different copies."""
    for alias, owner in config_ties(checkpoint.config, checkpoint.weights).items() if checkpoint.config else ():
        if checkpoint.ties.get(owner) == alias or alias not in checkpoint.weights:
            continue
        checkpoint = tie(checkpoint, alias, owner, _TIED_COPIES_DIFFER)
    return checkpoint


def complete_config(checkpoint: Checkpoint, report: Report) -> dict[str, Any]:
    """A config that transformers can build the model from, for a checkpoint in a known family's own names."""
    config, found = dict(checkpoint.config), recognise(checkpoint)
    if found is None or found.naming != OWN or ("architectures" in config and "model_type" in config):
        return config
    family, sizes, names = found.family, dimensions(checkpoint), checkpoint.weights

    def has(ending: str) -> bool:
        return any(name.endswith(ending) for name in names)

    qwen = "qwen3" if has("q_norm.weight") else "qwen2" if has("q_proj.bias") and not has("o_proj.bias") else None
    if (
        qwen == "qwen3"
        and "model_type" not in config
        and (has("q_proj.bias") != has("o_proj.bias") or has("up_proj.bias"))
    ):
        raise UnsupportedError(
            "transformers would ignore this model's biases: its Qwen3, which has the query and key norms, "
            "has a bias on all four attention projections or on none, and none in the MLP",
            remedy="Pass --to safetensors --names hf for the tensors alone.",
        )
    config.setdefault("model_type", qwen if qwen in family.model_types else family.name)
    if config["model_type"] not in family.model_types:
        return config
    for key in family.needs:
        if key not in sizes and dimension(config, key) is None:
            raise missing_fact(key, "for the model's config.json")
    for key in _GPT2_KEYS if family is GPT2 else _LLAMA_KEYS:
        if key in sizes:
            for name in (key, *SYNONYMS.get(key, ())):
                config.pop(name, None)
            config[SYNONYMS[key][0] if family is GPT2 else key] = sizes[key]
    if family is not GPT2:
        config["rms_norm_eps"] = dimension(config, "rms_norm_eps")
        rope_scaling(config)  # Refuses a scaling that is announced but not described.
        config |= {
            key: True
            for key, ending in (("attention_bias", "o_proj.bias"), ("mlp_bias", "up_proj.bias"))
            if has(ending)
        }
    else:
        config.pop("num_key_value_heads", None)
    head = f"{family.roles['head']}.weight"
    config.setdefault("tie_word_embeddings", head not in names or head in checkpoint.ties.values())
    if "eos_token_id" not in config and not (family is GPT2 and sizes["vocabulary_rows"] > _GPT2_END_OF_TEXT):
        # Left out, they would be the class's defaults, which are ordinary words in most vocabularies.
        config |= {"bos_token_id": config.get("bos_token_id"), "eos_token_id": None}
        report.add("note", "no stop token is known; --config with the original model's folder brings it")
    config.setdefault("dtype", next(iter(names.values())).dtype.name)
    return {
        "architectures": [family.model_types[config["model_type"]]],
        **config,
        "vocab_size": sizes["vocabulary_rows"],
    }
