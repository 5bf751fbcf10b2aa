"""Files on this machine: positioned reads and writes through a bounded pool of descriptors."""

from __future__ import annotations

import errno
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from itertools import islice, repeat
from typing import NamedTuple

from .. import faults
from ..tensors.source import Source

_MOST_IDLE_DESCRIPTORS = 2048
_BINARY = getattr(os, "O_BINARY", 0)
_MAX_BUFFERS = 512


class _Output(NamedTuple):
    path: str
    durable: bool


def _max_idle_descriptors() -> int:
    """A third of the open-file limit, so that the program around ckpttool keeps most of it."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
    return min(limit // 3, _MOST_IDLE_DESCRIPTORS) if limit > 0 else _MOST_IDLE_DESCRIPTORS


class _DescriptorPool:
    """A descriptor is lent to one thread at a time, so that seeking is safe where positioned I/O is missing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: OrderedDict[int, Hashable] = OrderedDict()
        self._by_key: dict[Hashable, list[int]] = {}

    def borrow(self, key: Hashable) -> int | None:
        with self._lock:
            return self._remove_idle(key, -1) if key in self._by_key else None

    def _remove_idle(self, key: Hashable, place: int) -> int:
        descriptors = self._by_key[key]
        del self._idle[descriptor := descriptors.pop(place)]
        if not descriptors:
            del self._by_key[key]
        return descriptor

    def release(self, key: Hashable, descriptor: int) -> None:
        with self._lock:
            self._idle[descriptor] = key
            self._by_key.setdefault(key, []).append(descriptor)

    def close_inputs(self) -> None:
        with self._lock:
            keys = [key for key in self._idle.values() if not isinstance(key, _Output)]
            for key in keys:
                os.close(self._remove_idle(key, 0))

    def open(self, path: str, flags: int) -> int:
        self.close(keep=_max_idle_descriptors())
        return os.open(path, flags | _BINARY)

    def close(self, keep: int = 0, flush: bool = False) -> None:
        with self._lock:
            oldest = list(islice(self._idle.values(), max(len(self._idle) - keep, 0)))
            closing = [(self._remove_idle(key, 0), key) for key in oldest]
        with ExitStack() as stack:
            for descriptor, _ in closing:
                stack.callback(os.close, descriptor)
            for descriptor, key in closing:
                if flush and isinstance(key, _Output) and key.durable:
                    os.fsync(descriptor)


_POOL = _DescriptorPool()
_SHORT_READS = threading.Lock()
"""Short reads run on one thread at a time, since several would only contend for the GIL."""


def close_idle_files(flush: bool = False) -> None:
    """`flush` first syncs what was written as durable."""
    _POOL.close(flush=flush)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class LocalFile(Source):
    def __init__(self, path: str) -> None:
        self.name, self.path = path, os.path.abspath(path)
        self.size, self.modified = _stamp(os.stat(path))
        # The pool's key is not the path, because the file may have been replaced by one with the same times.
        self._key = os.urandom(12)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LocalFile) and (self.path, self.modified) == (other.path, other.modified)

    def __hash__(self) -> int:
        return hash(self.path)

    def identity(self) -> object:
        return self.path, self.size, self.modified

    def read_into(self, offset: int, buffer: memoryview) -> None:
        descriptor = self._borrow()
        try:
            self._fill(descriptor, offset, buffer)
        finally:
            _POOL.release(self._key, descriptor)

    def read_runs(self, offsets: range, runs: Sequence[memoryview]) -> None:
        descriptor = self._borrow()
        try:
            with _SHORT_READS:
                counts = map(os.preadv, repeat(descriptor), zip(runs), offsets) if hasattr(os, "preadv") else ()
                total = sum(counts)
            if total != len(runs) * len(runs[0]):
                for offset, run in zip(offsets, runs, strict=True):
                    self._fill(descriptor, offset, run)
        finally:
            _POOL.release(self._key, descriptor)

    def close(self) -> None:
        # Opening it also read configs and indexes, which no tensor refers to.
        _POOL.close_inputs()

    def _borrow(self) -> int:
        descriptor = _POOL.borrow(self._key)
        if descriptor is None:
            self.require_unchanged()
            descriptor = _POOL.open(self.path, os.O_RDONLY)
        return descriptor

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
        descriptor = _POOL.open(path, os.O_WRONLY)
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
        _POOL.release(_Output(path, durable), descriptor)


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
