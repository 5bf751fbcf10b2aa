"""Tensors that another framework names and arranges in its own way, to PyTorch's form and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Move,
    RefusedError,
    Report,
    Tensor,
    rearrange,
    weighted_sum,
    zeros,
)

from .patching import require_filled


class Link(NamedTuple):
    """PyTorch's tensor is the framework's own, reshaped to `split`, permuted by `order` and passed through `swap`."""

    own: str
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


def described(checkpoint: Checkpoint, format_name: str, key: str) -> Any:
    """The description of the layers that a reader left in `native`."""
    if key not in checkpoint.native.get(format_name, {}):
        raise RefusedError(
            f"these {format_name} weights come without the description of their layers, which --names torch needs",
            remedy="Convert the checkpoint that holds the model, or a flat form that was written --with-state.",
        )
    return checkpoint.native[format_name][key]


def linked(checkpoint: Checkpoint, links: Sequence[Link], report: Report) -> Checkpoint:
    """The checkpoint in PyTorch's form. Weights and groups take the order of `links`, as optimizers go by position."""
    names = checkpoint.with_aliases()
    links = [link for link in links if link.own in names]
    result = rearrange(checkpoint, [Move([link.own], [link.torch], link.to_torch) for link in links])
    weights = {}
    for link in links:
        if link.torch in result.weights:
            weights[link.torch] = result.weights[link.torch]
        if link.addend:
            weights[link.addend] = zeros(names[link.own].dtype, link.torch_shape)
            report.add("made up", f"{link.addend}, as zeros; keep it frozen and out of the optimizer to train alike")
    weights |= result.weights
    position = {name: number for number, name in enumerate(weights)}
    optimizers = [
        replace(
            optimizer,
            groups=[
                Group(sorted(group.params, key=lambda name: position.get(name, len(position))), group.settings)
                for group in optimizer.groups
            ],
        )
        for optimizer in result.optimizers
    ]
    return replace(result, weights=weights, optimizers=optimizers, naming=None)


def unlinked(checkpoint: Checkpoint, links: Sequence[Link], report: Report) -> Checkpoint:
    """Exactly the tensors that `links` ask for, under their own names, from a checkpoint in either form."""
    available, moves, missing, used = checkpoint.with_aliases(), [], [], set()
    weights = dict(checkpoint.weights)
    for link in links:
        if link.own in available and available[link.own].shape == link.shape:
            used.add(link.own)
        elif link.torch in available and available[link.torch].shape == link.torch_shape:
            moves.append(Move([link.torch], [link.own], link.from_torch))
            used.add(link.torch)
            if link.addend in available and link.torch in weights:
                weights[link.torch] = weighted_sum([weights[link.torch], available[link.addend]], [1, 1])
                report.add("note", f"{link.addend} is added to {link.torch}, since the template has one bias there")
                moves.append(Move([link.addend], []))
                used.add(link.addend)
        else:
            _refuse_other_shape(link, available)
            missing.append(link.own if link.own == link.torch else f"{link.own} (or {link.torch})")
    spare = [name for name in available if name not in used]
    if counters := [name for name in spare if name.endswith("num_batches_tracked")]:
        report.add("dropped", f"{len(counters)} counts of batches, which only PyTorch's batch norm keeps")
    require_filled(missing, [name for name in spare if name not in counters and name in weights], report)
    moves += [Move([name], []) for name in spare]
    return rearrange(replace(checkpoint, weights=weights), moves)


def _refuse_other_shape(link: Link, available: Mapping[str, Tensor]) -> None:
    for name, shape in ((link.torch, link.torch_shape), (link.own, link.shape)):
        if name in available:
            message = f"it has shape {list(available[name].shape)}, but the template needs {list(shape)}"
            raise RefusedError(message, tensor=name, remedy="Use a template of the same model.")
