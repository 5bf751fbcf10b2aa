"""Resharding a Megatron checkpoint with its optimizer state."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Iterator
from math import prod
from pathlib import Path

import llama
import numpy as np
from harness import Case, Peer, ckpttool

_SLOTS = ("master", "exp_avg", "exp_avg_sq")
_LAYERS = 4
_FACTS = "step=100 learning_rate=1e-4 weight_decay=0 adam_beta1=0.9 adam_beta2=0.95 adam_epsilon=1e-8"


def _write_flat(path: Path, model: dict) -> None:
    """bf16 weights with fp32 masters and moments, all of random bits, in the flat form."""
    header, size = {}, 0
    for name, shape in llama.shapes(model).items():
        for key, dtype in ((f"model/{name}", "BF16"), *((f"optim/{name}/{slot}", "F32") for slot in _SLOTS)):
            end = size + prod(shape) * (2 if dtype == "BF16" else 4)
            header[key], size = {"dtype": dtype, "shape": shape, "data_offsets": [size, end]}, end
    text = json.dumps(header).encode()
    noise = np.random.default_rng(0).random(1 << 22, np.float32).view(np.uint8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        while size:
            size -= file.write(noise[:size])


def cases(folder: Path, scale: float) -> Iterator[Case]:
    """At scale 1 the model has 185 million parameters, which with Adam's state are 2.6 GB."""
    eighths = max(round(8 * scale**0.5), 1)
    model = llama.config(0) | {
        "num_hidden_layers": _LAYERS,
        "hidden_size": llama.WIDTH * eighths // 8,
        "intermediate_size": llama.MLP * eighths // 8,
    }
    flat, config, out = folder / "flat.safetensors", folder / "config.json", folder / "out"
    _write_flat(flat, model)
    config.write_text(json.dumps(model))
    sources = {form: folder / form for form in ("megatron", "megatron-dist")}
    for form, source in sources.items():
        command = ckpttool("reshard", flat, source, "--to", form, "--tp", 2, "--pp", 2, "--config", config, "--no-sync")
        subprocess.run(
            [*map(str, command), *(f"--assume={fact}" for fact in _FACTS.split())], check=True, capture_output=True
        )
    flat.unlink()
    for form, source in sources.items():
        size = sum(path.stat().st_size for path in source.rglob("*")) / 1e9
        yield Case(
            f"{form} TP 2 x PP 2 to megatron TP 4, with optimizer state, {size:.1f} GB",
            ckpttool("reshard", source, out, "--to", "megatron", "--tp", 4, "--pp", 1, "--no-sync"),
            {"cp -r": Peer(["cp", "-r", source, out], at_most=1.5)},
            out,
        )
