"""`repair`."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator
from itertools import count
from typing import Any

import click

import ckpttool

from .. import registry
from ..engine.location import locate
from . import options
from .console import progress_bar, show, show_json, show_written


@click.command("repair")
@click.argument("source", metavar="SRC", type=options.PATH)
@click.argument("destination", metavar="DST", type=options.PATH)
@click.option("--allow-loss", is_flag=True, help="Also make things up, or take them from the previous save.")
@click.option("--previous", type=options.PATH, help="The save to take from (default: the run's last sound one).")
@options.committing
@options.format_options("write")
@options.opening
@options.resources
@options.reporting
def repair_command(as_json: bool, no_sync: bool, **arguments: Any) -> None:
    """Write a sound copy of a damaged checkpoint.

    The format and layout stay the source's. Of a run folder it takes the newest save, even if that is broken.

    \b
    Example:
      ckpttool repair run/checkpoint-1000 resume/ --allow-loss
    """
    with progress_bar() as progress:
        result = ckpttool.repair(sync=not no_sync, progress=progress, **arguments)
    if as_json:
        show_json(result.to_json())
        return
    show_written(result.destination, [result.format], result.files, result.dry_run)
    if result.was_sound:
        show(f"{result.source} is sound, so the output is a copy", "note")
    for entry in result.report:
        show(entry.message, entry.kind)


def command_for(path: str, settings: dict[str, Any]) -> str | None:
    """The command that repairs what `validate` found with these settings, if a rehearsal of it succeeds."""
    from ..operations.repairing import repair_flags
    from ..operations.repairing.saves import absolute

    given = locate(path)
    name = absolute(given).name
    # In front, so that the extension stays and no trainer takes it for a save of its run.
    names = (f"repaired{number if number > 1 else ''}-{name}" for number in count(1))
    folder = given.parent if given.is_local else locate(".")
    destination = next(folder / each for each in names if not (folder / each).exists())
    flags = repair_flags(given, destination, settings)
    paths = (f"./{each}" if each.startswith("-") else each for each in (path, str(destination)))
    return None if flags is None else shlex.join(["ckpttool", "repair", *paths, *flags, *_opening_flags(settings)])


def _opening_flags(settings: dict[str, Any]) -> Iterator[str]:
    for key, value in (settings.get("assume") or {}).items():
        yield from ("--assume", f"{key}={value if isinstance(value, str) else json.dumps(value)}")
    for key in ("source_format", "config", *registry.options()):
        flag, value = "--from" if key == "source_format" else f"--{key.replace('_', '-')}", settings.get(key)
        for each in value if isinstance(value, tuple | list) else [value] if value else []:
            yield from [flag] if each is True else [flag, str(each)]
