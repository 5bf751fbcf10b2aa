"""What a quantization scheme is: which stored tensors make one weight, and how."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import UnsupportedError
from ..tensors.tensor import Tensor, stack


class Stored:
    """The tensors whose names start with `stem`, by the rest of their names. It remembers which were used."""

    def __init__(self, weights: Mapping[str, Tensor], stem: str, name: str) -> None:
        self.weights, self.stem, self.name = weights, stem, name
        self.used: dict[str, None] = {}

    def get(self, ending: str) -> Tensor | None:
        if (tensor := self.weights.get(self.stem + ending)) is not None:
            self.used[self.stem + ending] = None
        return tensor

    def __getitem__(self, ending: str) -> Tensor:
        if (tensor := self.get(ending)) is None:
            raise KeyError(self.stem + ending)
        return tensor


class Scheme(ABC):
    """The codec for one `quant_method`."""

    markers: Mapping[str, str]
    """The end of a name that shows a quantized weight, and the end of that weight's own name."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings

    def require(self, key: str, *allowed: object, within: Mapping[str, Any] | None = None) -> Any:
        """A setting that must have one of these values. The first is the default."""
        value = (self.settings if within is None else within).get(key)
        value = allowed[0] if value is None else value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise UnsupportedError(
                f"its quantization_config has {key} = {value!r:.80}, which ckpttool cannot dequantize",
                remedy="Dequantize it with the library that made it.",
            )
        return value

    @abstractmethod
    def dequantize(self, stored: Stored) -> Tensor:
        """The weight in float32. A `KeyError` names a missing part, and a `ValueError` says what does not fit."""


def by_matrix(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Apply a function of matrices to each expert of a stack. The first tensor shows whether it is one."""
    if tensors[0].ndim == 2:
        return function(*tensors)
    if tensors[0].ndim != 3 or not tensors[0].numel or any(t.shape[:1] != tensors[0].shape[:1] for t in tensors):
        raise ValueError(f"expected matrices or stacks of them, found {[list(t.shape) for t in tensors]}")
    return stack([function(*(tensor[expert] for tensor in tensors)) for expert in range(tensors[0].shape[0])])
