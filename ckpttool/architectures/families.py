"""Each family is described once, in its Hugging Face names. Every other naming is a reversible mapping to those."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from .arrangements import Fuse, Inverse, PairRotaryRows, Step, Transpose

OWN = "hf"


@cache
def pattern(template: str) -> re.Pattern[str]:
    """Matches the weight and bias of the module `template`, in which `{layer}` and `{expert}` are numbers."""
    module = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[0-9]{1,9})", re.escape(template))
    return re.compile(module + r"\.(?P<kind>weight|bias)")


class Link(NamedTuple):
    """A framework's module, the family's modules that it holds, and the steps from the latter to the former."""

    native: str
    own: Sequence[str]
    steps: Sequence[Step] = ()


class Scheme(NamedTuple):
    links: Sequence[Link]
    pads_vocabulary: bool = False
    defaults: Mapping[str, Any] = {}
    """What the framework uses for facts that its files may lack."""
    model_types: Sequence[str] = ()
    """Those of the family that the framework arranges this way, if not all."""


class Family(NamedTuple):
    name: str
    model_types: Mapping[str, str]
    """The transformers class for each `model_type`."""
    base: str
    """The prefix that a headless model's names lack."""
    roles: Mapping[str, str]
    """The modules whose shapes reveal the model's dimensions."""
    schemes: Mapping[str, Scheme]
    needs: Sequence[str]
    """The config values that no tensor reveals."""
    derived: str = r".*(\.attn\.(masked_)?bias|\.rotary_emb\.inv_freq)|rope\.freqs"
    """Buffers that a model computes for itself."""


def _under(native: str, own: str, *rows: tuple[Any, ...]) -> list[Link]:
    return [Link(native + name, [own + part for part in parts.split()], steps) for name, parts, *steps in rows]


_T = Transpose()
_QKV = ("query_width", "key_width", "key_width")
_BY_QUERY_GROUP = Fuse(_QKV, "num_key_value_heads")
_MEGATRON_LAYER, _FLAT_LAYER, _LLAMA_LAYER = (
    "decoder.layers.{layer}.",
    "transformer.h.{layer}.",
    "model.layers.{layer}.",
)
_LLAMA_QKV = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"


def _llama_ends(embedding: str, norm: str, head: str) -> list[Link]:
    return _under("", "", (embedding, "model.embed_tokens"), (norm, "model.norm"), (head, "lm_head"))


_MEGATRON_LLAMA = [
    *_llama_ends("embedding.word_embeddings", "decoder.final_layernorm", "output_layer"),
    *_under(
        _MEGATRON_LAYER,
        _LLAMA_LAYER,
        ("input_layernorm", "input_layernorm"),
        ("self_attention.linear_proj", "self_attn.o_proj"),
        ("self_attention.linear_qkv", _LLAMA_QKV, _BY_QUERY_GROUP),
        ("self_attention.q_layernorm", "self_attn.q_norm"),
        ("self_attention.k_layernorm", "self_attn.k_norm"),
        ("pre_mlp_layernorm", "post_attention_layernorm"),
    ),
]
_LLAMA_ROLES = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "key": _LLAMA_LAYER + "self_attn.k_proj",
    "attention output": _LLAMA_LAYER + "self_attn.o_proj",
    "mlp output": _LLAMA_LAYER + "mlp.down_proj",
}
_LLAMA_NEEDS = ("num_attention_heads", "rope_theta", "rms_norm_eps")

LLAMA = Family(
    "llama",
    {
        "llama": "LlamaForCausalLM",
        "mistral": "MistralForCausalLM",
        "qwen2": "Qwen2ForCausalLM",
        "qwen3": "Qwen3ForCausalLM",
    },
    "model.",
    _LLAMA_ROLES,
    {
        "megatron": Scheme(
            [
                *_MEGATRON_LLAMA,
                *_under(
                    _MEGATRON_LAYER + "mlp.",
                    _LLAMA_LAYER + "mlp.",
                    ("linear_fc1", "gate_proj up_proj", Fuse((1, 1))),
                    ("linear_fc2", "down_proj"),
                ),
            ],
            pads_vocabulary=True,
        ),
        "llmc": Scheme(
            [
                *_llama_ends("transformer.wte", "transformer.ln_f", "lm_head"),
                *_under(
                    _FLAT_LAYER,
                    _LLAMA_LAYER,
                    ("ln_1", "input_layernorm"),
                    ("attn.c_attn", _LLAMA_QKV, PairRotaryRows(2), Fuse(_QKV)),
                    ("attn.c_proj", "self_attn.o_proj"),
                    ("ln_2", "post_attention_layernorm"),
                    ("mlp.c_fc", "mlp.up_proj"),
                    ("mlp.c_fc2", "mlp.gate_proj"),
                    ("mlp.c_proj", "mlp.down_proj"),
                ),
            ],
            defaults={"rope_theta": 500000.0, "rms_norm_eps": 1e-5},
        ),
        "meta": Scheme(
            [
                *_llama_ends("tok_embeddings", "norm", "output"),
                *_under(
                    "layers.{layer}.",
                    _LLAMA_LAYER,
                    ("attention.wq", "self_attn.q_proj", PairRotaryRows(1)),
                    ("attention.wk", "self_attn.k_proj", PairRotaryRows(1)),
                    ("attention.wv", "self_attn.v_proj"),
                    ("attention.wo", "self_attn.o_proj"),
                    ("feed_forward.w1", "mlp.gate_proj"),
                    ("feed_forward.w2", "mlp.down_proj"),
                    ("feed_forward.w3", "mlp.up_proj"),
                    ("attention_norm", "input_layernorm"),
                    ("ffn_norm", "post_attention_layernorm"),
                ),
            ],
            # torchtitan gives Qwen3 these names too, but does not pair its rotary rows.
            model_types=("llama", "mistral"),
        ),
    },
    _LLAMA_NEEDS,
)

MIXTRAL = Family(
    "mixtral",
    {"mixtral": "MixtralForCausalLM"},
    "model.",
    {**_LLAMA_ROLES, "mlp output": _LLAMA_LAYER + "block_sparse_moe.experts.{expert}.w2"},
    {
        "megatron": Scheme(
            [
                *_MEGATRON_LLAMA,
                Link(_MEGATRON_LAYER + "mlp.router", [_LLAMA_LAYER + "block_sparse_moe.gate"]),
                *_under(
                    _MEGATRON_LAYER + "mlp.experts.local_experts.{expert}.",
                    _LLAMA_LAYER + "block_sparse_moe.experts.{expert}.",
                    ("linear_fc1", "w1 w3", Fuse((1, 1))),
                    ("linear_fc2", "w2"),
                ),
            ],
            pads_vocabulary=True,
        )
    },
    (*_LLAMA_NEEDS, "num_experts_per_tok"),
)

GPT2 = Family(
    "gpt2",
    {"gpt2": "GPT2LMHeadModel"},
    "transformer.",
    {
        "embedding": "transformer.wte",
        "head": "lm_head",
        "positions": "transformer.wpe",
        "fused attention": _FLAT_LAYER + "attn.c_attn",
        "mlp output": _FLAT_LAYER + "mlp.c_proj",
    },
    {
        "megatron": Scheme(
            [
                Link("embedding.word_embeddings", ["transformer.wte"]),
                Link("embedding.position_embeddings", ["transformer.wpe"]),
                Link("decoder.final_layernorm", ["transformer.ln_f"]),
                Link("output_layer", ["lm_head"]),
                *_under(
                    _MEGATRON_LAYER,
                    _FLAT_LAYER,
                    ("input_layernorm", "ln_1"),
                    ("self_attention.linear_proj", "attn.c_proj", _T),
                    ("self_attention.linear_qkv", "attn.c_attn", _T, Inverse(Fuse(_QKV)), _BY_QUERY_GROUP),
                    ("pre_mlp_layernorm", "ln_2"),
                    ("mlp.linear_fc1", "mlp.c_fc", _T),
                    ("mlp.linear_fc2", "mlp.c_proj", _T),
                ),
            ],
            pads_vocabulary=True,
        ),
        "llmc": Scheme(
            [
                *(Link(name, [name]) for name in ("transformer.wte", "transformer.wpe", "transformer.ln_f", "lm_head")),
                *_under(_FLAT_LAYER, _FLAT_LAYER, ("ln_1", "ln_1"), ("ln_2", "ln_2")),
                *_under(
                    _FLAT_LAYER,
                    _FLAT_LAYER,
                    *((n, n, _T) for n in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")),
                ),
            ],
            # nanoGPT has the same names, and the exact GELU since 2023.
            defaults={"activation_function": "gelu_new"},
        ),
    },
    ("num_attention_heads",),
)

FAMILIES = (MIXTRAL, LLAMA, GPT2)
NAMINGS = (OWN, *dict.fromkeys(naming for family in FAMILIES for naming in family.schemes))
SAME_NAMING = {"torch": OWN, "hf-trainer": OWN, "infinitrain": "llmc", "nanogpt": "llmc", "megatron-dist": "megatron"}
