"""Prints docs/rules.md."""

from __future__ import annotations

from .rules import catalogue

_INTRODUCTION = """# Rules

Each finding of [`validate`](validate.md) has the code of one of these rules. Codes are stable; `--ignore` takes them.
An *error* means damaged, incomplete or self-contradictory. A *warning* means sound files that will not resume as
expected. A *note* is for information. A rule that several formats share is listed under the first of them.

This page is generated: `python -m ckpttool.operations.validation.reference > docs/rules.md`.
"""
_TITLES = {"reading": "Files and layout, in any format", "validation": "Values, model and state, in any format"}


def page() -> str:
    lines = [_INTRODUCTION]
    for home, rules in catalogue().items():
        lines += [
            f"## {_TITLES.get(home, f'`{home}`')}",
            "",
            "| Code | Severity | Meaning | Remedy |",
            "|---|---|---|---|",
        ]
        for rule in rules:
            cells = (f"`{rule.code}`", rule.severity, rule.summary, rule.remedy or "")
            lines.append("| " + " | ".join(cell.replace("|", "\\|").replace("<", "&lt;") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
