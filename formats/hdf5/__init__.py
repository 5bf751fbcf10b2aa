"""HDF5 files of datasets, through h5py."""

from __future__ import annotations

from ckpttool.adapter import (
    Checkpoint,
    Format,
    Location,
    Match,
    OutputFile,
    ReadRequest,
    Rule,
    WriteRequest,
    faults,
    tree_json,
)

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
H5PY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)
"""What h5py raises for a damaged file."""
NOT_A_TENSOR = Rule("not-a-tensor", "note", "An HDF5 dataset or link holds no numeric array, and is left out.")


def is_hdf5_file(path: Location) -> bool:
    """The signature is at the start, or after a user block of 512 bytes."""
    return _SIGNATURE in (path.head()[:8], path.head()[512:520])


def _add_link(checkpoint: Checkpoint, alias: str, owner: str, file: Location) -> None:
    """Record a link to a weight as a tie, without the flat form's `model/` prefix."""
    prefix = "" if owner in checkpoint.weights else "model/"
    if alias.startswith(prefix) and owner.removeprefix(prefix) in checkpoint.weights:
        checkpoint.ties[alias.removeprefix(prefix)] = owner.removeprefix(prefix)
    else:
        message = f"this link to {owner} is left out, since only weights can be tied"
        checkpoint.findings.append(faults.LEFT_OUT.finding(message, file=file, tensor=alias))


class Hdf5(Format):
    name = "hdf5"
    summary = "any HDF5 file of datasets; with --with-state, the training state too"
    extensions = (".h5", ".hdf5", ".hdf")
    state = "on request"
    keeps = ("optimizer", "scheduler", "rng", "extras", "files", "native")
    is_container = True

    def detect(self, path: Location, request: ReadRequest) -> Match:
        return Match.CONTAINER if is_hdf5_file(path) else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from ..codecs.flat import METADATA_KEY, unflatten
        from .container import load

        contents = load(path.open())
        description = contents.attributes.get("", {}).pop(METADATA_KEY, None)
        checkpoint = unflatten(contents.tensors, None if description is None else tree_json.parse(description), path)
        for alias, owner in contents.links.items():
            _add_link(checkpoint, alias, owner, path)
        checkpoint.findings += contents.findings
        if attributes := {name: values for name, values in contents.attributes.items() if values}:
            checkpoint.native[self.name] = attributes
        return checkpoint

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        import json

        from ..codecs.flat import METADATA_KEY, flatten
        from .skeleton import save

        tensors, description = flatten(checkpoint, request.with_state)
        attributes = {} if request.with_state else checkpoint.native.get(self.name, {})
        root = {**attributes.get("", {}), METADATA_KEY: json.dumps(description)}
        return [OutputFile("", save(tensors, {**attributes, "": root}))]

    def rules(self) -> list[Rule]:
        return [NOT_A_TENSOR]
