"""Trees as pickles, using only the opcodes that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable
from typing import Any

from ckpttool.adapter import Global, Instance, Ordered, Size, Tensor, limits

from .safety import require_harmless

_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}


def dumps(
    tree: Any, tensor: Callable[[Tensor], Any] | None = None, external: Callable[[Instance], Any] | None = None
) -> bytes:
    """`tensor` gives the object that stands for a tensor, and `external` the persistent id of an external object."""
    pickler = _Pickler(tensor, external)
    pickler.save(tree, 0)
    return pickle.PROTO + bytes([pickler.protocol]) + pickler.out + pickle.STOP


class _Pickler:
    def __init__(self, tensor: Callable[[Tensor], Any] | None, external: Callable[[Instance], Any] | None) -> None:
        self.out, self.protocol = bytearray(), 2
        self._tensor, self._external = tensor, external
        self._memo: dict[object, bytes] = {}
        self._alive: list[object] = []

    def save(self, node: Any, depth: int) -> None:
        key = node if type(node) in (str, Global) else id(node)
        if node is None or isinstance(node, bool):
            self.out += _CONSTANTS[node]
        elif isinstance(node, int):
            self._integer(node)
        elif isinstance(node, float):
            self.out += pickle.BINFLOAT + struct.pack(">d", node)
        elif key in self._memo:
            self.out += self._memo[key]
        else:
            self._alive.append(node)
            self._composite(node, key, limits.check(depth + 1, limits.NESTING, "the depth of nesting"))

    def _integer(self, value: int) -> None:
        if 0 <= value < 256:
            self.out += pickle.BININT1 + bytes([value])
        elif -(1 << 31) <= value < 1 << 31:
            self.out += pickle.BININT + struct.pack("<i", value)
        else:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            self.out += (
                pickle.LONG1 + bytes([len(data)]) if len(data) < 256 else pickle.LONG4 + struct.pack("<I", len(data))
            ) + data

    def _remember(self, key: object) -> None:
        index = len(self._memo)
        short = index < 256
        number = bytes([index]) if short else struct.pack("<I", index)
        if key not in self._memo:
            self._memo[key] = (pickle.BINGET if short else pickle.LONG_BINGET) + number
            self.out += (pickle.BINPUT if short else pickle.LONG_BINPUT) + number

    def _save_marked(self, values: Any, opcode: bytes, depth: int) -> None:
        self.out += pickle.MARK
        for value in values:
            self.save(value, depth)
        self.out += opcode

    def _composite(self, node: Any, key: object, depth: int) -> None:
        if isinstance(node, str):
            data = node.encode("utf-8", "surrogatepass")
            self.out += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        elif isinstance(node, Global):
            self._global(require_harmless(node), depth)
        elif type(node) is tuple:
            self._save_marked(node, pickle.TUPLE, depth)
        elif isinstance(node, list):
            self.out += pickle.EMPTY_LIST
            self._fill(key, depth, items=node)
        elif isinstance(node, Ordered):
            self._call(Global("collections", "OrderedDict"), (), pickle.REDUCE, depth)
            self._fill(key, depth, entries=node, state=node.state)
        elif isinstance(node, dict):
            self.out += pickle.EMPTY_DICT
            self._fill(key, depth, entries=node)
        elif isinstance(node, Instance) and node.how == "external" and self._external:
            self.save(self._external(node), depth)
            self.out += pickle.BINPERSID
        elif isinstance(node, Instance):
            self._call(node.maker, node.args, pickle.NEWOBJ if node.how == "new" else pickle.REDUCE, depth)
            self._fill(key, depth, node.items, node.entries, node.state)
        else:
            self.save(self._as_instance(node), depth)
        self._remember(key)

    def _global(self, name: Global, depth: int) -> None:
        if name.name.isidentifier() and all(part.isidentifier() for part in name.module.split(".")):
            self.out += pickle.GLOBAL + f"{name.module}\n{name.name}\n".encode()
        else:
            self.protocol = 4
            self.save(name.module, depth)
            self.save(name.name, depth)
            self.out += pickle.STACK_GLOBAL

    def _call(self, maker: Any, args: tuple[Any, ...], opcode: bytes, depth: int) -> None:
        self.save(maker, depth)
        self._save_marked(args, pickle.TUPLE, depth)
        self.out += opcode

    def _fill(self, key: object, depth: int, items: Any = (), entries: Any = None, state: Any = None) -> None:
        self._remember(key)
        if items:
            self._save_marked(items, pickle.APPENDS, depth)
        if entries:
            self._save_marked([part for pair in entries.items() for part in pair], pickle.SETITEMS, depth)
        if state is not None:
            self.save(state, depth)
            self.out += pickle.BUILD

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
