"""Options that several commands share. Their values are the keyword arguments of the Python API."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from .. import registry

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Command], Command]

PATH = click.Path(readable=False)


def combine(*decorators: Callable[[Any], Any]) -> Decorator[Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def pairs(_context: click.Context, _option: click.Parameter, values: Iterable[str]) -> dict[str, str]:
    """The click callback for a repeatable KEY=VALUE option."""
    for value in values:
        if "=" not in value[1:]:
            raise click.BadParameter(f"expected two parts joined by =, found {value!r}")
    return dict(value.split("=", 1) for value in values)


def typed_pairs(context: click.Context, option: click.Parameter, values: Iterable[str]) -> dict[str, Any]:
    import json

    def parse_value(text: str) -> Any:
        try:
            return json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            return text

    return {key.strip(): parse_value(text.strip()) for key, text in pairs(context, option, values).items()}


def format_names(_context: click.Context, _option: click.Parameter, start: str) -> list[str]:
    return [name for name in registry.formats() if name.startswith(start)]


def format_options(when: str) -> Decorator[Any]:
    """The options that the installed formats declare."""
    return combine(
        *(
            click.option(
                f"--{option.name.replace('_', '-')}",
                option.name,
                help=f"{option.help} [{', '.join(registry.users_of(option.name))}]",
                metavar=option.metavar,
                is_flag=option.metavar is None,
                multiple=option.multiple,
            )
            for option in registry.options().values()
            if option.when == when
        )
    )


def _debug(context: click.Context, _option: click.Parameter, value: bool) -> None:
    if value:
        context.meta["debug"] = True


reporting = combine(
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    click.option(
        "--debug", is_flag=True, expose_value=False, callback=_debug, help="Show a traceback when something fails."
    ),
)
opening = combine(
    click.option(
        "--from",
        "source_format",
        metavar="FORMAT",
        shell_complete=format_names,
        help="Read the input as this format, instead of detecting it.",
    ),
    click.option(
        "--config",
        type=PATH,
        metavar="FILE",
        help="The model's Hugging Face config.json or its folder, for what the checkpoint does not record.",
    ),
    click.option(
        "--assume",
        multiple=True,
        metavar="KEY=VALUE",
        callback=typed_pairs,
        help=(
            "Supply a value that the checkpoint does not record: a config.json key, or one of the run such as vpp or "
            "learning_rate. Repeatable."
        ),
    ),
    format_options("read"),
)
committing = combine(
    click.option("--dry-run", is_flag=True, help="Show what would be written, and write nothing."),
    click.option("--force", is_flag=True, help="Replace the checkpoint at DST."),
    click.option("--no-sync", is_flag=True, help="Do not wait for the output to reach the disk."),
)
rename = click.option(
    "--rename",
    multiple=True,
    metavar="REGEX=NEW",
    callback=pairs,
    help="Rename the weights by a regular expression. Repeatable.",
)
resources = combine(
    click.option("--jobs", "-j", type=int, metavar="N", help="Threads (default: one per core, from 2 to 8)."),
    click.option("--memory", metavar="SIZE", help="The most memory for copy buffers (default 128MiB)."),
)
cluster = click.option("--cluster", metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
html = click.option("--html", type=PATH, metavar="FILE", help="Also write the result as one self-contained page.")
