"""`inspect`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import ckpttool

from ..operations.inspect import Inspection, describe_optimizer, folded, summary
from ..text import counted, format_size, some
from . import options
from .console import progress_bar, show, show_json, show_table, tell

_FOLDED_ROWS = 24
_SIZE_WORDS = {
    "num_hidden_layers": "{} layers",
    "hidden_size": "width {}",
    "num_attention_heads": "{} heads",
    "num_key_value_heads": "{} KV heads",
    "num_local_experts": "{} experts",
    "vocab_size": "vocabulary {}",
    "naming": "{} names",
}


@click.command("inspect")
@click.argument("path", type=options.PATH)
@click.option("--tensors", "every", is_flag=True, help="List every tensor, optimizer state included.")
@click.option("--match", metavar="GLOB", help="List only the tensors whose names match.")
@click.option("--stats", is_flag=True, help="Read the values, and show their statistics.")
@options.opening
@options.resources
@options.reporting
def inspect_command(every: bool, as_json: bool, **arguments: Any) -> None:
    """Show what a checkpoint holds.

    \b
    Examples:
      ckpttool inspect run/checkpoint-1000
      ckpttool inspect model.pt --match '*.norm.*' --stats
    """
    with progress_bar() as progress:
        result = ckpttool.inspect(progress=progress, **arguments)
    for remark in result.remarks:
        tell(remark, "note")
    if as_json:
        show_json(result.to_json())
        return
    facts = list(_facts(result))
    for label, text in facts:
        show(f"{label:<{max(len(label) for label, _ in facts)}}  {text}")
    show()
    if every or arguments["match"] or arguments["stats"]:
        _show_tensors(result)
    else:
        _show_folded(result)
    for finding in result.checkpoint.findings:
        tell(finding, finding.severity)


def _facts(result: Inspection) -> Iterator[tuple[str, str]]:
    checkpoint = result.checkpoint
    yield "path", checkpoint.path
    yield "format", checkpoint.format
    yield "size", format_size(result.size)
    yield "parameters", f"{result.parameters:,} in {counted(len(checkpoint.weights), 'tensor')}"
    yield (
        "dtypes",
        ", ".join(f"{name} {count / max(result.parameters, 1):.0%}" for name, count in result.dtypes().items()),
    )
    model = result.architecture() or {"name": "unknown"}
    yield (
        "architecture",
        ", ".join(
            [str(model["name"]), *(text.format(model[key]) for key, text in _SIZE_WORDS.items() if model.get(key))]
        ),
    )
    yield "layout", str(checkpoint.layout) or "not sharded, or not recorded"
    numbers = {
        key: value
        for key, value in checkpoint.trainer.known().items()
        if isinstance(value, int | float) and key != "step"
    }
    yield "step", "not recorded" if checkpoint.trainer.step is None else f"{checkpoint.trainer.step:,}"
    trainer = [
        f"{key.replace('_', ' ')} {value:{'g' if isinstance(value, float) else ','}}" for key, value in numbers.items()
    ]
    trainer += ["scheduler"] * bool(checkpoint.trainer.scheduler)
    trainer += [f"RNG state of {counted(len(checkpoint.trainer.rng), 'rank')}"] * bool(checkpoint.trainer.rng)
    if trainer:
        yield "trainer", ", ".join(trainer)
    for about in map(describe_optimizer, checkpoint.optimizers):
        slots = (
            f"{', '.join(about['slots'])} for {counted(about['entries'], 'parameter')}"
            if about["slots"]
            else "no state"
        )
        yield "optimizer", f"{about['kind'] or 'unknown kind'}, {counted(about['groups'], 'group')}; {slots}"
        if about["named_by"] or about["unnamed"]:
            yield (
                "  names",
                "; ".join(filter(None, (about["unnamed"] and f"{about['unnamed']} unknown", about["named_by"]))),
            )
    if not checkpoint.optimizers:
        yield "optimizer", "none"
    others = {
        "tied": [f"{alias} = {owner}" for alias, owner in checkpoint.ties.items()],
        "packed": [f"{name} ({form.kind})" for name, form in checkpoint.packed.items()],
        "other tensors": list(checkpoint.extras),
        "files": list(checkpoint.files),
    }
    yield from ((label, some(names)) for label, names in others.items() if names)
    yield from ((label, str(value)) for label, value in checkpoint.details.items())


def _show_folded(result: Inspection) -> None:
    rows = folded(result.tensors)
    cells = (
        [name, t.dtype, list(t.shape), count, format_size(t.nbytes * count)] for name, count, t in rows[:_FOLDED_ROWS]
    )
    show_table(cells, ["weights", "dtype", "shape", "count", "size"], right=[3, 4])
    if len(rows) > _FOLDED_ROWS:
        hidden = sum(count for _, count, _ in rows[_FOLDED_ROWS:])
        show(f"... and {counted(hidden, 'more tensor')}; --tensors lists them all")


def _show_tensors(result: Inspection) -> None:
    rows, measures = [], {}
    for name, tensor in {**result.tensors, **result.state}.items():
        measures = summary(result.statistics[name]) if result.statistics else {}
        values = [f"{value:.4g}" if isinstance(value, float) else value for value in measures.values()]
        rows.append([name, tensor.dtype, list(tensor.shape), format_size(tensor.nbytes), *values])
    show_table(rows, ["tensor", "dtype", "shape", "size", *measures], right=range(3, 4 + len(measures)))
    if not rows:
        tell("no tensor matches", "note")
