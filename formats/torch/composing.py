"""A checkpoint as the tree that a training script would save: in its original nesting if it had one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Optimizer,
    Ordered,
    Ref,
    RefusedError,
    Segment,
    Tensor,
    TrainerState,
    WriteRequest,
    full,
    in_torch_terms,
    map_tree,
    shorten,
    walk,
    wrapper_entries,
)
from ckpttool.architectures import dimension

from ..codecs.flat import note_of
from ..codecs.pickles.numpy_values import number, numpy_tensor
from ..codecs.spellings import stored_names
from . import LIGHTNING_VERSION
from .container import save
from .finding import dotted
from .optimizers import names_were_given, optimizer_tree, torch_groups
from .state_dicts import is_tensor
from .training import NATIVE, ORDER_LOST

_REMOVED = Ref("gone")


def compose_file(checkpoint: Checkpoint, request: WriteRequest) -> list[Segment]:
    return save(compose(checkpoint, request), request, note_of(checkpoint))


def state_dict(checkpoint: Checkpoint) -> Ordered:
    """Tied names share one tensor, and sparse and quantized tensors have their stored form."""
    stored = {
        name: checkpoint.packed[name].tree if name in checkpoint.packed else t for name, t in checkpoint.weights.items()
    }
    return Ordered({**stored, **{alias: stored[owner] for alias, owner in checkpoint.ties.items()}})


def compose(checkpoint: Checkpoint, request: WriteRequest) -> Any:
    native = checkpoint.native.get(NATIVE)
    if native and not request.with_state:
        return _model_alone(native, checkpoint, request)
    if native and len(native["optimizers"]) == len(checkpoint.optimizers):
        return _fill_tree(native, checkpoint, request)
    if request.name.endswith(".ckpt") and any(LIGHTNING_VERSION in path for path, _ in walk(checkpoint.native)):
        request.report.lose(
            "Lightning saved this run, and would not load this file: its own entries cannot be put together yet",
            "Name the output .pt for a plain PyTorch file.",
        )
    optimizers = [
        optimizer_tree(_complete_optimizer(o, checkpoint, request), with_names=True)
        | ({ORDER_LOST: True} if o.unnamed else {})
        for o in checkpoint.optimizers
    ]
    tree = training_dict(checkpoint, optimizers, map_tree(checkpoint.trainer.rng, _array_as_list))
    return tree if len(tree) > 1 else tree["model"]


def training_dict(checkpoint: Checkpoint, optimizers: list[Any], rng: Any) -> dict[str, Any]:
    """The usual nesting, for a checkpoint that has none of its own."""
    trainer = checkpoint.trainer
    state = {
        "model": state_dict(checkpoint),
        "optimizer": optimizers[0] if len(optimizers) == 1 else optimizers or None,
        "scheduler": trainer.scheduler,
        "step": trainer.step,
        "epoch": trainer.epoch,
        "rng": rng or None,
        "extra": checkpoint.extras or None,
    }
    return {key: value for key, value in state.items() if value is not None}


def _complete_optimizer(optimizer: Optimizer, checkpoint: Checkpoint, request: WriteRequest) -> Optimizer:
    optimizer = in_torch_terms(optimizer, request.report)
    # Leave unnamed or ungrouped slots unchanged: no script's optimizer could load them by position.
    if optimizer.unnamed or not optimizer.groups:
        return optimizer
    if not optimizer.presumed_kind():
        # Every PyTorch optimizer has a rate in its groups, so one without is another framework's.
        if any("lr" not in group.settings for group in optimizer.groups):
            slots = shorten(sorted(optimizer.slot_names()), 6) or "no slots"
            request.report.lose(
                f"the optimizer ({slots}) is of no kind that PyTorch has, so its groups lack the settings, "
                "such as lr, that load_state_dict needs",
                "Pass --weights-only, or --to safetensors --with-state to keep its tensors as they are.",
            )
        return optimizer
    groups = torch_groups(optimizer, checkpoint, "load_state_dict", request.report)
    return replace(optimizer, groups=groups)


def _model_alone(native: dict[str, Any], checkpoint: Checkpoint, request: WriteRequest) -> Any:
    """The state dict alone, with its `_metadata` and its entries that are not tensors."""
    path, prefix = native["models"][0] if len(native["models"]) == 1 else ((), None)
    node = reduce(getitem, path, native["tree"])
    if prefix != "" or not isinstance(node, Ordered) or node.state is None or native["wrapped"]:
        return state_dict(checkpoint)
    return _fill_tree({**native, "tree": node, "models": [((), "")], "progress": {}}, checkpoint, request)


def _array_as_list(node: Any) -> Any:
    """`torch.load` refuses numpy arrays by default, and numpy takes a generator's key as a list too."""
    array = numpy_tensor(node)
    return node if array is None else array.numpy().tolist()


def _fill_tree(native: dict[str, Any], checkpoint: Checkpoint, request: WriteRequest) -> Any:
    weights = state_dict(checkpoint)
    wrapped = {} if request.unwrap else stored_names(native["wrapped"], checkpoint)
    same_model = (native["names"], native["ties"], native["wrapped"]) == (
        list(checkpoint.weights),
        checkpoint.ties,
        wrapped,
    )
    if not wrapped.keys() >= weights.keys() and not same_model:
        wrapped = {}
    if wrapped:
        request.report.add("note", "names keep their wrapper prefix, as in the source; --unwrap leaves it out")

    def fill(node: Any) -> Any:
        if not isinstance(node, Ref):
            return node
        if node.kind == "optimizer" and request.with_state:
            style, optimizer = native["optimizers"][node.key], checkpoint.optimizers[node.key]
            supplied = names_were_given(request.options)
            with_names = style["with_names"] or ((supplied or not same_model) and not style["by_name"])
            tree = optimizer_tree(
                optimizer, by_name=style["by_name"], with_names=with_names, spell=to_stored_name(style, wrapped)
            )
            return {**tree, **style["other"]}
        return (checkpoint.extras if node.kind == "extra" else weights).get(node.key, _REMOVED)

    tree = _drop_removed(map_tree(native["tree"], fill))
    _update_progress(tree, native.get("progress", {}), checkpoint.trainer)
    if checkpoint.is_edited and isinstance(tree, dict) and isinstance(sizes := tree.get("model_args"), dict):
        # nanoGPT builds the resumed model from these.
        sizes.update({key: new for key in sizes if (new := dimension(checkpoint.config, key)) is not None})
    if same_model:
        return tree
    models = native["models"] or [((), "")]
    shares: dict[str, dict[str, Any]] = {prefix: {} for _, prefix in models}
    for name, tensor in weights.items():
        prefix = max((prefix for prefix in shares if name.startswith(prefix)), key=len, default=None)
        if prefix is None:
            message = f"its new name belongs to none of the file's networks ({shorten(shares)})"
            raise RefusedError(
                message, tensor=name, remedy="Keep that prefix, or pass --weights-only for one state dict."
            )
        shares[prefix][wrapped.get(name, name.removeprefix(prefix))] = tensor
    for path, prefix in models:
        node = reduce(getitem, path, tree)
        if native["wrapped"] and not wrapped and isinstance(node, dict):
            for name in wrapper_entries(
                [key for key, value in node.items() if isinstance(key, str) and is_tensor(value)]
            ):
                request.report.add("dropped", f"{name}, which belongs to the wrapper and not to the model")
                del node[name]
        tree = _with_model(tree, path, shares[prefix], {id(tensor) for tensor in weights.values()}, request)
    elsewhere = [
        dotted(where)
        for where, node in walk(native["tree"])
        if isinstance(node, Ref) and node.kind == "weight" and node.key not in weights
        if not any(where[: len(path)] == path for path, _ in models)
    ]
    if elsewhere:
        request.report.add("dropped", f"{shorten(elsewhere)}, which shared storage with renamed or excluded weights")
    return tree


def to_stored_name(style: Mapping[str, Any], wrapped: Mapping[str, str]) -> Callable[[str], str]:
    """From our name of a parameter to the one that an optimizer of this style stores."""

    def spell(name: str) -> str:
        omitted = next((prefix for prefix in style.get("omitted_prefixes", ()) if name.startswith(prefix)), "")
        return wrapped.get(name, name.removeprefix(omitted))

    return spell


def _update_progress(tree: Any, progress: dict[str, Any], trainer: TrainerState) -> None:
    """Update the step and the scheduler in `tree`, in place. Training may have continued since it was read."""
    if trainer.step is not None and progress.get("step") not in (None, trainer.step):
        for path, key in progress["counters"]:
            node = reduce(getitem, path, tree)
            stored = node.get(key)
            node[key] = full(stored.dtype, stored.shape, trainer.step) if isinstance(stored, Tensor) else trainer.step
    if trainer.scheduler and progress.get("scheduler") is not None:
        node = reduce(getitem, progress["scheduler"], tree)
        if number(node["last_epoch"]) != number(trainer.scheduler.get("last_epoch")):
            node.update(trainer.scheduler)


def _drop_removed(tree: Any) -> Any:
    for node in [node for _, node in walk(tree) if isinstance(node, dict)]:
        for key in [key for key, value in node.items() if value is _REMOVED]:
            del node[key]
    return map_tree(tree, lambda node: None if node is _REMOVED else node)


def _with_model(
    node: Any, path: tuple[Any, ...], weights: dict[str, Any], placed: set[int], request: WriteRequest
) -> Any:
    """`placed` are the ids of all weights, which the node may still hold under their old names."""
    if path:
        changed = type(node)(node) if isinstance(node, dict) else list(node)
        changed[path[0]] = _with_model(node[path[0]], path[1:], weights, placed, request)
        return changed if isinstance(node, dict) else type(node)(changed)
    if isinstance(node, dict):
        model = type(node)({**weights, **{k: v for k, v in node.items() if k not in weights and id(v) not in placed}})
        if isinstance(node, Ordered) and isinstance(model, Ordered):
            model.state = node.state
        return model
    request.report.add(
        "dropped", "the pickled model object, since its weights' names changed; a state dict takes its place"
    )
    return Ordered(weights)
