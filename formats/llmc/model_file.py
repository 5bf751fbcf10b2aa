"""Reading and writing one model file. InfiniTrain's `model.bin` is one too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Finding,
    RefusedError,
    Report,
    Segment,
    cast,
    faults,
    missing_fact,
    pluralize,
    zeros,
)
from ckpttool.architectures import dimension, rope_scaling

from .header import Header, mlp_widths
from .transformer import LLAMA_DEFAULTS, SCALED_ROPE, Model, llama_setting

_GENERATION_BATCH = 4
_RELEASES = {"float": (1, 0), "dual": (3, 1), "int": (3, 1)}


def header_findings(header: Header, facts: Mapping[str, Any]) -> list[Finding]:
    is_ignored = header.dialect == "float" and header.settings["scaled_rope"]
    if not is_ignored or facts.keys() & {"rope_scaling", "rope_parameters"}:
        return []
    message = "RoPE is not scaled: the header asks for it, but InfiniTrain, whose header this is, ignores that"
    return [faults.ASSUMED.finding(message, remedy="--config with the model's rope_scaling changes it.")]


def gpt2_header(model: Model, version: int, vocabulary: int) -> Header:
    if model.mlp != 4 * model.width:
        raise RefusedError(f"an llm.c GPT-2 has an MLP of 4 x {model.width}, and this model's is {model.mlp}")
    return Header(_with_heads(model), version, vocabulary, norms_last=version == 2)


def llama_header(
    model: Model, version: int, dialect: str, config: Mapping[str, Any], old: Mapping[str, Any], report: Report
) -> Header:
    """`old` is the tree of the source's header, whose settings stay where the model agrees with them."""
    settings = {"generation_batch": _GENERATION_BATCH, "scaled_rope": 0, **old.get("settings", {})}
    if old.get("dialect") != dialect:
        settings["major"], settings["minor"] = _RELEASES[dialect]
    is_same_int = old.get("dialect") == dialect == "int"
    if not (is_same_int or ("multiple_of" in settings and mlp_widths(model.width, settings) == {model.mlp})):
        # Any product up to the true width rounds up to it.
        base = 8 * model.width // 3
        settings |= {"multiple_of": model.mlp, "multiplier": 1.0 if model.mlp >= base else model.mlp / base * 0.75}
    settings["rope_theta"] = llama_setting(config, "rope_theta", report)
    if dialect == "int":
        settings["rms_norm_eps"] = 0
        if (epsilon := dimension(config, "rms_norm_eps")) not in (None, LLAMA_DEFAULTS["rms_norm_eps"]):
            report.lose(f"the int dialect cannot store rms_norm_eps {epsilon}", "Choose another.")
        if not float(settings["rope_theta"]).is_integer() or settings["rope_theta"] >= 1 << 31:
            raise RefusedError(f"the int dialect cannot store rope_theta {settings['rope_theta']}")
    else:
        settings["rms_norm_eps"] = llama_setting(config, "rms_norm_eps", report)
    scaling = rope_scaling(config)
    if scaling and scaling != SCALED_ROPE:
        report.lose(f"an llm.c file has only Llama 3.1's RoPE scaling, and this model's is {scaling}")
    elif scaling and dialect == "float":
        report.lose(
            "InfiniTrain, which reads the float dialect, ignores RoPE scaling", "llm.c's is --llmc-dialect dual."
        )
    if scaling or dialect != "float":
        settings["scaled_rope"] = int(scaling == SCALED_ROPE)
    positions = llama_setting(config, "max_position_embeddings", report)
    return Header(_with_heads(model)._replace(positions=positions), version, model.rows, dialect, settings)


def _with_heads(model: Model) -> Model:
    if model.heads is None:
        raise missing_fact("num_attention_heads", "for the llm.c header")
    return model


def segments(checkpoint: Checkpoint, header: Header, report: Report) -> list[Segment]:
    weights, entries = checkpoint.with_aliases(), header.entries()
    for dtype in dict.fromkeys(entry.dtype for entry in entries):
        if count := sum(bool(e.name and e.dtype == dtype != weights[e.name].dtype) for e in entries):
            report.add("cast", f"{pluralize(count, 'tensor')} to {dtype}, as version {header.version} stores them")
    body = [cast(weights[e.name], e.dtype, e.name) if e.name else zeros(e.dtype, e.shape) for e in entries]
    return [header.pack(), *body]
