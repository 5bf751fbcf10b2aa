"""Giving a transformers model the names that the target's loader takes: those in memory, or those that are saved."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import registry
from ..architectures.catalogue import class_with_names, classes_that_saved, release_of
from ..architectures.catalogue.entry import template_of
from ..architectures.families import HF
from ..architectures.live_names import (
    LiveNames,
    as_saved,
    has_fused_experts,
    has_separate_experts,
    version_in_memory,
    with_live_names,
    with_saved_names,
)
from ..architectures.order import parameter_orders
from ..architectures.peft import is_adapter_alone, live_adapter_names, saved_adapter_name
from ..architectures.strict_loading import with_numbered_aliases, with_own_spellings
from ..architectures.ties import with_owners
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.rearrange import rename_weights, require_names
from ..errors import unknown_choice
from ..format import Format
from ..report import Report
from ..text import shorten
from . import Transform


@dataclass(frozen=True)
class SavedNames(Transform):
    """For `from_pretrained`."""

    changes = "storage"

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        if unknown := [name for name in LiveNames(checkpoint).unknown if name in checkpoint.weights]:
            report.lose(
                f"transformers rearranges {shorten(unknown, 2)} as it saves them, in a way that ckpttool does not know",
                "Load the weights with load_state_dict and call save_pretrained.",
            )
        return as_saved(checkpoint, report)


@dataclass(frozen=True)
class NamesInMemory(Transform):
    """For `load_state_dict`, under a major version of transformers. None is the one that the source was made with."""

    format: str
    version: int | None
    changes = "storage"

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        target = registry.get(self.format)
        if target.is_model_folder and is_adapter_alone(checkpoint.with_aliases()):
            # PEFT's loader puts the adapter's name back by itself.
            return rename_weights(checkpoint, saved_adapter_name)
        # With nothing to resume, a plain file is a copy of the source's weights.
        if target.loads != "live" and target.is_container and not (checkpoint.has_state or self.version):
            return checkpoint
        is_published = not (checkpoint.naming or _is_from_memory(checkpoint) or checkpoint.format == target.name)
        if is_published:
            # From a container the loader picks what it needs. A framework's takes the whole state dict.
            strict = target.loads == "live" and not (target.is_container or checkpoint.optimizers)
            checkpoint = with_own_spellings(checkpoint, report, strict=strict)
        if checkpoint.naming or (_keeps_its_names(checkpoint, target) and not (self.version or target.is_model_folder)):
            return checkpoint
        source = _recorded_version(checkpoint)
        version = self.version or source or _likely_version(checkpoint)
        live = with_live_names(checkpoint, version)
        if self.version or target.is_model_folder:
            _require_experts_for(live, version, source, report)
        if skipped := [name for name in LiveNames(live, version=version).unknown if name not in live.weights]:
            report.lose(
                f"the loader needs {shorten(skipped, 2)}, which ckpttool cannot put together from the saved tensors",
                "Build the model with from_pretrained on the source.",
            )
        if version != source and (live is not checkpoint or (source and _differs(checkpoint, source, live))):
            require_names(checkpoint, f"to arrange them for transformers {version}")
        if changed := [name for name in live.weights if name not in checkpoint.weights]:
            report.add(
                "note",
                f"{shorten(changed, 2)} are written as the state_dict() of transformers {version} has them, since "
                "a resume "
                "loads no other names; --transformers chooses another version",
            )
        elif has_separate_experts(live) and version != source and version_in_memory(live) == 4:
            report.add("note", "the experts stay apart, as transformers 4 holds them; --transformers 5 fuses them")
        if is_published and target.loads == "live":
            live = with_numbered_aliases(live, report)
        return live if target.loads != "live" or not live.optimizers else _as_state_dict(live, report)


@dataclass(frozen=True)
class AdapterInMemory(Transform):
    """For a target that leaves adapter_config.json behind, and with it what tells the names in memory."""

    format: str
    changes = "storage"

    def apply(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        names = checkpoint.with_aliases()
        is_saved = is_adapter_alone(names) and all(saved_adapter_name(name) == name for name in names)
        if not is_saved or checkpoint.format == self.format:
            return checkpoint
        report.add("note", "the adapter has the names that PEFT holds in memory; load it with ignore_frozen_params")
        return rename_weights(checkpoint, live_adapter_names(checkpoint).__getitem__)


def adapter_names(target: Format) -> list[Transform]:
    return [AdapterInMemory(target.name)] if target.loads == "live" and "files" not in target.keeps else []


def loader_names(target: Format, with_state: bool, options: Mapping[str, Any]) -> list[Transform]:
    """The transform, if any, that `Format.loads` asks for."""
    asked = options.get("transformers")
    if asked is not None and str(asked) not in ("4", "5"):
        raise unknown_choice("value of --transformers", str(asked), ("4", "5"))
    if target.loads == "live" or (target.loads == "live to resume" and with_state):
        return [NamesInMemory(target.name, int(asked) if asked else target.transformers_for(options))]
    if target.is_model_folder:
        return [SavedNames()]
    return [NamesInMemory(target.name, int(asked))] if asked else []


def _as_state_dict(live: Checkpoint, report: Report) -> Checkpoint:
    """A strict loader asks for what `save_pretrained` leaves out, and finds a tied weight's state by its first name."""
    names = live.with_aliases()
    if model := class_with_names(classes_that_saved(live.config), names):
        frozen = (name for name, node in model.nodes.items() if node.get("kind") == "frozen")
        unsaved = [name for name in frozen if any(re.search(pattern, name) for pattern in model.entry["optional"])]
        present = set(map(template_of, names))
        if absent := [name.replace("#", "N") for name in unsaved if name not in present]:
            report.lose(
                f"the loader asks for {shorten(absent, 2)}, which transformers does not save",
                "The model computes them, so a load that allows missing keys is right.",
            )
    orders = parameter_orders(live) if live.ties else []
    return with_owners(live, (orders[0].first_names or {}).values()) if orders else live


def _recorded_version(checkpoint: Checkpoint) -> int | None:
    adapters = (adapter for name, adapter in registry.formats().items() if name in checkpoint.native)
    return next(filter(None, (adapter.transformers_of(checkpoint) for adapter in adapters)), None)


def _keeps_its_names(checkpoint: Checkpoint, target: Format) -> bool:
    """A script's model may be its own, whatever its config says. And a model with no state is not one to resume."""
    is_export = target.loads == "live to resume" and not checkpoint.has_state
    return is_export or _is_from_memory(checkpoint) or checkpoint.format == target.name


def _is_from_memory(checkpoint: Checkpoint) -> bool:
    """Whether a run saved these names as it had them."""
    source = registry.formats().get(checkpoint.format)
    return bool(source and source.loads and checkpoint.optimizers and not _recorded_version(checkpoint))


def _likely_version(checkpoint: Checkpoint) -> int:
    """The names count for more than the config, which may be that of the model that the run started from."""
    held, release = version_in_memory(checkpoint), release_of(checkpoint.config)
    if held and (with_saved_names(checkpoint) is not checkpoint or (_is_from_memory(checkpoint) and not release)):
        return held
    source = registry.formats().get(checkpoint.format)
    is_of_another_framework = source and source.naming not in (None, HF)
    return 4 if release and release < (5, 0) and not is_of_another_framework else 5


def _differs(checkpoint: Checkpoint, source: int, live: Checkpoint) -> bool:
    """Whether the run had other tensors in memory, which entries with no names would still stand for."""
    return with_live_names(checkpoint, source).weights.keys() != live.weights.keys()


def _require_experts_for(live: Checkpoint, version: int, source: int | None, report: Report) -> None:
    if has_separate_experts(live) if version == 5 else has_fused_experts(live):
        model_type = live.fact("model_type", f"to arrange the experts for transformers {version}")
        if version != source and LiveNames(live).model is None:
            report.lose(
                f"how transformers {version} holds {model_type}'s experts is not known, so it may skip them",
                f"--transformers {4 if version == 5 else 5} writes them as they are.",
            )
