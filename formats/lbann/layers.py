"""What the layer records tell of the weights: their natural shapes, and their names and axes in PyTorch.

`model.bin` stores only a height and a width. A weight stays a plain matrix unless its layer record is understood.
"""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from math import prod
from typing import NamedTuple

from ckpttool.adapter import DamagedError, MemorySource, Source

from ..codecs.cursor import Cursor
from ..codecs.links import TensorMapping
from .model_file import NEW, ModelFile, Weights, read_string

_TYPE_NAME = re.compile(rb"[\w:]+ ?\([\x20-\x7e]*\)")
_BATCH_NORM = ("weight", "bias", "running_mean", "running_var")
_MAX_ITEMS = 1 << 16


class Layer(NamedTuple):
    kind: str
    name: str
    outputs: list[list[int]]
    """The dimensions that it passes to each child."""
    tail: bytes
    """The fields that only its type has."""


class _Role(NamedTuple):
    name: str
    shape: tuple[int, ...]
    split: tuple[int, ...] | None = None
    order: tuple[int, ...] | None = None


def plain_shape(height: int, width: int) -> tuple[int, ...]:
    return (height,) if width == 1 else (height, width)


def layers_of(model: ModelFile, source: Source) -> list[Layer]:
    """In execution order, or none if the records are not understood."""
    data = source.read(model.layer_bytes.start, len(model.layer_bytes))
    return _layers(data, model, in_place_flag=True) or _layers(data, model, in_place_flag=False)


def has_local_statistics(layers: list[Layer]) -> bool:
    """Whether a batch norm takes its statistics from a group of ranks, and not from the whole mini-batch."""
    tails = (layer.tail for layer in layers if layer.kind == "batch_normalization_layer")
    # The group's size ends the record, but for a flag in newer versions.
    return any(int.from_bytes(tail[: len(tail) // 2 * 2][-4:], "little", signed=True) > 0 for tail in tails)


def has_unbiased_variance(layers: list[Layer]) -> bool:
    """Whether a batch norm trains with Bessel's correction. Only newer versions have a flag to turn it off."""
    tails = (layer.tail for layer in layers if layer.kind == "batch_normalization_layer")
    return any(len(tail) % 2 == 0 or tail[-1] for tail in tails)


def links_of(model: ModelFile, source: Source) -> list[TensorMapping]:
    """A mapping for each weights record, in layer order. Weights of unknown layers keep their name and shape."""
    layers = layers_of(model, source)
    links: dict[str, TensorMapping] = {}
    for key, (layer, edges) in enumerate(zip(layers, model.edges, strict=False), 1):
        owned = [model.weights[index] for index in edges.weights]
        try:
            parent = edges.parents[0] - 1 if edges.parents else None
            inputs = [] if parent is None else layers[parent].outputs[model.edges[parent].children.index(key)]
            roles = list(_roles(layer, inputs, owned)) if owned else []
        except (DamagedError, LookupError, ArithmeticError, struct.error):
            continue
        for record, role in zip(owned, roles, strict=False):
            height, width = record.values.shape
            if role.shape == (height, width) or (width == 1 and prod(role.shape) == height and min(role.shape) > 0):
                links.setdefault(record.name, TensorMapping(record.name, f"{layer.name}.{role.name}", *role[1:]))
    for record in model.weights:
        links.setdefault(record.name, TensorMapping(record.name, record.name, plain_shape(*record.values.shape)))
    return list(links.values())


def read_sizes(cursor: Cursor) -> list[int]:
    count = cursor.integer("<Q")
    if count > _MAX_ITEMS:
        raise cursor.fault("a list is too long")
    return list(cursor.numbers(f"<{count}i"))


def _header(cursor: Cursor, in_place_flag: bool) -> tuple[str, list[list[int]]] | None:
    try:
        parents, children, frozen = cursor.numbers("<iiB")
        name, count = read_string(cursor), cursor.integer("<Q")
        outputs = [read_sizes(cursor) for _ in range(count)] if count <= _MAX_ITEMS else None
        in_place = cursor.take(1)[0] if in_place_flag else 0
        hint_type = cursor.integer("<I")
        hint = cursor.integer("<I") if hint_type else 0
        flags = max(frozen, in_place, cursor.take(1)[0])
    except DamagedError:
        return None
    # A hint with the NEW bit would be a whole layer record nested in this one, which is not supported.
    valid = min(parents, children) >= -1 and flags <= 1 and max(hint_type, hint) < NEW and name
    return (name, outputs) if valid and outputs is not None else None


def _layers(data: bytes, model: ModelFile, in_place_flag: bool) -> list[Layer]:
    """Find each layer record by its type and object id. Returns [] unless each is found in exactly one place."""
    cursor = Cursor(MemorySource(data))
    kinds: dict[int, str] = {}
    definitions: dict[int, tuple[int, int]] = {}
    places: dict[int, list[tuple[int, int, str, list[list[int]]]]] = defaultdict(list)
    for hit in re.finditer(rb"(?s)(?=...\x80)", data):
        at = hit.start()
        number, length = (int.from_bytes(data[at + low : at + high], "little") for low, high in ((0, 3), (4, 12)))
        if length < 512 and _TYPE_NAME.fullmatch(data, at + 12, at + 12 + length):
            kinds.setdefault(number, data[at + 12 : at + 12 + length].decode().partition("(")[0].strip())
            definitions[at + 12 + length] = (at, number)
        start, type_number = definitions.get(at, (at - 4, int.from_bytes(data[max(at - 4, 0) : at], "little")))
        cursor.position = at + 4
        if model.layer_types.get(number) == type_number and (header := _header(cursor, in_place_flag)):
            places[number].append((start, cursor.position, *header))
    found = [places[key] for key in range(1, len(model.edges) + 1)]
    if any(len(place) != 1 for place in found) or found[0][0][0] != 0:
        return []
    layers = []
    records = [*(place[0] for place in found), (len(data), 0, "", [])]
    for key, ((_, tail, name, outputs), (stop, *_)) in enumerate(pairwise(records), 1):
        if tail > stop:
            return []
        layer = Layer(kinds.get(model.layer_types[key], ""), name, outputs, data[tail:stop])
        layers.append(_as_operator(layer, kinds) if layer.kind == "OperatorLayer" else layer)
    return layers


def _as_operator(layer: Layer, kinds: dict[int, str]) -> Layer:
    """A layer of one operator, with that operator's kind and fields."""
    count, number, length = (int.from_bytes(layer.tail[a:b], "little") for a, b in ((0, 8), (8, 12), (12, 20)))
    if count != 1 or number & ~NEW not in kinds:
        return layer
    return layer._replace(kind=kinds[number & ~NEW], tail=layer.tail[21 + length if number & NEW else 13 :])


def _roles(layer: Layer, inputs: list[int], owned: list[Weights]) -> Iterator[_Role]:
    """The name and shape of each of the layer's weights, in order. Yields nothing if its tail does not parse."""
    matrix, element = owned[0].values.shape, owned[0].values.dtype.itemsize
    outputs, tail = tuple(layer.outputs[0]), layer.tail
    if layer.kind == "fully_connected_layer" and len(tail) - 1 in (2, 4, 8):
        transposed = bool(tail[-1])
        if matrix[transposed] == prod(outputs):
            yield _Role("weight", matrix, order=(1, 0) if transposed else None)
            yield _Role("bias", outputs, split=(prod(outputs),))
    elif layer.kind in ("convolution_layer", "deconvolution_layer"):
        yield from _convolution(layer, inputs[0])
    elif layer.kind in ("batch_normalization_layer", "entrywise_batch_normalization_layer"):
        names = _BATCH_NORM[2:] if layer.kind.startswith("entrywise") else _BATCH_NORM
        yield from (_Role(name, matrix[:1]) for name in names if len(owned) == len(names))
    elif layer.kind == "embedding_layer" and struct.unpack("<QQq", tail)[:2] == matrix[::-1]:
        yield _Role("weight", matrix, order=(1, 0))
    elif layer.kind == "layer_norm_layer" and len(tail) - element in (2, 6):
        first = struct.unpack_from("<i", tail, element + 2)[0] if len(tail) > element + 2 else 0
        enabled = [name for name, flag in zip(("weight", "bias"), tail[element:], strict=False) if flag]
        yield from (_Role(name, outputs[first:]) for name in enabled if outputs[first:])
    elif layer.kind == "weights_layer":
        yield _Role("weight", outputs)


def _convolution(layer: Layer, channels_in: int) -> Iterator[_Role]:
    transposed = layer.kind.startswith("de")
    for factor_bytes in (4, 8, 2):
        cursor = Cursor(MemorySource(layer.tail))
        channels_out, (kernel, *_) = cursor.integer("<i"), [read_sizes(cursor) for _ in range(4)]
        groups = cursor.integer("<i")
        rest = len(layer.tail) - cursor.position - factor_bytes
        if rest == 0 or (transposed and rest == 8 + 4 * len(kernel)):
            first, second = (channels_in, channels_out) if transposed else (channels_out, channels_in)
            yield _Role("weight", (first, second // groups, *kernel))
            yield _Role("bias", (channels_out,))
            return
