"""What the user asked for, checked before anything slow happens."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

from ... import registry
from ...checkpoint.checkpoint import Checkpoint
from ...engine.location import Location, PathLike
from ...errors import UnsupportedError, UsageError
from ...format import Format
from ...transforms import Transform


class Setup(NamedTuple):
    """What a `--model` factory returns. A plain tuple will do."""

    model: Any
    """A `torch.nn.Module`."""
    batches: Callable[[int, int], Any]
    """From the count of finished updates and a number of rows to a tensor, or a tuple or dict of them."""
    loss: Callable[[Any, Any], Any]
    """From the model and some rows of a batch to their mean loss."""
    groups: Sequence[Sequence[str]] | None = None
    """The parameter names of each optimizer group, in order, for an optimizer that was saved without names."""
    preloaded: Collection[str] = ()
    """Tensors that the checkpoint is not meant to hold, such as the frozen base of a LoRA model."""


@dataclass(frozen=True)
class Request:
    steps: int = 3
    model: str | Callable[..., Any] | None = None
    data: PathLike | None = None
    eval_data: PathLike | None = None
    tokenizer: PathLike | None = None
    batch_size: int | None = None
    seq_len: int | None = None
    start: int | None = None
    seed: int = 0
    replicas: int | None = None
    rates: Sequence[float] = ()
    expected: Sequence[float] = ()
    tolerance: float | None = None
    weights_only: bool = False
    dropout: bool = True
    transforms: Sequence[Transform] = ()
    reload: bool = False
    save: PathLike | None = None
    save_after: int | None = None
    force: bool = False
    device: str = "cpu"
    memory: int | str | None = None
    base: Any = None
    """A LoRA adapter's base model."""
    timeout: float = 600
    convert: Callable[..., Any] | None = None
    """Writes the save. It is passed in because `convert` itself resumes, with no save, for --verify."""

    def __post_init__(self) -> None:
        counts = dict.fromkeys(("steps", "batch_size", "seq_len", "replicas", "save_after", "timeout"), 1)
        for name, lowest in {**counts, "start": 0, "seed": 0, "tolerance": 0}.items():
            value = getattr(self, name)
            if value is not None and not value >= lowest:
                raise UsageError(f"--{name.replace('_', '-')} must be at least {lowest}, not {value}")
        if any(rate < 0 for rate in self.rates):
            raise UsageError(f"--lr cannot be negative, and {min(self.rates)} is")
        if len(self.expected) > self.steps:
            raise UsageError(f"--expect-loss lists {len(self.expected)} losses, but --steps is {self.steps}")
        if self.save_step > self.steps:
            raise UsageError(f"--save-after {self.save_after} is beyond --steps {self.steps}")

    @property
    def save_step(self) -> int:
        """How many of the steps come before the save."""
        return self.save_after or (self.steps + 1) // 2


def has_narrow_weights(checkpoint: Checkpoint) -> bool:
    return any(weight.dtype.is_float and weight.dtype.itemsize < 4 for weight in checkpoint.weights.values())


def expected_loss_tolerance(checkpoint: Checkpoint) -> float:
    """The default of --tolerance for --expect-loss."""
    return 2e-2 if has_narrow_weights(checkpoint) else 1e-4


def parse_numbers(given: float | Iterable[float] | str | None, flag: str) -> list[float]:
    if given is None:
        return []
    parts = given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else [given]
    try:
        values = [float(part) for part in parts]
    except ValueError:
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise UsageError(f"{flag} takes numbers joined by commas, not {given!r}")
    return values


def require_extra(package: str = "torch", install: str = "'ckpttool[verify]'") -> None:
    if find_spec(package) is None:
        message = f"verify trains the model, which needs {package}"
        raise UnsupportedError(message, remedy=f"Install it with: pip install {install}")


def require_native_loader(adapter: Format, path: Location) -> None:
    if not adapter.has_native_loader:
        able = ", ".join(name for name, each in registry.formats().items() if each.has_native_loader)
        raise UnsupportedError(f"--native cannot run the loader of {adapter.name}", remedy=f"It applies to {able}.")
    if not path.is_local:
        raise UnsupportedError("--native needs the files on a local disk", file=path, remedy="Copy them to one.")
