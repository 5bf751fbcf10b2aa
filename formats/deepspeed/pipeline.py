"""Reading a PipelineModule: a file for each layer, and an optimizer for each stage."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ckpttool.adapter import Checkpoint, Group, Optimizer, ReadRequest, Replicas, Tensor, cast, faults, shorten

from ..torch.naming import name_entries
from ..torch.state_dicts import add_weights, named_tensors
from .folders import LAYER_FILE, NATIVE
from .joining import with_names
from .layer_names import TIED, layer_of, prefix_of
from .models import ModelFiles, load_dicts
from .settings import precision_of

_SAMPLE = 4096

Members = list[list[tuple[int, list[str]]]]
"""For each stage, its groups: the index of the merged optimizer's group, and the stage's parameters in order."""


def read_pipeline(models: ModelFiles, stages: Sequence[Optimizer], request: ReadRequest, universal: bool) -> Optimizer:
    """Add the weights and `native`, and return one optimizer for the whole model."""
    checkpoint, native = models.checkpoint, models.checkpoint.native[NATIVE]
    is_indexed = any(stage.unnamed for stage in stages)
    optimizer, members = _merge_stages(_renumber_entries(stages) if is_indexed else stages, checkpoint)
    files = models.tag.matches(LAYER_FILE)
    if not files and not universal:
        raise faults.FILE_MISSING.error("its pipeline's layer_NN-model_states.pt files are missing", file=models.tag)
    loaded = load_dicts([path for _, path in files], checkpoint, {str: object})
    trees = {int(match["layer"]): tree for (match, _), tree in zip(files, loaded, strict=True)}
    trees = {
        layer: {models.live_name(f"{layer}.{key}").partition(".")[2]: value for key, value in tree.items()}
        for layer, tree in trees.items()
    }
    layers = {layer: named_tensors(tree) for layer, tree in trees.items()}
    prefixes = {layer: f"{layer}." for layer in layers} | _tied_files(layers, optimizer)
    for (_, path), (layer, tensors) in zip(files, layers.items(), strict=True):
        named = {prefixes[layer] + key: tensor for key, tensor in tensors.items()}
        for name in named.keys() & checkpoint.weights.keys():
            copies = [("its first layer", checkpoint.weights[name]), (f"layer {layer}", named.pop(name))]
            checkpoint.replicas.append(Replicas(f"model/{name}", copies, faults.REPLICAS_DRIFTED))
        add_weights(checkpoint, named, path)
        native["extra_state"] |= {prefixes[layer] + key: v for key, v in trees[layer].items() if key not in tensors}
    if not files:
        dtype = precision_of(models.config)
        checkpoint.weights = {name: cast(slots["master"], dtype, name) for name, slots in optimizer.state.items()}
    _require_layers(optimizer, models)
    if is_indexed and not native.get("fused"):
        members = _name_entries(optimizer, members, checkpoint, request)
    native["pipeline"] = {
        "files": list(prefixes.items()),
        "infix": (files[0][0]["infix"] or "") if files else "",
        "members": members,
    }
    return optimizer


def _sample(tensor: Tensor) -> bytes:
    return tensor.flatten()[:_SAMPLE].tobytes()


def _renumber_entries(stages: Sequence[Optimizer]) -> list[Optimizer]:
    """Renumber unnamed entries across all stages. Entries with equal values are one tied weight."""
    numbers: dict[Any, int] = {}
    result = []
    for stage, optimizer in enumerate(stages):
        new: dict[str, str] = {}
        taken = set()
        for name in optimizer.params:
            tensors = [t for t in optimizer.state.get(name, {}).values() if isinstance(t, Tensor) and t.ndim]
            key: Any = tuple((tensor.shape, _sample(tensor)) for tensor in tensors) if len(stages) > 1 else ()
            if key in taken or not any(any(data) for _, data in key):
                key = (stage, name)
            taken.add(key)
            new[name] = f"#{numbers.setdefault(key, len(numbers))}"
        result.append(with_names(optimizer, list(new.values())))
    return result


def _merge_stages(stages: Sequence[Optimizer], checkpoint: Checkpoint) -> tuple[Optimizer, Members]:
    """A stage lacks the groups that would be empty on it, so groups are matched by their settings."""
    most_groups = max((stage.groups for stage in stages), key=len, default=[])
    whole = Optimizer(groups=[Group([], group.settings) for group in most_groups])
    members: Members = []
    first_stage: dict[str, int] = {}
    for number, stage in enumerate(stages):
        members.append([])
        for group in stage.groups:
            used = [index for index, _ in members[-1]]
            fits = (n for n, other in enumerate(whole.groups) if n not in used and other.settings == group.settings)
            index = next(fits, len(whole.groups))
            if index == len(whole.groups):
                whole.groups.append(Group([], group.settings))
            whole.groups[index].params.extend(name for name in group.params if name not in first_stage)
            members[-1].append((index, list(group.params)))
            first_stage |= {name: number for name in group.params if name not in first_stage}
        for name, slots in stage.state.items():
            kept = whole.state.setdefault(name, slots)
            for slot, value in slots.items():
                if isinstance(value, Tensor) and value.ndim and value is not kept[slot]:
                    copies = [(f"stage {first_stage[name]}", kept[slot]), (f"stage {number}", value)]
                    checkpoint.replicas.append(Replicas(f"optim/{name}/{slot}", copies, faults.REPLICAS_DRIFTED))
    return whole, members


def _tied_files(layers: dict[int, dict[str, Tensor]], optimizer: Optimizer) -> dict[int, str]:
    """The layer files that hold tied weights. This is not recorded, so match by keys and shapes, then by values."""
    trained: dict[str, dict[str, dict[str, Any]]] = {}
    for name in optimizer.params:
        trained.setdefault(prefix_of(name), {})[name.removeprefix(prefix_of(name))] = optimizer.state.get(name, {})
    found: dict[int, str] = {}
    for prefix, entries in trained.items():
        if not prefix.startswith(TIED):
            continue
        masters = {key: slots["master"] for key, slots in entries.items() if "master" in slots}
        fits = [
            layer
            for layer, tensors in layers.items()
            if f"{layer}." not in trained
            and entries.keys() <= tensors.keys()
            and all(tensors[key].shape == master.shape for key, master in masters.items())
        ]
        if len(fits) > 1 and masters:
            key, master = next(iter(masters.items()))
            fits = [n for n in fits if _sample(cast(master, layers[n][key].dtype, key)) == _sample(layers[n][key])]
        elif len(fits) > 1:
            key = next(iter(entries))
            fits = [n for n in fits if n not in found]
            fits = [n for n in fits if _sample(layers[n][key]) == _sample(layers[fits[0]][key])]
        found |= dict.fromkeys(fits, prefix)
    return found


def _require_layers(optimizer: Optimizer, models: ModelFiles) -> None:
    """Check that every trained weight has a layer file. Gaps in the file numbers are normal and prove nothing."""
    weights = models.checkpoint.with_aliases()
    for name in optimizer.params:
        if not name.startswith("#") and name not in weights:
            layer = layer_of(name)
            file = models.tag if layer is None else models.tag / f"layer_{layer:02d}-model_states.pt"
            raise faults.FILE_MISSING.error("it is trained, but its layer's file is missing", file=file, tensor=name)
    if models.checkpoint.native[NATIVE].get("fused"):
        return
    shapes = (_shape(optimizer.state.get(name, {})) for name in optimizer.unnamed)
    if lacking := Counter(filter(None, shapes)) - Counter(tensor.shape for tensor in weights.values()):
        message = (
            f"the optimizer has state of shape {shorten(map(list, lacking))} for no weight: a layer's file is missing"
        )
        raise faults.FILE_MISSING.error(message, file=models.tag)


def _shape(slots: dict[str, Any]) -> tuple[int, ...] | None:
    value = next((slots[slot] for slot in ("master", "exp_avg", "momentum_buffer") if slot in slots), None)
    return value.shape if isinstance(value, Tensor) else None


def _name_entries(optimizer: Optimizer, members: Members, checkpoint: Checkpoint, request: ReadRequest) -> Members:
    """Name a stage 0 optimizer's entries by the order of the layers, and return the members under their names."""
    buffers = set(checkpoint.native[NATIVE]["buffers"])
    weights = {name: tensor for name, tensor in checkpoint.weights.items() if name not in buffers}
    if "param_order" not in request.options and _order_is_ambiguous(weights):
        optimizer.named_by = (
            "a tied layer comes first in a stage's optimizer, and several layers have the first's shapes"
        )
        return members
    before = optimizer.params
    name_entries(Checkpoint(weights, {}, [optimizer], replicas=checkpoint.replicas), request)
    new = dict(zip(before, optimizer.params, strict=True))
    return [[(index, [new[name] for name in names]) for index, names in stage] for stage in members]


def _order_is_ambiguous(weights: dict[str, Tensor]) -> bool:
    """Whether the shapes would be in the same order if a later layer were tied, and so listed first."""
    layers: dict[str, list[tuple[int, ...]]] = {}
    for name, tensor in weights.items():
        layers.setdefault(prefix_of(name), []).append(tensor.shape)
    before: list[tuple[int, ...]] = []
    for shapes in layers.values():
        if before and before + shapes == shapes + before:
            return True
        before += shapes
    return False
