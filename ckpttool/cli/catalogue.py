"""`catalogue`."""

from __future__ import annotations

from typing import Any

import click

import ckpttool

from ..text import pluralize, shorten
from . import options
from .console import show, show_json, tell


@click.command("catalogue")
@click.argument("models", metavar="[MODEL]...", nargs=-1, type=options.PATH)
@click.option("--import", "imports", multiple=True, metavar="MODULE", help="A module that defines models. Repeatable.")
@click.option("--trust-remote-code", is_flag=True, help="Run the Python files that a model folder's config names.")
@click.option("--out", type=options.PATH, metavar="FILE", help="Add to this file, and not to your own catalogue.")
@options.reporting
def catalogue_command(models: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Teach ckpttool a new or custom model.

    MODEL is a model type or a folder with a config.json; with none, it is every model of the installed transformers.
    Run it with the release of transformers that saved the checkpoint. Later commands need neither that nor torch.

    \b
    Examples:
      ckpttool catalogue run/checkpoint-1000
      ckpttool catalogue my-model/ --trust-remote-code
    """
    result = ckpttool.catalogue(*models, **arguments)
    for key, why in result.failed.items():
        tell(f"left out {key}: {why}", "warning")
    if as_json:
        show_json(result.to_json())
        return
    types = f"{pluralize(len(result.added), 'model type')} ({shorten(result.added)})"
    show(f"added {types} of transformers {result.transformers} to {result.path}")
