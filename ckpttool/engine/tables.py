"""The TOML files that users type, checked against a typed description."""

from __future__ import annotations

import tomllib
from typing import Any, TypeVar

from ..errors import DamagedError, UsageError, unknown_choice
from .location import Location

Table = TypeVar("Table")


def read_toml(file: Location) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text())
    except DamagedError as error:
        raise UsageError(error.message, file=file, remedy=error.remedy) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"it is not valid TOML: {error}", file=file) from None


def parse_table(table: object, kind: type[Table], file: object) -> Table:
    """`kind` is a TypedDict or a dataclass. A key that it lacks is an error."""
    import msgspec

    for key in table if isinstance(table, dict) else ():
        if key not in kind.__annotations__:
            error = unknown_choice("key", key, kind.__annotations__)
            raise UsageError(error.message, file=file, remedy=error.remedy)
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise UsageError(str(error), file=file) from None
