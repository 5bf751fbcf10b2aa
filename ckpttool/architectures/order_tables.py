"""The order in which each transformers family registers its modules, which safetensors does not keep.

A table may list modules that only some of its model types have. `#` stands for a number.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    family: str
    model_types: Sequence[str]
    base: str
    """The prefix that a headless model's names lack."""
    modules: Sequence[str]
    releases: tuple[str, ...] = ()
    """The only releases of transformers that have this order, if others have another."""


def _in(parent: str, *children: str | list[str]) -> list[str]:
    names = (name for child in children for name in (child.split() if isinstance(child, str) else child))
    return [f"{parent}.{name}" for name in names]


def _table(family: str, model_types: str, base: str, *modules: str | list[str], heads: str = "") -> Table:
    return Table(family, model_types.split(), f"{base}.", [*_in(base, *modules), *heads.split(), *_HEADS])


def _decoder(family: str, model_types: str, attention: list[str], mlp: list[str]) -> Table:
    norms = "input_layernorm post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm"
    return _table(family, model_types, "model", "embed_tokens", _in("layers.#", attention, mlp, norms), "norm")


def _t5_block(*layers: list[str]) -> list[str]:
    return [name for number, layer in enumerate(layers) for name in _in(f"block.#.layer.{number}", layer, "layer_norm")]


_HEADS = ("lm_head", "score", "classifier", "qa_outputs")
_ATTENTION = _in("self_attn", "q_proj k_proj v_proj o_proj q_norm k_norm")
_GATED = "gate_proj up_proj down_proj"
_FUSED_EXPERTS = _in("experts", "gate_up_proj down_proj")
_SHARED_EXPERT = [*_in("shared_expert", _GATED), "shared_expert_gate"]
_NEOX_MLP = _in("mlp", "dense_h_to_4h dense_4h_to_h")
_T5_SELF, _T5_CROSS = _in("SelfAttention", "q k v o relative_attention_bias"), _in("EncDecAttention", "q k v o")
_T5_MLP = _in("DenseReluDense", "wi wi_0 wi_1 wo")
_VIT_EMBEDDINGS = _in("embeddings", "cls_token mask_token position_embeddings patch_embeddings.projection")

TABLES = (
    _decoder(
        "Llama",
        "llama mistral qwen2 qwen3 olmo olmo2 olmo3 gemma gemma2 gemma3_text granite smollm3 stablelm cohere helium",
        _ATTENTION,
        _in("mlp", _GATED),
    ),
    _table(
        "Gemma 2 in transformers 4.45 and 4.46",
        "gemma2",
        "model",
        "embed_tokens",
        _in("layers.#", _ATTENTION, _in("mlp", _GATED), "input_layernorm pre_feedforward_layernorm"),
        _in("layers.#", "post_feedforward_layernorm post_attention_layernorm"),
        "norm",
    )._replace(releases=("4.45.", "4.46.")),
    _table(
        "XGLM",
        "xglm",
        "model",
        "embed_tokens",
        _in("layers.#.self_attn", "k_proj v_proj q_proj out_proj"),
        _in("layers.#", "self_attn_layer_norm fc1 fc2 final_layer_norm"),
        "layer_norm",
    ),
    _decoder("StarCoder2", "starcoder2", _ATTENTION, _in("mlp", "c_fc c_proj")),
    _decoder("Phi-3", "phi3", _in("self_attn", "o_proj qkv_proj"), _in("mlp", "gate_up_proj down_proj")),
    _decoder("fused MoE", "mixtral olmoe qwen2_moe", _ATTENTION, _in("mlp", "gate", _FUSED_EXPERTS, _SHARED_EXPERT)),
    _decoder("fused Qwen3-MoE", "qwen3_moe", _ATTENTION, _in("mlp", _FUSED_EXPERTS, "gate")),
    _decoder(
        "MoE", "olmoe qwen2_moe qwen3_moe", _ATTENTION, _in("mlp", "gate", _in("experts.#", _GATED), _SHARED_EXPERT)
    ),
    _decoder("Mixtral", "mixtral", _ATTENTION, _in("block_sparse_moe", "gate", _in("experts.#", "w1 w2 w3"))),
    _table(
        "Phi",
        "phi",
        "model",
        "embed_tokens",
        _in("layers.#", _in("self_attn", "q_proj k_proj v_proj dense"), "mlp.fc1 mlp.fc2 input_layernorm"),
        "final_layernorm",
    ),
    _table(
        "GPT-2",
        "gpt2 gpt_bigcode",
        "transformer",
        "wte wpe",
        _in("h.#", "ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj"),
        "ln_f",
    ),
    _table(
        "GPT-J",
        "gptj",
        "transformer",
        "wte",
        _in("h.#", "ln_1", _in("attn", "k_proj v_proj q_proj out_proj"), "mlp.fc_in mlp.fc_out"),
        "ln_f",
    ),
    _table(
        "GPT-NeoX",
        "gpt_neox",
        "gpt_neox",
        "embed_in",
        _in(
            "layers.#", "input_layernorm post_attention_layernorm attention.query_key_value attention.dense", _NEOX_MLP
        ),
        "final_layer_norm",
        heads="embed_out",
    ),
    _table(
        "BLOOM",
        "bloom",
        "transformer",
        "word_embeddings word_embeddings_layernorm",
        _in("h.#", "input_layernorm", _in("self_attention", "query_key_value dense"), "post_attention_layernorm"),
        _in("h.#", _NEOX_MLP),
        "ln_f",
    ),
    _table(
        "OPT",
        "opt",
        "model",
        _in("decoder", "embed_tokens embed_positions project_out project_in final_layer_norm"),
        _in("decoder.layers.#.self_attn", "k_proj v_proj q_proj out_proj"),
        _in("decoder.layers.#", "self_attn_layer_norm fc1 fc2 final_layer_norm"),
    ),
    _table(
        "BERT",
        "bert",
        "bert",
        _in("embeddings", "word_embeddings position_embeddings token_type_embeddings LayerNorm"),
        _in("encoder.layer.#.attention", "self.query self.key self.value output.dense output.LayerNorm"),
        _in("encoder.layer.#", "intermediate.dense output.dense output.LayerNorm"),
        "pooler.dense",
        heads="cls.predictions.transform.dense cls.predictions.transform.LayerNorm cls.predictions.decoder "
        "cls.seq_relationship",
    ),
    _table(
        "DistilBERT",
        "distilbert",
        "distilbert",
        _in("embeddings", "word_embeddings position_embeddings LayerNorm"),
        _in("transformer.layer.#.attention", "q_lin k_lin v_lin out_lin"),
        _in("transformer.layer.#", "sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm"),
        heads="vocab_transform vocab_layer_norm vocab_projector pre_classifier",
    ),
    Table(
        "T5",
        ("t5", "mt5"),
        "",
        [
            "shared",
            *_in("encoder", "embed_tokens", _t5_block(_T5_SELF, _T5_MLP), "final_layer_norm"),
            *_in("decoder", "embed_tokens", _t5_block(_T5_SELF, _T5_CROSS, _T5_MLP), "final_layer_norm"),
            "lm_head",
        ],
    ),
    _table(
        "ViT",
        "vit",
        "vit",
        _VIT_EMBEDDINGS,
        _in("layers.#", _in("attention", "q_proj k_proj v_proj o_proj"), "layernorm_before layernorm_after"),
        "layers.#.mlp.fc1 layers.#.mlp.fc2 layernorm pooler.dense",
    ),
    _table(
        "ViT of transformers 4",
        "vit",
        "vit",
        _VIT_EMBEDDINGS,
        _in("encoder.layer.#.attention", "attention.query attention.key attention.value output.dense"),
        _in("encoder.layer.#", "intermediate.dense output.dense layernorm_before layernorm_after"),
        "layernorm pooler.dense",
    ),
)

PEFT_PREFIX = "base_model.model."
PEFT_PARTS = (
    "base_layer",
    "original_module",
    *(f"{part}.default" for part in ("modules_to_save", "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")),
    "lora_magnitude_vector.default",
)
"""What PEFT puts inside a module that it wraps. A saved adapter's names lack the `default`."""
