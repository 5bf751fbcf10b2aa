"""ggml's tensor types. A quantized row is a series of blocks, each with its own scales."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpttool.adapter import (
    Box,
    Kernel,
    Reader,
    Source,
    Tensor,
    UnsupportedError,
    computed,
    dtypes,
    faults,
    floats,
    stored,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

PLAIN = {0: "float32", 1: "float16", 30: "bfloat16", 28: "float64", 24: "int8", 25: "int16", 26: "int32", 27: "int64"}
Q8_0, Q8_0_VALUES, _Q8_0_BYTES = 8, 32, 34
_PRECISE = ("ffn_gate_inp.weight", "position_embd.weight", "ssm_conv1d.weight", "token_types.weight")


def stays_float32(name: str, shape: Sequence[int]) -> bool:
    """llama.cpp takes vectors, routers and a few other tensors in no other type."""
    return len(shape) < 2 or not name.endswith(".weight") or name.endswith(_PRECISE)


class Stored(NamedTuple):
    kind: int
    shape: Sequence[int]
    data: Tensor
    """The values, or for a quantized type a row of bytes for each row of values."""

    @classmethod
    def plain(cls, tensor: Tensor) -> Stored:
        return cls(next(kind for kind, name in PLAIN.items() if name == tensor.dtype.name), tensor.shape, tensor)

    def values(self, name: str) -> Tensor:
        if self.kind in PLAIN:
            return self.data
        matrix = (self.data.shape[0], self.shape[-1])
        return computed(_Dequantize(self.kind), [self.data], dtypes.FLOAT32, matrix, name).reshape(*self.shape)


def describe(kind: int) -> tuple[str, int, int] | None:
    """A quantized type's name, and the values and bytes in one of its blocks."""
    from gguf import GGML_QUANT_SIZES

    return next(((each.name, *sizes) for each, sizes in GGML_QUANT_SIZES.items() if each == kind), None)


def stored_at(source: Source, offset: int, kind: int, shape: Sequence[int], name: str) -> Stored:
    if kind in PLAIN:
        return Stored(kind, shape, stored(source, offset, dtypes.parse(PLAIN[kind]), shape, name=name))
    from gguf import quants

    if (found := describe(kind)) is None or not hasattr(quants, found[0]):
        remedy = "Upgrade the gguf package, or rewrite the file with `llama-quantize --allow-requantize IN OUT F16`."
        what = found[0] if found else kind
        raise UnsupportedError(f"its ggml type {what} cannot be decoded", file=source, tensor=name, remedy=remedy)
    title, values, size = found
    if not shape or shape[-1] % values:
        message = f"rows of shape {list(shape)} do not divide into {title}'s blocks of {values}"
        raise faults.MALFORMED.error(message, file=source, tensor=name)
    rows = (prod(shape[:-1]), shape[-1] // values * size)
    return Stored(kind, shape, stored(source, offset, dtypes.UINT8, rows, name=name))


def _whole_blocks(box: Box, width: int, other_width: int) -> Box:
    """The blocks that a box touches, in the columns of their other form."""
    blocks = box.blocks((1, width)).columns
    return Box(box.rows, slice(blocks.start * other_width, blocks.stop * other_width))


def _cropped(rows: NDArray[Any], box: Box, width: int) -> NDArray[Any]:
    start = box.columns.start % width
    return rows.reshape(box.shape[0], -1)[:, start : start + box.shape[1]]


class _Dequantize(Kernel):
    def __init__(self, kind: int) -> None:
        self.kind = kind
        _, self.values, self.size = describe(kind) or ("", 1, 1)

    def regions(self, box: Box) -> Sequence[Box | None]:
        return [_whole_blocks(box, self.values, self.size)]

    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        import numpy as np
        from gguf import GGMLQuantizationType, quants

        blocks = np.ascontiguousarray(inputs[0].peek(reader)).reshape(-1, self.size)
        # `quants.dequantize` would take 16 rows at a time.
        codec = getattr(quants, GGMLQuantizationType(self.kind).name)
        return _cropped(codec.dequantize_rows(blocks).astype(np.float32, copy=False), box, self.values)


class _QuantizeQ8(Kernel):
    """The bytes of llama.cpp's own quantizer, several times faster than the gguf package gives them."""

    def __init__(self, name: str) -> None:
        self.name = name

    def regions(self, box: Box) -> Sequence[Box | None]:
        return [_whole_blocks(box, _Q8_0_BYTES, Q8_0_VALUES)]

    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        import numpy as np

        values = np.ascontiguousarray(floats(inputs[0], reader)).reshape(-1, Q8_0_VALUES)
        # Magnitudes order as their bits do, NaN last. numpy reduces a short axis slowly, so this one is made long.
        bits = values.view(np.int32)
        largest = np.bitwise_and(bits.T, 0x7FFFFFFF, order="C").max(axis=0).view(np.float32)
        scales = largest / np.float32(127)
        inverses = np.float32(1) / scales
        inverses[~np.isfinite(inverses)] = 0
        blocks = np.empty(len(values), [("scale", "<f2"), ("codes", f"V{Q8_0_VALUES}")])
        blocks["scale"] = scales
        if not scales.max() < 65520:
            reader.losses.add(f"{self.name} has NaN, Inf or values that overflow q8_0")
        scaled = values * inverses[:, None]
        # Halves round away from zero: add the float just below 0.5, with the value's sign, and truncate.
        half = bits & np.int32(-1 << 31)
        half |= 0x3EFFFFFF
        scaled += half.view(np.float32)
        blocks["codes"] = scaled.astype(np.int8).view(f"V{Q8_0_VALUES}")[:, 0]
        return _cropped(blocks.view(np.uint8), box, _Q8_0_BYTES)


def quantize_q8_0(tensor: Tensor, name: str) -> Stored:
    matrix = tensor.reshape(-1, tensor.shape[-1])
    shape = (matrix.shape[0], matrix.shape[1] // Q8_0_VALUES * _Q8_0_BYTES)
    return Stored(Q8_0, tensor.shape, computed(_QuantizeQ8(name), [matrix], dtypes.UINT8, shape, name))
