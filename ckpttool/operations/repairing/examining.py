"""What is wrong with a save, as far as a repair cares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...engine.location import Location
from ...engine.resources import Resources
from ...errors import DamagedError, RefusedError, UnknownFormatError
from ...faults import UNRECOGNISED
from ...findings import Finding
from ...format import ReadRequest
from ..opening import Opened, open_path
from ..validation import findings_of
from ..validation.rules import is_for_repair


class Examiner(NamedTuple):
    source_format: str | None
    request: ReadRequest
    resources: Resources
    quick: bool = False
    """Never read values."""

    def open(self, path: Location, weights_only: bool = False) -> Opened:
        return open_path(path, self.source_format, None, self.request.facts, self.request.options, False, weights_only)

    def examine(self, path: Location, quick: bool = False) -> tuple[Opened | None, list[Finding]]:
        """The errors, and the warnings that a repair may mend. None for a save that cannot be opened."""
        opened, found = None, list[Finding]()
        try:
            opened = self.open(path)
            found.extend(findings_of(opened, self.resources, quick or self.quick))
        except DamagedError as error:
            found.append(Finding.of(error))
        except UnknownFormatError as error:
            found.append(UNRECOGNISED.finding(error.message, file=error.file, remedy=error.remedy))
        return opened, [
            finding
            for finding in dict.fromkeys(found)
            if is_for_repair(finding, opened.adapter.name if opened else None)
        ]


def errors_in(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def refusal(findings: Sequence[Finding], why: str, remedy: str | None = None) -> RefusedError:
    first, more = findings[0], f" (and {len(findings) - 1:,} more)" * (len(findings) > 1)
    message = f"{first.message.rstrip('.')}{more}. It cannot be repaired: {why}"
    return RefusedError(message, file=first.file, tensor=first.tensor, remedy=remedy or first.remedy)
