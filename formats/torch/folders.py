"""A save that a script spread over several torch files, read as if it were one dict."""

from __future__ import annotations

from ckpttool.adapter import Checkpoint, Location, ReadRequest, tree_json

from ..codecs.rank_files import shard_findings
from .container import load_file
from .training import interpret, read_file


def read_folder(files: list[Location], request: ReadRequest) -> Checkpoint:
    """The model's file comes first. Each other file becomes an entry under its name."""
    if len(files) == 1 or request.weights_only:
        return read_file(files[0], request)
    model, *others = loaded = [load_file(file, keep_parameters=True) for file in files]
    stems = [file.name.partition(".")[0] for file in files[1:]]
    tree = {"model": model.tree}
    for file, stem, part in zip(files[1:], stems, others, strict=True):
        tree[stem if stems.count(stem) == 1 else file.name] = part.tree
    checkpoint = interpret(tree, files[0].parent, request, note=model.note)
    for part in loaded:
        part.into(checkpoint)
    checkpoint.findings += shard_findings(tree_json.parse(model.note or "{}"), files[0])
    return checkpoint
