"""--recursive: every checkpoint below a folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ...engine.location import Location
from ...errors import CkptError
from ...format import Match, ReadRequest
from ..chronology import members, newest_of_each
from ..discovery import match, saves_in

_DEPTH = 12
_WEIGHT_ENDINGS = (".safetensors", ".pt", ".pth", ".ckpt", ".gguf", ".keras", ".h5")


class Found(NamedTuple):
    path: Location
    problem: str | None = None
    """Why its run calls it incomplete."""
    is_newest: bool = True


def checkpoints_below(path: Location, request: ReadRequest, depth: int = _DEPTH) -> Iterator[Found]:
    """An empty or torn file is recognised by its name. A config alone is no checkpoint, unless it lies in a run."""
    strength, saves = Match.CONTAINER, []
    # Validating the path reports what went wrong here.
    with suppress(CkptError):
        strength = match(path, request)
        saves = saves_in(path, request) if path.is_dir() and strength <= Match.MODEL else []
    newest = {save.path for save in newest_of_each(saves)}
    yield from (Found(save.path, save.problem, save.path in newest) for save in saves)
    if not saves and (strength > Match.WEAK or (path.is_file() and path.name.endswith(_WEIGHT_ENDINGS))):
        yield Found(path)
    elif depth and path.is_dir():
        taken = [member.path for save in saves for member in members(save)]
        for child in (path / name for name in path.names() if not name.startswith(".")):
            if not any(f"{member}/".startswith(f"{child.path}/") for member in taken):
                yield from checkpoints_below(child, request, depth - 1)
