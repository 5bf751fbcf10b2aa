"""The named tensors of a state dict, a pickled module or a TorchScript module."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.adapter import Checkpoint, Instance, Packed, Tensor, UnsupportedError, expect, faults, limits

from ..codecs.pickles.numpy_values import numpy_tensor
from ..codecs.pickles.safety import FROM_TYPE
from .packed import to_dense
from .tensors import unwrap_parameter, utility

_PACKED = (utility("_rebuild_sparse_tensor"), utility("_rebuild_qtensor"))
_WITHOUT_DATA = utility("_rebuild_meta_tensor_no_storage")
_MODULE = {"_parameters": dict, "_modules": dict, "_buffers?": dict, "_non_persistent_buffers_set?": set}
_UNREADABLE = (FROM_TYPE, utility("_rebuild_wrapper_subclass"), utility("_rebuild_nested_tensor"))


def is_tensor(node: object) -> bool:
    node = unwrap_parameter(node)
    return isinstance(node, Tensor) or (
        isinstance(node, Instance) and node.maker in (*_PACKED, _WITHOUT_DATA, *_UNREADABLE)
    )


def is_module(node: object) -> bool:
    if not (isinstance(node, Instance) and isinstance(node.state, dict)):
        return False
    return node.class_name.startswith("__torch__") or {"_parameters", "_modules"} <= node.state.keys()


def named_tensors(node: Any) -> dict[str, Any]:
    """What `state_dict()` of a module would list, or the tensors of a dict. Values are tensors or their stand-ins."""
    if is_module(node):
        visited = iter(range(limits.TREE_NODES // 50))
        return dict(_module_tensors(node, "", (), visited))
    found: dict[str, Any] = {}
    for key, value in expect(node, dict, "a state dict").items():
        if is_tensor(value) or ((array := numpy_tensor(value)) is not None and array.ndim):
            found[f"{key}#{len(found)}" if str(key) in found else str(key)] = unwrap_parameter(value)
        elif isinstance(value, tuple) and str(key).endswith("_packed_params"):
            found |= {f"{key}.{index}": unwrap_parameter(part) for index, part in enumerate(value) if is_tensor(part)}
    return found


def _module_tensors(
    module: Instance, prefix: str, above: tuple[Instance, ...], budget: Iterator[int]
) -> Iterator[tuple[str, Any]]:
    limits.check(len(above), limits.NESTING, "the depth of modules")
    if next(budget, None) is None:
        raise faults.OVER_LIMIT.error("it has over a million modules")
    state = module.state
    if "_parameters" in state:
        expect(state, _MODULE, f"the module {prefix[:-1]}".strip())
        skipped = state.get("_non_persistent_buffers_set") or ()
        buffers = {name: buffer for name, buffer in (state.get("_buffers") or {}).items() if name not in skipped}
        state = {**state["_parameters"], **buffers, **state["_modules"]}
    for name, value in state.items():
        if is_tensor(value):
            yield f"{prefix}{name}", unwrap_parameter(value)
        elif is_module(value) and value not in above:
            yield from _module_tensors(value, f"{prefix}{name}.", (*above, module), budget)


def add_weights(checkpoint: Checkpoint, named: Mapping[str, Any], file: object) -> None:
    """Add the result of `named_tensors`. A tensor that comes again is a tie."""
    owners: dict[int, str] = {}
    for name, node in named.items():
        if id(node) in owners:
            checkpoint.ties[name] = owners[id(node)]
            continue
        owners[id(node)] = name
        if isinstance(plain := numpy_tensor(node) or node, Tensor):
            checkpoint.weights[name] = plain
        elif dense := to_dense(node):
            checkpoint.packed[name] = Packed(dense[0], node)
            checkpoint.weights[name] = dense[1]
        elif node.maker == _WITHOUT_DATA:
            remedy = "Save the model again after its weights are loaded."
            raise faults.MALFORMED.error(
                "it was saved from the meta device, with no data", file=file, tensor=name, remedy=remedy
            )
        else:
            kind = node.args[1] if node.maker == FROM_TYPE else node.maker
            remedy = "If it is a shard, open the folder with every rank's file. Otherwise save it as a plain tensor."
            raise UnsupportedError(f"it is a {kind}, not a plain tensor", file=file, tensor=name, remedy=remedy)
