"""`formats`."""

from __future__ import annotations

import click

import ckpttool

from .. import registry
from . import options
from .console import show, show_json, show_table


@click.command("formats")
@click.argument("name", required=False, shell_complete=options.format_names)
@options.reporting
def formats_command(name: str | None, as_json: bool) -> None:
    """List the formats and what each can do, or one format's own options.

    \b
    Examples:
      ckpttool formats
      ckpttool formats deepspeed
    """
    formats = [each for each in ckpttool.list_formats() if name is None or each["name"] == registry.get(name).name]
    if as_json:
        show_json({"schema_version": 1, "formats": formats})
        return
    rows = []
    for f in formats:
        can = ", ".join(verb for verb in ("read", "write") if f[verb])
        rows.append([f["name"], can, f["state"], " ".join(f["reshard"]), f["summary"]])
    show_table(rows, ["format", "can", "training state", "reshards", "what it is"])
    if name:
        show()
        flags = [
            [" ".join(filter(None, (o["flag"], o["metavar"]))), o["when"], o["help"]] for o in formats[0]["options"]
        ]
        show_table(flags or [["It has no options of its own."]], ["option", "to", "what it does"] if flags else [])
