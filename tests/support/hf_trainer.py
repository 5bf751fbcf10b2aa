"""The Trainer's sample checkpoints, and ways to write and judge copies of them."""

import json

import ckpttool

from . import FIXTURES, run

SAMPLES = FIXTURES / "hf-trainer"
LLAMA, LORA, OLMOE, OLD = (
    SAMPLES / name / "checkpoint-5" for name in ("llama-ddp2", "llama-lora", "olmoe-fused-experts", "v4-llama-bin-bf16")
)
RNG_FILES = ("rng_state_0.pth", "rng_state_1.pth")


def write(source, out, *options, status=0):
    result = run("convert", source, out, "--to", "hf-trainer", "--no-sync", *options, status=status)
    return " ".join(result.text.split())


def problems(path):
    return {f.code: f for f in ckpttool.validate(path).findings if f.severity != "note"}


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def removing(*names):
    return lambda folder: [(folder / name).unlink() for name in names]
