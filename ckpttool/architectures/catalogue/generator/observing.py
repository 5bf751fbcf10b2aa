"""Everything that the installed transformers shows about its classes."""

from __future__ import annotations

import inspect
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import transformers

from ..entry import SavedAs
from .probing import Probe, Prober, configs_in, without_initialisation
from .saving import observe_saving


class Observations(NamedTuple):
    name: str
    probes: list[Probe]
    saved: list[SavedAs]
    defaults: dict[str, Any]
    synonyms: dict[str, str]
    """Other spellings of config keys, and the key that each stands for."""
    parts: dict[str, tuple[str, str, str]]
    base: str
    listed: dict[str, list[str]]
    """The lists of names that the class and the models inside it declare, by attribute."""
    tp_plan: dict[str, str]


_LISTS = (
    *("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),
    *("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected", "_keys_to_ignore_on_save"),
)


def classes_by_config() -> dict[Any, list[Any]]:
    """The public model classes, for each config class."""
    return _public_classes(None)


def classes_of_type(model_type: str) -> dict[Any, list[Any]]:
    return {config: found for config, found in _public_classes(model_type).items() if config.model_type == model_type}


def _public_classes(model_type: str | None) -> dict[Any, list[Any]]:
    from transformers.models.auto import modeling_auto

    modules = set()
    for mapping in (value for key, value in vars(modeling_auto).items() if key.endswith("_MAPPING_NAMES")):
        for name in (name for key, name in mapping.items() if model_type in (None, key)):
            with suppress(Exception):  # It needs a library that is not installed.
                modules.add(sys.modules[getattr(transformers, name if isinstance(name, str) else name[0]).__module__])
    return classes_in(sorted(modules, key=str), set(transformers.__all__))


def classes_in(modules: Iterable[Any], public: Collection[str] | None = None) -> dict[Any, list[Any]]:
    """The model classes that these modules define, for each config class. Those with the most modules come first."""
    found = defaultdict(list)
    for module in modules:
        for name, value in vars(module).items():
            is_model = isinstance(value, type) and issubclass(value, transformers.PreTrainedModel)
            is_own = is_model and value.__module__ == module.__name__
            if is_own and "PreTrained" not in name and (public is None or name in public):
                found[value.config_class].append(value)
    return {
        config: sorted(classes, key=lambda c: not c.__name__.endswith(("Generation", "CausalLM", "LMHeadModel")))
        for config, classes in found.items()
        if getattr(config, "model_type", None)
    }


def observe(config: Any, classes: Iterable[Any]) -> Iterator[Observations]:
    """Nothing is yielded for a class that cannot be built from this config."""
    prober = Prober(config)
    configs = list(configs_in(config))
    synonyms = {path + other: path + key for path, part in configs for other, key in part.attribute_map.items()}
    for model_class in classes:
        with without_initialisation():
            builds = list(prober.probes(model_class))
        if not builds:
            continue
        saved: list[SavedAs] = []
        seen: set[str] = set()
        for probe, model in builds:
            if not seen >= probe.weights.keys():
                rows = observe_saving(model, {name: weight.shape for name, weight in probe.weights.items()})
                saved += [row for row in rows if row.live not in seen]
                seen.update(probe.weights)
        model = builds[0][1]
        inner = {name: part for name, part in model.named_modules() if isinstance(part, transformers.PreTrainedModel)}
        yield Observations(
            model_class.__name__,
            [probe for probe, _ in builds],
            saved,
            dict(_defaults(config)),
            synonyms,
            _parts(inner),
            model.base_model_prefix,
            {
                key: sorted({item for part in inner.values() for item in getattr(part, key, None) or ()})
                for key in _LISTS
            },
            {key: style for _, built in builds for key, style in (getattr(built, "_tp_plan", None) or {}).items()},
        )


def _defaults(config: Any) -> Iterator[tuple[str, Any]]:
    """What a key is when config.json lacks it. One that the config derives from others has no default."""
    for path, part in configs_in(config):
        for key, parameter in inspect.signature(type(part)).parameters.items():
            if key in vars(part) and (isinstance(parameter.default, int | str) or vars(part)[key] is parameter.default):
                yield path + key, parameter.default


def _parts(models: dict[str, Any]) -> dict[str, tuple[str, str, str]]:
    """The outermost model that each nested config builds."""
    parts: dict[str, tuple[str, str, str]] = {}
    for name, model in models.items():
        path = getattr(model.config, "_catalogue_path", "")
        if path and not any(name.startswith(f"{outer}.") for outer in parts):
            parts[name] = (path, model.config.model_type, type(model).__name__)
    return parts
