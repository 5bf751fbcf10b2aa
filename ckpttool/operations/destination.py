"""Deciding whether DST may be written."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from .. import registry
from ..engine.location import STAGING_SUFFIX, Location, locate
from ..engine.output import OutputFile
from ..errors import RefusedError
from ..format import ReadRequest
from ..text import shorten
from .discovery import detect, saves_in


def entries(destination: Location, files: Sequence[OutputFile]) -> list[Location]:
    """The paths that the write creates or replaces: DST, and any files beside it. Their status is not cached."""
    paths = [destination.parent / file.path if file.beside else destination for file in files]
    return [locate(str(path)) for path in dict.fromkeys([destination, *paths])]


def require_no_overlap(destinations: Iterable[Location], sources: Iterable[object]) -> None:
    """Sources are never modified, so DST may not be a source, hold one, or lie inside one."""
    real_sources = {canonical_path(source): source for source in sources}
    for destination in destinations:
        target = canonical_path(destination)
        for real, source in real_sources.items():
            if real.startswith(target) or target.startswith(real):
                relation = "is" if real == target else "holds" if real.startswith(target) else "lies inside"
                message = f"the destination {relation} the source {source}, and a source is never modified"
                raise RefusedError(message, file=destination, remedy="Write to another place.")


def canonical_path(given: object) -> str:
    """The path with links resolved and a trailing slash, for prefix comparisons."""
    path = str(given)
    if not locate(path).is_local:
        from ..engine.remote import canonical

        path = canonical(path)
    return (path.rstrip("/") if "://" in path else os.path.realpath(path).rstrip(os.sep).replace(os.sep, "/")) + "/"


def require_replaceable(destination: Location, force: bool, written: Collection[str] = ()) -> None:
    """Refuse an existing DST, unless it is an empty folder or, with `force`, one file or one checkpoint.

    The folder may also hold entries named in `written`, which this write replaces.
    """
    if not destination.exists():
        if destination.is_local and os.path.exists(destination.path):
            raise RefusedError("it is neither a file nor a folder", file=destination, remedy="Write to another place.")
        return
    if destination.is_dir():
        _require_unused(destination)
        if not destination.names():
            return
    if not force:
        raise RefusedError("it already exists", file=destination, remedy="Pass --force to replace it.")
    if destination.is_dir() and (problem := _more_than_a_checkpoint(destination, written)):
        remedy = "--force replaces only one checkpoint. Write to another place, or remove the folder yourself."
        raise RefusedError(problem, file=destination, remedy=remedy)


def _require_unused(folder: Location) -> None:
    """Refuse the working directory, and a folder with hidden content, since a commit replaces the whole folder."""
    remedy = f"Name a new folder, such as {folder / 'out'}."
    with suppress(FileNotFoundError):
        if folder.is_local and canonical_path(os.getcwd()).startswith(canonical_path(folder)):
            message = "it is or holds the working directory, and replacing it would leave the shell in a deleted folder"
            raise RefusedError(message, file=folder, remedy=remedy)
    hidden = (
        name for name in folder.storage.names(folder.path) if name.endswith((STAGING_SUFFIX, ".ipynb_checkpoints"))
    )
    if in_use := [name for name in hidden if folder.storage.names((folder / name).path)]:
        raise RefusedError(f"it holds {shorten(in_use)}, which would be lost", file=folder, remedy=remedy)


def _more_than_a_checkpoint(folder: Location, written: Collection[str]) -> str | None:
    saves = saves_in(folder)
    if len(saves) > 1:
        return f"it holds several checkpoints: {shorten(save.path.name for save in saves)}"
    detected = detect(folder, ReadRequest({}, {}))
    owners = [detected] if detected else [adapter for adapter in registry.formats().values() if adapter.saves(folder)]
    if not owners:
        return f"it is no checkpoint; it holds {shorten(folder.names())}"
    unexpected = min((adapter.unexpected_files(folder) for adapter in owners), key=len)
    unexpected = [name for name in unexpected if name not in written]
    return f"it also holds {shorten(unexpected)}" if unexpected else None
