"""`torch.load` and `torch.save` for trees, without torch. Every format that is made of torch files builds on this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    Checksum,
    DamagedError,
    DType,
    Finding,
    Global,
    Instance,
    Location,
    Segment,
    Source,
    Tensor,
    View,
    WriteRequest,
    faults,
    limits,
    read_ahead,
    zeros,
)

from ..codecs import zips
from ..codecs.pickles.reader import EndedEarlyError, Unpickler
from ..codecs.pickles.safety import call_findings, drop_unsafe_calls
from ..codecs.pickles.writer import Filled, dumps
from .tensors import Rebuilder, storage_dtype, storage_kind, tensor_call

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_NOTE_MEMBER = "ckpttool.json"
_PickleCache = dict[tuple[bytes, int], tuple[Any, list[Instance]]]
"""A cache of the last pickle that had no tensor data: its tree, and its calls."""


class Loaded(NamedTuple):
    tree: Any
    checksums: list[Checksum]
    findings: list[Finding]
    note: bytes | None = None
    """What `save` was given to keep beside the pickle."""
    is_script: bool = False

    def into(self, checkpoint: Checkpoint) -> Any:
        """Give the checkpoint this file's checksums and findings, and return the tree."""
        checkpoint.checksums += self.checksums
        checkpoint.findings += self.findings
        return self.tree


def load_file(path: Location, *, keep_parameters: bool = False) -> Loaded:
    return load(path.open(), keep_parameters=keep_parameters)


def load_files(paths: Sequence[Location]) -> Iterator[Loaded]:
    """The files of many ranks. Those that hold no data and have the same pickle share one tree: do not change it."""
    cache: _PickleCache = {}
    for path in read_ahead(paths, tails=True):
        source = path.open()
        yield _load(source, 0, source.size, False, cache)


def load(source: Source, start: int = 0, stop: int | None = None, *, keep_parameters: bool = False) -> Loaded:
    """Read the `torch.save` output in a range of a source. Tensors are lazy, and other objects are inert."""
    return _load(source, start, source.size if stop is None else stop, keep_parameters, {})


def _load(source: Source, start: int, stop: int, keep_parameters: bool, cache: _PickleCache) -> Loaded:
    try:
        if source.read(start, min(4, stop - start), "a torch.save record") == zips.MAGIC:
            return _load_zip(zips.Archive(source, start, stop), keep_parameters, cache)
        return _load_legacy(source, start, stop, keep_parameters)
    except EndedEarlyError:
        raise faults.TRUNCATED.error(
            f"its pickle is cut short; the file has {source.size:,} bytes", file=source
        ) from None
    except DamagedError as error:
        error.file = error.file or source.name
        raise


def _storage(kind: Global, source: Source, offset: int, count: int, big_endian: bool) -> Instance:
    dtype = storage_dtype(kind)
    return Instance(
        kind, (View(source, offset, dtype, _alone(count), _alone(dtype.itemsize), big_endian),), how="external"
    )


@lru_cache(maxsize=256)
def _alone(number: int) -> tuple[int]:
    """Held once, as storages repeat a few lengths."""
    return (number,)


def _load_zip(archive: zips.Archive, keep_parameters: bool, cache: _PickleCache) -> Loaded:
    root = next(iter(archive.entries), "").partition("/")[0]
    if f"{root}/data.pkl" not in archive.entries:
        raise faults.UNRECOGNISED.error("unknown format: it is a zip archive, but torch.save did not write it")

    def optional(name: str) -> bytes | None:
        return archive.read(f"{root}/{name}") if f"{root}/{name}" in archive.entries else None

    big_endian = optional("byteorder") == b"big"
    storages: dict[str, Instance] = {}
    checksums = []

    def external(identity: tuple[Any, ...]) -> Instance:
        _, kind, key, _, count = identity
        if not isinstance(key, str) or type(count) is not int:
            raise TypeError("a storage's key or length has the wrong type")
        if key not in storages:
            member = archive.pop(f"{root}/data/{key}")
            if (size := count * storage_dtype(kind).itemsize) != member.stop - member.start:
                raise faults.MALFORMED.error(
                    f"storage {key} should have {size:,} bytes, but has {member.stop - member.start:,}"
                )
            storages[key] = _storage(kind, member.source, member.start, count, big_endian)
            if size:
                checksums.append(member)
        return storages[key]

    pickled = archive.read(f"{root}/data.pkl")
    if (cache_key := (pickled, len(archive.entries))) in cache:
        tree, objects = cache[cache_key]
    else:
        unpickler = Unpickler(pickled, Rebuilder(keep_parameters).makers, external)
        tree, objects = unpickler.load(), unpickler.objects
        if not checksums:
            cache.clear()
            cache[cache_key] = tree, objects
    findings = call_findings(objects, archive.source)
    if not archive.has_checksums:
        checksums = []
        findings.append(
            faults.UNCHECKED.finding("it was saved without checksums, so its data is unchecked", file=archive.source)
        )
    return Loaded(tree, checksums, findings, optional(_NOTE_MEMBER), f"{root}/constants.pkl" in archive.entries)


def _load_legacy(source: Source, start: int, stop: int, keep_parameters: bool) -> Loaded:
    """Storage offsets are known only after the pickles end, so the pickles are parsed twice."""
    places: dict[str, int] = {}
    storages: dict[str, Instance] = {}

    def external(identity: tuple[Any, ...]) -> Any:
        if identity[0] == "module":
            return identity[1]
        _, kind, key, _, count, *window = identity
        if not isinstance(key, str) or type(count) is not int or count < 0:
            raise TypeError("a storage's key or length has the wrong type")
        if key not in storages:
            storages[key] = _storage(kind, source, places.get(key, 0), count, big_endian=False)
        if window and window[0] is not None:
            _, first, length = window[0]
            return Instance(kind, (storages[key].args[0].narrow(0, first, first + length),), how="external")
        return storages[key]

    def parse(data: bytes) -> tuple[Unpickler, Any, list[str]]:
        storages.clear()
        if Unpickler(data).load() != _LEGACY_MAGIC:
            raise faults.UNRECOGNISED.error("unknown format: it is a pickle, but torch.save did not write it")
        unpickler = Unpickler(data, Rebuilder(keep_parameters).makers, external)
        _magic, _version, _system, tree, keys = (unpickler.load() for _ in range(5))
        return unpickler, tree, keys

    length = 1 << 18
    while True:
        data = source.read(
            start, limits.check(min(length, stop - start), limits.METADATA_BYTES, "the size of its pickle")
        )
        try:
            unpickler, _, keys = parse(data)
            break
        except EndedEarlyError:
            if length >= stop - start:
                raise
            length *= 4
    if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys) and sorted(keys) == sorted(storages)):
        raise faults.MALFORMED.error("its list of storages does not match its tensors")
    position = start + unpickler.position
    for key in keys:
        whole = storages[key].args[0]
        source.require(position, 8 + whole.nbytes, f"storage {key}")
        if (count := int.from_bytes(source.read(position, 8), "little")) != whole.numel:
            raise faults.MALFORMED.error(f"storage {key} should have {whole.numel:,} elements, but has {count:,}")
        places[key] = position + 8
        position += 8 + whole.nbytes
    unpickler, tree, _ = parse(data)
    return Loaded(tree, [], call_findings(unpickler.objects, source))


def save(tree: Any, request: WriteRequest, note: bytes | None = None, root: str = "archive") -> list[Segment]:
    """What `torch.save` would write. A `Tensor` object that occurs twice is stored once, and loads as tied.

    `root` is the archive's folder, which torch names after the file.
    """
    contents: list[Tensor] = []

    def key_of(content: Tensor) -> str:
        contents.append(content)
        return str(len(contents) - 1)

    def external(storage: Instance) -> tuple[Any, ...]:
        content, *key = storage.args
        count = content.nbytes // storage_dtype(storage.maker).itemsize
        return "storage", storage.maker, key[0] if key else key_of(content), "cpu", count

    @cache
    def form(dtype: DType, shape: tuple[int, ...]) -> Callable[[str], Instance]:
        kind, like = storage_kind(dtype), zeros(dtype, shape)
        return lambda key: tensor_call(dtype, shape, Instance(kind, (like, key), how="external"))

    tree = drop_unsafe_calls(tree, request.report, bool(request.options.get("keep_calls")), needed=request.with_state)
    pickled = dumps(tree, lambda tensor: Filled(form(tensor.dtype, tensor.shape), (key_of(tensor),)), external)
    # No `.format_version`: it promises torch's exact layout, and lets a loader compute offsets without reading them.
    members: Mapping[str, bytes | Tensor] = {
        "data.pkl": pickled,
        "byteorder": b"little",
        **{f"data/{key}": tensor for key, tensor in enumerate(contents)},
        "version": b"3\n",
        **({_NOTE_MEMBER: note} if note else {}),
    }
    return zips.archive((f"{root}/{name}", content) for name, content in members.items())
