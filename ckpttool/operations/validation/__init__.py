"""Whether a checkpoint is sound, and will resume as intended."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ... import faults, registry
from ...engine.jobs import Check, collect_findings
from ...engine.location import Location, PathLike, locate
from ...engine.resources import Progress, Resources
from ...engine.runner import run
from ...errors import CkptError, DamagedError, UsageError, unknown_choice
from ...findings import Finding
from ...format import ReadRequest
from ...quantization import real_values
from ..facts import given_facts
from ..integrity import checksum_findings, replica_checks
from ..opening import Openable, Opened, open_path
from . import expectations, rules
from .files import other_damaged_files, seal_findings, torn_settings
from .progress import progress_findings
from .results import Validation, Verdict
from .skipped import AFTER_DAMAGE, skipped_checks
from .slots import slot_findings
from .structure import structure_findings, tie_checks
from .tokenizer import tokenizer_findings
from .tree import Found, checkpoints_below

__all__ = ["Validation", "Verdict", "findings_of", "validate"]


class _Request(NamedTuple):
    source_format: str | None
    facts: Mapping[str, Any]
    options: Mapping[str, Any]
    resources: Resources
    quick: bool
    strict: bool
    ignore: Collection[str]
    expect: Mapping[str, Any]


def validate(
    *paths: Openable,
    recursive: bool = False,
    quick: bool = False,
    strict: bool = False,
    ignore: Iterable[str] = (),
    expect: Mapping[str, Any] | None = None,
    source_format: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    assume: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
    cluster: str | None = None,
    **options: Any,
) -> Validation:
    """Check structure, trainer state and, unless `quick`, checksums and values. Damage is a finding, not an exception.

    A lone path that cannot be validated at all raises; among several it gets the finding `not-checked`.
    `recursive` takes every checkpoint below the paths; `expect` then applies to the newest of each run.
    """
    if not paths:
        raise UsageError("there is nothing to validate", remedy="Give one or more paths.")
    request = _Request(
        source_format and registry.get(source_format).name,
        given_facts(config, assume),
        registry.given_options(options),
        Resources(jobs, memory, progress, cluster),
        quick,
        strict,
        _known_codes([ignore] if isinstance(ignore, str) else list(ignore)),
        expectations.parse_expectations(expect or {}),
    )
    verdicts = []
    for given, (path, problem, is_newest) in _chosen(paths, request, recursive):
        if problem:
            verdicts.append(Verdict(str(path), [faults.UNFINISHED.finding(problem, file=path)], skipped=[AFTER_DAMAGE]))
            continue
        try:
            with faults.attribute_errors(path):
                verdicts.append(_verdict(given, path, request if is_newest else request._replace(expect={})))
        except (CkptError, OSError) as error:
            if len(paths) == 1 and not recursive:
                raise
            why = (
                error if isinstance(error, CkptError) else CkptError(error.strerror or str(error), file=error.filename)
            )
            finding = rules.NOT_CHECKED.finding(why.message, file=why.file or path, remedy=why.remedy)
            verdicts.append(Verdict(str(path), [finding]))
    return Validation(verdicts, quick)


def _chosen(paths: Iterable[Openable], request: _Request, recursive: bool) -> Iterator[tuple[Openable, Found]]:
    for given in paths:
        if isinstance(given, Mapping):
            yield given, Found(locate(getattr(given, "path", "")))
            continue
        path = locate(given)
        below = list(checkpoints_below(path, ReadRequest(request.facts, request.options, True))) if recursive else []
        yield from ((found.path, found) for found in below or [Found(path)])


def _known_codes(codes: list[str]) -> list[str]:
    known = {rule.code for found in rules.catalogue().values() for rule in found} if codes else set()
    for code in codes:
        if code not in known:
            raise unknown_choice("rule", code, known)
    return codes


def _verdict(given: Openable, path: Location, request: _Request) -> Verdict:
    """Validate one path. --ignore does not apply to damage that stops the checks, or a pass would mean nothing."""
    try:
        opened = open_path(given, request.source_format, None, request.facts, request.options, request.quick)
    except DamagedError as error:
        fatal = Finding.of(error)
        more = [*other_damaged_files(path, fatal), *seal_findings(path, request.resources, request.quick)]
        findings = [fatal, *(f for f in more if f.code not in request.ignore)]
        return Verdict(str(path), findings, request.strict, skipped=[AFTER_DAMAGE])
    found, stopped = [], []
    try:
        for finding in findings_of(opened, request.resources, request.quick):
            found.append(finding)
    except DamagedError as error:
        stopped.append(Finding.of(error))
    found += expectations.expectation_findings(opened, request.expect, str(path))
    kept = [finding for finding in dict.fromkeys(found) if finding.code not in request.ignore]
    checkpoint, remark = opened.checkpoint, opened.remarks()[-1] if opened.save else None
    skipped = (
        [AFTER_DAMAGE] if stopped else list(skipped_checks(real_values(checkpoint), opened.adapter, request.quick))
    )
    if request.ignore:
        skipped.append(f"{', '.join(request.ignore)}, with --ignore")
    return Verdict(
        str(opened.path), [*stopped, *kept], request.strict, checkpoint.format, checkpoint.trainer.step, remark, skipped
    )


def findings_of(opened: Opened, resources: Resources, quick: bool = False) -> Iterator[Finding]:
    """Every finding about an opened checkpoint, those from metadata first. It raises if damage stops the checks."""
    opened = opened._replace(checkpoint=real_values(opened.checkpoint))
    checkpoint, adapter = opened.checkpoint, opened.adapter
    for save, error in opened.skipped:
        message = f"{error.message} ({save.path.name} is newer than {opened.path.name}, but broken)"
        yield Finding.of(error)._replace(message=message, remedy=f"Resume from {opened.path}, or mend the newer one.")
    yield from (finding._replace(file=finding.file or checkpoint.path) for finding in checkpoint.findings)
    checks = []
    with faults.attribute_errors(opened.path):
        yield from structure_findings(checkpoint, adapter)
        yield from torn_settings(checkpoint)
        yield from tokenizer_findings(checkpoint)
        yield from slot_findings(checkpoint)
        yield from progress_findings(opened)
        for result in (*tie_checks(checkpoint), *adapter.validate(checkpoint, opened.path)):
            if isinstance(result, Check):
                checks.append(result)
            else:
                yield result
        checks += replica_checks(checkpoint)
    yield from seal_findings(opened.path, resources, quick) if checkpoint.path else ()
    if not quick:
        yield from _value_findings(opened, checks, resources)
    for name, part in checkpoint.parts.items():
        # What reading found, the checksums and the seal are the whole's.
        alone = replace(part.model, findings=[], checksums=[], path="")
        for finding in findings_of(
            Opened(alone, registry.get(alone.format), locate(part.model.path)), resources, quick
        ):
            tensor = finding.tensor and f"part/{name}/{finding.tensor.removeprefix('model/')}"
            yield finding._replace(file=finding.file or part.model.path, tensor=tensor)


def _value_findings(opened: Opened, checks: list[Check], resources: Resources) -> Iterator[Finding]:
    from .screening import plainly_sound
    from .values import ValueScan

    checkpoint = opened.checkpoint
    with faults.attribute_errors(opened.path):
        checks = [*checks, *opened.adapter.integrity(checkpoint)]
        scan = ValueScan(checkpoint, plainly_sound(checkpoint, resources))
        results = run([*scan.jobs, *(check.job for check in checks)], resources, checkpoint.checksums)
    yield from checksum_findings(checkpoint, results.corrupt)
    yield from collect_findings(checks, results.values[len(scan.jobs) :])
    yield from scan.findings(results.values[: len(scan.jobs)])
