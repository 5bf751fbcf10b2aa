"""A checkpoint's pointers, and a rank's model file from another rank that holds the same matrices."""

from __future__ import annotations

from ckpttool.adapter import Changes, Frame, Location, MendRequest, Segment, bytes_of, is_torn, shorten

from . import folders, model_file
from .folders import MODEL_FILE


def frame(path: Location) -> Frame:
    step = folders.step_at(path)
    if not (step and step.folder and step.ident):
        return Frame(path, [path])
    trainer, ident = step.folder.parent, step.ident
    pointers = (ident._replace(distributed=kind).pointer() for kind in (ident.distributed, False))
    named = {trainer / name: text for name, text in pointers}
    return Frame(trainer.parent, list(folders.checkpoints_in(trainer)[ident].values()), named)


def mend(path: Location, request: MendRequest) -> Changes:
    step = folders.step_at(path)
    if not (request.findings and step and step.folder and step.ident and step.distributed):
        return {}
    ranks = list(folders.checkpoints_in(step.folder.parent)[step.ident].values())
    changes: dict[Location, list[Segment]] = {}
    for model in dict.fromkeys(name for rank in ranks for name in rank.names() if (rank / name / MODEL_FILE).exists()):
        files = [rank / model / MODEL_FILE for rank in ranks]
        torn = {file: None for file in files if is_torn(file, _parse)}
        whole = next((file for file in files if file not in torn), None)
        if not (torn and whole):
            continue
        records = _parse(whole).weights
        # Only data-parallel layers keep whole matrices on every rank.
        if all(matrix.distribution == ("STAR", "STAR") for record in records for matrix in record.matrices):
            if own := [record.name for record in records if not record.optimizer]:
                request.report.lose(f"{shorten(own)} may differ by rank, and is taken from {whole}")
            request.report.add("changed", f"{shorten(map(str, torn))} is a copy of {whole}")
            changes |= {file: [bytes_of(whole.source())] for file in torn}
    return changes


def _parse(file: Location) -> model_file.ModelFile:
    return model_file.parse(file.open())
