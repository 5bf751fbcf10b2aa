"""Running jobs within a memory budget, and checking the stored checksums of whatever they read on the way."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..errors import UsageError
from ..model.build import bytes_of
from ..model.checkpoint import Checksum
from ..model.source import Source
from ..text import parse_size
from .crc import Crc32, Sum
from .executors import Executor, Threads
from .jobs import Job
from .local import close_idle_files
from .schedule import GROUP_FACTOR, Piece, merged, partition
from .task import Outcome, Task, joined

DEFAULT_MEMORY = 128 << 20
_BLOCK_BYTES = 2 << 20
_SMALLEST_BLOCK = 4 << 10
_BLOCKS_PER_TASK = 32
_BLOCKS_PER_THREAD = 3 * GROUP_FACTOR
"""A thread holds a group of blocks, and the temporaries of computing one."""

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


class Resources:
    """How much of the machine to use. `memory` bounds the buffers of all threads together."""

    def __init__(
        self, jobs: int | None = None, memory: int | str | None = None, progress: Progress | None = None
    ) -> None:
        if jobs is not None and jobs < 1:
            raise UsageError(f"--jobs must be at least 1, not {jobs}")
        self.memory = DEFAULT_MEMORY if memory is None else parse_size(memory)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        affordable = max(1, self.memory // (_SMALLEST_BLOCK * _BLOCKS_PER_THREAD))
        self.jobs = min(jobs or min(max(cores, 2), 8), affordable)
        self.progress = progress
        self.executor: Executor = Threads(self.jobs)

    @property
    def block_bytes(self) -> int:
        share = self.memory // (self.jobs * _BLOCKS_PER_THREAD)
        return max(_SMALLEST_BLOCK, min(_BLOCK_BYTES, 1 << share.bit_length() >> 1))

    @property
    def transposed_bytes(self) -> int:
        return max(self.block_bytes, self.memory // (self.jobs * 2))


class Results(NamedTuple):
    values: list[Any]
    """One for each job."""
    corrupt: list[tuple[Checksum, int]]
    """Stored checksums that the bytes contradict, each with the CRC that was found."""


def plan_tasks(jobs: Sequence[Job], resources: Resources, checksums: Iterable[Checksum] = ()) -> list[Task]:
    block, transposed = resources.block_bytes, resources.transposed_bytes
    summed = {checksum.source for checksum in checksums}
    pieces = (Piece(number, 0, job.action, job.tensors) for number, job in enumerate(jobs))
    coarse = block * _BLOCKS_PER_TASK
    return [
        Task(group.pieces, block, transposed, frozenset(span.source for span in group.spans if span.source in summed))
        for group in partition(pieces, coarse, max(coarse, transposed))
    ]


def run(
    jobs: Sequence[Job],
    resources: Resources,
    checksums: Sequence[Checksum] = (),
    on_loss: Callable[[str], None] = lambda _: None,
) -> Results:
    """Run the jobs, and verify `checksums` with the same reads. `on_loss` may raise to stop the run."""
    tasks = plan_tasks(jobs, resources, checksums)
    done, total = 0, sum(task.nbytes for task in tasks)
    outcomes: dict[int, Outcome] = {}
    finished = resources.executor.map(Task.run, tasks)
    try:
        for index, outcome in finished:
            outcomes[index] = outcome
            for loss in sorted(outcome.losses):
                on_loss(loss)
            done += tasks[index].nbytes
            if resources.progress:
                resources.progress(done, total)
    finally:
        finished.close()
        close_idle_files()
    return collect(jobs, [outcomes[index] for index in range(len(tasks))], resources, checksums)


def collect(
    jobs: Sequence[Job], outcomes: Sequence[Outcome], resources: Resources, checksums: Sequence[Checksum]
) -> Results:
    values: list[Any] = [None] * len(jobs)
    actions = {number: job.action for number, job in enumerate(jobs)}
    for partial in joined((partial for outcome in outcomes for partial in outcome.partials), actions):
        values[partial.job] = partial.result
    corrupt = (
        _verify(checksums, [piece for outcome in outcomes for piece in outcome.read], resources) if checksums else []
    )
    for source in {view.source for job in jobs for tensor in job.tensors for view in tensor.views()}:
        source.require_unchanged()
    return Results(values, corrupt)


def touched(checksums: Iterable[Checksum], jobs: Iterable[Job]) -> list[Checksum]:
    """The checksums that cover any byte that the jobs read."""
    checksums = list(checksums)
    if not checksums:
        return []
    views = (view for job in jobs for tensor in job.tensors for view in tensor.views())
    ranges: dict[Source, list[tuple[int, int]]] = defaultdict(list)
    for source, start, stop in merged((v.source, v.offset, v.offset + v.extent) for v in views):
        ranges[source].append((start, stop))
    return [
        checksum
        for checksum in checksums
        if (index := bisect_left(ranges[checksum.source], (checksum.stop, 0)))
        and ranges[checksum.source][index - 1][1] > checksum.start
    ]


def _verify(checksums: Sequence[Checksum], read: list[Checksum], resources: Resources) -> list[tuple[Checksum, int]]:
    """Chain the CRCs of the ranges already read, and read only the gaps between them."""
    known: dict[Source, list[tuple[int, int, int]]] = defaultdict(list)
    for source, start, stop, crc in read:
        known[source].append((start, stop, crc))
    for ranges in known.values():
        ranges.sort(key=lambda item: (item[0], -item[1]))
    gaps: list[Job] = []
    chains: list[list[Sum | int]] = []
    for source, first, end, _ in checksums:
        ranges, chain, position = known[source], list[Sum | int](), first
        inside = ranges[bisect_left(ranges, position, key=_start) : bisect_left(ranges, end, key=_start)]
        for start, stop, crc in [*inside, (end, end, 0)]:
            if position <= start and stop <= end:
                if position < start:
                    chain.append(len(gaps))
                    gaps.append(Job(Crc32(), [bytes_of(source, position, start)]))
                chain.append(Sum(crc, stop - start))
                position = stop
        chains.append(chain)
    filled = run(gaps, resources).values if gaps else []
    corrupt = []
    for checksum, chain in zip(checksums, chains, strict=True):
        total = Sum()
        for link in chain:
            total = total.then(link if isinstance(link, Sum) else filled[link])
        if total.crc32 != checksum.crc32:
            corrupt.append((checksum, total.crc32))
    return corrupt


def _start(item: tuple[int, int, int]) -> int:
    return item[0]
