"""`validate`."""

from __future__ import annotations

from typing import Any

import click

import ckpttool

from . import options
from .console import progress_bar, show, show_json


@click.command("validate")
@click.argument("path", type=options.PATH)
@options.opening
@options.resources
@options.reporting
@click.pass_context
def validate_command(context: click.Context, as_json: bool, **arguments: Any) -> None:
    """Check that a checkpoint is sound.

    \b
    Example:
      ckpttool validate run/checkpoint-1000
    """
    with progress_bar() as progress:
        result = ckpttool.validate(progress=progress, **arguments)
    if as_json:
        show_json(result.to_json())
    else:
        for finding in result.findings:
            show(f"[{finding.code}] {finding}", finding.severity)
        show(f"{result.path}: {'ok' if result.ok else 'failed'}")
    context.exit(int(not result.ok))
