"""The result of `validate`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...findings import Finding
from . import rules

_SEVERITIES = ("error", "warning", "note")
_FOLD_ABOVE = 3


class FindingGroup(NamedTuple):
    """A finding, and the others of its rule if they are too many to show."""

    finding: Finding
    others: Sequence[Finding] = ()

    def to_json(self) -> dict[str, Any]:
        others = [{"message": f.message, "file": f.file, "tensor": f.tensor} for f in self.others]
        return {**self.finding._asdict(), "count": 1 + len(others), "others": others}


class Verdict(NamedTuple):
    """What was found at one of the given paths."""

    path: str
    """The checkpoint, which for a run folder is not the path that was given."""
    findings: list[Finding]
    strict: bool = False
    format: str | None = None
    step: int | None = None
    remark: str | None = None
    """Which checkpoint of a run folder this is."""
    skipped: Sequence[str] = ()
    """The checks that did not run, and why."""

    def __bool__(self) -> bool:
        return self.ok

    def fails_on(self, finding: Finding) -> bool:
        return finding.severity == "error" or (self.strict and finding.severity == "warning")

    @property
    def ok(self) -> bool:
        return not any(map(self.fails_on, self.findings))

    @property
    def checked(self) -> bool:
        return all(finding.code != rules.NOT_CHECKED.code for finding in self.findings)

    def folded(self) -> list[FindingGroup]:
        """Errors first."""
        by_rule: dict[tuple[str, str], list[Finding]] = {}
        for finding in sorted(self.findings, key=lambda finding: _SEVERITIES.index(finding.severity)):
            by_rule.setdefault((finding.code, finding.severity), []).append(finding)
        return [
            folded
            for found in by_rule.values()
            for folded in (
                [FindingGroup(found[0], found[1:])] if len(found) > _FOLD_ABOVE else map(FindingGroup, found)
            )
        ]


class Validation(NamedTuple):
    verdicts: list[Verdict]
    """One for each path, in order."""
    quick: bool = False

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        return all(verdict.ok for verdict in self.verdicts)

    @property
    def findings(self) -> list[Finding]:
        return [finding for verdict in self.verdicts for finding in verdict.findings]

    def to_json(self, repairs: Mapping[str, str] = {}) -> dict[str, Any]:
        """`repairs` has the command that mends a checkpoint, by its path."""
        return {
            "schema_version": 1,
            "ok": self.ok,
            "quick": self.quick,
            "checkpoints": [
                {"path": v.path, "ok": v.ok, "format": v.format, "step": v.step, "skipped": list(v.skipped)}
                | ({"repair": repairs[v.path]} if v.path in repairs else {})
                for v in self.verdicts
            ],
            "findings": [{**folded.to_json(), "checkpoint": v.path} for v in self.verdicts for folded in v.folded()],
        }
