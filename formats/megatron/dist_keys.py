"""The keys of `torch_dist`, whose tensors stack all layers, and all experts, on leading axes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import product

from ckpttool.adapter import Tensor, faults, limits

from .names import ENGINE, Dialect, Name

_LAYERS, _EXPERTS = "decoder.layers.", "mlp.experts.experts."
_STACKED_LAYERS = re.compile(r"^decoder\.layers\.(?![0-9]+\.)")
_STACKED_EXPERTS = re.compile(r"mlp\.experts\.experts\.(?![0-9]+\.)")


def template(key: str) -> tuple[str, int]:
    """A key's name with a NUL in place of each stacked index, and the number of stacked axes."""
    key, layers = _STACKED_LAYERS.subn(f"{_LAYERS}\0.", key.replace("\0", ""))
    key, experts = _STACKED_EXPERTS.subn(f"{_EXPERTS}\0.", key, count=1)
    return Dialect().name_of(key.replace(_EXPERTS, "mlp.experts.local_experts.")), layers + experts


def fill_template(pattern: str, numbers: tuple[int, ...]) -> str:
    for number in numbers:
        pattern = pattern.replace("\0", str(number), 1)
    return pattern


def unstack(key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    pattern, axes = template(key)
    if axes and (tensor.ndim < axes or not tensor.numel):
        raise faults.MALFORMED.error(f"expected layers on its first axis, found shape {list(tensor.shape)}", tensor=key)
    for length in tensor.shape[:axes]:
        limits.check(length, limits.RANKS, f"the number of layers or experts in {key}")
    for numbers in product(*map(range, tensor.shape[:axes])):
        yield fill_template(pattern, numbers), tensor[numbers] if axes else tensor


def key_of(name: Name, dialect: Dialect, has_experts: bool, layers_apart: bool) -> tuple[str, tuple[int, ...]]:
    """The key, and the place on its stacked axes. `has_experts` is about this layer."""
    if name.layer is None:
        return str(name), ()
    # The local spec uses Transformer Engine's fused keys, even for the norm before experts, which TE does not fuse.
    # With latent attention it keeps its own.
    is_engine = dialect.implementation == ENGINE
    inner = dialect.fuse_norm(name, has_experts and is_engine) if is_engine or not dialect.latent else name
    layer = f"{_LAYERS}{name.layer}." if layers_apart else _LAYERS
    place = () if layers_apart else (name.layer,)
    if name.expert is None:
        return f"{layer}{inner.module}.{inner.kind}", place
    return f"{layer}{_EXPERTS}{inner.module}.{inner.kind}", (*place, name.expert)


def object_key(key: str, place: tuple[int, ...], shape: tuple[int, ...]) -> str:
    return f"{key}/shard_{'.'.join(map(str, place or [0]))}_{'.'.join(map(str, shape or [1]))}"


def parse_object_key(key: str) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    """The key, place and shape of a sharded object. Any other key has no place."""
    numbers = r"([0-9]{1,9}(?:\.[0-9]{1,9})*)"
    if not (match := re.fullmatch(rf"(.*)/shard_{numbers}_{numbers}", key)):
        return key, (), ()
    place, shape = (tuple(map(int, text.split("."))) for text in match.groups()[1:])
    return match[1], place, shape
