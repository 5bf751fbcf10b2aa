"""A Llama-shaped model of random bits, written without torch and in bounded memory."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

WIDTH, MLP, HEADS, KV_HEADS, VOCABULARY, LAYERS = 2048, 5632, 32, 4, 32000, 22
_LAYER_ELEMENTS = WIDTH * (2 * WIDTH + 2 * WIDTH * KV_HEADS // HEADS + 3 * MLP)


def config(scale: float) -> dict[str, object]:
    """At scale 1 the model has 1.1 billion parameters: 2.2 GB in bf16."""
    vocabulary = VOCABULARY if scale >= 0.5 else 2048
    total = scale * (LAYERS * _LAYER_ELEMENTS + 2 * VOCABULARY * WIDTH)
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": MLP,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": max(round((total - 2 * vocabulary * WIDTH) / _LAYER_ELEMENTS), 2),
        "vocab_size": vocabulary,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    }


def shapes(model: dict) -> dict[str, tuple[int, ...]]:
    width, mlp, vocabulary = model["hidden_size"], model["intermediate_size"], model["vocab_size"]
    keys = width * model["num_key_value_heads"] // model["num_attention_heads"]
    layer = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    layers = {
        f"model.layers.{n}.{name}": shape for n in range(model["num_hidden_layers"]) for name, shape in layer.items()
    }
    modules = {
        "model.embed_tokens": (vocabulary, width),
        **layers,
        "model.norm": (width,),
        "lm_head": (vocabulary, width),
    }
    return {f"{name}.weight": shape for name, shape in modules.items()}


def write_folder(folder: Path, scale: float, dtype: str = "BF16") -> Path:
    """A Hugging Face model folder, in BF16 or F32."""
    model = config(scale)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model))
    values = np.random.default_rng(0).normal(0, 0.02, (1 << 22) + 13).astype(np.float32)
    noise = (values if dtype == "F32" else (values.view(np.uint32) >> 16).astype(np.uint16)).view(np.uint8)
    header, size = {}, 0
    for name, shape in shapes(model).items():
        end = size + int(np.prod(shape)) * (4 if dtype == "F32" else 2)
        header[name], size = {"dtype": dtype, "shape": shape, "data_offsets": [size, end]}, end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        while size:
            size -= file.write(noise[:size])
    return folder
