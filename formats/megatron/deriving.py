"""Megatron's `args` for a model that comes from another framework."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import Checkpoint, RefusedError, Report, UnsupportedError, missing_fact, some
from ckpttool.architectures import (
    LLAMA3_ROPE,
    TANH_GELU,
    dimension,
    dimensions,
    recognise,
    rope_scaling,
    unusual_settings,
)

from .config import DIFFERENCES, OURS
from .names import POSITIONS, QKV, expert_count, parse


def derived_args(checkpoint: Checkpoint, report: Report) -> dict[str, Any]:
    """The model's args, under the names that `--use-checkpoint-args` reads."""
    if recognise(checkpoint) is None:
        raise UnsupportedError("args can be derived only for GPT-2, Llama and Mixtral models, and it has none")
    config, sizes = checkpoint.config, dimensions(checkpoint)
    lost = _beyond_megatron(config)
    if differences := [*(f"{key}={value}" for key, value in lost.items()), *checkpoint.facts.get(DIFFERENCES, ())]:
        report.lose(f"the model uses {some(differences, 6)}, so Megatron would compute other results from its weights")
    if "rope_parameters" in lost:
        config = {**config, "rope_theta": dimension(config, "rope_theta")}
    config = {key: value for key, value in config.items() if key not in lost}
    if "sliding_window" in lost and config.get("model_type") != "llama":
        # Left out, it would be Mistral's or Qwen's default.
        config["sliding_window"] = None
        config.pop("layer_types", None)
    heads, groups = sizes["num_attention_heads"], sizes["num_key_value_heads"]
    args = {
        "num_layers": sizes["num_hidden_layers"],
        "hidden_size": sizes["hidden_size"],
        "ffn_hidden_size": sizes["intermediate_size"],
        "num_attention_heads": heads,
        "kv_channels": sizes["head_dim"],
        "group_query_attention": groups != heads,
        "num_query_groups": groups,
        "max_position_embeddings": sizes.get("max_position_embeddings"),
        "qk_layernorm": any(".q_layernorm." in name for name in checkpoint.weights),
        "layernorm_zero_centered_gamma": False,
        "add_position_embedding": True,
        **_bias_args(checkpoint),
        **(_gpt2_args(config, report) if POSITIONS in checkpoint.weights else _llama_args(config)),
        "num_experts": None,
        "tokenizer_type": checkpoint.facts.get("tokenizer_type"),
        OURS: config,
    }
    args["norm_epsilon"] = args["layernorm_epsilon"]
    if experts := expert_count(checkpoint.weights):
        args["moe_router_topk"] = checkpoint.fact("num_experts_per_tok", "for Megatron's router")
        args.update(num_experts=experts, moe_ffn_hidden_size=args["ffn_hidden_size"], moe_router_pre_softmax=False)
    if not args["tokenizer_type"]:
        report.add("note", "args name no tokenizer; with --vocab-file Megatron wants --assume tokenizer_type=ITS_NAME")
    return args


def _bias_args(checkpoint: Checkpoint) -> dict[str, bool]:
    linears = [parse(name) for name in checkpoint.weights if ".linear_" in name and name.endswith(".weight")]
    biased = [name for name in linears if str(name._replace(kind="bias")) in checkpoint.weights]
    if biased not in ([], linears, [name for name in linears if name.module == QKV]):
        raise RefusedError(
            "Megatron gives a bias to every linear layer, to QKV alone or to none, but this model to "
            + some(dict.fromkeys(name.module for name in biased))
        )
    return {"add_bias_linear": biased == linears, "add_qkv_bias": bool(biased)}


def _gpt2_args(config: Mapping[str, Any], report: Report) -> dict[str, Any]:
    approximate = config.get("activation_function", "gelu_new") in TANH_GELU
    if approximate:
        report.add("note", "GPT-2's approximate GELU needs Megatron's default bias-GELU fusion; do not turn it off")
    return {
        "position_embedding_type": "learned_absolute",
        "normalization": "LayerNorm",
        "layernorm_epsilon": config.get("layer_norm_epsilon", 1e-5),
        "swiglu": False,
        "bias_gelu_fusion": approximate,
        "attention_dropout": config.get("attn_pdrop", 0.0),
        "hidden_dropout": config.get("resid_pdrop", 0.0),
    }


def _llama_args(config: Mapping[str, Any]) -> dict[str, Any]:
    theta, epsilon = (dimension(config, key) for key in ("rope_theta", "rms_norm_eps"))
    if theta is None or epsilon is None:
        raise missing_fact("rope_theta" if theta is None else "rms_norm_eps", "for Megatron's args")
    rope = rope_scaling(config) or {}
    kind = rope.get("rope_type")
    return {
        "position_embedding_type": "rope",
        "rotary_base": int(theta) if theta == int(theta) else theta,
        "rotary_percent": 1.0,
        "rotary_interleaved": False,
        "rotary_seq_len_interpolation_factor": rope["factor"] if kind == "linear" else None,
        "use_rope_scaling": kind == "llama3",
        **({"rope_scaling_factor": rope["factor"]} if kind == "llama3" else {}),
        "normalization": "RMSNorm",
        "layernorm_epsilon": epsilon,
        "swiglu": True,
        "bias_gelu_fusion": False,
        "attention_dropout": config.get("attention_dropout", 0.0),
        "hidden_dropout": 0.0,
    }


def _beyond_megatron(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config entries that no args express."""
    found = unusual_settings(config, activation_function=("gelu", "gelu_python", *TANH_GELU))
    rope = rope_scaling(config) or {}
    fixed = {None: {}, "linear": {}, "llama3": LLAMA3_ROPE}.get(rope.get("rope_type"))
    if fixed is None or not fixed.items() <= rope.items() or "partial_rotary_factor" in found:
        found |= {key: config[key] for key in ("rope_scaling", "rope_parameters") if config.get(key)}
    return found
