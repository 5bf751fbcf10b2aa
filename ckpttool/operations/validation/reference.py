"""Prints docs/rules.md."""

from __future__ import annotations

from .rules import catalogue

_INTRODUCTION = """# Rules

Each finding of [`validate`](validate.md) prints one of these stable codes, and a remedy. An *error* means damaged or
incomplete files, and a *warning* sound files that will not resume as expected. Formats may share a rule.

This page is generated: `python -m ckpttool.operations.validation.reference > docs/rules.md`.
"""
_TITLES = {"reading": "Files and layout, in any format", "validation": "Values, model and state, in any format"}


def page() -> str:
    lines = [_INTRODUCTION]
    for section, rules in catalogue().items():
        lines += [f"## {_TITLES.get(section, f'`{section}`')}", "", "| Code | Severity | Meaning |", "|---|---|---|"]
        for rule in rules:
            cells = (f"`{rule.code}`", rule.severity, rule.summary)
            lines.append("| " + " | ".join(cell.replace("|", "\\|").replace("<", "&lt;") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
