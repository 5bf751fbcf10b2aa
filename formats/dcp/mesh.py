"""Which rank of a pipeline, data and tensor parallel mesh holds which chunk."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ckpttool.adapter import Checkpoint, Layout, Tensor, UsageError, WriteRequest, limits, shorten
from ckpttool.architectures import place, rules_for

from ..codecs.rank_files import stage_sizes
from .container import Piece, Sharded, row_sizes
from .index import Shape


class Chunker:
    """Tensor parallelism cuts first and FSDP2 then cuts rows, both as DTensor does, so sizes need not divide."""

    def __init__(self, checkpoint: Checkpoint, request: WriteRequest) -> None:
        self.mesh = mesh = request.layout.mesh()
        if mesh.size > limits.RANKS:
            raise UsageError(f"the mesh would have over {limits.RANKS:,} ranks")
        self._shapes = {name: tensor.shape for name, tensor in checkpoint.weights.items()}
        self._stages: dict[str, int] = {}
        self._axes: dict[str, int] = {}
        if mesh.tp == mesh.pp == 1:
            return
        rules = rules_for(checkpoint, request.options.get("rules"))
        placements = place(checkpoint, rules, Layout(pp=mesh.pp), stage_sizes(request))
        self._stages = {name: placement.stage for name, placement in placements.items()}
        chosen = {name: rules.rule_for(name) for name in checkpoint.weights} if mesh.tp > 1 else {}
        for name, rule in chosen.items():
            if rule and rule.split is not None and self._shapes[name]:
                self._axes[name] = rule.split % len(self._shapes[name])
        if uncovered := [name for name, rule in chosen.items() if rule is None]:
            message = (
                f"no split rule covers {shorten(uncovered)}, so --tp does not cut them; they still load on any mesh"
            )
            request.report.add("note", message)

    def cut(self, tensor: Tensor, weight: str | None) -> Sharded:
        """`weight` names the weight that the tensor is, or is a slot of."""
        first = self.mesh.rank(pp=self._stages.get(weight or "", 0))
        is_state = weight is None and not tensor.dtype.is_float
        if is_state or not tensor.ndim or not tensor.numel:
            return Sharded(tensor.dtype, tensor.shape, (Piece(first, (0,) * tensor.ndim, tensor),))
        axis = self._axes.get(weight or "") if self._shapes.get(weight or "") == tensor.shape else None
        boxes = _boxes(tensor.shape, axis, first, self.mesh.dp, self.mesh.tp)
        return Sharded(tensor.dtype, tensor.shape, _Pieces(tensor, axis, boxes))


class _Box(NamedTuple):
    rank: int
    offsets: Shape
    sizes: Shape


class _Pieces:
    """Sliced as they are written, since a model may have millions."""

    __slots__ = ("axis", "boxes", "tensor")

    def __init__(self, tensor: Tensor, axis: int | None, boxes: list[_Box]) -> None:
        self.tensor, self.axis, self.boxes = tensor, axis, boxes

    def __iter__(self) -> Iterator[Piece]:
        axis, column, columns = self.axis, self.tensor, dict[int, Tensor]()
        for rank, offsets, sizes in self.boxes:
            if axis:
                if (start := offsets[axis]) not in columns:
                    columns[start] = self.tensor.narrow(axis, start, start + sizes[axis])
                column = columns[start]
            yield Piece(rank, offsets, column.narrow(0, offsets[0], offsets[0] + sizes[0]))


@lru_cache(maxsize=256)
def _boxes(shape: Shape, axis: int | None, first: int, dp: int, tp: int) -> list[_Box]:
    whole = _Box(first, (0,) * len(shape), shape)
    columns = [whole] if axis is None else _parts(whole, axis, tp, 1)
    return [box for column in columns for box in _parts(column, 0, dp, tp)]


def _parts(box: _Box, axis: int, count: int, rank_stride: int) -> list[_Box]:
    lengths = [length for length in row_sizes(box.sizes[axis], count) if length]
    return [
        _Box(
            box.rank + index * rank_stride,
            tuple(start + index * lengths[0] if n == axis else start for n, start in enumerate(box.offsets)),
            tuple(length if n == axis else size for n, size in enumerate(box.sizes)),
        )
        for index, length in enumerate(lengths)
    ]
