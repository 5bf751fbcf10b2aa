"""Renaming, fusing, splitting and dropping weights, with optimizer slots, groups and ties following along."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .. import faults
from ..errors import RefusedError
from ..tensors.elementwise import Mapped, changes_values
from ..tensors.inert import walk
from ..tensors.tensor import Tensor
from ..text import shorten
from .checkpoint import Checkpoint, Group, Optimizer, Replicas

_STEP_SLOTS = ("step", "mu_product", "eta", "mu")
"""Scalar slots that depend on the count of updates alone."""
_WRAPPERS = frozenset(("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"))
_COUNT = "n_averaged"
_WEIGHTS_ONLY = "Pass --weights-only to leave the optimizer behind."


class Move(NamedTuple):
    """Weights `sources` become `targets` through `transform`. With no transform it is a renaming, or a removal.

    Slots move with the elements. A transform that computes a weight from itself applies only to it and its master.
    """

    sources: Sequence[str]
    targets: Sequence[str]
    transform: Callable[[list[Tensor]], Sequence[Tensor]] | None = None


@dataclass(frozen=True)
class Copies:
    """A transform that repeats a weight. Its slots follow whatever their shapes, a factored moment's too."""

    number: int

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        # Distinct objects, since a writer may store one object once and so tie the copies.
        return [copy(tensors[0]) for _ in range(self.number)]


def has_shape_of(slot: object, weight: Tensor) -> bool:
    return isinstance(slot, Tensor) and slot.shape == weight.shape


def rearrange(checkpoint: Checkpoint, moves: Iterable[Move]) -> Checkpoint:
    """Apply the moves all at once. Weights that no move names stay as they are."""
    by_source = {name: move for move in moves for name in move.sources}
    if packed := [name for name, move in by_source.items() if name in checkpoint.packed and move.transform]:
        raise RefusedError(f"sparse or quantized weights cannot be rearranged: {shorten(packed)}")

    def new_names(names: Iterable[str]) -> list[str]:
        targets = (by_source[name].targets if name in by_source else [name] for name in names)
        return list(dict.fromkeys(new for each in targets for new in each))

    for alias, owner in checkpoint.ties.items():
        _require_alike(
            checkpoint.ties, by_source.get(alias, Move([alias], [alias])), by_source.get(owner, Move([owner], [owner]))
        )
    weights = _apply_moves(
        checkpoint.weights, by_source, lambda move: _apply(move, [checkpoint.weights[n] for n in move.sources])
    )
    ties = {
        new: kept
        for alias, owner in checkpoint.ties.items()
        for new, kept in zip(new_names([alias]), new_names([owner]), strict=False)
    }
    _refuse_collisions([*weights, *ties])

    def move_state(optimizer: Optimizer) -> Optimizer:
        settings = optimizer.settings_of()
        state = _apply_moves(
            optimizer.state, by_source, lambda move: _move_slots(move, optimizer, settings, checkpoint.weights)
        )
        placed: set[str] = set()
        groups = []
        for group in optimizer.groups:
            groups.append(Group([name for name in new_names(group.params) if name not in placed], group.settings))
            placed.update(groups[-1].params)
        return replace(optimizer, state=state, groups=groups)

    def new_keys(key: str) -> list[str]:
        kind, _, rest = key.partition("/")
        name, slash, slot = rest.rpartition("/") if kind == "optim" else (rest, "", "")
        return [f"{kind}/{new}{slash}{slot}" for new in new_names([name])[:1]]

    return replace(
        checkpoint,
        weights=weights,
        ties=ties,
        optimizers=[move_state(optimizer) for optimizer in checkpoint.optimizers],
        packed={new: form for name, form in checkpoint.packed.items() for new in new_names([name])},
        replicas=[
            *(copies._replace(key=key) for copies in checkpoint.replicas for key in new_keys(copies.key)),
            *_fused_steps(checkpoint, by_source),
        ],
    )


def _fused_steps(checkpoint: Checkpoint, by_source: Mapping[str, Move]) -> Iterator[Replicas]:
    """Weights that become one share the first one's step, though an expert that got no tokens may be behind."""
    for name, (sources, targets, _) in by_source.items():
        if len(sources) < 2 or name != sources[0] or not targets:
            continue
        for optimizer in checkpoint.optimizers:
            steps: list[tuple[str, Any]] = [(n, optimizer.state.get(n, {}).get("step")) for n in sources]
            if all(isinstance(step, Tensor) for _, step in steps) and len({(s.dtype, s.shape) for _, s in steps}) == 1:
                yield Replicas(f"optim/{targets[0]}/step", steps, faults.STEPS_MERGED)


def _require_alike(ties: Mapping[str, str], alias: Move, owner: Move) -> None:
    """Refuse to fuse or split the two names of a tied weight in different ways."""
    same_sources = [ties.get(name) for name in alias.sources] == list(owner.sources)
    if alias.targets and owner.targets and not (same_sources and len(alias.targets) == len(owner.targets)):
        message = f"{shorten(alias.sources)} and {shorten(owner.sources)} are tied, but would not be arranged alike"
        raise RefusedError(message, remedy="Keep the source's names, or save the model without that tie.")


def _apply_moves(
    values: Mapping[str, Any], by_source: dict[str, Move], run: Callable[[Move], Sequence[Any]]
) -> dict[str, Any]:
    pairs: list[tuple[str, Any]] = []
    done: set[int] = set()
    for name, value in values.items():
        move = by_source.get(name)
        if move is None or (move.transform is None and move.targets):
            pairs.append((move.targets[0] if move else name, value))
        elif move.targets and id(move) not in done:
            done.add(id(move))
            pairs += zip(move.targets, run(move), strict=True)
    _refuse_collisions([name for name, _ in pairs])
    return dict(pairs)


def _apply(move: Move, tensors: list[Tensor]) -> Sequence[Tensor]:
    try:
        return move.transform(tensors) if move.transform else tensors
    except (ValueError, IndexError) as error:
        remedy = "Check the facts given by --config or --assume."
        raise RefusedError(
            f"it does not fit the model's description: {error}", tensor=move.sources[0], remedy=remedy
        ) from error


def _move_slots(
    move: Move, optimizer: Optimizer, settings: dict[str, dict[str, Any]], weights: dict[str, Tensor]
) -> list[dict[str, Any]]:
    entries = [optimizer.state.get(name, {}) for name in move.sources]
    first = move.sources[0]
    if any(entry.keys() != entries[0].keys() for entry in entries) or any(
        settings.get(name) != settings.get(first) for name in move.sources
    ):
        message = f"{shorten(move.sources)} must be fused, but the optimizer does not treat them alike"
        raise RefusedError(message, remedy=_WEIGHTS_ONLY)
    moved: list[dict[str, Any]] = [{} for _ in move.targets]
    for slot, value in entries[0].items():
        if has_shape_of(value, weights[first]) or (isinstance(move.transform, Copies) and isinstance(value, Tensor)):
            results: Sequence[Any] = _move_slot(move, slot, [entry[slot] for entry in entries])
        else:
            require_scalar(first, slot, value)
            if len(entries) > 1 and slot not in _STEP_SLOTS and value is not None:
                message = f"{shorten(move.sources)} must be fused, but the optimizer keeps a {slot} of its own for each"
                raise RefusedError(message, remedy=_WEIGHTS_ONLY)
            results = [value] * len(moved)
        for entry, result in zip(moved, results, strict=True):
            entry[slot] = result
    return moved


def _move_slot(move: Move, slot: str, tensors: list[Tensor]) -> Sequence[Tensor]:
    results = _apply(move, tensors)
    if slot == "master" or not changes_values(tensors, results):
        return results
    if len(tensors) == len(results) == 1 and slot != "master_remainder":
        node = results[0]
        while isinstance(node, Mapped) and node is not tensors[0]:
            node = node.inputs[0]
        if node is tensors[0]:
            return tensors
    message = f"its values would change, and it is not known how its optimizer slot {slot} should follow"
    raise RefusedError(message, tensor=move.sources[0], remedy=_WEIGHTS_ONLY)


def require_scalar(name: str, slot: str, value: object) -> None:
    """A slot that is neither a scalar nor shaped like its weight, as a factored or quantized moment, cannot follow."""
    for path, node in walk(value):
        # A pickled numpy array holds its values as bytes.
        if (isinstance(node, Tensor) and node.numel > 1) or (isinstance(node, bytes) and len(node) > 16):
            form = (
                "holds nested tensors that are not one value for each weight"
                if path
                else f"has shape {list(getattr(node, 'shape', ()))}"
            )
            message = f"its optimizer slot {slot} {form}, so it cannot be rearranged with the weight"
            raise RefusedError(message, tensor=name, remedy=_WEIGHTS_ONLY)


def require_names(checkpoint: Checkpoint, why: str) -> None:
    """Refuse to go on with optimizer entries whose parameters are unknown. `why` completes "... are needed"."""
    for optimizer in checkpoint.optimizers:
        if unnamed := optimizer.unnamed:
            reason = f" ({optimizer.named_by})" if optimizer.named_by else ""
            # Where the reason is the model's type, neither flag can help.
            flags = (
                "Say what was frozen with --frozen, give the order with --param-order or an adapter's base model with "
                "--config, or pass --weights-only. For a custom model, or one saved by a transformers that is newer "
                "than ckpttool, run `ckpttool catalogue FOLDER` first."
            )
            raise RefusedError(
                f"the optimizer's entries {shorten(unnamed)} have no parameter names{reason}, which are needed {why}",
                remedy="Give the model's type, or pass --weights-only." if "model_type" in reason else flags,
            )


def _refuse_collisions(names: list[str]) -> None:
    if len(set(names)) != len(names):
        twice = [name for name, count in Counter(names).items() if count > 1]
        raise RefusedError(f"two tensors would both be named {shorten(twice)}", remedy="Rename or exclude one of them.")


def rename_weights(checkpoint: Checkpoint, new_name: Callable[[str], str]) -> Checkpoint:
    names = [*checkpoint.weights, *checkpoint.ties]
    return rearrange(checkpoint, [Move([name], [new]) for name in names if (new := new_name(name)) != name])


def drop_weights(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """Drop weights and their optimizer state. A tied tensor lives on under an alias that stays."""
    new_owners = {
        owner: alias for alias, owner in reversed(checkpoint.ties.items()) if owner in names and alias not in names
    }
    gone = [Move([name], []) for name in [*names, *new_owners.values()] if name not in new_owners]
    return rearrange(checkpoint, [*gone, *(Move([owner], [alias]) for owner, alias in new_owners.items())])


def unwrapped_names(names: Collection[str]) -> dict[str, str]:
    """Each name without what DDP, FSDP, torch.compile and AveragedModel put in it, unless two would then collide."""
    joined = ".".join(names)
    if not any(wrapper in joined for wrapper in ("module", *_WRAPPERS)):
        return dict(zip(names, names, strict=True))
    parts = [[part for part in name.split(".") if part not in _WRAPPERS] for name in names]
    while (inner := [name for name in parts if name != [_COUNT]]) and all(n[0] == "module" and n[1:] for n in inner):
        parts = [name[1:] or name for name in parts]
    plain = [".".join(name) for name in parts]
    return dict(zip(names, plain if len(set(plain)) == len(plain) else names, strict=True))


def wrapper_entries(names: Collection[str]) -> list[str]:
    """The names that belong to a wrapper and not to the model in it: AveragedModel's count of its updates."""
    plain = unwrapped_names(names)
    return [name for name in names if plain[name] == _COUNT] if list(plain) != list(plain.values()) else []
