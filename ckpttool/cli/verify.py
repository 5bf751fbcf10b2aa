"""`verify`."""

from __future__ import annotations

from typing import Any

import click

import ckpttool

from ..operations.verification import Verification
from ..text import format_size
from . import options
from .console import show, show_json, show_table

_HEADERS = ("step", "loss", "grad norm", "learning rate", "update", "of weights", "samples/s")


@click.command("verify")
@click.argument("path", type=options.PATH)
@click.option("--against", type=options.PATH, metavar="OTHER", help="Resume this checkpoint too, and compare.")
@click.option(
    "--against-assume",
    multiple=True,
    metavar="KEY=VALUE",
    callback=options.typed_pairs,
    help="Like --assume, but for OTHER alone, such as its vpp. Repeatable.",
)
@click.option("--native", is_flag=True, help="Also resume it with its framework's own loader, on local ranks.")
@click.option(
    "--timeout",
    type=float,
    default=600,
    metavar="SECONDS",
    help="For --native: give up when the ranks make no progress for this long (default 600).",
)
@click.option("--base", type=options.PATH, help="A LoRA adapter's base model (default: the one it names).")
@click.option("--steps", type=int, default=3, metavar="N", help="Updates to run (default 3).")
@click.option("--model", metavar="MODULE:FACTORY", help="Your function that returns the model, batches and loss.")
@click.option(
    "--data",
    type=options.PATH,
    metavar="FILE",
    help="The data to train on: llm.c tokens, .npy, safetensors or text (default: random data).",
)
@click.option("--eval-data", type=options.PATH, metavar="FILE", help="Data to evaluate on, before and after training.")
@click.option(
    "--tokenizer", type=options.PATH, metavar="FOLDER", help="The tokenizer for text data, if the checkpoint has none."
)
@click.option("--batch-size", type=int, metavar="ROWS", help="Rows per update, over all ranks.")
@click.option("--seq-len", type=int, metavar="N", help="Tokens per row.")
@click.option("--start", type=int, metavar="ROW", help="The first row of --data (default: where training stopped).")
@click.option("--seed", type=int, default=0, metavar="N", help="The seed of the random data.")
@click.option("--replicas", type=int, metavar="K", help="Cut each batch into K parts and average their gradients.")
@click.option("--lr", metavar="A,B,C", help="The next learning rates; the last one repeats.")
@click.option("--expect-loss", metavar="A,B,C", help="Fail unless the first losses are these.")
@click.option("--tolerance", type=float, metavar="X", help="The gap allowed between losses (default: by dtype).")
@click.option("--weights-only", is_flag=True, help="Ignore the stored optimizer, and start a new one.")
@click.option(
    "--dropout/--no-dropout",
    default=True,
    help="Apply dropout if the checkpoint has the RNG state to reproduce it (default).",
)
@click.option("--names", metavar="SCHEME", help="First give the tensors this framework's names, as convert does.")
@click.option(
    "--exclude", multiple=True, metavar="GLOB", help="Ignore these stored tensors, which the model lacks. Repeatable."
)
@options.rename
@click.option(
    "--reload/--no-reload",
    default=None,
    help="Also save midway, reload that, and check that training goes on the same (default: with --save).",
)
@click.option(
    "--save", type=options.PATH, metavar="DST", help="Keep the checkpoint saved midway, in the source's format."
)
@click.option("--save-after", type=int, metavar="N", help="Save after N of the steps (default: half).")
@click.option("--force", is_flag=True, help="Replace the checkpoint at --save.")
@click.option("--device", default="cpu", metavar="NAME", help="A PyTorch device (default cpu).")
@click.option("--memory", metavar="SIZE", help="The most memory that training may take (default: what is free).")
@options.opening
@options.html
@options.reporting
@click.pass_context
def verify_command(context: click.Context, /, as_json: bool, html: str | None, **arguments: Any) -> None:
    """Prove a checkpoint by resuming training from it.

    Exits with 1 if the resume fails. --assume gives the optimizer's settings that the files lack, such as
    weight_decay or max_grad_norm. Under torchrun it trains with DDP.

    \b
    Examples:
      ckpttool verify run/checkpoint-1000 --data tokens.bin --batch-size 8
      ckpttool verify original/ --against resharded/
      ckpttool verify resharded/ --native
    """
    result = ckpttool.verify(**arguments)
    if result.rank:
        # torchrun ends every rank as soon as one fails, which would cut rank 0's report short.
        return
    if html:
        from ..pages import verification, write_page

        write_page(html, verification.page(result))
    if as_json:
        show_json(result.to_json())
    else:
        _show(result)
    context.exit(int(not result.ok))


def _show(result: Verification) -> None:
    step = "" if result.step is None else f", step {result.step}"
    facts = {
        "checkpoint": f"{result.path} ({result.format}{step})",
        "against": result.against,
        "native": result.native,
        "model": result.model,
        "optimizer": result.optimizer,
        "data": result.data,
        "processes": result.world_size if result.world_size > 1 else None,
        "memory": result.memory_estimate and f"about {format_size(result.memory_estimate)}",
        "load time": result.load_seconds and f"{result.load_seconds:.2f} s",
    }
    show_table([name, value] for name, value in facts.items() if value)
    show()
    others = {"against": result.against_steps, "native": result.native_steps, "reloaded": result.reloaded_steps}
    losses = {name: {step.step: f"{step.loss:.6f}" for step in steps} for name, steps in others.items() if steps}
    rows = [
        [
            *(s.step, f"{s.loss:.6f}", f"{s.grad_norm:.4g}", f"{s.learning_rate:.4g}", f"{s.update_norm:.4g}"),
            *(f"{s.update_ratio:.2e}", f"{s.samples_per_second:.1f}"),
            *(by_step.get(s.step) for by_step in losses.values()),
        ]
        for s in result.steps
    ]
    if rows:
        show_table(rows, [*_HEADERS, *losses], right=range(len(rows[0])))
        show()
    if result.eval_before is not None:
        after = "" if result.eval_after is None else f", {result.eval_after:.6f} after"
        show(f"{result.eval_before:.6f} before{after}", "evaluation loss")
    for entry in result.report:
        show(entry.message, entry.kind)
    if result.saved:
        show(f"step {result.saved_step} in {result.saved}", "saved")
    show(result.reason, "ok" if result.ok else "failed")
