"""Files on this machine: positioned reads and writes through a bounded pool of descriptors."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import repeat
from typing import NamedTuple

from .. import faults
from ..model.source import Source

_IDLE_DESCRIPTORS = 96
_BINARY = getattr(os, "O_BINARY", 0)
_MAX_BUFFERS = 512


class _Output(NamedTuple):
    path: str
    durable: bool


class _Descriptors:
    """A descriptor is lent to one thread at a time, so that seeking is safe where positioned I/O is missing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[int, object] = {}

    def borrow(self, key: object) -> int | None:
        with self._lock:
            for descriptor, owner in reversed(self._idle.items()):
                if owner == key:
                    del self._idle[descriptor]
                    return descriptor
        return None

    def give_back(self, key: object, descriptor: int) -> None:
        with self._lock:
            self._idle[descriptor] = key
        if len(self._idle) > _IDLE_DESCRIPTORS:
            self.close(keep=_IDLE_DESCRIPTORS)

    def close(self, keep: int = 0, flush: bool = False) -> None:
        with self._lock:
            closing = [
                (oldest, self._idle.pop(oldest)) for oldest in list(self._idle)[: max(len(self._idle) - keep, 0)]
            ]
        with ExitStack() as stack:
            for descriptor, _ in closing:
                stack.callback(os.close, descriptor)
            for descriptor, key in closing:
                if flush and isinstance(key, _Output) and key.durable:
                    os.fsync(descriptor)


_POOL = _Descriptors()
_SHORT_READS = threading.Lock()


def close_idle_files(flush: bool = False) -> None:
    """`flush` first syncs what was written as durable."""
    _POOL.close(flush=flush)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class LocalFile(Source):
    def __init__(self, path: str) -> None:
        self.name, self.path = path, os.path.abspath(path)
        self.size, self.modified = _stamp(os.stat(path))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LocalFile) and (self.path, self.modified) == (other.path, other.modified)

    def __hash__(self) -> int:
        return hash(self.path)

    def identity(self) -> object:
        return self.path, self.size, self.modified

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._descriptor() as descriptor:
            self._fill(descriptor, offset, buffer)

    def read_runs(self, offsets: range, runs: Sequence[memoryview]) -> None:
        # Two threads that both make short reads spend their time handing each other the interpreter's lock.
        with _SHORT_READS, self._descriptor() as descriptor:
            counts = map(os.preadv, repeat(descriptor), zip(runs), offsets) if hasattr(os, "preadv") else ()
            if sum(counts) != len(runs) * len(runs[0]):
                for offset, run in zip(offsets, runs, strict=True):
                    self._fill(descriptor, offset, run)

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        # The key is this object, not its path: a file that is opened again may be a new one with the same times.
        key = (id(self), self)
        descriptor = _POOL.borrow(key)
        if descriptor is None:
            self.require_unchanged()
            descriptor = os.open(self.path, os.O_RDONLY | _BINARY)
        try:
            yield descriptor
        finally:
            _POOL.give_back(key, descriptor)

    def _fill(self, descriptor: int, offset: int, buffer: memoryview) -> None:
        done = 0
        while done < len(buffer):
            if not (count := _read_at(descriptor, buffer[done:], offset + done)):
                raise faults.SOURCE_CHANGED.error("it shrank while it was being read", file=self.name)
            done += count

    def require_unchanged(self) -> None:
        try:
            unchanged = _stamp(os.stat(self.path)) == (self.size, self.modified)
        except FileNotFoundError:
            unchanged = False
        if not unchanged:
            raise faults.SOURCE_CHANGED.error("it changed or was removed after it was opened", file=self.name)


def _read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer], offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    data = os.read(descriptor, len(buffer))
    buffer[: len(data)] = data
    return len(data)


def _write_at(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
    if hasattr(os, "pwritev"):
        return os.pwritev(descriptor, buffers[:_MAX_BUFFERS], offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, buffers[0])


def write_at(path: str, offset: int, buffers: Sequence[memoryview], durable: bool = False) -> None:
    """Write into an existing file. `durable` starts the transfer to disk now, so that the final sync is short."""
    descriptor = _POOL.borrow(_Output(path, durable))
    if descriptor is None:
        descriptor = os.open(path, os.O_WRONLY | _BINARY)
    try:
        position, pending = offset, [buffer for buffer in buffers if len(buffer)]
        while pending:
            count = _write_at(descriptor, pending, position)
            position += count
            whole = 0
            while whole < len(pending) and count >= len(pending[whole]):
                count -= len(pending[whole])
                whole += 1
            pending = pending[whole:]
            if count:
                pending[0] = pending[0][count:]
        if durable and position > offset and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, offset, position - offset, os.POSIX_FADV_DONTNEED)
    finally:
        _POOL.give_back(_Output(path, durable), descriptor)


def allocate(path: str, size: int) -> None:
    """Give a file its size, keeping what it holds. Reserved blocks are written faster, and a full disk fails early."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "ab") as file:
        if size > 1 << 20:
            _reserve(file.fileno(), size)
        file.truncate(size)


def _reserve(descriptor: int, size: int) -> None:
    import ctypes

    # Not os.posix_fallocate: where the file system cannot reserve, that writes to every block instead.
    fallocate = getattr(ctypes.CDLL(None, use_errno=True), "fallocate", None) if os.name == "posix" else None
    if fallocate and fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))


def sync(path: str) -> None:
    folder = os.path.isdir(path)
    if folder and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if folder else os.O_WRONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (folder and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)
