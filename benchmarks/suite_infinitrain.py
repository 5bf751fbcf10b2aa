"""Resharding InfiniTrain's and llm.c's training state, against copying it."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import Case, Peer, ckpttool, remove

_GPT2_WIDTH, _GPT2_ROWS, _GPT2_POSITIONS = 768, 50304, 1024


def _write(path: Path, header: dict[int, int], size: int) -> None:
    words = np.zeros(256, "<i4")
    words[list(header)] = list(header.values())
    noise = np.abs(np.random.default_rng(0).normal(0, 0.02, (1 << 22) + 13)).astype("<f4").view(np.uint8)
    with path.open("wb") as file:
        file.write(words.tobytes())
        while size:
            size -= file.write(noise[:size])


def _llmc_save(folder: Path, scale: float) -> Path:
    """At scale 1, GPT-2's 124M parameters in fp32 with master weights, under ZeRO-1 on four ranks: 2 GB."""
    layers, rows = max(round(12 * scale), 2), _GPT2_ROWS if scale >= 0.5 else 2048
    count = _GPT2_WIDTH * (rows + _GPT2_POSITIONS + layers * (12 * _GPT2_WIDTH + 13) + 2)
    folder.mkdir()
    model = (20240326, 3, _GPT2_POSITIONS, rows, layers, 12, _GPT2_WIDTH, rows)
    _write(folder / "model_00000100.bin", dict(enumerate(model)), 4 * count)
    for rank in range(4):
        header = {0: 20240527, 1: 1, 2: 4, 3: rank, 4: 1, 10: 100, 32: 200}
        _write(folder / f"state_00000100_{rank:05d}.bin", header, 3 * count)
    (folder / "DONE_00000100").touch()
    return folder


def cases(folder: Path, scale: float) -> Iterator[Case]:
    out = folder / "out"

    def case(title: str, source: Path, *layout: object) -> Case:
        ours = ckpttool("reshard", source, out, *layout, "--no-sync")
        return Case(title, ours, {"cp -r": Peer(["cp", "-r", source, out], at_most=1.5)}, out)

    save, step = _llmc_save(folder / "llmc", scale), folder / "step"
    yield case("llm.c ZeRO-1, 4 to 8 ranks", save, "--dp", 8)
    prepare = ckpttool("reshard", save, step, "--to", "infinitrain", "--dp", 1, "--tp", 2, "--pp", 2, "--no-sync")
    subprocess.run([*map(str, prepare), "--assume=adam_beta2=0.999"], check=True, capture_output=True)
    remove(save)
    yield case("InfiniTrain with Adam, TP 2 x PP 2 to TP 4", step, "--tp", 4, "--pp", 1, "--assume", "grad_accum=2")
