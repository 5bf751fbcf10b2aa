"""--check: read the staged output back before it is committed."""

from __future__ import annotations

import os

from ..engine.jobs import Job
from ..engine.location import Location
from ..engine.measures import Compare
from ..engine.runner import Resources, run
from ..errors import CkptError, DamagedError
from ..format import Format, WriteRequest
from ..tensors.build import stored
from ..tensors.tensor import Tensor
from .opening import open_sound
from .writing import Plan


class Reread:
    """Compare every stored tensor with its source, then open the output as a user would and verify its checksums."""

    def __init__(self, plan: Plan, target: Format, request: WriteRequest, resources: Resources) -> None:
        self.plan, self.target, self.request, self.resources = plan, target, request, resources

    def __call__(self, output: Location) -> None:
        places, jobs = [], []
        for file in self.plan.files:
            path = output.parent / file.path if file.beside else output / file.path if file.path else output
            _forget_cached_pages(path)
            for offset, segment in file.with_offsets():
                if isinstance(segment, Tensor):
                    places.append(f"{file.path or output.name} at offset {offset:,}")
                    written = stored(path.source(), offset, segment.dtype, segment.shape)
                    jobs.append(Job(Compare(exact=True), [segment, written]))
        try:
            layout = {"vpp": self.request.layout.vpp} if self.request.layout.vpp else {}
            reread = open_sound(output, self.target.name, assume=layout).checkpoint if self.target.can_read else None
        except DamagedError as error:
            raise self._failure(str(error)) from error
        results = run(jobs, self.resources, reread.checksums if reread else ())
        for place, gaps in zip(places, results.values, strict=True):
            if gaps and gaps[0].differing:
                raise self._failure(f"{gaps[0].differing:,} elements differ from the source in {place}")
        for checksum, _ in results.corrupt:
            raise self._failure(f"a checksum in {checksum.source} is wrong")
        self.request.report.add("note", "the output was read back and equals the source")

    def _failure(self, why: str) -> CkptError:
        return CkptError(f"the output failed its check and was discarded: {why}", file=self.plan.destination)


def _forget_cached_pages(path: Location) -> None:
    """Drop the file from the page cache, so that the check reads the disk if the file was synced."""
    if path.is_local and hasattr(os, "posix_fadvise"):
        with open(path.path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
