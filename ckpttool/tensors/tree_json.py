"""Trees as strict JSON and back, with nothing lost. docs/own-formats.md specifies the encoding."""

from __future__ import annotations

import json
import math
from binascii import a2b_base64, b2a_base64
from collections import Counter
from collections.abc import Callable
from typing import Any

from .. import faults, limits
from ..schema import expect
from .inert import Global, Instance, Ordered, Ref, Size, children, walk
from .tensor import Tensor

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": Size}
_SCALARS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": a2b_base64,
    "bytearray": lambda text: bytearray(a2b_base64(text)),
}
_OBJECT = {"how": str, **dict.fromkeys(("maker", "args", "state", "items", "entries"), object)}
_SEQUENCE_TAGS = {kind: tag for tag, kind in _SEQUENCES.items()}


def parse(text: Any, schema: Any = dict, file: object = None) -> Any:
    """The JSON that a file holds inside it, checked against a schema of `expect`."""
    try:
        document = json.loads(expect(text, str | bytes, "its JSON", file))
    except (ValueError, RecursionError) as error:
        raise faults.MALFORMED.error(f"the JSON in it is not valid: {error}", file=file) from None
    return expect(document, schema, file=file)


def encode(tree: object, key_of: Callable[[Tensor], str]) -> Any:
    """`key_of` stores a tensor elsewhere, and returns the key under which `decode` will ask for it."""
    uses = Counter(id(node) for _, node in walk(tree) if isinstance(node, dict | list | tuple | Instance) and node)
    numbers: dict[int, int] = {}

    def leaf(node: Any) -> Any:
        if isinstance(node, Tensor):
            return {"$": "tensor", "key": key_of(node)}
        if isinstance(node, float) and not math.isfinite(node):
            return {"$": "float", "value": repr(node)}
        if isinstance(node, complex):
            return {"$": "complex", "value": repr(node)}
        if isinstance(node, bytes | bytearray):
            return {"$": type(node).__name__, "value": b2a_base64(node, newline=False).decode()}
        if node is None or isinstance(node, str | int | float):
            return node
        raise TypeError(f"a {type(node).__name__} cannot be stored")

    def visit(node: Any) -> Any:
        if isinstance(node, Global | Ref):
            return {"$": type(node).__name__.lower(), "items": [visit(value) for value in node]}
        if not isinstance(node, dict | list | tuple | set | frozenset | Instance):
            return leaf(node)
        if id(node) in numbers:
            return {"$": "same", "id": numbers[id(node)]}
        shared = {"id": numbers.setdefault(id(node), len(numbers))} if uses[id(node)] > 1 else {}
        if isinstance(node, Instance):
            fields = {field: visit(value) for field, value in children(node)}
            return {"$": "object", **shared, "how": node.how, **fields}
        if isinstance(node, dict):
            if not shared and type(node) is dict and all(type(key) is str and key != "$" for key in node):
                return {key: visit(value) for key, value in node.items()}
            pairs = [[visit(key), visit(value)] for key, value in node.items()]
            if isinstance(node, Ordered):
                return {"$": "ordered", **shared, "items": pairs, "state": visit(node.state)}
            return {"$": "dict", **shared, "items": pairs}
        items = [visit(value) for value in (sorted(node, key=repr) if isinstance(node, set | frozenset) else node)]
        tag = _SEQUENCE_TAGS.get(type(node), "list")
        return items if tag == "list" and not shared else {"$": tag, **shared, "items": items}

    return visit(tree)


def decode(document: Any, tensor_of: Callable[[str], Tensor]) -> Any:
    shared: dict[int, Any] = {}

    def known(node: dict[str, Any], value: Any) -> Any:
        if "id" in node:
            shared[expect(node["id"], int, "an id")] = value
        return value

    def visit(node: Any, depth: int) -> Any:
        depth = limits.check(depth + 1, limits.NESTING, "the depth of nesting")
        match node:
            case list():
                return [visit(value, depth) for value in node]
            case {"$": "same", "id": int(number)} if number in shared:
                return shared[number]
            case {"$": "tensor", "key": str(key)}:
                return tensor_of(key)
            case {"$": str(tag), "value": str(text)} if tag in _SCALARS:
                return _scalar(tag, text)
            case {"$": "global", "items": [str(module), str(name)]}:
                return Global(module, name)
            case {"$": "ref", "items": [str(kind), key]}:
                return Ref(kind, visit(key, depth))
            case {"$": "object"}:
                instance = known(node, Instance(None, how=expect(node, _OBJECT, "an object")["how"]))
                for field, _ in children(instance):
                    setattr(instance, field, visit(node[field], depth))
                return instance
            case {"$": "dict" | "ordered" as tag, "items": items}:
                mapping = known(node, {} if tag == "dict" else Ordered())
                for key, value in expect(items, [(object, object)], "a dict's items"):
                    mapping.update([(_hashable(visit(key, depth)), visit(value, depth))])
                if tag == "ordered":
                    mapping.state = visit(node.get("state"), depth)
                return mapping
            case {"$": "list", "items": list(items)}:
                values = known(node, [])
                values.extend([visit(value, depth) for value in items])
                return values
            case {"$": str(tag), "items": list(items)} if tag in _SEQUENCES:
                values = [visit(value, depth) for value in items]
                return known(node, _SEQUENCES[tag](map(_hashable, values) if "set" in tag else values))
            case {"$": _}:
                raise faults.MALFORMED.error(f"its description has an entry that means nothing: {node!r:.80}")
            case dict():
                return {key: visit(value, depth) for key, value in node.items()}
        return node

    return visit(document, 0)


def _scalar(tag: str, text: str) -> Any:
    try:
        return _SCALARS[tag](text)
    except ValueError:
        raise faults.MALFORMED.error(f"its description has {text!r:.40} for a {tag}") from None


def _hashable(key: Any) -> Any:
    try:
        hash(key)
    except TypeError:
        raise faults.MALFORMED.error("its description has a list or a dict as a key") from None
    return key
