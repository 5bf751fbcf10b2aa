"""Printing. Results go to stdout and messages to stderr, and text from a checkpoint stays text."""

from __future__ import annotations

import math
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click

from ..text import format_size, pluralize, printable

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan", "lost": "red", "failed": "red", "ok": "green"}
_PROGRESS_DELAY_SECONDS = 0.3
_GAP, _NARROWEST_COLUMN = 2, 8


def _with_label(label: str | None, text: object) -> str:
    if label is None:
        return printable(text)
    shown = label if os.environ.get("NO_COLOR") else click.style(label, fg=_COLOURS.get(label), bold=True)
    return f"{shown}: {printable(text)}"


def show(text: object = "", label: str | None = None) -> None:
    click.echo(_with_label(label, text))


def tell(text: object, label: str | None = None) -> None:
    click.echo(_with_label(label, text), err=True)


def show_json(document: object) -> None:
    import json

    click.echo(json.dumps(_to_strict_json(document), indent=2, default=str))


def _to_strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_strict_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def show_table(rows: Iterable[Sequence[object]], headers: Sequence[str] = (), right: Iterable[int] = ()) -> None:
    """Columns `right` are aligned to the right."""
    from tabulate import tabulate

    cells = [["" if cell is None else printable(cell) for cell in row] for row in rows]
    if not cells:
        return
    aligned = set(right)
    alignment = ["right" if column in aligned else "left" for column in range(len(cells[0]))]
    widths = _column_widths(cells, headers)
    fitting: dict[str, Any] = (
        {"maxcolwidths": widths, "maxheadercolwidths": [width - _GAP for width in widths]} if widths else {}
    )
    style = "simple" if headers else "plain"
    click.echo(tabulate(cells, headers, style, disable_numparse=True, colalign=alignment, **fitting))


def _column_widths(cells: list[list[str]], headers: Sequence[str]) -> list[int] | None:
    """Column widths for a terminal that the table would overflow. Output to a pipe is never wrapped."""
    if not sys.stdout.isatty():
        return None
    titles = [[header + " " * _GAP for header in headers]] if headers else []
    widths = [max(map(len, column)) for column in zip(*titles, *cells, strict=True)]
    excess = sum(widths) + _GAP * (len(widths) - 1) - shutil.get_terminal_size().columns
    for _ in range(excess):
        widest = widths.index(max(widths))
        widths[widest] -= widths[widest] > _NARROWEST_COLUMN
    return widths if excess > 0 else None


def show_written(destination: str, about: Sequence[str], sizes: Mapping[str, int], dry_run: bool) -> None:
    """The first line of a write's result. A dry run lists the files too."""
    details = filter(None, [*about, pluralize(len(sizes), "file"), format_size(sum(sizes.values()))])
    show(f"{'would write' if dry_run else 'wrote'} {destination} ({', '.join(details)})")
    if dry_run:
        show_table(([path, format_size(size)] for path, size in sizes.items()), right=[1])


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    """A bar on a terminal, for work that lasts long enough to need one."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    looks: dict[str, Any] = {"ncols": min(shutil.get_terminal_size().columns, 100) - 1, "nrows": 24}
    looks |= {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    with tqdm(delay=_PROGRESS_DELAY_SECONDS, mininterval=_PROGRESS_DELAY_SECONDS / 3, leave=False, **looks) as bar:

        def update(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield update
