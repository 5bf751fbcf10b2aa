"""--set: changing a stored value everywhere that the framework reads it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ... import registry
from ...checkpoint.change import Change
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.facts import FACTS, agree, is_about_model
from ...errors import RefusedError
from ...report import Report
from .. import Transform
from .config import with_config_key
from .progress import effects_of_step, with_samples, with_step
from .settings import Edited, with_setting


@dataclass(frozen=True)
class SetValue(Transform):
    """The core changes what all formats share, and `Format.set_value` the rest."""

    key: str
    value: Any
    format: str
    """The one that is written."""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    current_rate: float | None = None
    """For a step: the rate there, where the files do not give the schedule's shape."""

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        try:
            edited = self._edit(checkpoint, report)
        except RefusedError:
            # If the format would refuse it anyway, that is the better answer.
            self._place(checkpoint, self._edit(checkpoint, Report(allow_loss=True)), Report(allow_loss=True))
            raise
        return self._place(checkpoint, edited, report)

    def _place(self, checkpoint: Checkpoint, edited: Edited, report: Report) -> Checkpoint:
        result, old, effects = edited
        formats, target = registry.formats(), registry.get(self.format)
        change = Change(self.key, self.value, old, checkpoint, False, self.options, report)
        for name in dict.fromkeys([checkpoint.format, *checkpoint.native]):
            if name in formats and name != target.name:
                result = formats[name].set_value(result, change) or result
        placed = target.set_value(result, change._replace(is_output=True))
        if placed is None:
            raise change.refusal(f"{target.name} has no place for it", "Change it in the run's command or config.")
        if old is not None and agree(old, self.value):
            report.add("note", f"{self.key} is {self.value!r} already")
        else:
            effects = effects_of_step(checkpoint, placed) if self.key == "step" else effects
            before = "" if old is None else f" from {old:g}" if isinstance(old, float) else f" from {old!r:.80}"
            report.add("changed", f"{self.key}{before} to {self.value!r}{effects and ', '}{effects}")
        return placed

    def _edit(self, checkpoint: Checkpoint, report: Report) -> Edited:
        if is_about_model(self.key):
            return with_config_key(checkpoint, self.key, self.value, report)
        if FACTS[self.key].about == "optimizer":
            return with_setting(checkpoint, self.key, self.value, report)
        if self.key == "step":
            return with_step(checkpoint, self.value, self.current_rate, report)
        if self.key == "samples":
            return with_samples(checkpoint, self.value)
        return Edited(checkpoint, checkpoint.trainer.batch_size if self.key == "mini_batch_size" else None)
