"""The TOML files that users type, checked against a typed description."""

from __future__ import annotations

import re
import tomllib
from typing import Any, TypeVar

import msgspec

from ..errors import DamagedError, UsageError, suggestion
from .location import PathLike, locate


class Table(msgspec.Struct, forbid_unknown_fields=True):
    pass


Kind = TypeVar("Kind", bound=Table)


def read_toml(file: PathLike) -> dict[str, Any]:
    try:
        return tomllib.loads(locate(file).read_text())
    except DamagedError as error:
        raise UsageError(error.message, file=file, remedy=error.remedy) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"it is not valid TOML: {error}", file=file) from None


def parse_table(table: object, kind: type[Kind], file: object) -> Kind:
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        unknown = re.search("unknown field `(.*?)`", str(error))
        keys = {key for each in Table.__subclasses__() for key in each.__struct_fields__}
        raise UsageError(str(error), file=file, remedy=suggestion(unknown[1], keys) if unknown else None) from None
