"""--set in the tree that a script or Lightning saved."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ckpttool.adapter import Change, Checkpoint, map_tree, walk, with_extra_steps
from ckpttool.architectures import dimension

from . import LIGHTNING, LIGHTNING_VERSION
from .training import NATIVE

_SCHEDULER = re.compile("sched", re.IGNORECASE)


def with_change(checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
    if change.about == "model":
        return with_model_change(checkpoint, change)
    if change.about == "run" and change.key not in ("step", "samples"):
        return None
    native, is_placed = dict(checkpoint.native), False
    for name, entry in (NATIVE, "tree"), (LIGHTNING, "state"):
        if own := change.before.native.get(name):
            tree, found = changed_tree(own[entry], checkpoint, change)
            native[name], is_placed = {**own, entry: tree}, is_placed or found
    if change.is_output and change.key == "samples" and not is_placed:
        raise change.refusal("the script saves no count of samples", "Skip the samples in the script, or --set step.")
    if change.is_output and change.key == "learning_rate" and not checkpoint.trainer.scheduler:
        change.report.add("note", "no scheduler is stored, so a script that computes the rate itself must change too")
    if change.is_output and change.key == "step":
        checkpoint = replace(checkpoint, optimizers=list(map(with_extra_steps, checkpoint.optimizers)))
    return replace(checkpoint, native=native)


def with_model_change(checkpoint: Checkpoint, change: Change) -> Checkpoint:
    """For a format whose loader fills a model that the script has built."""
    is_in_tensors = change.key.endswith("tie_word_embeddings")
    is_recorded = any(dimension({key: 1}, change.key) for key in model_arguments(change.before))
    if change.is_output and not is_in_tensors and not is_recorded:
        remedy = "Change it where the script builds the model, or write a model folder with --to hf."
        raise change.refusal("this output stores no config that its loader reads", remedy)
    return checkpoint


def model_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """nanoGPT builds the resumed model from these."""
    tree = checkpoint.native.get(NATIVE, {}).get("tree")
    found = tree.get("model_args") if isinstance(tree, dict) else None
    return found if isinstance(found, dict) else {}


def changed_tree(stored: Any, checkpoint: Checkpoint, change: Change) -> tuple[Any, bool]:
    """A copy with the change in its schedulers, counters and recorded settings, and whether it records the value."""
    tree, is_placed = map_tree(stored, lambda node: node), False
    nodes = {id(node): (path, node) for path, node in reversed([*walk(tree)]) if isinstance(node, dict)}.values()
    schedulers = [node for path, node in nodes if "_schedulers" not in path and _is_scheduler(path, node)]
    for node in schedulers if change.key == "learning_rate" else ():
        node.update(change.scheduler(node))
    if change.key == "step":
        _move_schedulers([node for node in schedulers if "last_epoch" in node], checkpoint, change)
        if isinstance(tree, dict):
            _move_counters(tree, checkpoint, change)
        change = change._replace(key="samples", value=checkpoint.trainer.samples, old=change.before.trainer.samples)
    own = {id(inner) for node in schedulers for _, inner in walk(node)}
    for _, node in nodes:
        if id(node) not in own and change.value is not None:
            node.update(found := change.record(node))
            is_placed = is_placed or bool(found)
    return tree, is_placed


def _is_scheduler(path: tuple[Any, ...], node: dict[Any, Any]) -> bool:
    return "last_epoch" in node or (len(path) == 1 and bool(_SCHEDULER.search(str(path[0]))))


def _move_schedulers(nodes: list[dict[str, Any]], checkpoint: Checkpoint, change: Change) -> None:
    new, counting = checkpoint.trainer.scheduler or {}, [node for node in nodes if "patience" not in node]
    if counting[1:] or (counting and "last_epoch" not in new):
        change.report.lose("it has several schedulers, or an unknown one, which would stay where they are")
    elif counting:
        counting[0].update(
            {k: new[k] for k in ("last_epoch", "_step_count", "_last_lr") if k in counting[0] and k in new}
        )


def _move_counters(tree: dict[Any, Any], checkpoint: Checkpoint, change: Change) -> None:
    """Lightning takes its step from the loops, and not from `global_step`."""
    tree.update(change.record(tree))
    if LIGHTNING_VERSION not in tree:
        return
    if len(checkpoint.optimizers) > 1:
        raise change.refusal("Lightning sums the steps of several optimizers", "Set it in the script.")
    for path, node in walk(tree.get("loops", {}).get("fit_loop")):
        if isinstance(node, dict) and "_batches_that_stepped" in node:
            node["_batches_that_stepped"] = max(node["_batches_that_stepped"] + change.value - change.old, 0)
        is_count = path[-2:] == ("step", "total") or (path[-1:] == ("total",) and "optim_step_progress" in str(path))
        is_idle = not change.old and "manual" in str(path)
        if is_count and isinstance(node, dict) and node.get("completed") == change.old and not is_idle:
            node.update(dict.fromkeys(node, change.value))
