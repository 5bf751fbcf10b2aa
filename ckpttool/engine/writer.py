"""Writing described files into a folder that allows positioned writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ..checkpoint.checkpoint import Checksum
from ..tensors.build import bytes_of
from ..tensors.elementwise import rounding_of
from ..tensors.tensor import Tensor
from . import local
from .adjacent import with_runs_joined
from .crc import Crc32, Sum
from .executors import for_each
from .jobs import Block, Job
from .journal import Journal, read_task_sizes
from .output import Crc32Of, OutputFile, render_segment
from .plan import plan
from .runner import Resources, Results, among_inputs, collect, resources_for, run, run_tasks
from .task import Outcome


class Work(NamedTuple):
    """The files to write, and what to check with the same reads."""

    files: Sequence[OutputFile]
    checks: Sequence[Job]
    checksums: Sequence[Checksum]
    on_loss: Callable[[str], None]
    intent: str
    """The user's options, which a resumed run must share."""


class Write(Crc32):
    def __init__(self, path: str, offset: int, itemsize: int, durable: bool) -> None:
        self.path, self.offset, self.itemsize, self.durable = path, offset, itemsize, durable

    def run(self, blocks: Sequence[Block], start: int) -> Sum:
        buffers = blocks[0].buffers()
        total = Sum.of(blocks[0], buffers)
        local.write_at(self.path, self.offset + start * self.itemsize, buffers, self.durable)
        return total


def write_files(
    work: Work, paths: Sequence[str], journal_path: str, resources: Resources, sync: bool
) -> tuple[Results, int]:
    """Return the results of the checks, and how many bytes an interrupted run had already written.

    Tensors go first and headers last, so that an interrupted file is never mistaken for a whole one.
    """
    work = work._replace(files=list(map(_with_runs_joined, work.files)))
    writes = [
        Job(Write(path, offset, segment.dtype.itemsize, sync), [segment])
        for path, file in zip(paths, work.files, strict=True)
        for offset, segment in file.with_offsets()
        if isinstance(segment, Tensor)
    ]
    jobs = [*writes, *work.checks]
    casts = sum(rounding_of(job.tensors[0]) is not None for job in writes)
    resources = resources_for(resources.for_arithmetic() if 2 * casts > len(writes) else resources, jobs)
    is_resumed = os.path.exists(journal_path)
    schedule = plan(jobs, resources, work.checksums, read_task_sizes(journal_path) if is_resumed else None)
    tasks, checksums = schedule.tasks, schedule.footprint.checksums_read(work.checksums)
    journal = Journal(journal_path, work.intent, work.files, schedule) if len(tasks) > 1 or is_resumed else None
    finished = journal.earlier() if journal and is_resumed else {}
    for path, file in zip(paths, work.files, strict=True):
        local.allocate(path, file.size)
    finished = _verify_finished(finished, writes, resources)
    if journal:
        journal.start(finished)
    outcomes = run_tasks(tasks, resources, work.on_loss, finished, journal.add if journal else None)
    results = collect(jobs, outcomes, resources, checksums)

    crcs = {id(job.tensors[0]): (total or Sum()).crc32 for job, total in zip(writes, results.values, strict=False)}
    try:
        for path, file in zip(paths, work.files, strict=True):
            _write_literals(path, file, crcs)
    finally:
        local.close_idle_files()
    if sync:
        for_each(local.sync, paths, resources.jobs)
    reused = sum(
        part.result.length for outcome in finished.values() for part in outcome.partials if part.job < len(writes)
    )
    return Results(results.values[len(writes) :], among_inputs(results.corrupt, jobs)), reused


def _with_runs_joined(file: OutputFile) -> OutputFile:
    """A file that needs a tensor's own CRC has other bytes between its tensors anyway."""
    return file if Crc32Of in map(type, file.segments) else file._replace(segments=[*with_runs_joined(file.segments)])


def _verify_finished(finished: dict[int, Outcome], writes: Sequence[Job], resources: Resources) -> dict[int, Outcome]:
    """Keep the finished tasks whose staged bytes have the recorded CRCs. A crash can lose unsynced data."""
    claims, jobs = [], []
    files: dict[str, local.LocalFile] = {}
    for index, outcome in finished.items():
        for part in outcome.partials:
            if part.job < len(writes) and isinstance(write := writes[part.job].action, Write):
                start, stop = (write.offset + element * write.itemsize for element in (part.start, part.stop))
                claims.append((index, part.result))
                file = files.setdefault(write.path, local.LocalFile(write.path))
                jobs.append(Job(Crc32(), [bytes_of(file, start, stop)]))
    found = run(jobs, resources).values if jobs else []
    broken = {index for (index, expected), total in zip(claims, found, strict=True) if total != expected}
    return {index: outcome for index, outcome in finished.items() if index not in broken}


def _write_literals(path: str, file: OutputFile, crcs: dict[int, int]) -> None:
    parts: list[tuple[int, bytes]] = []
    for is_tensor, run_of in groupby(file.with_offsets(), lambda item: isinstance(item[1], Tensor)):
        if not is_tensor:
            placed: list[tuple[int, Any]] = list(run_of)
            parts.append((placed[0][0], b"".join([render_segment(segment, crcs) for _, segment in placed])))
    for offset, data in reversed(parts):
        local.write_at(path, offset, [memoryview(data)])
