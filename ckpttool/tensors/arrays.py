"""A caller's own torch or numpy tensors as lazy ones. They are not copied if they are contiguous and on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import UsageError
from . import dtypes
from .build import from_bytes
from .tensor import Tensor


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    import numpy as np

    if hasattr(value, "detach"):
        import torch

        is_plain = type(value.data) is torch.Tensor and value.layout == torch.strided
        if not is_plain or value.is_meta or value.is_quantized:
            message = "it is sharded, sparse, quantized or on the meta device, so it does not hold plain values"
            raise UsageError(message, tensor=name, remedy="Pass whole, dense tensors, or save it and pass the path.")
        flat = value.detach().cpu().resolve_conj().resolve_neg().flatten()
        flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
        return from_bytes(flat.view(torch.uint8).numpy().data, dtypes.parse(value.dtype), tuple(value.shape))
    if not isinstance(value, np.ndarray | np.generic):
        remedy = "Pass a flat dict of tensors, such as model.state_dict()."
        raise UsageError(
            f"expected a torch or numpy tensor, found a {type(value).__name__}", tensor=name, remedy=remedy
        )
    flat = np.ascontiguousarray(value, value.dtype.newbyteorder("<")).reshape(-1)
    return from_bytes(flat.view(np.uint8).data, dtypes.parse(value.dtype.name), value.shape)


def split_ties(values: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and each further name for the memory of one."""
    tensors: dict[str, Tensor] = {}
    ties: dict[str, str] = {}
    owners: dict[object, str] = {}
    for name, value in values.items():
        tensor = as_tensor(value, name)
        is_torch = hasattr(value, "data_ptr") and tensor.numel
        place = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride()) if is_torch else id(value)
        if (owner := owners.setdefault(place, name)) == name:
            tensors[name] = tensor
        else:
            ties[name] = owner
    return tensors, ties
