"""Trees as pickles, using only the opcodes that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ckpttool.adapter import Global, Instance, Ordered, Size, Tensor, limits

from .safety import require_harmless

_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
_BYTE_NUMBERS = [pickle.BININT1 + bytes([value]) for value in range(256)]
_WITH_INT32 = struct.Struct("<ci")
_CONTAINERS: dict[type, tuple[bytes, bytes]] = {
    list: (pickle.EMPTY_LIST, pickle.APPENDS),
    dict: (pickle.EMPTY_DICT, pickle.SETITEMS),
    tuple: (b"", pickle.TUPLE),
}


class Filled(NamedTuple):
    """The tree `form(*values)`. The form only places its arguments, so its bytes serve for all that it makes."""

    form: Callable[..., Any]
    values: tuple[Any, ...]


class Streamed(NamedTuple):
    """A list, tuple or dict whose items are made as they are written. A dict's are keys and values in turn."""

    kind: type
    items: Iterable[Any]


class _Blank(NamedTuple):
    place: int


def dumps(
    tree: Any, tensor: Callable[[Tensor], Any] | None = None, external: Callable[[Instance], Any] | None = None
) -> bytes:
    """`tensor` gives the object that stands for a tensor, and `external` the persistent id of an external object."""
    pickler = _Pickler(tensor, external)
    pickler.write(pickle.PROTO + bytes(1))
    pickler.save(tree, 0)
    pickler.write(pickle.STOP)
    pickler.out.seek(len(pickle.PROTO))
    pickler.write(bytes([pickler.protocol]))
    return pickler.out.getvalue()


class _Pickler:
    def __init__(self, tensor: Callable[[Tensor], Any] | None, external: Callable[[Instance], Any] | None) -> None:
        # Unlike a bytearray, it gives up its bytes without a copy.
        self.out, self.protocol = io.BytesIO(), 2
        self.write = self.out.write
        self._tensor, self._external = tensor, external
        self._memo: dict[object, bytes] = {}
        self._alive: list[object] = []
        self._forms: dict[Callable[..., Any], tuple[list[tuple[bytes, int]], bytes] | None] = {}
        """The bytes before each blank, and after the last."""
        self._blanks: list[tuple[int, int]] | None = None
        """While a form is recorded: the position of each blank, and which value fills it."""

    def save(self, node: Any, depth: int) -> None:
        kind = type(node)
        key = node if kind is str or kind is Global else id(node)
        if kind is int:
            self._integer(node)
        elif known := self._memo.get(key):
            self.write(known)
        elif kind is Filled:
            self._filled(node, depth)
        elif kind is Streamed:
            self.write(_CONTAINERS[node.kind][0])
            self._save_marked(node.items, _CONTAINERS[node.kind][1], depth)
        elif node is None or kind is bool:
            self.write(_CONSTANTS[node])
        elif isinstance(node, int):
            self._integer(node)
        elif isinstance(node, float):
            self.write(pickle.BINFLOAT + struct.pack(">d", node))
        elif kind is _Blank and self._blanks is not None:
            self._blanks.append((self.out.tell(), node.place))
        else:
            self._alive.append(node)
            self._composite(node, key, limits.check(depth + 1, limits.NESTING, "the depth of nesting"))

    def _filled(self, node: Filled, depth: int) -> None:
        form, values = node
        if form not in self._forms:
            # The first of its kind puts the names that they all share in the memo.
            self._forms[form] = None
            self.save(form(*values), depth)
            return
        blanks, end = self._forms[form] or self._record(form, len(values), depth)
        for before, place in blanks:
            self.write(before)
            self.save(values[place], depth)
        self.write(end)

    def _record(self, form: Callable[..., Any], count: int, depth: int) -> tuple[list[tuple[bytes, int]], bytes]:
        start, outer, self._blanks = self.out.tell(), self._blanks, []
        self.save(form(*map(_Blank, range(count))), depth)
        stops, places = [stop for stop, _ in self._blanks], [place for _, place in self._blanks]
        self.out.seek(start)
        parts = [self.out.read(stop - self.out.tell()) for stop in stops]
        recorded = self._forms[form] = list(zip(parts, places, strict=True)), self.out.read()
        self.out.truncate(self.out.seek(start))
        self._blanks = outer
        return recorded

    def _integer(self, value: int) -> None:
        if 0 <= value < 256:
            self.write(_BYTE_NUMBERS[value])
        elif -(1 << 31) <= value < 1 << 31:
            self.write(_WITH_INT32.pack(pickle.BININT, value))
        else:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            self.write(
                pickle.LONG1 + bytes([len(data)]) if len(data) < 256 else pickle.LONG4 + struct.pack("<I", len(data))
            )
            self.write(data)

    def _remember(self, key: object) -> None:
        if key not in self._memo and self._blanks is None:
            index = len(self._memo)
            short = index < 256
            number = index.to_bytes(1 if short else 4, "little")
            self._memo[key] = (pickle.BINGET if short else pickle.LONG_BINGET) + number
            self.write((pickle.BINPUT if short else pickle.LONG_BINPUT) + number)

    def _save_marked(self, values: Any, opcode: bytes, depth: int) -> None:
        self.write(pickle.MARK)
        for value in values:
            self.save(value, depth)
        self.write(opcode)

    def _composite(self, node: Any, key: object, depth: int) -> None:
        if isinstance(node, str):
            data = node.encode("utf-8", "surrogatepass")
            self.write(pickle.BINUNICODE + struct.pack("<I", len(data)) + data)
        elif isinstance(node, Global):
            self._global(require_harmless(node), depth)
        elif type(node) is tuple:
            self._save_marked(node, pickle.TUPLE, depth)
        elif isinstance(node, list):
            self.write(pickle.EMPTY_LIST)
            self._fill(key, depth, items=node)
        elif isinstance(node, Ordered):
            self._call(Global("collections", "OrderedDict"), (), pickle.REDUCE, depth)
            self._fill(key, depth, entries=node, state=node.state)
        elif isinstance(node, dict):
            self.write(pickle.EMPTY_DICT)
            self._fill(key, depth, entries=node)
        elif isinstance(node, Instance) and node.how == "external" and self._external:
            self.save(self._external(node), depth)
            self.write(pickle.BINPERSID)
        elif isinstance(node, Instance):
            self._call(node.maker, node.args, pickle.NEWOBJ if node.how == "new" else pickle.REDUCE, depth)
            self._fill(key, depth, node.items, node.entries, node.state)
        else:
            self.save(self._as_instance(node), depth)
        self._remember(key)

    def _global(self, name: Global, depth: int) -> None:
        if name.name.isidentifier() and all(part.isidentifier() for part in name.module.split(".")):
            self.write(pickle.GLOBAL + f"{name.module}\n{name.name}\n".encode())
        else:
            self.protocol = 4
            self.save(name.module, depth)
            self.save(name.name, depth)
            self.write(pickle.STACK_GLOBAL)

    def _call(self, maker: Any, args: tuple[Any, ...], opcode: bytes, depth: int) -> None:
        self.save(maker, depth)
        self._save_marked(args, pickle.TUPLE, depth)
        self.write(opcode)

    def _fill(self, key: object, depth: int, items: Any = (), entries: Any = None, state: Any = None) -> None:
        self._remember(key)
        if items:
            self._save_marked(items, pickle.APPENDS, depth)
        if entries:
            self._save_marked([part for pair in entries.items() for part in pair], pickle.SETITEMS, depth)
        if state is not None:
            self.save(state, depth)
            self.write(pickle.BUILD)

    def _as_instance(self, node: Any) -> Any:
        if isinstance(node, Tensor) and self._tensor:
            return self._tensor(node)
        if isinstance(node, Size):
            return Instance(Global("torch", "Size"), (tuple(node),))
        if isinstance(node, bytes):
            return Instance(Global("_codecs", "encode"), (node.decode("latin1"), "latin1"))
        if isinstance(node, set | frozenset):
            return Instance(Global("builtins", type(node).__name__), (sorted(node, key=repr),))
        if isinstance(node, bytearray):
            return Instance(Global("builtins", "bytearray"), (bytes(node),))
        if isinstance(node, complex):
            return Instance(Global("builtins", "complex"), (node.real, node.imag))
        raise TypeError(f"a {type(node).__name__} cannot be pickled")
