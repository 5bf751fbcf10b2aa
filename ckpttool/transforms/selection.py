"""Leaving out tensors, or all training state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ..architectures.quantized import quantized_sets
from ..checkpoint.checkpoint import Checkpoint, Optimizer, TrainerState
from ..checkpoint.rearrange import drop_weights, require_names
from ..errors import RefusedError, UsageError
from ..report import Report
from ..text import pluralize, shorten
from . import Transform


@dataclass(frozen=True)
class Select(Transform):
    """Keep the tensors whose names match `include`, if given, and not `exclude`."""

    include: Sequence[str]
    exclude: Sequence[str]
    with_state: bool

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        include, exclude = ([given] if isinstance(given, str) else given for given in (self.include, self.exclude))
        kinds = {"model": checkpoint.with_aliases(), "extra": checkpoint.extras}
        names = {f"{kind}/{name}": name for kind in kinds for name in kinds[kind]}

        def matches(pattern: str) -> set[str]:
            keys = {
                key
                for key, name in names.items()
                if name == pattern
                or fnmatchcase(name, pattern)
                or fnmatchcase(key, pattern)
                or fnmatchcase(checkpoint.wrapper_prefix + name, pattern)
            }
            if not keys:
                report.add("note", f"the pattern {pattern} matches no tensor")
            return keys

        kept = set[str]().union(*map(matches, include)) if include else set(names)
        kept = kept.difference(*map(matches, exclude))
        gone = {key: name for key, name in names.items() if key not in kept}
        if not kept:
            raise UsageError(
                "no tensor is left by --include and --exclude", remedy=f"The names are like {shorten(names.values())}."
            )
        for members in quantized_sets(checkpoint):
            if 0 < sum(f"model/{name}" in gone for name in members) < len(members):
                raise RefusedError(
                    f"{shorten(members, 5)} are one quantized weight", remedy="Keep all of them, or none."
                )
        if gone and self.with_state:
            require_names(checkpoint, "to leave out the state of excluded weights")
        if gone:
            report.add("dropped", f"{pluralize(len(gone), 'tensor')}, as asked: {shorten(gone.values())}")
        extras = {name: tensor for name, tensor in checkpoint.extras.items() if f"extra/{name}" in kept}
        weights = dict.fromkeys(name for key, name in gone.items() if key.startswith("model/"))
        return replace(drop_weights(checkpoint, weights), extras=extras)


@dataclass(frozen=True)
class OnlyModel(Transform):
    """Before an edit whose output has no training state: keep just the masters, which a cast may still want."""

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        masters = Optimizer(state={name: {"master": master} for name, master in checkpoint.masters().items()})
        if checkpoint.extras:
            report.add("dropped", f"other tensors ({shorten(checkpoint.extras)}): only weights are written")
        return replace(checkpoint, optimizers=[masters][: len(checkpoint.optimizers)], extras={})


@dataclass(frozen=True)
class WeightsOnly(Transform):
    changes = "storage"

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        if not (checkpoint.weights or checkpoint.parts):
            remedy = "Pass --with-state to keep what it does hold."
            raise RefusedError("it holds no weights, so the output would be empty", file=checkpoint.path, remedy=remedy)
        state = {
            "optimizer state": checkpoint.optimizers,
            "the scheduler": checkpoint.trainer.scheduler,
            "RNG state": checkpoint.trainer.rng,
            "the step": checkpoint.trainer.step is not None,
            f"other tensors ({shorten(checkpoint.extras)})": checkpoint.extras,
        }
        if left := [what for what, present in state.items() if present]:
            report.add("dropped", f"{', '.join(left)}: only weights are written")
        replicas = [copies for copies in checkpoint.replicas if copies.key.startswith("model/")]
        return replace(checkpoint, optimizers=[], trainer=TrainerState(), extras={}, replicas=replicas)
