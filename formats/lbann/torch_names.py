"""LBANN's weights under PyTorch's names, `<layer>.weight` and so on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ckpttool.adapter import Checkpoint, Report, shorten

from ..codecs.links import TensorMapping, layer_description, to_torch_form
from ..codecs.patching import restore_skeleton
from .folders import MODEL_FILE
from .torch_layers import describe


def as_tree(links: Iterable[TensorMapping]) -> list[list[Any]]:
    return [[link.framework, link.torch, link.shape, link.split, link.order] for link in links]


def from_tree(tree: Iterable[Sequence[Any]]) -> list[TensorMapping]:
    return [TensorMapping(*fields) for fields in tree]


def translate_to_torch(checkpoint: Checkpoint, report: Report) -> Checkpoint:
    links = from_tree(layer_description(checkpoint, "lbann", "links"))
    if unknown := [link.framework for link in links if link.framework == link.torch]:
        report.add("note", f"{shorten(unknown)} belong to no layer that is known in PyTorch, and stay as they are")
    if frozen := checkpoint.native["lbann"]["frozen"]:
        report.add("note", f"{shorten(link.torch for link in links if link.framework in frozen)} were frozen")
    description = describe(restore_skeleton(checkpoint.native["lbann"]["model"], MODEL_FILE).source, links, report)
    result = to_torch_form(checkpoint, links, report)
    return replace(result, config={**result.config, **description})
