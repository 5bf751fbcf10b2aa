"""A model, with what it takes to train it: batches and a loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.rearrange import Move
from ...errors import CkptError, UnsupportedError
from .naming import Shapes
from .results import ResumeFailedError

Batch = Any
"""A tensor, or a tuple or dict of them, with rows along the first axis."""
Arrays = dict[str, Any]
"""Rows of a data file, as torch tensors by name."""
SUPPLY_MODEL = "Supply the model with --model package.module:factory."
DROPOUT = torch.nn.modules.dropout._DropoutNd


@dataclass(frozen=True)
class Builder:
    """Makes the task again in another process."""

    task: type[Task]
    arguments: Sequence[Any]
    modules: Sequence[str] = ()
    """What it will import."""

    def __call__(self) -> Task:
        return self.task(*self.arguments)


class Task(ABC):
    model: Any
    description: str
    seq_len: int | None = None
    """Tokens per row, for a model of tokens."""
    has_dropout = False

    @abstractmethod
    def synthetic(self, step: int, rows: int, generator: Any) -> Batch: ...

    @abstractmethod
    def batch(self, arrays: Arrays) -> Batch: ...

    @abstractmethod
    def loss(self, batch: Batch) -> Any:
        """The mean over the batch."""

    def weight(self, batch: Batch) -> int:
        """The count that the loss is a mean over."""
        return rows_of(batch)

    def moves(self, checkpoint: Checkpoint) -> Sequence[Move]:
        """From the names that the model is saved under to those that it has when it runs."""
        return ()

    def groupings(self) -> Sequence[Sequence[Sequence[str]]]:
        """The ways in which a script may have put the parameters into an optimizer's groups."""
        return ()

    def parameter_order(self) -> Sequence[str]:
        """The order that parameters have within a group. Empty if the training script's model is not this one."""
        return ()

    def builder(self) -> Builder:
        raise UnsupportedError(f"--native cannot build {self.description}", remedy=SUPPLY_MODEL)

    @staticmethod
    def on_device(batch: Batch, device: Any, dtype: Any) -> Batch:
        return map_batch(batch, lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None))

    def set_training(self, dropout: bool) -> None:
        self.model.train()
        for module in self.model.modules():
            if not dropout and isinstance(module, DROPOUT):
                module.eval()

    def tensors(self) -> dict[str, Any]:
        """Parameters and saved buffers under all their names."""
        return {name: value for name, value in self.model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}

    def shapes(self) -> Shapes:
        owners: dict[int, str] = {}
        shapes, ties = {}, {}
        for name, tensor in self.tensors().items():
            if owners.setdefault(id(tensor), name) == name:
                shapes[name] = tuple(tensor.shape)
            else:
                ties[name] = owners[id(tensor)]
        return Shapes(shapes, ties)


def map_batch(batch: Batch, change: Callable[[Any], Any]) -> Batch:
    if isinstance(batch, Mapping):
        return {key: map_batch(value, change) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return tuple(map_batch(value, change) for value in batch)
    return change(batch) if torch.is_tensor(batch) and batch.ndim else batch


def split_batch(batch: Batch, count: int) -> list[Batch]:
    bounds = [-(-rows_of(batch) * number // count) for number in range(count + 1)]
    return [map_batch(batch, lambda tensor, at=slice(*pair): tensor[at]) for pair in pairwise(bounds)]  # type: ignore[misc]


def rows_of(batch: Batch) -> int:
    lengths: list[int] = []
    map_batch(batch, lambda tensor: lengths.append(len(tensor)))
    return min(lengths, default=0)


@contextmanager
def wrap_errors(doing: str, remedy: str | None = None) -> Iterator[None]:
    """Report an exception in the model's or the user's code as such, and not as a bug in ckpttool."""
    try:
        yield
    except (CkptError, ResumeFailedError):
        raise
    except Exception as error:
        message = " ".join(str(error).split())[:400]
        raise CkptError(f"{doing} raised {type(error).__name__}: {message}", remedy=remedy) from error
