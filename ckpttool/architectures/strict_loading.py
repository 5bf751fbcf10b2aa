"""What `from_pretrained` puts right in a published model, and `load_state_dict` does not."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from itertools import count

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.rearrange import drop_weights, rename_weights
from ..report import Report
from ..text import shorten
from .catalogue import class_with_names, classes_that_saved, names_class
from .catalogue.entry import template_of
from .loading import RECOMPUTED, best_fit, own_spelling


def with_own_spellings(checkpoint: Checkpoint, report: Report) -> Checkpoint:
    """With the prefix and the endings of the class that the config names. The same object if no name changes."""
    names = checkpoint.with_aliases()
    fit = best_fit(checkpoint.config, {name: tensor.shape for name, tensor in names.items()})
    if fit is None or fit.missing or not names_class(checkpoint.config, fit.model.name):
        return checkpoint
    spelled = {name: own_spelling(fit.model, name) or name for name in fit.live}
    if not (changed := {name: new for name, new in spelled.items() if new != name}):
        return checkpoint
    old, new = next(iter(changed.items()))
    report.add("note", f"{len(changed):,} names become those of {fit.model.name} in memory, such as {new} for {old}")
    unplaced = [name for name in names if name not in fit.live]
    unexpected = set(fit.unexpected)
    if buffers := [n for n in unplaced if n not in unexpected and re.search(rf"{RECOMPUTED}|attn\.bias$", n)]:
        report.add("dropped", f"{shorten(buffers)}, which {fit.model.name} now computes for itself")
    if unused := sorted(set(unplaced).difference(buffers)):
        report.add(
            "note", f"{fit.model.name} has no place for {shorten(unused)}; for a strict load, --exclude leaves them out"
        )
    return rename_weights(drop_weights(checkpoint, buffers), lambda name: changed.get(name, name))


def with_numbered_aliases(live: Checkpoint, report: Report) -> Checkpoint:
    """Add the tied names in lists of modules, which a save leaves out. The catalogue has them without their numbers."""
    names = live.with_aliases()
    model = class_with_names(classes_that_saved(live.config), names)
    if model is None or not names_class(live.config, model.name):
        return live
    stored = defaultdict(list)
    for name in names:
        stored[template_of(name)].append(name)
    ties, unknown = {}, []
    for alias, owner, _ in model.ties():
        if "#" not in alias or alias == owner or not (owners := stored[owner]):
            continue
        if alias.count("#") == 1 and len(owners) == 1 and "#" in owner:
            holder = live.ties.get(owners[0], owners[0])
            free = next(number for number in count() if alias.replace("#", str(number)) not in names)
            # With no gap among the stored ones, the alias is one of them.
            if free < len(stored[alias]) or not stored[alias]:
                ties[alias.replace("#", str(free))] = holder
        elif not stored[alias]:
            unknown.append(alias.replace("#", "N"))
    if unknown:
        report.lose(
            f"the loader asks for {shorten(unknown, 2)}, whose numbers the files do not show",
            "They are tied to stored weights, so a load that allows missing keys is right.",
        )
    return replace(live, ties=live.ties | ties) if ties else live
