"""Checkpoints of any size, made without torch."""

import numpy as np

import ckpttool
from ckpttool.adapter import Checkpoint, Group, Optimizer, TrainerState, from_numpy


def llama(width=64, layers=2, seed=0, with_optimizer=False):
    """About 46 * width**2 bytes a layer."""
    rng = np.random.default_rng(seed)
    layer = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (width // 2, width),
        "self_attn.v_proj": (width // 2, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (3 * width - 8, width),
        "mlp.up_proj": (3 * width - 8, width),
        "mlp.down_proj": (width, 3 * width - 8),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {
        "model.embed_tokens": (101, width),
        **{f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()},
        "model.norm": (width,),
        "lm_head": (101, width),
    }
    arrays = {f"{name}.weight": rng.random(shape, np.float32) - 0.5 for name, shape in shapes.items()}
    config = {"model_type": "llama", "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 101}
    config |= {
        "rope_theta": 500000.0,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 16,
        "tie_word_embeddings": False,
    }
    checkpoint = Checkpoint({name: from_numpy(array) for name, array in arrays.items()}, config=config)
    if with_optimizer:
        state = {n: {"exp_avg": from_numpy(a * 0.1), "exp_avg_sq": from_numpy(a * a)} for n, a in arrays.items()}
        settings = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
        checkpoint.optimizers = [Optimizer("adam", [Group(list(arrays), settings)], state, step=3)]
        checkpoint.trainer = TrainerState(step=3, samples=12, batch_size=4, learning_rate=1e-3)
    return checkpoint


def written(path, to=None, **sizes):
    ckpttool.convert(llama(**sizes), path, to=to, sync=False)
    return path


def files_of(path):
    """Every file's bytes by relative name."""
    return {str(p.relative_to(path)): p.read_bytes() for p in [path, *path.rglob("*")] if p.is_file()}
