"""Checking a TOML table against a NamedTuple's annotations, which must not be postponed."""

from collections.abc import Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from ..errors import UsageError, unknown_choice

T = TypeVar("T")
_WORDS = {dict: "a table", list: "a list", str: "a string", int: "a whole number", bool: "true or false"}


def parse_table(kind: type[T], table: object) -> T:
    """A UsageError says which key is wrong."""
    result: T = _parse(kind, table, "")
    return result


@cache
def _options(kind: Any) -> list[tuple[Any, Any, Any, tuple[Any, ...]]]:
    """Each type that the annotation allows, with the type that TOML has for it, its origin and its arguments."""
    if (origin := get_origin(kind)) in (Union, UnionType):
        return [option for each in get_args(kind) if each is not NoneType for option in _options(each)]
    in_toml = dict if hasattr(kind, "_fields") else {Mapping: dict, Sequence: list, Literal: str}.get(origin, kind)
    return [(kind, in_toml, origin, get_args(kind))]


def _parse(kind: Any, value: Any, path: str) -> Any:
    fitting = [option for option in _options(kind) if option[1] in (type(value), Any)]
    if not fitting:
        expected = " or ".join(dict.fromkeys(_WORDS[option[1]] for option in _options(kind)))
        raise UsageError(f"{path} = {value!r} has the wrong type: expected {expected}")
    # Tables of several kinds are told apart by their first key.
    kind, _, origin, arguments = next((o for o in fitting if len(fitting) > 1 and o[0]._fields[0] in value), fitting[0])
    if origin is Literal and value not in arguments:
        raise unknown_choice(path, value, arguments)
    if origin is Sequence:
        return tuple(_parse(arguments[0], item, f"{path}[{index}]") for index, item in enumerate(value))
    if origin is Mapping:
        return {key: _parse(arguments[1], item, f"{path}.{key}") for key, item in value.items()}
    if not hasattr(kind, "_fields"):
        return value
    for key in (*value, *kind._fields):
        if key not in kind._fields:
            raise unknown_choice(f"key of {path}" if path else "key", key, kind._fields)
        if key not in value and key not in kind._field_defaults:
            raise UsageError(f"{path or 'the file'} needs `{key}`")
    return kind(**{k: _parse(kind.__annotations__[k], v, f"{path}.{k}".lstrip(".")) for k, v in value.items()})
