"""How much of the machine, or the cluster, to use."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from copy import copy

from ..errors import UsageError
from ..tensors.source import Source
from ..text import parse_size
from .executors import Executor, Threads
from .schedule import GROUP_FACTOR, Piece, Rows
from .task import Checksummed, Task

DEFAULT_MEMORY = 128 << 20
_COPIED_BLOCK, _LARGEST_BLOCK, SMALLEST_BLOCK = 2 << 20, 4 << 20, 4 << 10
_MOST_THREADS = 8
_BLOCKS_PER_THREAD = 3 * GROUP_FACTOR
"""A thread holds a group of blocks, and the temporaries of computing one."""

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


class Resources:
    """`memory` bounds the buffers of all threads together. `cluster` is the address of a Dask scheduler."""

    def __init__(
        self,
        jobs: int | None = None,
        memory: int | str | None = None,
        progress: Progress | None = None,
        cluster: str | None = None,
    ) -> None:
        if jobs is not None and jobs < 1:
            raise UsageError(f"--jobs must be at least 1, not {jobs}")
        self.memory = DEFAULT_MEMORY if memory is None else parse_size(memory)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._asked, self._largest_block = jobs, _COPIED_BLOCK
        self.jobs = self._limit_jobs(jobs or min(max(cores, 2), _MOST_THREADS))
        self.progress, self.cluster = progress, cluster

    def _limit_jobs(self, jobs: int) -> int:
        return max(1, min(jobs, self.memory // (SMALLEST_BLOCK * _BLOCKS_PER_THREAD)))

    def for_remote(self) -> Resources:
        """Requests wait for the network, not the processor, so there are more threads than cores."""
        remote = self.for_arithmetic()
        remote.jobs = self._limit_jobs(self._asked or _MOST_THREADS // 2)
        return remote

    def for_arithmetic(self) -> Resources:
        """Use larger blocks. Copying is fastest in cache-sized ones, but arithmetic gains from fewer calls."""
        larger = copy(self)
        larger._largest_block = _LARGEST_BLOCK
        return larger

    def for_part_size(self, size: int) -> Resources:
        """Limit the threads so that each can hold an upload part of `size` bytes, and the copies made to send it."""
        fewer = copy(self)
        fewer.jobs = max(1, min(self.jobs, self.memory // max(3 * size, 1)))
        return fewer

    @property
    def executor(self) -> Executor:
        if self.cluster is None:
            return Threads(self.jobs)
        from .cluster import Cluster

        return Cluster(self.cluster)

    @property
    def block_bytes(self) -> int:
        share = self.memory // (self.jobs * _BLOCKS_PER_THREAD)
        return max(SMALLEST_BLOCK, min(self._largest_block, 1 << share.bit_length() >> 1))

    @property
    def transposed_bytes(self) -> int:
        """The memory for transposing: a thread's share, minus what it needs for ordinary blocks."""
        return max(self.block_bytes, self.memory // self.jobs - GROUP_FACTOR * self.block_bytes)

    def task(self, work: Sequence[Piece | Rows], checksummed: Mapping[Source, Checksummed]) -> Task:
        return Task(work, self.block_bytes, self.transposed_bytes, checksummed)
