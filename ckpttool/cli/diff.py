"""`diff`."""

from __future__ import annotations

from itertools import groupby
from typing import Any

import click

import ckpttool

from ..text import pluralize
from . import options
from .console import progress_bar, show, show_json, show_table

_ROWS_PER_KIND = 20


@click.command("diff")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option("--weights-only", is_flag=True, help="Compare the model only, without optimizer and trainer state.")
@click.option("--atol", type=float, default=0.0, metavar="X", help="The absolute gap to tolerate.")
@click.option("--rtol", type=float, default=0.0, metavar="X", help="The gap to tolerate, relative to B's value.")
@options.opening
@options.resources
@options.cluster
@options.html
@options.reporting
@click.pass_context
def diff_command(context: click.Context, /, as_json: bool, html: str | None, **arguments: Any) -> None:
    """Compare two checkpoints, in any formats and layouts.

    Exits with 1 if they differ.

    \b
    Example:
      ckpttool diff original/ resharded/
    """
    with progress_bar() as progress:
        result = ckpttool.diff(progress=progress, **arguments)
    if html:
        from ..pages import comparison, write_page

        write_page(html, comparison.page(result))
    if as_json:
        show_json(result.to_json())
        context.exit(int(not result.identical))
    rows: list[list[object]] = []
    for kind, group in groupby(result.differences, lambda difference: difference.kind):
        found = list(group)
        rows += [
            [d.name, d.message, *(x if x is None else f"{x:.3g}" for x in (d.max_abs, d.max_rel))]
            for d in found[:_ROWS_PER_KIND]
        ]
        if len(found) > _ROWS_PER_KIND:
            rows.append([f"... and {len(found) - _ROWS_PER_KIND:,} more", f"{kind}; --json lists them all", None, None])
    show_table(rows, ["name", "difference", "largest gap", "relative"], right=[2, 3])
    for remark in result.remarks:
        show(remark, "note")
    same = "equal within the tolerance" if arguments["atol"] or arguments["rtol"] else "identical"
    same += " in what was compared" if result.not_compared else ""
    verdict = same if result.identical else pluralize(len(result.differences), "difference")
    left_out = f". Not compared: {'; '.join(result.not_compared)}" if result.not_compared else ""
    show(f"{verdict} ({pluralize(result.compared, 'tensor')} compared){left_out}")
    context.exit(int(not result.identical))
