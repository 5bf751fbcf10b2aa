"""Giving two checkpoints the same tensor names, whatever wrappers and frameworks they come from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...architectures.live_names import with_saved_names
from ...architectures.peft import is_adapter_alone, saved_adapter_name
from ...architectures.recognition import Architecture, recognise
from ...architectures.strict_loading import with_own_spellings
from ...architectures.ties import with_owners
from ...architectures.translation import to_hf_names
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.rearrange import rename_weights, unwrapped_names
from ...errors import CkptError, RefusedError
from ...report import Report
from ...transforms.naming import Translate
from . import Outcome


def in_common_names(a: Checkpoint, b: Checkpoint, outcome: Outcome) -> tuple[Checkpoint, Checkpoint]:
    remarks = outcome.remarks
    prefixes = [side.wrapper_prefix or None for side in (a, b)]
    if a.with_aliases().keys() != b.with_aliases().keys():
        plain = [unwrapped_names(side.with_aliases()) for side in (a, b)]
        for index, names in enumerate(plain):
            removed = (old.removesuffix(new) for old, new in names.items() if old != new)
            prefixes[index] = prefixes[index] or next(removed, None)
        a, b = rename_weights(a, plain[0].__getitem__), rename_weights(b, plain[1].__getitem__)
    if prefixes[0] != prefixes[1]:
        remarks += [
            f"{label}'s names have the prefix {p}, which was ignored"
            for label, p in zip("AB", prefixes, strict=True)
            if p
        ]
    if a.with_aliases().keys() != b.with_aliases().keys():
        saved = _as_saved(a, b), _as_saved(b, a)
        if [side.weights.keys() for side in saved] != [a.weights.keys(), b.weights.keys()]:
            remarks.append(
                "tensors were matched by the names that save_pretrained writes, not those of the model's state_dict()"
            )
        a, b = saved
    b = with_owners(b, (owner for alias, owner in a.ties.items() if b.ties.get(owner) == alias))
    found = recognise(a), recognise(b)
    same_names = a.with_aliases().keys() == b.with_aliases().keys()
    report = Report(allow_loss=True)
    if found[0] and found[1] and found[0].family.base == found[1].family.base:
        shapes = [
            [side.weights[n].shape for n in f.vocabulary_names(side)[:1]] for side, f in ((a, found[0]), (b, found[1]))
        ]
        if found[0] == found[1] and same_names and (shapes[0] == shapes[1] or found[0].naming == "hf"):
            return a, b
        known = {key: value for key, value in {**a.config, **b.config}.items() if key != "tie_word_embeddings"}
        a, b = _in_family_names(a, found[0], known, report), _in_family_names(b, found[1], known, report)
        remarks.append("compared in Hugging Face's names, without padding or derived buffers")
    elif a.naming != b.naming and not same_names:
        try:
            a, b = (Translate("torch").apply(side, report) if side.naming else side for side in (a, b))
            remarks.append("compared in PyTorch's names")
        except CkptError as error:
            remarks.append(f"A and B use different frameworks' tensor names, which cannot be matched: {error.message}")
    outcome.not_compared += [entry.message for entry in report.entries if entry.kind == "lost"]
    return a, b


def _as_saved(side: Checkpoint, other: Checkpoint) -> Checkpoint:
    if side.naming:
        return side
    if is_adapter_alone(side.with_aliases()):
        return rename_weights(side, saved_adapter_name)
    try:
        spelled = with_own_spellings(replace(side, config={**other.config, **side.config}), Report())
        return replace(with_saved_names(spelled), config=side.config)
    except RefusedError:
        # A factored moment of fused experts cannot be divided. The differing names are then reported.
        return side


def _in_family_names(side: Checkpoint, found: Architecture, known: Mapping[str, Any], report: Report) -> Checkpoint:
    """Translate to Hugging Face names, keeping unexpected weights and a head that the config calls tied."""
    config = {**known, **side.config}
    if found.naming == "hf":
        config["tie_word_embeddings"] = False
    side = replace(side, config=config)
    return to_hf_names(side, recognise(side) or found, report, keep_unexpected=True)
