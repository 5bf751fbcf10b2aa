"""The changes between reading and writing, as values. A write applies a list of them, and `verify` replays it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.optimizers.kinds import MASTER_SLOTS
from ..report import Report
from ..tensors.elementwise import changes_values
from ..tensors.tensor import Tensor


class Transform:
    """Subclasses are frozen dataclasses. The repr is the identity, which `--resume` requires to be the same."""

    changes: ClassVar[Literal["model", "names", "storage"]] = "model"
    """`--verify` repeats a change of the model on the source, one of names only if it must, and none of storage."""
    slots: ClassVar[Literal["move", "change"]] = "move"
    """Optimizer slots other than masters only move with their weights, unless it says `change` and reports how."""
    pending: ClassVar[Sequence[str]] = ()
    """The checks that its tensors make while they are read, which a dry run therefore leaves out."""

    @property
    def inputs(self) -> Sequence[Checkpoint]:
        """The other checkpoints that it reads. Like the source, they are checked and protected from DST."""
        return ()

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        raise NotImplementedError


def apply_transforms(checkpoint: Checkpoint, transforms: Iterable[Transform], report: Report) -> Checkpoint:
    for transform in transforms:
        before, checkpoint = checkpoint, transform.apply(checkpoint, report)
        if transform.slots == "move" and changes_values(_moments(before), _moments(checkpoint)):
            raise TypeError(f"{transform} changes the values of optimizer slots, but declares that it only moves them")
    return checkpoint


def _moments(checkpoint: Checkpoint) -> list[Tensor]:
    slots = (
        item for optimizer in checkpoint.optimizers for entry in optimizer.state.values() for item in entry.items()
    )
    return [value for slot, value in slots if isinstance(value, Tensor) and value.ndim and slot not in MASTER_SLOTS]
