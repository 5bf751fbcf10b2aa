"""The record of finished tasks that lets an interrupted write go on."""

from __future__ import annotations

import hashlib
import io
import os
import pickle
import struct
import sys
from collections.abc import Sequence
from typing import Any

from .. import __version__
from ..checkpoint.checkpoint import Checksum
from ..errors import StaleJournalError
from ..tensors.computed import Computed
from ..tensors.elementwise import Mapped, walk_nodes
from ..tensors.source import MemorySource
from ..tensors.spliced import Spliced
from ..tensors.tensor import Tensor
from .output import OutputFile
from .plan import Schedule, TaskSizes
from .resources import SMALLEST_BLOCK
from .task import Outcome

_TASK_SIZES = struct.Struct("<QQ")


class _ResultsOnly(pickle.Unpickler):
    """Others may be able to write the journal, so it can unpickle only ckpttool's own named tuples."""

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), name, None) if module.partition(".")[0] == "ckpttool" else None
        if not (isinstance(found, type) and issubclass(found, tuple)):
            raise pickle.UnpicklingError(f"{module}.{name} is no record")
        return found


def _fingerprint(intent: str, files: Sequence[OutputFile], schedule: Schedule) -> bytes:
    """A hash of the options, the output's structure, each piece's origin, and the sources' sizes and times."""
    tasks, footprint, _ = schedule
    digest = hashlib.sha256(f"{__version__} {intent}".encode(errors="replace"))
    for file in files:
        digest.update(ascii((file.path, file.size)).encode())
        for segment in file.segments:
            if isinstance(segment, bytes):
                digest.update(segment)
    digest.update(repr(footprint.signature).encode())
    for task in tasks:
        digest.update(repr([(part.job, part.start) for part in task.work]).encode())
    for place, node in walk_nodes(s for file in files for s in file.segments if isinstance(s, Tensor)):
        if isinstance(node, Mapped | Computed):
            digest.update(pickle.dumps((place, type(node.operation).__qualname__, vars(node.operation))))
        elif isinstance(node, Spliced):
            digest.update(pickle.dumps((place, node.identity())))
    for source in footprint.sources:
        digest.update(source.data if isinstance(source, MemorySource) else ascii(source.identity()).encode())
    return digest.hexdigest().encode()


def read_task_sizes(path: str) -> TaskSizes | None:
    """The interrupted run's task sizes. Reusing them lets a resume have other --jobs and --memory."""
    with open(path, "rb") as file:
        start = file.read(_TASK_SIZES.size)
    task_sizes = TaskSizes(*_TASK_SIZES.unpack(start)) if len(start) == _TASK_SIZES.size else None
    return task_sizes if task_sizes and min(task_sizes) >= SMALLEST_BLOCK else None


class Journal:
    """A file with the task sizes and a fingerprint, then a length and a pickled outcome for each finished task."""

    def __init__(self, path: str, intent: str, files: Sequence[OutputFile], schedule: Schedule) -> None:
        self.path, self._numbers = path, schedule.footprint.sources
        self._header = _TASK_SIZES.pack(*schedule.task_sizes) + _fingerprint(intent, files, schedule)

    def earlier(self) -> dict[int, Outcome]:
        """What an interrupted run of the same plan finished."""
        with open(self.path, "rb") as file:
            if file.read(len(self._header)) != self._header:
                message = "the interrupted run had another source or other options, or its source has changed since"
                raise StaleJournalError(
                    message, file=os.path.dirname(self.path), remedy="Run without --resume to start again."
                )
            sources, finished = list(self._numbers), {}
            while record := file.read(int.from_bytes(file.read(4), "little") & 0xFFFFFFF):
                try:
                    index, partials, losses, read = _ResultsOnly(io.BytesIO(record)).load()
                    finished[index] = Outcome(partials, set(losses), [Checksum(sources[n], *rest) for n, *rest in read])
                except Exception:
                    break
        return finished

    def start(self, finished: dict[int, Outcome]) -> None:
        with open(f"{self.path}.new", "wb") as file:
            file.writelines([self._header, *(self._record(*item) for item in finished.items())])
        os.replace(f"{self.path}.new", self.path)

    def add(self, index: int, outcome: Outcome) -> None:
        with open(self.path, "ab") as file:
            file.write(self._record(index, outcome))

    def _record(self, index: int, outcome: Outcome) -> bytes:
        read = [(self._numbers[source], *rest) for source, *rest in outcome.read if source in self._numbers]
        data = pickle.dumps((index, outcome.partials, sorted(outcome.losses), read))
        return len(data).to_bytes(4, "little") + data
