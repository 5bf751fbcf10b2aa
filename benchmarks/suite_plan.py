"""Opening a 405B-parameter ZeRO-3 checkpoint with Adam state, and planning another layout for it.

The rank files are sparse: their structure is real, and their tensors are holes. The write stops after its first tasks.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import llama
from harness import Case, ckpttool, measure, remove

import ckpttool as api
from ckpttool.adapter import (
    Checkpoint,
    Crc32Of,
    Group,
    Layout,
    Optimizer,
    Report,
    TrainerState,
    WriteRequest,
    dtypes,
    zeros,
)
from ckpttool.cli import main
from ckpttool.formats.deepspeed import DeepSpeed

MODEL = llama.config(1) | {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LAYERS, OPEN_FILES, BYTES_TO_COPY = 126, 128, 1 << 30


def write_sparse(folder: Path, ranks: int, layers: int) -> None:
    config = {**MODEL, "num_hidden_layers": layers}
    shapes = llama.shapes(config)
    slots = {
        name: {slot: zeros(dtypes.FLOAT32, shape) for slot in ("master", "exp_avg", "exp_avg_sq")}
        for name, shape in shapes.items()
    }
    settings = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
    checkpoint = Checkpoint(
        {name: zeros(dtypes.BFLOAT16, shape) for name, shape in shapes.items()},
        optimizers=[Optimizer("adamw", [Group(list(shapes), settings)], slots, step=100)],
        trainer=TrainerState(step=100),
        config=config,
    )
    request = WriteRequest(folder.name, Layout(dp=ranks, zero=3), True, Report(), {})
    for number, described in enumerate(DeepSpeed().lay_out(checkpoint, request)):
        (folder / described.path).parent.mkdir(parents=True, exist_ok=True)
        with (folder / described.path).open("wb") as file:
            for offset, segment in described.with_offsets():
                file.seek(offset)
                if isinstance(segment, Crc32Of):
                    # Ranks with equal checksums would be refused as copies of one another.
                    file.write(struct.pack("<I", number))
                elif isinstance(segment, bytes):
                    file.write(segment)
                elif not segment.ndim:
                    file.write(segment.tobytes())


def start_writing() -> None:
    """The command line as it is, but with no disk reserved, until the first bytes have been copied."""

    def stop_soon(done: int, total: int) -> None:
        if done >= min(BYTES_TO_COPY, total // 4):
            raise SystemExit

    reshard = api.reshard
    with (
        mock.patch("ckpttool.engine.commit.Staging._require_space"),
        mock.patch("ckpttool.engine.local._reserve"),
        mock.patch("ckpttool.reshard", lambda **arguments: reshard(**{**arguments, "progress": stop_soon})),
    ):
        main()


def cases(folder: Path, scale: float) -> Iterator[Case]:
    layers, out = max(round(LAYERS * min(scale, 1)), 2), folder / "out"
    limited = ["sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh"]
    for ranks in (256, 1024):
        source = folder / f"zero3-{ranks}"
        measure([sys.executable, __file__, "make", source, ranks, layers])
        title = f"405B, ZeRO-3 from {ranks:,} ranks"
        yield Case(f"{title}: `inspect`", [*limited, *ckpttool("inspect", source)], {})
        layout = ("--to", "ranks", "--dp", 1, "--tp", 8, "--pp", min(16, layers), "--no-sync")
        command = [*limited, sys.executable, __file__, "reshard", source, out, *layout]
        yield Case(f"{title}: plan TP 8 x PP 16, and copy the first GiB", command, {}, out)
        remove(source)


if __name__ == "__main__":
    if sys.argv[1] == "make":
        write_sparse(Path(sys.argv[2]), *map(int, sys.argv[3:]))
    else:
        start_writing()
