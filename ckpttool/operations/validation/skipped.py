"""The checks that did not run, so that a verdict claims no more than was looked at."""

from __future__ import annotations

from collections.abc import Iterator

from ... import faults, registry
from ...checkpoint.checkpoint import Checkpoint
from ...format import Format
from ...text import shorten
from .structure import catalogue_fit, known_family

AFTER_DAMAGE = "the rest, since damage stopped the checks"


def skipped_checks(checkpoint: Checkpoint, adapter: Format, quick: bool) -> Iterator[str]:
    if quick:
        yield "checksums, copies and values, with --quick"
    elif any(finding.code == faults.UNCHECKED.code for finding in checkpoint.findings):
        yield "checksums, which were not saved"
    if checkpoint.weights and not (known_family(checkpoint) or catalogue_fit(checkpoint, adapter)):
        yield "whether a weight is missing, since the model's architecture is not known"
    models = {name: part.model for name, part in checkpoint.parts.items()}
    if unknown := [n for n, m in models.items() if not (known_family(m) or catalogue_fit(m, registry.get(m.format)))]:
        yield f"whether a weight of {shorten(unknown)} is missing, since the architecture is not known"
    if any(optimizer.unnamed for optimizer in checkpoint.optimizers):
        yield "whether the optimizer's state fits the weights, since its entries have no names"
    if any(optimizer.kind is None and optimizer.state for optimizer in checkpoint.optimizers):
        yield "whether an optimizer slot is missing, since the optimizer's kind is not known"
