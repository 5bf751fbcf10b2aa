"""Writing to storage that takes a file only as consecutive parts, each rendered in memory by one task."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..tensors.build import sources_of
from ..tensors.tensor import Tensor
from .crc import Crc32, Sum
from .jobs import Block, Job
from .output import Crc32Of, OutputFile, Segment, render_segment, size_of
from .plan import plan
from .runner import Resources, Results, among_inputs, collect, require_unchanged, run_tasks
from .schedule import Piece
from .task import Outcome, Task, checksummed_ranges
from .writer import Work

_rendering = threading.local()

Send = Callable[[int, bytearray], Any]
"""Picklable. Takes a part's number, from 1, and its bytes; returns a receipt."""


class Part(NamedTuple):
    size: int
    tensors: list[tuple[int, Tensor, Tensor]]
    """For each tensor in the part: its offset there, the slice that lies in the part, and the whole tensor."""
    literals: list[tuple[int, Any]]

    @property
    def needs_crcs(self) -> bool:
        return any(isinstance(segment, Crc32Of) for _, segment in self.literals)


def split_into_parts(file: OutputFile, size: int) -> Iterator[Part]:
    """Parts of `size` bytes, or a few more where an element or CRC would be cut; only the last may be smaller."""
    part = Part(0, [], [])
    for segment in file.segments:
        whole: Segment = segment if isinstance(segment, Tensor | Crc32Of) else render_segment(segment, {})
        unit = whole.dtype.itemsize if isinstance(whole, Tensor) else 1 if isinstance(whole, bytes) else 4
        position, count = 0, size_of([whole]) // unit
        while position < count:
            if part.size >= size:
                yield part
                part = Part(0, [], [])
            stop = min(count, position - (part.size - size) // unit)
            if isinstance(whole, Tensor):
                inside = whole if stop - position == count else whole.flatten().narrow(0, position, stop)
                part.tensors.append((part.size, inside, whole))
            else:
                part.literals.append((part.size, whole[position:stop] if isinstance(whole, bytes) else whole))
            part, position = part._replace(size=part.size + (stop - position) * unit), stop
    yield part


class _Render(Crc32):
    def __init__(self, offset: int) -> None:
        self.offset = offset

    def run(self, blocks: Sequence[Block], start: int) -> Sum:
        position, buffers = self.offset + start * blocks[0].dtype.itemsize, blocks[0].buffers()
        for buffer in buffers:
            _rendering.part[position : position + len(buffer)] = buffer
            position += len(buffer)
        return Sum.of(blocks[0], buffers)


class _PartTask(NamedTuple):
    nbytes: int
    number: int
    literals: list[tuple[int, bytes]]
    task: Task
    send: Send

    def run(self) -> Outcome:
        part = _rendering.part = bytearray(self.nbytes)
        try:
            for offset, data in self.literals:
                part[offset : offset + len(data)] = data
            return self.task.run()._replace(receipt=self.send(self.number, part))
        finally:
            del _rendering.part


def write_parts(
    work: Work, senders: Sequence[Send], part_sizes: Sequence[int], resources: Resources, in_order: bool
) -> tuple[Results, list[list[Any]]]:
    """Return the results of the checks, and each file's receipts.

    A part that holds a CRC cannot be sent before the CRC is known. Such parts go in a second round, and their tensors
    are read twice; with `in_order`, which sends one part at a time, so do all parts.
    """
    parts = [
        (index, number, part)
        for index, (file, size) in enumerate(zip(work.files, part_sizes, strict=True))
        for number, part in enumerate(split_into_parts(file, size), 1)
    ]
    jobs, first_job = list(work.checks), []
    for _, _, part in parts:
        first_job.append(len(jobs))
        jobs += [Job(Crc32(), [tensor]) for _, tensor, _ in part.tensors]
    checksums = plan(jobs, resources).footprint.checksums_read(work.checksums) if work.checksums else []
    checksummed = checksummed_ranges(checksums)
    crcs: dict[int, int] = {}

    def task(place: int) -> _PartTask:
        index, number, part = parts[place]
        pieces = [
            Piece(first_job[place] + n, 0, _Render(at), [tensor]) for n, (at, tensor, _) in enumerate(part.tensors)
        ]
        literals = [(offset, render_segment(segment, crcs)) for offset, segment in part.literals]
        sources = checksummed.keys() & sources_of(tensor for _, tensor, _ in part.tensors)
        own = {source: checksummed[source] for source in sources}
        return _PartTask(part.size, number, literals, resources.task(pieces, own), senders[index])

    late = [place for place, (_, _, part) in enumerate(parts) if in_order or part.needs_crcs]
    early = sorted(set(range(len(parts))).difference(late))
    unsent = {
        *range(len(work.checks)),
        *(first_job[place] + n for place in late for n in range(len(parts[place][2].tensors))),
    }
    reading = plan([job if number in unsent else None for number, job in enumerate(jobs)], resources, checksums).tasks
    sending = resources.for_part_size(max(part_sizes, default=0))
    outcomes = run_tasks([*map(task, early), *reading], sending, work.on_loss)
    results = collect(jobs, outcomes, resources, checksums)

    sums: dict[tuple[int, int], Sum] = {}
    for place, (index, _, part) in enumerate(parts):
        for n, (_, _, whole) in enumerate(part.tensors):
            # A tensor may be written twice. Restart its CRC once the first copy is complete.
            before = sums.get((index, id(whole)), Sum())
            before = before if before.length < whole.nbytes else Sum()
            sums[index, id(whole)] = before.then(results.values[first_job[place] + n])
    crcs.update({id(s): 0 for file in work.files for s in file.segments if isinstance(s, Tensor)})
    crcs.update({identity: total.crc32 for (_, identity), total in sums.items()})
    one_local_thread = Resources(1, resources.memory, resources.progress)
    last = run_tasks(list(map(task, late)), one_local_thread if in_order else sending, work.on_loss)
    require_unchanged(jobs)

    receipts: list[list[Any]] = [[] for _ in work.files]
    for place, outcome in sorted(zip([*early, *late], [*outcomes[: len(early)], *last], strict=True)):
        receipts[parts[place][0]].append(outcome.receipt)
    return Results(results.values[: len(work.checks)], among_inputs(results.corrupt, jobs)), receipts
