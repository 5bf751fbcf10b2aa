"""State that each rank keeps for itself, such as a data loader's, and so cannot follow a new number of ranks."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ckpttool.adapter import Checkpoint, Finding, shorten, walk

from ..torch.training import NATIVE
from . import RANK_STATE, SHARED_LOADER

_OF_A_RANK = re.compile(r"(.*?)(?:\bdp_rank_|(?:loader|data)\w*[._]rank_?)([0-9]{1,9})\b")
_TORCHDATA = re.compile(r"(.*?)\.?\b(_num_yielded|_snapshot)\b")


class Obstacle(NamedTuple):
    problem: str
    remedy: str


def stuck_state(keys: Collection[str], dp: int) -> Obstacle | None:
    """Each rank asks `dcp.load` for its own entry, as torchtitan's data loaders do."""
    found = [match for key in keys if "rank" in key and (match := _OF_A_RANK.match(key))]
    if not found or {int(match[2]) for match in found} == set(range(dp)):
        return None
    owners = ",".join(dict.fromkeys(match[0].partition(".")[0] for match in found))
    return Obstacle(
        f"{shorten(dict.fromkeys(m[0] for m in found))} hold each rank's own state, which does not suit {dp} ranks",
        f"The resume must not load it (in torchtitan, --checkpoint.exclude_from_loading {owners}), "
        "and so starts the data afresh.",
    )


def shared_loader(keys: Collection[str]) -> Obstacle | None:
    """torchdata's state under one key for all ranks, of which DCP keeps one rank's."""
    likely = (key for key in keys if "_num_yielded" in key or "_snapshot" in key)
    found = {match[1]: None for key in likely if (match := _TORCHDATA.match(key)) and not _OF_A_RANK.match(key)}
    if not found:
        return None
    return Obstacle(
        f"{shorten(found)} counts the samples that one rank has read, which is another place on other ranks",
        "The resume must not load it, and should skip the batches already trained on.",
    )


def loader_findings(checkpoint: Checkpoint, dp: int) -> Iterator[Finding]:
    tree = checkpoint.native[NATIVE]["tree"]
    keys = [".".join(map(str, path)) for path, _ in walk(tree) if path and isinstance(path[-1], str)]
    if stuck := stuck_state(keys, dp):
        yield RANK_STATE.finding(stuck.problem, file=checkpoint.path, remedy=stuck.remedy)
    elif (shared := shared_loader(keys)) and dp != checkpoint.layout.dp:
        yield SHARED_LOADER.finding(shared.problem, file=checkpoint.path, remedy=shared.remedy)
