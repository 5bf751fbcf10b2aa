"""What can be wrong with a checkpoint: a `Rule` is a kind of fault with a stable code, a `Finding` one case of it."""

from __future__ import annotations

from typing import Literal, NamedTuple

from .errors import DamagedError

Severity = Literal["error", "warning", "note"]


class Finding(NamedTuple):
    code: str
    severity: Severity
    message: str
    file: str | None = None
    tensor: str | None = None
    remedy: str | None = None

    def error(self) -> DamagedError:
        error = DamagedError(self.message, file=self.file, tensor=self.tensor, remedy=self.remedy)
        error.code = self.code
        return error

    @classmethod
    def of(cls, error: DamagedError) -> Finding:
        return cls(error.code, "error", error.message, error.file, error.tensor, error.remedy)

    def __str__(self) -> str:
        return str(self.error())


class Rule(NamedTuple):
    """An error means damaged or self-contradictory; a warning, sound files that will not resume as expected."""

    code: str
    severity: Severity
    summary: str
    remedy: str | None = None
    whole: bool = False
    """The checkpoint resumes, or does after a conversion, so `latest` and `prune` do not call it broken."""
    mendable: bool = False
    """Although it is only a warning, `repair` acts on it."""

    def finding(
        self, message: str, *, file: object = None, tensor: str | None = None, remedy: str | None = None
    ) -> Finding:
        where = None if file is None else str(file)
        return Finding(self.code, self.severity, message, where, tensor, remedy or self.remedy)

    def error(
        self, message: str, *, file: object = None, tensor: str | None = None, remedy: str | None = None
    ) -> DamagedError:
        """The exception to raise when this fault stops a checkpoint from being read at all."""
        return self.finding(message, file=file, tensor=tensor, remedy=remedy).error()
