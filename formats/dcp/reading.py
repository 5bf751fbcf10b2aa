"""From the entries of a folder to a checkpoint. The tree is read as a torch file's is."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Finding,
    Layout,
    Location,
    ReadRequest,
    Replicas,
    Tensor,
    View,
    faults,
    item,
    map_tree,
    shorten,
    tree_json,
    walk,
)

from ..codecs.model_folder import read_companions
from ..torch.optimizers import is_optimizer
from ..torch.training import NATIVE, ORDER_LOST, interpret
from . import INDEX_BY_RANK, METADATA, RAW_OPTIMIZER, STEPS_BY_RANK, is_dcp_folder
from .container import EMBEDDING, HEAD, Contents, Piece, read_folder, row_sizes
from .state import implied_paths, restore_tree

NOTE = "ckpttool"
"""The index attribute that holds ckpttool's own metadata."""
STYLE = "dcp"
"""The key in `native["torch"]` that marks a tree as read from DCP, and says whether its optimizer was flat."""
_NOTE = {"rng?": str, "trainer?": dict, "layout?": {str: int}, "empty?": [list], "about?": str, "ties?": {str: str}}
_RNG_KEY = re.compile(r"(?i)(^|[._])(rng|random)")


def read_checkpoint(folder: Location, request: ReadRequest) -> Checkpoint:
    if is_dcp_folder(folder):
        contents = read_folder(folder, request.metadata_only)
    else:
        from .dtensors import read_rank_files

        contents = read_rank_files(folder, request.weights_only)
    note = tree_json.parse(contents.attributes.get(NOTE, "{}"), _NOTE)
    beside = Checkpoint()
    read_companions(folder, beside, only_known=True)
    checkpoint = _interpret_contents(contents, note, folder, request._replace(facts={**beside.config, **request.facts}))
    checkpoint.config |= beside.config
    checkpoint.files |= beside.files
    per_rank = _take_rng(checkpoint, contents)
    if note.get("rng"):
        checkpoint.trainer.rng = list(contents.entries.get(note["rng"], ()))
    for name in ("samples", "batch_size", "loss_scale", "loss", "best_loss"):
        if getattr(checkpoint.trainer, name) is None:
            setattr(checkpoint.trainer, name, note.get("trainer", {}).get(name))
    contents.findings = [finding for finding in contents.findings if finding.tensor not in per_rank]
    contents.into(checkpoint)
    checkpoint.replicas += _replicas(checkpoint, contents, per_rank)
    checkpoint.findings += _stale_ranks(contents)
    checkpoint.layout = Layout(**note["layout"]) if note.get("layout") else _layout(checkpoint, contents)
    checkpoint.details |= {"ranks": contents.ranks, "chunks": sum(map(len, contents.pieces.values()))}
    if not is_dcp_folder(folder):
        checkpoint.variant = checkpoint.details["stored as"] = "a torch file for each rank"
        return checkpoint
    if METADATA not in folder.names():
        checkpoint.variant = checkpoint.details["stored as"] = "an index for each rank"
        message = "each rank has its own index, so dcp.load on another mesh silently leaves parts of tensors unfilled"
        checkpoint.findings.append(INDEX_BY_RANK.finding(message, file=folder))
    styles = zip(checkpoint.native[NATIVE]["optimizers"], checkpoint.optimizers, strict=True)
    if any(optimizer.state and not style["by_name"] for style, optimizer in styles):
        message = (
            "the optimizer is stored by index, and dcp.load fills no moments into a fresh optimizer's state_dict()"
        )
        checkpoint.findings.append(RAW_OPTIMIZER.finding(message, file=folder))
    return checkpoint


def _interpret_contents(contents: Contents, note: dict[str, Any], folder: Location, request: ReadRequest) -> Checkpoint:
    is_ordered = bool(contents.paths)
    if all(len(path) == 1 for path in contents.paths.values()):
        contents.paths = implied_paths(contents.entries)
    for path in note.get("empty", ()):
        key = ".".join(map(str, path))
        contents.entries[key], contents.paths[key] = {}, tuple(path)
    tree, is_flat = restore_tree(contents)
    if not is_ordered:
        for _, node in walk(tree):
            if is_optimizer(node) and not any(isinstance(key, str) for key in node["state"]):
                node[ORDER_LOST] = True
    about = note["about"].encode() if note.get("about") else None
    checkpoint = interpret(tree, folder, request, note=about)
    if "ties" in note:
        ties = {alias: owner for alias, owner in note["ties"].items() if {alias, owner} <= checkpoint.weights.keys()}
    else:
        ties = _ties(checkpoint, contents, request.facts.get("tie_word_embeddings") is not False)
    if ties:
        stored = checkpoint.weights
        owners = {id(stored[alias]): stored[owner] for alias, owner in ties.items()}
        checkpoint = interpret(map_tree(tree, lambda node: owners.get(id(node), node)), folder, request, note=about)
        checkpoint.replicas += [
            Replicas(f"model/{owner}", [(owner, stored[owner]), (alias, stored[alias])])
            for alias, owner in checkpoint.ties.items()
        ]
    checkpoint.native[NATIVE][STYLE] = {"flat": is_flat}
    return checkpoint


def _ties(checkpoint: Checkpoint, contents: Contents, head_may_be_tied: bool) -> dict[str, str]:
    """DCP stores a tied weight twice. Infer a tie from equal checksums, if the second name is not in the optimizer."""
    weights = checkpoint.weights
    trained = {name for optimizer in checkpoint.optimizers for name in (*optimizer.settings_of(), *optimizer.state)}
    ties: dict[str, str] = {}
    matrices = [name for name, tensor in weights.items() if tensor.ndim > 1 and tensor.numel]
    shapes = {weights[name].shape for name in matrices if name not in trained and (trained or HEAD.search(name))}
    if not shapes:
        return ties
    pieces = {id(contents.entries[key]): found for key, found in contents.pieces.items()}
    crcs = {(checksum.source.name, checksum.start): checksum.crc32 for checksum in contents.checksums}

    def fingerprint(tensor: Tensor) -> Iterator[Any]:
        for _, offsets, view in pieces.get(id(tensor)) or [Piece(0, (), tensor)]:
            place = (view.source.name, view.offset) if isinstance(view, View) else ("", id(view))
            yield offsets, view.dtype, view.shape, getattr(view, "strides", None), crcs.get(place, place)

    first: dict[frozenset[Any], str] = {}
    for name in (name for name in matrices if weights[name].shape in shapes):
        owner = first.setdefault(frozenset(fingerprint(weights[name])), name)
        is_head = EMBEDDING.search(owner) and HEAD.search(name)
        if owner != name and name not in trained and (head_may_be_tied if is_head else owner in trained):
            ties[name] = owner
    return ties


def _take_rng(checkpoint: Checkpoint, contents: Contents) -> set[str]:
    """Move RNG states that differ by rank into `trainer.rng`. Returns their keys, which are not replicas."""
    by_rank: dict[int, dict[str, Any]] = defaultdict(dict)
    weights = {id(tensor) for tensor in checkpoint.weights.values()}
    stored = {key: [(piece.rank, piece.tensor) for piece in copies[0]] for key, copies in contents.copies.items()}
    for key, values in {**stored, **contents.variants}.items():
        if _RNG_KEY.search(key) and id(contents.entries[key]) not in weights and ".state." not in key:
            for rank, value in values:
                by_rank[rank][key] = value
    checkpoint.trainer.rng = [by_rank[rank] for rank in sorted(by_rank)]
    return {key for state in by_rank.values() for key in state}


def _replicas(checkpoint: Checkpoint, contents: Contents, per_rank: set[str]) -> Iterator[Replicas]:
    flat_keys = {id(tensor): key for key, tensor in checkpoint.tensors().items()} if contents.copies else {}
    for key, boxes in contents.copies.items():
        flat_key = flat_keys.get(id(contents.entries[key]), f"extra/{key}")
        rule = faults.REPLICAS_DRIFTED if flat_key.startswith("extra/") else faults.REPLICAS_DIFFER
        if key.endswith(("running_mean", "running_var")):
            rule = faults.STATISTICS_DIFFER
        if key not in per_rank:
            yield from (Replicas(flat_key, [(f"rank {p.rank}", p.tensor) for p in box], rule) for box in boxes)


def _stale_ranks(contents: Contents) -> Iterator[Finding]:
    """Detect a rank's file from an earlier save by its `step` values. Its offsets and checksums are valid."""
    steps_by_optimizer: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for key, pieces in contents.pieces.items():
        if key.endswith(".step") and ".state." in key and contents.entries[key].shape == ():
            for piece in contents.copies.get(key, [pieces])[0]:
                steps_by_optimizer[key.partition(".state.")[0]][piece.rank].append(piece.tensor)
    for by_rank in steps_by_optimizer.values():
        if len({item(steps[0]) for steps in by_rank.values()}) < 2:
            continue
        counts = {rank: {item(step) for step in steps} for rank, steps in by_rank.items()}
        # Steps may differ between parameters, but not in a pattern that follows the ranks.
        if all(len(found) == 1 for found in counts.values()):
            step_of = {rank: found.pop() for rank, found in counts.items()}
            usual = max(Counter(step_of.values()).items(), key=lambda pair: pair[::-1])[0]
            stale = sorted(rank for rank, step in step_of.items() if step != usual)
            message = (
                f"the optimizer is at step {step_of[stale[0]]:g} on rank {shorten(stale)}, and at {usual:g} on "
                "the others"
            )
            rule = faults.STEP_MISMATCH if sum(len(by_rank[rank]) for rank in stale) > 1 else STEPS_BY_RANK
            yield rule.finding(message, file=next(by_rank[stale[0]][0].views()).source)


def _layout(checkpoint: Checkpoint, contents: Contents) -> Layout:
    """The mesh is not recorded. It is known only where every matrix is cut as FSDP2 alone cuts it."""
    pieces = {id(contents.entries[key]): found for key, found in contents.pieces.items()}
    matrices = [tensor for tensor in checkpoint.weights.values() if tensor.ndim > 1 and tensor.numel]
    for tensor in matrices:
        found = [(piece.rank, piece.tensor.shape) for piece in pieces.get(id(tensor), ()) if piece.tensor.numel]
        sizes = enumerate(row_sizes(tensor.shape[0], contents.ranks))
        if found != [(rank, (rows, *tensor.shape[1:])) for rank, rows in sizes if rows]:
            return Layout()
    return Layout(contents.ranks, 1, 1) if matrices else Layout()
