"""Changing the names of weights: wrapper prefixes, naming schemes and regular expressions."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from .. import registry
from ..architectures.loading import best_fit, own_spelling
from ..architectures.translation import translate
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.rearrange import drop_weights, rename_weights, unwrapped_names, wrapper_entries
from ..errors import UsageError
from ..report import Report
from ..text import shorten
from . import Transform


@dataclass(frozen=True)
class Unwrap(Transform):
    """Take wrapper prefixes off the names, where the format's reader has not."""

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        if entries := wrapper_entries(checkpoint.with_aliases()):
            report.add("dropped", f"{shorten(entries)}, which belongs to the wrapper and not to the model")
        plain = unwrapped_names(checkpoint.with_aliases())
        return rename_weights(drop_weights(checkpoint, entries), plain.__getitem__)


@dataclass(frozen=True)
class HeldModel(Transform):
    """A script's own module, such as Lightning's, may hold the config's model as an attribute, and nothing else."""

    changes = "names"

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        names, prefix = checkpoint.with_aliases(), ""
        if checkpoint.naming or "model_type" not in checkpoint.config:
            return checkpoint
        while len(firsts := {name.removeprefix(prefix).partition(".")[:2] for name in names}) == 1 and min(firsts)[1]:
            if _has_own_names(checkpoint, prefix):
                break
            prefix += "".join(firsts.pop())
        if not (prefix and _has_own_names(checkpoint, prefix)):
            return checkpoint
        report.add("note", f"the prefix {prefix!r} is taken off the names, since transformers does not expect it")
        return rename_weights(checkpoint, lambda name: name.removeprefix(prefix))


def _has_own_names(checkpoint: Checkpoint, prefix: str) -> bool:
    """Whether the names are, after the prefix, those of the config's class, and not ones that a loader must mend."""
    shapes = {name.removeprefix(prefix): tensor.shape for name, tensor in checkpoint.with_aliases().items()}
    fit = best_fit(checkpoint.config, shapes)
    return fit is not None and not fit.faults and all(own_spelling(fit.model, name) == name for name in fit.live)


@dataclass(frozen=True)
class Translate(Transform):
    """Name and arrange the weights by another scheme."""

    naming: str
    changes = "names"

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        formats = registry.formats()
        for adapter in (adapter for adapter in formats.values() if self.naming in adapter.namings):
            plain = translate(checkpoint, adapter.naming, report, strict=False)
            if result := adapter.translate(plain, self.naming, report):
                return result
        # The flat form keeps a naming, so the format that knows the naming may not be the one that was read.
        for name in dict.fromkeys([checkpoint.format, *checkpoint.native, checkpoint.naming or ""]):
            if name in formats and (result := formats[name].translate(checkpoint, self.naming, report)):
                return result
        return translate(checkpoint, self.naming, report, strict=True)


@dataclass(frozen=True)
class Rename(Transform):
    """Replace each regular expression, in order, in every name."""

    substitutions: Mapping[str, str]
    changes = "names"

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        result = rename_weights(checkpoint, self._new_name)
        if list(result.with_aliases()) == list(checkpoint.with_aliases()):
            report.add("note", f"--rename changed nothing; the names are like {shorten(checkpoint.weights, 2)}")
        return result

    def _new_name(self, name: str) -> str:
        for pattern, replacement in self.substitutions.items():
            try:
                name = re.sub(pattern, replacement, name)
            except (re.error, IndexError) as error:
                raise UsageError(f"--rename {pattern}={replacement} is not a valid substitution: {error}") from None
        return name


def name_transforms(names: str | None, rename: Mapping[str, str] | None) -> list[Transform]:
    """What --names and --rename ask for."""
    return [*([Translate(names)] if names else []), *([Rename(dict(rename))] if rename else [])]
