"""The errors that ckpttool raises on purpose. Each says what went wrong, where, and what to try."""

from __future__ import annotations

from collections.abc import Iterable


class CkptError(Exception):
    """Base class. `file` and `tensor` say where the problem is, and `remedy` what to try."""

    code = "error"

    def __init__(
        self, message: str, *, file: object = None, tensor: str | None = None, remedy: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.file = None if file is None else str(file)
        self.tensor = tensor
        self.remedy = remedy

    def __str__(self) -> str:
        text = ": ".join(part for part in (self.file, self.tensor, self.message) if part)
        return f"{text.rstrip('.')}. {self.remedy}" if self.remedy else text


class UsageError(CkptError):
    """The request makes no sense: a wrong option, value or path."""

    code = "usage"


class UnknownFactError(UsageError):
    """--assume has a key that means nothing for this model."""


class UnknownFormatError(CkptError):
    """No adapter recognises the path."""

    code = "unknown-format"


class UnsupportedError(CkptError):
    """The input or request is understood, but ckpttool cannot handle it."""

    code = "unsupported"


class DamagedError(CkptError):
    """The checkpoint is damaged, incomplete or contradicts itself. Made by `Rule.error`, which sets `code`."""

    code = "malformed"


class InternalError(CkptError):
    """ckpttool or an adapter failed in a way that it did not expect. It says nothing about the checkpoint."""

    code = "internal"

    @classmethod
    def of(cls, error: Exception, file: object = None) -> InternalError:
        return cls(
            f"an unexpected {type(error).__name__}: {str(error)[:200]}",
            file=file,
            remedy="This is a bug in ckpttool or in an adapter, and no verdict on the checkpoint. "
            "`ckpttool --debug ...` shows where.",
        )


class RefusedError(CkptError):
    """Going on would lose data or overwrite something."""

    code = "refused"


class MissingFactError(RefusedError):
    """The result depends on a fact that the files do not hold."""

    code = "missing-fact"


class StaleJournalError(RefusedError):
    """An interrupted write cannot be resumed, because the source or the options differ."""


def missing_fact(key: str, why: str) -> MissingFactError:
    return MissingFactError(
        f"{key} is needed {why}, and the files do not record it",
        remedy=f"Pass --assume {key}=VALUE. If the model's config.json has it, --config with that file works too.",
    )


def suggestion(given: str, choices: Iterable[str]) -> str:
    """A question that names the nearest choice, if any is near."""
    import difflib

    return "".join(f"Did you mean {name}?" for name in difflib.get_close_matches(given, sorted(choices), n=1))


def unknown_choice(what: str, given: str, choices: Iterable[str]) -> UsageError:
    known = sorted(choices)
    remedy = f"{suggestion(given, known)} Choose from: {', '.join(known)}.".lstrip()
    return UsageError(f"unknown {what} {given!r}", remedy=remedy)
