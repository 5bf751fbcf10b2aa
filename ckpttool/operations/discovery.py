"""What is at a path: its format, or the saves of a run folder."""

from __future__ import annotations

import re

from .. import faults, registry
from ..engine.location import Location
from ..errors import UsageError
from ..format import Format, Match, ReadRequest, Save

_NUMBERED = r"(?i)(?:.*[^a-z])?(step|iter|iteration|epoch|ckpt|checkpoint)[-_=.]?([0-9]{1,18})(?![0-9]).*"


def detect(path: Location, request: ReadRequest) -> Format | None:
    with faults.blamed_on(path):
        scores = {adapter: adapter.detect(path, request) for adapter in registry.formats().values()}
    best = max(scores.values(), default=Match.NO)
    winners = [adapter for adapter, score in scores.items() if score == best > Match.NO]
    if len(winners) > 1:
        names = " and ".join(adapter.name for adapter in winners)
        raise UsageError(f"it could be read as {names}", file=path, remedy="Choose with --from.")
    return winners[0] if winners else None


def saves_in(folder: Location) -> list[Save]:
    """The checkpoints of a run folder, oldest first."""
    with faults.blamed_on(folder):
        found = {save.path: save for adapter in registry.formats().values() for save in adapter.saves(folder)}
    return sorted(found.values(), key=lambda save: save.step) or _numbered_saves(folder)


def _numbered_saves(folder: Location) -> list[Save]:
    """What a script of the user's own leaves: `step_100.pt`, `ckpt-100/`, `epoch=1-step=100.ckpt`."""
    series: dict[str, list[Save]] = {}
    for match, path in folder.matches(_NUMBERED):
        if not re.search("rank|shard|part|optim|rng|-of-", path.name.lower()):
            series.setdefault(re.sub(r"[0-9]+(\.[0-9]+)?", "#", path.name), []).append(
                Save(_number_after("step|iter|iteration", path.name, int(match[2])), path)
            )
    request = ReadRequest({}, {})
    known = {name: saves for name, saves in series.items() if any(detect(save.path, request) for save in saves)}
    if len(known) != 1:
        return []
    name, saves = known.popitem()
    # ckpt_0, ckpt_1, ... may as well be the ranks of one save, and one rank must never pass for the whole.
    may_be_ranks = sorted(save.step for save in saves) == list(range(len(saves))) and not re.search(
        "step|iter|epoch", name
    )
    # Some scripts count the steps of each epoch anew.
    return [] if may_be_ranks else sorted(saves, key=lambda s: (_number_after("epoch", s.path.name, 0), s.step))


def _number_after(labels: str, name: str, otherwise: int) -> int:
    found = re.findall(rf"(?i)(?<![a-z])(?:{labels})[-_=.]?([0-9]{{1,18}})(?![0-9])", name)
    return int(found[-1]) if found else otherwise
