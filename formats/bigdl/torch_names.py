"""How each BigDL tensor is named and arranged in PyTorch, in both directions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckpttool.adapter import Checkpoint, Report, Tensor, concat, shorten

from ..codecs.links import TensorMapping, layer_description, to_torch_form
from .layers import UnknownLayerError, torch_layers

Tree = Sequence[dict[str, Any]]
"""What `Module.as_tree` returns."""

_ROLES = {"runningMean": "running_mean", "runningVar": "running_var"}
_MERGED_GROUPS = (
    "SpatialConvolution",
    "SpatialShareConvolution",
    "SpatialFullConvolution",
    "VolumetricFullConvolution",
)
_AS_STORED = (
    *("Linear", "SparseLinear", "LookupTable", "BatchNormalization", "SpatialBatchNormalization", "PReLU"),
    *("SpatialDilatedConvolution", "VolumetricConvolution", "LayerNormalization", "TemporalConvolution"),
    *_MERGED_GROUPS,
)


class Plan(NamedTuple):
    links: list[TensorMapping]
    """In the order in which PyTorch lists the tensors."""
    prefixes: dict[int, str]
    """PyTorch's name for each module, by its index in the tree."""
    lstms: dict[int, str]
    """The names of the recurrent containers that are one `torch.nn.LSTM`."""
    foreign: list[str]
    """The modules with no PyTorch equivalent, whose tensors are left unchanged."""


def _qualified_name(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def _subtree(tree: Tree, index: int) -> Iterator[int]:
    pending, seen = [index], set()
    while pending:
        if (index := pending.pop()) not in seen:
            seen.add(index)
            yield index
            pending += reversed(tree[index]["children"])


def _prefixes(tree: Tree) -> dict[int, str]:
    """A named module keeps its name. An unnamed one gets its position, since BigDL's name for it is random."""
    prefixes = {0: ""}
    for index, module in enumerate(tree):
        children = module["children"]
        if module["kind"] != "Sequential":
            children = [child for child in children if any(tree[inner]["shapes"] for inner in _subtree(tree, child))]
        for position, child in enumerate(children if index in prefixes else ()):
            by_position = (
                prefixes[index] if module["kind"] == "TimeDistributed" else _qualified_name(prefixes[index], position)
            )
            prefixes.setdefault(child, tree[child]["name"] if tree[child]["named"] else by_position)
    return prefixes


def plan(tree: Tree) -> Plan:
    result, done = Plan([], _prefixes(tree), {}, []), set()
    for index, module in enumerate(tree):
        if index in done:
            continue
        if module["kind"] == "Recurrent":
            holders = [inner for inner in _subtree(tree, index) if tree[inner]["shapes"]]
            if cell := _plain_lstm(tree, module, holders):
                result.lstms[index] = cell["name"] if cell["named"] else result.prefixes[index]
                result.links.extend(_lstm_links(result.lstms[index], *(tree[inner] for inner in holders)))
                done.update(holders)
            else:
                result.foreign.append(module["name"])
        elif module["shapes"] and module["kind"] not in _AS_STORED:
            result.foreign.append(module["name"])
        for role, shape in module["shapes"].items():
            name = _qualified_name(result.prefixes[index], _ROLES.get(role, role))
            result.links.append(
                _with_axis_order(TensorMapping(f"{module['name']}.{role}", name, tuple(shape)), module, role)
            )
    return result


def _with_axis_order(link: TensorMapping, module: dict[str, Any], role: str) -> TensorMapping:
    shape, settings = link.shape, module["settings"]
    if role == "weight" and module["kind"] in _MERGED_GROUPS:
        if settings.get("format") == "NHWC":
            return link._replace(split=(*shape[1:3], shape[0] * shape[3], shape[4]), order=(3, 2, 0, 1))
        return link._replace(split=(shape[0] * shape[1], *shape[2:]))
    if role == "weight" and module["kind"] == "TemporalConvolution":
        return link._replace(split=(shape[0], settings["kernelW"], settings["inputFrameSize"]), order=(0, 2, 1))
    return link


def _plain_lstm(tree: Tree, container: dict[str, Any], holders: list[int]) -> dict[str, Any] | None:
    """The container's LSTM cell, if it has no dropout or batch norm and uses the default activations."""
    cell = next((tree[child] for child in container["children"] if tree[child]["kind"] == "LSTM"), None)
    if cell is None or [list(tree[index]["shapes"]) for index in holders] != [["weight", "bias"], ["weight"]]:
        return None
    activations = cell["settings"].get("activation", "Tanh"), cell["settings"].get("innerActivation", "Sigmoid")
    return cell if activations == ("Tanh", "Sigmoid") else None


def _swap_middle_gates(tensor: Tensor) -> Tensor:
    """BigDL's order is input, candidate, forget, output, and PyTorch's is input, forget, candidate, output."""
    first, second, third, fourth = tensor.chunk(4)
    return concat([first, third, second, fourth])


def _lstm_links(prefix: str, from_input: dict[str, Any], from_hidden: dict[str, Any]) -> list[TensorMapping]:
    def link(module: dict[str, Any], role: str, name: str) -> TensorMapping:
        plain = TensorMapping(f"{module['name']}.{role}", _qualified_name(prefix, name), tuple(module["shapes"][role]))
        return plain._replace(swap=_swap_middle_gates)

    bias = link(from_input, "bias", "bias_ih_l0")._replace(addend=_qualified_name(prefix, "bias_hh_l0"))
    return [link(from_input, "weight", "weight_ih_l0"), link(from_hidden, "weight", "weight_hh_l0"), bias]


def translate_to_torch(checkpoint: Checkpoint, report: Report) -> Checkpoint:
    tree = layer_description(checkpoint, "bigdl", "modules")
    found = plan(tree)
    result = to_torch_form(checkpoint, found.links, report)
    if found.foreign:
        report.add(
            "note", f"PyTorch has no layer like {shorten(found.foreign)}, whose tensors keep BigDL's arrangement"
        )
    if any(module["settings"].get("format") == "NHWC" for module in tree):
        report.add("note", "the model takes channels last; a layer after a flattening still expects that order")
    if any(module["kind"] == "LookupTable" for module in tree):
        report.add("note", "BigDL's token ids start at 1, so subtract 1 from them")
    special = [module["name"] for module in tree if _trains_differently(module["settings"]) and module["shapes"]]
    if special:
        report.add(
            "note", f"{shorten(special)} have a regularizer or a gradient scale of their own, which is not exported"
        )
    description: dict[str, Any]
    try:
        description = {"layers": torch_layers(tree, found.prefixes, found.lstms)}
    except UnknownLayerError as error:
        description = {"layers_unknown": str(error)}
    return replace(result, config={**result.config, "first_index": 1, **description})


def _trains_differently(settings: dict[str, Any]) -> bool:
    scaled = (settings.get("scaleW", 1), settings.get("scaleB", 1)) != (1, 1)
    return scaled or any(key.endswith("Regularizer") for key in settings)
