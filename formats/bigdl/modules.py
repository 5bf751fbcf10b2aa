"""A BigDL model as a tree of modules, whichever encoding it came from."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpttool.adapter import Tensor, UnsupportedError, View, check_shape, expect, faults, stored

STATISTICS = ("runningMean", "runningVar")


class ArrayView(NamedTuple):
    """A tensor, the array that it is a view of, and its 0-based offset there."""

    tensor: View
    array: View
    offset: int

    @property
    def place(self) -> tuple[Any, ...]:
        return self.tensor.offset, self.tensor.shape, self.tensor.strides


def array_view(array: Tensor, offset: int, sizes: Sequence[int], strides: Sequence[int], name: str) -> ArrayView | None:
    """The view, checked against its array. None if it has no elements."""
    shape = check_shape(sizes, name)
    expect(strides, (int,) * len(shape), f"the strides of {name}")
    if 0 in shape:
        return None
    reach = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if not isinstance(array, View) or offset < 0 or reach > array.numel:
        message = f"it takes elements {offset:,} to {reach:,} of an array that has {array.numel:,}"
        raise faults.MALFORMED.error(message, tensor=name)
    start = array.offset + offset * array.dtype.itemsize
    tensor = stored(array.source, start, array.dtype, shape, strides, big_endian=array.big_endian, name=name)
    assert isinstance(tensor, View)
    return ArrayView(tensor, array, offset)


def require_supported_class(class_name: str) -> None:
    if re.search(r"\.(mkldnn\.|quantized\.|tensor\.(Quantized|Dnn))", class_name):
        raise UnsupportedError(
            f"it holds a {class_name}; quantized and MKL-DNN models keep their tensors in private forms",
            remedy="Save the original model instead.",
        )


@dataclass(eq=False, repr=False)
class Module:
    kind: str
    """The simple name of its class."""
    given_name: str | None
    postfix: str
    settings: dict[str, Any] = field(default_factory=dict)
    """Numbers, text and lists of sizes by field name. Any other object is given by its class name."""
    tensors: dict[str, ArrayView] = field(default_factory=dict)
    children: list[Module] = field(default_factory=list)
    name: str = ""
    """BigDL's name for it, with a number added where several modules share one."""

    def walk(self) -> Iterator[Module]:
        """Each module once, parents first, which is the order of BigDL's flat parameter vector."""
        pending, seen = [self], set()
        while pending:
            if (module := pending.pop()) not in seen:
                seen.add(module)
                yield module
                pending += reversed(module.children)

    def all_tensors(self) -> dict[str, ArrayView]:
        return {f"{module.name}.{role}": found for module in self.walk() for role, found in module.tensors.items()}

    def ties(self) -> dict[str, str]:
        """Alias to owner, for tensors that are the same view."""
        owners: dict[Any, str] = {}
        pairs = ((name, owners.setdefault(found.place, name)) for name, found in self.all_tensors().items())
        return {name: owner for name, owner in pairs if name != owner}

    def parameters(self) -> dict[str, ArrayView]:
        return {name: found for name, found in self.all_tensors().items() if not name.endswith(STATISTICS)}

    def as_tree(self) -> list[dict[str, Any]]:
        """The modules as a flat list of plain data, with shapes in place of tensors and children by index."""
        index = {module: number for number, module in enumerate(self.walk())}
        return [
            {
                "kind": module.kind,
                "name": module.name,
                "named": module.given_name is not None,
                "settings": module.settings,
                "shapes": {role: list(found.tensor.shape) for role, found in module.tensors.items()},
                "children": [index[child] for child in module.children],
            }
            for module in index
        ]


def assign_names(root: Module) -> None:
    modules = sorted(root.walk(), key=lambda module: not module.tensors)
    wanted = [module.given_name or module.kind + module.postfix for module in modules]
    taken, uses = set(wanted), dict.fromkeys(wanted, 0)
    for module, name in zip(modules, wanted, strict=True):
        uses[name] += 1
        while uses[name] > 1 and f"{name}_{uses[name]}" in taken:
            uses[name] += 1
        module.name = name if uses[name] == 1 else f"{name}_{uses[name]}"
        taken.add(module.name)
