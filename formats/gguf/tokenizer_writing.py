"""GGUF's `tokenizer.*` keys from the files that transformers saves. One that would give other ids is refused."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import Checkpoint, RefusedError, Report, Tensor, faults, shorten

from .sentencepiece import read_pieces
from .splitting import SPLITTINGS, name_of, steps_of
from .tokenizer_reading import (
    ADD_SPACE,
    BYTE,
    CONTROL,
    ESCAPE_SPACES,
    NORMAL,
    PREFIX,
    ROLES,
    SPACE,
    TEMPLATE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
)

Json = dict[str, Any]
_SPLITTING_OF_CLASS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}
_SPLIT_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_KEPT_SPACES = ("<unk>", "<s>", "<|endoftext|>")
"""In a model named Phi-3, llama.cpp strips the spaces after every added token but these."""
_NEVER_MERGED = -1e9


def tokenizer_keys(checkpoint: Checkpoint, rows: int, report: Report) -> Json:
    files = checkpoint.files
    try:
        config = {**_json(files, "special_tokens_map.json"), **_json(files, "tokenizer_config.json")}
        if (found := _vocabulary(files, config, report)) is None:
            remedy = "Pass --config with the original model's folder."
            report.lose("it has no tokenizer, so llama.cpp could take no text", remedy)
            return {f"{PREFIX}model": "no_vocab"}
        keys, entries, added = found
        keys |= _token_lists(entries, added, rows, keys["model"] == "llama", report)
        keys |= _special_ids(keys["tokens"], config, {**checkpoint.config, **_json(files, "generation_config.json")})
        for role in ("bos", "eos"):
            if type(stated := config.get(f"add_{role}_token")) is bool:
                keys[f"add_{role}_token"] = stated
            if (number := keys.pop(f"added_{role}", None)) is not None:
                keys.setdefault(f"add_{role}_token", True)
                keys[f"{role}_token_id"] = number
            keys[f"add_{role}_token"] = keys.get(f"add_{role}_token", False) and f"{role}_token_id" in keys
        general = _stripping(added, report)
        return {**general, **{PREFIX + key: value for key, value in keys.items()}, **_chat_templates(files, config)}
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, struct.error) as error:
        # The files are any JSON.
        why = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise faults.MALFORMED.error(f"the tokenizer's files cannot be read: {why}", file=checkpoint.path) from None


def _json(files: Mapping[str, Tensor], name: str) -> Json:
    return dict(json.loads(files[name].tobytes())) if name in files else {}


def _unknown(what: str) -> RefusedError:
    message = f"llama.cpp is not known to have this tokenizer's {what}, and would give other token ids"
    return RefusedError(message, remedy="Write --to hf, and try llama.cpp's convert_hf_to_gguf.py on that folder.")


def _vocabulary(
    files: Mapping[str, Tensor], config: Json, report: Report
) -> tuple[Json, dict[int, tuple[str, int, float]], dict[int, Json]] | None:
    """The keys for its kind, each id's text, type and score, and the added tokens."""
    added = {int(number): {"content": text} for text, number in _json(files, "added_tokens.json").items()}
    added |= {int(number): token for number, token in config.get("added_tokens_decoder", {}).items()}
    tokenizer, kind = _json(files, "tokenizer.json"), str(config.get("tokenizer_class")).removesuffix("Fast")
    if not tokenizer and "tokenizer.model" in files:
        pieces = read_pieces(files["tokenizer.model"].tobytes())
        if not pieces.is_plain_bpe:
            raise _unknown("kind of SentencePiece model")
        keys = {"model": "llama", "pre": "default", "add_space_prefix": pieces.adds_space}
        for key, value in {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}.items():
            config.setdefault(key, value)
        return keys, dict(enumerate(zip(pieces.tokens, pieces.types, pieces.scores, strict=True))), added
    if not tokenizer and {"vocab.json", "merges.txt"} <= files.keys():
        if kind not in _SPLITTING_OF_CLASS or config.get("add_prefix_space"):
            raise _unknown(f"class {kind} without a tokenizer.json")
        lines = files["merges.txt"].tobytes().decode().split("\n")
        merges = [line.rstrip("\r") for line in lines[lines[0].startswith("#version") :] if line]
        steps = {"type": "Sequence", "steps": SPLITTINGS[_SPLITTING_OF_CLASS[kind]].steps}
        tokenizer = {"model": {"vocab": _json(files, "vocab.json"), "merges": merges}, "pre_tokenizer": steps}
    if not tokenizer:
        return None
    model = tokenizer["model"]
    affixes = [key for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix") if model.get(key)]
    if model.get("type", "BPE") != "BPE" or affixes:
        raise _unknown(f"model {model.get('type')} {shorten(affixes)}".strip())
    added |= {token["id"]: token for token in tokenizer.get("added_tokens", ())}
    keys, entries = (_pieces if model.get("byte_fallback") else _byte_level)(tokenizer, report)
    return keys | _framing(tokenizer), entries, added


def _byte_level(tokenizer: Json, report: Report) -> tuple[Json, dict[int, tuple[str, int, float]]]:
    model, steps = tokenizer["model"], steps_of(tokenizer.get("pre_tokenizer"))
    if (name := name_of(steps, bool(model.get("ignore_merges")))) is None:
        raise _unknown(f"pre-tokenizer {json.dumps(steps)[:300]}")
    if (normalizers := [step["type"] for step in steps_of(tokenizer.get("normalizer"))]) == ["NFC"]:
        report.add("note", "llama.cpp does not compose accents as this tokenizer does, so give it text in NFC")
    elif normalizers:
        raise _unknown(f"normalizer {shorten(normalizers)}")
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    entries = {number: (token, NORMAL, 0.0) for token, number in model["vocab"].items()}
    return {"model": "gpt2", "pre": name, "merges": merges}, entries


def _pieces(tokenizer: Json, report: Report) -> tuple[Json, dict[int, tuple[str, int, float]]]:
    """llama.cpp merges by each piece's score, which is then the rank of the first merge that makes the piece."""
    model = tokenizer["model"]
    steps = [*steps_of(tokenizer.get("normalizer")), *steps_of(tokenizer.get("pre_tokenizer"))]
    if [step["type"] for step in steps] == ["Metaspace"] and steps[0]["replacement"] == SPACE:
        scheme = steps[0].get("prepend_scheme", "always" if steps[0].get("add_prefix_space", True) else "never")
        if steps[0].get("split", True) and any(SPACE in piece[1:] for piece in model["vocab"]):
            raise _unknown("pre-tokenizer, which splits pieces at their spaces")
        if adds_space := scheme != "never":
            report.add("note", "llama.cpp adds a space at the start and after each special token, even before a space")
    elif steps in ([ESCAPE_SPACES], [ESCAPE_SPACES, _SPLIT_AT_SPACES], [ADD_SPACE, ESCAPE_SPACES]):
        adds_space = steps[0] == ADD_SPACE
    else:
        raise _unknown(f"normalizer and pre-tokenizer {json.dumps(steps)[:300]}")
    made = [merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge) for merge in model["merges"]]
    scores = dict(zip(reversed(made), map(float, range(1 - len(made), 1)), strict=True))
    types = {f"<0x{byte:02X}>": BYTE for byte in range(256)} | {model.get("unk_token"): UNKNOWN}
    entries = {
        n: (piece, types.get(piece, NORMAL), scores.get(piece, _NEVER_MERGED)) for piece, n in model["vocab"].items()
    }
    return {"model": "llama", "pre": "default", "add_space_prefix": adds_space}, entries


def _framing(tokenizer: Json) -> Json:
    """The tokens that are put before and after each text."""
    found: Json = {}
    for step in steps_of(tokenizer.get("post_processor")):
        if step["type"] == "ByteLevel":
            continue
        if step["type"] != "TemplateProcessing":
            raise _unknown(f"post-processor {step['type']}")
        place = ["Sequence" in part for part in step["single"]].index(True)
        for role, parts in (("bos", step["single"][:place]), ("eos", step["single"][place + 1 :])):
            ids = [number for part in parts for number in step["special_tokens"][part["SpecialToken"]["id"]]["ids"]]
            if ids[1:]:
                raise _unknown("post-processor, which adds several tokens at one end")
            found |= {f"added_{role}": number for number in ids}
    return found


def _token_lists(
    entries: dict[int, tuple[str, int, float]], added: dict[int, Json], rows: int, has_scores: bool, report: Report
) -> Json:
    if (count := max(entries) + 1) > rows:
        message = f"the tokenizer has {count:,} tokens, but the embedding has {rows:,} rows"
        raise RefusedError(message, remedy="Pass --config with the folder of this model's own tokenizer.")
    if beyond := [token["content"] for number, token in added.items() if number >= rows]:
        report.add("dropped", f"the added tokens {shorten(beyond)}, for which the embedding has no rows")
    for number, token in added.items():
        text, (_, kind, score) = token["content"], entries.get(number, ("", NORMAL, _NEVER_MERGED))
        if token.get("special") or (text.startswith("<|") and text.endswith("|>")):
            entries[number] = text, UNKNOWN if kind == UNKNOWN else CONTROL, score
        elif kind not in (UNKNOWN, CONTROL):
            entries[number] = text.replace(SPACE, " ") if has_scores else text, USER_DEFINED, score
    listed = (entries.get(number) or (f"[PAD{number}]", UNUSED, _NEVER_MERGED) for number in range(rows))
    tokens, types, scores = zip(*listed, strict=True)
    if len(set(tokens)) != rows:
        raise _unknown("two ids for one token")
    return {"tokens": tokens, "token_type": types, **({"scores": scores} if has_scores else {})}


def _special_ids(tokens: tuple[str, ...], config: Json, model: Json) -> Json:
    def stated(role: str) -> list[int]:
        value = model.get(f"{role}_token_id")
        return [n for n in (value if isinstance(value, list) else [value]) if type(n) is int and 0 <= n < len(tokens)]

    keys = {}
    for role, theirs in ROLES.items():
        token = config.get(f"{role}_token")
        text = token["content"] if isinstance(token, dict) else token
        if ids := [tokens.index(text)] if text in tokens else stated(role):
            keys[f"{theirs}_token_id"] = ids[0]
    # Generation also stops at these two.
    others = (number for number in stated("eos") if number != keys.get("eos_token_id"))
    return keys | dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))


def _stripping(added: dict[int, Json], report: Report) -> Json:
    texts = {token["content"] for token in added.values()}
    right = {token["content"] for token in added.values() if token.get("rstrip")}
    other = {token["content"] for token in added.values() if token.get("lstrip") or token.get("single_word")}
    as_phi3 = texts >= {*_KEPT_SPACES, "</s>"} and right == texts.difference(_KEPT_SPACES)
    if differing := sorted(other if as_phi3 else other | right):
        report.lose(f"llama.cpp would keep the spaces beside {shorten(differing)}, which this tokenizer strips")
    return {"general.name": "Phi3"} if as_phi3 else {}


def _chat_templates(files: Mapping[str, Tensor], config: Json) -> Json:
    stated = config.get("chat_template") or _json(files, "chat_template.json").get("chat_template") or []
    templates = {"default": stated} if isinstance(stated, str) else {each["name"]: each["template"] for each in stated}
    for path, data in files.items():
        folder, _, name = path.removesuffix(".jinja").rpartition("/")
        if path == "chat_template.jinja" or (folder == "additional_chat_templates" and path.endswith(".jinja")):
            templates[name if folder else "default"] = data.tobytes().decode()
    keys: Json = {TEMPLATE if name == "default" else f"{TEMPLATE}.{name}": str(t) for name, t in templates.items()}
    return keys | ({f"{TEMPLATE}s": names} if (names := [name for name in templates if name != "default"]) else {})
