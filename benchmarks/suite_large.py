"""The core jobs at ten times the size. It needs 45 GB of disk."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import llama
from harness import Case, Peer, ckpttool, measure, remove


def cases(folder: Path, scale: float) -> Iterator[Case]:
    model, out = llama.write_folder(folder / "model", scale * 10), folder / "out"
    copying = {"`cp -r`": Peer(["cp", "-r", model, out])}
    yield Case(
        "22 GB: safetensors to torch",
        ckpttool("convert", model, out, "--to", "torch", "--no-sync"),
        copying,
        out,
    )
    yield Case(
        "22 GB: `reshard --tp 4 --pp 2`",
        ckpttool("reshard", model, out, "--tp", 4, "--pp", 2, "--no-sync"),
        copying,
        out,
    )
    measure(ckpttool("convert", model, folder / "model.pt", "--no-sync"))
    remove(model)
    yield Case("22 GB: `inspect`, torch", ckpttool("inspect", folder / "model.pt"), {}, memory_mib=64)
    command = ckpttool("convert", folder / "model.pt", out, "--to", "safetensors", "--no-sync")
    yield Case("22 GB: torch to safetensors", command, {}, out)
