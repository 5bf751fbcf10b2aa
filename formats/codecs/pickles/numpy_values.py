"""numpy's pickled arrays and scalars as tensors, and any stored number as a Python one."""

from __future__ import annotations

from typing import Any

from ckpttool.adapter import Instance, MemorySource, Tensor, check_shape, dtypes, item, stored

_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}


def numpy_tensor(node: object) -> Tensor | None:
    """The tensor that a pickled numeric array or scalar holds."""
    if not (isinstance(node, Instance) and node.class_name.startswith("numpy.")):
        return None
    match node.maker.name, node.args, node.state:
        case "scalar", (kind, data), _:
            shape, column_major = (), False
        case "_reconstruct", _, (_, shape, kind, column_major, data):
            pass
        case "_frombuffer", (data, kind, shape, order), _:
            column_major = order == "F"
        case _:
            return None
    if not (isinstance(kind, Instance) and isinstance(data, bytes | bytearray | str)):
        return None
    code = kind.args[0]
    dtype = dtypes.BY_NAME.get(
        "bool" if code == "b1" else f"{_KINDS[code[0]]}{8 * int(code[1:])}" if code[0] in _KINDS else ""
    )
    if dtype is None:
        return None
    source = MemorySource(data.encode() if isinstance(data, str) else bytes(data))
    lengths = check_shape(shape, "an array")
    tensor = stored(source, 0, dtype, lengths[::-1] if column_major else lengths, big_endian=kind.state[1] == ">")
    return tensor.transposed() if column_major else tensor


def number(node: object) -> Any:
    """A Python, numpy or one-element torch number as an int or float; None for anything else."""
    tensor = node if isinstance(node, Tensor) else numpy_tensor(node)
    if tensor is not None:
        node = item(tensor) if tensor.numel == 1 else None
    return node if isinstance(node, int | float) and not isinstance(node, bool) else None


def count(node: object) -> int | None:
    """A stored number, if it is a whole one."""
    value = number(node)
    return int(value) if isinstance(value, int) or (value is not None and value.is_integer()) else None
