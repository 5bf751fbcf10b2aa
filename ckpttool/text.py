"""Numbers, sizes and names as people read and type them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .errors import UsageError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]?)(i?)(b?)\s*", re.IGNORECASE)
_DIGITS = re.compile(r"([0-9]+)")


def parse_size(text: str | int) -> int:
    """`5GB` is decimal, as transformers has it; `256MiB` and `256M` are binary."""
    match = _SIZE.fullmatch(str(text))
    if not match or not float(match[1]):
        raise UsageError(f"{text!r} is not a size", remedy="Write it like 500MB, 2GiB or 1048576.")
    base = 1000 if match[4] and not match[3] else 1024
    return int(float(match[1]) * base ** " kmgt".index(match[2].lower() or " "))


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} TiB"


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `layers.2` before `layers.10`."""
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if index % 2 else (0, part)
        for index, part in enumerate(_DIGITS.split(name))
    ]


def shorten(items: Iterable[object], shown: int = 3) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: object) -> str:
    """Text from a checkpoint with its control characters spelled out, so that it cannot steer a terminal."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in plain)
