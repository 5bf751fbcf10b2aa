"""`catalogue`: teach ckpttool a model that is newer than it, or is the user's own. It needs torch and transformers."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from ..architectures import catalogue as known
from ..architectures.catalogue.store import ModelType, Store
from ..engine.location import PathLike, locate
from ..errors import RefusedError, UnsupportedError, UsageError, suggestion


class Cataloguing(NamedTuple):
    path: str
    transformers: str
    added: dict[str, list[str]]
    """The classes, by model type."""
    failed: dict[str, str]
    """Why a type could not be built."""

    def to_json(self) -> dict[str, Any]:
        return {"schema_version": 1, **self._asdict()}


class _Subject(NamedTuple):
    key: str
    config_class: Any
    classes: list[Any]
    stored: Mapping[str, Any] | None = None
    """The config.json that it came from."""


def catalogue(
    *models: PathLike, imports: Sequence[str] = (), trust_remote_code: bool = False, out: PathLike | None = None
) -> Cataloguing:
    """Record what the installed transformers builds for these model types or folders, or for all that it has.

    `imports` are modules that define further models. The entries go to `out`, or else to the user's own catalogue.
    """
    try:
        import transformers

        from ..architectures.catalogue.generator.merging import add_release, save
    except ImportError as error:
        raise UnsupportedError(
            f"{error.name} is not installed", remedy="Run `pip install 'ckpttool[verify]'`."
        ) from None
    path = Path(str(out)).expanduser() if out else known.users_file()
    store = Store(path) if path.exists() else None
    types = {name: store.model_type(name) for name in store.model_types} if store else {}
    release = known.release_of({"transformers_version": transformers.__version__}) or (0, 0)
    result = Cataloguing(str(path), transformers.__version__, {}, {})
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        for subject in list(_subjects(models, imports, trust_remote_code)):
            if isinstance(seen := _observe(subject), str):
                result.failed[subject.key] = seen
            else:
                types[subject.key] = add_release(types.get(subject.key, ModelType({}, {}, [])), release, seen)
                result.added[subject.key] = [each.name for each in seen]
    if result.failed and (models or not result.added):
        key, why = next(iter(result.failed.items()))
        raise UnsupportedError(f"{key} could not be built: {why}", remedy="Give a folder with the model's config.json.")
    save(path, types)
    known.forget()
    return result


def _observe(subject: _Subject) -> list[Any] | str:
    """Its classes under the default config or, where that builds none, the stored one. Otherwise why not."""
    from ..architectures.catalogue.generator.observing import observe

    why = "none of its classes takes this config"
    configs = [
        subject.config_class,
        *([lambda: subject.config_class.from_dict(dict(stored))] if (stored := subject.stored) else []),
    ]
    for make in configs:
        try:
            if seen := list(observe(make(), subject.classes)):
                return seen
        except Exception as error:  # Some configs have no defaults, and some classes cannot be saved.
            why = f"{type(error).__name__}: {str(error)[:200]}"
    return why


def _subjects(models: Sequence[PathLike], imports: Sequence[str], trust_remote_code: bool) -> Iterator[_Subject]:
    from ..architectures.catalogue.generator.observing import classes_by_config, classes_in, classes_of_type

    own = classes_in(map(_import, imports))
    if not models:
        if imports and not own:
            raise UsageError(f"{', '.join(imports)} defines no subclass of PreTrainedModel")
        for config, classes in (own or classes_by_config()).items():
            yield _Subject(
                config.model_type,
                config,
                [*classes_of_type(config.model_type).get(config, ()), *classes] if own else classes,
            )
    for model in models:
        path = locate(model)
        stored = (path / "config.json" if path.is_dir() else path).read_json() if path.exists() else None
        if stored is not None and known.names_own_code(stored):
            yield _remote_code(str(path if path.is_dir() else path.parent), stored, trust_remote_code)
            continue
        model_type = str(model if stored is None else stored.get("model_type"))
        found = classes_of_type(model_type)
        for config in (config for config in own if config.model_type == model_type):
            found[config] = [*found.get(config, ()), *own[config]]
        if not found:
            from transformers import CONFIG_MAPPING

            remedy = "Give a model type or a folder with a config.json. Upgrade transformers, or pass --import."
            raise UsageError(
                f"the installed transformers has no model type {model_type!r}",
                remedy=f"{suggestion(model_type, CONFIG_MAPPING.keys())} {remedy}".lstrip(),
            )
        yield from (_Subject(model_type, config, classes, stored) for config, classes in found.items())


def _import(name: str) -> Any:
    sys.path.insert(0, "")
    try:
        return import_module(name)
    except Exception as error:
        raise UsageError(f"--import {name} failed: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove("")


def _remote_code(folder: str, stored: Mapping[str, Any], trusted: bool) -> _Subject:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if not trusted:
        message = "its config builds the model from Python files of its own, which would have to be run"
        raise RefusedError(message, file=folder, remedy="If you trust them, pass --trust-remote-code.")
    names = dict.fromkeys(name for auto, name in stored["auto_map"].items() if auto.startswith("AutoModel"))
    try:
        classes = [get_class_from_dynamic_module(name, folder) for name in names]
    except Exception as error:
        raise UnsupportedError(f"its code could not be loaded: {type(error).__name__}: {error}", file=folder) from error
    return _Subject(known.key_of(stored), classes[0].config_class, classes, stored)
