"""Removing a save so that, if that is interrupted, what is left never looks complete."""

from __future__ import annotations

import os
from contextlib import suppress

from ...engine.local import close_idle_files, sync
from ...engine.location import STAGING_SUFFIX, Location, seals_of
from ...errors import CkptError
from ...format import Save
from ...tensors.build import file_of
from ..chronology import members
from ..runs import Run

TRASH = f".pruned{STAGING_SUFFIX}"


def empty_trash(run: Run) -> None:
    """Remove what an interrupted `delete` left."""
    for name in run.folder.storage.names(run.folder.path):
        if name.startswith(".") and name.endswith(TRASH):
            run.folder.storage.remove((run.folder / name).path)


def delete(run: Run, save: Save) -> None:
    """Remove the completion marker first and then the weights."""
    weights: set[str | None] = set()
    with suppress(CkptError):
        weights = set(map(file_of, run.open(save).checkpoint.weights.values()))
    close_idle_files()

    def urgency(member: Location) -> tuple[bool, bool]:
        files = list(member.files())
        return any(file.source().size for file in files), not any(file.path in weights for file in files)

    storage = run.folder.storage
    to_delete = sorted((member for member in members(save) if member.exists()), key=urgency)
    to_delete += [seal for seal in seals_of(save.path) if seal.parent == save.path.parent]
    if not run.folder.is_local:
        for file in sorted((file for member in to_delete for file in member.files()), key=urgency):
            storage.remove(file.path)
        for member in to_delete:
            if storage.status(member.path):
                storage.remove(member.path)
        return
    # A rename is atomic however large the folder is, and nothing looks for checkpoints under the hidden name.
    trash = (run.folder / f".{save.path.name[:50]}{TRASH}").path
    os.mkdir(trash)
    for number, member in enumerate(to_delete):
        if os.path.lexists(member.path):
            os.rename(member.path, os.path.join(trash, f"{number}-{member.name[:50]}"))
    sync(run.folder.path)
    storage.remove(trash)
