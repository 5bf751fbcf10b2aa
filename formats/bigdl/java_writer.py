"""Writing small Java streams: a table of counters, or an optimizer that was read from a template."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from ckpttool.adapter import Operation, Reader, Segment, Tensor, dtypes, from_bytes, limits, map_elements

from . import java
from .files import JAVA_MAGIC
from .java import JavaClass, JavaObject, Numbers, Objects

_LOAD_FACTOR, _HASH_SEED = 750, 4


def _class(
    name: str, uid: int, fields: Sequence[tuple[str, str, None]] = (), base: JavaClass | None = None
) -> JavaClass:
    kind = JavaClass(name, uid, java.SERIALIZABLE, list(fields))
    kind.lineage = [base, kind] if base else [kind]
    return kind


_NUMBER = _class("java.lang.Number", -8742448824652078965)
_INTEGER = _class("java.lang.Integer", 1360826667806852920, [("I", "value", None)], _NUMBER)


class _ByteSwap(Operation):
    def apply(self, inputs: Sequence[Tensor], out: NDArray[Any], reader: Reader) -> None:
        out.view(out.dtype.newbyteorder(">"))[...] = inputs[0].bits(reader)


def big_endian(tensor: Tensor) -> Tensor:
    return map_elements(_ByteSwap(), [tensor], tensor.dtype)


def table_like(table: JavaObject, values: Mapping[Any, Any]) -> JavaObject:
    """A table with the classes of `table` and new entries. Each integer is boxed separately."""
    items = JavaObject(table.fields["state"].kind)
    items.written = [from_bytes(struct.pack(">iii?", _LOAD_FACTOR, len(values), _HASH_SEED, False))]
    for key, value in values.items():
        items.written += [key, JavaObject(_INTEGER, value=value) if isinstance(value, int) else value]
    return JavaObject(table.kind, topIndex=table.fields["topIndex"], state=items)


def serialize(root: JavaObject) -> list[Segment]:
    writer = _Writer()
    writer.item(root, 0)
    return writer.segments


class _Writer:
    def __init__(self) -> None:
        self.segments: list[Segment] = [JAVA_MAGIC]
        self.handles: dict[int, tuple[int, object]] = {}
        """By `id`. Holding the object keeps its id from being used again."""

    def put(self, layout: str, *values: object) -> None:
        self.segments.append(struct.pack(">" + layout, *values))

    def text(self, text: str) -> None:
        data = text.encode()
        self.put(f"H{len(data)}s", len(data), data)

    def register(self, value: object) -> None:
        self.handles[id(value)] = (java.FIRST_HANDLE + len(self.handles), value)

    def item(self, value: Any, depth: int) -> None:
        depth = limits.check(depth + 1, limits.NESTING, "the depth of nesting of an optimizer")
        if value is None:
            self.put("B", java.NULL)
        elif id(value) in self.handles:
            self.put("Bi", java.REFERENCE, self.handles[id(value)][0])
        elif isinstance(value, str):
            self.put("B", java.STRING)
            self.register(value)
            self.text(value)
        elif isinstance(value, JavaClass):
            self.descriptor(value, depth)
        elif isinstance(value, JavaObject):
            self.instance(value, depth)
        elif isinstance(value, Tensor) and value.dtype == dtypes.UINT8:
            short = value.numel < 256
            self.put("BB" if short else "Bi", java.BLOCK if short else java.LONG_BLOCK, value.numel)
            self.segments.append(value.tobytes())
        else:
            self.array(value, depth)

    def reference(self, value: Any, depth: int) -> None:
        """Write a field's value. Here a class is written as a `java.lang.Class` object, not as a descriptor."""
        if isinstance(value, JavaClass):
            self.put("B", java.CLASS)
            self.item(value, depth)
            self.register(object())
        else:
            self.item(value, depth)

    def descriptor(self, kind: JavaClass, depth: int) -> None:
        self.put("B", java.CLASS_DESCRIPTOR)
        self.register(kind)
        self.text(kind.name)
        self.put("qBH", kind.uid, kind.flags, len(kind.fields))
        for letter, name, type_name in kind.fields:
            self.put("c", letter.encode())
            self.text(name)
            if type_name:
                self.item(type_name, depth)
        self.put("B", java.END)
        self.item(kind.lineage[-2] if len(kind.lineage) > 1 else None, depth)

    def instance(self, found: JavaObject, depth: int) -> None:
        self.put("B", java.OBJECT)
        self.item(found.kind, depth)
        self.register(found)
        written = found.written
        for kind in found.kind.lineage:
            for letter, name, _ in kind.fields:
                if letter in java.LAYOUTS:
                    self.put(java.LAYOUTS[letter], found.fields[java.plain_name(name)])
                else:
                    self.reference(found.fields[java.plain_name(name)], depth)
            if kind.flags & java.WRITES_ITSELF:
                for value in written:
                    self.reference(value, depth)
                self.put("B", java.END)
                written = []

    def array(self, values: Tensor | Numbers | Objects, depth: int) -> None:
        self.put("B", java.ARRAY)
        if isinstance(values, Objects):
            self.item(values.kind, depth)
            self.register(values)
            self.put("i", len(values))
            for value in values:
                self.reference(value, depth)
            return
        if isinstance(values, Numbers):
            letter, data = values
        else:
            letter, data = "F" if values.dtype == dtypes.FLOAT32 else "D", big_endian(values)
        # Java does not check the UID of an array class.
        self.item(_class(f"[{letter}", 0), depth)
        self.register(values)
        self.put("i", data.nbytes // struct.calcsize(java.LAYOUTS[letter]))
        self.segments.append(data)
