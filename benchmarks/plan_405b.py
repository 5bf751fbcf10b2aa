"""Open and plan a 405B-parameter checkpoint with Adam state from 1,024 ranks, on synthetic metadata.

Every tensor is cut 1,024 ways, as FSDP and ZeRO-3 cut it, and goes to TP 8 x PP 16. Nothing is read or written.
"""

from __future__ import annotations

import argparse
import gc
import resource
import time
from math import prod

import llama

from ckpttool import registry
from ckpttool.adapter import (
    Checkpoint,
    Group,
    Layout,
    Optimizer,
    Report,
    Source,
    Tensor,
    WriteRequest,
    concat,
    dtypes,
    stored,
)
from ckpttool.engine.crc import Crc32
from ckpttool.engine.jobs import Job
from ckpttool.engine.runner import Resources, plan_tasks

MODEL = {
    "model_type": "llama",
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "num_hidden_layers": 126,
    "vocab_size": 128256,
}


class RankFile(Source):
    def __init__(self, rank: int) -> None:
        self.name, self.size, self.used = f"rank {rank}", 1 << 50, 0

    def read_into(self, offset: int, buffer: memoryview) -> None:
        raise AssertionError("planning reads nothing")

    def next(self, dtype: dtypes.DType, count: int) -> Tensor:
        self.used += count * dtype.itemsize
        return stored(self, self.used - count * dtype.itemsize, dtype, [count])


def described(ranks: int, layers: int) -> Checkpoint:
    files = [RankFile(rank) for rank in range(ranks)]

    def sharded(dtype: dtypes.DType, shape: tuple[int, ...]) -> Tensor:
        share = -(-prod(shape) // ranks)
        return concat([file.next(dtype, share) for file in files]).narrow(0, 0, prod(shape)).reshape(*shape)

    config = {**MODEL, "num_hidden_layers": layers}
    shapes = llama.shapes(config)
    slots = {
        name: {slot: sharded(dtypes.FLOAT32, shape) for slot in ("master", "exp_avg", "exp_avg_sq")}
        for name, shape in shapes.items()
    }
    weights = {name: sharded(dtypes.BFLOAT16, shape) for name, shape in shapes.items()}
    return Checkpoint(weights, optimizers=[Optimizer("adamw", [Group(list(shapes), {})], slots)], config=config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=126)
    options = parser.parse_args()
    gc.set_threshold(100_000)

    def lap(what: str) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"{what}: {time.process_time():.1f} CPU seconds so far, peak {peak:,} MiB", flush=True)

    checkpoint = described(options.ranks, options.layers)
    lap(f"opened {len(checkpoint.tensors()):,} tensors in {len(checkpoint.tensors()) * options.ranks:,} pieces")
    layout = Layout(tp=8, pp=min(16, options.layers))
    files = registry.get("ranks").lay_out(checkpoint, WriteRequest("out", layout, True, Report(), {}))
    lap(f"laid out {len(files)} files of {sum(file.size for file in files) / 1e12:.2f} TB")
    jobs = [Job(Crc32(), [segment]) for file in files for segment in file.segments if isinstance(segment, Tensor)]
    lap(f"planned {len(plan_tasks(jobs, Resources())):,} tasks")


if __name__ == "__main__":
    main()
