"""Element types, named as PyTorch names them. Moving bytes needs only their size."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ..errors import unknown_choice

if TYPE_CHECKING:
    import numpy as np


class DType(NamedTuple):
    name: str
    itemsize: int
    kind: Literal["float", "complex", "int", "uint", "bool", "packed"]

    def __str__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def in_numpy(self) -> bool:
        """Whether numpy has this type without ml_dtypes."""
        return self.kind != "packed" and not self.name.startswith(("bfloat", "float8", "complex32"))

    def numpy(self) -> np.dtype[Any]:
        import numpy as np

        if self.in_numpy:
            return np.dtype(self.name)
        if not self.is_float:
            return self.bits()
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return extended

    def bits(self) -> np.dtype[Any]:
        """A numpy type of the same size, for moving elements without looking at them."""
        import numpy as np

        return np.dtype("V16" if self.itemsize == 16 else f"<u{self.itemsize}")


FLOAT64 = DType("float64", 8, "float")
FLOAT32 = DType("float32", 4, "float")
FLOAT16 = DType("float16", 2, "float")
BFLOAT16 = DType("bfloat16", 2, "float")
INT64 = DType("int64", 8, "int")
INT32 = DType("int32", 4, "int")
INT8 = DType("int8", 1, "int")
UINT8 = DType("uint8", 1, "uint")
BOOL = DType("bool", 1, "bool")

BY_NAME = {
    dtype.name: dtype
    for dtype in (
        *(FLOAT64, FLOAT32, FLOAT16, BFLOAT16, INT64, INT32, INT8, UINT8, BOOL),
        *(DType(f"float8_{form}", 1, "float") for form in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")),
        *(DType(f"complex{8 * size}", size, "complex") for size in (4, 8, 16)),
        *(DType(f"uint{8 * size}", size, "uint") for size in (2, 4, 8)),
        *(DType(name, 1, "packed") for name in ("float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2")),
        DType("int16", 2, "int"),
        DType("bits16", 2, "packed"),
    )
}

_SPELLINGS = {
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp8", "fp8_e4m3", "f8_e4m3"), "float8_e4m3fn"),
    **dict.fromkeys(("fp8_e5m2", "f8_e5m2"), "float8_e5m2"),
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "bf16": "bfloat16",
    "c64": "complex64",
}


def parse(given: object) -> DType:
    """The type that a user means by `bf16`, `F32`, `torch.float16` and the like, as text or as the type."""
    name = str(getattr(given, "__name__", given))
    spelled = name.strip().lower().removeprefix("torch.")
    try:
        return BY_NAME[_SPELLINGS.get(spelled, spelled)]
    except KeyError:
        raise unknown_choice("dtype", name, [*BY_NAME, "fp32", "fp16", "bf16"]) from None
