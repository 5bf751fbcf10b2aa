"""Small Megatron checkpoints for tests, and ways to alter them, all without torch."""

import json

import numpy as np

import ckpttool
from ckpttool.adapter import from_numpy, stream
from ckpttool.formats.safetensors import container as safetensors

from . import FIXTURES
from .torch_files import edit_tree

LLAMA = FIXTURES / "megatron" / "llama_legacy_distopt_tp2_dp2"
MOE = FIXTURES / "megatron" / "moe_dist_ep2"
TRUE_SIZE = {"assume": {"vocab_size": 64}}


def llama_config(**changes):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 12,
        "intermediate_size": 20,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "vocab_size": 250,
        "max_position_embeddings": 32,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000.0,
        "tie_word_embeddings": False,
        **changes,
    }


def llama_weights(config):
    """Every element has a value of its own."""
    width, mlp, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    layer = {
        **{f"self_attn.{n}_proj": (rows, width) for n, rows in (("q", queries), ("k", keys), ("v", keys))},
        "self_attn.o_proj": (width, queries),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (mlp, width)),
        "mlp.down_proj": (width, mlp),
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,)),
    }
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (config["vocab_size"], width)}
    shapes |= {f"model.layers.{n}.{name}": s for n in range(config["num_hidden_layers"]) for name, s in layer.items()}
    weights, start = {}, 1
    for name, shape in shapes.items():
        count = int(np.prod(shape))
        weights[f"{name}.weight"] = (np.arange(start, start + count, dtype=np.float32) / 65536).reshape(shape)
        start += count
    return weights


def _write_safetensors(path, arrays):
    path.write_bytes(b"".join(stream(safetensors.save({name: from_numpy(a) for name, a in arrays.items()}))))


def hf_folder(folder, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(llama_config(**changes)))
    _write_safetensors(folder / "model.safetensors", llama_weights(llama_config(**changes)))
    return folder


def imported(folder, layout, **changes):
    """A Llama with Adam's moments, which are -w and 4w², written for Megatron."""
    config, arrays = llama_config(**changes), {}
    for name, weight in llama_weights(config).items():
        arrays |= {f"model/{name}": weight, f"optim/{name}/exp_avg": -weight, f"optim/{name}/exp_avg_sq": 4 * weight**2}
    _write_safetensors(flat := folder.with_suffix(".safetensors"), arrays)
    settings = {"learning_rate": 0.001, "betas": (0.9, 0.999), "adam_epsilon": 1e-8, "weight_decay": 0}
    ckpttool.reshard(flat, folder, config=config, assume={**settings, "step": 0}, **{"to": "megatron", **layout})
    return folder


def rank_file(run, rank="mp_rank_00", name="model_optim_rng.pt"):
    return next(path for path in run.glob(f"*/{rank}/{name}"))


def edit_all(run, change):
    for path in [*run.glob("*/*/model_optim_rng.pt"), *run.glob("*/common.pt")]:
        edit_tree(path, change)


def set_args(run, **args):
    edit_all(run, lambda tree: tree["args"].state.update(args))
