"""Loading each rank's files, and checking that they are all from one save."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckpttool.adapter import Finding, Location, Mesh, Tensor, faults, require_ranks

from ..codecs.data_position import DATA_POSITION
from ..llmc import header as llmc_header
from ..llmc import is_model_file
from ..llmc.header import Header
from . import MODES, RANK_FOLDER, SCHEDULER_FILE, STATE_FILE, container, trainer_state
from .container import Container
from .rules import RANK_COUNTER, TRAILING_BYTES
from .trainer_state import State

_SHARED_KEYS = (*trainer_state.DEGREES, "cp_size", *trainer_state.DIMENSIONS, "optimizer_type", trainer_state.NOTE)


class RankFiles(NamedTuple):
    path: Location
    """The model file."""
    state: State
    model: Container
    header: Header | None
    """If the model file is llm.c's."""
    optimizer: Container | None
    scheduler: dict[str, list[Any]] | None

    @property
    def mode(self) -> str:
        return self.path.name.rpartition(".")[2]

    @property
    def optimizer_path(self) -> Location:
        return self.beside(f"optimizer.{self.mode}")

    def beside(self, name: str) -> Location:
        return self.path.parent / name

    def weights(self) -> dict[str, Tensor]:
        return {name.removeprefix("module."): tensor for name, tensor in self.model.tensors.items()}


def grid_of(state: State) -> Mesh:
    return Mesh(dp=state.degree("ddp"), **{axis: state.degree(axis) for axis in ("pp", "cp", "tp")})


def load_model_file(path: Location) -> RankFiles:
    """A model file with no trainer state. Its shapes must show that it is a whole model."""
    return RankFiles(path, State({}), container.load(path.open()), None, None, None)


def load(folder: Location, weights_only: bool) -> list[RankFiles]:
    """In rank order."""
    ranks = [(int(match[1]), path) for match, path in folder.matches(RANK_FOLDER)]
    folders = [path for _, path in ranks] or [folder]
    states = [trainer_state.load(path / STATE_FILE) for path in folders]
    for path, state in zip(folders, states, strict=True):
        _require_same_run(path / STATE_FILE, state, states[0], folders[0].name)
    size = grid_of(states[0]).size
    if not ranks and size > 1:
        remedy = "Open the step folder that holds every rank_* folder."
        raise faults.RANK_MISSING.error(f"these are the files of one rank of {size}", file=folder, remedy=remedy)
    require_ranks([rank for rank, _ in ranks] or [0], size, folder)
    workers = [_load_rank(path, state, weights_only) for path, state in zip(folders, states, strict=True)]
    for worker in workers:
        _require_same_files(worker, workers[0])
        _require_same_files(workers[0], worker)
    return workers


def _require_same_run(path: Location, state: State, first: State, first_name: str) -> None:
    if state.step != first.step:
        message = f"it is from step {state.step}, but {first_name} is from step {first.step}"
        raise faults.STEP_MISMATCH.error(message, file=path)
    for key in _SHARED_KEYS:
        if state.values.get(key) != first.values.get(key):
            message = f"its {key} is {state.values.get(key)}, but {first_name} has {first.values.get(key)}"
            raise faults.LAYOUT_MISMATCH.error(message, file=path)


def _load_rank(folder: Location, state: State, weights_only: bool) -> RankFiles:
    names = folder.names()
    modes = ("pth", "bin", "ckpt") if state.generation == "seed" else MODES
    usual = "bin" if state.values.get("checkpoint_format") == "bin" else modes[0]
    mode = next((mode for mode in modes if f"model.{mode}" in names), usual)
    path, optimizer = folder / f"model.{mode}", folder / f"optimizer.{mode}"
    source, names = path.open(), [] if weights_only else names
    header = llmc_header.parse(source) if is_model_file(path) else None
    return RankFiles(
        path,
        state,
        Container(header.tensors(source), False, 0) if header else container.load(source),
        header,
        container.load(optimizer.open()) if optimizer.name in names else None,
        container.load_scheduler((folder / SCHEDULER_FILE).open()) if SCHEDULER_FILE in names else None,
    )


def _require_same_files(worker: RankFiles, other: RankFiles) -> None:
    message = "the file is missing, though other ranks have one"
    if other.optimizer and not worker.optimizer:
        raise faults.FILE_MISSING.error(message, file=worker.optimizer_path)
    if other.scheduler is not None and worker.scheduler is None:
        raise faults.FILE_MISSING.error(message, file=worker.beside(SCHEDULER_FILE))
    if None not in (worker.scheduler, other.scheduler) and worker.scheduler != other.scheduler:
        message = f"it differs from {other.beside(SCHEDULER_FILE)}"
        raise faults.STEP_MISMATCH.error(message, file=worker.beside(SCHEDULER_FILE))


def findings(workers: Sequence[RankFiles], grid: Mesh) -> Iterator[Finding]:
    first = workers[0].state
    for rank, worker in enumerate(workers):
        dp = grid.coordinates(rank)["dp"]
        if first.counter is not None and worker.state.counter != (expected := first.counter + dp):
            message = (
                f"its next batch is {worker.state.counter}, but with rank 0 at {first.counter}, "
                f"data-parallel rank {dp} must be at {expected}"
            )
            yield RANK_COUNTER.finding(message, file=worker.beside(STATE_FILE))
            break
    if first.values.get("data_batch_stride", grid.dp) != grid.dp:
        message = f"data_batch_stride is {first.values['data_batch_stride']}, but ddp_size is {grid.dp}"
        yield DATA_POSITION.finding(message, file=workers[0].beside(STATE_FILE))
    for worker in workers:
        for path, loaded in ((worker.path, worker.model), (worker.optimizer_path, worker.optimizer)):
            if loaded and loaded.trailing:
                yield TRAILING_BYTES.finding(f"{loaded.trailing:,} bytes follow its last tensor", file=path)
