"""`convert`, `reshard` and `average`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import click

import ckpttool

from ..operations.convert import Conversion
from . import options
from .console import progress_bar, show, show_json, show_written

_paths = options.combine(
    click.argument("source", metavar="SRC", type=options.PATH),
    click.argument("destination", metavar="DST", type=options.PATH),
)
_writing = options.combine(
    click.option("--to", metavar="FORMAT", shell_complete=options.format_names, help="The format to write."),
    click.option(
        "--with-state/--weights-only",
        default=None,
        help="Keep or drop the optimizer and other training state (default: keep it if the format is for resuming).",
    ),
    click.option("--dtype", metavar="TYPE", help="Cast float weights: fp32, bf16, fp16, ..."),
    click.option("--state-dtype", metavar="TYPE", help="Cast the optimizer's moments too."),
    click.option(
        "--set",
        multiple=True,
        metavar="KEY=VALUE",
        callback=options.typed_pairs,
        help="Change a stored value: learning_rate, weight_decay, betas, step, samples, a config key. Repeatable.",
    ),
    click.option("--reset-optimizer", is_flag=True, help="Start the optimizer afresh; keep the step and schedule."),
    click.option("--resize-vocab", type=int, metavar="N", help="Grow or cut the vocabulary to N tokens."),
    click.option("--layers", metavar="0-5,8", help="Keep, reorder or repeat layers."),
    click.option("--merge-lora", is_flag=True, help="Merge the LoRA adapter into its base model."),
    click.option("--base", type=options.PATH, help="For --merge-lora: the base model (default: the one it names)."),
    click.option(
        "--adapter-config",
        type=options.PATH,
        metavar="FILE",
        help="For --merge-lora, if SRC lacks adapter_config.json.",
    ),
    click.option("--dequantize", is_flag=True, help="Turn quantized weights back into floats."),
    click.option(
        "--quantize",
        metavar="SCHEME",
        help="Quantize the weights: fp8 for a model folder, or a scheme of the target format, such as q8_0.",
    ),
    click.option(
        "--names",
        metavar="SCHEME",
        help=(
            "Use this framework's tensor names in a plain file such as safetensors: hf, torch, megatron, llmc or meta."
        ),
    ),
    click.option("--include", multiple=True, metavar="GLOB", help="Keep only the weights that match. Repeatable."),
    click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out the weights that match. Repeatable."),
    options.rename,
    click.option("--unwrap", is_flag=True, help="Take wrapper prefixes (module., _orig_mod.) off the names."),
    click.option(
        "--template",
        type=options.PATH,
        help="A checkpoint of the same model in the target format; the output is its copy with the values of SRC.",
    ),
    options.format_options("write"),
    options.opening,
    options.committing,
    click.option("--allow-loss", is_flag=True, help="Accept a loss that would otherwise be refused."),
    click.option("--check", is_flag=True, help="Read the output back, and keep it only if it equals the source."),
    click.option(
        "--verify",
        is_flag=True,
        help="Train a few steps from SRC and from the output, and keep the output only if they agree.",
    ),
    click.option(
        "--native", is_flag=True, help="Like --verify, and also load the output with its framework's own loader."
    ),
    click.option(
        "--model", metavar="MODULE:FACTORY", help="For --verify: your function for the model, batches and loss."
    ),
    click.option("--resume", is_flag=True, help="Continue an interrupted run with the same source and options."),
    options.resources,
    options.cluster,
    options.reporting,
)
_degrees = options.combine(
    click.option("--dp", type=int, metavar="N", help="Data-parallel ranks."),
    click.option("--tp", type=int, metavar="N", help="Tensor-parallel ranks."),
    click.option("--pp", type=int, metavar="N", help="Pipeline stages."),
    click.option("--vpp", type=int, metavar="N", help="Virtual chunks in each pipeline stage."),
    click.option("--ep", type=int, metavar="N", help="Expert-parallel ranks."),
    click.option("--zero", type=int, metavar="STAGE", help="The ZeRO stage."),
)


@click.command("convert")
@_paths
@_writing
def convert_command(**arguments: Any) -> None:
    """Write a checkpoint in another format.

    \b
    Examples:
      ckpttool convert model.pt model.safetensors
      ckpttool convert run/ exported/ --to hf --dtype bf16 --max-shard-size 5GB
    """
    _run(ckpttool.convert, **arguments)


@click.command("reshard")
@_degrees
@_paths
@_writing
def reshard_command(**arguments: Any) -> None:
    """Write a checkpoint for another parallel layout.

    The format stays the source's, and so does every degree that is not given.

    \b
    Examples:
      ckpttool reshard llama/ shards/ --tp 4 --pp 2
      ckpttool reshard run/ resume/ --dp 3 --zero 2
    """
    _run(ckpttool.reshard, **arguments)


def _numbers(_context: click.Context, _option: click.Parameter, text: str | None) -> list[float] | None:
    return None if text is None else [click.FLOAT(part.strip()) or 0.0 for part in text.split(",")]


@click.command("average")
@click.argument("sources", metavar="SRC...", nargs=-1, required=True, type=options.PATH)
@click.option("--out", required=True, type=options.PATH, metavar="DST", help="Where to write the mean.")
@click.option("--last", type=int, metavar="N", help="Take the last N sources, or the last N saves of a run folder.")
@click.option(
    "--weights", metavar="A,B,...", callback=_numbers, help="The share of each source in the mean (default: equal)."
)
@_writing
def average_command(sources: tuple[str, ...], **arguments: Any) -> None:
    """Write the mean of several saves of one model.

    \b
    Examples:
      ckpttool average run/ --last 5 --out soup/
      ckpttool average base/ tuned/ --weights 0.3,0.7 --out mixed/ --dtype bf16
    """
    _run(partial(ckpttool.average, *sources), **arguments)


def _run(write: Callable[..., Conversion], as_json: bool, no_sync: bool, **arguments: Any) -> None:
    with progress_bar() as progress:
        result = write(sync=not no_sync, progress=progress, **arguments)
    if as_json:
        show_json(result.to_json())
        return
    show_written(result.destination, [result.format, str(result.layout)], result.files, result.dry_run)
    for entry in result.report:
        show(entry.message, entry.kind)
    for check in result.pending:
        show(f"the check that {check}", "pending")
