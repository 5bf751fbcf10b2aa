"""What `from_pretrained` puts right in a published model, and `load_state_dict` does not."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from itertools import count, islice

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.rearrange import drop_weights, rename_weights
from ..report import Report
from ..text import shorten
from .catalogue import class_with_names, classes_that_saved, names_class
from .catalogue.entry import template_of
from .loading import RECOMPUTED, best_fit, own_spelling


def with_own_spellings(checkpoint: Checkpoint, report: Report, *, strict: bool = False) -> Checkpoint:
    """With the prefix and the endings of the class that the config names and, if `strict`, only its weights."""
    shapes = checkpoint.shapes()
    fit = best_fit(checkpoint.config, shapes)
    if fit is None or fit.missing or not names_class(checkpoint.config, fit.model.name):
        return checkpoint
    model = fit.model.name
    changed = {name: new for name in fit.live if (new := own_spelling(fit.model, name) or name) != name}
    if not (changed or strict):
        return checkpoint
    for old, new in islice(changed.items(), 1):
        report.add(
            "note", f"{len(changed):,} tensors are renamed to match the state_dict() of {model}, such as {old} to {new}"
        )
    unplaced, unexpected = [name for name in shapes if name not in fit.live], set(fit.unexpected)
    if left := [name for name in unplaced if name not in unexpected and re.search(rf"{RECOMPUTED}|attn\.bias$", name)]:
        report.add("dropped", f"{shorten(left)}, which {model} now computes for itself")
    if strict and (unused := sorted(set(unplaced).difference(left))):
        left, sibling = unplaced, best_fit(checkpoint.config, shapes, any_class=True)
        if sibling and not sibling.faults and sibling.live.keys() >= {*unused}:
            report.add("dropped", f"{shorten(unused)}, which {sibling.model.name} has and the config's {model} has not")
        else:
            report.lose(
                f"the loader fails on {shorten(unused)}, for which the config's {model} has no place",
                'If the script has a class of its own, name that under "architectures" in the config.',
            )
    if not (changed or left):
        return checkpoint
    return rename_weights(drop_weights(checkpoint, left), lambda name: changed.get(name, name))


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
            f"the loader asks for {shorten(unknown, 2)}, but the files do not show which numbers N stands for",
            "They are tied to stored weights, so a load that allows missing keys is right.",
        )
    return replace(live, ties=live.ties | ties) if ties else live
