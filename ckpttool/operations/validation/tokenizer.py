"""The rules about the tokenizer beside a model: that it is whole, and gives no id that the embedding lacks."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from ... import limits
from ...checkpoint.checkpoint import Checkpoint
from ...findings import Finding
from ...tensors.build import file_of
from ...text import shorten
from . import rules

_Ids = dict[str, int]
_SETTINGS = "tokenizer_config.json"
_VOCABULARIES = ("tokenizer.*", "*vocab*", "*.model*", "*.spm", "*.tiktoken", "tekken.json", "dict*.txt")
_OF_BYTES = re.compile("ByT5|MyT5|Canine|Perceiver|Dia|Rag")
"""Tokenizers with no vocabulary of their own."""
_PLACEHOLDER = re.compile("(image|video|audio)_token")
"""A model replaces these before the embedding, and its text-only sibling shares the tokenizer."""
_EMBEDDING = re.compile(r"(embed_tokens|wte|word_embeddings|tok_embeddings|shared|embed_in)\.weight$")


class _Added(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: _Ids | list[tuple[str, float]]


class _Tokenizer(msgspec.Struct):
    """Only what gives ids. The merges, which are most of the file, are checked for syntax and not kept."""

    model: _Model
    added_tokens: list[_Added] = []


def _tokenizer_json(data: bytes) -> _Ids:
    found = msgspec.json.decode(data, type=_Tokenizer)
    vocab = found.model.vocab
    ids = vocab if isinstance(vocab, dict) else {token: number for number, (token, _) in enumerate(vocab)}
    ids.update((token.content, token.id) for token in found.added_tokens)
    return ids


def _settings(data: bytes) -> _Ids:
    added = _object(data).get("added_tokens_decoder") or {}
    return {
        token["content"]: int(n)
        for n, token in msgspec.convert(added, dict[str, dict[str, Any]]).items()
        if "content" in token
    }


def _object(data: bytes) -> dict[str, Any]:
    return msgspec.convert(json.loads(data), dict[str, Any])


def _json_ids(data: bytes) -> _Ids:
    """A multilingual vocabulary nests one table for each language, and is not counted."""
    return {token: number for token, number in _object(data).items() if type(number) is int}


def _lines(data: bytes) -> _Ids:
    return {token: number for number, token in enumerate(data.decode().removesuffix("\n").split("\n"))}


def _merges(data: bytes) -> _Ids:
    if len(data.decode().rstrip("\r\n").rpartition("\n")[2].split(" ")) < 2:
        raise ValueError("its last line is no pair of tokens")
    return {}


def _sentencepiece(data: bytes) -> _Ids:
    """A protobuf message of pieces (field 1) and then settings. Llama 3 gives this name to a tiktoken table."""
    if re.match(rb"[A-Za-z0-9+/=]+ 0\r?\n", data):
        return {data.split()[-2].decode(): int(data.split()[-1])}
    position, pieces, field = 0, 0, 1

    def varint() -> int:
        nonlocal position
        if not (match := re.compile(rb"[\x80-\xff]{0,9}[\x00-\x7f]").match(data, position)):
            raise ValueError("it is cut short")
        position = match.end()
        return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[0]))

    while position < len(data):
        field, kind = divmod(varint(), 8)
        if kind != 2:
            raise ValueError("it is no SentencePiece model")
        length = varint()
        position, pieces = position + length, pieces + (field == 1)
    if position > len(data) or field == 1:
        raise ValueError("it is cut short")
    return {f"piece {pieces - 1}": pieces - 1}


_PARSERS: dict[str, Callable[[bytes], _Ids]] = {
    "tokenizer.json": _tokenizer_json,
    _SETTINGS: _settings,
    "special_tokens_map.json": _json_ids,
    "added_tokens.json": _json_ids,
    "vocab.json": _json_ids,
    "vocab.txt": _lines,
    "merges.txt": _merges,
    **dict.fromkeys(("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"), _sentencepiece),
}


def tokenizer_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    files, rows = checkpoint.files, _embedding_rows(checkpoint)
    settings: dict[str, Any] = {}
    beyond: dict[str, _Ids] = {}
    for name in (name for name in _PARSERS if name in files):
        where = file_of(files[name]) or f"{checkpoint.path}/{name}"
        limits.check(files[name].nbytes, limits.METADATA_BYTES, "the file's size", where)
        data = files[name].tobytes().removeprefix(b"\xef\xbb\xbf")
        try:
            if not data or data.startswith(b"version https://git-lfs"):
                raise ValueError("it is a Git LFS pointer" if data else "it is empty")
            ids = _PARSERS[name](data)
        except (ValueError, TypeError, RecursionError) as error:
            yield rules.TOKENIZER_BROKEN.finding(f"the tokenizer cannot be read: {error}", file=where)
            continue
        settings = _object(data) if name == _SETTINGS else settings
        beyond[where] = {token: number for token, number in ids.items() if rows and number >= rows}
    yield from _missing_files(checkpoint, settings)
    placeholders = [token for key, token in settings.items() if _PLACEHOLDER.fullmatch(key)]
    for where, ids in beyond.items():
        if tokens := sorted((token for token in ids if token not in placeholders), key=ids.__getitem__):
            message = f"it gives ids up to {ids[tokens[-1]]:,} ({shorten(tokens)}), but the embedding has {rows:,} rows"
            yield rules.TOKENIZER_TOO_LARGE.finding(message, file=where)
            return


def _missing_files(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Iterator[Finding]:
    names, kind = checkpoint.files.keys(), str(settings.get("tokenizer_class"))
    if "tokenizer.json" in names or "auto_map" in settings or _OF_BYTES.match(kind):
        return
    if settings and not any(fnmatchcase(name, glob) for name in names for glob in _VOCABULARIES):
        message = f"{_SETTINGS} is there, but no vocabulary such as tokenizer.json"
        yield rules.TOKENIZER_BROKEN.finding(message, file=checkpoint.path)
    elif "merges.txt" in names and "vocab.json" not in names and "vocab-src.json" not in names:
        yield rules.TOKENIZER_BROKEN.finding("merges.txt is there, but vocab.json is missing", file=checkpoint.path)
    elif "vocab.json" in names and "merges.txt" not in names and re.match("GPT2|Roberta|Bart|Qwen2|CLIP", kind):
        yield rules.TOKENIZER_BROKEN.finding("vocab.json is there, but merges.txt is missing", file=checkpoint.path)


def _embedding_rows(checkpoint: Checkpoint) -> int:
    """0 if unknown. The tensors count too, since some models have more rows than their config says."""
    if checkpoint.files.keys().isdisjoint(_PARSERS):
        return 0
    configs = (checkpoint.config, *(part for part in checkpoint.config.values() if isinstance(part, dict)))
    stated = [size for config in configs for key, size in config.items() if key.endswith("vocab_size")]
    stored = [t.shape[0] for name, t in checkpoint.weights.items() if t.ndim == 2 and _EMBEDDING.search(name)]
    return max((size for size in (*stated, *stored) if type(size) is int), default=0)
