"""Checkpoints of JAX programs: Orbax's folders and flax's msgpack files. They are read, to be converted."""

from __future__ import annotations

import re

from ckpttool.adapter import Checkpoint, Format, Location, Match, ReadRequest, Save

from . import folders

_STARTS_WITH_A_KEY = re.compile(rb"(?:[\x81-\x8f]|\xde..|\xdf....)(?:[\xa1-\xbf]|\xd9.)[ -~]", re.DOTALL)
_ARRAY = re.compile(rb"(?:\xc7.|\xc8..|\xc9....|\xd7|\xd8)[\x01\x03]\x93[\x90-\x9f]", re.DOTALL)


class Orbax(Format):
    name = "orbax"
    summary = "Orbax checkpoints of JAX and flax, with optax's state"

    def detect(self, path: Location, request: ReadRequest) -> Match:
        return Match.TRAINER if folders.is_checkpoint(path) else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .reading import read_checkpoint

        return read_checkpoint(path, request)

    def saves(self, folder: Location) -> list[Save]:
        return folders.saves(folder)

    def unexpected_files(self, folder: Location) -> list[str]:
        from .reading import unexpected_files

        return unexpected_files(folder)


class Flax(Format):
    name = "flax"
    summary = "flax's msgpack files, with optax's state"

    def detect(self, path: Location, request: ReadRequest) -> Match:
        head = path.head()
        return Match.CONTAINER if _STARTS_WITH_A_KEY.match(head) and _ARRAY.search(head) else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .msgpack import load
        from .train_state import interpret

        return interpret(load(path.open()), self.name, path, request)
