"""A full scan beside `cp` of the same files, and `--quick` beside `inspect`."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from pathlib import Path

import llama
import numpy as np
from harness import Case, Peer, ckpttool

import ckpttool as api
from ckpttool.adapter import Checkpoint, Group, Optimizer, Tensor, TrainerState, concat, dtypes, from_bytes

_STEP = 1000
_STATE_BYTES_PER_WEIGHT_BYTE = 7


def _with_adam_state(scale: float) -> Checkpoint:
    """bf16 weights with fp32 masters and moments, which agree with one another as after real training."""
    random = np.random.default_rng(0)
    master, mean = (random.normal(0, deviation, 1 << 20).astype(np.float32) for deviation in (0.02, 1e-4))
    square = mean * mean + np.float32(1e-8)
    rounded = ((master.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    weight = from_bytes(rounded.tobytes(), dtypes.BFLOAT16)
    slots = {"master": master, "exp_avg": mean, "exp_avg_sq": square}
    patterns = {slot: from_bytes(values.tobytes(), dtypes.FLOAT32) for slot, values in slots.items()}

    def tiled(pattern: Tensor, shape: tuple[int, ...]) -> Tensor:
        return concat([pattern] * -(-prod(shape) // pattern.numel))[: prod(shape)].reshape(*shape)

    config = llama.config(scale / _STATE_BYTES_PER_WEIGHT_BYTE)
    shapes = llama.shapes(config)
    state = {name: {slot: tiled(values, shape) for slot, values in patterns.items()} for name, shape in shapes.items()}
    groups = [Group(list(shapes), {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1})]
    return Checkpoint(
        {name: tiled(weight, shape) for name, shape in shapes.items()},
        optimizers=[Optimizer("adamw", groups, state, _STEP)],
        trainer=TrainerState(step=_STEP),
        config=config,
    )


def cases(folder: Path, scale: float) -> Iterator[Case]:
    copy = folder / "copy"

    def full_scan(title: str, path: Path) -> Case:
        return Case(title, ckpttool("validate", "--strict", path), {"cp": Peer(["cp", "-r", path, copy], 1)}, copy)

    model = llama.write_folder(folder / "model", scale)
    yield full_scan("validate, bf16 weights", model)
    yield Case(
        "validate --quick", ckpttool("validate", "--quick", model), {"inspect": Peer(ckpttool("inspect", model), 1.25)}
    )
    checkpoint = _with_adam_state(scale)
    for title, name in ("with masters and Adam state", "state.safetensors"), ("the same with CRCs", "state.pt"):
        api.convert(checkpoint, folder / name, with_state=True, sync=False)
        yield full_scan(f"validate, {title}", folder / name)
        (folder / name).unlink()
