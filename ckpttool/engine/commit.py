"""Staging output beside its destination, and putting it in place whole or not at all.

The staging folder holds `lock`, `journal`, `new/` (the output) and, while an existing output is being replaced without
an atomic exchange, `old/`. A later run that finds one left behind puts `old/` back, and resumes or removes the rest.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from ..errors import DamagedError, RefusedError
from ..text import format_size, shorten
from . import local, permissions
from .crc import crc32
from .location import STAGING_SUFFIX, locate, safe_parts
from .output import OutputFile
from .runner import Resources, Results
from .writer import Work, write_files

_WORTH_RESUMING_SECONDS = 20
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2

Listing = Mapping[str, object]
"""The entries at DST by their path from its parent, each with a stamp that changes when the entry does."""


def require_unchanged(before: Listing, now: Listing, parent: str) -> None:
    """A commit removes only what was there when DST was checked."""
    if arrived := [name for name, stamp in now.items() if name not in before or before[name] != stamp]:
        raise RefusedError(
            f"{shorten(arrived)} appeared or changed while the output was being written, and would be lost",
            file=parent,
            remedy="Write to another place, or move that away and run the command again.",
        )


def path_from_parent(file: OutputFile, name: str) -> str:
    """The file's path from the folder that holds DST, whose name is `name`."""
    parts = safe_parts(file.path, name) if file.path else []
    return "/".join(parts if file.beside else [name, *parts])


class Staging:
    def __init__(self, destination: str, sync: bool, resume: bool) -> None:
        self.sync, self.resume, self.reused = sync, resume, 0
        self.has_started = False
        self._last_entry: tuple[str, os.stat_result] | None = None
        self.parent, self.name = os.path.split(os.path.realpath(destination))
        # The name must stay within the file system's limit, and differ for destinations that start alike.
        short = self.name if len(self.name) <= 50 else f"{self.name[:41]}-{crc32(os.fsencode(self.name)):08x}"
        self.folder = os.path.join(self.parent, f".{short}{STAGING_SUFFIX}")
        self.new, self.old = os.path.join(self.folder, "new"), os.path.join(self.folder, "old")
        self.output = locate(os.path.join(self.new, self.name))
        self.journal = os.path.join(self.folder, "journal")

    def _names(self, files: Sequence[OutputFile]) -> list[str]:
        return list(dict.fromkeys(file.path if file.beside else self.name for file in files))

    def listing(self, files: Sequence[OutputFile]) -> Listing:
        return _list_entries(self.parent, self._names(files))

    def write(self, work: Work, resources: Resources) -> Results:
        if not (self.resume and self.can_resume()):
            self.clear()
            os.mkdir(self.new)
        self.has_started = True
        # If the old checkpoint is private, keep the staged output private too.
        with suppress(OSError):
            if not os.stat(os.path.join(self.parent, self.name)).st_mode & stat.S_IROTH:
                os.chmod(self.new, stat.S_IMODE(os.stat(self.new).st_mode) & ~0o077)
        paths = [os.path.join(self.new, path_from_parent(file, self.name)) for file in work.files]
        sizes = [file.size for file, path in zip(work.files, paths, strict=True) if not os.path.exists(path)]
        self._require_space(sum(sizes))
        results, self.reused = write_files(work, paths, self.journal, resources, self.sync)
        return results

    def _require_space(self, size: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if size > free:
            message = f"the output needs {format_size(size)}, but only {format_size(free)} is free"
            raise RefusedError(message, file=self.parent, remedy="Free some space, or write to another disk.")

    def commit(self, files: Sequence[OutputFile], replaced: Listing) -> None:
        """Move the output into place. The entry with the completion marker is removed first and added last."""
        names, target = self._names(files), os.path.join(self.parent, self.name)
        if self.sync:
            for folder, _, _ in os.walk(self.new):
                local.sync(folder)
        require_unchanged(replaced, self.listing(files), self.parent)
        existing = [name for name in names if os.path.lexists(os.path.join(self.parent, name))]
        if existing:
            for name in names:
                old = os.path.join(self.parent, name if name in existing else existing[0])
                permissions.inherit(os.path.join(self.new, name), old)
        with suppress(FileNotFoundError):
            os.remove(self.journal)
        self._last_entry = names[-1], os.lstat(os.path.join(self.new, names[-1]))
        # List the old output again after moving it, since a file may have been added at the last moment.
        if len(names) == 1 and _swap_in(self.output.path, target):
            try:
                require_unchanged(replaced, _list_entries(self.new, names), self.parent)
            except RefusedError:
                _swap_in(self.output.path, target)
                raise
        else:
            os.mkdir(self.old)
            for name in reversed(existing):
                os.rename(os.path.join(self.parent, name), os.path.join(self.old, name))
            require_unchanged(replaced, _list_entries(self.old, names), self.parent)
            with open(os.path.join(self.folder, "names"), "wb") as record:
                record.write(b"\0".join(map(os.fsencode, names)))
            for name in names:
                os.rename(os.path.join(self.new, name), os.path.join(self.parent, name))
        if self.sync:
            local.sync(self.parent)

    def is_committed(self) -> bool:
        """Check the disk instead of a flag, because a signal can come between any two statements."""
        if self._last_entry:
            with suppress(FileNotFoundError):
                return os.path.samestat(self._last_entry[1], os.lstat(os.path.join(self.parent, self._last_entry[0])))
        return False

    def recover(self) -> None:
        """Undo a replacement that stopped halfway."""
        if not (os.path.isdir(self.old) and os.path.isdir(self.new) and os.listdir(self.new)):
            return
        record = os.path.join(self.folder, "names")
        if os.path.exists(record):
            with open(record, "rb") as file:
                names = [os.fsdecode(name) for name in file.read().split(b"\0") if name]
            for name in names:
                if not os.path.lexists(os.path.join(self.new, name)):
                    os.rename(os.path.join(self.parent, name), os.path.join(self.new, name))
            os.remove(record)
        for name in os.listdir(self.old):
            if os.path.lexists(path := os.path.join(self.parent, name)):
                message = f"it appeared after an interrupted write had moved the earlier one to {self.old}"
                raise RefusedError(message, file=path, remedy="Remove the one of the two that you do not need.")
            os.rename(os.path.join(self.old, name), os.path.join(self.parent, name))

    def clear(self) -> None:
        self.recover()
        for folder in (self.old, self.new):
            shutil.rmtree(folder, ignore_errors=True)
        for name in ("journal", "journal.new", "names"):
            with suppress(FileNotFoundError):
                os.remove(os.path.join(self.folder, name))

    def can_resume(self) -> bool:
        return os.path.exists(self.journal) and os.path.isdir(self.new) and not os.path.exists(self.old)


def _list_entries(folder: str, names: Sequence[str]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name in names:
        with suppress(FileNotFoundError):
            status = os.lstat(os.path.join(folder, name))
            if stat.S_ISDIR(status.st_mode):
                found[name] = "folder"
                found |= _list_entries(folder, [f"{name}/{inner}" for inner in os.listdir(os.path.join(folder, name))])
            else:
                found[name] = status.st_size, status.st_mtime_ns
    return found


@contextmanager
def open_staging(destination: str, *, sync: bool, resume: bool) -> Iterator[Staging]:
    """A staging folder that no other run is using. It is gone afterwards, unless it holds work worth resuming."""
    staging, started = Staging(destination, sync, resume), time.monotonic()
    made = []
    folder = staging.parent
    while not os.path.exists(folder):
        made.append(folder)
        folder = os.path.dirname(folder)
    lock, keep = _lock(staging, destination), False
    try:
        staging.recover()
        yield staging
    except BaseException as error:
        # On a full disk, free the space instead of keeping the partial output.
        is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        is_long = time.monotonic() - started > _WORTH_RESUMING_SECONDS
        worth_keeping = resume or not staging.has_started or (is_long and not is_disk_full)
        keep = worth_keeping and not isinstance(error, DamagedError) and staging.can_resume()
        raise
    finally:
        local.close_idle_files()
        try:
            if not keep:
                staging.clear()
        except KeyboardInterrupt:
            # Finish removing the replaced checkpoint, or it would stay unnoticed in a hidden folder.
            staging.clear()
            raise
        finally:
            try:
                with suppress(OSError):
                    os.remove(os.path.join(staging.folder, "lock"))
            finally:
                os.close(lock)
            with suppress(OSError):
                for folder in (staging.folder, *made):
                    os.rmdir(folder)


def _lock(staging: Staging, destination: str) -> int:
    import filelock

    path = os.path.join(staging.folder, "lock")
    os.makedirs(staging.folder, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        is_locked = filelock.lock_descriptor(descriptor, blocking=False)
        # The run that held the lock may have removed the file just before letting go.
        busy = not (is_locked and os.path.samestat(os.fstat(descriptor), os.stat(path)))
    except OSError as error:
        # Cluster file systems are often mounted without locks.
        busy = error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
    if busy:
        os.close(descriptor)
        raise RefusedError("another ckpttool run is writing it", file=destination, remedy="Wait for that run to end.")
    return descriptor


def _swap_in(new: str, target: str) -> bool:
    """Put `new` at `target` in one step, if the system can."""
    if not os.path.lexists(target) or not (os.path.isdir(new) or os.path.isdir(target)):
        os.replace(new, target)
        return True
    if sys.platform != "linux":
        return False
    import ctypes

    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(
        exchange and exchange(_AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(target), _RENAME_EXCHANGE) == 0
    )
