"""The files that transformers loads a tokenizer from, rebuilt from GGUF's `tokenizer.*` keys."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import expect, faults

from .splitting import SPLITTINGS, SYNONYMS

PREFIX, TEMPLATE, SPACE = "tokenizer.ggml.", "tokenizer.chat_template", "\u2581"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
"""transformers' word for a special token, and GGUF's."""
ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
ADD_SPACE = {"type": "Prepend", "prepend": SPACE}
_KEYS = {"tokens?": [str], "merges?": [str], "token_type?": [int], "scores?": [float], "model?": str, "pre?": str}
_LONGEST_PIECE = 256


def special_ids(metadata: Mapping[str, Any]) -> dict[str, int]:
    """Under a config's keys."""
    ids = {f"{ours}_token_id": metadata.get(f"{PREFIX}{ROLES[ours]}_token_id") for ours in ("bos", "eos", "pad")}
    return {key: value for key, value in ids.items() if type(value) is int}


def tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """Nothing for a tokenizer of an unknown kind."""
    keys = expect({k.removeprefix(PREFIX): v for k, v in metadata.items() if k.startswith(PREFIX)}, _KEYS, "tokenizer")
    tokens = list(keys.get("tokens", ()))
    types = keys.get("token_type", [NORMAL] * len(tokens))
    if len(types) != len(tokens) or len(keys.get("scores", tokens)) != len(tokens):
        raise faults.MALFORMED.error(f"the tokenizer has {len(tokens):,} tokens, but not as many types or scores")
    while tokens and types[len(tokens) - 1] == UNUSED and tokens[-1].startswith("[PAD"):
        tokens.pop()
    if keys.get("model") == "llama":
        tokens = [token.replace(" ", SPACE) for token in tokens]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    if not tokens or (parts := _parts(keys, vocabulary, types)) is None:
        return {}
    ids = {role: keys.get(f"{theirs}_token_id") for role, theirs in ROLES.items()}
    special = {
        role: tokens[number] for role, number in ids.items() if type(number) is int and 0 <= number < len(tokens)
    }
    usual = {"bos": keys["model"] == "llama" or parts["model"]["ignore_merges"], "eos": False}
    before, after = ([special[r]] if r in special and keys.get(f"add_{r}_token", usual[r]) else [] for r in usual)

    def template(sequence: str) -> list[dict[str, Any]]:
        first, last = ([{"SpecialToken": {"id": token, "type_id": 0}} for token in side] for side in (before, after))
        return [*first, {"Sequence": {"id": sequence, "type_id": 0}}, *last]

    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    parts["added_tokens"] = [
        {"id": number, "content": token, **plain, "special": types[number] != USER_DEFINED}
        for number, token in enumerate(tokens)
        if types[number] in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    parts["post_processor"] = {
        "type": "TemplateProcessing",
        "single": template("A"),
        "pair": [*template("A"), *template("B")],
        "special_tokens": {t: {"id": t, "ids": [vocabulary[t]], "tokens": [t]} for t in (*before, *after)},
    }
    parts["model"] |= {"type": "BPE", "vocab": vocabulary, "unk_token": special.get("unk")}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **{f"{role}_token": t for role, t in special.items()}}
    files = {"tokenizer.json": {"version": "1.0", **parts}, "tokenizer_config.json": config}
    texts = {name: json.dumps(content, ensure_ascii=False) for name, content in files.items()}
    for key, text in metadata.items():
        name = key.removeprefix(f"{TEMPLATE}.")
        if isinstance(text, str) and (key == TEMPLATE or (name != key and name.isidentifier())):
            texts["chat_template.jinja" if key == TEMPLATE else f"additional_chat_templates/{name}.jinja"] = text
    return {name: text.encode() for name, text in texts.items()}


def _parts(keys: Mapping[str, Any], vocabulary: Mapping[str, int], types: list[int]) -> dict[str, Any] | None:
    name = keys.get("pre", "")
    if keys.get("model") == "gpt2" and (splitting := SPLITTINGS.get(SYNONYMS.get(name, name))):
        steps = [step | ({"trim_offsets": False} if step["type"] == "ByteLevel" else {}) for step in splitting.steps]
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": steps[-1],
            "model": {"merges": keys.get("merges", []), "ignore_merges": splitting.whole_words},
        }
    if keys.get("model") != "llama" or "scores" not in keys:
        return None
    # SentencePiece merges any two pieces that make a third, best score first.
    pieces = (piece for piece, number in vocabulary.items() if types[number] == NORMAL and len(piece) <= _LONGEST_PIECE)
    merges = [
        f"{piece[:cut]} {piece[cut:]}"
        for piece in sorted(pieces, key=lambda piece: -keys["scores"][vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    adds_space = bool(keys.get("add_space_prefix", True))
    decoders = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}, {"type": "ByteFallback"}]
    decoders += [{"type": "Fuse"}, *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space]
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*[ADD_SPACE] * adds_space, ESCAPE_SPACES]},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "ignore_merges": False, "byte_fallback": True, "fuse_unk": True},
    }
