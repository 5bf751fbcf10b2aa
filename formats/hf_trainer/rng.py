"""The generators' states of each process: Python's, numpy's, torch's, and those of the devices."""

from __future__ import annotations

import hashlib
import random
import struct
from typing import Any

from ckpttool.adapter import Checkpoint, Report, Tensor, from_bytes, pluralize, shorten

_HOST = ("python", "numpy", "cpu")
_TWISTER_WORDS = 624
_DEVICES_PER_NODE = 8


def is_trainer_rng(tree: object) -> bool:
    return isinstance(tree, dict) and all(key in tree for key in _HOST) and isinstance(tree["cpu"], Tensor)


def file_names(processes: int) -> list[str]:
    return [f"rng_state_{rank}.pth" for rank in range(processes)] if processes > 1 else ["rng_state.pth"]


def host_state_from_seed(seed: int) -> dict[str, Any]:
    """The host's states after `random.seed`, `numpy.random.seed` and `torch.manual_seed` with a 32-bit seed."""
    words = [seed]
    for index in range(1, _TWISTER_WORDS):
        words.append((1812433253 * (words[-1] ^ words[-1] >> 30) + index) & 0xFFFFFFFF)
    # The seed, words left, a seeded flag, the next word, the words, and no cached normal deviates.
    cpu = struct.pack(f"<QiiQ{_TWISTER_WORDS}Q40x", seed, 1, 1, 0, *words)
    return {
        "python": random.Random(seed).getstate(),
        "numpy": ("MT19937", words, _TWISTER_WORDS, 0, 0.0),
        "cpu": from_bytes(cpu),
    }


def states_for(checkpoint: Checkpoint, count: int, report: Report) -> list[dict[str, Any]]:
    """A state for each of `count` processes. With a new count, no two of them draw the same numbers."""
    old = [tree if is_trainer_rng(tree) else None for tree in checkpoint.trainer.rng]
    known = [tree for tree in old if tree]
    if len(known) == len(old) == count:
        return known
    if checkpoint.trainer.rng and not known:
        report.add("dropped", "RNG state, which is another framework's and cannot be converted")
    elif len(old) > count:
        report.add("dropped", f"the RNG state of {pluralize(len(old) - count, 'rank')} that the new run does not have")
    origin = hashlib.sha256(known[0]["cpu"].tobytes() if known else b"").hexdigest()
    first_seed = int(hashlib.sha256(f"{origin} {checkpoint.trainer.step}".encode()).hexdigest()[:8], 16)
    states, new, streams = [], [], set()
    for rank in range(count):
        tree = old[rank] if rank < len(old) else None
        stream = tree["cpu"].tobytes() if tree else None
        if tree and (len(old) == count or stream not in streams):
            streams.add(stream)
            states.append({key: v if key in _HOST else _for_devices(key, v, count) for key, v in tree.items()})
        else:
            states.append(_new_state((first_seed + rank) % 2**32, tree or (known[0] if known else {}), count, report))
            new.append(rank)
    if new:
        report.add("made up", f"RNG state for rank {shorten(new, 6)}, each seeded differently")
    if len(old) != count or new:
        report.add("note", "random numbers, such as dropout masks, will not be those of the uninterrupted run")
    return states


def _new_state(seed: int, like: dict[str, Any], count: int, report: Report) -> dict[str, Any]:
    state = host_state_from_seed(seed)
    for key, value in like.items():
        if key in _HOST:
            continue
        samples = value if isinstance(value, list) else [value]
        if key == "cuda" and all(isinstance(sample, Tensor) and sample.nbytes == 16 for sample in samples):
            philox = [from_bytes(struct.pack("<Qq", seed, 0)) for _ in samples]
            state[key] = _for_devices(key, philox, count)
        else:
            state[key] = _for_devices(key, value, count)
            report.add("assumed", f"new ranks reuse the saved {key} RNG state, whose layout is the device's own")
    return state


def _for_devices(key: str, value: Any, count: int) -> Any:
    """A single process stores its own device's RNG state. With several, each stores a list for all devices."""
    states = value if isinstance(value, list) else [value]
    if key == "xla" or not states:
        return value
    if count == 1:
        return states[0]
    return [states[index % len(states)] for index in range(max(len(states), min(count, _DEVICES_PER_NODE)))]
