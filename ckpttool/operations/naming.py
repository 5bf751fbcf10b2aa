"""Choosing and applying the naming scheme that a write or a comparison needs."""

from __future__ import annotations

from .. import registry
from ..architectures.translation import translate
from ..checkpoint.checkpoint import Checkpoint
from ..errors import UsageError
from ..format import Format
from ..report import Report


def translated(checkpoint: Checkpoint, names: str | None, target: Format, report: Report) -> Checkpoint:
    """A framework's format dictates the naming; a container keeps the source's unless `names` says otherwise."""
    variant_of = [adapter.naming for adapter in _offering(names)]
    if names and not target.is_container and target.naming not in (None, names, *variant_of):
        raise UsageError(f"{target.name} has its own names", remedy="--names is for containers such as safetensors.")
    if target.is_container or names:
        return with_naming(checkpoint, names, report) if names else checkpoint
    return translate(checkpoint, target.naming, report, strict=False)


def _offering(naming: str | None) -> list[Format]:
    return [adapter for adapter in registry.formats().values() if naming in adapter.namings]


def with_naming(checkpoint: Checkpoint, naming: str, report: Report) -> Checkpoint:
    for offering in _offering(naming):
        if result := offering.translate(translate(checkpoint, offering.naming, report, strict=False), naming, report):
            return result
    # The flat form keeps a naming, so the format that knows the naming may not be the one that was read.
    for name in dict.fromkeys([checkpoint.format, *checkpoint.native, checkpoint.naming or ""]):
        adapter = registry.formats().get(name)
        if adapter and (result := adapter.translate(checkpoint, naming, report)):
            return result
    return translate(checkpoint, naming, report, strict=True)
