"""Checks of replicas and stored checksums, which run both during a copy and in `validate`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .. import faults
from ..checkpoint.checkpoint import Checkpoint, Checksum, Replicas
from ..engine.jobs import Check, Job
from ..engine.measures import Compare, Gap
from ..findings import Finding
from ..tensors.build import file_of
from ..text import shorten


def replica_checks(checkpoint: Checkpoint) -> list[Check]:
    return [_replica_check(replicas) for replicas in checkpoint.replicas if len(replicas.copies) > 1]


def _replica_check(replicas: Replicas) -> Check:
    (first, tensor), *others = replicas.copies
    for label, other in others:
        if (other.dtype, other.shape) != (tensor.dtype, tensor.shape):
            message = f"{first} holds {tensor.dtype} {list(tensor.shape)} but {label} {other.dtype} {list(other.shape)}"
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=file_of(other), tensor=replicas.key)

    def judge(gaps: list[Gap]) -> Iterator[Finding]:
        differing = [(label, other, gap) for (label, other), gap in zip(others, gaps, strict=True) if gap.differing]
        if differing and replicas.rule.code == faults.TRAINED_PADDING.code:
            message = f"its {tensor.shape[0]} padding rows were trained, and take part in the softmax"
            yield replicas.rule.finding(message, file=file_of(others[0][1]), tensor=replicas.key)
        elif differing:
            _, other, gap = max(differing, key=lambda item: item[2].largest)
            yield replicas.rule.finding(
                f"the copies on {first} and {shorten(label for label, _, _ in differing)} differ in "
                f"{gap.differing:,} of {tensor.numel:,} elements, by up to {gap.largest:.3g}",
                file=file_of(other),
                tensor=replicas.key,
            )

    return Check(Job(Compare(), [copy for _, copy in replicas.copies]), judge)


def checksum_findings(checkpoint: Checkpoint, corrupt: Iterable[tuple[Checksum, int]]) -> Iterator[Finding]:
    for checksum, found in corrupt:
        keys = [
            key
            for key, tensor in checkpoint.tensors().items()
            if any(v.source == checksum.source and checksum.start <= v.offset < checksum.stop for v in tensor.views())
        ]
        yield faults.CHECKSUM.finding(
            f"bytes {checksum.start:,} to {checksum.stop:,} have the CRC-32 {found:08x}, "
            f"but the stored checksum is {checksum.crc32:08x}",
            file=checksum.source,
            tensor=shorten(keys) or None,
        )
