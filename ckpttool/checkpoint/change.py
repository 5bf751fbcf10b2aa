"""One value of --set, as a format sees it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import RefusedError
from ..report import Report
from .checkpoint import Checkpoint
from .facts import FACTS, NAMES, agree, is_about_model
from .optimizers import schedulers


class Change(NamedTuple):
    key: str
    """Its name in the table of facts, or a key of the config."""
    value: Any
    old: Any
    """The value that it replaces: for a rate the peak, and for a weight decay that of the first group with one."""
    before: Checkpoint
    """The checkpoint without the change. Derive native data from this: two formats may be asked about one tree."""
    is_output: bool
    """Whether this format is being written. If not, it only brings what it read up to date."""
    options: Mapping[str, Any]
    report: Report

    @property
    def about(self) -> str:
        """`model`, `optimizer` or `run`."""
        return "model" if is_about_model(self.key) else FACTS[self.key].about

    def refusal(self, why: str, remedy: str) -> RefusedError:
        return RefusedError(f"{self.key} cannot be set: {why}", file=self.before.path, remedy=remedy)

    def scaled(self, stored: Any) -> Any:
        """A number that keeps its ratio to the changed one."""
        return schedulers.scaled(stored, self.old, self.value) if self.old else stored

    def scheduler(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """A scheduler's state after a change of the learning rate."""
        return schedulers.with_peak(state, self.old, self.value, self.report)

    def record(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        """Those of a script's settings that record the old value under a name of this fact, with the new one."""
        names = (key for key in entries if isinstance(key, str) and NAMES.get(key) == self.key)
        return {
            key: self.value for key in names if type(entries[key]) in (int, float) and agree(entries[key], self.old)
        }
