"""A snapshot or saved model as a checkpoint."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ckpttool.adapter import Check, Checkpoint, Location, Tensor, View

from ..codecs.patching import original_of
from . import checksums, rules, training
from .files import JAVA_MAGIC, sidecar_beside
from .modules import ArrayView
from .snapshot import Snapshot, parse, snapshot_files


@dataclass(eq=False, repr=False)
class BigDlCheckpoint(Checkpoint):
    checks: list[Check] = field(default_factory=list)
    """They verify the .crc files and the MD5."""


def read_checkpoint(path: Location, weight_file: str | None, weights_only: bool) -> Checkpoint:
    locations = snapshot_files(path, weight_file)
    if weights_only and locations[0].head().startswith(JAVA_MAGIC):
        del locations[1:]
    snapshot = parse({file.name: original_of(file.open()) for file in locations})
    ties = snapshot.root.ties()
    weights: dict[str, Tensor] = {
        name: it.tensor for name, it in snapshot.root.all_tensors().items() if name not in ties
    }
    checkpoint = BigDlCheckpoint(weights, ties, naming="bigdl")
    if snapshot.is_java:
        training.add_training(checkpoint, snapshot)
    if snapshot.state or snapshot.methods:
        _require_tiling(snapshot)
    for file in locations:
        if sidecar := sidecar_beside(file):
            checkpoint.checks += checksums.sidecar_checks(file.source(), sidecar.source())
    if snapshot.weight_file:
        checkpoint.checks.append(checksums.md5_check(snapshot.files[snapshot.weight_file].source))
    checkpoint.native["bigdl"] = {"modules": snapshot.root.as_tree(), "files": _file_skeletons(snapshot)}
    checkpoint.details = {
        "encoding": "Java serialization" if snapshot.is_java else "protobuf",
        "model": f"{snapshot.root.name}, a {snapshot.root.kind}",
        "read from": ", ".join(snapshot.files),
    }
    if snapshot.is_java:
        saved = any(optimizer.state for optimizer in checkpoint.optimizers)
        checkpoint.details["optimizer history"] = "saved" if saved else "not saved"
    return checkpoint


def _require_tiling(snapshot: Snapshot) -> None:
    """BigDL trains with all parameters in one flat array, so a gap means that a parameter was not found."""
    arrays: dict[int, dict[Any, tuple[str, ArrayView]]] = defaultdict(dict)
    for name, found in snapshot.root.parameters().items():
        arrays[found.array.offset].setdefault(found.place, (name, found))
    for views in arrays.values():
        position = 0
        for name, found in sorted(views.values(), key=lambda item: item[1].offset):
            if found.offset != position:
                message = f"it starts at element {found.offset:,} of the flat vector, where {position:,} was expected"
                raise rules.FLAT_VECTOR.error(message, file=found.tensor.source, tensor=name)
            position += found.tensor.numel
        if position != found.array.numel:
            message = f"the parameters cover {position:,} of the flat vector's {found.array.numel:,} elements"
            raise rules.FLAT_VECTOR.error(message, file=found.tensor.source)


def _file_skeletons(snapshot: Snapshot) -> list[list[Any]]:
    """Each file without its weights, gradients and history, which is all that a later write needs as a template."""
    holes: dict[str, list[View]] = defaultdict(list)
    holes[snapshot.data_file] = [*snapshot.gradients, *(found.tensor for found in snapshot.root.all_tensors().values())]
    for name, method in snapshot.methods.items():
        holes[name] = [found.tensor for found in training.history(method).values()]
    return [
        [name, original.without_ranges((view.offset, view.offset + view.extent) for view in holes[name])]
        for name, original in snapshot.files.items()
    ]
