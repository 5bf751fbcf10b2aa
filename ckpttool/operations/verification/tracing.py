"""Mapping the model's tensors back to the checkpoint's, through any renaming, splitting and transposing.

The translation is run again on a checkpoint whose elements are their own indices. Each element of the result then
says where it came from, so no translation needs an inverse.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...checkpoint.checkpoint import Checkpoint
from ...faults import TRAINED_PADDING
from ...tensors import dtypes
from ...tensors.build import stored
from ...tensors.source import MemorySource, Source
from ...tensors.tensor import Tensor, View

_POSITION = dtypes.FLOAT64


class _Positions(Source):
    """The numbers from `first` on. Zero is left for padding."""

    def __init__(self, name: str, first: int, count: int) -> None:
        self.name, self.first, self.size = name, first, count * _POSITION.itemsize

    def read_into(self, offset: int, buffer: memoryview) -> None:
        start = self.first + offset // _POSITION.itemsize
        np.frombuffer(buffer, np.float64)[:] = np.arange(start, start + len(buffer) // _POSITION.itemsize)


def view_of_torch(value: Any) -> Tensor:
    """A torch tensor as one of ours. It changes when the torch tensor does."""
    data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
    return stored(MemorySource(data), 0, dtypes.parse(str(value.dtype)), tuple(value.shape))


class Trace:
    def __init__(self, source: Checkpoint, to_model: Callable[[Checkpoint], Checkpoint]) -> None:
        self.source = source
        self.firsts: dict[str, int] = {}
        self.count, probes = 1, {}
        for name, weight in source.weights.items():
            self.firsts[name] = self.count
            probes[name] = stored(_Positions(name, self.count, weight.numel), 0, _POSITION, weight.shape)
            self.count += weight.numel
        traced = to_model(replace(source, weights=probes, optimizers=[], replicas=[], checksums=[]))
        self.places = {name: [probe] for name, probe in traced.weights.items()}
        # Two stored copies that the model ties both get the trained values.
        for replicas in traced.replicas:
            if (name := replicas.key.removeprefix("model/")) in self.places and replicas.rule != TRAINED_PADDING:
                self.places[name] += [copy for _, copy in replicas.copies[1:]]

    def origins(self, name: str) -> list[str]:
        """The stored weights that a tensor of the model is made from. One that a translation made up has none."""
        return list(dict.fromkeys(origin for probe in self.places.get(name, ()) for origin in _origins(probe)))

    def to_stored_names(self, values: Mapping[str, Any], old: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors in the stored names and shapes. What the model lacks, such as padding, is `old`'s."""
        result: dict[str, Tensor] = {}
        flat = None
        for name, value in values.items():
            for probe in self.places.get(name, ()):
                shapes = {origin: self.source.weights[origin].shape for origin in _origins(probe)}
                if isinstance(probe, View) and probe.is_contiguous and probe.nbytes == probe.source.size:
                    result |= {origin: view_of_torch(value).reshape(*shape) for origin, shape in shapes.items()}
                elif shapes:
                    if flat is None:
                        # Pages that are never written take no memory.
                        wide = any(each.dtype == torch.float64 for each in values.values())
                        flat = torch.from_numpy(np.zeros(self.count, np.float64 if wide else np.float32))
                    for origin in shapes.keys() - result.keys():
                        window = flat.narrow(0, self.firsts[origin], self.source.weights[origin].numel)
                        if origin in old:
                            window.copy_(old[origin].torch().reshape(-1))
                        result[origin] = view_of_torch(window).reshape(*shapes[origin])
                    flat[probe.torch().long()] = value.detach().to("cpu", flat.dtype)
        return result


def _origins(probe: Tensor) -> list[str]:
    return [view.source.name for view in probe.views() if isinstance(view.source, _Positions)]
