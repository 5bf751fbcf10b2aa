"""A validation as CI systems read it: JUnit XML and GitHub annotations. Text from a checkpoint stays text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..text import printable, shorten

if TYPE_CHECKING:
    from ..operations.validation.results import FindingGroup, Validation

_GITHUB_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


def describe(folded: FindingGroup) -> str:
    if not folded.others:
        return str(folded.finding)
    places = dict.fromkeys(filter(None, (finding.tensor or finding.file for finding in folded.others)))
    return f"{str(folded.finding).rstrip('.')}. The same goes for {len(folded.others):,} more: {shorten(places)}"


def junit(validation: Validation) -> bytes:
    """One test case for each checkpoint."""
    from xml.etree.ElementTree import Element, SubElement, indent, tostring

    verdicts = validation.verdicts
    counts = {
        "name": "ckpttool validate",
        "tests": str(len(verdicts)),
        "failures": str(sum(verdict.checked and not verdict.ok for verdict in verdicts)),
        "errors": str(sum(not verdict.checked for verdict in verdicts)),
    }
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", counts)
    for verdict in verdicts:
        case = SubElement(suite, "testcase", classname="ckpttool.validate", name=printable(verdict.path))
        failing = [folded for folded in verdict.folded() if verdict.fails_on(folded.finding)]
        passing = [folded for folded in verdict.folded() if not verdict.fails_on(folded.finding)]
        if failing:
            first = failing[0].finding
            kind = "failure" if verdict.checked else "error"
            SubElement(case, kind, type=first.code, message=printable(first)).text = _lines(failing)
        # A `skipped` element would make CI count the whole checkpoint as not tested.
        if lines := list(filter(None, [_lines(passing), *(f"not checked: {check}" for check in verdict.skipped)])):
            SubElement(case, "system-out").text = "\n".join(lines)
    indent(root)
    document: bytes = tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"


def _lines(found: list[FindingGroup]) -> str:
    return "\n".join(printable(f"{f.finding.severity}: [{f.finding.code}] {describe(f)}") for f in found)


def github_annotations(validation: Validation) -> Iterator[str]:
    """GitHub's workflow commands, which put each finding on the run's summary."""
    for verdict in validation.verdicts:
        for folded in verdict.folded():
            finding = folded.finding
            level = "error" if verdict.fails_on(finding) else _GITHUB_LEVELS[finding.severity]
            file = _escape(finding.file or verdict.path).replace(":", "%3A").replace(",", "%2C")
            yield f"::{level} file={file},title=ckpttool {finding.code}::{_escape(describe(folded))}"


def _escape(text: str) -> str:
    return printable(text).replace("%", "%25")
