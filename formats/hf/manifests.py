"""The sub-folders that diffusers' model_index.json and sentence-transformers' modules.json list."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from ckpttool.adapter import Checkpoint, Finding, Location, expect, faults, tree_json

from ..codecs.model_folder import MODULE_LIST, PIPELINE_INDEX
from .file_names import weight_sets

_ROUTER_CONFIG = "router_config.json"
_CONFIG_OF = {
    r"Scheduler": "scheduler_config.json",
    r"Tokenizer": "tokenizer_config.json",
    r"ImageProcessor|FeatureExtractor": "preprocessor_config.json",
    r"^(Pooling|Dense|LayerNorm|Transformer)$": "*config.json",
}
_WEIGHTLESS_COMPONENT = re.compile(r"Scheduler|Tokenizer|Processor|Extractor|Guid|Onnx|ORT|^OV|^Flax")
_MODULES_WITH_WEIGHTS = (
    *("Transformer", "MLMTransformer", "CLIPModel", "Dense", "LayerNorm", "CNN", "LSTM", "StaticEmbedding"),
    *("WeightedLayerPooling", "WordEmbeddings", "SparseAutoEncoder", "SparseStaticEmbedding"),
)


class Listed(NamedTuple):
    path: str
    kind: str
    """The name of its class."""
    manifest: str
    has_weights: bool


def listed_folders(folder: Location) -> list[Listed]:
    return [*_components(folder), *_modules(folder)]


def _inside(path: str, file: Location) -> str:
    if path.startswith("/") or "\\" in path or ".." in path.split("/"):
        raise faults.MALFORMED.error(f"it lists {path!r}, which is not inside its folder", file=file)
    return "/".join(step for step in path.split("/") if step not in ("", "."))


def _components(folder: Location) -> Iterator[Listed]:
    file = folder / PIPELINE_INDEX
    for name, value in file.read_json().items() if PIPELINE_INDEX in folder.names() else ():
        is_component = isinstance(value, list) and len(value) == 2 and all(isinstance(each, str) for each in value)
        if is_component and not name.startswith("_"):
            is_model = "config.json" in (folder / _inside(name, file)).names() or value[1].endswith("Model")
            yield Listed(name, value[1], PIPELINE_INDEX, is_model and not _WEIGHTLESS_COMPONENT.search(value[1]))


def _modules(folder: Location) -> Iterator[Listed]:
    if MODULE_LIST not in folder.names():
        return
    file = folder / MODULE_LIST
    for module in tree_json.parse(file.read_text(), [{"path": str, "type": str}], file):
        path, kind = _inside(module["path"], file), module["type"].rpartition(".")[2]
        yield Listed(path, kind, MODULE_LIST, kind in _MODULES_WITH_WEIGHTS)
        if _ROUTER_CONFIG in (inner := folder / path if path else folder).names():
            routes = expect((inner / _ROUTER_CONFIG).read_json(), {"types": {str: str}}, file=inner / _ROUTER_CONFIG)
            for name, full in routes["types"].items():
                route, kind = _inside(f"{path or '.'}/{name}", inner / _ROUTER_CONFIG), full.rpartition(".")[2]
                yield Listed(route, kind, _ROUTER_CONFIG, kind in _MODULES_WITH_WEIGHTS)


def lost_findings(folder: Location, listed: Listed) -> Iterator[Finding]:
    inner = folder / listed.path if listed.path else folder
    config = next((name for kind, name in _CONFIG_OF.items() if re.search(kind, listed.kind)), None)
    if listed.has_weights and listed.manifest == PIPELINE_INDEX:
        config = "config.json"
    if not inner.names():
        # These need no files, and neither git nor an object store keeps an empty folder.
        lost = None if listed.kind in ("Normalize", "Dropout") else "its folder"
    elif listed.has_weights and not weight_sets(inner):
        lost = "its weight file"
    else:
        lost = f"its {config.lstrip('*')}" if config and not inner.glob(config) else None
    if lost:
        message = f"{listed.manifest} lists {listed.path or 'the top folder'} as a {listed.kind}, but {lost} is missing"
        yield faults.FILE_MISSING.finding(message, file=inner)


def dense_findings(model: Checkpoint) -> Iterator[Finding]:
    """A Dense module's config gives its shapes."""
    rows, columns = model.config.get("out_features"), model.config.get("in_features")
    expected = {"linear.weight": (rows, columns), **({"linear.bias": (rows,)} if model.config.get("bias") else {})}
    for name, shape in expected.items() if rows and columns else ():
        found = list(model.weights[name].shape) if name in model.weights else "no such tensor"
        if found != list(shape):
            message = f"its config.json asks for the shape {list(shape)}, but it has {found}"
            yield faults.INDEX_CONFLICT.finding(message, file=model.path, tensor=name)
