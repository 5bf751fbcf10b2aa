"""Files of DCP's `HuggingFaceStorageWriter`, each of which holds one rank's pieces under the whole tensors' names."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from math import prod
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    Location,
    ReadRequest,
    Replicas,
    Tensor,
    UnsupportedError,
    assemble,
    check_shape,
    expect,
    faults,
    limits,
    read_ahead,
    shorten,
    tree_json,
)
from ckpttool.architectures import implied_ties

from ..codecs.model_folder import read_companions
from . import DCP_RANK_FILES
from .container import load

MARK = "DCP_SHARDING_INFO"
"""The metadata with each piece's offsets. The whole shapes are stored nowhere."""
_INDEX = "model.safetensors.index.json"
_SAVE_AGAIN = "save with save_distributed=True and enable_consolidation=True."
_JOIN = "Gather the shard-* files of all ranks in one folder, and open that."
_NAME = r"shard-([0-9]{1,9})-model-([0-9]{1,9})-of-([0-9]{1,9})\.safetensors"
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|shared)\.weight")
_MLPS = (("up_proj", "down_proj"), ("w1", "w2"), ("fc1", "fc2"), ("c_fc", "c_proj"), ("dense_h_to_4h", "dense_4h_to_h"))
_OFFSETS = {str: {"saved_offsets": [int]}}


class _Piece(NamedTuple):
    rank: int
    """Counted from 1, as in the files' names."""
    offsets: tuple[int, ...]
    tensor: Tensor


def _not_consolidated(path: Location, why: str, remedy: str = _JOIN) -> UnsupportedError:
    return UnsupportedError(f"it was written by DCP's HuggingFaceStorageWriter, and {why}", file=path, remedy=remedy)


def read_folder(folder: Location, request: ReadRequest) -> Checkpoint:
    checkpoint, files = Checkpoint(), _rank_files(folder)
    read_companions(folder, checkpoint, only_known=True)
    pieces: dict[str, list[_Piece]] = defaultdict(list)
    for rank, file in zip(files.values(), read_ahead(list(files)), strict=True):
        tensors, metadata = load(file.open())
        offsets = tree_json.parse(metadata.get(MARK, "{}"), _OFFSETS, file)
        for name, tensor in tensors.items():
            at = check_shape(offsets[name]["saved_offsets"], name, file) if name in offsets else None
            if at is None or len(at) != tensor.ndim:
                raise faults.MALFORMED.error(f"{MARK} lacks its offset on each axis", file=file, tensor=name)
            pieces[name].append(_Piece(rank, at, tensor))
    for name, found in pieces.items():
        checkpoint.weights[name] = _join(name, found, checkpoint, folder)
    config, last = {**checkpoint.config, **request.facts}, max(files.values())
    _check_last_rank(checkpoint, pieces, last, {**config, "world_size": request.facts.get("world_size")}, folder)
    checkpoint.ties |= implied_ties(config, checkpoint.weights)
    checkpoint.details["ranks"] = last
    return checkpoint


def _rank_files(folder: Location) -> dict[Location, int]:
    matches = folder.matches(_NAME)
    if odd := {*folder.glob(DCP_RANK_FILES)}.difference(file for _, file in matches):
        raise faults.MALFORMED.error("its name is not shard-N-model-N-of-N.safetensors", file=min(odd, key=str))
    counts, present = {int(match[3]) for match, _ in matches}, {int(match[2]) for match, _ in matches}
    if len(counts) > 1:
        raise faults.INDEX_CONFLICT.error(f"its files' names count {shorten(sorted(counts))} parts", file=folder)
    if (absent := min({*range(1, len(present) + 2)} - present)) <= max(counts):
        raise faults.FILE_MISSING.error(f"no rank has a file for part {absent} of {max(counts)}", file=folder)
    return {file: int(match[1]) for match, file in matches}


def _join(name: str, pieces: list[_Piece], checkpoint: Checkpoint, folder: Location) -> Tensor:
    """Cut at every piece's edges, so that two pieces have a whole cell in common or none of it."""
    pieces = [piece for piece in pieces if piece.tensor.numel] or pieces[:1]
    first = pieces[0].tensor
    if any((piece.tensor.dtype, piece.tensor.ndim) != (first.dtype, first.ndim) for piece in pieces):
        raise faults.SHARDS_DO_NOT_TILE.error("its pieces differ in dtype or in their axes", file=folder, tensor=name)
    if not first.numel:
        return first
    cuts = [
        sorted({piece.offsets[axis] + n for piece in pieces for n in (0, piece.tensor.shape[axis])})
        for axis in range(first.ndim)
    ]
    limits.check(prod(len(edges) - 1 for edges in cuts), limits.RANKS, f"the number of pieces of {name}", folder)
    cells: dict[tuple[int, ...], list[tuple[str, Tensor]]] = defaultdict(list)
    for rank, at, tensor in pieces:
        spans = (
            [(edges[n], edges[n + 1]) for n in range(bisect_left(edges, low), bisect_left(edges, low + length))]
            for edges, low, length in zip(cuts, at, tensor.shape, strict=True)
        )
        for cell in product(*spans):
            part = tensor[tuple(slice(a - low, b - low) for (a, b), low in zip(cell, at, strict=True))]
            cells[tuple(a for a, _ in cell)].append((f"shard {rank}", part))
    checkpoint.replicas += [Replicas(f"model/{name}", copies) for copies in cells.values() if len(copies) > 1]
    boxes = ((at, copies[0][1]) for at, copies in cells.items())
    return assemble(first.dtype, [edges[-1] for edges in cuts], boxes, name, folder)


def _check_last_rank(
    checkpoint: Checkpoint, pieces: Mapping[str, list[_Piece]], last: int, facts: Mapping[str, Any], folder: Location
) -> None:
    """Losing the last ranks leaves no gap, only smaller tensors. A config, the shapes or the user can rule that out."""
    remedy = f"If the run had no more ranks, pass --assume world_size={last}."
    ranks, vocabulary = facts.get("world_size"), facts.get("vocab_size")
    if ranks is not None and ranks != last:
        rule = faults.RANK_MISSING if ranks > last else faults.LAYOUT_MISMATCH
        raise rule.error(f"the run had {ranks} ranks, but the last file is that of shard {last}", file=folder)
    if ranks is None and last == 1:
        raise _not_consolidated(folder, "has only the first rank's files", f"{_JOIN} {remedy}")
    is_proven = ranks is not None or any(_ends_at_last_rank(name, checkpoint, pieces, last) for name in pieces)
    embeddings = [name for name in pieces if _EMBEDDING.fullmatch(name) and checkpoint.weights[name].ndim == 2]
    if embeddings and isinstance(vocabulary, int):
        name = max(embeddings, key=lambda name: checkpoint.weights[name].shape)
        if (rows := checkpoint.weights[name].shape[0]) < vocabulary and not is_proven:
            message = f"the pieces end at row {rows:,}, but vocab_size is {vocabulary:,}: the last ranks are missing"
            raise faults.RANK_MISSING.error(message, file=folder, tensor=name)
        is_proven |= rows == vocabulary and any(p.rank == last and p.offsets[0] for p in pieces[name])
    if not is_proven:
        message = f"the files record no whole shapes or rank count, so shard {last} is taken to be the last"
        checkpoint.findings.append(faults.LAST_RANK_ASSUMED.finding(message, file=folder, remedy=remedy))


def _ends_at_last_rank(name: str, checkpoint: Checkpoint, pieces: Mapping[str, list[_Piece]], last: int) -> bool:
    """Whether the tensor is whole, and in chunks that one more rank would have made smaller."""
    cut = [piece for piece in pieces[name] if piece.tensor.numel and piece.offsets]
    if not any(piece.offsets[0] for piece in cut) or any(any(piece.offsets[1:]) for piece in cut):
        return False
    *chunks, end = (length for _, length in sorted({(piece.offsets[0], piece.tensor.shape[0]) for piece in cut}))
    rows = checkpoint.weights[name].shape[0]
    if len({*chunks}) != 1 or -(-rows // (len(chunks) + 2)) >= chunks[0]:
        return False
    if not any(piece.rank == last and piece.offsets[0] + end == rows for piece in cut):
        return False
    # DTensor cuts as torch.chunk does, so only the last chunk can be short.
    return end < chunks[0] or _mirrors_its_mlp(name, checkpoint, pieces)


def _mirrors_its_mlp(name: str, checkpoint: Checkpoint, pieces: Mapping[str, list[_Piece]]) -> bool:
    """Each matrix of an MLP has as many rows as the other has columns, which losing rows does not change."""
    prefix, dot, module = name.removesuffix(".weight").rpartition(".")
    others = (f"{prefix}{dot}{other}.weight" for pair in _MLPS if module in pair for other in pair if other != module)
    return any(
        checkpoint.weights[other].shape == checkpoint.weights[name].shape[::-1]
        and all(piece.offsets[1:] == (0,) for piece in pieces[other])
        for other in others
        if other in pieces
    )


def require_whole_tensors(path: Location, metadata: Mapping[str, str], *, in_folder: bool = False) -> None:
    """Refuse a file of partial tensors. Rank 0's shards look whole, so compare sizes with the index's `total_size`.

    With `in_folder` all files of the index are being read, so only the first makes that comparison.
    """
    if MARK not in metadata:
        return
    for name, piece in tree_json.parse(metadata[MARK], _OFFSETS, path).items():
        if any(piece["saved_offsets"]):
            raise _not_consolidated(path, f"holds only the part of {name} that starts at {piece['saved_offsets']}")
    index = (path.parent / _INDEX).read_json() if _INDEX in path.parent.names() else {}
    expect(index, {"weight_map?": {str: str}, "metadata?": dict}, file=path.parent / _INDEX)
    files = sorted(set((index.get("weight_map") or {}).values()))
    if path.name not in files:
        raise _not_consolidated(path, f"may hold only the first rank's part of each tensor, as no {_INDEX} lists it")
    if not in_folder or path.name == files[0]:
        found = sum(_data_size(path.parent / file) for file in files)
        total = (index.get("metadata") or {}).get("total_size")
        if found != total:
            why = f"its folder has {found:,} bytes of the {total} that all ranks saved"
            raise _not_consolidated(path, why, f"The ranks wrote over one another: {_SAVE_AGAIN}")


def _data_size(path: Location) -> int:
    source = path.open()
    return source.size - 8 - int.from_bytes(source.read(0, 8, "its header"), "little")
