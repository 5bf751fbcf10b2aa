"""A checkpoint as the entries that `get_state_dict` asks `dcp.load` for, cut for a mesh."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.adapter import (
    ADAMS,
    Checkpoint,
    Instance,
    Optimizer,
    OutputFile,
    Ref,
    Report,
    Tensor,
    UsageError,
    WriteRequest,
    dtypes,
    full,
    in_torch_terms,
    map_tree,
    merge_optimizers,
    require_names,
    shorten,
    unknown_choice,
    with_masters_as_weights,
    zero_moments,
)

from ..codecs.flat import note_of
from ..codecs.pickles.numpy_values import count
from ..codecs.spellings import stored_names
from ..torch.composing import compose, state_dict, to_stored_name, training_dict
from ..torch.optimizers import names_were_given, optimizer_tree, torch_groups
from ..torch.tensors import unwrap_parameter
from ..torch.training import NATIVE, ORDER_LOST
from .container import flatten, write_folder
from .index import Path
from .loaders import shared_loader, stuck_state
from .mesh import Chunker
from .reading import NOTE, STYLE
from .state import COUNTER

_STYLES = ("names", "flat", "indices")


def _nesting(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """The source's own nesting, if it was a dict with a place for the model."""
    native = checkpoint.native.get(NATIVE)
    if not (native and isinstance(native["tree"], dict)):
        return None
    for path, _ in native["models"]:
        node = native["tree"]
        for key in path:
            node = node[key]
        if not isinstance(node, dict) or not (path or STYLE in native):
            return None
    return dict(native)


def for_pytorch(checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
    """Another framework's optimizers, with the slots and settings that PyTorch's have."""
    if STYLE in checkpoint.native.get(NATIVE, {}):
        return checkpoint
    checkpoint = with_masters_as_weights(checkpoint, request.report)
    optimizers = [
        _complete_optimizer(in_torch_terms(o, request.report), checkpoint, request) for o in checkpoint.optimizers
    ]
    may_merge = len(optimizers) > 1 and not _nesting(checkpoint) and not any(o.unnamed for o in optimizers)
    if may_merge and (merged := merge_optimizers(optimizers)):
        request.report.add("note", f"the {len(optimizers)} optimizers become one, as get_state_dict joins them")
        optimizers = [merged]
    return replace(checkpoint, optimizers=optimizers)


def _complete_optimizer(optimizer: Optimizer, checkpoint: Checkpoint, request: WriteRequest) -> Optimizer:
    report, groups = request.report, torch_groups(optimizer, checkpoint, "dcp.load", request.report)
    if len(groups) > 1:
        sizes = shorten(len(group.params) for group in groups)
        report.add(
            "note", f"the optimizer has groups of {sizes} parameters; the one that loads it needs the same groups"
        )
    for slots in optimizer.state.values():
        step = slots.get("step")
        if step is not None and getattr(step, "shape", None) != () and (updates := count(step)) is not None:
            slots["step"] = full(dtypes.FLOAT32, (), updates)
    optimizer = replace(optimizer, groups=groups)
    return with_started_entries(optimizer, checkpoint.weights, report) if optimizer.state else optimizer


def with_started_entries(optimizer: Optimizer, weights: Mapping[str, Tensor], report: Report) -> Optimizer:
    """`dcp.load` asks for the state of every parameter, even of one that no gradient ever reaches."""
    idle = [name for name in optimizer.params if name in weights and not optimizer.state.get(name)]
    if not idle or optimizer.kind not in ADAMS:
        return optimizer
    report.add("made up", f"zero moments, as Adam starts them, for {shorten(idle)}, which has had no update")
    state = dict(optimizer.state)
    settings = optimizer.settings_of()
    for name in idle:
        moments = zero_moments(weights[name], weights[name].dtype)
        largest = {"max_exp_avg_sq": moments["exp_avg_sq"]} if settings[name].get("amsgrad") else {}
        state[name] = {"step": full(dtypes.FLOAT32, (), 0), **moments, **largest}
    return replace(optimizer, state=state)


@dataclass
class _OptimizerAt:
    number: int


def checkpoint_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    native, chunker = _nesting(checkpoint), Chunker(checkpoint, request)
    if not request.with_state:
        tree = _weights_tree(checkpoint, native)
    elif native and len(native["optimizers"]) == len(checkpoint.optimizers):
        tree = _source_tree(checkpoint, native, request)
    else:
        native, tree = None, _new_tree(checkpoint)
    weight_names = {id(tensor): name for name, tensor in checkpoint.weights.items()}

    def to_entry(node: Any) -> Any:
        if isinstance(node, _OptimizerAt):
            return _optimizer_entries(checkpoint, node.number, native, chunker, request)
        if isinstance(node, Instance) and node.maker == COUNTER and node.args:
            return dict(node.args[0])
        return unwrap_parameter(node)

    entries, paths = flatten(map_tree(tree, to_entry), with_empty=True)
    for key, value in entries.items():
        if isinstance(value, Tensor):
            entries[key] = chunker.cut(value, weight_names.get(id(value)))
    _require_every_rank(entries, checkpoint.layout.dp, request)
    rng = paths["rng"] if isinstance(entries.get("rng"), tuple) and checkpoint.trainer.rng else None
    if moves := request.options.get("nest"):
        moved = _apply_nesting(paths, moves)
        rng, paths = rng and moved["rng"], {_key_of(path): path for path in moved.values()}
        if len(paths) != len(moved):
            raise UsageError("--nest would store two entries under one key")
        entries = dict(zip(paths, entries.values(), strict=True))
    _report(checkpoint, native, request)
    # As entries, empty dicts would make `dcp.load` take the folder for one of PyTorch 2.3.
    empty = [key for key, value in entries.items() if isinstance(value, Mapping)]
    for key in empty:
        del entries[key]
    note = {
        "empty": [paths.pop(key) for key in empty],
        "about": (note_of(checkpoint) or b"").decode(),
        "ties": checkpoint.ties,
        "layout": {"dp": 1, "tp": 1, "pp": 1, **request.layout.known()},
        "trainer": {name: value for name, value in checkpoint.trainer.known().items() if type(value) in (int, float)},
        "rng": rng and _key_of(rng),
    }
    return write_folder(entries, request, paths=paths, ranks=chunker.mesh.size, attributes={NOTE: json.dumps(note)})


def _key_of(path: Path) -> str:
    return ".".join(map(str, path))


def _weights_tree(checkpoint: Checkpoint, native: dict[str, Any] | None) -> dict[str, Any]:
    has_place = native and STYLE in native and len(native["models"]) == 1
    tree: dict[str, Any] = state_dict(checkpoint)
    for key in reversed(native["models"][0][0] if native and has_place else ["model"]):
        tree = {key: tree}
    return tree


def _keeps_wrappers(native: dict[str, Any], request: WriteRequest) -> bool:
    """get_state_dict leaves wrapper prefixes out, so only a raw save that stays raw keeps them."""
    return STYLE in native and not request.unwrap and request.options.get("optimizer_keys") not in ("names", "flat")


def _source_tree(checkpoint: Checkpoint, native: dict[str, Any], request: WriteRequest) -> Any:
    def mark_optimizer(node: Any) -> Any:
        return _OptimizerAt(node.key) if isinstance(node, Ref) and node.kind == "optimizer" else node

    if not _keeps_wrappers(native, request):
        request = request._replace(unwrap=True)
    skeleton = {**native, "tree": map_tree(native["tree"], mark_optimizer)}
    return compose(replace(checkpoint, native={NATIVE: skeleton}), request)


def _new_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    optimizers = [_OptimizerAt(number) for number in range(len(checkpoint.optimizers))]
    # A tuple is stored whole, where a list would be flattened and lose its keys' types.
    return training_dict(checkpoint, optimizers, tuple(checkpoint.trainer.rng))


def _optimizer_entries(
    checkpoint: Checkpoint, number: int, native: dict[str, Any] | None, chunker: Chunker, request: WriteRequest
) -> dict[str, Any]:
    optimizer, asked = checkpoint.optimizers[number], request.options.get("optimizer_keys")
    stored_style: Any = native["optimizers"][number] if native else {"with_names": True, "other": {ORDER_LOST: True}}
    style = "indices" if optimizer.unnamed else "names"
    if native and STYLE in native:
        style = "flat" if native[STYLE]["flat"] else "names" if stored_style["by_name"] else "indices"
    if asked is not None and asked not in _STYLES:
        raise unknown_choice("style of optimizer keys", asked, _STYLES)
    if (asked or style) != "indices":
        require_names(replace(checkpoint, optimizers=[optimizer]), "to key the optimizer by name")
    elif not (asked or (native and STYLE in native)):
        request.report.add("note", "the optimizer's entries have no names, so get_state_dict will not find them")
    style = asked or style
    state = {
        name: {slot: chunker.cut(value, name) if isinstance(value, Tensor) else value for slot, value in slots.items()}
        for name, slots in optimizer.state.items()
    }
    # Without its names, an index could be read back as another parameter's.
    supplied = asked is not None or names_were_given(request.options)
    with_names = stored_style["with_names"] or (
        style == "indices" and (supplied or not _same_weights(checkpoint, native))
    )
    with_names = with_names and (native is not None or style != "flat")
    wrapped = stored_names(native["wrapped"], checkpoint) if native and _keeps_wrappers(native, request) else {}
    tree = optimizer_tree(
        replace(optimizer, state=state),
        by_name=style != "indices",
        with_names=with_names,
        spell=to_stored_name(stored_style, wrapped),
    )
    names_are_stored = not optimizer.unnamed and (with_names or style != "indices")
    other = {key: value for key, value in stored_style["other"].items() if key != ORDER_LOST or not names_are_stored}
    if style != "flat":
        return {**tree, **other}
    flat = {f"state.{name}.{slot}": value for name, slots in tree["state"].items() for slot, value in slots.items()}
    for group in tree["param_groups"]:
        settings = {key: value for key, value in group.items() if key != "params"}
        flat |= {f"param_groups.{name}.{key}": value for name in group["params"] for key, value in settings.items()}
    return {**flat, **other}


def _same_weights(checkpoint: Checkpoint, native: dict[str, Any] | None) -> bool:
    return native is not None and native["names"] == list(checkpoint.weights)


def _apply_nesting(paths: Mapping[str, Path], moves: Any) -> dict[str, Path]:
    result = dict(paths)
    for move in moves:
        old, equals, new = move.partition("=")
        before, after = (tuple(key.split(".")) if key else () for key in (old, new))
        below = [key for key, path in paths.items() if tuple(map(str, path[: len(before)])) == before]
        if not (equals and below) or any(not after and len(paths[key]) == len(before) for key in below):
            tops = shorten(dict.fromkeys(path[0] for path in paths.values()), 8)
            raise UsageError(f"--nest {move} is not OLD=NEW with OLD a key of the output", remedy=f"Its keys: {tops}.")
        result |= {key: (*after, *paths[key][len(before) :]) for key in below}
    return result


def _require_every_rank(entries: Mapping[str, Any], saved_by: int | None, request: WriteRequest) -> None:
    """Each rank asks `dcp.load` for its own entry, as torchtitan's data loaders do."""
    if not (request.resharding and request.layout.dp):
        return
    if stuck := stuck_state(entries, request.layout.dp):
        request.report.lose(f"{stuck.problem}. {stuck.remedy}".removesuffix("."))
    elif (shared := shared_loader(entries)) and request.layout.dp != saved_by:
        request.report.add("note", f"{shared.problem}. {shared.remedy}")


def _report(checkpoint: Checkpoint, native: dict[str, Any] | None, request: WriteRequest) -> None:
    report = request.report
    lost = [name for name in checkpoint.native if name != NATIVE or native is None]
    if request.with_state and [name for name in lost if name != NATIVE or checkpoint.optimizers]:
        report.add("dropped", f"the source's {shorten(lost)}-specific settings and records, which DCP cannot store")
    if native and len(checkpoint.trainer.rng) > 1 and not isinstance(native["tree"].get("rng"), tuple):
        report.add(
            "dropped",
            "the RNG state of every rank but the first: DCP stores one value under each key, not one for each rank",
        )
    if checkpoint.naming:
        report.add(
            "note",
            f"the output has {checkpoint.naming} tensor names, which the loading model must have too; --names "
            "chooses others",
        )
