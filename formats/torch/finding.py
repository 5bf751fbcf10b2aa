"""Finding the model among the tensors of a saved tree. Structure decides, and key names only break a draw."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckpttool.adapter import Ordered, Tensor, unknown_choice

from ..codecs.pickles.numpy_values import numpy_tensor
from .optimizers import is_optimizer, is_scheduler
from .state_dicts import is_module, named_tensors

Path = tuple[Any, ...]

_SEARCH_DEPTH = 12
_MODEL_KEY = re.compile(r"(model|module|net|network|student)?_?(state_?dict|state|weights|params)?")
_COPY_KEY = re.compile(r"(^|[^a-z])(ema|swa|shadow|teacher|avg|averaged?|best|target)([^a-z]|$)")
RNG_KEY = re.compile(r"rng|random|seed|generator_state")
_BOOKKEEPING_KEY = re.compile(
    r"callback|loop|loss|score|metric|acc|best|step|epoch|iter|lr|scaler|sched|optim|sampler|loader|n_averaged"
)


def containers(node: Any, path: Path = (), seen: set[int] | None = None) -> Iterator[tuple[Path, Any]]:
    """The dicts and modules of the tree, outside optimizers and schedulers."""
    seen = set() if seen is None else seen
    if id(node) in seen or len(path) > _SEARCH_DEPTH or not (isinstance(node, dict | list | tuple) or is_module(node)):
        return
    seen.add(id(node))
    if not isinstance(node, list | tuple):
        yield path, node
    if not (is_optimizer(node) or is_scheduler(node) or is_module(node)):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from containers(child, (*path, key), seen)


def dotted(path: Path) -> str:
    return ".".join(str(key) if isinstance(key, str | int | float) else "_" for key in path)


def is_bookkeeping(path: Path, tensor: Tensor) -> bool:
    """A generator's state, a counter or a score, as opposed to something that was learned or measured."""
    key = dotted(path).lower()
    if tensor.dtype.is_float and tensor.numel > 1:
        return False
    return bool(RNG_KEY.search(key) or _BOOKKEEPING_KEY.search(key))


class Network(NamedTuple):
    """A dict of tensors, or a module."""

    path: Path
    tensors: dict[str, Any]
    is_state_dict: bool
    shapes: Counter[tuple[int, ...]]
    size: int

    def resembles(self, other: Network) -> bool:
        return 2 * (self.shapes & other.shapes).total() >= min(self.shapes.total(), other.shapes.total())


def _networks(nodes: list[tuple[Path, Any]]) -> Iterator[Network]:
    for path, node in nodes:
        if is_optimizer(node) or is_scheduler(node) or not (named := named_tensors(node)):
            continue
        plain = {name: t for name, value in named.items() if isinstance(t := numpy_tensor(value) or value, Tensor)}
        has_metadata = not isinstance(node, dict) or (isinstance(node, Ordered) and node.state is not None)
        learned = [t for name, t in plain.items() if not is_bookkeeping((*path, name), t)]
        size = sum(t.numel if t.dtype.is_float else 1 for t in learned) + len(named) - len(plain)
        shapes = Counter(tensor.shape for tensor in plain.values())
        yield Network(path, named, has_metadata or any(name.endswith("weight") for name in named), shapes, size)


def find_model(nodes: list[tuple[Path, Any]], wanted: str | None) -> tuple[Path, list[Network]]:
    """The networks that make up the model, and the path that their names start from."""
    networks = list(_networks(nodes))

    def below(root: Path, among: list[Network]) -> list[Network]:
        return [network for network in among if network.path[: len(root)] == root]

    if wanted is not None:
        roots = {dotted(path): path for path, _ in nodes if below(path, networks)}
        if wanted not in roots:
            raise unknown_choice("model key", wanted, [*filter(None, roots)])
        return roots[wanted], below(roots[wanted], networks)
    non_copies = [network for network in networks if not _COPY_KEY.search(dotted(network.path).lower())]
    paths = {network.path for network in non_copies}
    originals = [
        n for n in networks if n.path in paths or not any(n.resembles(first) for first in non_copies if first.size)
    ]
    originals = [network for network in originals if network.size] or originals
    state_dicts = [network for network in originals if network.is_state_dict]
    largest = max((network.size for network in originals), default=0)
    candidates = state_dicts or [network for network in originals if 2 * network.size >= largest]
    called_model = [
        path
        for path, _ in nodes
        if path and _MODEL_KEY.fullmatch(dotted(path[-1:]).lower()) and below(path, candidates)
    ]
    outermost = [path for path in called_model if len(path) == min(map(len, called_model))]
    root = outermost[0] if len(outermost) == 1 else ()
    # If there are state dicts, loose tensors are not the model. Otherwise the model is nested plain dicts.
    chosen = below(
        root,
        state_dicts or (originals if root or len(candidates) > 1 or candidates[:1] == originals[:1] else candidates),
    )
    return (chosen[0].path if len(chosen) == 1 else root), chosen
