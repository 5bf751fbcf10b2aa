"""A small, sound training state that tests damage in one way at a time."""

import json

import numpy as np

import ckpttool
from ckpttool.adapter import Checkpoint, Format, Group, Layout, Optimizer, TrainerState, dtypes, from_bytes, from_numpy
from ckpttool.engine.location import locate
from ckpttool.engine.resources import Resources
from ckpttool.operations.opening import Opened
from ckpttool.operations.validation import findings_of

from . import FIXTURES, writable_copy

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 12,
    "intermediate_size": 20,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "vocab_size": 50,
    "tie_word_embeddings": False,
}
_LAYER = {
    "self_attn.q_proj": (12, 12),
    "self_attn.k_proj": (4, 12),
    "self_attn.v_proj": (4, 12),
    "self_attn.o_proj": (12, 12),
    "mlp.gate_proj": (20, 12),
    "mlp.up_proj": (20, 12),
    "mlp.down_proj": (12, 20),
    "input_layernorm": (12,),
    "post_attention_layernorm": (12,),
}
SHAPES = {
    "model.embed_tokens.weight": (50, 12),
    **{f"model.layers.{n}.{name}.weight": shape for n in range(3) for name, shape in _LAYER.items()},
    "model.norm.weight": (12,),
    "lm_head.weight": (50, 12),
}
UP, GATE = "model.layers.1.mlp.up_proj.weight", "model.layers.1.mlp.gate_proj.weight"
RANDOM = np.random.default_rng(0).normal(size=(300, 210)).astype(np.float32)


class Framework(Format):
    """Unlike a container's, its step has one meaning."""

    name = "framework"


class Container(Format):
    name = "container"
    is_container = True


def bfloat16(values, offset=0x8000):
    """Rounded to nearest; the offsets 0 and 0xFFFF round towards and away from zero."""
    bits = ((values.astype(np.float32).view(np.uint32) + offset) >> 16).astype(np.uint16)
    return from_bytes(bits.tobytes(), dtypes.BFLOAT16, values.shape)


def moments(gradients, betas=(0.9, 0.999)):
    mean = square = np.zeros_like(gradients[0])
    for gradient in gradients:
        mean, square = betas[0] * mean + (1 - betas[0]) * gradient, betas[1] * square + (1 - betas[1]) * gradient**2
    return {"exp_avg": from_numpy(mean), "exp_avg_sq": from_numpy(square)}


def sound(step=7):
    """A bf16 Llama with masters, AdamW and a scheduler, from two ranks."""
    random = np.random.default_rng(step)
    weights, state = {}, {}
    for name, shape in SHAPES.items():
        master = random.normal(0, 0.02, shape).astype(np.float32)
        gradients = (random.normal(size=(7, *shape)) * 10 ** random.uniform(-4, 0, shape)).astype(np.float32)
        weights[name] = bfloat16(master)
        state[name] = {"step": from_numpy(np.float32(step)), "master": from_numpy(master), **moments(gradients)}
    settings = {"lr": 3e-4, "initial_lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
    scheduler = {"last_epoch": step, "base_lrs": [1e-3], "_last_lr": [3e-4]}
    return Checkpoint(
        weights,
        optimizers=[Optimizer("adamw", [Group(list(SHAPES), settings)], state, step)],
        trainer=TrainerState(step, samples=step * 8, batch_size=8, loss=2.5, scheduler=scheduler, rng=[[1], [2]]),
        layout=Layout(dp=2),
        config=dict(CONFIG),
    )


def weights_only(checkpoint):
    return Checkpoint(checkpoint.weights, config=checkpoint.config)


def altered(tensor, index, value):
    values = tensor.numpy().copy()
    values.reshape(-1)[index] = value
    return from_numpy(values)


def findings(checkpoint, adapter=Framework, name="in-memory", **resources):
    opened = Opened(checkpoint, adapter(), locate(FIXTURES / "absent" / name))
    return list(findings_of(opened, Resources(**resources)))


def codes(checkpoint, *arguments, **keywords):
    return {finding.code for finding in findings(checkpoint, *arguments, **keywords)}


def written(checkpoint, path):
    ckpttool.convert(checkpoint, path, with_state=True, sync=False)
    return path


def poison(file):
    """Put NaN in the last tensor of a safetensors file."""
    file.write_bytes(file.read_bytes()[:-4] + b"\xff" * 4)


def edit_json(file, **changes):
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def trainer_run(folder, *steps, best=None):
    """A Trainer's run folder of model-only saves, made from a real one."""
    for step in steps:
        save = writable_copy(FIXTURES / "hf-trainer/llama-ddp2/checkpoint-5", folder / f"checkpoint-{step}")
        for name in "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "rng_state_1.pth":
            (save / name).unlink()
        edit_json(
            save / "trainer_state.json",
            global_step=step,
            max_steps=10**6,
            log_history=[{"step": step, "loss": 1 + step / 1000}],
            best_model_checkpoint=best and f"elsewhere/checkpoint-{best}",
        )
    return folder
