"""The order of Adam's unnamed entries: that in which GCC's `std::unordered_map` lists each module's children."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ..llmc.transformer import EMBEDDING, HEAD, POSITIONS, Model, in_layer

_BUCKET_COUNTS = (13, 29, 59, 127, 257, 541, 1109, 2357, 5087, 10273)
_SEED, _MULTIPLIER, _WORD = 0xC70F6907, 0xC6A4A7935BD1E995, (1 << 64) - 1
_IN_LAYER = ("mlp.c_proj", "mlp.c_fc2", "mlp.c_fc", "attn.c_proj", "attn.c_attn", "ln_2", "ln_1")
_IN_EARLY_LAYER = ("mlp.c_proj", "mlp.c_fc2", "mlp.c_fc", "ln_2", "attn.c_proj", "attn.c_attn", "ln_1")


def murmur(key: str) -> int:
    """MurmurHash64A, as `std::hash` has it, of a key shorter than 8 bytes."""
    value = ((_SEED ^ len(key) * _MULTIPLIER) ^ int.from_bytes(key.encode(), "little")) * _MULTIPLIER & _WORD
    value = (value ^ value >> 47) * _MULTIPLIER & _WORD
    return value ^ value >> 47


def map_order(keys: Iterable[str]) -> list[str]:
    """A new key goes to the front of its bucket, and a new bucket to the front of the list."""
    counts = iter(_BUCKET_COUNTS)
    count = next(counts)
    buckets: dict[int, list[str]] = {}

    def listed() -> list[str]:
        return [key for bucket in reversed(buckets.values()) for key in reversed(bucket)]

    for size, key in enumerate(keys):
        pending = [key]
        if size == count:
            pending, buckets, count = [*listed(), key], {}, next(counts)
        for entry in pending:
            buckets.setdefault(murmur(entry) % count, []).append(entry)
    return listed()


@cache
def layer_order(count: int) -> tuple[int, ...]:
    return tuple(map(int, map_order(map(str, range(count)))))


class Build(NamedTuple):
    """What the order depends on besides the model."""

    is_early: bool = False
    on_cpu: bool = False
    """A module's bias then comes before its weight, and GPT-2's head is its embedding."""


class Stage(NamedTuple):
    """A pipeline stage. Its names have local layer numbers."""

    model: Model
    chunks: Sequence[range]
    """The global layers of each virtual chunk."""
    is_first: bool
    is_last: bool

    @property
    def layers(self) -> list[int]:
        return [layer for chunk in self.chunks for layer in chunk]

    def names(self, inner: Iterable[str]) -> dict[str, str]:
        """Local to global names, for the stage's embeddings and head, and for `inner` in each of its layers."""
        inner = list(inner)
        return {
            **{name: name for name in self.model.first_shapes() if self.is_first},
            **{in_layer(local, n): in_layer(layer, n) for local, layer in enumerate(self.layers) for n in inner},
            **{name: name for name in self.model.last_shapes() if self.is_last},
        }

    def parameters(self, build: Build) -> list[str]:
        """In the order of the whole stage's optimizer."""
        first = self.model.first_shapes() if self.is_first else ()
        head = [] if build.on_cpu else [HEAD]
        last = [*self._module("transformer.ln_f", build), *head] if self.is_last else ()
        return [*first, *self._layers(0, len(self.layers), build), *last]

    def buffers(self, build: Build) -> list[list[str]]:
        """The parameters of each of ZeRO's buffers. A pipeline has one for each chunk, which is a module of its own."""
        if self.is_first and self.is_last:
            return [self.parameters(build)]
        embeddings = {"wte": [EMBEDDING], "wpe": [POSITIONS] if self.model.is_gpt2 else []}
        output = {"ln_f": self._module("transformer.ln_f", build), "lm_head": [HEAD]}
        buffers, start = [], 0
        for number, chunk in enumerate(self.chunks):
            parts = [self._layers(start, len(chunk), build)]
            if self.is_first and number == 0:
                parts.insert(0, [name for key in map_order(embeddings) for name in embeddings[key]])
            if self.is_last and number == len(self.chunks) - 1:
                parts.append([name for key in map_order(output) for name in output[key]])
            buffers.append([name for index in layer_order(len(parts)) for name in parts[index]])
            start += len(chunk)
        return buffers

    def _module(self, module: str, build: Build) -> list[str]:
        kinds = ("weight", "bias")[:: -1 if build.on_cpu else 1] if self.model.is_gpt2 else ("weight",)
        return [f"{module}.{kind}" for kind in kinds]

    def _layers(self, start: int, count: int, build: Build) -> list[str]:
        present = self.model.layer_shapes()
        modules = _IN_EARLY_LAYER if build.is_early else _IN_LAYER
        inner = [name for module in modules for name in self._module(module, build) if name in present]
        return [in_layer(start + index, name) for index in layer_order(count) for name in inner]
