"""Which checkpoint LBANN would resume from. It is often not the newest, and LBANN starts afresh silently."""

from __future__ import annotations

from typing import NamedTuple

from ckpttool.adapter import Checkpoint

from . import rules
from .folders import CheckpointId, Trainer


class Verdict(NamedTuple):
    text: str
    resumed: CheckpointId | None = None


def verdict(trainer: Trainer, algorithm: str, per_rank_dir: bool) -> Verdict:
    pointers = trainer.pointers()
    shared, distributed = (pointers.get((algorithm, kind), (None, None))[0] for kind in (False, True))
    if shared is None or (per_rank_dir and distributed is None):
        return Verdict(
            f"starts from scratch: it finds no {algorithm}.last.{'distributed' if shared else 'shared'}.checkpoint "
            "file to name the save"
        )
    candidate = distributed if per_rank_dir and distributed else CheckpointId(algorithm, True, shared.hook, 0, 0)
    # The distributed checkpoint wins a tie, but is looked for under the hook of the shared pointer.
    chosen = shared if shared.time > candidate.time else candidate._replace(hook=shared.hook)
    name, ranks = chosen.folder_name("*"), trainer.checkpoints().get(chosen)
    if not ranks:
        return Verdict(f"starts from scratch: it looks for {name}, which is not there")
    if not all({"trainer.bin", "trainer.xml"}.intersection(folder.names()) for folder in ranks.values()):
        return Verdict(f"aborts: {name} has no trainer.bin")
    return Verdict(f"resumes from {name}", chosen)


def describe(checkpoint: Checkpoint, trainer: Trainer, ident: CheckpointId) -> None:
    complete = [save.path for save in trainer.saves() if not save.problem]
    names = {ranks[min(ranks)]: other for other, ranks in trainer.checkpoints().items()}
    newest = names[complete[-1]] if complete else ident
    plain, per_rank = (verdict(trainer, ident.algorithm, setting) for setting in (False, True))
    checkpoint.details |= {
        "newest checkpoint": newest.folder_name("*"),
        "LBANN itself": plain.text,
        "LBANN with per_rank_dir": per_rank.text,
    }
    if ident == newest and not any(found.resumed and found.resumed.time == ident.time for found in (plain, per_rank)):
        message = f"without per_rank_dir LBANN {plain.text}; with it, LBANN {per_rank.text}"
        if plain == per_rank:
            message = f"LBANN {plain.text}"
        checkpoint.findings.append(rules.NOT_RESUMED.finding(message, file=trainer.folders[0]))
