"""A Trainer checkpoint with Adam's moments, between its plain and sharded FSDP forms."""

from __future__ import annotations

import json
from collections.abc import Iterator
from copy import copy
from pathlib import Path

import llama
from harness import Case, Peer, ckpttool, measure

import ckpttool as api
from ckpttool.adapter import Layout, Report, WriteRequest, stream
from ckpttool.architectures.order import decay_groups
from ckpttool.formats.torch.container import save


def write_checkpoint(folder: Path, scale: float) -> Path:
    """Each moment repeats the bytes of its weight, which is all the same to a copy."""
    weights = api.open(llama.write_folder(folder, scale / 3)).weights
    groups = decay_groups(llama.shapes(llama.config(scale / 3)))
    indices = {name: index for index, name in enumerate(name for group in groups for name in group)}
    settings = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
    # A tensor that comes twice is stored once, so each slot is a view of its own.
    state = {
        index: {"step": 5, "exp_avg": copy(weights[name]), "exp_avg_sq": copy(weights[name])}
        for name, index in indices.items()
    }
    tree = {"state": state, "param_groups": [{**settings, "params": [indices[n] for n in group]} for group in groups]}
    with (folder / "optimizer.pt").open("wb") as file:
        file.writelines(stream(save(tree, WriteRequest("optimizer.pt", Layout(), True, Report(), {}))))
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 5, "train_batch_size": 8}))
    return folder


def cases(folder: Path, scale: float) -> Iterator[Case]:
    plain, sharded, out = write_checkpoint(folder / "plain", scale), folder / "sharded", folder / "out"
    measure(ckpttool("reshard", plain, sharded, "--dp", 8, "--fsdp", "sharded", "--no-sync"))
    yield Case(
        "Trainer to sharded FSDP on 8 ranks",
        ckpttool("reshard", plain, out, "--dp", 8, "--fsdp", "sharded", "--no-sync"),
        {"cp -r": Peer(["cp", "-r", plain, out], at_most=1.5)},
        out,
    )
    yield Case(
        "sharded FSDP on 8 ranks to Trainer",
        ckpttool("convert", sharded, out, "--to", "hf-trainer", "--no-sync"),
        {"cp -r": Peer(["cp", "-r", sharded, out], at_most=1.5)},
        out,
    )
