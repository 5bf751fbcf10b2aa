"""What transformers says about its models, by model type and release. `generator` makes it; reading needs no torch."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from .entry import examples_of
from .model_class import ModelClass as ModelClass
from .store import ANY_TYPE, SHIPPED, ModelType, Record, Release, Store

_RECENT = 3


def users_file() -> Path:
    """Where `ckpttool catalogue` keeps the models that a user has added."""
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(os.environ.get("CKPTTOOL_CATALOGUE") or Path(data, "ckpttool", "catalogue.zip"))


@cache
def _store() -> Store:
    return Store(SHIPPED)


@cache
def _users_store() -> Store | None:
    return Store(users_file()) if os.path.exists(users_file()) else None


def forget() -> None:
    """Read the user's catalogue again at the next look-up."""
    _users_store.cache_clear()
    _records_for.cache_clear()


def look_up(model_type: object) -> ModelType:
    """Empty for a type that neither the shipped catalogue nor the user's has."""
    shipped, users = _store().model_type(str(model_type)), _users_store()
    return shipped.updated(users.model_type(str(model_type))) if users else shipped


def names_own_code(config: Mapping[str, Any]) -> bool:
    classes = config.get("auto_map")
    return isinstance(classes, dict) and any(str(name).startswith("AutoModel") for name in classes)


def key_of(config: Mapping[str, Any]) -> str:
    """The model type. Remote code may differ from transformers' model of that type, so its modules count too."""
    if not names_own_code(config):
        return str(config.get("model_type"))
    names = (str(name) for auto, name in config["auto_map"].items() if str(auto).startswith("AutoModel"))
    modules = sorted({name.rpartition("--")[2].rpartition(".")[0] for name in names})
    return f"{config.get('model_type')} from {' and '.join(modules)}"


def config_keys(model_type: object) -> set[str]:
    """The keys that the type's config has in any release, under any spelling."""
    known = look_up(model_type)
    return {*known.keys, *known.synonyms}


def float32_names() -> list[str]:
    """The last parts of names that models keep in float32, whatever their type."""
    return list(_store().index["float32"])


def release_of(config: Mapping[str, Any]) -> Release | None:
    match = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", str(config.get("transformers_version")))
    return (int(match[1]), int(match[2])) if match else None


def _architectures(config: Mapping[str, Any]) -> list[Any]:
    """Release 4.57 writes them into the text config of Qwen2-VL and its like."""
    text = config.get("text_config")
    is_misplaced = "architectures" not in config and isinstance(text, Mapping)
    classes = (config["text_config"] if is_misplaced else config).get("architectures")
    return classes if isinstance(classes, list) else []


def names_class(config: Mapping[str, Any], name: str) -> bool:
    """Auto classes go by `model_type`, so of a name such as `FSDPLlamaForCausalLM` only the task counts."""
    task = re.search("For[A-Z].*", name)
    return any(str(each).endswith(task[0] if task else name) for each in _architectures(config))


def is_between_releases(config: Mapping[str, Any]) -> bool:
    """Whether the config's release is not catalogued for its type, though an earlier one is."""
    known = {release for record in look_up(key_of(config)).records for release in record.releases}
    release = release_of(config)
    return release is not None and release not in known and any(each < release for each in known)


def model_classes(config: Mapping[str, Any], *, any_class: bool = False) -> list[ModelClass]:
    """What may load this config, newest first: the classes that it names, in its own release and every later one.

    A config that names no known class may be of any class of its type. Remote code is known only if the user added it.
    """
    names = () if any_class else tuple(map(str, _architectures(config)))
    records = _records_for(key_of(config), names, release_of(config))
    return list(filter(None, (_with_parts(record, config) for record in records)))


@lru_cache(maxsize=64)
def _records_for(key: str, names: tuple[str, ...], saved_by: Release | None) -> list[Record]:
    records = look_up(key).records
    named = [record for record in records if names_class({"architectures": list(names)}, record.name)]
    exact = [record for record in named if record.name in names]
    records = exact or named or records
    releases = [release for record in records for release in record.releases]
    # What its release was like lies between the catalogued ones around it.
    oldest = max((release for release in releases if release <= (saved_by or (0, 0))), default=(0, 0))
    return sorted((r for r in records if r.releases[-1] >= oldest), key=lambda r: r.releases[-1], reverse=True)


def classes_that_saved(config: Mapping[str, Any]) -> list[ModelClass]:
    """The class as it may have been in the config's own release, newest first.

    A release that is not catalogued lies between two that are, or is taken to be like one of the last few.
    Nothing is known of one before the first.
    """
    models, release = model_classes({**config, "transformers_version": None}), release_of(config)
    known = sorted({each for model in models for each in model.releases})
    if release in known:
        known = [release]
    elif release:
        later = [each for each in known if each > release]
        earlier = [each for each in known if each < release]
        known = earlier and earlier[-1 if later else -_RECENT :] + later[:1]
    return [replace(model, config=config) for model in models if not set(known).isdisjoint(model.releases)]


def class_with_names(models: Sequence[ModelClass], names: Iterable[str]) -> ModelClass | None:
    """The first of those that know the most of these names, saved or live."""
    if len(models) < 2:
        return next(iter(models), None)
    examples = examples_of(names).values()
    return max(
        models, key=lambda model: sum(model.tensor(n) is not None or bool(model.loaded_from(n)) for n in examples)
    )


def any_model() -> ModelClass:
    """All classes in one tree, for names that come with no config."""
    return ModelClass(
        "the transformers models that have these tensor names", [], look_up(ANY_TYPE).records[0].entry, {}
    )


def _with_parts(record: Record, config: Mapping[str, Any]) -> ModelClass | None:
    """The class with the inner models that the config chooses, or None if one of them is unknown."""
    model = ModelClass(record.name, record.releases, record.entry, config)
    for prefix, (path, usual_type, usual_class) in model.parts():
        model_type = model.setting(f"{path}model_type")
        # Older releases give a tower's config the whole model's type.
        is_own = config.get("model_type") in (model_type, usual_type)
        if isinstance(model_type, str) and model_type != usual_type and not is_own:
            ending = "ForCausalLM" if usual_class.endswith("ForCausalLM") else "Model"
            able = [
                r for r in look_up(model_type).records if r.name.endswith(ending) and record.releases[-1] in r.releases
            ]
            if not able:
                return None
            model = model.with_part(prefix, path, min(able, key=lambda r: len(r.name)).entry)
    return model
