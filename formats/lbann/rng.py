"""The text files of `rng_state/`. A rank's state is its files' bytes, by name with `{}` in place of the rank."""

from __future__ import annotations

import random
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.adapter import Location, Report, Segment, Tensor, bytes_of, faults, limits

from .folders import RNG_FOLDER

State = dict[str, Tensor]

_OF_ALL_RANKS = ("rng_seq_generator", "EL_generator")
_OF_ONE_RANK = r"(rng_[a-z_]*generator)_(\d{1,9})(_t?\d+)?"
_TWISTER_WORDS = 624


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


def files(states: Sequence[State], rank: int, distributed: bool, report: Report) -> dict[str, Segment]:
    """A rank's RNG files. A missing one is copied from rank 0 if ranks share that generator, or else reseeded."""
    saved = states[rank] if rank < len(states) else {}
    found: dict[str, Segment] = {}
    for name, state in {**states[0], **saved}.items():
        if name in _OF_ALL_RANKS and rank and not distributed:
            continue
        if name in saved or name in _OF_ALL_RANKS or "ltfb" in name:
            found[name.format(rank)] = state
        else:
            found[name.format(rank)] = _reseed(state.tobytes(), rank)
            report.add("made up", "RNG states for the ranks that had none, each seeded differently")
    return found


def _reseed(example: bytes, rank: int) -> bytes:
    """A new state in the form of `example`: mt19937's words and position, or minstd_rand's one number."""
    draw, words = random.Random(example + b" %d" % rank), len(example.split())
    if words < _TWISTER_WORDS:
        return b"%d" % draw.randrange(1, (1 << 31) - 1)
    state = [draw.getrandbits(32) for _ in range(_TWISTER_WORDS)] + [_TWISTER_WORDS] * (words - _TWISTER_WORDS)
    return " ".join(map(str, state)).encode()
