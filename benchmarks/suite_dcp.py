"""Merging and resharding a distributed checkpoint, and opening one with very many chunks."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

import llama
import numpy as np
from harness import Case, Peer, ckpttool, measure, python, remove

_TO_TORCH_SAVE = """
import sys
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(*sys.argv[1:])
"""
_READ_METADATA = """
import sys
from torch.distributed.checkpoint import FileSystemReader
FileSystemReader(sys.argv[1]).read_metadata()
"""
_MANY_RANKS = 100


def _many_chunks(folder: Path, chunks: int) -> Path:
    """Small tensors, each cut in a hundred."""
    from safetensors.numpy import save_file

    whole, sharded = folder / "small.safetensors", folder / f"chunks-{chunks}"
    rows = np.random.default_rng(0).normal(size=(_MANY_RANKS, 1024)).astype(np.float32)
    save_file({f"layers.{n}.weight": rows + n for n in range(chunks // _MANY_RANKS)}, whole)
    measure(ckpttool("reshard", whole, sharded, "--to", "dcp", "--dp", _MANY_RANKS, "--no-sync"))
    remove(whole)
    return sharded


def cases(folder: Path, scale: float) -> Iterator[Case]:
    model, sharded, out = llama.write_folder(folder / "model", scale), folder / "dcp", folder / "out"
    measure(ckpttool("reshard", model, sharded, "--to", "dcp", "--dp", 8, "--no-sync"))
    remove(model)
    copy = Peer(["cp", "-r", sharded, out], at_most=1.5)
    accelerate = Path(sys.executable).with_name("accelerate")
    yield Case(
        "DCP from 8 ranks to safetensors",
        ckpttool("convert", sharded, out, "--to", "safetensors", "--no-sync"),
        {
            "cp -r": copy,
            "dcp_to_torch_save": Peer(python(_TO_TORCH_SAVE, sharded, out), faster=5),
            "accelerate merge-weights": Peer([accelerate, "merge-weights", sharded, out], faster=5),
        },
        out,
    )
    yield Case(
        "DCP from 8 ranks to dp 3, tp 2",
        ckpttool("reshard", sharded, out, "--dp", 3, "--tp", 2, "--no-sync"),
        {"cp -r": copy._replace(at_most=None)},
        out,
    )
    remove(sharded)
    for chunks in (10_000, 100_000):
        count = max(round(chunks * min(scale, 1) / _MANY_RANKS), 1) * _MANY_RANKS
        many = _many_chunks(folder, count)
        peers = {"torch, reading only the index": Peer(python(_READ_METADATA, many), at_most=0.5)}
        yield Case(f"inspect DCP with {count:,} chunks", ckpttool("inspect", many), peers)
        remove(many)
