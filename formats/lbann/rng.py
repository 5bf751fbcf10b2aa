"""The text files of `rng_state/`. A rank's state is its files' bytes, by name with `{}` in place of the rank."""

from __future__ import annotations

import hashlib
import re
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.adapter import Location, Report, Segment, Source, Tensor, bytes_of, faults, limits

from .folders import RNG_FOLDER

State = dict[str, Tensor]

_OF_ALL_RANKS = ("rng_seq_generator", "EL_generator")
_OF_ONE_RANK = r"(rng_[a-z_]*generator)_(\d{1,9})(_t?\d+)?"
_OF_ONE_THREAD = re.compile(r"(rng_[a-z_]*generator_\{\})_(\d+)")
_TWISTER_WORDS = 624
_MADE_UP_BYTES = 11 * _TWISTER_WORDS + 3
"""A state that is made up here has ten digits in every word, which one of LBANN's never has."""
THREADS = "OpenMP threads with RNG files"
"""The key of a checkpoint's details."""


def read(folders: Mapping[int, Location], distributed: bool) -> list[State]:
    """One state for each rank; that of a rank with no files is empty."""
    states: dict[int, State] = defaultdict(dict)
    for rank, folder in folders.items():
        for match, file in (folder / RNG_FOLDER).matches(f"{_OF_ONE_RANK}|{'|'.join(_OF_ALL_RANKS)}"):
            owner = int(match[2]) if match[1] else rank
            if distributed and owner != rank:
                raise faults.RANK_DUPLICATE.error(f"the folder of rank {rank} holds a file of rank {owner}", file=file)
            states[owner][f"{match[1]}_{{}}{match[3] or ''}" if match[1] else match[0]] = bytes_of(file.source())
    count = limits.check(max(states, default=-1) + 1, limits.RANKS, "the number of ranks with RNG files")
    return [states[rank] for rank in range(count)]


def thread_count(states: Sequence[State]) -> int:
    """How many OpenMP threads every rank has files for. A build without OpenMP has none."""
    counts = (sum(name.startswith("rng_generator_{}_") for name in state) for state in states)
    return min(filter(None, counts), default=0)


def without_spare_threads(states: Sequence[State]) -> list[State]:
    """The files that were only added in case a run has more threads are no state of the run."""
    matches = ((_OF_ONE_THREAD.fullmatch(name), data) for state in states[:1] for name, data in state.items())
    spare = {match[2] for match, data in matches if match and data.numel == _MADE_UP_BYTES} - {"0"}
    return [{name: data for name, data in state.items() if name.rpartition("_")[2] not in spare} for state in states]


def missing_files(states: Sequence[State], ranks: int, distributed: bool) -> list[str]:
    """The missing RNG files that LBANN would try to open, judging by those of the other ranks."""
    wanted = dict.fromkeys([*_OF_ALL_RANKS, *(name for state in states for name in state)])
    if len(wanted) == len(_OF_ALL_RANKS):
        wanted["rng_generator_{}_0"] = None
    return [
        name.format(rank)
        for rank, state in enumerate([*states, *({} for _ in range(ranks - len(states)))])
        for name in wanted
        if (name not in state or not state[name].numel) and (distributed or not rank or name not in _OF_ALL_RANKS)
    ]


def is_lbann_state(states: Sequence[Any]) -> bool:
    def known(name: object) -> bool:
        return isinstance(name, str) and (
            name in _OF_ALL_RANKS or bool(re.fullmatch(_OF_ONE_RANK, name.replace("{}", "0")))
        )

    return any(states) and all(isinstance(state, dict) and all(map(known, state)) for state in states)


def files(states: Sequence[State], rank: int, threads: int, distributed: bool, report: Report) -> dict[str, Segment]:
    """A rank's RNG files. A missing one is copied from rank 0 if ranks share that generator, or else reseeded."""
    saved = states[rank] if rank < len(states) else {}
    examples = {**states[0], **saved}
    for name, state in states[0].items():
        if (match := _OF_ONE_THREAD.fullmatch(name)) and match[2] == "0":
            examples = {f"{match[1]}_{thread}": state for thread in range(threads)} | examples
    seed = hashlib.sha256(
        b"".join(states[0][name].tobytes() for name in _OF_ALL_RANKS if name in states[0])
    ).hexdigest()
    found: dict[str, Segment] = {}
    for name, state in examples.items():
        if name in _OF_ALL_RANKS and rank and not distributed:
            continue
        is_common = name in _OF_ALL_RANKS or "ltfb" in name
        if name in saved or (is_common and name in states[0]):
            found[name.format(rank)] = state
        else:
            found[name.format(rank)] = _reseed(state, seed + name.format(0 if is_common else rank))
            report.add("made up", "RNG states for the ranks and threads that had none, each seeded differently")
    return found


def _reseed(example: Tensor, seed: str) -> Segment:
    """A new state of the same generator: mt19937's words and position, or minstd_rand's one number."""
    if example.numel >= _TWISTER_WORDS:
        return bytes_of(_Twister(seed))
    return b"%d" % (int.from_bytes(hashlib.shake_128(seed.encode()).digest(8), "little") % ((1 << 31) - 2) + 1)


class _Twister(Source):
    """Made when it is written, since a rank has hundreds."""

    size = _MADE_UP_BYTES

    def __init__(self, seed: str) -> None:
        self.seed, self.name = seed, "a new RNG state"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        words = struct.unpack(f"<{_TWISTER_WORDS}I", hashlib.shake_128(self.seed.encode()).digest(4 * _TWISTER_WORDS))
        text = (b"%010d " * _TWISTER_WORDS + b"%d") % (*words, _TWISTER_WORDS)
        buffer[:] = text[offset : offset + len(buffer)]
