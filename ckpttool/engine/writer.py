"""Writing described files into a folder that allows positioned writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from ..model.checkpoint import Checksum
from ..model.tensor import Tensor
from . import local
from .crc import Sum
from .executors import Threads
from .jobs import Action, Block, Job
from .output import Crc32Of, OutputFile, literal
from .runner import Resources, Results, run, touched


class Write(Action[Sum]):
    def __init__(self, path: str, offset: int, summed: bool, write_back: bool) -> None:
        self.path, self.offset, self.summed, self.write_back = path, offset, summed, write_back

    def run(self, blocks: Sequence[Block], start: int) -> Sum:
        buffers = blocks[0].buffers()
        local.write_at(self.path, self.offset + start * blocks[0].dtype.itemsize, buffers, self.write_back)
        return Sum.of(buffers) if self.summed else Sum()

    def merge(self, first: Sum, second: Sum) -> Sum:
        return first.then(second) if self.summed else first


def write_files(
    files: dict[str, OutputFile],
    checks: Sequence[Job],
    checksums: Sequence[Checksum],
    resources: Resources,
    *,
    on_loss: Callable[[str], None],
    sync: bool,
) -> Results:
    """Write each file to its path, running `checks` on the same reads, and return the results of the checks.

    Tensors go first and headers last, so that an interrupted file is never mistaken for a whole one.
    """
    writes = []
    for path, file in files.items():
        local.allocate(path, file.size)
        summed = {id(segment.tensor) for segment in file.segments if isinstance(segment, Crc32Of)}
        writes += [
            Job(Write(path, offset, id(segment) in summed, sync), [segment])
            for offset, segment in file.placed()
            if isinstance(segment, Tensor)
        ]
    jobs = [*writes, *checks]
    results = run(jobs, resources, touched(checksums, jobs), on_loss)
    crcs = {id(job.tensors[0]): 0 for job in writes}
    for job, total in zip(writes, results.values, strict=False):
        if total and total.length:
            crcs[id(job.tensors[0])] = total.crc32
    try:
        for path, file in files.items():
            _write_literals(path, file, crcs)
    finally:
        local.close_idle_files()
    if sync:
        folders = {os.path.dirname(path) for path in files}
        list(Threads(resources.jobs).map(local.sync, [*files, *folders]))
    return Results(results.values[len(writes) :], results.corrupt)


def _write_literals(path: str, file: OutputFile, crcs: dict[int, int]) -> None:
    runs: list[tuple[int, bytearray]] = []
    for offset, segment in file.placed():
        if isinstance(segment, Tensor):
            continue
        if not runs or runs[-1][0] + len(runs[-1][1]) != offset:
            runs.append((offset, bytearray()))
        runs[-1][1].extend(literal(segment, crcs))
    for offset, data in reversed(runs):
        local.write_at(path, offset, [memoryview(data)])
