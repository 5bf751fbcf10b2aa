"""Printing. Results go to stdout and messages to stderr, and text from a checkpoint stays text."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from ..text import printable

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan", "lost": "red", "failed": "red", "ok": "green"}
_QUIET_SECONDS = 0.3


def labelled(label: str | None, text: object) -> str:
    if label is None:
        return printable(text)
    shown = label if os.environ.get("NO_COLOR") else click.style(label, fg=_COLOURS.get(label), bold=True)
    return f"{shown}: {printable(text)}"


def show(text: object = "", label: str | None = None) -> None:
    click.echo(labelled(label, text))


def tell(text: object, label: str | None = None) -> None:
    click.echo(labelled(label, text), err=True)


def show_json(document: object) -> None:
    import json

    click.echo(json.dumps(_strict(document), indent=2, default=str))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def show_table(rows: Iterable[Sequence[object]], headers: Sequence[str] = (), right: Iterable[int] = ()) -> None:
    """Columns `right` are aligned to the right."""
    from tabulate import tabulate

    cells = [["" if cell is None else printable(cell) for cell in row] for row in rows]
    if cells:
        aligned = set(right)
        alignment = ["right" if column in aligned else "left" for column in range(len(cells[0]))]
        click.echo(
            tabulate(cells, headers, "simple" if headers else "plain", disable_numparse=True, colalign=alignment)
        )


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    """A bar on a terminal, for work that lasts long enough to need one."""
    if not sys.stderr.isatty():
        yield None
        return
    bars: list[Any] = []
    start = time.monotonic()

    def update(done: int, total: int) -> None:
        if not bars and time.monotonic() - start > _QUIET_SECONDS:
            from tqdm import tqdm

            bars.append(tqdm(total=total, initial=done, unit="B", unit_scale=True, unit_divisor=1024, leave=False))
        for bar in bars:
            bar.total = total
            bar.update(done - bar.n)

    try:
        yield update
    finally:
        for bar in bars:
            bar.close()
