"""The weights that transformers ties when it builds a config's model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.rearrange import rename_weights
from .catalogue import ModelClass, class_with_names, classes_that_saved, model_classes, names_class
from .portability import hides_untied_head

_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")


def config_ties(config: Mapping[str, Any], names: Collection[str]) -> dict[str, str]:
    """Alias to owner, even if an alias is among `names`."""
    if not config:
        return {}
    model = class_with_names(classes_that_saved(config) or model_classes(config), names)
    if model is None:
        return _usual_ties(config, names)
    # A class that the config does not name may not be the model's, and so tells nothing of absent tensors.
    is_named = names_class(config, model.name)
    return {alias: owner for alias, owner in class_ties(model, names) if is_named or alias in names}


def implied_ties(config: Mapping[str, Any], names: Collection[str]) -> dict[str, str]:
    """The tied names that a saved model leaves out."""
    return {alias: owner for alias, owner in config_ties(config, names).items() if alias not in names}


def with_owners(checkpoint: Checkpoint, names: Iterable[str]) -> Checkpoint:
    """Make each of these names that is an alias the owner of its tensor, and so the key of its optimizer state."""
    owners = {checkpoint.ties[name]: name for name in names if name in checkpoint.ties}
    swapped = owners | {alias: owner for owner, alias in owners.items()}
    return rename_weights(checkpoint, lambda name: swapped.get(name, name)) if swapped else checkpoint


def class_ties(model: ModelClass, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each alias, and the name that holds its tensor here. A save leaves out all but one name, or holds copies."""
    are_live = model.has_tensors(names)
    groups: dict[str, dict[str, bool]] = {}
    for alias, owner, when in (tie for tie in model.ties() if "#" not in tie.alias + tie.owner):
        is_certain = when if isinstance(when, bool) else bool(model.holds(when))
        # Within an inner model its own switch counts too.
        inner = (path for prefix, (path, *_) in model.parts() if alias.startswith(prefix) and owner.startswith(prefix))
        is_certain &= all(model.setting(f"{path}tie_word_embeddings") is not False for path in inner)
        is_certain &= not (alias == "lm_head.weight" and hides_untied_head(model.config))
        groups.setdefault(owner, {owner: True})[alias] = is_certain
    for group in groups.values():
        stored = {_stored_name(model, name, names, are_live): is_certain for name, is_certain in group.items()}
        if holder := next((name for name in stored if name in names), None):
            # Older releases leave the config's switch out when it is on, so an absent tensor is the evidence.
            yield from (
                (n, holder) for n, is_certain in stored.items() if n != holder and (is_certain or n not in names)
            )


def _stored_name(model: ModelClass, live: str, names: Collection[str], are_live: bool) -> str:
    row = None if are_live else model.saved_as(live)
    saved = row.saved[0] if row and row.how == "renamed" else live
    return next((name for name in (saved, live, live.removeprefix(model.entry["base"] + ".")) if name in names), saved)


def _usual_ties(config: Mapping[str, Any], names: Collection[str]) -> dict[str, str]:
    """For a model that is not in the catalogue: a language model's head, and its only embedding."""
    classes, head = " ".join(map(str, config.get("architectures") or ())), "lm_head.weight"
    embeddings = [name for name in names if name.endswith(_EMBEDDINGS)]
    has_head = "CausalLM" in classes or "LMHead" in classes or (not classes and head in names)
    is_tied = has_head and len(embeddings) == 1 and config.get("tie_word_embeddings", head not in names)
    return {head: embeddings[0]} if is_tied else {}
