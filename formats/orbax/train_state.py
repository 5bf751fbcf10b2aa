"""What the entries of a saved pytree are: weights, optax's state, the step, PRNG keys, and the rest."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

from ckpttool.adapter import Checkpoint, ReadRequest, Tensor, faults

from .optax import Parameters, StateReader, is_state
from .trees import Path, Tree, count, leaves, number, unboxed

_MODELS = ("params", "model", "target", "variables")
_STATES = ("state", "train_state", "default", "items", "optimizer")
_STEPS = ("step", "global_step", "steps")
_RANDOM = re.compile(r"(.+_)?(p?rngs?|keys?)(_.+)?")
_AVERAGE = re.compile(r"(.+_)?ema(_.+)?")


def interpret(
    tree: Tree,
    format_name: str,
    file: object,
    request: ReadRequest,
    random_keys: Collection[Path] = (),
    items: Collection[str] = (),
) -> Checkpoint:
    """An array that is not recognised as something else is a weight, so that no export leaves it out."""
    checkpoint, entries = Checkpoint(), dict(_entries(unboxed(tree), ()))
    states = {path: node for path, node in entries.items() if isinstance(node, dict)}
    steps = [path for path in entries if path[-1] in _STEPS and _is_outside_model(path) and _is_count(entries[path])]
    is_training = bool(states or steps or items)
    arrays: dict[Path, Tensor] = {}
    rng, rest = dict[Path, Tensor](), dict[Path, Any]()
    has_model = any(not _is_outside_model(path) for path in entries if path not in states)
    for path, node in entries.items():
        if path in states:
            continue
        if not isinstance(node, Tensor) or path in steps:
            rest[path] = node
        elif _is_random(path, node, random_keys):
            rng[path] = node
        elif is_training and has_model and not node.ndim and _is_outside_model(path):
            rest[path] = node
        else:
            arrays[path] = node
    averages = {path for path in arrays if has_model and _is_average(path)}
    weights = {path: tensor for path, tensor in arrays.items() if path not in averages}
    names = _names(list(weights), is_training, items)
    checkpoint.weights = _by_name([((names[path],), tensor) for path, tensor in weights.items()], file)
    checkpoint.extras = _by_name([(path, arrays[path]) for path in arrays if path in averages], file)
    checkpoint.trainer.rng = [_by_name(rng.items(), file)] if rng else []
    if steps:
        checkpoint.trainer.step = count(rest.pop(min(steps, key=len)))
    checkpoint.trainer.epoch = next((number(rest[path]) for path in rest if path[-1] == "epoch"), None)
    parameters = Parameters(weights if states else {}, names)
    # Looking the fact up would mark it as applied, and the core is to apply it.
    assumed = dict(request.facts.items()).get("optimizer")
    for root, node in () if request.weights_only else states.items():
        reader = StateReader(root, node, parameters, assumed)
        rest |= reader.rest
        _add_optimizers(checkpoint, reader, file)
    if rest:
        plain = {path: value if (value := number(node)) is not None else node for path, node in rest.items()}
        checkpoint.native[format_name] = {"tree": _by_name(plain.items(), file)}
    return checkpoint


def _add_optimizers(checkpoint: Checkpoint, reader: StateReader, file: object) -> None:
    trainer = checkpoint.trainer
    for optimizer in reader.optimizers:
        if not optimizer.state and optimizer.step is None:
            continue
        checkpoint.optimizers.append(optimizer)
        if trainer.step is None:
            trainer.step = optimizer.step
        elif reader.skips_steps and optimizer.step is not None and optimizer.step < trainer.step:
            optimizer.rule["extra_steps"] = optimizer.step - trainer.step
        if trainer.learning_rate is None and optimizer.groups:
            trainer.learning_rate = optimizer.groups[0].settings.get("lr")
        if optimizer.state and not (optimizer.kind or reader.assumed) and (kind := optimizer.presumed_kind()):
            message = f"optax does not record its optimizer, so it is taken to be {kind}, whose slots it has"
            checkpoint.findings.append(faults.ASSUMED.finding(message, file=file))
            optimizer.kind = kind


def _entries(tree: Tree, path: Path) -> Iterator[tuple[Path, Any]]:
    """The leaves, and each optimizer's state whole."""
    for key, node in tree.items():
        if "params" not in path and is_state(key, node):
            yield (*path, key), node
        elif isinstance(node, dict):
            yield from _entries(node, (*path, key))
        else:
            yield from leaves(node, (*path, key))


def _is_count(node: object) -> bool:
    return (step := count(node)) is not None and step >= 0


def _is_outside_model(path: Path) -> bool:
    """A whole TrainState may be saved under `model`, with its step."""
    return not any(key in _MODELS for key in path) or (path[:-1] == ("model",) and path[-1] in _STEPS)


def _is_random(path: Path, tensor: Tensor, typed: Collection[Path]) -> bool:
    is_typed = path in typed or (*path, "value") in typed
    is_named = "rngs" in path or bool(_RANDOM.fullmatch(path[-1]))
    return is_typed or (tensor.dtype.name == "uint32" and is_named)


def _is_average(path: Path) -> bool:
    """`ema_params`, or `ema` around a model. Inside a model it is a layer's name."""
    for key in path[:-1]:
        if key in _MODELS or _AVERAGE.fullmatch(key):
            return key not in _MODELS
    return False


def _names(paths: list[Path], is_training: bool, items: Collection[str]) -> dict[Path, str]:
    """The paths without the wrappers around the model, such as `state.params`."""
    wrappers, depth = {*_MODELS, *_STATES, *items} if is_training else {"params", "variables"}, 0
    while paths and all(len(path) > depth + 1 for path in paths) and len({path[depth] for path in paths}) == 1:
        if (key := paths[0][depth]) not in wrappers:
            break
        # Below these come the model's own names, which may start with `model`.
        wrappers = {"params"} if key in ("params", "model") else wrappers
        depth += 1

    def without_params(path: Path) -> Path:
        """flax's other collections, such as `batch_stats`, keep their names."""
        is_wrapper = len(path) > 1 and path[0] in ("params", "variables")
        return without_params(path[1:]) if is_wrapper else path

    names = {path: ".".join(without_params(path[depth:])) for path in paths}
    return names if len({*names.values()}) == len(paths) else {path: ".".join(path) for path in paths}


def _by_name(entries: Collection[tuple[Path, Any]], file: object) -> dict[str, Any]:
    named = {".".join(path): value for path, value in entries}
    if len(named) < len(entries):
        raise faults.MALFORMED.error("two of its entries have the same name once their keys are joined", file=file)
    return named
