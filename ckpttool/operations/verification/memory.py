"""Estimating the memory of a resume from metadata alone, to refuse one that cannot fit."""

from __future__ import annotations

import os
from pathlib import Path

import torch

from ...architectures.recognition import dimensions
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.layout import Mesh
from ...errors import RefusedError
from ...text import format_size, parse_size
from .ranks import Ranks
from .trainee import arithmetic_type

_NEW_SLOTS = 2
_RANK_OVERHEAD = 200 << 20
_CGROUP = Path("/sys/fs/cgroup")


def estimate(
    checkpoint: Checkpoint, rows: int, seq_len: int, *, compares: bool, ranks: int, base: Checkpoint | None
) -> int:
    """Bytes for one process that runs `rows` at a time. A comparison keeps one run's state while the next trains.

    `base` is the frozen model under an adapter.
    """
    counts = [weight.numel for weight in checkpoint.weights.values()]
    slots = sum(optimizer.state[name][slot].numel for _, optimizer, name, slot in checkpoint.slots())
    stateless = checkpoint.optimizers and all(optimizer.kind == "sgd" for optimizer in checkpoint.optimizers)
    state = sum(counts) + (slots if stateless else slots or _NEW_SLOTS * sum(counts))
    gradients = sum(counts) * (2 if ranks > 1 else 1)
    sizes = dimensions(base or checkpoint)
    width, heads = sizes.get("hidden_size", 0), sizes.get("num_attention_heads", 0)
    per_layer = 16 * width + 6 * sizes.get("intermediate_size", 4 * width) + 2 * heads * seq_len
    vocabulary = sizes.get("vocabulary_rows", sizes.get("vocab_size", 0))
    activations = rows * seq_len * (sizes.get("num_hidden_layers", 0) * per_layer + 4 * vocabulary)
    elements = state * (2 if compares else 1) + gradients + activations + 3 * max(counts, default=0)
    return (elements + _size(base)) * int(arithmetic_type(checkpoint).itemsize)


def estimate_ranks(checkpoint: Checkpoint, mesh: Mesh, rows: int, seq_len: int, base: Checkpoint | None) -> int:
    """Bytes for all native ranks, and for this process, which holds the plain run's state and receives theirs.

    Each rank builds the whole model before it keeps its share. Data parallelism is taken to save nothing.
    """
    weights = _size(checkpoint) * int(arithmetic_type(checkpoint).itemsize)
    training = estimate(checkpoint, rows, seq_len, compares=False, ranks=mesh.dp, base=base) // (mesh.tp * mesh.pp)
    return mesh.size * (_RANK_OVERHEAD + max(weights, training)) + 3 * (1 + _NEW_SLOTS) * weights


def _size(checkpoint: Checkpoint | None) -> int:
    return sum(weight.numel for weight in checkpoint.weights.values()) if checkpoint else 0


def require_memory(needed: int, limit: int | str | None, ranks: Ranks) -> None:
    free = _free_memory(ranks) if limit is None else parse_size(limit)
    if free is not None and needed > free:
        raise RefusedError(
            f"the resume needs about {format_size(needed)} of memory, and {format_size(free)} is "
            + ("free" if limit is None else "allowed by --memory"),
            remedy="Try a smaller --batch-size or --seq-len, or more --replicas; or use validate.",
        )


def _free_memory(ranks: Ranks) -> int | None:
    if ranks.device.type == "cuda":
        return int(torch.cuda.mem_get_info(ranks.device)[0])
    if ranks.device.type != "cpu":
        return None
    figures = []
    if (available := _read_number(Path("/proc/meminfo"), "MemAvailable:")) is not None:
        figures.append(available * 1024)
    elif hasattr(os, "sysconf"):
        figures.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if limit := _read_number(_CGROUP / "memory.max") or _read_number(_CGROUP / "memory/memory.limit_in_bytes"):
        figures.append(limit - (_read_number(_CGROUP / "memory.stat", "anon") or 0))
    return min(figures) // ranks.on_this_machine if figures else None


def _read_number(path: Path, label: str | None = None) -> int | None:
    """The number in a file of the kernel, or the one after `label`."""
    try:
        words = path.read_text().split()
        return int(words[words.index(label) + 1 if label else 0])
    except (OSError, ValueError, IndexError):
        return None
