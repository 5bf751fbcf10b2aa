"""JAX's pytrees as nested dicts with text keys. A key may hold dots, so a path is a tuple."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ckpttool.adapter import Tensor, item

Tree = dict[str, Any]
Path = tuple[str, ...]


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Empty states, which are None or an empty dict, have none."""
    if isinstance(node, dict):
        for key, child in node.items():
            yield from leaves(child, (*path, key))
    elif node is not None:
        yield path, node


def unboxed(tree: Tree) -> Tree:
    """NNX's variables, and linen's partitioned ones, are stored as `{"value": array}`."""

    def visit(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        return node["value"] if node.keys() == {"value"} and not isinstance(node["value"], dict) else unboxed(node)

    return {key: visit(node) for key, node in tree.items()}


def number(node: Any) -> int | float | None:
    value = item(node) if isinstance(node, Tensor) and not node.ndim else node
    return value if type(value) in (int, float) else None


def count(node: Any) -> int | None:
    value = number(node)
    return value if isinstance(value, int) else None


def shared_length(first: Path, second: Path) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
