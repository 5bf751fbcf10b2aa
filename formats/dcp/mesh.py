"""Which rank of a pipeline, data and tensor parallel mesh holds which chunk."""

from __future__ import annotations

from ckpttool.adapter import Checkpoint, Layout, Tensor, UsageError, WriteRequest, limits, shorten
from ckpttool.architectures import place, rules_for

from ..codecs.rank_files import stage_sizes
from .container import Piece, Sharded, row_sizes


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
        origin = [0] * tensor.ndim
        is_state = weight is None and not tensor.dtype.is_float
        if is_state or not tensor.ndim or not tensor.numel:
            return Sharded(tensor.dtype, tensor.shape, [Piece(first, origin, tensor)])
        axis = self._axes.get(weight or "") if self._shapes.get(weight or "") == tensor.shape else None
        whole = Piece(first, origin, tensor)
        columns = [whole] if axis is None else _parts(whole, axis, self.mesh.tp, 1)
        return Sharded(
            tensor.dtype, tensor.shape, [p for column in columns for p in _parts(column, 0, self.mesh.dp, self.mesh.tp)]
        )


def _parts(piece: Piece, axis: int, count: int, rank_stride: int) -> list[Piece]:
    sizes = [size for size in row_sizes(piece.tensor.shape[axis], count) if size]
    return [
        Piece(
            piece.rank + index * rank_stride,
            [start + index * sizes[0] if n == axis else start for n, start in enumerate(piece.offsets)],
            part,
        )
        for index, part in enumerate(piece.tensor.split(sizes, axis))
    ]
