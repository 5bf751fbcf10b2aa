"""Entry points, read straight from the installed folders.

`importlib.metadata` takes a third of a small job's time, so it serves only installs that are not plain folders.
"""

from __future__ import annotations

import os
import re
import sys
from functools import reduce
from importlib import import_module
from typing import Any


def entry_points(group: str) -> list[tuple[str, str]]:
    """Each name, with its `module:attribute`."""
    is_plain = not any(os.path.isfile(place) or place.endswith(".egg") for place in map(str, sys.path))
    if is_plain and (found := _in_folders(group)) and any(value.startswith(group) for _, value in found):
        return found
    from importlib import metadata

    return [(entry.name, entry.value) for entry in metadata.entry_points(group=group)]


def _in_folders(group: str) -> list[tuple[str, str]]:
    # Of two installs of one project, the earlier on the path counts.
    projects: dict[str, str] = {}
    for folder in sys.path:
        try:
            names = os.listdir(folder or ".")
        except OSError:
            continue
        for name in names:
            if name.endswith((".dist-info", ".egg-info")):
                project = name.rpartition(".")[0].partition("-")[0].lower().replace(".", "_")
                projects.setdefault(project, os.path.join(folder, name, "entry_points.txt"))
    return [entry for path in projects.values() for entry in _section(path, group)]


def _section(path: str, group: str) -> list[tuple[str, str]]:
    try:
        with open(path, "rb", buffering=0) as file:
            after = file.read().decode(errors="replace").partition(f"[{group}]")[2]
    except OSError:
        return []
    section = re.split(r"(?m)^\s*\[", after, maxsplit=1)[0] if after else ""
    lines = (line.partition("=") for line in section.splitlines() if not line.lstrip().startswith("#"))
    return [(name.strip(), value.strip()) for name, equals, value in lines if equals]


def load(value: str) -> Any:
    module, _, attribute = value.partition("[")[0].partition(":")
    return reduce(getattr, attribute.strip().split("."), import_module(module.strip()))
