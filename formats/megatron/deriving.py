"""Megatron's `args` for a model that comes from another framework."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.adapter import Checkpoint, RefusedError, Report, UnsupportedError, missing_fact, some
from ckpttool.architectures import RUN_FACTS, dimension, dimensions, recognise

from .config import DIFFERENCES, LLAMA3_ROPE, OURS
from .names import POSITIONS, QKV, expert_count, parse

_RUN_ARGS = ("tokenizer_type", "lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "sgd_momentum")
_EXACT_GELU, _TANH_GELU = ("gelu", "gelu_python"), ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate")


def derived_args(checkpoint: Checkpoint, report: Report) -> dict[str, Any]:
    """The model's args, under the names that `--use-checkpoint-args` reads."""
    if recognise(checkpoint) is None:
        raise UnsupportedError("args can be derived only for GPT-2, Llama and Mixtral models, and it has none")
    config, sizes = checkpoint.config, dimensions(checkpoint)
    lost = dict(_beyond_megatron(config))
    if differences := [
        *(f"{key}={config.get(key, value)}" for key, value in lost.items()),
        *config.get(DIFFERENCES, ()),
    ]:
        report.lose(f"the model uses {some(differences, 6)}, so Megatron would compute other results from its weights")
    if "rope_parameters" in lost:
        config = {**config, "rope_theta": dimension(config, "rope_theta")}
    config = {key: value for key, value in config.items() if key not in (*lost, *RUN_FACTS, *_RUN_ARGS)}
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
        "tokenizer_type": checkpoint.config.get("tokenizer_type"),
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
    approximate = config.get("activation_function", "gelu_new") in _TANH_GELU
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
    kind, rope = _rope(config)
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


def _rope(config: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return rope.get("rope_type") or rope.get("type") or "default", rope


def _beyond_megatron(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The config entries that no args express."""
    allowed = {
        "hidden_act": ("silu", "swish"),
        "activation_function": (*_EXACT_GELU, *_TANH_GELU),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "partial_rotary_factor": (1,),
    }
    yield from ((key, config[key]) for key, values in allowed.items() if config.get(key) not in (None, *values))
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if window and window < (dimension(config, "max_position_embeddings") or window + 1):
        yield "sliding_window", window
    kind, rope = _rope(config)
    fixed = {"default": {}, "linear": {}, "llama3": LLAMA3_ROPE}.get(kind)
    if fixed is None or not fixed.items() <= rope.items() or rope.get("partial_rotary_factor", 1) != 1:
        yield from ((key, config[key]) for key in ("rope_scaling", "rope_parameters") if config.get(key))
