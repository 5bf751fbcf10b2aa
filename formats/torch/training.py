"""Finding the model, optimizers, scheduler and step in whatever a training script saved, by their structure."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Location,
    ReadRequest,
    Ref,
    Tensor,
    map_tree,
    shorten,
    tree_json,
    unwrapped_names,
    walk,
    wrapper_entries,
)

from ..codecs.flat import apply_note
from ..codecs.pickles.numpy_values import count, number
from ..codecs.rank_files import shard_findings
from . import LIGHTNING_VERSION
from .container import load_file
from .finding import Path, containers, dotted, find_model, is_bookkeeping
from .naming import name_entries, parameter_shape
from .optimizers import is_optimizer, is_scheduler, learning_rate, read_optimizer, style_of
from .state_dicts import add_weights, is_tensor
from .tensors import unwrap_parameter

NATIVE = "torch"
ORDER_LOST = "state_dict_is_unordered"
"""Marks an unnamed optimizer whose weights came from another format, so their order cannot name its entries."""
_STEP_KEYS = (
    *("global_step", "global_steps", "step", "steps"),
    *("iter_num", "iteration", "num_updates", "train_step", "iter"),
)
_LOSS_KEYS = ("best_loss", "best_val_loss")


def read_file(path: Location, request: ReadRequest) -> Checkpoint:
    loaded = load_file(path, keep_parameters=True)
    checkpoint = interpret(loaded.tree, path, request, note=loaded.note)
    loaded.into(checkpoint)
    checkpoint.findings += shard_findings(tree_json.parse(loaded.note or "{}"), path)
    if loaded.is_script:
        # The code is not kept, and the objects mean nothing without it.
        del checkpoint.native[NATIVE]
        checkpoint.details["kind"] = "TorchScript; only its tensors are read"
    return checkpoint


def interpret(tree: Any, file: object, request: ReadRequest, *, note: bytes | None = None) -> Checkpoint:
    """The checkpoint in a tree. `native` keeps the tree, with a `Ref` in place of each weight and optimizer."""
    checkpoint = Checkpoint()
    nodes = list(containers(tree))
    root, models = find_model(nodes, request.options.get("model_key"))
    prefixes = {model.path: "" if model.path == root else f"{dotted(model.path[len(root) :])}." for model in models}
    named: dict[str, Any] = {}
    spellings: dict[str, dict[str, str]] = {}
    for model in models:
        prefix = prefixes[model.path]
        names, of_wrapper = unwrapped_names(model.tensors), wrapper_entries(model.tensors)
        spellings[prefix] = {name: prefix + plain for name, plain in names.items() if name not in of_wrapper}
        named |= {ours: model.tensors[name] for name, ours in spellings[prefix].items()}
    add_weights(checkpoint, named, file)
    refs = {id(named[name]): Ref("weight", name) for name in checkpoint.weights}

    styles = []
    for _, node in nodes:
        if is_optimizer(node):
            refs[id(node)] = Ref("optimizer", len(checkpoint.optimizers))
            owners = _networks_of_names(node, spellings, checkpoint)
            checkpoint.optimizers.append(
                read_optimizer(node, {n: spellings[prefix][n] for n, prefix in owners.items()})
            )
            # The prefixes of the networks, which its own names of parameters lack.
            omitted = sorted(set(owners.values()) - {""}, reverse=True)
            styles.append(({"omitted_prefixes": omitted} if omitted else {}) | style_of(node))
    others = checkpoint.extras if models else checkpoint.weights
    for where, node in walk(map_tree(tree, lambda node: refs.get(id(node), node))):
        if isinstance(node, Tensor) and id(node) not in refs and not (models and is_bookkeeping(where, node)):
            name = dotted(where).removesuffix(".args.0") or "tensor"
            name += f"#{len(others)}" if name in others else ""
            others[name] = node
            refs[id(node)] = Ref("extra" if models else "weight", name)
    if isinstance(tree, dict) and isinstance(sizes := tree.get("model_args"), dict):
        checkpoint.config = {key: sizes[key] for key in ("n_head", "n_layer", "n_embd") if type(sizes.get(key)) is int}
    if note:
        apply_note(checkpoint, note)
    name_entries(checkpoint, request, stored_order=not any(ORDER_LOST in style["other"] for style in styles))
    progress = _read_trainer_state(checkpoint, nodes)

    wrapped = {ours: name for names in spellings.values() for name, ours in names.items() if not ours.endswith(name)}
    if wrapped:
        plain, name = next(iter(wrapped.items()))
        prefix = name.removesuffix(plain) if name.endswith(plain) else name
        checkpoint.wrapper_prefix = checkpoint.details["wrapper prefix"] = prefix
    if keys := [dotted(root)] if root else [dotted(model.path) for model in models if model.path]:
        checkpoint.details["model key"] = shorten(keys)
    if isinstance(tree, dict) and checkpoint.details.get("model key"):
        inside = {model.path[0] for model in models if model.path}
        entries = (
            f"{key} = {value!r:.30}" if isinstance(value, int | float | str) else key
            for key, value in tree.items()
            if key not in inside
        )
        checkpoint.details["other keys"] = shorten(entries, 20)
        if copies := _other_models(checkpoint):
            checkpoint.details["other models"] = f"{shorten(copies)}; --model-key {copies[0]} takes that as the model"
    checkpoint.native[NATIVE] = {
        "tree": map_tree(tree, lambda node: refs.get(id(node), node)),
        "models": list(prefixes.items()),
        "names": list(checkpoint.weights),
        "ties": dict(checkpoint.ties),
        "wrapped": wrapped,
        "optimizers": styles,
        "progress": progress,
    }
    return checkpoint


def _other_models(checkpoint: Checkpoint) -> list[str]:
    """The keys that hold at least half as many tensors as the model, such as an EMA copy."""
    counts = Counter(name.partition(".")[0] for name in checkpoint.extras)
    return [key for key, count in counts.items() if 2 * count >= len(checkpoint.weights) and count > 1]


def _networks_of_names(
    node: dict[str, Any], spellings: dict[str, dict[str, str]], checkpoint: Checkpoint
) -> dict[str, str]:
    """For each parameter name in an optimizer, the prefix of the network that it belongs to.

    If several networks have the name, such as `0.weight`, only one may have all the optimizer's names and shapes.
    """
    if len(spellings) == 1:
        ((prefix, names),) = spellings.items()
        return dict.fromkeys(names, prefix)
    optimizer, weights = read_optimizer(node), checkpoint.with_aliases()
    shapes = {name: parameter_shape(optimizer.state.get(name, {})) for name in [*optimizer.params, *optimizer.state]}
    fitting = [
        prefix
        for prefix, names in spellings.items()
        if all(name in names and shape in (None, weights[names[name]].shape) for name, shape in shapes.items())
    ]
    holders = {name: [prefix for prefix in fitting or spellings if name in spellings[prefix]] for name in shapes}
    return {name: found[0] for name, found in holders.items() if len(found) == 1}


def _read_trainer_state(checkpoint: Checkpoint, nodes: list[tuple[Path, Any]]) -> dict[str, Any]:
    """Returns where the step and the scheduler are, so that a rewrite can bring them up to date."""
    trainer = checkpoint.trainer
    shallow_first = sorted((item for item in nodes if isinstance(item[1], dict)), key=lambda item: len(item[0]))
    trainer.scheduler = next((node for _, node in shallow_first if is_scheduler(node)), None)
    # Settings such as `config["steps"]` are a run's plan, not its progress.
    places = {
        path: node
        for path, node in shallow_first
        if not is_scheduler(node)
        and not any(re.search("config|cfg|args|param|opt|loops|callbacks", str(key).lower()) for key in path)
        and (not path or not all(map(is_tensor, node.values())) or len(node) < 8)
    }

    def find(keys: tuple[str, ...], convert: Any) -> Any:
        values = (convert(unwrap_parameter(node[key])) for node in places.values() for key in keys if key in node)
        return next((value for value in values if value is not None), None)

    trainer.step = find(_STEP_KEYS, count)
    counts_each_optimizer = any(LIGHTNING_VERSION in node for node in places.values())
    if trainer.step is None or (counts_each_optimizer and len(checkpoint.optimizers) > 1):
        trainer.step = next((optimizer.step for optimizer in checkpoint.optimizers if optimizer.step is not None), None)
    trainer.epoch, trainer.loss, trainer.best_loss = (
        find(keys, number) for keys in (("epoch",), ("loss",), _LOSS_KEYS)
    )
    scalers = (node for _, node in shallow_first if "growth_factor" in node)
    trainer.loss_scale = next((number(node.get("scale")) for node in scalers), None)
    trainer.rng = find(("rng",), lambda node: node if isinstance(node, list) else None) or []
    trainer.learning_rate = learning_rate(checkpoint)
    counters = ((path, key) for path, node in places.items() for key in _STEP_KEYS if key in node)
    return {
        "step": trainer.step,
        "counters": [
            (path, key) for path, key in counters if count(unwrap_parameter(places[path][key])) == trainer.step
        ],
        "scheduler": next((path for path, node in shallow_first if node is trainer.scheduler), None),
    }
