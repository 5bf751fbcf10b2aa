"""The layer graph as PyTorch layers, from which `verify` builds the model."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from ckpttool.adapter import DamagedError, MemorySource, Report, Source, shorten

from ..codecs.cursor import Cursor
from ..codecs.links import TensorMapping
from . import model_file
from .layers import Layer, has_unbiased_variance, layers_of, read_sizes
from .model_file import ELEMENT_CODES, ModelFile, Weights

Step = tuple[str, dict[str, Any]]
"""The name of a class of `torch.nn`, and its arguments."""
Shapes = dict[str, tuple[int, ...]]

_LOSSES = ("cross_entropy_layer", "mean_squared_error_layer")
_PASSING = ("split_layer", "identity_layer")
_PLAIN: dict[str, Step] = {
    "relu_layer": ("ReLU", {}),
    "TanhOperator": ("Tanh", {}),
    "SigmoidOperator": ("Sigmoid", {}),
    "LogSigmoidOperator": ("LogSigmoid", {}),
    "SeluOperator": ("SELU", {}),
    "SoftplusOperator": ("Softplus", {}),
    "SoftsignOperator": ("Softsign", {}),
    "GeluOperator": ("GELU", {"approximate": "tanh"}),
    "sum_layer": ("Add", {}),
    "AddOperator": ("Add", {}),
}
_WITH_NUMBER = {"leaky_relu_layer": ("LeakyReLU", "negative_slope"), "elu_layer": ("ELU", "alpha")}
_SOFTMAX = {"softmax_layer": "Softmax", "log_softmax_layer": "LogSoftmax"}
_AVERAGE_WITH_PADDING, _AVERAGE = 1, 2


class UnknownLayerError(Exception):
    pass


def describe(source: Source, links: Sequence[TensorMapping], report: Report) -> dict[str, Any]:
    """The config's `layers` and `input_shape`, or `layers_unknown` with the reason."""
    model = model_file.parse(source)
    layers = layers_of(model, source)
    if has_unbiased_variance(layers):
        report.add("note", "LBANN's batch norm divides the variance by n - 1 in training, and PyTorch's by n")
    try:
        return _graph(model, layers, {link.framework: link for link in links})
    except UnknownLayerError as error:
        return {"layers_unknown": str(error)}


def _network(model: ModelFile, layers: list[Layer]) -> list[int]:
    """The ids of the layers that compute what the loss is taken of, in execution order."""
    if not layers:
        raise UnknownLayerError("its layer records are of a form that is not known")
    trained: set[int] = set()
    for key, edges in enumerate(model.edges, 1):
        if edges.weights or trained.intersection(edges.parents):
            trained.add(key)
    losses = (edges for layer, edges in zip(layers, model.edges, strict=True) if layer.kind in _LOSSES)
    keys = {_origin(key, model, layers) for edges in losses for key in edges.parents if key in trained}
    if len(keys) != 1:
        raise UnknownLayerError(f"it has {len(keys)} outputs with a cross-entropy or squared-error loss, not one")
    for key in range(max(keys), 0, -1):
        keys.update(model.edges[key - 1].parents if key in keys else ())
    if apart := [layers[key - 1].name for key in sorted(trained - keys) if model.edges[key - 1].weights]:
        raise UnknownLayerError(f"{shorten(apart)} do not lead to its loss")
    return sorted(keys)


def _origin(key: int, model: ModelFile, layers: list[Layer]) -> int:
    while layers[key - 1].kind in _PASSING and (parent := min(model.edges[key - 1].parents, default=key)) < key:
        key = parent
    return key


def _graph(model: ModelFile, layers: list[Layer], links: dict[str, TensorMapping]) -> dict[str, Any]:
    keys = _network(model, layers)
    starts = [key for key in keys if not model.edges[key - 1].parents]
    if [layers[key - 1].kind for key in starts] != ["input_layer"]:
        raise UnknownLayerError(f"it starts from {shorten(layers[key - 1].name for key in starts)}, not from one input")
    # By layer id, the index of the step that gives its output.
    results, steps = {starts[0]: -1}, list[dict[str, Any]]()
    for key in keys:
        layer, edges = layers[key - 1], model.edges[key - 1]
        if key in starts or layer.kind in _PASSING:
            continue
        owned = [model.weights[index] for index in edges.weights]
        try:
            parents = [_origin(parent, model, layers) for parent in edges.parents]
            inputs, shapes = [results[parent] for parent in parents], _shapes(layer, owned, links)
            found = list(_steps(layer, layers[parents[0] - 1], shapes, owned))
        except (DamagedError, LookupError, ValueError, struct.error):
            found = []
        if not found:
            raise UnknownLayerError(f"PyTorch has no layer like {layer.name} ({layer.kind}) as it is set up here")
        frozen = [role for role, record in zip(shapes, owned, strict=True) if record.frozen or not record.optimizer]
        frozen = [role for role in frozen if not role.startswith("running_")]
        for kind, arguments in found:
            steps.append({"name": layer.name, "type": kind, "args": arguments})
            steps[-1] |= {} if inputs == [len(steps) - 2] else {"inputs": inputs}
            steps[-1] |= {"frozen": frozen} if frozen and kind not in ("Flatten", "Unflatten") else {}
            inputs = [len(steps) - 1]
        results[key] = len(steps) - 1
    return {"layers": steps, "input_shape": layers[starts[0] - 1].outputs[0]}


def _shapes(layer: Layer, owned: list[Weights], links: dict[str, TensorMapping]) -> Shapes:
    """PyTorch's shapes by role. Weights that were not understood, or that another layer has too, raise ValueError."""
    names = [links[record.name].torch.rpartition(".") for record in owned]
    if any(owner != layer.name for owner, _, _ in names):
        raise ValueError(layer.name)
    return {role: links[record.name].torch_shape for (_, _, role), record in zip(names, owned, strict=True)}


def _number(data: bytes) -> float:
    code = {dtype.itemsize: code for dtype, code in ELEMENT_CODES.items()}[len(data)]
    return float(struct.unpack("<" + code, data)[0])


def _steps(layer: Layer, parent: Layer, shapes: Shapes, owned: list[Weights]) -> Iterator[Step]:
    """Yields nothing, or raises, for a layer that PyTorch does not have."""
    kind, tail, inputs, outputs = layer.kind, layer.tail, parent.outputs[0], layer.outputs[0]
    has_bias = "bias" in shapes
    if kind in _PLAIN and not tail:
        yield _PLAIN[kind]
    elif kind in _WITH_NUMBER:
        yield _WITH_NUMBER[kind][0], {_WITH_NUMBER[kind][1]: _number(tail)}
    elif kind in _SOFTMAX and len(outputs) == 1:
        yield _SOFTMAX[kind], {"dim": -1}
    elif kind == "dropout_layer":
        # A negative probability switches the layer off.
        yield "Dropout", {"p": 1 - keep if (keep := _number(tail)) >= 0 else 0.0}
    elif kind == "reshape_layer":
        yield from (("Flatten", {}), ("Unflatten", {"dim": 1, "unflattened_size": outputs}))
    elif kind == "fully_connected_layer" and _number(tail[:-1]) == has_bias:
        yield from [("Flatten", {})] if len(inputs) > 1 else []
        yield "Linear", {"in_features": prod(inputs), "out_features": prod(outputs), "bias": has_bias}
        yield from [("Unflatten", {"dim": 1, "unflattened_size": outputs})] if len(outputs) > 1 else []
    elif kind in ("convolution_layer", "deconvolution_layer"):
        yield from _convolution(layer, inputs[0], has_bias)
    elif kind == "pooling_layer":
        yield from _pooling(layer, parent)
    elif kind == "batch_normalization_layer" and len(shapes) == 4:
        size = (len(tail) - 4) // 2
        decay, eps = _number(tail[:size]), _number(tail[size : 2 * size])
        yield f"BatchNorm{max(len(inputs) - 1, 1)}d", {"num_features": inputs[0], "eps": eps, "momentum": 1 - decay}
    elif kind == "layer_norm_layer" and "weight" in shapes:
        eps = _number(tail[: owned[0].values.dtype.itemsize])
        yield "LayerNorm", {"normalized_shape": list(shapes["weight"]), "eps": eps, "bias": has_bias}
    elif kind == "embedding_layer" and parent.kind == "input_layer":
        count, width, padding = struct.unpack("<QQq", tail)
        unused = {"padding_idx": padding} if 0 <= padding < count else {}
        yield "Embedding", {"num_embeddings": count, "embedding_dim": width, **unused}


def _convolution(layer: Layer, channels_in: int, has_bias: bool) -> Iterator[Step]:
    cursor, transposed = Cursor(MemorySource(layer.tail)), layer.kind.startswith("de")
    arguments: dict[str, Any] = {"in_channels": channels_in, "out_channels": cursor.integer("<i"), "bias": has_bias}
    arguments |= {key: read_sizes(cursor) for key in ("kernel_size", "padding", "stride", "dilation")}
    arguments["groups"], axes = cursor.integer("<i"), len(arguments["kernel_size"])
    rest = layer.tail[cursor.position :]
    if transposed and len(rest) > 8:
        rest, arguments["output_padding"] = rest[: -8 - 4 * axes], list(struct.unpack(f"<{axes}i", rest[-4 * axes :]))
    if _number(rest) == has_bias:
        yield f"Conv{'Transpose' * transposed}{axes}d", arguments


def _pooling(layer: Layer, parent: Layer) -> Iterator[Step]:
    cursor = Cursor(MemorySource(layer.tail))
    mode, kernel, _ = cursor.integer("<i"), read_sizes(cursor), cursor.integer("<i")
    arguments = {"kernel_size": kernel, "padding": read_sizes(cursor), "stride": read_sizes(cursor)}
    if mode in (_AVERAGE_WITH_PADDING, _AVERAGE):
        yield f"AvgPool{len(kernel)}d", {**arguments, "count_include_pad": mode == _AVERAGE_WITH_PADDING}
    elif parent.kind == "relu_layer" or not any(arguments["padding"]):
        # On a CPU LBANN pads with zeros, which can be the maximum of negative values.
        yield f"MaxPool{len(kernel)}d", arguments
