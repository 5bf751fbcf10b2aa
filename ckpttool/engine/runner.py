"""Running jobs within a memory budget, and checking the stored checksums of whatever they read on the way."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, filterfalse, groupby, islice
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple, Protocol

from ..checkpoint.checkpoint import Checksum
from ..tensors.build import bytes_of, sources_of
from ..tensors.source import Source
from .crc import Crc32, Sum
from .decoding import release_decoded
from .executors import REQUESTS_AT_ONCE, for_each
from .jobs import Job
from .local import close_idle_files
from .plan import Footprint, plan
from .resources import Progress as Progress
from .resources import Resources as Resources
from .task import Outcome, merge_partials

_start = attrgetter("start")


class Runnable(Protocol):
    @property
    def nbytes(self) -> int: ...

    def run(self) -> Outcome: ...


class Results(NamedTuple):
    values: list[Any]
    """One for each job."""
    corrupt: list[tuple[Checksum, int]]
    """Stored checksums that the bytes contradict, each with the CRC that was found."""


def resources_for(resources: Resources, jobs: Sequence[Job]) -> Resources:
    """`resources`, adjusted for remote storage if any of the jobs' tensors is there."""
    tensors = (tensor.uncropped() or tensor for job in jobs for tensor in job.tensors)
    first_views = (view for tensor in tensors for view in islice(tensor.views(), 1))
    return resources.for_remote() if any(view.source.is_remote for view in first_views) else resources


def run(jobs: Sequence[Job], resources: Resources, checksums: Sequence[Checksum] = ()) -> Results:
    """Run the jobs, and verify `checksums` with the same reads."""
    resources = resources_for(resources.for_arithmetic(), jobs)
    return collect(jobs, run_tasks(plan(jobs, resources, checksums).tasks, resources), resources, checksums)


def run_tasks(
    tasks: Sequence[Runnable],
    resources: Resources,
    on_loss: Callable[[str], None] | None = None,
    finished: Mapping[int, Outcome] | None = None,
    on_finish: Callable[[int, Outcome], None] | None = None,
) -> list[Outcome]:
    """Run the tasks that are not `finished` yet. `on_loss` may raise to stop them."""
    earlier, outcomes = finished or {}, {}
    waiting = [index for index in range(len(tasks)) if index not in earlier]
    done, total = 0, sum(task.nbytes for task in tasks)
    running = resources.executor.map(methodcaller("run"), [tasks[index] for index in waiting])
    try:
        for index, outcome in chain(earlier.items(), ((waiting[place], result) for place, result in running)):
            outcomes[index] = outcome
            if on_loss:
                for loss in sorted(outcome.losses):
                    on_loss(loss)
            if on_finish and index not in earlier:
                on_finish(index, outcome)
            done += tasks[index].nbytes
            if resources.progress:
                resources.progress(done, total)
    finally:
        running.close()
        close_idle_files()
        release_decoded()
    return [outcomes[index] for index in range(len(tasks))]


def require_unchanged(jobs: Iterable[Job]) -> None:
    sources = list(sources_of(tensor for job in jobs for tensor in job.tensors))
    threads = REQUESTS_AT_ONCE if any(source.is_remote for source in sources) else 1
    for_each(methodcaller("require_unchanged"), sources, threads)


def collect(
    jobs: Sequence[Job], outcomes: Sequence[Outcome], resources: Resources, checksums: Sequence[Checksum]
) -> Results:
    values: list[Any] = [None] * len(jobs)
    actions = {number: job.action for number, job in enumerate(jobs)}
    for partial in merge_partials((partial for outcome in outcomes for partial in outcome.partials), actions):
        values[partial.job] = partial.result
    read = [piece for outcome in outcomes for piece in outcome.read]
    corrupt = _verify(checksums, read, resources) if checksums else []
    require_unchanged(jobs)
    return Results(values, corrupt)


def among_inputs(corrupt: list[tuple[Checksum, int]], jobs: Sequence[Job]) -> list[tuple[Checksum, int]]:
    """Those whose bytes the jobs use. A plan also reads through gaps, where a tensor that was left out may lie."""
    if not corrupt:
        return []
    sources, used = {checksum.source for checksum, _ in corrupt}, Footprint()
    for view in (view for job in jobs for tensor in job.tensors for view in tensor.views()):
        if view.source in sources:
            used.add_apart(view.source, view.offset, view.offset + view.extent)
    kept = set(used.checksums_read(checksum for checksum, _ in corrupt))
    return [item for item in corrupt if item[0] in kept]


def _verify(checksums: Sequence[Checksum], read: list[Checksum], resources: Resources) -> list[tuple[Checksum, int]]:
    """Check stored checksums by combining the CRCs of the ranges already read. Only the gaps are read now."""
    if not (checksums := list(filterfalse(set(read).__contains__, checksums))):
        return []
    known: dict[Source, list[Checksum]] = defaultdict(list)
    for source, ranges_read in groupby(read, attrgetter("source")):
        known[source] += ranges_read
    for ranges in known.values():
        # By their starts, and the longest first.
        ranges.sort(key=attrgetter("stop"), reverse=True)
        ranges.sort(key=_start)
    gaps: list[Job] = []
    chains: list[list[Sum | int]] = []
    for source, first, end, _ in checksums:
        ranges, links, position = known[source], list[Sum | int](), first
        inside = ranges[bisect_left(ranges, position, key=_start) : bisect_left(ranges, end, key=_start)]
        for _, start, stop, crc in [*inside, Checksum(source, end, end, 0)]:
            if position <= start and stop <= end:
                if position < start:
                    links.append(len(gaps))
                    gaps.append(Job(Crc32(), [bytes_of(source, position, start)]))
                links.append(Sum(crc, stop - start))
                position = stop
        chains.append(links)
    filled = run(gaps, resources).values if gaps else []
    corrupt = []
    for checksum, links in zip(checksums, chains, strict=True):
        total = Sum()
        for link in links:
            total = total.then(link if isinstance(link, Sum) else filled[link])
        if total.crc32 != checksum.crc32:
            corrupt.append((checksum, total.crc32))
    return corrupt
