"""Stored objects as data. Nothing that a file names is ever imported or called.

A *tree* is plain Python data (None, bool, numbers, str, bytes, list, tuple, set, dict), tensors, and these types.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from .. import limits

Path = tuple[Any, ...]


class Global(NamedTuple):
    """A class, function or constant, by name."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Ref(NamedTuple):
    """A placeholder in `Checkpoint.native`, filled from the checkpoint when that format is written again."""

    kind: str
    key: Any = None


class Size(tuple[int, ...]):
    """A `torch.Size`."""

    __slots__ = ()


class Ordered(dict[Any, Any]):
    """A `collections.OrderedDict`, with the attributes that it was pickled with."""

    state: Any = None


class Instance:
    """An object made by calling `maker` ("call") or allocating it ("new"), or kept outside a pickle ("external")."""

    __slots__ = ("_contents", "args", "how", "maker", "state")

    def __init__(
        self,
        maker: Any,
        args: tuple[Any, ...] = (),
        state: Any = None,
        how: Literal["call", "new", "external"] = "call",
    ) -> None:
        self.maker, self.args, self.state, self.how = maker, args, state, how
        # An index has millions of objects, and hardly any has items or entries.
        self._contents: tuple[list[Any], dict[Any, Any]] | None = None

    @property
    def items(self) -> list[Any]:
        """What was appended to it."""
        self._contents = self._contents or ([], {})
        return self._contents[0]

    @items.setter
    def items(self, items: list[Any]) -> None:
        self._contents = items, self.entries

    @property
    def entries(self) -> dict[Any, Any]:
        """What was set in it by key."""
        self._contents = self._contents or ([], {})
        return self._contents[1]

    @entries.setter
    def entries(self, entries: dict[Any, Any]) -> None:
        self._contents = self.items, entries

    @property
    def class_name(self) -> str:
        return str(self.maker) if isinstance(self.maker, Global) else "(a function that the pickle computes)"

    def __repr__(self) -> str:
        simple = [repr(arg)[:40] for arg in self.args[:4] if isinstance(arg, str | int | float)]
        return f"{self.class_name}({', '.join(simple) if len(simple) == len(self.args) else '...'})"


_SEQUENCES = (list, tuple, set, frozenset)
_CONTAINERS = (dict, *_SEQUENCES, Instance)
_FIELDS = ("maker", "args", "state", "items", "entries")


def children(node: object) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, dict):
        return iter(node.items())
    if isinstance(node, _SEQUENCES) and not isinstance(node, (Global, Ref)):
        return enumerate(node)
    return iter([(field, getattr(node, field)) for field in _FIELDS] if isinstance(node, Instance) else ())


def walk(tree: object) -> Iterator[tuple[Path, Any]]:
    """Every value with the keys that lead to it. A container that is met again is not entered again."""
    entered: set[int] = set()
    pending: list[tuple[Path, Any]] = [((), tree)]
    while pending:
        path, node = item = pending.pop()
        yield item
        is_new = isinstance(node, _CONTAINERS) and id(node) not in entered
        if is_new and (below := [((*path, key), child) for key, child in children(node)]):
            limits.check(len(path), limits.NESTING, "the depth of nesting")
            entered.add(id(node))
            pending += reversed(below)


def nodes_in(tree: object, kind: type) -> Iterator[Any]:
    """The values of one type that `walk` meets, in another order. Without their paths it is many times faster."""
    entered: set[int] = set()
    level, depth = [tree], 0
    while level:
        yield from (node for node in level if isinstance(node, kind))
        inner = {id(node): node for node in level if isinstance(node, _CONTAINERS) and id(node) not in entered}
        entered.update(inner)
        level = [child for node in inner.values() for _, child in children(node)]
        depth = limits.check(depth, limits.NESTING, "the depth of nesting") + 1 if level else 0


def map_tree(tree: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy in which each node is what `replace` returns for it. Nodes that it returns unchanged are entered.

    What was shared stays shared, and cycles stay cycles.
    """
    copies: dict[int, Any] = {}

    def copy(node: Any, depth: int) -> Any:
        if node is None or isinstance(node, str | int | float | bytes):
            return node
        if id(node) in copies:
            return copies[id(node)]
        limits.check(depth, limits.NESTING, "the depth of nesting")
        result = copies[id(node)] = replace(node)
        if result is not node:
            return result
        if isinstance(node, dict):
            result = copies[id(node)] = type(node)()
            for key, value in node.items():
                result[copy(key, depth + 1)] = copy(value, depth + 1)
            if isinstance(node, Ordered) and isinstance(result, Ordered):
                result.state = copy(node.state, depth + 1)
        elif isinstance(node, list):
            result = copies[id(node)] = []
            result.extend([copy(value, depth + 1) for value in node])
        elif type(node) in (tuple, set, frozenset):
            del copies[id(node)]
            values = [copy(value, depth + 1) for value in node]
            result = copies.setdefault(id(node), type(node)(values))
        elif isinstance(node, Instance):
            result = copies[id(node)] = Instance(None, how=node.how)
            for field, value in children(node):
                setattr(result, field, copy(value, depth + 1))
        return result

    try:
        return copy(tree, 0)
    finally:
        # `copy` refers to itself, and so would hold these until the cycle collector runs.
        copies.clear()
