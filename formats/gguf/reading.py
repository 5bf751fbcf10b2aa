"""A GGUF model under Hugging Face's names if a family file accounts for all of it, and else under its own."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Location,
    Packed,
    RefusedError,
    Report,
    UnsupportedError,
    UsageError,
    expect,
    faults,
    floats,
    from_bytes,
    limits,
    shorten,
)
from ckpttool.architectures import Family, naming_moves, recognise, shipped_families, translate

from . import NAMING, UNKNOWN_TOKENIZER, rotary, settings
from .blocks import PLAIN, Stored, describe, stays_float32
from .container import Contents, load
from .tokenizer_reading import PREFIX, special_ids, tokenizer_files

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)")
_SPLIT = {"split.no?": int, "split.count?": int, "split.tensors.count?": int, f"{settings.ARCHITECTURE}?": str}


def read_model(path: Location) -> Checkpoint:
    metadata, encoded, tensors = _load_series(_first_file(path))
    checkpoint = Checkpoint({name: each.values(name) for name, each in tensors.items()}, naming=NAMING)
    types = Counter(PLAIN.get(each.kind) or (describe(each.kind) or "?")[0] for each in tensors.values())
    checkpoint.details = {"GGUF architecture": metadata.get(settings.ARCHITECTURE), "stored types": dict(types)}
    origins = {name: (name, 0, 1) for name in tensors}
    try:
        checkpoint, origins = _in_hf_names(checkpoint, metadata)
    except (RefusedError, UnsupportedError, UsageError) as error:
        checkpoint.details["names"] = f"GGUF's own: {error.message}"
    widened = set()
    for name, (origin, part, parts) in origins.items():
        if tensors[origin].kind not in PLAIN:
            checkpoint.packed[name] = packed_form(origin, tensors[origin], part, parts)
        if tensors[origin].kind not in PLAIN or (
            tensors[origin].kind == 0 and stays_float32(origin, tensors[origin].shape)
        ):
            widened.add(name)
    checkpoint.widened = frozenset(widened)
    checkpoint.files = {name: from_bytes(data) for name, data in tokenizer_files(metadata).items()}
    checkpoint.files_are_rebuilt = True
    tokens = metadata.get(f"{PREFIX}tokens") or ()
    if tokens and not checkpoint.files:
        kind = "/".join(str(metadata.get(PREFIX + key)) for key in ("model", "pre"))
        message = f"its tokenizer is of the kind {kind}, which only another GGUF keeps"
        checkpoint.findings.append(UNKNOWN_TOKENIZER.finding(message, file=path))
    kept = {key: value for key, value in encoded.items() if not key.startswith("split.")}
    checkpoint.native[NAMING] = {
        "metadata": kept,
        "tokens": len(tokens),
        "files": dict(checkpoint.files),
        "keeps_names": bool(checkpoint.naming),
    }
    return checkpoint


def packed_form(name: str, stored: Stored, part: int, parts: int) -> Packed:
    """One of the `parts` weights that a stored tensor holds, as a stack holds experts."""
    return Packed("quantized", {"name": name, "part": part, "parts": parts, **stored._asdict()}, NAMING)


def _first_file(path: Location) -> Location:
    if not path.is_dir():
        return path
    models = [file for file in path.glob("*.gguf") if not (m := _PART.fullmatch(file.name)) or int(m[2]) == 1]
    if len(models) != 1:
        raise UsageError(f"it holds the models {shorten(file.name for file in models)}", file=path, remedy="Name one.")
    return models[0]


def _load_series(file: Location) -> Contents:
    given = load(file.open())
    count = expect(given.metadata, _SPLIT, "the metadata", file).get("split.count", 0)
    if count < 2:
        return given
    if not (match := _PART.fullmatch(file.name)):
        remedy = f"The parts must be named as in model-00001-of-{count:05d}.gguf."
        raise faults.ONE_RANK.error(f"it is one of the {count} parts of a model", file=file, remedy=remedy)
    parts, tensors = [], dict[str, Stored]()
    for number in range(limits.check(count, limits.RANKS, "split.count", file)):
        other = file.parent / f"{match[1]}-{number + 1:05d}-of-{count:05d}{match[4]}"
        parts.append(part := given if other.name == file.name else load(other.open()))
        place = part.metadata.get("split.no"), part.metadata.get("split.count")
        if place != (number, count) or not tensors.keys().isdisjoint(part.tensors):
            raise faults.INDEX_CONFLICT.error(f"it is not part {number + 1} of these {count}", file=other)
        tensors |= part.tensors
    if (total := parts[0].metadata.get("split.tensors.count")) != len(tensors):
        raise faults.INDEX_CONFLICT.error(f"the parts hold {len(tensors)} tensors, but should hold {total}", file=file)
    return parts[0]._replace(tensors=tensors)


def _in_hf_names(raw: Checkpoint, metadata: Mapping[str, Any]) -> tuple[Checkpoint, dict[str, tuple[str, int, int]]]:
    """Also gives, for each weight, the stored tensor that it is part of."""
    architecture = metadata.get(settings.ARCHITECTURE)
    keys = {key.partition(".")[2]: value for key, value in metadata.items() if key.partition(".")[0] == architecture}
    small = {name: raw.weights[name] for name in rotary.TENSORS if name in raw.weights and raw.weights[name].ndim == 1}
    factors = {name: [settings.shortest(x) for x in floats(tensor).tolist()] for name, tensor in small.items()}
    model = replace(raw, weights={name: tensor for name, tensor in raw.weights.items() if name not in factors})
    tables = ((family, family.namings.get(NAMING)) for family in shipped_families())
    families = [family for family, naming in tables if naming and naming.implementation == architecture]
    why = f"no family file describes this {architecture} model"
    for family, is_stored in ((family, is_stored) for is_stored in (True, False) for family in families):
        try:
            config = _stored_config(metadata) if is_stored else settings.from_gguf(keys, factors, family)
            if (described := _described(model, config, family, {} if is_stored else special_ids(metadata))) is None:
                continue
            if unknown := settings.disagreement(settings.to_gguf(described, family), keys, factors, family):
                why = f"a config.json cannot say {unknown}"
                continue
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError, UsageError, RefusedError):
            # The keys are the file's, of any type.
            why = "its settings are incomplete, or do not fit its tensors"
            continue
        moves = naming_moves(described, family, NAMING, from_hf=False)
        origins = {name: (m.sources[0], n, len(m.targets)) for m in moves for n, name in enumerate(m.targets)}
        return translate(described, "hf", Report()), origins
    raise UnsupportedError(why)


def _stored_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(metadata[settings.CONFIG])) if settings.CONFIG in metadata else {}


def _described(model: Checkpoint, config: dict[str, Any], family: Family, ids: Mapping[str, int]) -> Checkpoint | None:
    """The model with the config, if that is of this family and has a place for every tensor."""
    found = recognise(replace(model, config=config)) if config.get("model_type") == family.model_type else None
    if found is None or found.family is not family or found.unexpected():
        return None
    rows = {name: model.weights[name].shape[0] for name in found.vocabulary_names(model)}
    if len(set(rows.values())) > 1:
        counts = " and ".join(f"{name} {count:,}" for name, count in rows.items())
        raise faults.MALFORMED.error(f"each token needs a row in both, but the rows number {counts}")
    is_tied = f"{found.roles['head'].name}.weight" not in model.weights
    known = {**ids, **config, "vocab_size": found.sizes["vocabulary_rows"], "tie_word_embeddings": is_tied}
    return replace(model, config=known)
