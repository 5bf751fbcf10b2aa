"""compressed-tensors, which llm-compressor writes. Its groups may mix schemes, so each weight's shapes choose one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..tensors import dtypes
from ..tensors.build import item
from ..tensors.computed import Box, Kernel, computed, floats
from ..tensors.source import Reader
from ..tensors.tensor import Tensor
from .codes import FLOAT4, LEVELS_OF_TYPE, Levels, look_up, scaled, unpack
from .scheme import Scheme, Stored

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


class CompressedTensors(Scheme):
    markers = dict.fromkeys(("weight_scale", "weight_packed"), "weight")

    def dequantize(self, stored: Stored) -> Tensor:
        self.require("format", *_FORMATS)
        self.require("transform_config", {})
        self.require("format", "dense", within=self.settings.get("sparsity_config") or {})
        groups = [group["weights"] for group in self.settings.get("config_groups", {}).values() if group.get("weights")]
        scales, zeros = stored["weight_scale"], stored.get("weight_zero_point")
        packed = stored.get("weight_packed")
        if packed is None:
            codes = stored["weight"]
            if codes.dtype.name not in LEVELS_OF_TYPE:
                raise ValueError(f"it has a scale, but is {codes.dtype}")
            levels = LEVELS_OF_TYPE[codes.dtype.name]
            kind = "float" if codes.dtype.is_float else "int"
            groups = [group for group in groups if group.get("type") == kind]
        elif packed.dtype == dtypes.UINT8:
            codes, levels = unpack(packed, 4, 2 * packed.shape[1]), FLOAT4
            groups = [group for group in groups if (group.get("type"), group.get("num_bits")) == ("float", 4)]
        else:
            rows, columns = (item(stored["weight_shape"][axis]) for axis in (0, 1))
            groups = [
                g for g in groups if g.get("type") == "int" and -(-columns * g["num_bits"] // 32) == packed.shape[1]
            ]
            bits = _only({group["num_bits"] for group in groups}, "width of its codes")
            codes, levels = unpack(packed, bits, columns), _centred(bits)
            if zeros and zeros.dtype == dtypes.INT32:
                zeros = look_up(unpack(zeros, bits, rows, axis=0), levels, stored.name)
        if zeros is None and groups and not any(group.get("symmetric", True) for group in groups):
            raise KeyError(f"{stored.stem}weight_zero_point")
        if scales.numel == 1:
            scales, zeros = scales.reshape(1, 1), zeros and zeros.reshape(1, 1)
        if levels is FLOAT4 and scales.dtype.name == "float8_e4m3fn":
            whole = stored["weight_global_scale"]
            scales = computed(_Divide(item(whole)), [scales], dtypes.FLOAT32, scales.shape, stored.name)
        whole_box = Box(*(slice(0, length) for length in codes.shape))
        blocks = {_block(group, codes.shape) for group in groups}
        block = _only({each for each in blocks if whole_box.blocks(each).shape == scales.shape}, "size of its blocks")
        return scaled(codes, levels, scales, block, stored.name, zeros=zeros, groups=stored.get("weight_g_idx"))


def _centred(bits: int) -> Levels:
    return tuple(range(-(1 << bits - 1), 1 << bits - 1))


def _block(group: Mapping[str, Any], shape: Sequence[int]) -> tuple[int, ...]:
    blocks = {"tensor": shape, "channel": (1, shape[1]), "block": group.get("block_structure")}
    return tuple(map(min, blocks.get(group["strategy"]) or (1, group["group_size"]), shape))


def _only(candidates: set[Any], what: str) -> Any:
    if len(candidates) != 1:
        raise ValueError(f"{len(candidates)} of the config's groups fit the {what}, where one must")
    return candidates.pop()


class _Divide(Kernel):
    def __init__(self, divisor: float) -> None:
        self.divisor = divisor

    def regions(self, box: Box) -> Sequence[Box | None]:
        return [box]

    def compute(self, inputs: Sequence[Tensor], box: Box, reader: Reader) -> NDArray[Any]:
        return floats(inputs[0], reader) / self.divisor  # type: ignore[no-any-return]
