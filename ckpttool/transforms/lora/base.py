"""The base model as the adapter saw it in memory: its names, ties and vocabulary."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...architectures.catalogue import model_classes
from ...architectures.live_names import with_live_names
from ...architectures.loading import best_fit, fit
from ...architectures.side_files import with_files_beside
from ...architectures.ties import config_ties, implied_ties
from ...architectures.translation import translate
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.rearrange import rename_weights
from ...engine.location import Location
from ...errors import RefusedError
from ...report import Report
from .parts import Parts

CHECK_BASE = "Check that --base is the model that the adapter was trained on."


def own_base(checkpoint: Checkpoint, parts: Parts, folder: Location | None, report: Report) -> Checkpoint:
    """The frozen weights of a save of the whole PEFT model, with the config of the model that it names."""
    owners: dict[int, str] = {}
    ties = {n: owner for n, t in parts.shared.items() if (owner := owners.setdefault(id(t), n)) != n}
    base = Checkpoint({n: t for n, t in parts.shared.items() if n not in ties}, ties, path=checkpoint.path)
    base.config = checkpoint.config
    if "model_type" not in base.config and folder:
        base.config = (folder / "config.json").read_json() | base.config
        base = _with_own_vocabulary(with_files_beside(base, folder / "config.json", report), report)
    # Sharded saves hold a tied weight twice, and safetensors only once.
    return _with_implied_ties(translate(base, "hf", report, strict=False)) if "model_type" in base.config else base


def _with_own_vocabulary(base: Checkpoint, report: Report) -> Checkpoint:
    """The script may have resized the embedding after it loaded the model that the config describes."""
    found = best_fit(base.config, base.shapes())
    sizes = {base[name].shape[0] for name in (found.mismatched if found else ())}
    if len(sizes) != 1:
        return base
    nested = isinstance(part := base.config.get("text_config"), dict) and "vocab_size" in part
    change = {"vocab_size": (size := sizes.pop())}
    config = base.config | ({"text_config": base.config["text_config"] | change} if nested else change)
    if (resized := best_fit(config, base.shapes())) is None or resized.mismatched:
        return base
    report.add("note", f"vocab_size is {size}, as the saved embedding was resized to that")
    return replace(base, config=config)


def in_adapters_names(base: Checkpoint, parts: Parts) -> Checkpoint:
    """An adapter has the names of the model in memory, under the release that trained it, and with its head."""
    wanted = {module for module, _ in parts.modules}

    def candidates() -> Iterator[Checkpoint]:
        for version in (None, 5, 4):
            named = with_live_names(base, version) if version else base
            prefixes = {f"{model.entry['base']}." for model in model_classes(base.config)}
            absent = {prefix for prefix in prefixes if not any(name.startswith(prefix) for name in named.weights)}
            # An adapter of the head alone fits the names either way, but its other tensors may not.
            theirs = (*wanted, *parts.shared, *parts.copies)
            yield from (_with_prefix(named, p) for p in absent if any(name.startswith(p) for name in theirs))
            yield named
            for prefix in prefixes:
                if prefix in absent:
                    yield _with_prefix(named, prefix)
                yield rename_weights(named, lambda name, prefix=prefix: name.removeprefix(prefix))  # type: ignore[misc]

    for candidate in candidates():
        if wanted <= {name.rpartition(".")[0] for name in candidate.with_aliases()}:
            return candidate
    absent = wanted - {name.rpartition(".")[0] for name in base.with_aliases()}
    raise RefusedError(
        "the adapter changes it, but the base has no such module", file=base.path, tensor=min(absent), remedy=CHECK_BASE
    )


def _with_prefix(base: Checkpoint, prefix: str) -> Checkpoint:
    """As a class with a head holds a model that was saved without one."""
    classes = model_classes(base.config, any_class=True)

    def is_known(name: str) -> bool:
        return any(model.tensor(name) is not None for model in classes)

    named = rename_weights(base, lambda name: name if is_known(name) and not is_known(prefix + name) else prefix + name)
    head = language_model_class(named)
    return replace(_with_implied_ties(replace(named, config=named.config | head)), config=named.config)


def language_model_class(model: Checkpoint) -> dict[str, list[str]]:
    """The config's entry for a model whose names are a language model's, if its config names the class with no head."""
    own = best_fit(model.config, shapes := model.shapes())
    if own and not any(name in live for name, live in own.live.items()) and own.model.name.endswith("Model"):
        for other in model_classes(model.config, any_class=True):
            if other.name.endswith(("ForCausalLM", "LMHeadModel")) and not fit(other, shapes).faults:
                return {"architectures": [other.name]}
    return {}


def _with_implied_ties(base: Checkpoint) -> Checkpoint:
    """Only those that the config states: an absent head alone does not show what the adapter was trained with."""
    names = base.with_aliases()
    stated = config_ties(base.config, [*names, *(implied := implied_ties(base.config, names))])
    added = {alias: base.ties.get(owner, owner) for alias, owner in implied.items() if stated.get(alias) == owner}
    return replace(base, ties=base.ties | added)
