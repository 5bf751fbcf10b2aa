"""torch's functions for rebuilding tensors, as descriptions of bytes; and the calls that write tensors back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

from ckpttool.adapter import (
    DType,
    Global,
    Instance,
    Operation,
    Ordered,
    Reader,
    Tensor,
    UnsupportedError,
    View,
    cast,
    check_shape,
    dtypes,
    faults,
    limits,
    map_elements,
    row_major,
    zeros,
)

from ..codecs.pickles.numpy_values import numpy_tensor
from ..codecs.pickles.safety import FROM_TYPE

Shape = tuple[int, ...]
_STORAGE_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_OTHER_STORAGES = {
    "Untyped": "uint8",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
_STORAGE_OF = {dtype: Global("torch", f"{kind}Storage") for kind, dtype in _STORAGE_DTYPES.items()}
_PLAIN_TYPES = (
    Global("torch", "Tensor"),
    Global("torch.nn.parameter", "Parameter"),
    Global("torch.nn.parameter", "Buffer"),
)
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")


def utility(name: str) -> Global:
    return Global("torch._utils", name)


@lru_cache(maxsize=64)
def storage_dtype(kind: Global) -> DType:
    name = kind.name.removesuffix("Storage")
    if name not in _STORAGE_DTYPES and name not in _OTHER_STORAGES:
        raise UnsupportedError(f"the storage type {kind} is unknown")
    return dtypes.BY_NAME[_STORAGE_DTYPES.get(name) or _OTHER_STORAGES[name]]


class _FlipSigns(Operation):
    """Conjugation and negation only flip sign bits."""

    def __init__(self, conjugate: bool, negate: bool) -> None:
        self.conjugate, self.negate = conjugate, negate

    def apply(self, inputs: Sequence[Tensor], out: Any, reader: Reader) -> None:
        dtype, bits = inputs[0].dtype, inputs[0].bits(reader)
        octets = bits.reshape(-1).view("u1").reshape(-1, dtype.itemsize)
        if dtype.kind == "complex":
            octets[:, dtype.itemsize // 2 - 1] ^= 0x80 * self.negate
            octets[:, -1] ^= 0x80 * (self.negate != self.conjugate)
        elif dtype.is_float:
            octets[:, -1] ^= 0x80 * self.negate
        elif self.negate:
            bits = -bits
        out[...] = bits


def _first(tensor: Any, *_: Any) -> Any:
    return tensor


@lru_cache(maxsize=1 << 10)
def _geometry(shape: Shape, steps: Shape, itemsize: int) -> tuple[Shape, Shape, Shape, int, int]:
    """The shape and steps, then in bytes the strides, extent and size. Tensors repeat a few, so each is held once."""
    strides = tuple(step * itemsize * (length > 1) for step, length in zip(steps, shape, strict=True))
    extent = itemsize + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return shape, steps, strides, extent, prod(shape) * itemsize


class Rebuilder:
    """Equal views of one storage become the same `Tensor` object, so ties can be found by identity."""

    def __init__(self, keep_parameters: bool) -> None:
        self._views: dict[tuple[Any, ...], Tensor] = {}
        self._keep_parameters = keep_parameters

    @property
    def makers(self) -> dict[Global, Callable[..., Any]]:
        """Not stored: its methods would keep this object, and all storages, until the cycle collector runs."""
        return {
            utility("_rebuild_tensor"): self.view,
            utility("_rebuild_tensor_v2"): self._view_v2,
            utility("_rebuild_tensor_v3"): lambda *args: self.view(*args[:4], *args[6:8]),
            utility("_rebuild_device_tensor_from_cpu_tensor"): _first,
            utility("_rebuild_device_tensor_from_numpy"): self._from_numpy,
            FROM_TYPE: self._from_type,
            **({} if self._keep_parameters else dict.fromkeys(map(utility, _PARAMETERS), _first)),
        }

    def view(
        self, storage: Instance, offset: int, size: Any, stride: Any, kind: Any = None, metadata: Any = None
    ) -> Tensor:
        whole = storage.args[0]
        if storage.how != "external" or not isinstance(whole, View):
            raise TypeError("a tensor has no storage")
        if kind is not None and kind.name not in dtypes.BY_NAME:
            raise UnsupportedError(f"the dtype {kind} is unknown", file=whole.source)
        dtype = whole.dtype if kind is None else dtypes.BY_NAME[kind.name]
        shape, steps = check_shape(size, "a tensor"), check_shape((offset, *stride), "a tensor")[1:]
        if 0 in shape:
            return zeros(dtype, shape)
        flips = (bool(metadata.get("conj")), bool(metadata.get("neg"))) if metadata else (False, False)
        shape, steps, strides, extent, nbytes = _geometry(shape, steps, dtype.itemsize)
        key = (storage, offset, shape, steps, dtype.name, flips)
        if (view := self._views.get(key)) is None:
            if (needed := offset * dtype.itemsize + extent) > whole.nbytes:
                message = (
                    f"a tensor of shape {list(shape)} needs {needed:,} bytes, but its storage has {whole.nbytes:,}"
                )
                raise faults.MALFORMED.error(message, file=whole.source)
            if nbytes > extent:
                limits.check_expansion(nbytes, extent, f"a tensor of shape {list(shape)}", whole.source)
            view = View(whole.source, whole.offset + offset * dtype.itemsize, dtype, shape, strides, whole.big_endian)
            view = self._views[key] = map_elements(_FlipSigns(*flips), [view], dtype) if True in flips else view
        return view

    def _view_v2(self, storage: Instance, offset: int, size: Any, stride: Any, *rest: Any) -> Tensor:
        return self.view(storage, offset, size, stride, None, *rest[2:3])

    def _from_numpy(self, array: Any, kind: Global, *_: Any) -> Tensor:
        tensor = numpy_tensor(array)
        if tensor is None:
            raise TypeError("a device tensor holds no array")
        return cast(tensor, dtypes.BY_NAME[kind.name], "a device tensor")

    def _from_type(self, function: Any, kind: Any, args: Any, state: Any) -> Any:
        known = isinstance(function, Global) and function != FROM_TYPE and function in self.makers
        if known and (kind in _PLAIN_TYPES or not state):
            return self.makers[function](*args)
        return Instance(FROM_TYPE, (function, kind, args, state))


def unwrap_parameter(node: Any) -> Any:
    """The tensor in a pickled `Parameter`; anything else as it is."""
    is_parameter = isinstance(node, Instance) and node.maker in map(utility, _PARAMETERS)
    return node.args[0] if is_parameter and node.args else node


def storage_kind(dtype: DType) -> Global:
    return _STORAGE_OF.get(dtype.name) or Global("torch.storage", "UntypedStorage")


def tensor_call(dtype: DType, shape: Shape, storage: Instance) -> Instance:
    """The call that rebuilds a tensor which fills `storage`."""
    args = (storage, 0, shape, row_major(shape), False, Ordered())
    if dtype.name in _STORAGE_OF:
        return Instance(utility("_rebuild_tensor_v2"), args)
    return Instance(utility("_rebuild_tensor_v3"), (*args, Global("torch", dtype.name)))
