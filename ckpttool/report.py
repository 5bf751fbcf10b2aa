"""The report of a write: what was dropped, cast, padded, assumed or made up."""

from __future__ import annotations

from typing import Literal, NamedTuple

from .errors import RefusedError

Kind = Literal["changed", "dropped", "cast", "padded", "assumed", "made up", "lost", "note"]


class Entry(NamedTuple):
    kind: Kind
    message: str


class Report:
    def __init__(self, allow_loss: bool = False) -> None:
        self.allow_loss = allow_loss
        self.entries: list[Entry] = []

    def add(self, kind: Kind, message: str) -> None:
        """Record something that is normal for this write."""
        if Entry(kind, message) not in self.entries:
            self.entries.append(Entry(kind, message))

    def lose(self, message: str, remedy: str = "") -> None:
        """Record a loss, which refuses the write unless the user allowed it."""
        if not self.allow_loss:
            raise RefusedError(message, remedy=f"{remedy} Pass --allow-loss to accept the loss.".strip())
        self.add("lost", message)


class SameLosses(Report):
    """For planning a write again: it allows only the losses that `first` has."""

    def __init__(self, first: Report) -> None:
        super().__init__(first.allow_loss)
        self._allowed = set(first.entries)

    def lose(self, message: str, remedy: str = "") -> None:
        if Entry("lost", message) not in self._allowed:
            raise RefusedError(message)
