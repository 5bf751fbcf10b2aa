"""8-bit and 4-bit floats with scales: block FP8, FBGEMM's FP8 by rows, and GPT-OSS's MXFP4."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..tensors import dtypes
from ..tensors.computed import Box, Kernel, computed, floats, reduce_blocks
from ..tensors.source import Reader
from ..tensors.tensor import Tensor
from .codes import FLOAT4, LEVELS_OF_TYPE, scaled, unpack
from .scheme import Scheme, Stored, by_matrix

if TYPE_CHECKING:
    from numpy.typing import NDArray

FP8_BLOCK = (128, 128)
_E4M3, _LARGEST = dtypes.BY_NAME["float8_e4m3fn"], 448


class Fp8(Scheme):
    markers = dict.fromkeys(("weight_scale_inv", "weight_scale"), "weight") | {"proj_scale_inv": "proj"}

    def dequantize(self, stored: Stored) -> Tensor:
        own = stored.name.removeprefix(stored.stem)
        codes, scales = stored[own], stored.get(f"{own}_scale_inv") or stored[f"{own}_scale"]
        if not codes.dtype.name.startswith("float8"):
            raise ValueError(f"it has a scale, but is {codes.dtype} and no 8-bit float")

        def matrix(codes: Tensor, scales: Tensor) -> Tensor:
            # Despite its name, the scale multiplies. Blocks at the edge may be short, so shapes cannot give their size.
            if (block := self.settings.get("weight_block_size")) is None or not scales.ndim:
                block = codes.shape if scales.numel == 1 else (1, codes.shape[1])
                scales = scales.reshape(scales.numel, 1)
            return scaled(codes, LEVELS_OF_TYPE[codes.dtype.name], scales, tuple(block), stored.name)

        return by_matrix(matrix, codes, scales)


class Mxfp4(Scheme):
    markers = dict.fromkeys(("proj_blocks", "proj_scales"), "proj")

    def dequantize(self, stored: Stored) -> Tensor:
        def matrix(blocks: Tensor, scales: Tensor) -> Tensor:
            return scaled(unpack(blocks, 4, 2 * blocks.shape[1]), FLOAT4, scales, (1, 32), stored.name).transposed()

        blocks = stored["proj_blocks"]
        return by_matrix(matrix, blocks.reshape(*blocks.shape[:-2], -1), stored["proj_scales"])


def _multipliers(largest: NDArray[Any]) -> NDArray[Any]:
    """In transformers' order of operations, which decides the last bit."""
    import numpy as np

    return np.where(largest == 0, np.float32(1), 1 / largest * _LARGEST)


class _Fp8Scales(Kernel):
    def regions(self, box: Box) -> Sequence[Box | None]:
        return [box]

    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        return 1 / _multipliers(floats(inputs[0], reader))  # type: ignore[no-any-return]


class _Fp8Codes(Kernel):
    def regions(self, box: Box) -> Sequence[Box | None]:
        return [box, box.blocks(FP8_BLOCK)]

    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        values = floats(inputs[0], reader) * box.spread(_multipliers(floats(inputs[1], reader)), FP8_BLOCK)
        return values.clip(-_LARGEST, _LARGEST, out=values)  # type: ignore[no-any-return]


def quantize_fp8(weight: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """The codes, and the `scale_inv` of each block, of a matrix or a stack of them."""

    largest = by_matrix(lambda matrix: reduce_blocks(matrix, FP8_BLOCK, "largest", name), weight)
    codes = by_matrix(lambda *both: computed(_Fp8Codes(), both, _E4M3, both[0].shape, name), weight, largest)
    return codes, by_matrix(lambda each: computed(_Fp8Scales(), [each], dtypes.FLOAT32, each.shape, name), largest)
