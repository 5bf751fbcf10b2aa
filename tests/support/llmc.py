"""Independent readers of llm.c's and InfiniTrain's files, and small models to write them from."""

import json
import re
import struct
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import ckpttool
from ckpttool.adapter import Group, Optimizer, from_numpy

from . import FIXTURES, run

STEP = "checkpoint_step_000003"
LLAMA_RUN = FIXTURES / "infinitrain/llama_dp2_tp2_pp2" / STEP
GPT2_RUN = FIXTURES / "infinitrain/gpt2_tp2_adam" / STEP
SEED_RUN = FIXTURES / "infinitrain/gpt2_seed_bin_sgd" / STEP
LLMC_RUN = FIXTURES / "llmc/gpt2_dp2_zero1"


def records(path):
    """Name to dtype code, shape and bytes."""
    data, found = Path(path).read_bytes(), {}
    magic, version, count = struct.unpack_from("<4sII", data)
    assert (magic, version) == (b"CKPT", 1)
    at = 12
    for _ in range(count):
        (length,) = struct.unpack_from("<I", data, at)
        name, code, axes = struct.unpack_from(f"<{length}sbI", data, at + 4)
        *shape, size = struct.unpack_from(f"<{axes}qQ", data, at + 9 + length)
        at += 17 + length + 8 * axes + size
        found[name.decode()] = code, tuple(shape), data[at - size : at]
    assert at == len(data)
    return found


def write_records(path, found):
    data = struct.pack("<4sII", b"CKPT", 1, len(found))
    for name, (code, shape, body) in found.items():
        data += struct.pack(
            f"<I{len(name)}sbI{len(shape)}qQ", len(name), name.encode(), code, len(shape), *shape, len(body)
        )
        data += body
    Path(path).write_bytes(data)


def array(record):
    return np.frombuffer(record[2], "<f4").reshape(record[1])


def counters(leaf):
    text = (Path(leaf) / "trainer_state.json").read_text()
    return {key: float(value) for key, value in re.findall(r'"([\w ]+)": (inf|[-+.\de]+)', text)}


def saved(step):
    """All that InfiniTrain's loader takes from a step folder."""
    readers = {"trainer_state.json": lambda path: counters(path.parent), "model.bin": Path.read_bytes}
    readers["lr_scheduler.ckpt"] = Path.read_bytes
    files = (path for path in Path(step).rglob("*") if path.is_file())
    return {str(path.relative_to(step)): readers.get(path.name, records)(path) for path in files}


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def words(path):
    return struct.unpack("<256i", Path(path).read_bytes()[:1024])


def set_word(path, index, value):
    data = bytearray(path.read_bytes())
    struct.pack_into("<i", data, 4 * index, value)
    path.write_bytes(data)


def findings(path, *arguments, status):
    """Each finding by its code."""
    return {
        found["code"]: found for found in run("validate", path, "--json", *arguments, status=status).json["findings"]
    }


def _folder(folder, config, shapes):
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def hf_llama(folder, layers=2, width=32, heads=8, key_heads=2, mlp=24, vocabulary=40, **settings):
    keys = width // heads * key_heads
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (width, width)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, width)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (mlp, width)),
        "mlp.down_proj": (width, mlp),
    }
    shapes = {f"model.layers.{n}.{name}.weight": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (vocabulary, width), "model.norm.weight": (width,)}
    if not settings.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (vocabulary, width)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "tie_word_embeddings": False,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": 48,
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-6,
    }
    return _folder(folder, config | settings, shapes)


def hf_gpt2(folder, layers=2, width=16, heads=4, vocabulary=250, **settings):
    matrices = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    layer = {
        **dict.fromkeys(("ln_1", "ln_2"), (width,)),
        **{k: (a * width, b * width) for k, (a, b) in matrices.items()},
    }
    modules = {f"h.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()} | {"ln_f": (width,)}
    shapes = {"transformer.wte.weight": (vocabulary, width), "transformer.wpe.weight": (12, width)}
    for name, shape in modules.items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[-1:]}
    config = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "vocab_size": vocabulary}
    config |= {"n_embd": width, "n_layer": layers, "n_head": heads, "n_positions": 12}
    return _folder(folder, config | settings, shapes)


def with_adam(folder, step=5):
    """A flat file of the model in `folder`, with moments that differ in every element."""
    checkpoint, rng = ckpttool.open(folder), np.random.default_rng(1)
    state = {}
    for name, weight in checkpoint.weights.items():
        mean = rng.normal(0, 0.01, weight.shape).astype(np.float32)
        state[name] = {"exp_avg": from_numpy(mean), "exp_avg_sq": from_numpy(mean * mean + np.float32(1e-6))}
    settings = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
    checkpoint.optimizers = [Optimizer("adam", [Group(list(state), settings)], state, step)]
    checkpoint.trainer.step = step
    path = folder.with_suffix(".safetensors")
    ckpttool.convert(checkpoint, path, with_state=True, sync=False)
    return path
