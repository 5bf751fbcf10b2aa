"""`[tool.ckpttool]` in the nearest pyproject.toml: a project's defaults for `validate`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..engine.tables import Table, parse_table, read_toml


class _Settings(Table):
    strict: bool = False
    quick: bool = False
    ignore: Sequence[str] = ()
    expect: Mapping[str, Any] = {}
    assume: Mapping[str, Any] = {}
    config: str = ""
    jobs: int = 0
    memory: str = ""


def with_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """The command line wins over the settings. Lists and tables add up."""
    merged = dict(arguments)
    for key, value in _settings().items():
        if isinstance(value, dict):
            merged[key] = {**value, **arguments[key]}
        elif isinstance(value, list):
            merged[key] = [*value, *arguments[key]]
        elif arguments[key] is None:
            merged[key] = value
    return merged


def _settings() -> dict[str, Any]:
    files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    file = next(filter(Path.is_file, files), None)
    if file is None or not file.stat().st_size:
        return {}
    tools = read_toml(file).get("tool", {})
    if not isinstance(tools, dict) or "ckpttool" not in tools:
        return {}
    config, table = parse_table(tools["ckpttool"], _Settings, file).config, dict(tools["ckpttool"])
    if config and "://" not in config:
        table["config"] = str(file.parent / os.path.expanduser(config))
    return table
