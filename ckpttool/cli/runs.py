"""`list`, `latest`, `prune` and `seal`."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Any

import click

import ckpttool

from ..errors import RefusedError
from ..text import format_size, pluralize
from . import options
from .console import progress_bar, show, show_json, show_table, tell

if TYPE_CHECKING:
    from ..operations.pruning import Pruning
    from ..operations.runs import Entry

_RUN = click.argument("path", metavar="RUN", type=options.PATH)
_ORDER = click.option(
    "--order",
    type=click.Choice(["step", "time"]),
    help=(
        "Which decides the newest when steps and file times disagree: step for a copied run, time for a restarted one."
    ),
)


@click.command("list")
@_RUN
@click.option("--check", is_flag=True, help="Validate every checkpoint, and exit with 1 if one is broken.")
@click.option("--stats", is_flag=True, help="Show loss and norms by step, and where the run diverged.")
@options.opening
@options.resources
@options.html
@options.reporting
@click.pass_context
def list_command(context: click.Context, /, as_json: bool, html: str | None, stats: bool, **arguments: Any) -> None:
    """List the checkpoints of a run folder.

    \b
    Example:
      ckpttool list run/ --stats --html run.html
    """
    with progress_bar() as progress:
        listing = ckpttool.list_run(stats=stats or bool(html), progress=progress, **arguments)
    if html:
        from ..pages import history, write_page

        write_page(html, history.page(listing))
    numbers = {"loss": "loss", **({"gradient norm": "grad_norm", "weight norm": "weight_norm"} if stats else {})}
    rows = [
        [
            entry.step,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.modified)),
            format_size(entry.size),
            *(None if (value := getattr(entry, key)) is None else f"{value:.4g}" for key in numbers.values()),
            _name(entry, listing.path),
            _state(entry),
        ]
        for entry in listing.checkpoints
    ]
    if as_json:
        show_json(listing.to_json())
    else:
        show_table(rows, ["step", "time", "size", *numbers, "name", "state"], right=[0, *range(2, 3 + len(numbers))])
    context.exit(int(arguments["check"] and any(entry.state != "complete" for entry in listing.checkpoints)))


def _state(entry: Entry) -> str:
    diverged = entry.diverged and f"diverged: {entry.diverged}"
    return "; ".join(filter(None, [entry.state, entry.problem, diverged, entry.pinned, "sealed" * entry.sealed]))


def _name(entry: Entry, run: str) -> str:
    return entry.path.removeprefix(run.rstrip("/") + "/")


@click.command("latest")
@_RUN
@click.option("--check", is_flag=True, help="Read checksums and values too, as a full validate does.")
@click.option("--default", metavar="TEXT", help="Print this if nothing has been saved yet, as on a job's first launch.")
@_ORDER
@options.opening
@options.resources
@options.reporting
@click.pass_context
def latest_command(context: click.Context, /, as_json: bool, **arguments: Any) -> None:
    """Print the path of a run's newest complete checkpoint.

    Exits with 1 if all are broken.

    \b
    Example:
      train.py --resume "$(ckpttool latest run/)"
    """
    skipped = []
    if arguments["default"] is None:
        del arguments["default"]

    def skip(path: str, problem: str) -> None:
        skipped.append({"path": path, "problem": problem})
        tell(f"skipped {path}: {problem}", "warning")

    with progress_bar() as progress:
        path = ckpttool.latest(on_skip=skip, progress=progress, **arguments)
    if as_json:
        show_json({"schema_version": 1, "path": path, "skipped": skipped})
    elif path is None:
        tell(f"{arguments['path']} has no complete checkpoint", "error")
    elif sys.stdout.isatty():
        show(path)
    else:
        # A script needs the path exactly as it is.
        click.echo(path, color=True)
    context.exit(int(path is None))


@click.command("prune")
@_RUN
@click.option("--keep", type=int, required=True, metavar="N", help="How many of the newest valid checkpoints to keep.")
@click.option("--yes", "-y", is_flag=True, help="Delete without asking.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and delete nothing.")
@click.option("--quick", is_flag=True, help="Do not read the values of the newest checkpoint before trusting it.")
@_ORDER
@options.opening
@options.resources
@options.reporting
def prune_command(as_json: bool, yes: bool, **arguments: Any) -> None:
    """Delete the old checkpoints of a run folder.

    One goes only if a valid one that stays has the same tensors, was written later and holds at least as much state.
    The best one stays too, and any that a pointer file or link names, or that may still be being written.

    \b
    Example:
      ckpttool prune run/ --keep 3
    """

    def confirm(pruning: Pruning) -> bool:
        if not as_json:
            _show_plan(pruning)
        if yes or not pruning.to_delete:
            return True
        names = ", ".join(_name(entry, pruning.path) for entry in pruning.to_delete)
        tell(f"Delete {names if as_json else _amount(pruning)}? [y/N]")
        try:
            return sys.stdin.readline().strip().lower() in ("y", "yes")
        except (OSError, AttributeError):
            return False

    with progress_bar() as progress:
        result = ckpttool.prune(confirm=confirm, progress=progress, **arguments)
    if as_json:
        show_json(result.to_json())
    elif arguments["dry_run"]:
        _show_plan(result)
        show(f"would delete {_amount(result)}")
    elif result.done:
        show(f"deleted {_amount(result)}")
    if not (result.done or arguments["dry_run"]):
        raise RefusedError(
            "nothing was deleted, as it was not confirmed", remedy="Pass --yes to delete without asking."
        )


def _show_plan(pruning: Pruning) -> None:
    rows = [
        ["keep" if kept else "delete", entry.step, format_size(entry.size), _name(entry, pruning.path), kept]
        for entry, kept in pruning.plan
    ]
    show_table(rows, ["plan", "step", "size", "name", "why"], right=[1, 2])


def _amount(pruning: Pruning) -> str:
    to_delete = pruning.to_delete
    return f"{pluralize(len(to_delete), 'checkpoint')} ({format_size(sum(entry.size for entry in to_delete))})"


@click.command("seal")
@click.argument("path", type=options.PATH)
@click.option("--force", is_flag=True, help="Replace an existing seal (the list of the files' SHA-256 digests).")
@click.option("--dry-run", is_flag=True, help="Show what would be sealed, and write nothing.")
@click.option("--no-sync", is_flag=True, help="Do not wait for the seal to reach the disk.")
@options.opening
@options.resources
@options.reporting
def seal_command(as_json: bool, no_sync: bool, **arguments: Any) -> None:
    """Record the SHA-256 of a checkpoint's files.

    `validate` then checks them, and so can `sha256sum -c`.

    \b
    Example:
      ckpttool seal run/checkpoint-1000
    """
    with progress_bar() as progress:
        seal = ckpttool.seal(sync=not no_sync, progress=progress, **arguments)
    if as_json:
        show_json(seal.to_json())
    else:
        files = f"{pluralize(len(seal.digests), 'file')} ({format_size(seal.size)}) of {seal.checkpoint}"
        show(f"{'would seal' if arguments['dry_run'] else 'sealed'} {files} in {seal.path}")
