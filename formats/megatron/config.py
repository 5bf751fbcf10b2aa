"""Megatron's `args` as a Hugging Face config."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.adapter import Checkpoint, faults
from ckpttool.architectures import LLAMA3_ROPE, dimension

from .names import EMBEDDING, HEAD, POSITIONS, expert_count, is_gated

OURS = "ckpttool_config"
"""In args that we wrote: what was known of the model that Megatron has no arg for, such as the true vocabulary."""
DIFFERENCES = "computes_differently"

_ORDINARY = {
    "layernorm_zero_centered_gamma": False,
    "apply_layernorm_1p": False,
    "apply_residual_connection_post_layernorm": False,
    "attention_output_gate": False,
    "multi_latent_attention": False,
    "qk_l2_norm": False,
    "squared_relu": False,
    "quick_geglu": False,
    "use_mup": False,
    "glu_linear_offset": 0,
    "softmax_type": "vanilla",
    "activation_func_clamp_value": None,
    "experimental_attention_variant": None,
    "softmax_scale": None,
    "window_size": None,
}
_ORDINARY_ROTARY = {"rotary_interleaved": False, "rotary_percent": 1, "no_rope_freq": None, "rope_type": "rope"}
_ORDINARY_EXPERTS = {
    "moe_router_score_function": "softmax",
    "moe_router_pre_softmax": False,
    "moe_router_topk_scaling_factor": 1,
    "moe_router_group_topk": None,
    "moe_router_enable_expert_bias": False,
    "moe_apply_probs_on_input": False,
    "add_bias_linear": False,
    "add_qkv_bias": False,
    "qk_layernorm": False,
}


def read_config(checkpoint: Checkpoint, args: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    """`args.vocab_size` is not used: some tokenizers ignore it, and others add to it."""
    weights, config = checkpoint.weights, dict(args.get(OURS) or {})
    if args and "architectures" not in config:
        config |= {key: value for key, value in _from_args(checkpoint, args) if value is not None}
        if is_gated(weights) and "rope_theta" not in config and dimension(facts, "rope_theta") is None:
            config["rope_theta"] = 10000.0
            message = "rope_theta = 10000, Megatron's default; --assume rope_theta=VALUE changes it"
            checkpoint.findings.append(faults.ASSUMED.finding(message))
    if differences := [*_differences(checkpoint, args)] if args else []:
        checkpoint.facts[DIFFERENCES] = differences
    if EMBEDDING in weights:
        config |= {key: weights[EMBEDDING].dtype.name for key in ("dtype", "torch_dtype") if key in config}
        checkpoint.facts["padded_vocab_size"] = weights[EMBEDDING].shape[0]
        config["tie_word_embeddings"] = HEAD in checkpoint.ties
    checkpoint.config = config


def query_groups(args: Mapping[str, Any]) -> Any:
    return args.get("num_query_groups" if args.get("group_query_attention") else "num_attention_heads")


def _from_args(checkpoint: Checkpoint, args: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    weights = checkpoint.weights
    experts = expert_count(weights)
    yield "num_hidden_layers", args.get("num_layers")
    yield "hidden_size", args.get("hidden_size")
    yield "num_attention_heads", args.get("num_attention_heads")
    yield "num_key_value_heads", query_groups(args)
    yield "intermediate_size", (experts and args.get("moe_ffn_hidden_size")) or args.get("ffn_hidden_size")
    yield "max_position_embeddings", args.get("max_position_embeddings")
    epsilon = args.get("layernorm_epsilon", args.get("norm_epsilon"))
    if POSITIONS in weights and not is_gated(weights):
        # The kernel that fuses the bias with GELU uses the tanh approximation.
        approximate = args.get("openai_gelu") or args.get("bias_gelu_fusion")
        yield "activation_function", "gelu_new" if approximate else "gelu"
        yield "layer_norm_epsilon", epsilon
        yield "attn_pdrop", args.get("attention_dropout")
        yield from ((key, args.get("hidden_dropout")) for key in ("embd_pdrop", "resid_pdrop"))
        return
    yield "head_dim", args.get("kv_channels")
    yield "hidden_act", "silu" if args.get("swiglu") else None
    yield "rms_norm_eps", epsilon
    yield "attention_dropout", args.get("attention_dropout")
    yield "rope_theta", None if args.get("rotary_base") is None else float(args["rotary_base"])
    if args.get("use_rope_scaling"):
        yield "rope_scaling", {"rope_type": "llama3", "factor": args.get("rope_scaling_factor", 8.0), **LLAMA3_ROPE}
    elif factor := args.get("rotary_seq_len_interpolation_factor"):
        yield "rope_scaling", {"rope_type": "linear", "factor": float(factor)}
    if experts:
        yield "num_local_experts", experts
        yield "num_experts_per_tok", args.get("moe_router_topk")


def _differences(checkpoint: Checkpoint, args: Mapping[str, Any]) -> Iterator[str]:
    """The settings that neither GPT-2, Llama nor Mixtral has, and that the tensors' names and shapes do not show."""
    rotary = args.get("position_embedding_type") == "rope" or args.get("use_rotary_position_embeddings")
    if is_gated(checkpoint.weights):
        ordinary = {**_ORDINARY, **_ORDINARY_ROTARY, "swiglu": True}
        ordinary |= _ORDINARY_EXPERTS if expert_count(checkpoint.weights) else {}
        if expert_count(checkpoint.weights) and "sinkhorn" in str(args.get("moe_router_load_balancing_type")):
            yield "moe_router_load_balancing_type=sinkhorn"
        if not rotary:
            yield f"position_embedding_type={args.get('position_embedding_type')}"
        if args.get("normalization") != "RMSNorm":
            yield "LayerNorm with a gated MLP"
        if args.get("use_rope_scaling") and args.get("rotary_seq_len_interpolation_factor"):
            yield "two kinds of rotary scaling at once"
    else:
        ordinary = {**_ORDINARY, "normalization": "LayerNorm", "use_rotary_position_embeddings": False}
    yield from (f"{key}={args[key]}" for key, usual in ordinary.items() if args.get(key) not in (None, usual))
