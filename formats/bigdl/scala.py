"""What the objects of a BigDL Java stream mean: Scala's collections, tensors, tables and modules."""

from __future__ import annotations

import re
from typing import Any, TypeGuard

from ckpttool.adapter import Tensor, View, expect, faults

from .java import JavaObject, Numbers
from .modules import STATISTICS, ArrayView, Module, array_view, assign_names

_PARAMETER = re.compile(r"weights?|bias|(depth|point)Weight")
_GRADIENT = re.compile(r"(grad|depthGrad|pointGrad)(Weights?|Bias)")
_CLONES = ("cells", "dropouts", "subModules")
"""A recurrent container's copies of its cell, one for each time step."""
_BOOKKEEPING = re.compile(r"id|train|name|namePostfix|line|engineType|ev\d?|.*(Time|DimMask|Cache|Key|Method|\$.*)")


def is_module(value: object) -> bool:
    return isinstance(value, JavaObject) and value.is_a(".abstractnn.AbstractModule")


def is_tensor(value: object) -> bool:
    return isinstance(value, JavaObject) and value.simple_name == "DenseTensor"


def is_table(value: object) -> TypeGuard[JavaObject]:
    return isinstance(value, JavaObject) and value.is_a(".utils.Table")


def unbox(value: Any) -> Any:
    """A number, or None, out of Java's boxes and Scala's `Option`."""
    for _ in range(2):
        if isinstance(value, JavaObject) and value.kind.name.startswith(("java.lang.", "scala.Some", "scala.None")):
            value = value.fields.get("value", value.fields.get("x"))
    return value


def entries(table: JavaObject) -> dict[Any, Any]:
    """A `Table`'s values by key."""
    items = expect(table.fields["state"], JavaObject, "a table's entries").written[1:]
    if len(items) % 2:
        raise faults.MALFORMED.error("a table has a key with no value")
    return dict(zip(items[::2], items[1::2], strict=True))


def _items(value: Any) -> list[Any]:
    """The items of an array or `ArrayBuffer`. Any other value becomes a list of one."""
    if isinstance(value, JavaObject) and isinstance(value.fields.get("array"), list):
        return list(value.fields["array"][: value.fields.get("size0")])
    return value if isinstance(value, list) else [value]


def array_of(tensor: JavaObject) -> Any:
    storage = tensor.fields["_storage"]
    return storage and storage.fields["values"]


def tensor_of(tensor: JavaObject, name: str) -> ArrayView | None:
    """None for a cleared tensor."""
    rank, array = tensor.fields["nDimension"], array_of(tensor)
    if not rank and not (isinstance(array, Tensor) and array.numel == 1 and tensor.fields["_size"]):
        return None
    if not isinstance(array, Tensor):
        raise faults.MALFORMED.error("it has a shape, but no array of floats", tensor=name)
    sizes, strides = (tensor.fields[key].values()[:rank] for key in ("_size", "_stride"))
    if len(sizes) != rank:
        raise faults.MALFORMED.error(f"it has {rank} axes, but {len(sizes)} sizes", tensor=name)
    return array_view(array, tensor.fields["_storageOffset"], sizes, strides, name)


def settings_of(found: JavaObject) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, boxed in found.fields.items():
        value = unbox(boxed)
        if _BOOKKEEPING.fullmatch(key):
            continue
        if isinstance(value, int | float | str):
            settings[key] = value
        elif isinstance(value, Numbers) and value.letter == "I" and value.data.numel <= 64:
            settings[key] = list(value.values())
        elif isinstance(value, JavaObject) and re.search("^(dataF|f)ormat$|Regularizer$|ctivation$|Params$", key):
            settings[key] = value.simple_name.rstrip("$").removeprefix("DataFormat$")
    return settings


def read_model(root: JavaObject) -> tuple[Module, list[View]]:
    """The modules, and the arrays that hold nothing but the gradients of the last update."""
    modules = {root: _module(root)}
    pending, gradients = [root], {}
    while pending:
        found = pending.pop()
        for child in _children(found):
            if child not in modules:
                modules[child] = _module(child)
                pending.append(child)
            modules[found].children.append(modules[child])
        for key in filter(_GRADIENT.fullmatch, found.fields):
            arrays = [array_of(tensor) for tensor in filter(is_tensor, _items(found.fields[key]))]
            gradients.update({array.offset: array for array in arrays if isinstance(array, View) and array.numel})
    for module in modules.values():
        if module.kind == "LayerNormalization":
            # Its parameters are in a private graph, whereas a protobuf model lists them as its own.
            module.tensors = {role: tensor for inner in module.walk() for role, tensor in inner.tensors.items()}
            module.children = []
    assign_names(modules[root])
    in_use = {tensor.array.offset for tensor in modules[root].all_tensors().values()}
    return modules[root], [array for offset, array in gradients.items() if offset not in in_use]


def _children(found: JavaObject) -> list[JavaObject]:
    """A container's members, with repeats, followed by the modules in its other fields."""
    if found.simple_name == "SpatialSeparableConvolution":
        return []  # Its two inner convolutions hold only working copies of its weights.
    members = list(filter(is_module, _items(found.fields.get("modules"))))
    keys = [key for key in ("preTopology", "layer", "cell", "cmul", *found.fields) if key not in _CLONES]
    others = dict.fromkeys(item for key in keys for item in _items(found.fields.get(key)) if is_module(item))
    for member in members:
        others.pop(member, None)
    return [*members, *others]


def _module(found: JavaObject) -> Module:
    name, postfix = found.fields["name"], found.fields["namePostfix"]
    module = Module(found.simple_name, name and str(name), str(postfix), settings_of(found))
    # Java sorts fields by name, but BigDL's flat vector has weights before biases.
    roles = sorted(filter(_PARAMETER.fullmatch, found.fields), key=lambda role: role.lower().endswith("bias"))
    for role in (*roles, *STATISTICS):
        for number, tensor in enumerate(filter(is_tensor, _items(found.fields.get(role)))):
            key = role if is_tensor(found.fields[role]) else f"{role}{number}"
            if view := tensor_of(tensor, f"{name or module.kind + postfix}.{key}"):
                module.tensors[key] = view
    return module
