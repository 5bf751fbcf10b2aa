"""Rewriting a template file: its bytes are copied, with some ranges replaced."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    DType,
    Location,
    RefusedError,
    Report,
    Segment,
    Source,
    Tensor,
    UsageError,
    bytes_of,
    cast,
    concat,
    dtypes,
    faults,
    zeros,
)


class Patch(NamedTuple):
    start: int
    stop: int
    segments: list[Segment]


class Original(NamedTuple):
    """One file, as a source to parse and as bytes to copy."""

    source: Source
    data: Tensor

    def patched(self, patches: Iterable[Patch]) -> list[Segment]:
        segments: list[Segment] = []
        position = 0
        for start, stop, new in sorted(patches, key=lambda patch: patch[:2]):
            if start < position:
                raise faults.MALFORMED.error(f"two tensors overlap at offset {start:,}", file=self.source)
            segments += [self.data.narrow(0, position, start), *new]
            position = stop
        return [*segments, self.data.narrow(0, position, self.source.size)]

    def without_ranges(self, ranges: Iterable[tuple[int, int]]) -> dict[str, Any]:
        """The file without some ranges, as a tree for `Checkpoint.native`."""
        parts, holes, position = [], [], 0
        for start, stop in sorted(ranges):
            if stop > position:
                parts.append(self.data.narrow(0, position, max(start, position)))
                holes.append([max(start, position), stop])
                position = stop
        return {"bytes": concat([*parts, self.data.narrow(0, position, self.source.size)]), "holes": holes}


class _TensorSource(Source):
    def __init__(self, data: Tensor, name: str) -> None:
        self.data, self.name, self.size = data, name, data.numel

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.data.narrow(0, offset, offset + len(buffer)).tobytes()


def original_of(source: Source) -> Original:
    return Original(source, bytes_of(source))


def restore_skeleton(skeleton: Mapping[str, Any], name: str) -> Original:
    """The inverse of `Original.without_ranges`, with zeros in the removed ranges."""
    kept, parts, position, used = skeleton["bytes"], [], 0, 0
    for start, stop in skeleton["holes"]:
        parts += [kept.narrow(0, used, used + start - position), zeros(dtypes.UINT8, [stop - start])]
        used, position = used + start - position, stop
    data = concat([*parts, kept.narrow(0, used, kept.numel)])
    return Original(_TensorSource(data, name), data)


def not_a_template(path: Location, wanted: str) -> UsageError:
    problem = "it cannot serve as the template" if path.exists() else "there is no such file or folder"
    return UsageError(problem, file=path, remedy=f"--template must be {wanted}.")


def with_masters(checkpoint: Checkpoint, report: Report) -> Checkpoint:
    """Replace weights by their master copies, since a template holds only one copy of each."""
    masters = {name: m for name, m in checkpoint.masters().items() if m.dtype != checkpoint.weights[name].dtype}
    if masters:
        report.add("note", "the weights are taken from their master copies")
    return replace(checkpoint, weights=checkpoint.weights | masters)


def in_template_type(tensor: Tensor, dtype: DType, name: str, report: Report) -> Tensor:
    if tensor.dtype != dtype:
        if not tensor.dtype.is_float:
            raise RefusedError(f"it is {tensor.dtype}, but the template holds {dtype}", tensor=name)
        report.add("cast", f"{tensor.dtype} tensors to {dtype}, which the template holds")
    return cast(tensor, dtype, name)
