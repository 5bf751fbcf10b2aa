"""A sequential BigDL model as the names and arguments of `torch.nn` layers."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Layer = tuple[str, dict[str, Any]]

_SAME_IN_TORCH = ("Tanh", "Sigmoid", "Identity", "ReLU", "ReLU6")
_FULL_CONVOLUTION = ("nInputPlane", "nOutputPlane", "kW", "kH", "dW", "dH", "padW", "padH", "adjW", "adjH", "nGroup")
_NEVER_BATCHED = 1


class UnknownLayerError(Exception):
    """PyTorch has no layer that computes the same."""


def torch_layers(
    tree: Sequence[dict[str, Any]], prefixes: Mapping[int, str], lstms: Mapping[int, str]
) -> list[dict[str, Any]]:
    layers: list[dict[str, Any]] = []
    pending, seen = [0], set()
    while pending:
        index = pending.pop()
        module = tree[index]
        if index in seen and (module["shapes"] or module["children"]):
            raise UnknownLayerError(f"{module['name']} is used twice")
        name = f"{prefixes[index]}_{len(layers)}" if index in seen else prefixes[index]
        seen.add(index)
        if module["kind"] == "Sequential":
            pending += reversed(module["children"])
        elif index in lstms and not module["settings"].get("maskZero"):
            cell = next(tree[child]["settings"] for child in module["children"] if tree[child]["kind"] == "LSTM")
            sizes = {"input_size": cell["inputSize"], "hidden_size": cell["hiddenSize"], "batch_first": True}
            layers.append({"name": lstms[index], "type": "LSTM", "args": sizes, "frozen": ["bias_hh_l0"]})
        else:
            try:
                found = list(_layers(module))
            except KeyError:
                found = []
            if not found:
                raise UnknownLayerError(
                    f"torch.nn has no layer that computes as {module['name']} ({module['kind']}) does"
                )
            layers += [
                {"name": f"{name}_{kind.lower()}" if number else name, "type": kind, "args": arguments}
                for number, (kind, arguments) in enumerate(found)
            ]
    return layers


def _layers(module: dict[str, Any]) -> Iterator[Layer]:
    kind, settings, shapes = module["kind"], module["settings"], module["shapes"]
    if "NHWC" in (settings.get("format"), settings.get("dataFormat")) or -1 in _pair(settings, "pad", 0):
        return
    if kind in _SAME_IN_TORCH:
        yield kind, {}
    elif kind == "LogSoftMax":
        yield "LogSoftmax", {"dim": -1}
    elif kind == "Linear":
        yield kind, {"in_features": shapes["weight"][1], "out_features": shapes["weight"][0], "bias": "bias" in shapes}
    elif kind in ("BatchNormalization", "SpatialBatchNormalization"):
        arguments = {"num_features": shapes["runningMean"][0], "affine": "weight" in shapes}
        arguments |= {key: settings[key] for key in ("eps", "momentum")}
        yield "BatchNorm2d" if kind.startswith("Spatial") else "BatchNorm1d", arguments
    elif kind == "LookupTable":
        if settings["maxNorm"] == sys.float_info.max and not (settings["paddingValue"] or settings["maskZero"]):
            yield "Embedding", {"num_embeddings": shapes["weight"][0], "embedding_dim": shapes["weight"][1]}
    elif kind == "PReLU":
        yield kind, {"num_parameters": shapes["weight"][0]}
    elif kind == "Dropout" and settings["scale"]:
        yield kind, {"p": settings["p"] if "p" in settings else settings["initP"]}
    elif kind == "Select":
        yield kind, {"dim": _from_zero(settings["dimension"]), "index": _from_zero(settings["index"])}
    elif kind in ("Reshape", "View"):
        sizes, mode = settings["size" if kind == "Reshape" else "sizes"], settings.get("batchMode")
        if mode is not False and (mode is True or mode != _NEVER_BATCHED):
            yield "Flatten", {}
            if len(sizes) > 1:
                yield "Unflatten", {"dim": 1, "unflattened_size": sizes}
    elif kind.startswith("Spatial"):
        yield from _spatial(kind, settings, "bias" in shapes)


def _spatial(kind: str, settings: dict[str, Any], bias: bool) -> Iterator[Layer]:
    if "intParams" in settings:
        settings = dict(zip(_FULL_CONVOLUTION, settings["intParams"], strict=False))
    kernel, stride = ("kernel", "stride") if "kernelH" in settings else ("k", "d")
    window = {
        "kernel_size": _pair(settings, kernel),
        "stride": _pair(settings, stride),
        "padding": _pair(settings, "pad"),
    }
    rounds_up = settings.get("ceilMode") or settings.get("ceil_mode")
    if kind == "SpatialMaxPooling" and not rounds_up:
        yield "MaxPool2d", window
    elif kind == "SpatialAveragePooling" and settings["divide"] and settings["globalPooling"]:
        yield "AdaptiveAvgPool2d", {"output_size": 1}
    elif kind == "SpatialAveragePooling" and settings["divide"] and not rounds_up:
        yield "AvgPool2d", {**window, "count_include_pad": settings["countIncludePad"]}
    elif kind in (
        "SpatialConvolution",
        "SpatialShareConvolution",
        "SpatialDilatedConvolution",
        "SpatialFullConvolution",
    ):
        arguments = {"in_channels": settings["nInputPlane"], "out_channels": settings["nOutputPlane"], **window}
        arguments |= {"groups": settings.get("nGroup", 1), "bias": bias}
        if kind == "SpatialFullConvolution":
            yield "ConvTranspose2d", {**arguments, "output_padding": _pair(settings, "adj")}
        else:
            yield "Conv2d", {**arguments, "dilation": _pair(settings, "dilation", 1)}


def _pair(settings: dict[str, Any], stem: str, default: int | None = None) -> list[int]:
    return [settings[stem + axis] if default is None else settings.get(stem + axis, default) for axis in "HW"]


def _from_zero(index: int) -> int:
    return index - 1 if index > 0 else index
