"""The protobuf that `saveModule` writes, and its weight file. Arrays of floats stay in the file."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

from ckpttool.adapter import Source, Tensor, UnsupportedError, dtypes, faults, limits, stored

from ..codecs.cursor import Cursor
from .files import WEIGHT_MAGIC
from .modules import STATISTICS, ArrayView, Module, array_view, assign_names, require_supported_class

TRAILER_BYTES = 20
"""A weight file ends with the length of an MD5, and the MD5."""

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_DEPTH = 150
_ROLES = {
    "Add": ("bias",),
    "CAdd": ("bias",),
    "SpatialSeparableConvolution": ("depthWeight", "pointWeight", "bias"),
    "SReLU": ("weights0", "weights1", "weights2", "weights3"),
}
_LEADING_CHILDREN = ("preTopology", "topology", "layer", "cell")


class Message:
    """The fields of a message, one level deep. A varint is a number, and any other value a range of the file."""

    def __init__(self, cursor: Cursor, span: range) -> None:
        self.cursor = cursor
        self.numbers: dict[int, int] = {}
        self.spans: dict[int, list[range]] = {}
        cursor.position = span.start
        while cursor.position < span.stop:
            number, wire = divmod(self._varint(), 8)
            if not number or wire not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
                raise cursor.fault(f"field {number} of wire type {wire} is not valid protobuf", 1)
            if wire == _VARINT:
                self.numbers[number] = self._varint()
            else:
                size = self._varint() if wire == _DELIMITED else 8 if wire == _FIXED64 else 4
                self.spans.setdefault(number, []).append(range(cursor.skip(size, "a field"), cursor.position))
        if cursor.position != span.stop:
            raise cursor.fault(f"a field runs past the end of its message at {span.stop:,}")

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.cursor.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (value >> 63 << 64)
        raise self.cursor.fault("a number is longer than ten bytes", 10)

    def data(self, number: int) -> bytes:
        span = self.spans.get(number, [range(0)])[-1]
        self.cursor.position = span.start
        return self.cursor.take(len(span)) if span else b""

    def text(self, number: int) -> str:
        return self.data(number).decode(errors="replace")

    def integers(self, number: int) -> list[int]:
        values = []
        for span in self.spans.get(number, ()):
            self.cursor.position = span.start
            limits.check(len(span), 1 << 20, "the length of a list of sizes", self.cursor.source)
            while self.cursor.position < span.stop:
                values.append(self._varint())
        return values

    def messages(self, number: int) -> list[Message]:
        return [Message(self.cursor, span) for span in self.spans.get(number, ())]

    def mapping(self, number: int) -> dict[str, Message]:
        return {entry.text(1): value for entry in self.messages(number) for value in entry.messages(2)}


class SavedModule(NamedTuple):
    root: Message
    arrays: dict[int, Tensor] | None
    """By storage id. None if they are in a weight file."""

    def storage_ids(self) -> set[int]:
        return {storage.numbers.get(9, 0) for tensor in _parameters(self.root) for storage in tensor.messages(8)} - {-1}


def parse(source: Source) -> SavedModule:
    root = Message(Cursor(source), range(source.size))
    if 7 not in root.spans or 9 not in root.spans:
        raise faults.TRUNCATED.error(f"it ends at offset {source.size:,}, before the model does", file=source)
    table = root.mapping(8).get("global_storage")
    if table is None:
        return SavedModule(root, None)
    tensors = [
        tensor for names in table.messages(14) for value in names.mapping(2).values() for tensor in value.messages(10)
    ]
    storages = [storage for tensor in tensors for storage in tensor.messages(8)]
    return SavedModule(root, {storage.numbers.get(9, 0): array for storage in storages if (array := _array(storage))})


def _array(storage: Message) -> Tensor | None:
    for number, dtype in ((2, dtypes.FLOAT32), (3, dtypes.FLOAT64)):
        if spans := storage.spans.get(number):
            if len(spans) > 1 or len(spans[0]) % dtype.itemsize:
                message = f"the values at offset {spans[0].start:,} are not one run of {dtype}"
                raise faults.MALFORMED.error(message, file=storage.cursor.source)
            return stored(storage.cursor.source, spans[0].start, dtype, [len(spans[0]) // dtype.itemsize])
    return None


def weight_arrays(source: Source) -> dict[int, Tensor]:
    """The arrays of a weight file by storage id."""
    cursor, arrays = Cursor(source), {}
    if cursor.take(4) != WEIGHT_MAGIC:
        raise cursor.fault("it does not start as a weight file does", 4)
    for _ in range(cursor.integer(">i")):
        key, code, count = cursor.numbers(">iii")
        if code not in (0, 1):
            raise cursor.fault(f"an array has the element type {code}, which is neither float nor double", 8)
        dtype = dtypes.FLOAT64 if code else dtypes.FLOAT32
        arrays[key] = stored(source, cursor.skip(count * dtype.itemsize, "an array"), dtype, [count], big_endian=True)
    if cursor.take(TRAILER_BYTES, "the MD5")[:4] != struct.pack(">i", 16) or cursor.position != source.size:
        raise cursor.fault("the arrays are not followed by just their MD5", TRAILER_BYTES)
    return arrays


def _parameters(module: Message) -> list[Message]:
    return module.messages(16) or [*module.messages(3), *module.messages(4)]


def read_model(saved: SavedModule, arrays: Mapping[int, Tensor]) -> Module:
    reader = _Modules(arrays)
    root = reader.module(saved.root, 0)
    # A graph's nodes are stored outputs first, but the root lists the parameters as BigDL orders them.
    listed = [reader.tensor(tensor, "the model") for tensor in _parameters(saved.root)]
    order = {found.place: number for number, found in enumerate(listed) if found}

    def first(module: Module) -> int:
        return min((order.get(found.place, len(order)) for found in module.parameters().values()), default=len(order))

    assign_names(root)
    for graph in [module for module in root.walk() if module.kind.endswith("Graph")]:
        graph.children.sort(key=first)
    assign_names(root)
    return root


class _Modules:
    def __init__(self, arrays: Mapping[int, Tensor]) -> None:
        self.arrays = arrays
        self.by_id: dict[tuple[int | None, str], Module] = {}

    def tensor(self, tensor: Message, name: str) -> ArrayView | None:
        if tensor.numbers.get(10):
            raise UnsupportedError("it is quantized", tensor=name, remedy="Save the original model instead.")
        sizes = tensor.integers(2)
        storages = tensor.messages(8) if sizes or tensor.numbers.get(7) else []
        if not storages:
            return None
        array = self.arrays.get(storages[0].numbers.get(9, 0)) or _array(storages[0])
        if array is None:
            raise faults.MALFORMED.error(f"no array has its storage id {storages[0].numbers.get(9)}", tensor=name)
        return array_view(array, tensor.numbers.get(4, 0) - 1, sizes, tensor.integers(3), name)

    def module(self, message: Message, depth: int) -> Module:
        limits.check(depth, _MAX_DEPTH, "the depth of nesting")
        key, class_name = (message.numbers.get(12), message.text(11)), message.text(7)
        if key in self.by_id:
            return self.by_id[key]
        require_supported_class(class_name)
        module = Module(class_name.rpartition(".")[2], message.text(1) or None, message.text(11))
        if key[0] is not None:
            self.by_id[key] = module
        attributes = message.mapping(8)
        module.children = [self.module(child, depth + 1) for child in message.messages(2)]
        for name in dict.fromkeys([*(name for name in _LEADING_CHILDREN if name in attributes), *attributes]):
            value = attributes[name]
            nested = [*value.messages(13), *(child for array in value.messages(15) for child in array.messages(13))]
            children = [self.module(child, depth + 1) for child in nested if child.spans]
            module.children += children
            if (setting := children[0].kind if children else _setting(value)) is not None:
                module.settings[name] = setting
        self._add_tensors(module, message, attributes)
        return module

    def _add_tensors(self, module: Module, message: Message, attributes: Mapping[str, Message]) -> None:
        name = module.given_name or module.kind + module.postfix
        below = {found.place for other in module.walk() for found in other.tensors.values()}
        listed = [self.tensor(tensor, name) for tensor in _parameters(message)]
        roles = _ROLES.get(module.kind, ("weight", "bias"))
        for number, found in enumerate(found for found in listed if found and found.place not in below):
            module.tensors[roles[number] if number < len(roles) else f"parameter{number}"] = found
        for role in (role for role in STATISTICS if role in attributes):
            for tensor in attributes[role].messages(10):
                if statistic := self.tensor(tensor, f"{name}.{role}"):
                    module.tensors[role] = statistic


def _setting(value: Message) -> object:
    if integers := [value.numbers[number] for number in (3, 4) if number in value.numbers]:
        return integers[0]
    for number, layout in ((5, "<f"), (6, "<d")):
        if number in value.spans:
            return struct.unpack(layout, value.data(number))[0]
    if 8 in value.numbers:
        return bool(value.numbers[8])
    if 16 in value.numbers:
        return "NHWC" if value.numbers[16] else "NCHW"
    if any(value.spans.get(9, ())):
        return "Regularizer"
    return next((array.integers(3) for array in value.messages(15) if 3 in array.spans), value.text(7) or None)
