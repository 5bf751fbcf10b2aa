"""`validate`."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ckpttool

from ..errors import RefusedError
from ..text import pluralize
from . import ci, options
from .console import progress_bar, show, show_json, tell
from .settings import with_settings

if TYPE_CHECKING:
    from ..operations.validation import Validation, Verdict


def _expectations(_context: click.Context, _option: click.Parameter, values: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for value in values:
        if not (match := re.fullmatch(r"\s*(\w+)\s*(?:==?|(?=[<>]))(.*)", value)):
            raise click.BadParameter(f"expected KEY=VALUE or a bound in quotes, such as 'step>=1000', found {value!r}")
        key, wanted = match.groups()
        if key not in found or found[key] == wanted:
            found[key] = wanted
        elif found[key].startswith(("<", ">")) and wanted.startswith(("<", ">")):
            found[key] += f",{wanted}"
        else:
            raise click.BadParameter(f"{key} is given twice. Give it one value, or only bounds such as '{key}>=2'.")
    return found


@click.command("validate")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option("--quick/--full", default=None, help="Read metadata only, or also checksums and values (the default).")
@click.option("--strict/--no-strict", default=None, help="Fail on warnings too.")
@click.option("--ignore", multiple=True, metavar="CODE", help="Leave out the findings of a rule. Repeatable.")
@click.option(
    "--expect",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_expectations,
    help="The intended resume: step, dp, tp, pp, vpp, ep, zero, dtype, format or optimizer; or a bound, "
    "such as 'step>=1000'. Repeatable.",
)
@click.option("--recursive", "-r", is_flag=True, help="Check every checkpoint below the paths, old saves too.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Also write a JUnit XML report.")
@click.option("--github/--no-github", default=None, help="Print GitHub annotations (default: in GitHub Actions).")
@options.opening
@options.resources
@options.cluster
@options.reporting
@click.pass_context
def validate_command(
    context: click.Context,
    /,
    paths: list[str],
    as_json: bool,
    junit: Path | None,
    github: bool | None,
    **arguments: Any,
) -> None:
    """Check that checkpoints are sound and will resume.

    Exits with 1 if there are errors. Defaults come from [tool.ckpttool] in the nearest pyproject.toml.

    \b
    Example:
      ckpttool validate run/checkpoint-1000 --expect step=1000 --expect dp=8
    """
    if junit:
        _require_no_other_file(junit)
    settings = with_settings(arguments)
    settings.update(quick=bool(settings["quick"]), strict=bool(settings["strict"]))
    with progress_bar() as progress:
        result = ckpttool.validate(*paths, progress=progress, **settings)
    repairs = {}
    for path, verdict in zip(_repairable(paths, result, settings), result.verdicts, strict=True):
        if verdict.remark:
            tell(verdict.remark, "note")
        if not as_json:
            _show(verdict, result.quick)
        if command := _repair_command(path, verdict, settings):
            repairs[verdict.path] = command
            if not as_json:
                show(command, "repair")
    if as_json:
        show_json(result.to_json(repairs))
    if os.environ.get("GITHUB_ACTIONS") == "true" if github is None else github:
        for line in ci.github_annotations(result):
            click.echo(line, err=as_json)
    if junit:
        junit.parent.mkdir(parents=True, exist_ok=True)
        junit.write_bytes(ci.junit(result))
    context.exit(int(not result.ok) if all(verdict.checked for verdict in result.verdicts) else 2)


def _repairable(paths: list[str], result: Validation, settings: dict[str, Any]) -> list[str]:
    """A verdict on a run folder names the save that opened, which may not be the one that is broken."""
    return [verdict.path for verdict in result.verdicts] if settings["recursive"] else list(paths)


def _repair_command(path: str, verdict: Verdict, settings: dict[str, Any]) -> str | None:
    from ..operations.validation.rules import is_for_repair

    if not verdict.checked or not any(is_for_repair(finding, verdict.format) for finding in verdict.findings):
        return None
    from .repair import command_for

    return command_for(path, settings)


def _require_no_other_file(report: Path) -> None:
    """Overwrite only an earlier report, so that `--junit *.pt` cannot destroy a checkpoint."""
    if report.is_file():
        with report.open("rb") as file:
            start = file.read(64).removeprefix(b"\xef\xbb\xbf").strip()
        if start and not start.startswith((b"<?xml", b"<testsuite")):
            raise RefusedError("it exists, and is no XML report", file=report, remedy="Give --junit another name.")


def _show(verdict: Verdict, quick: bool) -> None:
    for folded in verdict.folded():
        # A GitHub runner takes `##[` anywhere in a line for a command.
        show(f"[{folded.finding.code}] {ci.describe(folded)}".replace("##[", "## ["), folded.finding.severity)
    counts = Counter(finding.severity for finding in verdict.findings)
    facts = [
        verdict.format,
        None if verdict.step is None else f"step {verdict.step}",
        *(pluralize(counts[severity], severity) for severity in ("error", "warning") if counts[severity]),
        "metadata only" if quick else None,
    ]
    skipped = f". Not checked: {'; '.join(verdict.skipped)}" if verdict.skipped else ""
    show(f"{verdict.path} ({', '.join(filter(None, facts))}){skipped}", "ok" if verdict.ok else "failed")
