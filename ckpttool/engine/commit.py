"""Staging output beside its destination, and putting it in place whole or not at all.

The staging folder holds `lock`, `journal`, `new/` (the output) and, while an existing output is being replaced without
an atomic exchange, `old/`. A later run that finds one left behind puts `old/` back, and resumes or removes the rest.
"""

from __future__ import annotations

import errno
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ..errors import RefusedError, StaleJournalError
from ..text import format_size
from . import local
from .crc import crc32
from .location import STAGING_SUFFIX, locate, safe_parts
from .output import OutputFile
from .runner import Resources, Results
from .writer import Work, write_files

_WORTH_RESUMING_SECONDS = 20
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class Staging:
    def __init__(self, destination: str, sync: bool) -> None:
        self.sync, self.reused = sync, 0
        self.parent, self.name = os.path.split(os.path.realpath(destination))
        # The name must stay within the file system's limit, and differ for destinations that start alike.
        short = self.name if len(self.name) <= 50 else f"{self.name[:41]}-{crc32(os.fsencode(self.name)):08x}"
        self.folder = os.path.join(self.parent, f".{short}{STAGING_SUFFIX}")
        self.new, self.old = os.path.join(self.folder, "new"), os.path.join(self.folder, "old")
        self.output = locate(os.path.join(self.new, self.name))
        self.journal = os.path.join(self.folder, "journal")

    def path_of(self, file: OutputFile) -> str:
        parts = safe_parts(file.path, self.name) if file.path else []
        return os.path.join(self.new if file.beside else self.output.path, *parts)

    def write(self, work: Work, resources: Resources) -> Results:
        paths = [self.path_of(file) for file in work.files]
        self._require_space(
            sum(file.size for file, path in zip(work.files, paths, strict=True) if not os.path.exists(path))
        )
        results, self.reused = write_files(work, paths, self.journal, resources, self.sync)
        return results

    def _require_space(self, size: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if size > free:
            message = f"the output needs {format_size(size)}, but only {format_size(free)} is free"
            raise RefusedError(message, file=self.parent, remedy="Free some space, or write to another disk.")

    def commit(self, files: Sequence[OutputFile], *, replace: bool) -> None:
        """Move the output into place. Of several entries, the one with the last file arrives last and leaves first."""
        names = list(dict.fromkeys(file.path if file.beside else self.name for file in files))
        existing = [name for name in names if os.path.lexists(os.path.join(self.parent, name))]
        if existing and not replace:
            message = "it appeared while the output was being written"
            raise RefusedError(
                message, file=os.path.join(self.parent, existing[0]), remedy="Pass --force to replace it."
            )
        if self.sync:
            for folder, _, _ in os.walk(self.new):
                local.sync(folder)
        with suppress(FileNotFoundError):
            os.remove(self.journal)
        if len(names) > 1 or not _swap_in(self.output.path, os.path.join(self.parent, self.name)):
            os.mkdir(self.old)
            for name in reversed(existing):
                os.rename(os.path.join(self.parent, name), os.path.join(self.old, name))
            with open(os.path.join(self.folder, "names"), "wb") as record:
                record.write(b"\0".join(map(os.fsencode, names)))
            for name in names:
                os.rename(os.path.join(self.new, name), os.path.join(self.parent, name))
        if self.sync:
            local.sync(self.parent)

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


@contextmanager
def staged(destination: str, *, sync: bool, resume: bool) -> Iterator[Staging]:
    """A staging folder that no other run is using. It is gone afterwards, unless it holds work worth resuming."""
    staging, started = Staging(destination, sync), time.monotonic()
    made = []
    folder = staging.parent
    while not os.path.exists(folder):
        made.append(folder)
        folder = os.path.dirname(folder)
    lock, keep = _lock(staging, destination), False
    try:
        if not (resume and staging.can_resume()):
            staging.clear()
            os.mkdir(staging.new)
        yield staging
    except BaseException as error:
        worth_keeping = resume or time.monotonic() - started > _WORTH_RESUMING_SECONDS
        keep = worth_keeping and isinstance(error, KeyboardInterrupt | StaleJournalError) and staging.can_resume()
        raise
    finally:
        local.close_idle_files()
        try:
            if not keep:
                staging.clear()
            with suppress(OSError):
                os.remove(os.path.join(staging.folder, "lock"))
        finally:
            os.close(lock)
        with suppress(OSError):
            for folder in (staging.folder, *made):
                os.rmdir(folder)


def _lock(staging: Staging, destination: str) -> int:
    path = os.path.join(staging.folder, "lock")
    os.makedirs(staging.folder, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The run that held the lock may have removed the file just before letting go.
        busy = not os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError as error:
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
