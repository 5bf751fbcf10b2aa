"""Files written by Keras. They are read, to be converted into something else."""

from __future__ import annotations

from ckpttool.adapter import Checkpoint, Format, Location, Match, ReadRequest, Rule

from ..codecs.magic import first_zip_member
from ..hdf5 import H5PY_ERRORS, is_hdf5_file
from ..torch import FROZEN, PARAM_ORDER

WEIGHTS, CONFIG, METADATA = "model.weights.h5", "config.json", "metadata.json"
LEGACY_MARKS = frozenset(("layer_names", "layer_names0", "model_config"))
"""Root attributes that only the layout of Keras 2 has."""

VARIABLE_MISSING = Rule(
    "keras-variable-missing",
    "error",
    "A variable is absent. Keras refuses the file or, if it is the optimizer's, drops all optimizer state.",
    "Copy the file again, or use an earlier checkpoint.",
)
LEGACY_OPTIMIZER = Rule(
    "keras-legacy-optimizer",
    "note",
    "Keras 3 restores the step from a legacy .h5 file, but not the optimizer's moments.",
    "Save as .keras to resume in Keras.",
)
OTHER_UPDATE = Rule("keras-update-rule", "note", "Keras's optimizer does something that PyTorch's does not.")


def _has_keras_groups(path: Location) -> bool:
    """False if h5py cannot open the file. The hdf5 format then reports the damage."""
    import h5py

    from ..codecs.compressed import Window
    from ..codecs.flat import METADATA_KEY

    try:
        with h5py.File(Window(path.source()), "r") as file:
            marks, top = set(file.attrs), set(file)
    except H5PY_ERRORS:
        return False
    if METADATA_KEY in marks:
        return False
    return bool(
        marks & LEGACY_MARKS or "vars" in top or (top and top <= {"layers", "optimizer"} and _mentions_vars(path))
    )


def _mentions_vars(path: Location) -> bool:
    return b"vars\0" in path.source().head(1 << 16)


class Keras(Format):
    name = "keras"
    summary = "Keras .keras, .weights.h5 and legacy .h5 files, with optimizer state"
    options = (FROZEN, PARAM_ORDER)

    def detect(self, path: Location, request: ReadRequest) -> Match:
        head = path.head()
        if (member := first_zip_member(head)) is not None:
            found = member in (METADATA, CONFIG, WEIGHTS)
        elif head.startswith(b"{"):
            found = b'"weight_map"' in head and b".weights.h5" in head
        else:
            found = WEIGHTS in path.names() or (is_hdf5_file(path) and _has_keras_groups(path))
        return Match.MODEL if found else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .reading import read_checkpoint

        return read_checkpoint(path, request)

    def rules(self) -> list[Rule]:
        return [VARIABLE_MISSING, LEGACY_OPTIMIZER, OTHER_UPDATE]
