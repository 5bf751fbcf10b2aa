"""What a verification found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...report import Entry


class Step(NamedTuple):
    step: int
    """The number of this update in the whole run, counted from 1."""
    loss: float
    """Taken before the update."""
    grad_norm: float
    """Before clipping."""
    learning_rate: float
    update_norm: float
    update_ratio: float
    """The update's norm over that of the trained weights."""
    samples_per_second: float


class ResumeFailedError(Exception):
    """The resume was tried, and the answer is no."""

    def __init__(self, reason: str, *, step: int | None = None, tensor: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.step, self.tensor = reason, step, tensor


@dataclass
class Verification:
    path: str
    format: str
    step: int | None
    """The checkpoint's finished updates."""
    ok: bool = False
    reason: str = ""
    failed_step: int | None = None
    failed_tensor: str | None = None
    model: str | None = None
    optimizer: str | None = None
    data: str | None = None
    steps: list[Step] = field(default_factory=list)
    load_seconds: float | None = None
    eval_before: float | None = None
    eval_after: float | None = None
    against: str | None = None
    against_steps: list[Step] = field(default_factory=list)
    native: str | None = None
    """The framework's loader, and its ranks."""
    native_steps: list[Step] = field(default_factory=list)
    saved_step: int | None = None
    """The step of the checkpoint that was saved on the way."""
    saved: str | None = None
    """Where it was kept."""
    reloaded_steps: list[Step] = field(default_factory=list)
    memory_estimate: int | None = None
    """In bytes, for each process."""
    rank: int = 0
    world_size: int = 1
    report: list[Entry] = field(default_factory=list)
    """What was assumed, and notes."""

    def __bool__(self) -> bool:
        return self.ok

    @property
    def losses(self) -> list[float]:
        return [step.loss for step in self.steps]

    def to_json(self) -> dict[str, Any]:
        tables = ("steps", "against_steps", "native_steps", "reloaded_steps", "report")
        return {
            "schema_version": 1,
            **{name: value for name, value in vars(self).items() if name != "rank"},
            "losses": self.losses,
            **{name: [row._asdict() for row in getattr(self, name)] for name in tables},
        }
