"""What `repair` and a format tell each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .errors import DamagedError

if TYPE_CHECKING:
    from .checkpoint.checkpoint import Checkpoint
    from .engine.location import Location
    from .findings import Finding
    from .format import ReadRequest, WriteRequest
    from .report import Report


class Frame(NamedTuple):
    """What must be copied with a save for its framework to find it."""

    root: Location
    """The folder that DST stands for."""
    members: Sequence[Location]
    pointers: Mapping[Location, bytes] = {}
    """The files that name the save to resume from, as they must be to name this one."""


class MendRequest(NamedTuple):
    findings: Sequence[Finding]
    """What is still wrong. Reading stops at the first bad file, so there may be more."""
    read: ReadRequest
    write: WriteRequest
    previous: Callable[[], Checkpoint | None]
    """An earlier save that validates. The core proves that it is the same model."""

    @property
    def report(self) -> Report:
        return self.write.report


def is_torn(file: Location, parse: Callable[[Location], object]) -> bool:
    """Whether a file is missing or cannot be parsed. One that is dangerous to load is never passed over."""
    try:
        parse(file)
    except DamagedError as error:
        if error.code in ("unsafe-pickle", "unsafe-path"):
            raise
        return True
    return False
