"""Integers packed into 32-bit words, with a scale and a zero for each group of inputs: GPTQ and AWQ."""

from __future__ import annotations

from ..tensors.tensor import Tensor
from .codes import look_up, scaled, unpack
from .scheme import Scheme, Stored

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


class Gptq(Scheme):
    """Everything is stored transposed, as inputs by outputs."""

    markers = dict.fromkeys(("qweight", "qzeros"), "weight")

    def dequantize(self, stored: Stored) -> Tensor:
        bits = self.require("bits", 4, 2, 3, 8)
        key = "checkpoint_format" if "checkpoint_format" in self.settings else "format"
        is_first_version = self.require(key, "gptq", "gptq_v2") == "gptq"
        self.require("is_marlin_format", False)
        self.require("rotation", None)
        words, scales, groups = stored["qweight"].transposed(), stored["scales"].transposed(), stored.get("g_idx")
        outputs, inputs = words.shape[0], words.shape[1] * 8 * words.dtype.itemsize // bits
        levels = tuple(range(1 << bits))
        # The first version stores each zero minus one, and wraps round.
        zeros = unpack(stored["qzeros"].transposed(), bits, outputs, axis=0)
        zeros = look_up(zeros, (*levels[1:], 0) if is_first_version else levels, stored.name)
        if groups is None and self.settings.get("desc_act"):
            raise KeyError(f"{stored.stem}g_idx")
        block = _block(self, inputs)
        return scaled(unpack(words, bits, inputs), levels, scales, block, stored.name, zeros=zeros, groups=groups)


class Awq(Scheme):
    markers = Gptq.markers

    def dequantize(self, stored: Stored) -> Tensor:
        self.require("bits", 4)
        self.require("zero_point", True)
        self.require("version", "gemm")
        self.require("format", "gemm")
        scales = stored["scales"].transposed()
        codes, zeros = (
            unpack(stored[part].transposed(), 4, scales.shape[0], 0, _AWQ_ORDER) for part in ("qweight", "qzeros")
        )
        return scaled(codes, tuple(range(16)), scales, _block(self, codes.shape[1]), stored.name, zeros=zeros)


def _block(scheme: Scheme, inputs: int) -> tuple[int, int]:
    size = scheme.settings.get("group_size", 128)
    return 1, inputs if size == -1 else size
