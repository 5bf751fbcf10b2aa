"""Making two checkpoints of one run comparable, where one format records things that the other cannot."""

from __future__ import annotations

from dataclasses import replace

from ...architectures.config import dimension
from ...architectures.recognition import recognise
from ...architectures.translation import tie
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.facts import Facts
from ...report import Report
from .naming import softmax_rows

_LAYOUT_FACTS = ("padded_vocab_size", "vpp")
_SHOWN_BY_TENSORS = ("tie_word_embeddings", "vocab_size")
_SCRIPT_SETTINGS = ("max_grad_norm", "schedule")


def with_facts_of(reference: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
    """Fill in what a checkpoint does not say about the model and the run."""
    checkpoint = replace(checkpoint, facts=Facts({**reference.facts.without(*_LAYOUT_FACTS), **checkpoint.facts}))
    stored = checkpoint.config
    if "architectures" in stored and "model_type" in stored:
        # A config.json is complete: its loader takes defaults for absent keys, so none is inherited.
        return checkpoint
    withheld = _SHOWN_BY_TENSORS if recognise(checkpoint) else ()
    # If the checkpoint has a value under a synonym, the reference's key gets that value.
    inherited = {
        key: value if dimension(stored, key) is None else dimension(stored, key)
        for key, value in reference.config.items()
        if key not in withheld
    }
    if "rope_theta" in stored:
        inherited.pop("rope_parameters", None)
    return replace(checkpoint, config={**inherited, **stored})


def align_checkpoints(first: Checkpoint, second: Checkpoint, report: Report) -> tuple[Checkpoint, Checkpoint]:
    first, second = with_facts_of(second, first), with_facts_of(first, second)
    one_framework = first.format == second.format or (first.native and first.native.keys() == second.native.keys())
    if not one_framework:
        optimizers = list(second.optimizers)
        for number, (ours, theirs) in enumerate(zip(first.optimizers, second.optimizers, strict=False)):
            if script := [k for k in _SCRIPT_SETTINGS if k in ours.rule and theirs.rule.get(k) != ours.rule[k]]:
                report.add("assumed", f"the other framework's script is given the same {' and '.join(script)}")
                optimizers[number] = replace(theirs, rule={**theirs.rule, **{key: ours.rule[key] for key in script}})
        second = replace(second, optimizers=optimizers)
    ends = [_embedding_and_head(first), _embedding_and_head(second)]
    if [len(names) for names in ends] in ([1, 2], [2, 1]):
        report.add("note", "only one ties its head to its embedding, so the other's two copies are trained as one")
        first, second = (tie(c, n[1], n[0]) if len(n) == 2 else c for c, n in zip((first, second), ends, strict=True))
    return first, second


def common_rows(first: Checkpoint, second: Checkpoint, report: Report) -> int | None:
    """The rows of the vocabulary that both have, where they differ only in padding."""
    rows = [count for checkpoint in (first, second) if (count := softmax_rows(checkpoint))]
    tokens = true_vocabulary(first, second)
    if len(set(rows)) != 2 or not any(_is_padded(c) for c in (first, second)) or min(rows) < (tokens or 0):
        return None
    report.add(
        "note",
        f"the two output heads have {rows[0]} and {rows[1]} rows, so both use the first {min(rows)}; "
        "padding rows change the loss of a real resume a little",
    )
    return min(rows)


def true_vocabulary(*checkpoints: Checkpoint) -> int | None:
    return min((size for c in checkpoints if type(size := dimension(c.config, "vocab_size")) is int), default=None)


def _is_padded(checkpoint: Checkpoint) -> bool:
    found = recognise(checkpoint)
    return found is not None and found.naming in found.family.spec.namings


def _embedding_and_head(checkpoint: Checkpoint) -> list[str]:
    """The embedding and, unless it is tied, the head."""
    found = recognise(checkpoint)
    return [name for name in found.vocabulary_names(checkpoint) if name.endswith("weight")] if found else []
