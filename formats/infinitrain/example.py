"""The constants that InfiniTrain's example programs build in. Loading an llm.c file does not replace all of them."""

from __future__ import annotations

from collections.abc import Mapping

from ckpttool.adapter import Checkpoint, WriteRequest, missing_fact, round_up

from ..llmc.transformer import VOCABULARY_MULTIPLE
from .target import NAME, Target
from .trainer_state import DIMENSIONS

_TOKENS = "original_vocab_size"
_STOCK = {
    family: dict(zip((*DIMENSIONS, _TOKENS), values, strict=True))
    for family, values in (("gpt2", (12, 12, 12, 768, 50304, 50257)), ("llama", (16, 32, 8, 2048, 128256, 128256)))
}


def dimensions(checkpoint: Checkpoint, target: Target, old: Mapping[str, int], request: WriteRequest) -> dict[str, int]:
    """The dimensions to record. A resume compares them with the program's built-in ones, so keep the source's."""
    model, stock = target.model, _STOCK[target.model.family]
    if request.options.get("infinitrain_stock"):
        built = stock | _needed(checkpoint, target, stock)
        if built != stock:
            request.report.add("assumed", f"{_edits(target, built)}: unedited, the example cannot train this model")
    elif all(key in old for key in DIMENSIONS) and not checkpoint.is_edited:
        built = {**stock, **old}
        if target.grid.pp > 1 and old["n_embd"] != model.width and old.get("pp_size", 1) == 1:
            message = (
                f"a pipeline passes on the built-in width, which was {old['n_embd']} in the source's program, and "
                f"this model's is {model.width}"
            )
            request.report.lose(message, "Pass --infinitrain-stock, which says what to edit in the example.")
    else:
        rows = model.rows
        if model.is_gpt2 and target.grid.tp == 1:
            rows = checkpoint.facts.get("padded_vocab_size") or round_up(rows, VOCABULARY_MULTIPLE)
        sizes = (model.layers, _heads(target), model.key_heads, model.width, rows, _tokens(checkpoint, target))
        built = {key: size for key, size in zip(stock, sizes, strict=True) if size}
        if built != stock:
            request.report.add("assumed", f"{_edits(target, built)}; --infinitrain-stock needs fewer edits, or none")
    return {key: built[key] for key in DIMENSIONS}


def _heads(target: Target) -> int:
    if target.model.heads is None:
        raise missing_fact("num_attention_heads", f"for {NAME}'s trainer state")
    return target.model.heads


def _tokens(checkpoint: Checkpoint, target: Target) -> int:
    return int(checkpoint.config.get("vocab_size") or target.model.rows) if target.model.is_gpt2 else target.model.rows


def _needed(checkpoint: Checkpoint, target: Target, stock: Mapping[str, int]) -> dict[str, int]:
    """The constants that the example goes on using for a model from an llm.c file."""
    model, grid, tokens = target.model, target.grid, _tokens(checkpoint, target)
    needed = {"n_kv_head": _heads(target)} if model.is_gpt2 else {}
    # GPT-2's parallel loss masks the rows past the constant. A Llama only asserts that it has that many.
    if (grid.tp > 1) if model.is_gpt2 else (tokens < stock[_TOKENS]):
        needed[_TOKENS] = tokens
    if grid.pp > 1:
        needed["n_embd"] = model.width
    # The number of a stage's chunks comes from the built-in layers, which must fill them all.
    if grid.pp * target.vpp > stock["n_layer"]:
        needed["n_layer"] = model.layers
    return needed


def _edits(target: Target, built: Mapping[str, int]) -> str:
    stock = _STOCK[target.model.family]
    changed = ", ".join(f".{key} = {value}" for key, value in built.items() if value != stock[key])
    return f"{NAME}'s example/{'gpt2' if target.model.is_gpt2 else 'llama3'}/config.h must be edited to {changed}"
