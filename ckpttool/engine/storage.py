"""What a kind of storage must provide, and the local disk's."""

from __future__ import annotations

import os
import stat
from abc import ABC, abstractmethod
from typing import NamedTuple

from ..tensors.source import Source
from .local import LocalFile


class Status(NamedTuple):
    is_dir: bool
    size: int
    modified: float


class Storage(ABC):
    @abstractmethod
    def status(self, path: str) -> Status | None:
        """None if there is no file or folder at `path`."""

    @abstractmethod
    def names(self, path: str) -> list[str]:
        """What a folder holds; nothing if it is no folder."""

    @abstractmethod
    def source(self, path: str) -> Source: ...

    @abstractmethod
    def remove(self, path: str) -> None:
        """Delete a file, or a folder with all that it holds. A symbolic link is removed, not followed."""

    @abstractmethod
    def split(self, path: str) -> tuple[str, str]:
        """The parent and the last name."""


class LocalStorage(Storage):
    def status(self, path: str) -> Status | None:
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        is_dir = stat.S_ISDIR(found.st_mode)
        # Reading a pipe or a device could hang, so only files and folders exist.
        return Status(is_dir, found.st_size, found.st_mtime) if is_dir or stat.S_ISREG(found.st_mode) else None

    def names(self, path: str) -> list[str]:
        try:
            return os.listdir(path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def source(self, path: str) -> Source:
        return LocalFile(path)

    def remove(self, path: str) -> None:
        import shutil

        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.remove(path)

    def split(self, path: str) -> tuple[str, str]:
        parent, name = os.path.split(path.rstrip("/" + os.sep) or path)
        return os.path.split(os.path.abspath(path)) if name in (".", "..") else (parent or ".", name)
