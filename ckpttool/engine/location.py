"""Paths as adapters see them, whatever storage they are on."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase, translate
from functools import lru_cache
from typing import Any

from .. import faults, limits
from ..errors import CkptError
from ..tensors.source import Source
from ..text import natural_order
from .storage import LocalStorage, Status, Storage

_IGNORED_NAMES = (".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints", "__MACOSX")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
_translate = lru_cache(translate)
STAGING_SUFFIX = ".ckpttool-partial"
SEAL_PATTERN = "ckpttool.*sha256"


def _is_ignored(name: str) -> bool:
    return (
        name in _IGNORED_NAMES
        or name.startswith("._")
        or name.endswith(STAGING_SUFFIX)
        or fnmatchcase(name, SEAL_PATTERN)
    )


class Location:
    """A file or folder. It remembers what it has seen, so detection by many formats asks the storage once."""

    def __init__(self, path: str, storage: Storage) -> None:
        self.path, self.storage = path, storage
        self._children: dict[str, Location] = {}
        self._seen: dict[str, Any] = {}

    def __str__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"Location({self.path!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __truediv__(self, relative: str) -> Location:
        """A path below this one. The name may come from a checkpoint: one that leads outside is refused."""
        if known := self._children.get(relative):
            return known
        location = self
        for name in safe_parts(relative, self):
            if name not in location._children:
                path = name if location.path == "." else f"{location.path.rstrip('/')}/{name}"
                location._children[name] = Location(path, self.storage)
            location = location._children[name]
        return location

    @property
    def name(self) -> str:
        return self.storage.split(self.path)[1]

    @property
    def parent(self) -> Location:
        return Location(self.storage.split(self.path)[0], self.storage)

    @property
    def is_local(self) -> bool:
        return isinstance(self.storage, LocalStorage)

    def status(self) -> Status | None:
        if "status" not in self._seen:
            self._seen["status"] = self.storage.status(self.path)
        found: Status | None = self._seen["status"]
        return found

    def exists(self) -> bool:
        return self.status() is not None

    def is_dir(self) -> bool:
        return (status := self.status()) is not None and status.is_dir

    def is_file(self) -> bool:
        return (status := self.status()) is not None and not status.is_dir

    def names(self) -> list[str]:
        """A folder's entries in numeric order, without seals, unfinished writes and files such as .DS_Store."""
        if "names" not in self._seen:
            found = self.storage.names(self.path) if self.is_dir() else []
            kept = [name for name in found if not _is_ignored(name)]
            self._seen["names"] = sorted(kept, key=natural_order)
        return list(self._seen["names"])

    def glob(self, pattern: str) -> list[Location]:
        """The entries of this folder whose names match."""
        return [child for _, child in self.matches(_translate(pattern))]

    def matches(self, regex: str) -> list[tuple[re.Match[str], Location]]:
        """The entries of this folder whose whole names match, each with its match."""
        return [(match, self / match[0]) for match in map(re.compile(regex).fullmatch, self.names()) if match]

    def files(self, depth: int = 8) -> Iterator[Location]:
        """This file, or every file below this folder."""
        if self.is_file():
            yield self
        if depth:
            for name in self.names():
                yield from (self / name).files(depth - 1)

    def total_size(self) -> int:
        return sum(status.size for file in self.files() if (status := file.status()))

    def source(self) -> Source:
        """The file's bytes, whatever they are."""
        if "source" not in self._seen:
            if not self.is_file():
                raise faults.FILE_MISSING.error("the file is missing", file=self)
            self._seen["source"] = self.storage.source(self.path)
        found: Source = self._seen["source"]
        return found

    def head(self) -> bytes:
        """The first kilobyte, for detection; nothing if this is no file."""
        if "head" not in self._seen:
            self._seen["head"] = self.source().head(1024) if self.is_file() else b""
        return bytes(self._seen["head"])

    def open(self) -> Source:
        """A file that must hold data. If it is absent, empty, an LFS pointer or a web page, the error says so."""
        source = self.source()
        start = self.head().removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        if not source.size:
            raise faults.FILE_EMPTY.error("the file is empty (0 bytes)", file=self)
        if start.startswith(b"version https://git-lfs"):
            raise faults.LFS_POINTER.error("this is a Git LFS pointer, not the data", file=self)
        if start.startswith((b"<!doctype html", b"<html", b"<head>", b"<body")) or (
            start.startswith(b"<?xml") and (b"<error>" in start or b"<html" in start)
        ):
            raise faults.WEB_PAGE.error("this is an HTML or XML error page, not the data", file=self)
        return source

    def read_bytes(self) -> bytes:
        source = self.open()
        return source.read(0, limits.check(source.size, limits.METADATA_BYTES, "the file's size", self))

    def read_text(self) -> str:
        try:
            return self.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            message = f"byte {error.start} is not valid UTF-8"
            raise faults.MALFORMED.error(message, file=self, remedy="Save the file as UTF-8.") from None

    def read_json(self) -> dict[str, Any]:
        """A JSON object."""
        return json_object(self.read_bytes(), self)


def json_object(data: bytes, file: Location | str) -> dict[str, Any]:
    import json

    remedy = "Mend the file, or copy it again."
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise faults.MALFORMED.error(f"it is not valid JSON: {error}", file=file, remedy=remedy) from None
    if not isinstance(document, dict):
        message = f"expected a JSON object, found a {type(document).__name__}"
        raise faults.MALFORMED.error(message, file=file, remedy=remedy)
    return document


def read_ahead(files: Sequence[Location], *, tails: bool = False) -> Iterator[Location]:
    """Yield the files in order, prefetching the start of remote ones and, with `tails`, their end."""
    if all(file.is_local for file in files):
        return iter(files)
    from .executors import map_ahead

    def prefetch(file: Location) -> Location:
        # The parser will hit the same error, and can report it better.
        with suppress(CkptError):
            if file.head() and tails:
                file.source().read(file.source().size - 1, 1)
        return file

    return map_ahead(prefetch, files)


def safe_parts(relative: str, inside: object) -> list[str]:
    """The names in a relative path that cannot leave its folder."""
    windows = os.name == "nt"
    parts = (relative.replace("\\", "/") if windows else relative).split("/")
    if not parts[0] or ".." in parts or "\0" in relative or (windows and ":" in relative):
        raise faults.UNSAFE_PATH.error(f"the name {relative!r} leads outside the checkpoint", file=inside)
    return [part for part in parts if part not in ("", ".")]


PathLike = str | os.PathLike[str] | Location


def locate(path: PathLike) -> Location:
    if isinstance(path, Location):
        return path
    text = os.fspath(path)
    if not _URL.match(text):
        return Location(os.path.expanduser(text), LocalStorage())
    if text.startswith("file://"):
        return Location(text.removeprefix("file://"), LocalStorage())
    from .remote import RemoteStorage

    return Location(text.rstrip("/"), RemoteStorage(text))


def seal_inside(folder: Location) -> Location:
    return folder / SEAL_PATTERN.replace("*", "")


def seal_beside(path: Location) -> Location:
    """The checkpoint's name does not come first, since trainers find their own files by how the names start."""
    return path.parent / SEAL_PATTERN.replace("*", f"{path.name}.")


def seals_of(path: Location) -> list[Location]:
    """The seals that exist for a checkpoint: inside its folder, or beside it."""
    # Most file systems refuse even to look for a longer name.
    beside = [seal_beside(path)] if 0 < len(os.fsencode(path.name)) < 240 else []
    return [found for found in ([seal_inside(path)] if path.is_dir() else []) + beside if found.is_file()]
