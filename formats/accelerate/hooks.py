"""The models that a script's save hook writes in place of accelerate's, as diffusers' training scripts do."""

from __future__ import annotations

from collections.abc import Iterator

from ckpttool.adapter import Checkpoint, Finding, Location, ReadRequest, faults, shorten

from ..codecs.model_folder import ADAPTER_CONFIG, read_companions
from ..hf.folder import read_model
from ..hf.parts import MAIN, add_parts, find_parts, read_one_part
from . import NATIVE, OWN_FILES, hooked_folders


def read_hooked(folder: Location, request: ReadRequest) -> Checkpoint:
    places = find_parts(folder, hooked_folders(folder))
    if (name := request.options.get("part")) is not None:
        model = read_one_part(folder, places, name, request)
    elif MAIN in places:
        model = read_model(folder, request.facts)
    else:
        read_companions(folder, model := Checkpoint())
    own = {file.name for _, file in folder.matches(OWN_FILES)}
    model.files = {file: data for file, data in model.files.items() if file not in own}
    if name is None:
        add_parts(folder, places, model)
        model.findings += _lost_findings(folder, model)
    model.native[NATIVE] = {"file": "", "names": {}, "optimizers": [], "is part": name is not None}
    return model


def _lost_findings(folder: Location, checkpoint: Checkpoint) -> Iterator[Finding]:
    for name in hooked_folders(folder):
        if not any(part.folder == name for part in checkpoint.parts.values()):
            yield faults.FILE_MISSING.finding("the model's weight file is missing", file=folder / name)
    for name, (model, path, _) in checkpoint.parts.items():
        if "config.json" not in (folder / path).names() and ADAPTER_CONFIG not in model.files:
            yield faults.FILE_MISSING.finding("the file is missing", file=folder / path / "config.json")
        if not name.endswith("_ema"):
            continue
        if (trained := checkpoint.parts.get(plain := name.removesuffix("_ema"))) is None:
            yield faults.FILE_MISSING.finding(f"the model is missing, though {name} is there", file=folder / plain)
        elif differing := model.weights.keys() ^ trained.model.weights.keys():
            message = f"only one of {plain} and {name} has {shorten(sorted(differing))}"
            yield faults.INDEX_CONFLICT.finding(message, file=folder / name)
