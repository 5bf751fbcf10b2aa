"""`[tool.ckpttool]` in the nearest pyproject.toml: a project's defaults for `validate`."""

from __future__ import annotations

import os
from typing import Any

from ..engine.location import Location, locate
from ..errors import DamagedError, UsageError, unknown_choice

_TYPES: dict[str, tuple[type, str]] = {
    "strict": (bool, "true or false"),
    "quick": (bool, "true or false"),
    "ignore": (list, "a list of rule codes"),
    "expect": (dict, "a table"),
    "assume": (dict, "a table"),
    "config": (str, "a path"),
    "jobs": (int, "a number"),
    "memory": (str, 'a size such as "64MiB"'),
}


def with_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """The command line wins over the settings. Lists and tables add up."""
    merged = dict(arguments)
    for key, value in _settings().items():
        if isinstance(value, dict):
            merged[key] = {**value, **arguments[key]}
        elif isinstance(value, list):
            merged[key] = [*map(str, value), *arguments[key]]
        elif arguments[key] is None:
            merged[key] = value
    return merged


def _settings() -> dict[str, Any]:
    folder = os.getcwd()
    while not (file := locate(os.path.join(folder, "pyproject.toml"))).is_file():
        if folder == (folder := os.path.dirname(folder)):
            return {}
    table = _table(file)
    for key, value in table.items():
        if key not in _TYPES:
            error = unknown_choice("[tool.ckpttool] setting", key, _TYPES)
            raise UsageError(error.message, file=file, remedy=error.remedy)
        if type(value) is not _TYPES[key][0]:
            raise UsageError(f"[tool.ckpttool] {key} must be {_TYPES[key][1]}, not {value!r}", file=file)
    if "config" in table and "://" not in table["config"]:
        table["config"] = os.path.join(folder, os.path.expanduser(table["config"]))
    return table


def _table(file: Location) -> dict[str, Any]:
    if b"ckpttool" not in file.source().read(0, file.source().size):
        return {}
    import tomllib

    try:
        table = tomllib.loads(file.read_text()).get("tool", {}).get("ckpttool", {})
        return {**table}
    except (ValueError, TypeError, AttributeError, DamagedError) as error:
        raise UsageError(f"its settings cannot be read: {error}", file=file) from None
