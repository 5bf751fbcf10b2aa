"""`formats`."""

from __future__ import annotations

import click

import ckpttool

from . import options
from .console import show_json, show_table


@click.command("formats")
@options.reporting
def formats_command(as_json: bool) -> None:
    """List the formats, and what each can do.

    \b
    Example:
      ckpttool formats --json
    """
    formats = ckpttool.list_formats()
    if as_json:
        show_json({"schema_version": 1, "formats": formats})
        return
    rows = []
    for f in formats:
        can = ", ".join(verb for verb in ("read", "write") if f[verb])
        rows.append([f["name"], can, f["state"], " ".join(f["reshard"]), f["summary"]])
    show_table(rows, ["format", "can", "training state", "reshards", "what it is"])
