"""Whether a checkpoint is sound."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ...engine.jobs import Check, Job, judged
from ...engine.location import PathLike
from ...engine.measures import CountNonFinite, NonFinite
from ...engine.runner import Progress, Resources, run
from ...errors import DamagedError
from ...findings import Finding, Rule
from ...model.build import file_of
from ...model.tensor import Tensor
from ..integrity import checksum_findings, replica_checks
from ..opening import Opened, open_path

NON_FINITE = Rule("non-finite", "error", "A tensor holds NaN or Inf.", "Use an earlier checkpoint.")


class Validation(NamedTuple):
    path: str
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"schema_version": 1, "ok": self.ok, "path": self.path, "findings": [f._asdict() for f in self.findings]}


def validate(
    path: PathLike,
    *,
    source_format: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    assume: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Validation:
    """Check structure, checksums and values. Damage is a finding, not an exception."""
    try:
        opened = open_path(path, source_format, config, assume, options)
        return Validation(str(opened.path), list(_findings(opened, Resources(jobs, memory, progress))))
    except DamagedError as error:
        return Validation(str(path), [Finding.of(error)])


def _findings(opened: Opened, resources: Resources) -> Iterator[Finding]:
    checkpoint = opened.checkpoint
    yield from (Finding.of(error) for _, error in opened.skipped)
    yield from checkpoint.findings
    checks = [*replica_checks(checkpoint), *opened.adapter.integrity(checkpoint)]
    for result in opened.adapter.validate(checkpoint, opened.path):
        if isinstance(result, Check):
            checks.append(result)
        else:
            yield result
    floats = {key: tensor for key, tensor in checkpoint.tensors().items() if tensor.dtype.kind in ("float", "complex")}
    checks += [
        Check(Job(CountNonFinite(), [tensor]), partial(_non_finite, key, tensor)) for key, tensor in floats.items()
    ]
    results = run([check.job for check in checks], resources, checkpoint.checksums)
    yield from checksum_findings(checkpoint, results.corrupt)
    yield from judged(checks, results.values)


def _non_finite(key: str, tensor: Tensor, counts: NonFinite) -> Iterator[Finding]:
    if any(counts):
        message = f"it holds {counts.nan:,} NaN and {sum(counts[1:]):,} Inf among {tensor.numel:,} values"
        yield NON_FINITE.finding(message, file=file_of(tensor), tensor=key)
