"""Megatron's `args` to and from a Hugging Face config, by the family's table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.adapter import Checkpoint, RefusedError, Report, UnsupportedError, missing_fact, shorten
from ckpttool.architectures import (
    LLAMA3_ROPE,
    Naming,
    dimension,
    dimensions,
    get_family,
    recognise,
    rope_scaling,
    unsupported_settings,
)

from .names import EMBEDDING, HEAD, QKV, expert_count, parse

NAMING = "megatron"
CONFIG_ARG = "ckpttool_config"
"""The arg in which ckpttool stores the config keys that Megatron has no arg for, such as the true vocabulary."""
DIFFERENCES = "computes_differently"


def query_groups(args: Mapping[str, Any]) -> Any:
    return args.get("num_query_groups" if args.get("group_query_attention") else "num_attention_heads")


def read_config(checkpoint: Checkpoint, args: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    """`args.vocab_size` is not used: some tokenizers ignore it, and others add to it."""
    weights, config = checkpoint.weights, dict(args.get(CONFIG_ARG) or {})
    checkpoint.config = {"model_type": facts.get("model_type", config.get("model_type"))}
    found = recognise(checkpoint)
    # An unknown model still gets its sizes, through the nearest family's table.
    table = (found.family if found else get_family("mixtral" if expert_count(weights) else "llama")).namings[NAMING]
    args = _normalize_args(args) if args else {}
    if args and "architectures" not in config:
        config |= {key: value for key, value in _config_entries(table, args) if value is not None}
    if differences := [*_differences(table, args)]:
        checkpoint.facts[DIFFERENCES] = differences
    if EMBEDDING in weights:
        config |= {key: weights[EMBEDDING].dtype.name for key in ("dtype", "torch_dtype") if key in config}
        checkpoint.facts["padded_vocab_size"] = weights[EMBEDDING].shape[0]
        config["tie_word_embeddings"] = HEAD in checkpoint.ties
    checkpoint.config = config


def _normalize_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """Normalize args: fill in those that older releases lack, and merge those that control the same setting."""
    positions = "rope" if args.get("use_rotary_position_embeddings") else args.get("position_embedding_type")
    return {
        **args,
        "num_query_groups": query_groups(args),
        "bias_gelu_fusion": bool(args.get("openai_gelu") or args.get("bias_gelu_fusion")),
        "normalization": args.get("normalization") or "LayerNorm",
        "position_embedding_type": positions or "learned_absolute",
        "rotary_base": None if args.get("rotary_base") is None else float(args["rotary_base"]),
    }


def _config_entries(table: Naming, args: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, arg in table.args.items():
        value = next((args[each] for each in (name, *arg.also) if args.get(each) is not None), None)
        if arg.values:
            value = next((ours for ours, theirs in arg.values.items() if theirs == value), None)
        if arg.key and arg.read:
            yield from ((key, value) for key in (arg.key, *arg.also_keys))
    if "rotary_base" in table.args and args.get("use_rope_scaling"):
        yield "rope_scaling", {"rope_type": "llama3", "factor": args.get("rope_scaling_factor", 8.0), **LLAMA3_ROPE}
    elif "rotary_base" in table.args and (factor := args.get("rotary_seq_len_interpolation_factor")):
        yield "rope_scaling", {"rope_type": "linear", "factor": float(factor)}


def _differences(table: Naming, args: Mapping[str, Any]) -> Iterator[str]:
    """The settings that the family does not have, and that the tensors' names and shapes do not show."""
    if "moe_router_topk" in table.args and "sinkhorn" in str(args.get("moe_router_load_balancing_type")):
        yield "moe_router_load_balancing_type=sinkhorn"
    if args.get("use_rope_scaling") and args.get("rotary_seq_len_interpolation_factor"):
        yield "two kinds of rotary scaling at once"
    for key, usual in {**table.neutral_args, **table.fixed_args}.items():
        if args.get(key) not in (None, usual):
            yield f"{key}={args[key]}"


def derive_args(checkpoint: Checkpoint, report: Report) -> dict[str, Any]:
    """For a model from another framework: its args, under the names that `--use-checkpoint-args` reads."""
    if (found := recognise(checkpoint)) is None:
        raise UnsupportedError("args can be derived only for a model of a known family, and it has none")
    config, sizes, table = checkpoint.config, dimensions(checkpoint), found.family.namings[NAMING]
    lost, rope = unsupported_settings(config, found.family, NAMING), rope_scaling(config) or {}
    built_in = {None: {}, "linear": {}, "llama3": LLAMA3_ROPE}.get(rope.get("rope_type"))
    if built_in is None or not built_in.items() <= rope.items() or "partial_rotary_factor" in lost:
        lost |= {key: config[key] for key in ("rope_scaling", "rope_parameters") if config.get(key)}
    if differences := [*(f"{key}={value}" for key, value in lost.items()), *checkpoint.facts.get(DIFFERENCES, ())]:
        report.lose(
            f"the model uses {shorten(differences, 6)}, so Megatron would compute other results from its weights"
        )
    if "rope_parameters" in lost:
        config = {**config, "rope_theta": dimension(config, "rope_theta")}
    config = {key: value for key, value in config.items() if key not in lost}
    if "sliding_window" in lost and config.get("model_type") != "llama":
        # Left out, it would be the class's default.
        config["sliding_window"] = None
        config.pop("layer_types", None)
    args: dict[str, Any] = {}
    for name, arg in table.args.items():
        value = arg.key and sizes.get(arg.key, dimension(config, arg.key))
        if value is None and arg.key in found.family.spec.config.needs:
            raise missing_fact(str(arg.key), "for Megatron's args")
        value = arg.values.get(str(value)) if arg.values else value
        args |= dict.fromkeys((name, *arg.also), arg.default if value is None else value)
    args |= {**table.fixed_args, **_bias_args(checkpoint), **_rope_args(args, rope_scaling(config) or {})}
    args["group_query_attention"] = args["num_query_groups"] != args["num_attention_heads"]
    args["qk_layernorm"] = any(".q_layernorm." in name for name in checkpoint.weights)
    if args.get("bias_gelu_fusion"):
        report.add("note", "GPT-2's approximate GELU needs Megatron's default bias-GELU fusion; do not turn it off")
    if not (tokenizer := checkpoint.facts.get("tokenizer_type")):
        report.add("note", "args name no tokenizer; with --vocab-file Megatron wants --assume tokenizer_type=ITS_NAME")
    return {**args, "tokenizer_type": tokenizer, CONFIG_ARG: config}


def _bias_args(checkpoint: Checkpoint) -> dict[str, bool]:
    linears = [parse(name) for name in checkpoint.weights if ".linear_" in name and name.endswith(".weight")]
    biased = [name for name in linears if str(name._replace(kind="bias")) in checkpoint.weights]
    if biased not in ([], linears, [name for name in linears if name.module == QKV]):
        raise RefusedError(
            "Megatron gives a bias to every linear layer, to QKV alone or to none, but this model to "
            + shorten(dict.fromkeys(name.module for name in biased))
        )
    return {"add_bias_linear": biased == linears, "add_qkv_bias": bool(biased)}


def _rope_args(args: Mapping[str, Any], rope: Mapping[str, Any]) -> dict[str, Any]:
    if (theta := args.get("rotary_base")) is None:
        return {}
    kind = rope.get("rope_type")
    return {
        "rotary_base": int(theta) if theta == int(theta) else theta,
        "rotary_seq_len_interpolation_factor": rope["factor"] if kind == "linear" else None,
        "use_rope_scaling": kind == "llama3",
        **({"rope_scaling_factor": rope["factor"]} if kind == "llama3" else {}),
    }
