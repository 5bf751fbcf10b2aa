"""An unpickler that builds plain trees. The standard one can be made to allocate unbounded memory."""

from __future__ import annotations

import codecs
import pickle
import re
import struct
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

from ckpttool.adapter import DamagedError, Global, Instance, Ordered, Size, faults, limits

from .safety import require_harmless

Maker = Callable[..., Any]
_KEY_NODES = 1000
_TAKES_STATE = (Instance, Ordered)


class EndedEarlyError(Exception):
    """The bytes stop before the pickle does."""


def _check_key(key: Any) -> Any:
    """Limit the size of a tuple key. Hashing recurses through it, which takes exponential time if parts repeat."""
    if isinstance(key, tuple):
        pending, count = [key], 0
        while pending:
            count = limits.check(count + len(pending[-1]), _KEY_NODES, "the size of a dictionary key")
            pending += [part for part in pending.pop() if isinstance(part, tuple)]
    return key


def _ordered_dict(items: Any = ()) -> Ordered:
    return Ordered(
        items if items == () or isinstance(items, dict) else [(_check_key(key), value) for key, value in items]
    )


def _from_text(text: str, encoding: str) -> bytes:
    if encoding not in ("latin1", "latin-1", "utf-8"):
        raise ValueError("bytes in an unexpected encoding")
    return text.encode(encoding)


def _bytes(data: bytes | str = b"", encoding: str = "latin1") -> bytes:
    return data if isinstance(data, bytes) else _from_text(data, encoding)


_DATA: dict[Global, Maker] = {
    Global("collections", "OrderedDict"): _ordered_dict,
    Global("builtins", "set"): lambda items=(): set(map(_check_key, items)),
    Global("builtins", "frozenset"): lambda items=(): frozenset(map(_check_key, items)),
    Global("builtins", "bytes"): _bytes,
    Global("builtins", "bytearray"): lambda *args: bytearray(_bytes(*args)),
    Global("builtins", "complex"): complex,
    Global("_codecs", "encode"): _from_text,
    Global("torch", "Size"): Size,
}


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _old_string(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


_integer = partial(int.from_bytes, byteorder="little", signed=True)


def _unquote(line: bytes) -> str | bytes:
    return _old_string(codecs.decode(line[1:-1], "unicode_escape").encode("latin1"))


_NUMBERS = {
    code[0]: struct.Struct(layout)
    for code, layout in {pickle.BININT2: "<H", pickle.BININT: "<i", pickle.BINFLOAT: ">d"}.items()
}
_SIZED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    pickle.SHORT_BINUNICODE[0]: (1, _text),
    pickle.BINUNICODE[0]: (4, _text),
    pickle.BINUNICODE8[0]: (8, _text),
    pickle.SHORT_BINBYTES[0]: (1, bytes),
    pickle.BINBYTES[0]: (4, bytes),
    pickle.BINBYTES8[0]: (8, bytes),
    pickle.BYTEARRAY8[0]: (8, bytearray),
    pickle.SHORT_BINSTRING[0]: (1, _old_string),
    pickle.BINSTRING[0]: (4, _old_string),
    pickle.LONG1[0]: (1, _integer),
    pickle.LONG4[0]: (4, _integer),
}
_LINES: dict[int, Callable[[bytes], Any]] = {
    pickle.INT[0]: lambda line: {b"00": False, b"01": True}.get(line, int(line)),
    pickle.LONG[0]: lambda line: int(line.rstrip(b"L")),
    pickle.FLOAT[0]: float,
    pickle.UNICODE[0]: lambda line: line.decode("raw-unicode-escape"),
    pickle.STRING[0]: _unquote,
}
_CONSTANTS: dict[int, Callable[[], Any]] = {
    pickle.NONE[0]: lambda: None,
    pickle.NEWTRUE[0]: lambda: True,
    pickle.NEWFALSE[0]: bool,
    pickle.EMPTY_TUPLE[0]: tuple,
    pickle.EMPTY_LIST[0]: list,
    pickle.EMPTY_DICT[0]: dict,
    pickle.EMPTY_SET[0]: set,
}
_BINGET, _BINPUT, _MEMOIZE, _MARK, _STOP = pickle.BINGET + pickle.BINPUT + pickle.MEMOIZE + pickle.MARK + pickle.STOP
_LONG_BINGET, _LONG_BINPUT = pickle.LONG_BINGET + pickle.LONG_BINPUT
_BININT1, _TUPLE, _SETITEMS, _BUILD = pickle.BININT1 + pickle.TUPLE + pickle.SETITEMS + pickle.BUILD
_PUTS = frozenset(pickle.MEMOIZE + pickle.BINPUT + pickle.LONG_BINPUT + pickle.PUT)
_BINPERSID = pickle.BINPERSID[0]
_SHORT_TUPLES = {pickle.TUPLE1[0]: 1, pickle.TUPLE2[0]: 2, pickle.TUPLE3[0]: 3}
_CALLS: dict[int, Any] = {pickle.REDUCE[0]: "call", pickle.NEWOBJ[0]: "new"}
_unsigned = int.from_bytes
_uint32 = struct.Struct("<I").unpack_from
_FAR = 1 << 24
_FETCH = re.compile(pickle.LONG_BINGET + rb"(?=(...)\x00)", re.DOTALL)
"""Whatever could be an opcode that fetches a place below `_FAR` from the memo."""
_SEARCHED_AT_ONCE = 1 << 20
_NEAR = frozenset(range(256))


def _fetched_places(data: bytes) -> set[int]:
    """Picklers put every object in the memo, and fetch few. Keeping the others would double the memory."""
    places: set[bytes] = set()
    for start in range(0, len(data), _SEARCHED_AT_ONCE):
        places.update(_FETCH.findall(data, start, start + _SEARCHED_AT_ONCE + 4))
    return {*_NEAR, *(int.from_bytes(place, "little") for place in places)}


def _refuse_external(identity: object) -> NoReturn:
    raise ValueError("it refers to data outside itself")


class Unpickler:
    """`makers` turn calls of known functions into values. Any other call becomes an `Instance`, listed in `objects`."""

    def __init__(
        self, data: bytes, makers: Mapping[Global, Maker] | None = None, external: Maker | None = None
    ) -> None:
        self.data, self.position = data, 0
        self.objects: list[Instance] = []
        self._makers, self._external = {**(makers or {}), **_DATA}, external or _refuse_external
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._fetched = _fetched_places(data)

    def load(self) -> Any:
        """Read the next pickle. Raises `EndedEarlyError` if the data stops first."""
        try:
            return self._run()
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error) as error:
            if self.position >= len(self.data) - 8 and self.data[-1:] != pickle.STOP:
                raise EndedEarlyError from None
            message = (
                f"its pickle is malformed near byte {self.position:,} ({type(error).__name__}: {str(error)[:100]})"
            )
            raise faults.MALFORMED.error(message) from error

    def _run(self) -> Any:
        data, stack, marks, memo, fetched = self.data, self._stack, self._marks, self._memo, self._fetched
        push, pop, position = stack.append, stack.pop, self.position
        memo.clear()
        # The places in use: picklers fill them in order, and any others are kept apart.
        filled, apart = 0, set[int]()
        # The commonest opcodes are inline: a checkpoint's index can have millions of them.
        try:
            while True:
                code = data[position]
                position += 1
                if code == _BINGET:
                    push(memo[data[position]])
                    position += 1
                elif code in _PUTS:
                    if code == _MEMOIZE:
                        index = filled + len(apart)
                    elif code == _LONG_BINPUT:
                        index, position = _uint32(data, position)[0], position + 4
                    elif code == _BINPUT:
                        index, position = data[position], position + 1
                    else:
                        self.position = position
                        fetched.add(index := int(self._line()))
                        position = self.position
                    if index == filled and not apart:
                        filled += 1
                    elif index >= filled:
                        apart.add(index)
                    if index in fetched or index >= _FAR:
                        memo[index] = stack[-1]
                elif code == _MARK:
                    marks.append(len(stack))
                elif code == _LONG_BINGET:
                    push(memo[_uint32(data, position)[0]])
                    position += 4
                elif code == _BININT1:
                    push(data[position])
                    position += 1
                elif code == _TUPLE:
                    start = marks.pop()
                    stack[start:] = (tuple(stack[start:]),)
                elif code in _CALLS:
                    args = pop()
                    stack[-1] = self._make(stack[-1], args, _CALLS[code])
                elif code in _CONSTANTS:
                    push(_CONSTANTS[code]())
                elif code in _NUMBERS:
                    push(_NUMBERS[code].unpack_from(data, position)[0])
                    position += _NUMBERS[code].size
                elif code in _SHORT_TUPLES:
                    if (start := len(stack) - _SHORT_TUPLES[code]) < 0:
                        raise IndexError("the stack is empty")
                    stack[start:] = (tuple(stack[start:]),)
                elif code in _SIZED:
                    width, convert = _SIZED[code]
                    start = position + width
                    position = start + (data[position] if width == 1 else _unsigned(data[position:start], "little"))
                    if position > len(data):
                        raise EndedEarlyError
                    push(convert(data[start:position]))
                elif code == _SETITEMS:
                    self._set_items(marks.pop())
                elif code == _BUILD:
                    state = pop()
                    if not isinstance(stack[-1], _TAKES_STATE):
                        raise TypeError(f"a {type(stack[-1]).__name__} takes no state")
                    stack[-1].state = state
                elif code == _BINPERSID:
                    stack[-1] = self._external(stack[-1])
                elif code == _STOP:
                    return stack.pop()
                else:
                    self.position = position
                    if code in _LINES:
                        push(_LINES[code](self._line()))
                    else:
                        _STEPS[code](self)
                    position = self.position
        finally:
            self.position = position

    def _get(self, index: int) -> None:
        if index not in self._fetched and index < _FAR:
            raise ValueError("it mixes the text and binary opcodes of the memo")
        self._push(self._memo[index])

    def _take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            raise EndedEarlyError
        return self.data[start : self.position]

    def _line(self) -> bytes:
        end = self.data.find(b"\n", self.position)
        return self._take((len(self.data) if end < 0 else end) + 1 - self.position)[:-1]

    def _pop(self, count: int | None = None) -> list[Any]:
        """The top `count` values, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        if start < 0:
            raise IndexError("the stack is empty")
        values = self._stack[start:]
        del self._stack[start:]
        return values

    def _push(self, value: Any) -> None:
        self._stack.append(value)

    def _global(self, module: str, name: str) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError("a global's name is not text")
        # Protocol 2, which torch.save uses, has Python 2's names, and the loader maps them back.
        module, name = NAME_MAPPING.get((module, name)) or (IMPORT_MAPPING.get(module, module), name)
        return require_harmless(Global(module, name))

    def _named_global(self) -> Global:
        return self._global(self._line().decode(), self._line().decode())

    def _make(self, maker: Any, args: Any, how: Any = "call") -> Any:
        if type(args) is not tuple:
            raise TypeError("the arguments of a call are no tuple")
        if how == "call" and type(maker) is Global and (known := self._makers.get(maker)):
            if type(value := known(*args)) is Instance:
                self.objects.append(value)
        else:
            self.objects.append(value := Instance(maker, args, None, how))
        return value

    def _object(self, maker: Any, args: Any) -> None:
        self._push(self._make(maker, args))

    def _new_with_keywords(self) -> None:
        kind, args, keywords = self._pop(3)
        self._object(Global("copyreg", "__newobj_ex__"), (kind, args, keywords))

    def _old_object(self) -> None:
        maker, *args = self._pop()
        self._object(maker, tuple(args))

    def _append(self, values: list[Any]) -> None:
        target = self._stack[-1]
        (target.items if isinstance(target, Instance) else target).extend(values)

    def _set_items(self, start: int) -> None:
        """The keys and values from `start` on go into what lies below them on the stack."""
        stack = self._stack
        target = stack[start - 1] if 0 < start <= len(stack) else None
        if type(target) is Instance:
            target = target.entries
        if not isinstance(target, dict) or (len(stack) - start) % 2:
            raise TypeError("items are set in no dict, or a key has no value")
        for place in range(start, len(stack), 2):
            target[_check_key(key) if isinstance(key := stack[place], tuple) else key] = stack[place + 1]
        del stack[start:]

    def _dict(self) -> None:
        self._stack.insert(start := self._marks.pop(), {})
        self._set_items(start + 1)

    def _add_items(self) -> None:
        values = self._pop()
        set.update(self._stack[-1], map(_check_key, values))


_OPCODES: dict[bytes, Callable[[Unpickler], object]] = {
    pickle.PROTO: lambda self: self._take(1),
    pickle.FRAME: lambda self: self._take(8),
    pickle.READONLY_BUFFER: lambda self: None,
    pickle.POP: lambda self: self._marks.pop() if self._marks[-1:] == [len(self._stack)] else self._pop(1),
    pickle.POP_MARK: Unpickler._pop,
    pickle.DUP: lambda self: self._push(self._stack[-1]),
    pickle.GET: lambda self: self._get(int(self._line())),
    pickle.LIST: lambda self: self._push(self._pop()),
    pickle.DICT: Unpickler._dict,
    pickle.FROZENSET: lambda self: self._push(frozenset(map(_check_key, self._pop()))),
    pickle.APPEND: lambda self: self._append(self._pop(1)),
    pickle.APPENDS: lambda self: self._append(self._pop()),
    pickle.SETITEM: lambda self: self._set_items(len(self._stack) - 2),
    pickle.ADDITEMS: Unpickler._add_items,
    pickle.GLOBAL: lambda self: self._push(self._named_global()),
    pickle.STACK_GLOBAL: lambda self: self._push(self._global(*self._pop(2))),
    pickle.NEWOBJ_EX: Unpickler._new_with_keywords,
    pickle.INST: lambda self: self._object(self._named_global(), tuple(self._pop())),
    pickle.OBJ: Unpickler._old_object,
    pickle.PERSID: lambda self: self._push(self._external(self._line().decode())),
}
_STEPS = {code[0]: step for code, step in _OPCODES.items()}


def loads(data: bytes, file: object) -> tuple[Any, list[Instance]]:
    """The tree of a plain pickle, and the objects in it."""
    unpickler = Unpickler(data)
    try:
        return unpickler.load(), unpickler.objects
    except EndedEarlyError:
        raise faults.TRUNCATED.error(f"its pickle is cut short at {len(data):,} bytes", file=file) from None
    except DamagedError as error:
        error.file = error.file or str(file)
        raise
