"""Making a rank's files again from those of its data-parallel twin."""

from __future__ import annotations

import re

from ckpttool.adapter import Changes, Location, MendRequest, Segment, bytes_of, is_torn, limits, shorten

from ..llmc import header as llmc_header
from ..llmc import is_model_file
from . import RANK_FOLDER, SCHEDULER_FILE, STATE_FILE, container, trainer_state
from .rank_files import grid_of


def mend(folder: Location, request: MendRequest) -> Changes:
    ranks = {int(match[1]): path for match, path in folder.matches(RANK_FOLDER)} if request.findings else {}
    whole = {rank: [n for n in path.names() if not is_torn(path / n, _parse)] for rank, path in ranks.items()}
    first = next((ranks[rank] for rank in ranks if STATE_FILE in whole[rank]), None)
    if first is None:
        return {}
    grid, changes = grid_of(trainer_state.load(first / STATE_FILE)), dict[Location, list[Segment]]()
    stride = grid.cp * grid.tp
    for rank in range(limits.check(grid.size, limits.RANKS, "the number of ranks", first)):
        own, dp = ranks.get(rank, folder / f"rank_{rank:06d}"), grid.coordinates(rank)["dp"]
        for other in range(grid.dp):
            twin = rank + (other - dp) * stride
            for name in (name for name in whole.get(twin, ()) if name not in whole.get(rank, ())):
                if own / name not in changes and (data := _copy(ranks[twin] / name, dp - other)):
                    changes[own / name] = data
    if changes:
        names = (f"{file.parent.name}/{file.name}" for file in changes)
        request.report.add("changed", f"{shorten(names)} is made again from another data-parallel rank's")
    return changes


def _parse(file: Location) -> None:
    if file.name == STATE_FILE:
        trainer_state.load(file)
    elif file.name == SCHEDULER_FILE:
        container.load_scheduler(file.open())
    elif is_model_file(file):
        llmc_header.parse(file.open()).tensors(file.source())
    else:
        container.load(file.open())


def _copy(file: Location, shift: int) -> list[Segment] | None:
    """None for ZeRO's flat moments, which are each rank's own."""
    if file.name == STATE_FILE:
        counter = re.compile(rf'("(?:{"|".join(trainer_state.COUNTERS)})"\s*:\s*)([0-9]+)')
        return [counter.sub(lambda match: f"{match[1]}{int(match[2]) + shift}", file.read_text()).encode()]
    if file.name.startswith("optimizer."):
        moments = [tensor for tensor in container.load(file.open()).tensors.values() if tensor.numel > 1]
        if moments and all(tensor.ndim < 2 for tensor in moments):
            return None
    return [bytes_of(file.source())]
