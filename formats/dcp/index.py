"""The `.metadata` pickle, which names each blob and says where its chunk belongs."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from ckpttool.adapter import (
    DType,
    Finding,
    Global,
    Instance,
    Location,
    Size,
    UnsupportedError,
    check_shape,
    dtypes,
    expect,
    faults,
)

from ..codecs.pickles.reader import loads
from ..codecs.pickles.safety import call_findings
from ..codecs.pickles.writer import Filled, Streamed, dumps

Shape = tuple[int, ...]
Path = tuple[Any, ...]
_MODULE = "torch.distributed.checkpoint.metadata"
_size = lru_cache(maxsize=1 << 12)(Size)
"""One object for each value, which is then pickled once."""
_ONLY_INT = frozenset([int])
_FIELDS = ("state_dict_metadata", "planner_data", "storage_data", "storage_meta", "version")
_STRIDED = Instance(Global("torch.serialization", "_get_layout"), ("torch.strided",))
_CONTIGUOUS = Instance(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))


class Blob(NamedTuple):
    """A `torch.save` at a range of a file: one chunk of a tensor or, with no offsets, a value."""

    file: str
    start: int
    length: int
    offsets: Shape | None = None
    sizes: Shape = ()


class Entry(NamedTuple):
    """What is stored under one key. A value has no dtype."""

    dtype: DType | None
    shape: Shape
    blobs: list[Blob]


class Index(NamedTuple):
    entries: dict[str, Entry]
    paths: dict[str, Path]
    attributes: dict[str, Any]
    """What a framework has added to PyTorch's fields."""
    findings: list[Finding]


def read_index(file: Location) -> Index:
    root, objects = loads(file.read_bytes(), file)
    fields = root.state if isinstance(root, Instance) else None
    if not (isinstance(fields, dict) and all(isinstance(fields.get(_FIELDS[n]), dict) for n in (0, 2))):
        raise faults.MALFORMED.error("it is a pickle, but not the index of a distributed checkpoint", file=file)
    places = _places(fields["storage_data"], file)
    entries = {str(key): _entry(key, item, places, file) for key, item in fields["state_dict_metadata"].items()}
    planned = fields.get("planner_data")
    paths = {key: _path(planned[key], file) for key in planned if key in entries} if isinstance(planned, dict) else {}
    attributes = {name: value for name, value in fields.items() if name not in _FIELDS}
    calls = [node for node in objects if node.how != "new" or node.args]
    return Index(entries, paths, attributes, call_findings(calls, file))


def _path(keys: Any, file: Location) -> Path:
    if not expect(keys, [str | int], "a path in planner_data", file):
        raise faults.MALFORMED.error("a path in planner_data is empty", file=file)
    return tuple(keys)


def _counts(numbers: Any, key: str, file: Location) -> Shape:
    """Chunks repeat a few offsets and sizes, so each is checked and held once."""
    is_plain = isinstance(numbers, tuple) and _ONLY_INT.issuperset(map(type, numbers))
    return _check_shape_cached(numbers) if is_plain else check_shape(numbers, key, file)


@lru_cache(maxsize=1 << 12)
def _check_shape_cached(numbers: Shape) -> Shape:
    return check_shape(numbers, "a chunk")


def _state(node: object, file: Location) -> Any:
    # An index may have millions of objects, so only one that fails goes through `expect`.
    state = node.state if isinstance(node, Instance) else None
    return state if isinstance(state, dict) else expect(state, dict, "the fields of an entry", file)


def _places(storage: Mapping[Instance, Instance], file: Location) -> dict[tuple[str, Shape | None], dict[str, Any]]:
    places = {}
    for index, info in storage.items():
        key, place = _state(index, file).get("fqn"), _state(info, file)
        if place.get("transform_descriptors"):
            expect(place, {"transform_descriptors": list | tuple}, "a place", file)
            raise UnsupportedError(
                f"it was saved through the stream extension {', '.join(map(str, place['transform_descriptors']))}",
                file=file,
                tensor=key,
                remedy="Save it again without `_extensions`.",
            )
        name, start, length = place.get("relative_path"), place.get("offset"), place.get("length")
        if not (type(key) is type(name) is str and type(start) is type(length) is int):
            raise faults.MALFORMED.error("its place is not a file name, an offset and a length", file=file, tensor=key)
        offsets = index.state.get("offset")
        places[key, None if offsets is None else _counts(offsets, key, file)] = place
    return places


def _entry(key: str, item: Instance, places: Mapping[Any, dict[str, Any]], file: Location) -> Entry:
    def blob(offsets: Shape | None, sizes: Shape) -> Blob:
        place = places.get((key, offsets))
        if place is None:
            what = "its value" if offsets is None else f"its chunk at {list(offsets)}"
            raise faults.MALFORMED.error(f"the index does not say where {what} is stored", file=file, tensor=key)
        return Blob(place["relative_path"], place["offset"], place["length"], offsets, sizes)

    if expect(item, Instance, key, file).class_name.endswith("BytesStorageMetadata"):
        return Entry(None, (), [blob(None, ())])
    properties = expect(item.state, {"properties": Instance, "chunks": list, "size": tuple}, key, file)["properties"]
    properties = properties.state
    fields = [properties.get("dtype")] if isinstance(properties, dict) else expect(properties, tuple, key, file)
    kind = expect(next(iter(fields), None), Global, f"the dtype of {key}", file)
    if kind.name not in dtypes.BY_NAME:
        raise UnsupportedError(f"the dtype {kind} is unknown", file=file, tensor=key)
    chunks = (_state(chunk, file) for chunk in item.state["chunks"])
    blobs = [blob(_counts(chunk.get("offsets"), key, file), _counts(chunk.get("sizes"), key, file)) for chunk in chunks]
    return Entry(dtypes.BY_NAME[kind.name], check_shape(item.state["size"], key, file), blobs)


def _new(name: str, state: Any = None, module: str = _MODULE) -> Instance:
    return Instance(Global(module, name), state=state, how="new")


def _description(dtype: DType | None, shape: Shape, boxes: Sequence[tuple[Shape | None, Shape]]) -> Instance:
    if dtype is None:
        return _new("BytesStorageMetadata")
    properties = _new("TensorProperties", (Global("torch", dtype.name), _STRIDED, False, _CONTIGUOUS, False))
    chunks = Streamed(list, (Filled(_chunk, (_size(offsets or ()), _size(sizes))) for offsets, sizes in boxes))
    return _new("TensorStorageMetadata", {"properties": properties, "size": _size(shape), "chunks": chunks})


def _chunk(offsets: Size, sizes: Size) -> Instance:
    return _new("ChunkStorageMetadata", {"offsets": offsets, "sizes": sizes})


def _index(offsets: Shape | None, key: str) -> Instance:
    return _new("MetadataIndex", {"fqn": key} if offsets is None else {"fqn": key, "offset": _size(offsets)})


def _place(file: str, length: int, start: int) -> Instance:
    fields = {"relative_path": file, "offset": start, "length": length}
    return _new("_StorageInfo", fields, "torch.distributed.checkpoint.filesystem")


def index_bytes(
    entries: Iterable[tuple[str, Entry]], paths: Mapping[str, Sequence[Any]] | None, attributes: Mapping[str, Any]
) -> bytes:
    """`entries` are taken one at a time. Tensors repeat a few shapes and cuts, so each of those is pickled once."""
    form = cache(partial)
    descriptions, places, starts = dict[str, partial[Instance]](), list[partial[Instance]](), array("q")
    for key, (dtype, shape, blobs) in entries:
        descriptions[key] = form(_description, dtype, shape, tuple([blob[3:] for blob in blobs]))
        places += [form(_place, blob.file, blob.length) for blob in blobs]
        starts.extend([blob.start for blob in blobs])

    def stored() -> Iterator[Filled]:
        where = map(Filled, places, zip(starts))
        for key, description in descriptions.items():
            for offsets, _ in description.args[2]:
                yield Filled(form(_index, offsets), (key,))
                yield next(where)

    described = (item for key, description in descriptions.items() for item in (key, Filled(description, ())))
    planned = (item for key, path in (paths or {}).items() for item in (key, Streamed(tuple, path)))
    parts = Streamed(dict, described), None if paths is None else Streamed(dict, planned), Streamed(dict, stored())
    fields = dict(zip(_FIELDS, (*parts, None, "1.0.0"), strict=True))
    return dumps(_new("Metadata", {**fields, **attributes}))
