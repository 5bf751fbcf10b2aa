"""Keras 3's files, in which variables have only numbers, and the containers that they come in."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Finding,
    Layout,
    Location,
    ReadRequest,
    Tensor,
    UnsupportedError,
    bytes_of,
    expect,
    faults,
    item,
    natural_order,
    shorten,
    tree_json,
)

from ..codecs import zips
from ..hdf5.container import Contents, load
from ..torch.naming import matching_weights, name_entries
from . import CONFIG, METADATA, VARIABLE_MISSING, WEIGHTS
from .legacy import is_legacy, read_legacy
from .optimizers import OptimizerSpec, add_optimizer
from .order import Layer, infer_order, model_layers


def read_checkpoint(path: Location, request: ReadRequest) -> Checkpoint:
    checkpoint, documents = Checkpoint(layout=Layout(1, 1, 1)), {}
    if path.is_dir():
        documents = {name: (path / name).read_json() for name in (CONFIG, METADATA) if name in path.names()}
        contents = load((path / WEIGHTS).open())
        assets = (path / "assets").files()
        checkpoint.files = {file.path[len(path.path) :].lstrip("/"): bytes_of(file.source()) for file in assets}
    elif path.head().startswith(zips.MAGIC):
        archive = zips.Archive(path.open())
        documents = {
            name: tree_json.parse(archive.read(name)) for name in (CONFIG, METADATA) if name in archive.entries
        }
        contents = _read_archive(archive, checkpoint)
    else:
        index = path.parent / re.sub(r"_\d{5}\.weights\.h5$", ".weights.json", path.name)
        is_sharded = path.head().startswith(b"{") or (index.name != path.name and index.is_file())
        contents = _shards(index) if is_sharded else load(path.open())
    schema = {f"{CONFIG}?": {"config?": dict, "compile_config?": dict}, f"{METADATA}?": dict}
    expect(documents, schema, file=path)
    checkpoint.findings += contents.findings
    if is_legacy(contents):
        read_legacy(contents, checkpoint, path, request)
        return checkpoint
    _read_numbered(contents, documents.get(CONFIG), checkpoint, path, request)
    if documents:
        checkpoint.native["keras"] = documents
        checkpoint.details["Keras version"] = documents.get(METADATA, {}).get("keras_version")
    return checkpoint


def _read_archive(archive: zips.Archive, checkpoint: Checkpoint) -> Contents:
    if "model.weights.npz" in archive.entries:
        remedy = "Save it with weights_format='h5'."
        raise UnsupportedError("its weights are in NumPy's format", file=archive.source, remedy=remedy)
    names = [WEIGHTS, *(name for name in archive.entries if name.startswith("assets/") and not name.endswith("/"))]
    weights, *assets = checkpoint.checksums = [archive.member(name) for name in names]
    checkpoint.files = {name: bytes_of(*member[:3]) for name, member in zip(names[1:], assets, strict=True)}
    return load(*weights[:3])


def _shards(index: Location) -> Contents:
    contents = Contents({}, {}, {}, [])
    listed = expect(index.read_json(), {"weight_map": {str: str | list}}, file=index)["weight_map"].values()
    for name in dict.fromkeys(name for files in listed for name in ([files] if isinstance(files, str) else files)):
        shard = load((index.parent / name).open())
        if twice := shard.tensors.keys() & contents.tensors.keys():
            raise faults.INDEX_CONFLICT.error(
                f"{shorten(sorted(twice))} is in another shard too", file=index.parent / name
            )
        contents.tensors.update(shard.tensors)
        contents.findings.extend(shard.findings)
        for group, attributes in shard.attributes.items():
            contents.attributes.setdefault(group, {}).update(attributes)
    return contents


def _read_numbered(contents: Contents, config: Any, checkpoint: Checkpoint, file: object, request: ReadRequest) -> None:
    numbered: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in contents.tensors.items():
        if match := re.fullmatch(r"(.*)vars/(\d{1,9})", name):
            numbered[match[1]][int(match[2])] = tensor
    for group, found in numbered.items():
        if (gap := next(index for index in range(len(found) + 1) if index not in found)) < len(found):
            raise VARIABLE_MISSING.error("this variable is missing", file=file, tensor=f"{group}vars/{gap}")
    optimizers = {
        group: [found[index] for index in range(len(found))]
        for group, found in numbered.items()
        if group.endswith("optimizer/") or (re.search("(^|[/_])opt", group) and _is_count(found[0]))
    }
    own = {name for name in contents.tensors if not name.startswith(tuple(f"{group}vars/" for group in optimizers))}
    tensors = {name: contents.tensors[name] for name in sorted(own, key=natural_order)}
    checkpoint.extras = {name: tensor for name, tensor in tensors.items() if name.startswith("metrics/")}
    weights = {name: tensor for name, tensor in tensors.items() if name not in checkpoint.extras}
    model = model_layers(weights, contents.attributes, config)
    places = {group: place for place, group in enumerate(name.rpartition("/")[0] for name in model.names())}
    order = sorted(weights, key=lambda name: places.get(name.rpartition("/")[0], -1))
    checkpoint.weights = {name: weights[name] for name in order}

    for group, variables in optimizers.items():
        if f"{group}inner_optimizer/" in optimizers:
            # A LossScaleOptimizer's variables: step, learning rate, steps since the last overflow, loss scale.
            checkpoint.trainer.loss_scale = item(variables[3]) if len(variables) > 3 else None
            continue
        is_compiled = group in ("optimizer/", "optimizer/inner_optimizer/")
        serialized = ((config or {}).get("compile_config") or {}).get("optimizer") if is_compiled else None
        name = contents.attributes.get(f"{group}vars", {}).get("name", "")
        _add_optimizer(checkpoint, OptimizerSpec.of(serialized, name, request.facts), variables, model, file, request)
    if "param_order" in request.options:
        name_entries(checkpoint, request)


def _is_count(tensor: Tensor) -> bool:
    return not tensor.ndim and not tensor.dtype.is_float


def _missing_variables(
    spec: OptimizerSpec, slots: Sequence[Tensor], weights: Mapping[str, Tensor], model: Layer, file: object
) -> Iterator[Finding]:
    """Detect a missing last variable. It leaves no gap in the numbering, but the slots no longer match."""
    groupings = spec.groupings(slots)
    if not groupings:
        message = f"the optimizer's {len(slots)} slots are not what {spec.name} makes for any list of parameters"
        finding = VARIABLE_MISSING.finding(message, file=file)
        # Without a config, it may be a subclass that has kept its parent's name.
        yield finding if spec.config is not None else finding._replace(severity="warning")
        return
    trained = set(model.names())
    available = Counter(t.shape for name, t in weights.items() if name in trained or "batch_normalization" not in name)
    wanted = (Counter(next(iter(entry.values())).shape for entry in grouping.entries) for grouping in groupings)
    absent = min((shapes - available for shapes in wanted), key=Counter.total)
    # LoRA's factors have slots too, but are merged into their kernel when it is saved.
    if vectors := [list(shape) for shape in absent if len(shape) == 1]:
        message = f"the optimizer has slots for more variables of shape {shorten(vectors)} than the file holds"
        yield VARIABLE_MISSING.finding(message, file=file)


def _add_optimizer(
    checkpoint: Checkpoint,
    spec: OptimizerSpec,
    variables: Sequence[Tensor],
    model: Layer,
    file: object,
    request: ReadRequest,
) -> None:
    iterations, *slots = variables
    is_scheduled = isinstance((spec.config or {}).get("learning_rate"), dict)
    rate = slots.pop(0) if slots and not slots[0].ndim and not is_scheduled else None
    frozen = matching_weights(checkpoint, request.options, "frozen")
    entries = spec.entries(slots, len(list(model.names())))
    names: Sequence[str] | None = None
    if entries is None:
        entries, how = [{"value": slot} for slot in slots], "the file does not say what the optimizer's variables are"
        how += "" if spec.is_known or spec.config else "; try --assume optimizer=Adam, or its class"
    elif not entries:
        names, how = [name for name in model.names(with_frozen=False) if name not in frozen], "it has no slots"
    elif "param_order" not in request.options:
        wanted = [next(iter(entry.values())).shape for entry in entries]
        names, how = infer_order(model, checkpoint.weights, wanted, frozen)
    else:
        how = ""
    if names is None and spec.is_known:
        checkpoint.findings += _missing_variables(spec, slots, checkpoint.weights, model, file)
    if spec.name == "sgd" and spec.config is None and entries and "value" not in entries[0]:
        message = "the file lacks SGD's settings, so its slots are taken to be momentum"
        checkpoint.findings.append(faults.ASSUMED.finding(message, file=file))
    params = [f"#{index}" for index in range(len(entries))] if names is None else names
    state: dict[str, dict[str, Any]] = dict(zip(params, entries, strict=False))
    add_optimizer(checkpoint, spec, state, params=params, iterations=iterations, rate=rate, named_by=how)
    checkpoint.optimizers[-1].names_assumed = bool(entries and names)
