"""One model with the files that go with it, parsed. Sources and templates are both read this way."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ckpttool.adapter import Location, UsageError, View, faults, shorten

from ..codecs.patching import Original
from . import files, java, protobuf, rules, scala
from .java import JavaObject
from .modules import Module


@dataclass(eq=False, repr=False)
class Snapshot:
    files: Mapping[str, Original]
    """By name, the model first."""
    root: Module
    is_java: bool
    gradients: list[View] = field(default_factory=list)
    weight_file: str | None = None
    state: JavaObject | None = None
    methods: dict[str, JavaObject] = field(default_factory=dict)
    """Optimizers by file name."""

    @property
    def model_file(self) -> str:
        return next(iter(self.files))

    @property
    def number(self) -> int | None:
        """The iteration in the model file's name, which is the next one to run."""
        match = re.fullmatch(files.NUMBERED, self.model_file)
        return int(match[2]) if match and self.is_java else None

    @property
    def data_file(self) -> str:
        return self.weight_file or self.model_file


def snapshot_files(path: Location, weight_file: str | None = None) -> list[Location]:
    """The model file that `path` refers to, followed by the other files of the same save."""
    if path.is_dir():
        path = _model_in(path)
    path.open()
    folder, encoding = path.parent, files.encoding_of(path)
    if encoding == "weights":
        stem = path.name.rpartition(".")[0]
        models = files.saved_models(folder)
        models = [model for model in models if model.name.rpartition(".")[0] == stem] or models
        if len(models) != 1:
            raise rules.NOT_A_MODEL.error("it is a weight file, which has no names or shapes", file=path)
        return [models[0], path]
    if not path.head().startswith(files.JAVA_MAGIC):
        with faults.attribute_errors(path):
            saved = protobuf.parse(path.open())
            return [path] if saved.arrays is not None else [path, _weight_file(path, saved.storage_ids(), weight_file)]
    match = re.fullmatch(files.NUMBERED, path.name)
    group = files.by_iteration(folder).get(int(match[2]), []) if match else []
    model = next((file for file in group if file.name.startswith("model.")), None)
    return [model, *(file for file in group if file != model)] if model else [path]


def _model_in(folder: Location) -> Location:
    models = files.saved_models(folder) or [save.path for save in files.saves(folder) if not save.problem][-1:]
    if not models:
        raise faults.FILE_MISSING.error("it holds no BigDL model", file=folder)
    if len(models) > 1:
        message = f"it holds several BigDL models: {shorten(model.name for model in models)}"
        raise UsageError(message, file=folder, remedy="Give the path of one.")
    return models[0]


def _weight_file(model: Location, ids: set[int], chosen: str | None) -> Location:
    folder, stem = model.parent, model.name.rpartition(".")[0] or model.name
    if chosen:
        return folder / chosen
    others = [folder / name for name in folder.names() if name != model.name and not name.startswith(".")]
    same_stem = [file for file in others if file.is_file() and file.name.rpartition(".")[0] == stem]
    # Storage ids do not change during a run, so other saves' weight files match too. Prefer the same stem.
    for candidates in (same_stem, others):
        weights = [file for file in candidates if files.encoding_of(file) == "weights"]
        fitting = [file for file in weights if ids <= protobuf.weight_arrays(file.open()).keys()]
        if len(fitting) > 1:
            message = f"the weight files {shorten(file.name for file in fitting)} all fit it"
            raise UsageError(message, file=model, remedy="Choose one with --bigdl-weights.")
        if fitting:
            return fitting[0]
        for file in same_stem:
            file.open()  # Reports an empty or unreadable file, which is the likelier cause.
    message = "its values are in a weight file, and none beside it has its storage ids"
    raise faults.FILE_MISSING.error(message, file=model, remedy="Put the weight file saved with it in the same folder.")


def parse(originals: Mapping[str, Original]) -> Snapshot:
    (_, model), *others = originals.items()
    if model.source.head(4) != files.JAVA_MAGIC:
        weight_file = others[0][0] if others else None
        with faults.attribute_errors(model.source):
            saved = protobuf.parse(model.source)
            arrays = protobuf.weight_arrays(originals[weight_file].source) if weight_file else saved.arrays
            return Snapshot(originals, protobuf.read_model(saved, arrays or {}), False, weight_file=weight_file)
    with faults.attribute_errors(model.source):
        found = java.parse(model.source)
        if not scala.is_module(found):
            raise rules.NOT_A_MODEL.error(f"it holds {_describe(found)}, not a model")
        root, gradients = scala.read_model(found)
    snapshot = Snapshot(originals, root, True, gradients)
    for name, original in others:
        with faults.attribute_errors(original.source):
            found = java.parse(original.source)
            is_state = name.startswith("state.")
            table = found if is_state or not isinstance(found, JavaObject) else found.fields.get("state")
            if not scala.is_table(table):
                wanted = "a table of trainer state" if is_state else "an optimizer"
                raise faults.MALFORMED.error(f"it holds {_describe(found)}, not {wanted}")
            scala.entries(table)
        if is_state:
            snapshot.state = found
        else:
            snapshot.methods[name] = found
    return snapshot


def _describe(found: object) -> str:
    if scala.is_table(found):
        return "a table of trainer state"
    return f"a {found.kind.name}" if isinstance(found, JavaObject) else "no Java object"
