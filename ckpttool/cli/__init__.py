"""The command line: parse, call the public API, print. Exit status 0 is fine, 1 is "no", 2 is "could not be done"."""

from __future__ import annotations

import gc
import os
import signal
import sys
import warnings
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

import click

from .. import __version__, registry
from ..errors import CkptError, InternalError, unknown_choice
from .console import tell
from .sections import write_options

_COMMANDS = {
    "inspect": "inspect",
    "convert": "convert",
    "reshard": "convert",
    "average": "convert",
    "validate": "validate",
    "repair": "repair",
    "diff": "diff",
    "verify": "verify",
    "list": "runs",
    "latest": "runs",
    "prune": "runs",
    "seal": "runs",
    "catalogue": "catalogue",
    "formats": "formats",
}
"""Each command is `<name>_command` in its module, which is imported only when needed."""
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if ctx.resilient_parsing:
                return None
            raise unknown_choice("command", cmd_name, _COMMANDS)
        command: click.Command = getattr(import_module(f".{_COMMANDS[cmd_name]}", __name__), f"{cmd_name}_command")
        # In --help, what only some formats take comes last.
        of_formats = registry.options()
        command.params.sort(key=lambda parameter: parameter.name in of_formats)
        command.format_options = partial(write_options, command)  # type: ignore[method-assign]
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            commands = (self.get_command(ctx, name) for name in _COMMANDS)
            able = [c.name for c in commands if c and any(error.option_name in p.opts for p in c.params)]
            if able:
                message = f"{error.option_name} is an option of {', '.join(map(str, able))}, and not of this command."
                raise click.UsageError(message, error.ctx) from None
            raise
        except (click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_PIPE_CLOSED)
        except KeyboardInterrupt as interrupt:
            tell(f"interrupted; {interrupt}." if interrupt.args else "interrupted")
            ctx.exit(_INTERRUPTED)
        except Exception as error:
            if ctx.meta.get("debug"):
                raise
            tell(_describe_error(error), "error")
            ctx.exit(2)


def _describe_error(error: Exception) -> str:
    if isinstance(error, CkptError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return str(InternalError.of(error))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="ckpttool")
@click.option("--debug", is_flag=True, help="Show a traceback when something fails.")
@click.pass_context
def cli(context: click.Context, debug: bool) -> None:
    """Inspect, validate, convert, compare and reshard training checkpoints.

    \b
    Example:
      ckpttool convert run/checkpoint-1000 model.safetensors --dtype bf16
    """
    context.meta["debug"] = debug


def _raise_interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def main() -> None:
    # numpy only moves bytes here, and starting its BLAS threads costs more than many jobs do.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Opening a checkpoint makes many small objects and frees none, so frequent collections are wasted.
    gc.set_threshold(100_000, 100)
    # A thread that only copies needs the GIL briefly but often, and would wait 5 ms each time for one that computes.
    sys.setswitchinterval(0.0003)
    warnings.showwarning = lambda message, *_, **__: tell(str(message), "warning")
    signal.signal(signal.SIGTERM, _raise_interrupt)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="ckpttool")
    finally:
        # Collecting every module at exit would take a tenth of a small job's time.
        gc.freeze()
