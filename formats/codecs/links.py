"""Mapping another framework's tensor names and axis orders to PyTorch's, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Move,
    RefusedError,
    Report,
    Tensor,
    rearrange,
    shorten,
    sort_groups,
    weighted_sum,
    zeros,
)

BATCH_COUNTER = "num_batches_tracked"


class TensorMapping(NamedTuple):
    """PyTorch's tensor is the framework's, reshaped to `split`, permuted by `order` and passed through `swap`."""

    framework: str
    torch: str
    shape: tuple[int, ...]
    split: tuple[int, ...] | None = None
    order: tuple[int, ...] | None = None
    swap: Callable[[Tensor], Tensor] | None = None
    """It is its own inverse."""
    addend: str | None = None
    """A second PyTorch tensor that is only ever added to the first, as a recurrent layer's other bias is."""

    @property
    def torch_shape(self) -> tuple[int, ...]:
        shape = self.split or self.shape
        return tuple(shape[axis] for axis in self.order) if self.order else shape

    def to_torch(self, tensors: list[Tensor]) -> list[Tensor]:
        tensor = tensors[0].reshape(*self.split or self.shape)
        tensor = tensor.permute(*self.order) if self.order else tensor
        return [self.swap(tensor) if self.swap else tensor]

    def from_torch(self, tensors: list[Tensor]) -> list[Tensor]:
        tensor = self.swap(tensors[0]) if self.swap else tensors[0]
        tensor = tensor.permute(*map(self.order.index, range(len(self.order)))) if self.order else tensor
        return [tensor.reshape(*self.shape)]

    def from_framework(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensors[0].reshape(*self.shape)]

    def is_torch(self, name: str, checkpoint: Checkpoint) -> bool:
        """Whether the tensor is in PyTorch's form. Name and shape decide, or the checkpoint's naming if both match."""
        if self.framework != self.torch or self.shape != self.torch_shape:
            return name == self.torch and checkpoint[name].shape == self.torch_shape
        return checkpoint.naming is None


def layer_description(checkpoint: Checkpoint, format_name: str, key: str) -> Any:
    """The description of the layers that a reader left in `native`."""
    if key not in checkpoint.native.get(format_name, {}):
        raise RefusedError(
            f"these {format_name} weights come without the description of their layers, which --names torch needs",
            remedy="Convert the checkpoint that holds the model, or a file that was written from it with --with-state.",
        )
    return checkpoint.native[format_name][key]


def to_torch_form(checkpoint: Checkpoint, links: Sequence[TensorMapping], report: Report) -> Checkpoint:
    """The checkpoint in PyTorch's form. Weights and groups take the order of `links`, as optimizers go by position."""
    names = checkpoint.with_aliases()
    links = [link for link in links if link.framework in names]
    result = rearrange(checkpoint, [Move([link.framework], [link.torch], link.to_torch) for link in links])
    weights = {}
    for link in links:
        if link.torch in result.weights:
            weights[link.torch] = result.weights[link.torch]
        if link.addend:
            weights[link.addend] = zeros(names[link.framework].dtype, link.torch_shape)
            report.add("made up", f"{link.addend}, as zeros; keep it frozen and out of the optimizer to train alike")
    weights |= result.weights
    optimizers = [sort_groups(optimizer, weights) for optimizer in result.optimizers]
    return replace(result, weights=weights, optimizers=optimizers, naming=None)


def from_torch_form(
    checkpoint: Checkpoint, links: Sequence[TensorMapping], report: Report, ties: Mapping[str, str] | None = None
) -> Checkpoint:
    """The tensors that a template needs, under the template's names, from a checkpoint in either form.

    `ties` are the template's, of which only the owners are returned.
    """
    available, ties = checkpoint.with_aliases(), ties or {}
    found = {link.framework: name for link in links if (name := _source_of(link, available))}
    wanted: dict[str, TensorMapping] = {}
    for link in links:
        if (
            link.framework in found
            and link.framework not in ties
            and (other := wanted.setdefault(found[link.framework], link)) != link
        ):
            message = f"by its name it stands for both {other.framework} and {link.framework} of the template"
            raise RefusedError(
                message, tensor=found[link.framework], remedy="Give the template's own names with --rename."
            )
    missing = [
        " or ".join(dict.fromkeys(link[:2]))
        for link in links
        if link.framework not in found and link.framework not in ties
    ]
    owner_of = {key: checkpoint.ties.get(name, name) for key, name in found.items()}
    addends = {
        link.torch: link.addend
        for link in links
        if found.get(link.framework) == link.torch and link.addend in available
    }
    used = {*owner_of.values(), *addends.values()}
    unexpected = [name for name in checkpoint.weights if name not in used]
    if counters := [name for name in unexpected if name.endswith(BATCH_COUNTER)]:
        report.add("dropped", f"{shorten(counters)}, which only PyTorch's batch norm keeps")
    _check_keys(missing, [name for name in unexpected if not name.endswith(BATCH_COUNTER)], report)
    for alias, owner in ties.items():
        if owner_of.get(alias, owner_of[owner]) != owner_of[owner]:
            report.lose(f"{alias} is {owner} in the template, so the source's own {found[alias]} cannot be kept")
    if len({owner_of[link.framework] for link in wanted.values()}) < len(wanted):
        report.add("note", "the source ties weights that the template keeps apart, so they will train apart")
    result = _untie(checkpoint)
    for name, addend in addends.items():
        result.weights[name] = weighted_sum([available[name], available[str(addend)]], [1, 1])
        report.add("note", f"{addend} is added to {name}, since the template has one bias there")
    moves = [
        Move([name], [link.framework], link.from_torch if link.is_torch(name, checkpoint) else link.from_framework)
        for name, link in wanted.items()
    ]
    return rearrange(result, [*moves, *(Move([name], []) for name in available if name not in wanted)])


def _check_keys(missing: list[str], unexpected: list[str], report: Report) -> None:
    """Refuse missing keys, so that no template value survives, and report unexpected keys as a loss."""
    if missing:
        others = f" The source has {shorten(unexpected)}, for which the template has no place." if unexpected else ""
        raise RefusedError(
            f"the source lacks {shorten(missing)}, which the template needs",
            remedy=f"Use a template of the same model, or match the names with --names torch or --rename.{others}",
        )
    if unexpected:
        report.lose(f"the template has no place for {shorten(unexpected)}", "Leave them out with --exclude.")


def _untie(checkpoint: Checkpoint) -> Checkpoint:
    """Turn each alias into a separate weight, with a copy of its owner's optimizer state."""
    optimizers = []
    for optimizer in checkpoint.optimizers:
        state = {alias: optimizer.state[owner] for alias, owner in checkpoint.ties.items() if owner in optimizer.state}
        groups = [
            Group([*params, *(alias for alias, owner in checkpoint.ties.items() if owner in params)], settings)
            for params, settings in optimizer.groups
        ]
        optimizers.append(replace(optimizer, state={**optimizer.state, **state}, groups=groups))
    return replace(checkpoint, weights=checkpoint.with_aliases(), ties={}, optimizers=optimizers)


def _source_of(link: TensorMapping, available: Mapping[str, Tensor]) -> str | None:
    forms = [
        (name, shape)
        for name, shape in ((link.framework, link.shape), (link.torch, link.torch_shape))
        if name in available
    ]
    for name, shape in forms:
        if available[name].shape == shape or (
            name == link.framework != link.torch and _is_flat_form(available[name], shape)
        ):
            return name
    if forms:
        name, shape = forms[-1]
        message = f"it has shape {list(available[name].shape)}, but the template needs {list(shape)}"
        raise RefusedError(message, tensor=name, remedy="Use a template of the same model.")
    return None


def _is_flat_form(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Weights-only files keep a kernel as one vector."""
    return tensor.shape == (prod(shape),) and (len(shape) != 2 or 1 in shape)
