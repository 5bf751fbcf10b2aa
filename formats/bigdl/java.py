"""Java Object Serialization as inert data. Arrays of numbers stay in the file."""

from __future__ import annotations

import struct
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpttool.adapter import Source, dtypes, faults, limits, stored

from ..codecs.cursor import Cursor
from .files import JAVA_MAGIC
from .modules import require_supported_class

NULL, REFERENCE, CLASS_DESCRIPTOR, OBJECT, STRING, ARRAY, CLASS, BLOCK, END = range(0x70, 0x79)
LONG_BLOCK, LONG_STRING, ENUM = 0x7A, 0x7C, 0x7E
FIRST_HANDLE = 0x7E0000
WRITES_ITSELF, SERIALIZABLE, EXTERNALIZABLE = 1, 2, 4

LAYOUTS = {"B": "b", "C": "H", "D": "d", "F": "f", "I": "i", "J": "q", "S": "h", "Z": "?"}
_FLOATS = {"F": dtypes.FLOAT32, "D": dtypes.FLOAT64}
_MAX_DEPTH = 200_000
"""A graph nests about four levels for each layer."""
_END = object()

_Parse = Generator[None, Any, Any]
"""A parser yields to ask for the next item, so deep nesting does not overflow Python's stack."""


@dataclass(eq=False, repr=False)
class JavaClass:
    name: str
    uid: int
    flags: int = 0
    fields: list[tuple[str, str, str | None]] = field(default_factory=list)
    """Each one's type letter, stored name and, unless it is primitive, type name."""
    lineage: list[JavaClass] = field(default_factory=list)
    """From the base class to this one. Empty until the descriptor has been read."""


class Numbers(NamedTuple):
    """An array of a primitive type that holds no weights, and is read on demand."""

    letter: str
    data: Any

    def values(self) -> tuple[Any, ...]:
        layout = LAYOUTS[self.letter]
        count = limits.check(self.data.numel // struct.calcsize(layout), 1 << 16, "the length of a list of sizes")
        return struct.unpack(f">{count}{layout}", self.data.tobytes())


class Objects(list[Any]):
    """An array of objects."""

    kind: JavaClass


class _Fields(dict[str, Any]):
    """An object's fields. A missing one is reported as damage, not as a KeyError."""

    def __missing__(self, key: str) -> Any:
        raise faults.MALFORMED.error(f"a Java object in it lacks the field {key}")


class JavaObject:
    """`fields` is keyed by `plain_name`, and subclasses override. `written` is what `writeObject` methods added."""

    __slots__ = ("fields", "kind", "written")

    def __init__(self, kind: JavaClass, **fields: Any) -> None:
        self.kind = kind
        self.fields: dict[str, Any] = _Fields(fields)
        self.written: list[Any] = []

    @property
    def simple_name(self) -> str:
        return plain_name(self.kind.name.rpartition(".")[2])

    def is_a(self, ending: str) -> bool:
        return any(kind.name.endswith(ending) for kind in self.kind.lineage)


def plain_name(name: str) -> str:
    """A name without what Scala adds for private access and for specialization."""
    if "$" not in name:
        return name
    name = name.rpartition("$$")[2]
    return name[: name.rindex("$mc")] if name.endswith("$sp") and "$mc" in name else name


def parse(source: Source) -> Any:
    """The one root object of a stream. Float arrays are big-endian tensors, and other arrays `Numbers` or `Objects`."""
    cursor = Cursor(source)
    if cursor.take(4) != JAVA_MAGIC:
        raise cursor.fault("it does not start as a Java stream does", 4)
    root = _Stream(cursor).root()
    if cursor.position != source.size:
        raise cursor.fault(f"the stream ends, but {source.size - cursor.position:,} more bytes follow")
    return root


class _Stream:
    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.handles: list[Any] = []
        self.nested = {
            CLASS_DESCRIPTOR: self._descriptor,
            OBJECT: self._object,
            ARRAY: self._array,
            CLASS: self._class_value,
            ENUM: self._enum,
        }

    def root(self) -> Any:
        pending: list[_Parse] = []
        while True:
            tag = self.cursor.take(1)[0]
            if tag in self.nested:
                limits.check(len(pending), _MAX_DEPTH, "the depth of nesting", self.cursor.source)
                pending.append(self.nested[tag]())
                value = None
            else:
                value = self._simple(tag)
            while pending:
                try:
                    pending[-1].send(value)
                    break
                except StopIteration as finished:
                    pending.pop()
                    value = finished.value
            else:
                return value

    def _simple(self, tag: int) -> Any:
        cursor = self.cursor
        if tag in (NULL, END):
            return None if tag == NULL else _END
        if tag == REFERENCE:
            index = cursor.integer(">i") - FIRST_HANDLE
            if not 0 <= index < len(self.handles):
                raise cursor.fault("a reference names no earlier object", 4)
            return self.handles[index]
        if tag in (STRING, LONG_STRING):
            return self._register(self._text(">H" if tag == STRING else ">q"))
        if tag in (BLOCK, LONG_BLOCK):
            return self._bytes(cursor.integer(">B" if tag == BLOCK else ">i"))
        raise cursor.fault(f"the byte 0x{tag:02x} is no tag of a Java stream", 1)

    def _register(self, value: Any) -> Any:
        self.handles.append(value)
        return value

    def _bytes(self, count: int) -> Any:
        return stored(self.cursor.source, self.cursor.skip(count, "an array"), dtypes.UINT8, [count])

    def _text(self, layout: str = ">H") -> str:
        data = self.cursor.take(self.cursor.integer(layout), "a string")
        if data.isascii():
            return data.decode()
        try:
            # Java spells NUL in two bytes, and encodes each half of a surrogate pair by itself.
            halves = data.replace(b"\xc0\x80", b"\0").decode("utf-8", "surrogatepass")
            return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        except UnicodeError:
            raise self.cursor.fault("a string is not valid text", len(data)) from None

    def _as_class(self, value: object) -> JavaClass:
        if not isinstance(value, JavaClass) or not value.lineage:
            raise self.cursor.fault("a class descriptor was expected")
        return value

    def _as_value(self, value: object) -> object:
        if value is _END:
            raise self.cursor.fault("an end marker stands where a value was expected", 1)
        return value

    def _until_end(self) -> _Parse:
        items = []
        while (item := (yield)) is not _END:
            items.append(item)
        return items

    def _descriptor(self) -> _Parse:
        kind = self._register(JavaClass(self._text(), self.cursor.integer(">q")))
        require_supported_class(kind.name)
        kind.flags, count = self.cursor.numbers(">BH")
        for _ in range(count):
            letter = chr(self.cursor.take(1)[0])
            if letter not in LAYOUTS and letter not in "L[":
                raise self.cursor.fault(f"a field of {kind.name} has the unknown type {letter!r}", 1)
            name, type_name = self._text(), None
            if letter in "L[" and not isinstance(type_name := (yield), str):
                raise self.cursor.fault(f"a field of {kind.name} has no type name")
            kind.fields.append((letter, name, type_name))
        yield from self._until_end()
        base = yield
        kind.lineage = [*([] if base is None else self._as_class(base).lineage), kind]
        limits.check(
            len(kind.lineage), limits.NESTING, f"the number of base classes of {kind.name}", self.cursor.source
        )
        return kind

    def _object(self) -> _Parse:
        found = self._register(JavaObject(self._as_class((yield))))
        if found.kind.flags & EXTERNALIZABLE:
            found.written = yield from self._until_end()
            return found
        for kind in found.kind.lineage:
            for letter, name, _ in kind.fields:
                value = self.cursor.numbers(">" + LAYOUTS[letter])[0] if letter in LAYOUTS else self._as_value((yield))
                # A specialized class repeats its base's field, and only one of the two is set.
                if value is not None or plain_name(name) not in found.fields:
                    found.fields[plain_name(name)] = value
            if kind.flags & WRITES_ITSELF:
                found.written += yield from self._until_end()
        return found

    def _array(self) -> _Parse:
        kind = self._as_class((yield))
        letter, count = kind.name[1:2], self.cursor.integer(">i")
        if letter in _FLOATS:
            start = self.cursor.skip(count * _FLOATS[letter].itemsize, "an array")
            return self._register(stored(self.cursor.source, start, _FLOATS[letter], [count], big_endian=True))
        if letter in LAYOUTS:
            return self._register(Numbers(letter, self._bytes(count * struct.calcsize(LAYOUTS[letter]))))
        self.cursor.source.require(self.cursor.position, count, f"an array at offset {self.cursor.position:,}")
        items = self._register(Objects())
        items.kind = kind
        for _ in range(count):
            items.append(self._as_value((yield)))
        return items

    def _class_value(self) -> _Parse:
        return self._register(self._as_class((yield)))

    def _enum(self) -> _Parse:
        constant = self._register(JavaObject(self._as_class((yield))))
        constant.fields["value"] = self._as_value((yield))
        return constant
