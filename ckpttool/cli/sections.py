"""The --help of the commands that convert, which have many flags: in sections, with the everyday ones first."""

from __future__ import annotations

import click

from .. import registry

_SECTIONS = {
    "Everyday options": "out last weights dp tp pp vpp ep zero to dtype with_state config assume part force allow_loss",
    "Changing the run": "set reset_optimizer resize_vocab layers state_dtype",
    "For serving": "merge_lora base adapter_config dequantize quantize",
    "Choosing and naming tensors": "include exclude rename unwrap names template",
    "Checking the output": "dry_run check verify native model",
}
_LAST = {"Resources": "jobs memory cluster resume no_sync", "Output": "html as_json debug help"}


def write_options(command: click.Command, context: click.Context, formatter: click.HelpFormatter) -> None:
    options = (p for p in command.get_params(context) if isinstance(p, click.Option))
    rows = {str(p.name): row for p in options if (row := p.get_help_record(context))}
    if "to" not in rows:
        click.Command.format_options(command, context, formatter)
        return
    first, last = (
        {title: [rows.pop(name) for name in names.split() if name in rows] for title, names in sections.items()}
        for sections in (_SECTIONS, _LAST)
    )
    others = [row for name, row in rows.items() if name not in registry.options()]
    for title, listed in {**first, "Other options": others, **last}.items():
        if listed:
            with formatter.section(title):
                formatter.write_dl(listed)
    formatter.write_paragraph()
    formatter.write_text("Most formats have options of their own, which `ckpttool formats NAME` lists.")
