"""The installed adapters. Built-in and third-party ones register alike, through an entry point."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from .engine.location import Location
from .errors import unknown_choice
from .format import Format, Option

GROUP = "ckpttool.formats"
UNREAD_GROUP = "ckpttool.unread"


@cache
def formats() -> dict[str, Format]:
    found: dict[str, Format] = {}
    # Built-in adapters go first, so that no other can take one of their names.
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: (not entry.value.startswith(GROUP), entry.name)):
        try:
            adapter = entry.load()()
            if not isinstance(adapter, Format):
                raise TypeError("it is no subclass of Format")
            if adapter.name in found:
                raise ValueError(f"the name {adapter.name} is taken")
        except Exception as error:
            warnings.warn(f"the format adapter {entry.value} is skipped: {error}", stacklevel=1)
        else:
            found[adapter.name] = adapter
    return found


def identify_unread(path: Location) -> tuple[str, str] | None:
    """What a path that no adapter reads is, and what to use instead."""
    answers = (entry.load()(path) for entry in entry_points(group=UNREAD_GROUP))
    return next(filter(None, answers), None)


def get(name: str) -> Format:
    if name not in formats():
        raise unknown_choice("format", name, formats())
    return formats()[name]


def options() -> dict[str, Option]:
    return {option.name: option for adapter in formats().values() for option in adapter.options}


def users_of(option: str) -> list[str]:
    return [name for name, adapter in formats().items() if any(each.name == option for each in adapter.options)]


def given_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """The format options that have a value, which for a repeatable one is a sequence. An unknown one is an error."""
    for name in values:
        if name not in options():
            raise unknown_choice("option", name, options())
    given = {name: value for name, value in values.items() if value is not None and value is not False and value != ()}
    return {name: (v,) if isinstance(v, str) and options()[name].multiple else v for name, v in given.items()}


def list_formats() -> list[dict[str, Any]]:
    """Each installed format, and what it can do."""
    return [
        {
            "name": name,
            "read": adapter.can_read,
            "write": adapter.can_write,
            "state": adapter.state,
            "reshard": list(adapter.axes),
            "extensions": list(adapter.extensions),
            "summary": adapter.summary,
            "options": [{"flag": f"--{each.name.replace('_', '-')}", **each._asdict()} for each in adapter.options],
        }
        for name, adapter in formats().items()
    ]
