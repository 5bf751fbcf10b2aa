"""Nested state dicts and the flat keys that DCP stores them under."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool.adapter import DType, RefusedError, Tensor, faults, limits

from .index import Path


class Piece(NamedTuple):
    """A chunk of a tensor, and the rank whose file holds it."""

    rank: int
    offsets: Sequence[int]
    tensor: Tensor


class Sharded(NamedTuple):
    """A tensor to be written as pieces that tile it."""

    dtype: DType
    shape: Sequence[int]
    pieces: Iterable[Piece]


def flatten(tree: Mapping[Any, Any], *, with_empty: bool = False) -> tuple[dict[str, Any], dict[str, Path]]:
    """The entries and their paths. As in `dcp.save`, dicts are entered, and lists that hold tensors or dicts.

    An empty dict therefore leaves no entry, unless `with_empty`.
    """
    entries, paths = dict[str, Any](), dict[str, Path]()
    for path, value in _leaves(tree, ()):
        if isinstance(value, Mapping) and not (with_empty and path):
            continue
        key = ".".join(map(str, path))
        if key in entries:
            raise RefusedError(f"{paths[key]} and {path} would both be stored as {key}", remedy="Rename one of them.")
        entries[key], paths[key] = value, path
    return entries, paths


def _is_nested_list(node: object, depth: int) -> bool:
    limits.check(depth, limits.NESTING, "the depth of nesting")
    return isinstance(node, list) and any(
        isinstance(child, Tensor | Sharded | Mapping) or _is_nested_list(child, depth + 1) for child in node
    )


def _leaves(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if _is_nested_list(node, len(path)):
        for index, child in enumerate(node):
            yield from _leaves(child, (*path, index))
    elif isinstance(node, Mapping) and node:
        for key, child in node.items():
            yield from _leaves(child, (*path, str(key)))
    else:
        yield path, node


class _Branch(dict[Any, Any]):
    """A container built from paths, as opposed to a dict that was stored as one value."""


def unflatten(entries: Mapping[str, Any], paths: Mapping[str, Path]) -> dict[str, Any]:
    """The inverse of `flatten`. A key with no path is at the top."""
    root = _Branch()
    for key, value in entries.items():
        *above, last = paths.get(key) or (key,)
        limits.check(len(above), limits.NESTING, "the depth of nesting")
        node = root
        for part in above:
            node = node.setdefault(part, _Branch()) if isinstance(node, _Branch) else node
        if not isinstance(node, _Branch) or last in node:
            raise faults.MALFORMED.error("the index gives it the same place as another entry", tensor=key)
        node[last] = value

    def to_containers(node: Any) -> Any:
        if not isinstance(node, _Branch):
            return node
        if all(type(part) is int and 0 <= part < len(node) + len(entries) for part in node):
            # An empty dict in a list leaves no key.
            return [to_containers(node.get(index, {})) for index in range(max(node) + 1)]
        return {part: to_containers(child) for part, child in node.items()}

    return {part: to_containers(child) for part, child in root.items()}
