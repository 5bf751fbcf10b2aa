"""Exporting and resharding ZeRO checkpoints that real DeepSpeed wrote from 4 ranks, beside DeepSpeed's own scripts."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import Case, Peer, ckpttool, measure, remove

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
from ranks import Call, run_ranks

STAGES = (2, 3)
MANY_RANKS = 256


def sizes(scale: float) -> dict[str, int]:
    """At scale 1 this is GPT-2 small: 124 million parameters, or 1.5 to 1.7 GB with Adam's state."""
    return {"n_layer": max(round(12 * scale), 1), "vocab_size": max(round(50257 * scale), 256)}


def cases(folder: Path, scale: float) -> Iterator[Case]:
    os.environ["DS_ACCELERATOR"] = "cpu"
    out, many = folder / "out", folder / "many"
    saves = [Call("save", 4, folder / f"zero{stage}", stage, sizes(scale)) for stage in STAGES]
    run_ranks(Path(__file__).with_name("deepspeed_run.py"), *saves)

    def export(source: Path) -> list[object]:
        return [*ckpttool("convert", source, out, "--to", "safetensors", "--dtype", "fp32", "--no-sync")]

    def reshard(source: Path, ranks: int, destination: Path = out) -> list[object]:
        return [*ckpttool("reshard", source, destination, "--dp", ranks, "--no-sync")]

    for stage in STAGES:
        source = folder / f"zero{stage}"
        to_fp32 = [sys.executable, "-m", "deepspeed.utils.zero_to_fp32", source, out]
        yield Case(f"ZeRO-{stage} to fp32 weights", export(source), {"zero_to_fp32": Peer(to_fp32, faster=8)}, out)
        folders = ["--input_folder", source / "global_step1", "--output_folder", out / "global_step1"]
        peers = {
            "ds_to_universal": Peer(
                [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *folders], faster=12
            ),
            "cp -r": Peer(["cp", "-r", source, out], at_most=2),
        }
        yield Case(f"ZeRO-{stage}, 4 to 3 ranks", reshard(source, 3), peers, out)
        yield Case(f"ZeRO-{stage}, 4 to {MANY_RANKS} ranks", reshard(source, MANY_RANKS), {}, out)
        measure(reshard(source, MANY_RANKS, many))
        remove(source)
        yield Case(f"ZeRO-{stage}, {MANY_RANKS} to 3 ranks", reshard(many, 3), {}, out)
        yield Case(f"ZeRO-{stage}, {MANY_RANKS} ranks to fp32 weights", export(many), {}, out)
        remove(many)
