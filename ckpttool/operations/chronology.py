"""The order in which a run's checkpoints were written, and whether the highest step is also the newest."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence

from ..engine.location import Location
from ..engine.storage import Status
from ..errors import RefusedError
from ..format import Save
from ..text import shorten
from .save_names import series_of

SAME_TIME = 1.0
"""Times this many seconds apart count as equal. Copying reorders times, and object stores round them."""
_RESTART = re.compile(r"20[0-9]{2}(?:[-_T.:]?[0-9]{2}){2,5}|-v[0-9]+(?=\.)")
"""The date or version that a script adds to the names of a restarted run."""


def members(save: Save) -> list[Location]:
    return list(dict.fromkeys([save.path, *save.members]))


def _statuses(save: Save) -> list[Status]:
    return [status for member in members(save) for file in member.files() if (status := file.status())]


def written_at(save: Save) -> float:
    """The time of its largest file, since people add notes and scores to old saves."""
    return max(((status.size, status.modified) for status in _statuses(save)), default=(0, 0))[1]


def _run_of(save: Save) -> str:
    return _RESTART.sub("", series_of(save))


def _ordinary(saves: Sequence[Save]) -> list[Save]:
    return [save for save in saves if "best" not in save.path.name.lower()] or list(saves)


def newest_of_each(saves: Sequence[Save]) -> list[Save]:
    """A folder may hold several series, such as those of two models."""
    return list({_run_of(save): save for save in _ordinary(saves)}.values())


def require_one_series(saves: Sequence[Save], folder: Location) -> list[Save]:
    """The saves without copies of the best one. Refuse a folder with several series, which has no one latest."""
    newest = [save.path.name for save in newest_of_each(saves)]
    if len(newest) > 1:
        message = f"it holds {len(newest)} series of checkpoints, which end in {shorten(newest, 5)}"
        raise RefusedError(message, file=folder, remedy="Give the path of the checkpoint that you mean.")
    return _ordinary(saves)


def require_newest(chosen: Save, earlier: Sequence[Save]) -> None:
    """After a restart or a rollback, the highest step belongs to a run that was given up."""
    # A copy in another form, made later from an old save, is of another series.
    earlier = [
        save for save in earlier if _run_of(save) == _run_of(chosen) or (save.pinned and save.step < chosen.step)
    ]
    last = max(earlier, key=written_at, default=chosen)
    gap = written_at(last) - written_at(chosen)
    if gap <= SAME_TIME:
        # Rolling back may be no more than editing the framework's pointer file.
        if not chosen.pinned:
            for save in earlier:
                if save.step < chosen.step and (save.pinned or "").endswith("names it"):
                    warnings.warn(
                        f"{chosen.path} is used, but the run resumes from {save.path.name}: {save.pinned}", stacklevel=2
                    )
        return
    raise RefusedError(
        f"{last.path.name} was written {_duration(gap)} after {chosen.path.name}, so the run was restarted, "
        "rolled back, or copied without its times",
        file=chosen.path.parent,
        remedy="Give the path of the checkpoint that you mean; `latest` takes --order time or --order step.",
    )


def _duration(seconds: float) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    return next((f"{seconds / n:.0f} {unit}" for unit, n in units if seconds >= 2 * n), f"{seconds:.1f} seconds")
