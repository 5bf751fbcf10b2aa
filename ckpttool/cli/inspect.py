"""`inspect`."""

from __future__ import annotations

from typing import Any

import click

import ckpttool

from ..operations.inspect import Inspection, fold_names, summary
from ..operations.overview import overview
from ..text import format_size, pluralize, shorten
from . import options
from .console import progress_bar, show, show_json, show_table, tell

_FOLDED_ROWS = 24


@click.command("inspect")
@click.argument("path", type=options.PATH)
@click.option("--tensors", "every", is_flag=True, help="List every tensor, optimizer state included.")
@click.option("--match", metavar="GLOB", help="List only the tensors whose names match.")
@click.option("--stats", is_flag=True, help="Read the values, and show their statistics.")
@options.opening
@options.resources
@options.html
@options.reporting
def inspect_command(every: bool, as_json: bool, html: str | None, **arguments: Any) -> None:
    """Show what a checkpoint holds.

    \b
    Examples:
      ckpttool inspect run/checkpoint-1000
      ckpttool inspect model.pt --match '*.norm.*' --stats
    """
    with progress_bar() as progress:
        result = ckpttool.inspect(progress=progress, **arguments)
    if html:
        from ..pages import inspection, write_page

        write_page(html, inspection.page(result))
    for remark in result.remarks:
        tell(remark, "note")
    if as_json:
        show_json(result.to_json())
        return
    show_table(overview(result))
    show()
    if every or arguments["match"] or arguments["stats"]:
        _show_tensors(result)
    else:
        _show_folded(result)
    for finding in result.checkpoint.findings:
        tell(finding, finding.severity)


def _show_folded(result: Inspection) -> None:
    rows = fold_names(result.tensors)
    cells = (
        [name, t.dtype, list(t.shape), count, format_size(t.nbytes * count)] for name, count, t in rows[:_FOLDED_ROWS]
    )
    show_table(cells, ["weights", "dtype", "shape", "count", "size"], right=[3, 4])
    if len(rows) > _FOLDED_ROWS:
        hidden = sum(count for _, count, _ in rows[_FOLDED_ROWS:])
        show(f"... and {pluralize(hidden, 'more tensor')}; --tensors lists them all")


def _show_tensors(result: Inspection) -> None:
    rows, measures = [], {}
    for name, tensor in {**result.tensors, **result.state}.items():
        measures = summary(result.statistics[name]) if result.statistics else {}
        values = [f"{value:.4g}" if isinstance(value, float) else value for value in measures.values()]
        rows.append([name, tensor.dtype, list(tensor.shape), format_size(tensor.nbytes), *values])
    show_table(rows, ["tensor", "dtype", "shape", "size", *measures], right=range(3, 4 + len(measures)))
    if not rows:
        tell("no tensor matches", "note")
    bad = {name: found.non_finite for name, found in result.statistics.items() if found.non_finite}
    if bad:
        listed = shorten((f"{name} ({count:,})" for name, count in bad.items()), 10)
        show(f"NaN or Inf in {pluralize(len(bad), 'tensor')}: {listed}", "warning")
    elif result.statistics:
        show("all values are finite")
