"""Naming the entries of optimizer files, which have an index each and, under ZeRO, are flat pieces."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from ckpttool.adapter import Tensor, concat, faults, item

from ..llmc.transformer import Shape
from .order import Build, Stage
from .rank_files import RankFiles
from .sharding import zero_pieces

SLOTS = {"exp_avg": "m", "exp_avg_sq": "v"}
STEP_KEY = "adam.t"
SETTINGS = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}

Entries = dict[str, dict[str, Tensor]]
"""Slots by index or name."""


class AdamFile(NamedTuple):
    path: object
    step: int
    entries: Entries

    @property
    def is_named(self) -> bool:
        return "0" not in self.entries

    @property
    def is_flat(self) -> bool:
        return all(slots["exp_avg"].ndim == 1 for slots in self.entries.values())

    def in_order(self, expected: Sequence[tuple[str, Shape]]) -> list[dict[str, Tensor]]:
        """The entries, once their number and shapes have confirmed the `expected` names."""
        remedy = "The file is from another rank or run. With ZeRO and a pipeline, check --assume vpp=N."
        if len(self.entries) != len(expected):
            message = f"it has moments for {len(self.entries)} parameters, but its rank trains {len(expected)}"
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=self.path, remedy=remedy)
        found = []
        for index, (name, shape) in enumerate(expected):
            key = name if self.is_named else str(index)
            slots = self.entries.get(key)
            if slots is None or slots["exp_avg"].shape != shape:
                what = "is missing" if slots is None else f"has shape {list(slots['exp_avg'].shape)}"
                message = f"adam.m.{key} {what}, but its parameter's shape here is {list(shape)}"
                raise faults.SHARDS_DO_NOT_TILE.error(message, file=self.path, tensor=name, remedy=remedy)
            found.append(slots)
        return found


def load(worker: RankFiles) -> AdamFile:
    path, tensors = worker.optimizer_path, worker.optimizer.tensors if worker.optimizer else {}
    count = tensors.get(STEP_KEY)
    if count is None or count.numel != 1 or count.dtype.kind not in ("int", "uint") or (step := item(count)) < 0:
        raise faults.MALFORMED.error(f"expected Adam's step count as {STEP_KEY}, found {count}", file=path)
    entries: Entries = {}
    slots = {letter: slot for slot, letter in SLOTS.items()}
    for key, tensor in tensors.items():
        if match := re.fullmatch(r"adam\.([mv])\.(?:module\.)?(.+)", key):
            entries.setdefault(match[2], {})[slots[match[1]]] = tensor
        elif key != STEP_KEY:
            raise faults.MALFORMED.error("it is no part of Adam's state", file=path, tensor=key)
    for key, entry in entries.items():
        if len(entry) != len(SLOTS) or entry["exp_avg"].shape != entry["exp_avg_sq"].shape:
            raise faults.MALFORMED.error(f"adam.m.{key} and adam.v.{key} are not both there, with one shape", file=path)
        entries[key] = {slot: entry[slot] for slot in SLOTS}
    return AdamFile(path, step, entries)


def ran_on_cpu(file: AdamFile, stage: Stage, is_early: bool) -> bool:
    """On a CPU, GPT-2's head has no entry of its own."""
    return stage.model.is_gpt2 and len(file.entries) == len(stage.parameters(Build(is_early, on_cpu=True)))


def rank_slots(file: AdamFile, stage: Stage, build: Build, shapes: Mapping[str, Shape]) -> Entries:
    """One rank's slots by local name."""
    names = stage.parameters(build)
    return dict(zip(names, file.in_order([(name, shapes[name]) for name in names]), strict=True))


def join_zero_slots(files: Sequence[AdamFile], stage: Stage, build: Build, shapes: Mapping[str, Shape]) -> Entries:
    """Join the pieces of one ZeRO group's ranks into slots by local name."""
    sizes = {name: prod(shape) for name, shape in shapes.items()}
    parts: dict[str, list[dict[str, Tensor]]] = {}
    for file, pieces in zip(files, zero_pieces(stage.buffers(build), sizes, len(files)), strict=True):
        entries = file.in_order([(name, (stop - start,)) for name, start, stop in pieces])
        for piece, slots in zip(pieces, entries, strict=True):
            parts.setdefault(piece.name, []).append(slots)
    return {
        name: {slot: concat([slots[slot] for slots in found]).reshape(*shapes[name]) for slot in SLOTS}
        for name, found in parts.items()
    }
