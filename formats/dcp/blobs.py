"""Finding the data in each blob of a `.distcp` file.

A blob is a whole `torch.save` archive, and a checkpoint can have hundreds of thousands. Those of one dtype and shape
differ only in their data, checksums and serial number. So the first is parsed, and the others are compared with it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checksum,
    DamagedError,
    DType,
    Finding,
    Source,
    Tensor,
    UnsupportedError,
    View,
    faults,
    stored,
    zeros,
)

from ..codecs import zips
from ..torch.container import load
from . import DATA_FILE
from .index import Blob

_END_BYTES = 1280
"""torch puts less than this before a chunk's data, and after it."""
_BATCH_BYTES = 4 << 20
RANK_STAMP = b"rank "
"""Starts the note in the first chunk that ckpttool writes to a file. Nothing else shows two files exchanged."""


class BlobRequest(NamedTuple):
    key: str
    dtype: DType | None
    blob: Blob


class _CachedEnds(Source):
    """A file with the first and last bytes of one blob in memory."""

    def __init__(self, file: Source, start: int, stop: int, head: bytes, tail: bytes) -> None:
        self.file, self.name, self.size = file, file.name, file.size
        self._held = ((start, head), (stop - len(tail), tail))

    def require_unchanged(self) -> None:
        self.file.require_unchanged()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for start, data in self._held:
            if start <= offset and offset + len(buffer) <= start + len(data):
                buffer[:] = data[offset - start : offset - start + len(buffer)]
                return
        self.file.read_into(offset, buffer)


class _Pattern(NamedTuple):
    """The bytes around a chunk's data. `mask` hides the tail's bytes that vary between blobs."""

    head: bytes
    tail_length: int
    tail: int
    mask: int
    crc_at: int
    view: View
    """Its offset counts from the start of the blob."""
    has_checksum: bool


class _LazyChunk(Source):
    """A chunk's row-major bytes. The blob is parsed only when they are read."""

    def __init__(self, file: Source, item: BlobRequest, dtype: DType) -> None:
        self.file, self.item, self.name, self.max_gap = file, item, file.name, file.max_gap
        self.size = prod(item.blob.sizes) * dtype.itemsize

    def require_unchanged(self) -> None:
        self.file.require_unchanged()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        _, tensor = next(BlobReader().read(self.file, [self.item]))
        first, skipped = divmod(offset, tensor.dtype.itemsize)
        stop = -(-(offset + len(buffer)) // tensor.dtype.itemsize)
        buffer[:] = tensor.flatten().narrow(0, first, stop).tobytes()[skipped : skipped + len(buffer)]


class BlobReader:
    """`can_defer(key)` says whether a key's blobs may be parsed lazily, which saves a request for each."""

    def __init__(self, can_defer: Callable[[str], bool] | None = None) -> None:
        self._can_defer = can_defer
        self.checksums: list[Checksum] = []
        self.findings: dict[Finding, None] = {}
        self._patterns: dict[tuple[Any, ...], _Pattern] = {}
        self._scalars: dict[bytes, Any] = {}

    def read(self, file: Source, wanted: Sequence[BlobRequest]) -> Iterator[tuple[BlobRequest, Any]]:
        """The tensor or value of each of one file's blobs."""
        filled = []
        for item in sorted(wanted, key=lambda item: item.blob.start):
            key, dtype, blob = item
            file.require(blob.start, blob.length, key)
            if dtype is not None and 0 in blob.sizes:
                yield item, zeros(dtype, blob.sizes)
            elif blob.length and dtype is not None and self._can_defer and self._can_defer(key):
                yield item, stored(_LazyChunk(file, item, dtype), 0, dtype, blob.sizes, name=key)
            elif blob.length:
                filled.append(item)
            else:
                message = "it was saved with SerializationFormat.SAFETENSORS, which dcp.load cannot read either"
                raise UnsupportedError(message, file=file, tensor=key, remedy="Save it with the default format.")
        for item, head, tail in _read_ends(file, filled):
            try:
                yield item, (self._value if item.dtype is None else self._tensor)(file, item, head, tail)
            except DamagedError as error:
                error.tensor = error.tensor or item.key
                if error.code in (faults.TRUNCATED.code, faults.UNRECOGNISED.code):
                    message = f"the {item.blob.length:,} bytes at offset {item.blob.start:,} are not a whole torch.save"
                    remedy = "The file is damaged, or is from another save than the index."
                    raise faults.MALFORMED.error(message, file=file, tensor=item.key, remedy=remedy) from error
                raise

    def _value(self, file: Source, item: BlobRequest, head: bytes, tail: bytes) -> Any:
        start, length = item.blob.start, item.blob.length
        whole = head + tail if length <= len(head) + len(tail) else None
        if whole in self._scalars:
            return self._scalars[whole]
        loaded = load(_CachedEnds(file, start, start + length, head, tail), start, start + length)
        self.checksums += loaded.checksums
        self.findings.update(dict.fromkeys(loaded.findings))
        if whole and (loaded.tree is None or isinstance(loaded.tree, str | int | float)):
            self._scalars[whole] = loaded.tree
        return loaded.tree

    def _tensor(self, file: Source, item: BlobRequest, head: bytes, tail: bytes) -> Tensor:
        _, start, length, _, sizes = item.blob
        pattern = self._patterns.get((item.dtype, sizes, length))
        if pattern and head.startswith(pattern.head):
            after, view = tail[-pattern.tail_length :], pattern.view
            if int.from_bytes(after, "little") & pattern.mask == pattern.tail:
                if pattern.has_checksum:
                    crc = int.from_bytes(after[pattern.crc_at : pattern.crc_at + 4], "little")
                    self.checksums.append(Checksum(file, start + len(pattern.head), start + length - len(after), crc))
                return View(file, start + view.offset, view.dtype, view.shape, view.strides, view.big_endian)
        return self._parse(file, item, head, tail)

    def _parse(self, file: Source, item: BlobRequest, head: bytes, tail: bytes) -> Tensor:
        _, start, length, offsets, sizes = item.blob
        ends = _CachedEnds(file, start, start + length, head, tail)
        loaded = load(ends, start, start + length)
        tensor = loaded.tree
        if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != (item.dtype, sizes):
            found = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else "no plain tensor"
            message = (
                f"its chunk at {list(offsets or ())} should be {item.dtype} {list(sizes)}, but the file has {found}"
            )
            raise faults.INDEX_CONFLICT.error(message, file=file, remedy=faults.MALFORMED.remedy)
        self.findings.update(dict.fromkeys(loaded.findings))
        stamp = re.fullmatch(RANK_STAMP + b"([0-9]{1,9})", loaded.note or b"")
        named = re.fullmatch(DATA_FILE, item.blob.file)
        if stamp and named and int(stamp[1]) != int(named[1]):
            raise faults.RANK_DUPLICATE.error(f"it holds the data of rank {int(stamp[1])}, not {named[1]}", file=file)
        if not (isinstance(tensor, View) and tensor.source is ends):
            self.checksums += loaded.checksums
            return tensor
        self.checksums += [checksum._replace(source=file) for checksum in loaded.checksums]
        is_usual = head.startswith(zips.MAGIC) and not stamp
        if is_usual and (pattern := _pattern(zips.Archive(ends, start, start + length), tensor)):
            self._patterns[item.dtype, sizes, length] = pattern
        return View(file, tensor.offset, tensor.dtype, tensor.shape, tensor.strides, tensor.big_endian)


def _pattern(archive: zips.Archive, view: View) -> _Pattern | None:
    storages = [name for name in archive.entries if "/data/" in name]
    if len(storages) != 1:
        return None
    source, first, last, _ = archive.member(storages[0])
    if max(first - archive.start, archive.stop - last) > _END_BYTES:
        return None
    tail, mask = source.read(last, archive.stop - last), bytearray(b"\xff" * (archive.stop - last))
    for name in (*storages, *(name for name in archive.entries if name.endswith("/serialization_id"))):
        _, start, stop, _ = archive.member(name)
        crc_at = archive.crc_offset(name)
        if stop < last or source.read(stop, 4) != zips.DESCRIPTOR:
            return None
        for low, high in ((max(start, last), stop), (stop + 4, stop + 8), (crc_at, crc_at + 4)):
            mask[low - last : high - last] = bytes(high - low)
    bits = int.from_bytes(mask, "little")
    return _Pattern(
        source.read(archive.start, first - archive.start),
        len(tail),
        int.from_bytes(tail, "little") & bits,
        bits,
        archive.crc_offset(storages[0]) - last,
        View(source, view.offset - archive.start, view.dtype, view.shape, view.strides, view.big_endian),
        archive.has_checksums,
    )


def _read_ends(file: Source, wanted: Sequence[BlobRequest]) -> Iterator[tuple[BlobRequest, bytes, bytes]]:
    """The head and tail of each blob. Neighbours are read together, so a blob costs one request at most."""
    requests: list[list[int]] = []
    pieces = []
    for _, _, blob in wanted:
        length = min(blob.length, _END_BYTES)
        for start in (blob.start, blob.start + blob.length - length):
            last = requests[-1] if requests else None
            if last and last[0] <= start <= last[1] + file.max_gap and start - last[0] < _BATCH_BYTES:
                last[1] = max(last[1], start + length)
            else:
                requests.append([start, start + length])
            pieces.append((len(requests) - 1, start - requests[-1][0], length))

    def cut() -> Iterator[bytes]:
        answers, current, data = file.read_each(requests), -1, b""
        for number, start, length in pieces:
            if number != current:
                current, data = number, next(answers)
            yield data[start : start + length]

    ends = cut()
    return zip(wanted, ends, ends, strict=False)
