"""The few fields of a SentencePiece `tokenizer.model` that GGUF needs. It is a protobuf message."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

_BPE, _NORMAL = 2, 1


class Pieces(NamedTuple):
    tokens: list[str]
    scores: list[float]
    types: list[int]
    """Numbered as in GGUF."""
    adds_space: bool
    is_plain_bpe: bool
    """It merges by score, falls back on bytes, and leaves the text as it is."""


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("a number in tokenizer.model does not end")


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        number, position = _varint(data, position) if tag & 7 in (0, 2) else ({1: 8, 5: 4}[tag & 7], position)
        if tag & 7 and position + number > len(data):
            raise ValueError("tokenizer.model is cut short")
        yield tag >> 3, data[position : position + number] if tag & 7 else number
        position += number if tag & 7 else 0


def read_pieces(data: bytes) -> Pieces:
    fields = list(_fields(data))
    pieces = [dict(_fields(value)) for number, value in fields if number == 1]
    trainer, normalizer = (dict(_fields(dict(fields).get(number, b""))) for number in (2, 3))
    keeps_text = not normalizer.get(2) and not normalizer.get(4, True)
    return Pieces(
        [piece[1].decode() for piece in pieces],
        [struct.unpack("<f", piece.get(2, bytes(4)))[0] for piece in pieces],
        [piece.get(3, _NORMAL) for piece in pieces],
        bool(normalizer.get(3, True)),
        trainer.get(3) == _BPE and bool(trainer.get(35)) and keeps_text,
    )
