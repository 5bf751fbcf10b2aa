"""What transformers cannot say about a model: one TOML file for each `model_type`, read only when it is needed."""

from __future__ import annotations

import os
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from ...engine.tables import parse_table, read_toml
from ...errors import UsageError, unknown_choice
from .family import HF as HF
from .family import Family as Family
from .spec import Arg as Arg
from .spec import Naming as Naming
from .spec import Spec

GROUP, PATH_VARIABLE = "ckpttool.architectures", "CKPTTOOL_ARCHITECTURES"
_SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
_ROWS = ("modules", "layer", "args", "scalings")


def find_family(model_type: object) -> Family | None:
    name = str(model_type)
    return get_family(name) if model_type and not name.startswith("_") and _file_of(name) else None


def is_shipped(family: Family) -> bool:
    return family.model_type in _SHIPPED


@cache
def shipped_families() -> list[Family]:
    """Each before its variants."""
    families = filter(None, map(find_family, _SHIPPED))
    return sorted(families, key=lambda family: len(_read(family.model_type)[1]))


@cache
def _file_of(name: str) -> Path | None:
    if name in _SHIPPED:
        return _SHIPPED[name]
    for folder in filter(None, os.environ.get(PATH_VARIABLE, "").split(os.pathsep)):
        if not os.path.isdir(folder):
            raise UsageError(f"{PATH_VARIABLE} must list folders of family files", file=folder)
        if f"{name}.toml" in os.listdir(folder):
            return Path(folder, f"{name}.toml")
    for entry in entry_points(group=GROUP, name=name):
        from importlib.resources import files

        try:
            return Path(str(files(entry.module) / f"{name}.toml"))
        except ImportError as error:
            raise UsageError(f"the entry point {name} of {GROUP} must name a package: {error}") from error
    return None


@cache
def get_family(name: str) -> Family:
    table, lineage = _read(name)
    table = {**table, "namings": _own_namings(name, table.get("namings", {}))}
    try:
        return Family(name, next(each for each in lineage if not each.startswith("_")), parse_table(table, Spec, None))
    except UsageError as error:
        raise UsageError(error.message, file=_file_of(name), remedy=error.remedy) from error


def _own_namings(model_type: str, namings: Any) -> Any:
    """Those that are not `only` for other types, each over the one that it `includes`."""
    if not (isinstance(namings, dict) and all(isinstance(naming, dict) for naming in namings.values())):
        return namings
    shared = {str(naming.get("includes")) for naming in namings.values()}
    whole = {name: _merge(namings.get(str(n.get("includes")), {}), n) for name, n in namings.items()}
    return {
        name: {key: value for key, value in naming.items() if key not in ("only", "includes")}
        for name, naming in whole.items()
        if name not in shared and (not isinstance(only := naming.get("only"), list) or model_type in only)
    }


_parse_file = cache(read_toml)


def _read(name: str, variants: tuple[str, ...] = ()) -> tuple[dict[str, Any], list[str]]:
    """The file over those that it extends, and their names from the first to its own."""
    if (path := _file_of(name)) is None:
        raise unknown_choice(f"family that {variants[-1]}.toml extends", name, _SHIPPED)
    try:
        table = dict(_parse_file(path))
        extended = table.pop("extends", [])
        parents = list(map(str, extended if isinstance(extended, list) else [extended]))
        if circular := {name, *variants}.intersection(parents):
            raise ValueError(f"`extends` leads back to {circular.pop()}")
        inherited, lineage = _read(parents[0], (*variants, name)) if parents else ({}, [])
        for part in parents[1:]:
            if (file := _file_of(part)) is None:
                raise unknown_choice(f"part that {name}.toml extends", part, _SHIPPED)
            inherited = _merge(inherited, _parse_file(file))
        inherited.pop("class_name", None)
        return _merge(inherited, table), [*lineage, *parents[1:], name]
    except ValueError as error:
        raise UsageError(f"the family file is not valid: {error}", file=path) from error


def _merge(inherited: dict[str, Any], table: dict[str, Any], are_rows: bool = False) -> dict[str, Any]:
    """Tables are merged key by key, but a row is replaced whole."""
    merged = dict(inherited)
    for key, value in table.items():
        if value == "drop":
            if merged.pop(key, None) is None:
                raise ValueError(f"it drops {key}, which it does not inherit")
        elif isinstance(value, dict) and isinstance(merged.get(key), dict) and not are_rows:
            merged[key] = _merge(merged[key], value, key in _ROWS)
        else:
            merged[key] = value
    return merged
