"""`dcp.load` and `dcp.save` without torch. Every format that is stored as a distributed checkpoint builds on this.

contents = read_folder(path)               # contents.entries by flat key, or contents.tree()
entries, paths = flatten({"model": {name: by_rows(tensor, 4) for name, tensor in weights.items()}})
files = write_folder(entries, request, paths=paths, folder="pytorch_model_fsdp_0")
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from ckpttool.adapter import (
    SHORT_BYTES,
    Checkpoint,
    Checksum,
    Crc32Of,
    DType,
    Excerpt,
    Finding,
    Location,
    OutputFile,
    Segment,
    Tensor,
    Wrapping,
    WriteRequest,
    assemble,
    faults,
    read_ahead,
    require_ranks,
    shorten,
    size_of,
    splice,
    tree_json,
    zeros,
)

from ..torch.container import save
from . import DATA_FILE, METADATA, RANK_METADATA, UNINDEXED_FILE
from .blobs import RANK_STAMP, BlobReader, BlobRequest
from .index import Blob, Entry, Index, Path, Shape, index_bytes, read_index
from .nesting import Piece, Sharded, flatten, unflatten

__all__ = [
    "Contents",
    "Piece",
    "Sharded",
    "by_rows",
    "comparable",
    "flatten",
    "read_folder",
    "row_sizes",
    "unflatten",
    "write_folder",
]

_PARTS_AT_ONCE = 1024
EMBEDDING = re.compile(r"(embed\w*|wte|shared|tok_emb\w*)\.weight$")
HEAD = re.compile(r"(head|output|output_layer|decoder|embed_out|embed_tokens)\.weight$")


@dataclass(eq=False, repr=False)
class Contents:
    entries: dict[str, Any] = field(default_factory=dict)
    """Whole, lazy tensors and inert values, by flat key."""
    paths: dict[str, Path] = field(default_factory=dict)
    """The nesting of each key, where the planner recorded it."""
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    """The chunks of each tensor."""
    copies: dict[str, list[list[Piece]]] = field(default_factory=dict)
    """For each chunk of a key that several ranks stored, all its copies. `entries` has the first."""
    variants: dict[str, Sequence[tuple[int, Any]]] = field(default_factory=dict)
    """Each rank's value, for the keys under which ranks stored different ones."""
    ranks: int = 1
    attributes: dict[str, Any] = field(default_factory=dict)
    """What a framework has added to the index."""
    checksums: list[Checksum] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def tree(self) -> dict[str, Any]:
        """The nested state dict that was saved."""
        return unflatten(self.entries, self.paths)

    def into(self, checkpoint: Checkpoint) -> Contents:
        """Give the checkpoint this folder's checksums and findings."""
        checkpoint.checksums += self.checksums
        checkpoint.findings += self.findings
        return self

    def add_tensor(self, key: str, dtype: DType, shape: Shape, pieces: Sequence[Piece], folder: object) -> None:
        """Join pieces that tile the shape. One box may come from several ranks."""
        boxes: dict[tuple[Any, ...], list[Piece]] = {}
        for piece in pieces:
            same = boxes.setdefault((piece.offsets, piece.tensor.shape), [])
            if same and same[-1].rank == piece.rank and piece.tensor.numel:
                message = f"2 chunks of rank {piece.rank} overlap at {list(piece.offsets)}"
                raise faults.SHARDS_DO_NOT_TILE.error(message, file=folder, tensor=key)
            same.append(piece)
        self.pieces[key] = [same[0] for same in boxes.values()]
        self.entries[key] = assemble(dtype, shape, [piece[1:] for piece in self.pieces[key]], key, folder)
        if copies := [same for same in boxes.values() if len(same) > 1 and same[0].tensor.numel]:
            self.copies[key] = copies

    def add_value(self, key: str, by_rank: Sequence[tuple[int, Any]], folder: object) -> None:
        (first, self.entries[key]), *others = by_rank
        if differing := [rank for rank, value in others if comparable(value) != comparable(self.entries[key])]:
            self.variants[key] = by_rank
            message = f"rank {shorten(differing)} stored another value than rank {first}, whose value is used"
            is_step = re.search(r"(^|[._])(step|iteration|last_epoch)$", key) and not re.search("data|load", key)
            rule = faults.STEP_MISMATCH if is_step else faults.REPLICAS_DRIFTED
            self.findings.append(rule.finding(message, file=folder, tensor=key))


def comparable(value: Any) -> Any:
    """JSON data that is equal for equal trees."""
    return tree_json.encode(value, lambda tensor: tensor.tobytes().hex())


def read_folder(folder: Location, metadata_only: bool = False) -> Contents:
    """Everything in a folder. A missing file, a gap or an overlap is an error."""
    contents, entries = Contents(), dict[str, Entry]()
    for file in _index_files(folder):
        _merge(read_index(file), file, entries, contents)
    by_file: dict[str, list[BlobRequest]] = defaultdict(list)
    for key, entry in entries.items():
        for blob in entry.blobs:
            by_file[blob.file].append(BlobRequest(key, entry.dtype, blob))
    ranks = {name: _rank_of(name) for name in by_file}
    if missing := sorted((name for name in by_file if not (folder / name).is_file()), key=ranks.__getitem__):
        message = (
            f"the index needs {shorten(missing)}, of rank {shorten(dict.fromkeys(ranks[name] for name in missing))}"
        )
        raise faults.RANK_MISSING.error(f"the file is missing: {message}", file=folder / missing[0])
    # A rank with nothing to store leaves an empty file.
    idle = [int(m[1]) for m, file in folder.matches(DATA_FILE) if m[0] not in ranks and not file.source().size]
    contents.ranks = max([0, *ranks.values(), *idle]) + 1
    if stray := [file for file in folder.glob("*.distcp") if file.name not in ranks and file.source().size]:
        message = f"the index does not use {shorten(file.name for file in stray)}"
        contents.findings.append(UNINDEXED_FILE.finding(message, file=stray[0]))

    reader = BlobReader(_cannot_be_tied if metadata_only and not folder.is_local else None)
    found: dict[str, list[Any]] = defaultdict(list)
    names = sorted(by_file, key=ranks.__getitem__)
    for name, file in zip(names, read_ahead([folder / name for name in names]), strict=True):
        for (key, dtype, blob), value in reader.read(file.open(), by_file.pop(name)):
            found[key].append((ranks[name], value) if dtype is None else Piece(ranks[name], blob.offsets or (), value))
    # Only the planner's order is that of the state dict: the index lists a replicated tensor under its writer.
    for key, entry in ({key: entries[key] for key in contents.paths} | entries).items():
        if entry.dtype is None:
            contents.add_value(key, found[key], folder)
        else:
            contents.add_tensor(key, entry.dtype, entry.shape, found[key], folder)
    contents.checksums = reader.checksums
    contents.findings += reader.findings
    return contents


def _cannot_be_tied(key: str) -> bool:
    """False for embeddings and heads, whose blobs must be parsed: only their checksums reveal a tie."""
    return not (EMBEDDING.search(key) or HEAD.search(key))


def _rank_of(file_name: str) -> int:
    return int(match[1]) if (match := re.fullmatch(DATA_FILE, file_name)) else 0


def _index_files(folder: Location) -> list[Location]:
    if (folder / METADATA).is_file():
        return [folder / METADATA]
    if by_rank := {int(match[1]): file for match, file in folder.matches(RANK_METADATA)}:
        count = max([*by_rank, *(int(match[1]) for match, _ in folder.matches(DATA_FILE))]) + 1
        require_ranks(by_rank, count, folder, "the .metadata of rank")
        return list(by_rank.values())
    if f"{METADATA}.tmp" in folder.names():
        raise faults.UNFINISHED.error(f"the save stopped while it was writing {METADATA}", file=folder / METADATA)
    raise faults.FILE_MISSING.error(
        "the file is missing, and without it the data has no names",
        file=folder / METADATA,
        remedy="It is hidden, so `cp folder/*` leaves it behind. It is written last, so the save may be unfinished.",
    )


def _merge(index: Index, file: Location, entries: dict[str, Entry], contents: Contents) -> None:
    for key, entry in index.entries.items():
        known = entries.setdefault(key, entry)
        if known[:2] != entry[:2]:
            message = (
                f"it is {entry.dtype} {list(entry.shape)} here, but {known.dtype} {list(known.shape)} on another rank"
            )
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=file, tensor=key)
        if known is not entry:
            known.blobs.extend(entry.blobs)
    contents.paths |= index.paths
    contents.attributes |= index.attributes
    contents.findings += index.findings


def row_sizes(length: int, count: int) -> list[int]:
    """How DTensor cuts an axis: parts of ceil(length / count), so that the last may be short or empty."""
    size = -(-length // count)
    return [max(min(size, length - size * rank), 0) for rank in range(count)]


def by_rows(tensor: Tensor, ranks: int) -> Sharded | Tensor:
    """The chunks that FSDP2 on `ranks` processes holds. A scalar is left whole."""
    if not tensor.ndim or not tensor.numel:
        return tensor
    sizes = row_sizes(tensor.shape[0], ranks)
    pieces = [
        Piece(rank, (rank * sizes[0], *[0] * (tensor.ndim - 1)), part)
        for rank, part in enumerate(tensor.split(sizes))
        if part.numel
    ]
    return Sharded(tensor.dtype, tensor.shape, pieces)


class _DataFile:
    """A rank's blobs, end to end."""

    def __init__(self, rank: int) -> None:
        self.name, self.size = f"__{rank}_0.distcp", 0
        self._segments: list[Segment] = []
        self._pending: list[Segment | Excerpt] = []

    def add(
        self, parts: Sequence[Segment | Excerpt], length: int, offsets: Shape | None = None, sizes: Shape = ()
    ) -> Blob:
        self._pending += parts
        if len(self._pending) >= _PARTS_AT_ONCE:
            self.segments()
        self.size += length
        return Blob(self.name, self.size - length, length, offsets, sizes)

    def segments(self) -> list[Segment]:
        self._segments += splice(self._pending)
        self._pending = []
        return self._segments


def write_folder(
    entries: Mapping[str, Any],
    request: WriteRequest,
    *,
    paths: Mapping[str, Sequence[Any]] | None = None,
    folder: str = "",
    ranks: int = 1,
    attributes: Mapping[str, Any] | None = None,
) -> list[OutputFile]:
    """A file for each rank, at least `ranks` of them, then the index, all below `folder`.

    An entry is a `Sharded`, or else rank 0 stores it: a `Tensor` as one chunk and anything else as a value.
    """
    files: dict[int, _DataFile] = {rank: _DataFile(rank) for rank in range(max(ranks, 1))}

    @cache
    def blank(dtype: DType, shape: Shape) -> tuple[Shape, list[Segment], int]:
        """The shape, held once, and the blob of zeros with its length."""
        segments = save(zeros(dtype, shape), request)
        return shape, segments, size_of(segments)

    @cache
    def wrappings(dtype: DType, shape: Shape, *lengths: int) -> list[Wrapping]:
        """The blob's bytes around data that comes from ranges of these lengths."""
        head, *tail = (segment for segment in blank(dtype, shape)[1] if isinstance(segment, bytes))
        last = len(lengths) - 1
        return [Wrapping(size, b"" if n else head, tail if n == last else ()) for n, size in enumerate(lengths)]

    def chunk(rank: int, offsets: Sequence[int], tensor: Tensor) -> Blob:
        file = files.get(rank) or files.setdefault(rank, _DataFile(rank))
        if ranks > 1 and not file.size:
            stamped = save(tensor, request, RANK_STAMP + str(rank).encode())
            return file.add(stamped, size_of(stamped), tuple(offsets), tensor.shape)
        shape, segments, length = blank(tensor.dtype, tensor.shape)
        if length <= SHORT_BYTES and (spans := tensor.spans()):
            around = wrappings(tensor.dtype, shape, *[stop - start for _, start, stop in spans])
            excerpts = [(span[0], span[1], wrapping) for span, wrapping in zip(spans, around, strict=True)]
            return file.add(excerpts, length, tuple(offsets), shape)
        own = [s if isinstance(s, bytes) else Crc32Of(tensor) if isinstance(s, Crc32Of) else tensor for s in segments]
        return file.add(own, length, tuple(offsets), tensor.shape)

    def stored(entry: Any) -> Entry:
        if isinstance(entry, Sharded):
            return Entry(entry.dtype, tuple(entry.shape), [chunk(*piece) for piece in entry.pieces])
        if isinstance(entry, Tensor):
            return Entry(entry.dtype, entry.shape, [chunk(0, [0] * entry.ndim, entry)])
        segments = save(entry, request)
        return Entry(None, (), [files[0].add(segments, size_of(segments))])

    # The files fill as the index takes its entries, so that the millions of blobs are never all in memory.
    index = index_bytes(((key, stored(entry)) for key, entry in entries.items()), paths, attributes or {})
    prefix = f"{folder.rstrip('/')}/" if folder else ""
    data = [OutputFile(prefix + files[rank].name, files[rank].segments()) for rank in sorted(files)]
    return [*data, OutputFile(prefix + METADATA, [index])]
