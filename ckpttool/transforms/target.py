"""Giving a checkpoint the files and the parts that the target format stores."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .. import faults, registry
from ..architectures.families import HF
from ..architectures.side_files import drop_files, with_files_beside
from ..architectures.translation import translate
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.optimizers.adam import WEIGHTS_ONLY
from ..checkpoint.optimizers.masters import with_whole_masters
from ..engine.location import Location
from ..errors import RefusedError
from ..format import Format
from ..report import Report
from ..text import shorten
from . import Transform
from .parts import choose_part, parts_as_files


@dataclass(frozen=True)
class AddModelFiles(Transform):
    """Add the tokenizer and other files that lie beside a config.json."""

    config: Location
    changes = "storage"

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        return with_files_beside(checkpoint, self.config, report)


def keeps_files(target: Format, with_state: bool) -> bool:
    return "files" in target.keeps and (with_state or not target.is_container)


@dataclass(frozen=True)
class FitToTarget(Transform):
    """Account for each part that the format cannot store. With `rename`, the weights get the format's own names."""

    format: str
    with_state: bool
    rename: bool
    changes = "storage"

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        target, with_state = registry.get(self.format), self.with_state
        cannot = f"{target.name} cannot store"
        for finding in checkpoint.findings:
            if finding.code == faults.LAST_RANK_ASSUMED.code:
                report.lose(finding.message, finding.remedy or "")
        if checkpoint.parts and "parts" not in target.keeps:
            if not (checkpoint.weights and keeps_files(target, with_state)):
                message = f"it is made of several models, and {target.name} holds one"
                raise RefusedError(message, file=checkpoint.path, remedy=choose_part(checkpoint))
            report.add("note", f"the files of {shorten(checkpoint.parts)} are copied as they are, and not cast")
            checkpoint = parts_as_files(checkpoint)
        is_foreign = any(form.only_for not in (None, target.name) for form in checkpoint.packed.values())
        if is_foreign or (checkpoint.packed and "packed" not in target.keeps):
            report.lose(
                f"{cannot} sparse or quantized tensors, so {shorten(checkpoint.packed)} must be densified or "
                "dequantized",
                "Pass --dequantize." if all(form.kind == "quantized" for form in checkpoint.packed.values()) else "",
            )
            checkpoint = replace(checkpoint, packed={})
        if "optimizer" not in target.keeps and any(optimizer.state for optimizer in checkpoint.optimizers):
            report.lose(f"{cannot} optimizer state", WEIGHTS_ONLY)
        if with_state and (missing := checkpoint.missing_optimizer):
            report.lose(
                f"{missing} is missing, so there is no optimizer state", "Pass --weights-only if that is meant."
            )
        if "masters" in target.keeps:
            checkpoint = with_whole_masters(checkpoint, checkpoint.weights)
        if checkpoint.extras and "extras" not in target.keeps:
            report.lose(f"{cannot} the tensors {shorten(checkpoint.extras)}", "Leave them out with --exclude.")
        if checkpoint.format != target.name and target.name not in checkpoint.native:
            if checkpoint.trainer.scheduler and "scheduler" not in target.keeps:
                report.add("dropped", f"the scheduler's state, which {cannot}")
            if checkpoint.trainer.rng and "rng" not in target.keeps:
                report.add("dropped", f"RNG state, which {cannot}")
        if checkpoint.ties and not with_state and target.state == "on request":
            report.add(
                "note", f"tied tensors are stored once, and recorded in the metadata: {shorten(checkpoint.ties)}"
            )
        if checkpoint.files and not keeps_files(target, with_state):
            checkpoint = drop_files(checkpoint, report, resumes=with_state and checkpoint.has_state)
        foreign = [name for name in checkpoint.native if name not in (target.name, *target.native_keys)]
        if with_state and foreign and "native" not in target.keeps:
            report.add("dropped", f"the source's {shorten(foreign)}-specific settings and records, which {cannot}")
        if not self.rename:
            return checkpoint
        # A framework may have replaced some of the model's modules by its own, which only it can undo.
        for source in filter(None, map(registry.formats().get, foreign if target.naming else ())):
            checkpoint = source.translate(checkpoint, HF, report) or checkpoint
        return translate(checkpoint, target.naming, report, strict=False)
