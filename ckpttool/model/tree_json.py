"""Trees as strict JSON and back, with nothing lost. docs/own-formats.md specifies the encoding."""

from __future__ import annotations

import math
from binascii import a2b_base64, b2a_base64
from collections import Counter
from collections.abc import Callable
from typing import Any

from .. import limits
from .inert import Global, Instance, Ordered, Ref, Size, children, walk
from .tensor import Tensor

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": Size}
_SEQUENCE_TAGS = {kind: tag for tag, kind in _SEQUENCES.items()}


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
            return {
                "$": "object",
                **shared,
                "how": node.how,
                **{field: visit(value) for field, value in children(node)},
            }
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
            shared[node["id"]] = value
        return value

    def visit(node: Any, depth: int) -> Any:
        depth = limits.check(depth + 1, limits.NESTING, "the depth of nesting")
        match node:
            case list():
                return [visit(value, depth) for value in node]
            case {"$": "same"}:
                return shared[node["id"]]
            case {"$": "tensor"}:
                return tensor_of(node["key"])
            case {"$": "float" | "complex" as tag}:
                return float(node["value"]) if tag == "float" else complex(node["value"])
            case {"$": "bytes" | "bytearray" as tag}:
                data = a2b_base64(node["value"])
                return data if tag == "bytes" else bytearray(data)
            case {"$": "global" | "ref" as tag}:
                return (Global if tag == "global" else Ref)(*visit(node["items"], depth))
            case {"$": "object"}:
                instance = known(node, Instance(None, how=node["how"]))
                for field, _ in children(instance):
                    setattr(instance, field, visit(node[field], depth))
                return instance
            case {"$": "dict" | "ordered" as tag}:
                mapping = known(node, {} if tag == "dict" else Ordered())
                mapping.update([(visit(key, depth), visit(value, depth)) for key, value in node["items"]])
                if tag == "ordered":
                    mapping.state = visit(node["state"], depth)
                return mapping
            case {"$": "list"}:
                values = known(node, [])
                values.extend([visit(value, depth) for value in node["items"]])
                return values
            case {"$": tag}:
                return known(node, _SEQUENCES[tag](visit(value, depth) for value in node["items"]))
            case dict():
                return {key: visit(value, depth) for key, value in node.items()}
        return node

    return visit(document, 0)
