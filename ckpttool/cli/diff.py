"""`diff`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import ckpttool

from ..text import pluralize
from . import options
from .console import progress_bar, show, show_json, show_table

if TYPE_CHECKING:
    from ..operations.diff import Comparison
    from ..operations.differences import Difference

_ROWS_PER_KIND, _ROWS_BESIDE_SUMS, _FOLD_ABOVE = 20, 5, 3


@click.command("diff")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option("--weights-only", is_flag=True, help="Compare the model only, without optimizer and trainer state.")
@click.option(
    "--atol", type=float, default=0.0, metavar="X", help="Count values as equal if they differ by at most this."
)
@click.option(
    "--rtol", type=float, default=0.0, metavar="X", help="Also allow a difference of this fraction of B's value."
)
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
    show_table(_rows(result), ["name", "difference", "largest gap", "relative"], right=[2, 3])
    for title, sums in result.changes.titled().items():
        if any(change.changed for change in sums.values()):
            show()
            rows = [[key, f"{c.changed} of {c.tensors}", c.changed and f"{c.relative:.3g}"] for key, c in sums.items()]
            show_table(rows, [title, "tensors changed", "|B - A| / |A|"], right=[1, 2])
    for remark in result.remarks:
        show(remark, "note")
    same = "equal within the tolerance" if arguments["atol"] or arguments["rtol"] else "identical"
    same += " in what was compared" if result.not_compared else ""
    verdict = same if result.identical else pluralize(len(result.differences), "difference")
    left_out = f". Not compared: {'; '.join(result.not_compared)}" if result.not_compared else ""
    show(f"{verdict} ({pluralize(result.compared, 'tensor')} compared){left_out}")
    context.exit(int(not result.identical))


def _in_common(found: Difference) -> str:
    """What this difference may share with many others."""
    if found.kind.startswith("only in") and found.name.startswith("optim/"):
        return "optimizer state"
    return found.message if found.kind == "dtype" else ""


def _rows(result: Comparison) -> Iterator[list[object]]:
    """What many tensors have in common takes one line."""
    groups: dict[tuple[str, str], list[Difference]] = defaultdict(list)
    for found in result.differences:
        groups[found.kind, _in_common(found)].append(found)
    if any(shared == "optimizer state" for _, shared in groups):
        groups["state", ""] = [d for d in groups["state", ""] if (d.name, d.message[:7]) != ("optimizer", "only in")]
    for (kind, shared), group in groups.items():
        if shared and len(group) > _FOLD_ABOVE:
            tensors = pluralize(len(group), "tensor")
            yield [tensors, shared, None, None] if kind == "dtype" else [shared, f"{kind} ({tensors})", None, None]
            continue
        shown = _ROWS_BESIDE_SUMS if kind == "values" and len(group) > _ROWS_PER_KIND else _ROWS_PER_KIND
        for d in group[:shown]:
            yield [d.name, d.message, *(x if x is None else f"{x:.3g}" for x in (d.max_abs, d.max_rel))]
        if len(group) > shown:
            yield [f"... and {len(group) - shown:,} more", f"{kind}; --json lists them all", None, None]
