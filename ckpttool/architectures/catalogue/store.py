"""The catalogue's file: a zip with a member for each model type, so that a look-up reads only its own.

A member's first line lists the config's keys, and each entry's class and releases. The entries follow, one on a line.
"""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from lzma import LZMAError
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import CkptError, UnsupportedError, UsageError
from .entry import Entry

Release = tuple[int, int]
"""The major and minor version of transformers."""

SHIPPED = Path(__file__).with_name("transformers.zip")
ANY_TYPE = "any type"
"""The member that holds the union of all classes."""
VERSION = 1
_INDEX = "index.json"
_DAMAGE = (zipfile.BadZipFile, LZMAError, zlib.error, EOFError, OSError, RuntimeError, KeyError, TypeError, ValueError)


class Record(NamedTuple):
    """One class, as it is in some releases."""

    name: str
    releases: list[Release]
    text: str

    @property
    def entry(self) -> Entry:
        return _parse(self.text)


class ModelType(NamedTuple):
    keys: dict[str, list[Release]]
    """The keys of its config, each with the first and last release that has it."""
    synonyms: dict[str, str]
    """Other spellings that its config accepts, and the key that each stands for."""
    records: list[Record]

    def updated(self, other: ModelType) -> ModelType:
        """With the other's records, which replace those of the same class and release."""
        if not other.records:
            return self
        replaced = {(record.name, release) for record in other.records for release in record.releases}
        kept = (
            r._replace(releases=[each for each in r.releases if (r.name, each) not in replaced]) for r in self.records
        )
        records = [*(record for record in kept if record.releases), *other.records]
        return ModelType(other.keys | self.keys, other.synonyms | self.synonyms, records)


@cache
def _parse(text: str) -> Entry:
    entry: Entry = json.loads(text)
    return entry


_Header = tuple[dict[str, tuple[Release, Release]], dict[str, str], list[tuple[str, list[Release]]]]


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self.archive = zipfile.ZipFile(path)
            version = self.index["version"] if path != SHIPPED else VERSION
        if version != VERSION:
            raise UnsupportedError(f"this catalogue has version {version}", file=path, remedy="Upgrade ckpttool.")
        self.model_type = cache(self._model_type)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            remedy = "Remove it, and run `ckpttool catalogue` again."
            message = f"it is no catalogue of models, or is damaged: {error}"
            raise UsageError(message, file=self.path, remedy=remedy) from None

    @cached_property
    def index(self) -> dict[str, Any]:
        """`releases`, and `float32`: the names of tensors that every model which has them keeps in float32."""
        return dict(json.loads(self.archive.read(_INDEX)))

    @property
    def model_types(self) -> list[str]:
        return [
            name.removesuffix(".jsonl") for name in self.archive.namelist() if name not in (_INDEX, f"{ANY_TYPE}.jsonl")
        ]

    def _model_type(self, name: str) -> ModelType:
        if f"{name}.jsonl" not in self.archive.NameToInfo:
            return ModelType({}, {}, [])
        with self._reading():
            first, *lines = self.archive.read(f"{name}.jsonl").decode().splitlines()
            if self.path != SHIPPED:
                _check(first, lines)
            keys, synonyms, classes = json.loads(first)
            pairs = zip(classes, lines, strict=True)
            records = [Record(name, [*map(tuple, releases)], text) for (name, releases), text in pairs]
        return ModelType({key: [*map(tuple, span)] for key, span in keys.items()}, synonyms, records)


def _check(header: str, entries: Iterable[str]) -> None:
    import msgspec

    msgspec.convert(json.loads(header), _Header)
    for text in entries:
        msgspec.convert(json.loads(text), Entry)


def write_store(path: Path, model_types: Mapping[str, ModelType], float32: Iterable[str]) -> None:
    """The same content gives the same bytes."""
    releases = {release for found in model_types.values() for record in found.records for release in record.releases}
    members = {_INDEX: json.dumps({"version": VERSION, "releases": sorted(releases), "float32": sorted(float32)})}
    for name, (keys, synonyms, records) in sorted(model_types.items()):
        header = json.dumps([keys, synonyms, [record[:2] for record in records]], separators=(",", ":"), sort_keys=True)
        members[f"{name}.jsonl"] = "\n".join([header, *(record.text for record in records)])
    staged = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(staged, "w") as archive:
            for name, text in members.items():
                archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_LZMA)
        staged.replace(path)
    except OSError as error:
        raise CkptError(f"it could not be written: {error.strerror or error}", file=path) from error
    finally:
        with suppress(OSError):
            staged.unlink()
