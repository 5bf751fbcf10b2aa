"""Giving names to Megatron's optimizer state, which has only positions in groups or in flat buffers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Optimizer,
    Replicas,
    Tensor,
    cast,
    dtypes,
    expect,
    faults,
    file_of,
    has_shape_of,
)
from ckpttool.architectures import tie

from ..codecs.pickles.numpy_values import count, number
from ..torch.optimizers import describe
from ..torch.tensors import unwrap_parameter
from .buffers import Buffer
from .grid import Grid
from .groups import GROUP_SETTINGS, role_of_group, role_of_parameter, setting_of
from .names import EMBEDDING, HEAD, parse
from .rules import NATIVE, OPTIMIZER_DISPLACED, OPTIMIZER_UNMATCHED

Entry = tuple[str, str, Any]
"""A parameter's name, a slot's name, and one rank's part of the slot."""

_MASTERS = ("param", "fp32_param")


class UnmatchedError(Exception):
    """The optimizer is not the one that Megatron builds for the model."""


class SavedOptimizer(NamedTuple):
    """One optimizer of a chain, whichever of Megatron's classes saved it."""

    groups: list[dict[str, Any]]
    state: dict[Any, Any] | None
    """None for the distributed optimizer."""
    masters: list[list[Any]] | None
    grad_scaler: Any

    @classmethod
    def of(cls, tree: Mapping[str, Any]) -> SavedOptimizer:
        expect(tree, dict, "optimizer")
        inner = tree.get("optimizer") or tree.get("optimizer_state_dict") or tree
        masters = tree.get("fp32_from_fp16_params", tree.get("fp32_from_fp16"))
        expect(inner, {"param_groups?": [{"params?": [int]}], "state?": dict}, "optimizer")
        expect(masters or [], [list], "the optimizer's master weights")
        return cls(list(inner.get("param_groups") or ()), inner.get("state"), masters, tree.get("grad_scaler"))

    def step(self) -> int | None:
        state = self.state or {}
        first = next((entry for entry in state.values() if isinstance(entry, dict)), {})
        steps = (first.get("step"), state.get("common_step"), *(group.get("step") for group in self.groups))
        return next((step for step in map(count, steps) if step is not None), None)


def chain_of(tree: Any) -> list[Any]:
    """Several optimizers are saved as a list, or as a dict by position."""
    if isinstance(tree, dict) and tree and all(isinstance(key, int) for key in tree):
        return [tree[key] for key in sorted(tree)]
    return list(tree) if isinstance(tree, list) else [tree] if tree else []


def slot_name(stored: str, tensor: Tensor) -> str:
    """Precision-aware optimizers may keep only the low bits of a master weight, as integers."""
    return ("master" if tensor.dtype.is_float else "master_remainder") if stored in _MASTERS else stored


def group_members(
    groups: Sequence[Mapping[str, Any]], shards: Mapping[str, Tensor], args: Mapping[str, Any]
) -> list[list[str]]:
    """The members of each group, from parameters in the model's order."""
    roles = [role_of_group(group, position) for position, group in enumerate(groups)]
    for position, group in enumerate(groups):
        first = roles.index(roles[position])
        differs = any(setting_of(group, key) != setting_of(groups[first], key) for key in GROUP_SETTINGS)
        # The distributed optimizer does not list the members of its groups.
        if differs and group.get("params") != []:
            raise UnmatchedError(f"nothing says how groups {first} and {position} share their parameters")
    members: list[list[str]] = [[] for _ in groups]
    for name, shard in shards.items():
        role = role_of_parameter(name, shard, args)
        if role not in roles:
            raise UnmatchedError(f"no parameter group is meant for {name}")
        members[roles.index(role)].append(name)
    return members


def entries_by_position(
    stored: SavedOptimizer, shards: Mapping[str, Tensor], args: Mapping[str, Any]
) -> Iterator[Entry]:
    for position, (group, names) in enumerate(
        zip(stored.groups, group_members(stored.groups, shards, args), strict=True)
    ):
        if len(expect(group, {"params": list}, "an optimizer group")["params"]) != len(names):
            raise UnmatchedError(f"group {position} has {len(group['params'])} parameters, not {len(names)}")
        entries = [
            (name, slot, unwrap_parameter(value))
            for name, index in zip(names, group["params"], strict=True)
            for slot, value in expect((stored.state or {}).get(index, {}), dict, "an optimizer entry").items()
        ]
        if stored.masters is not None:
            expect(stored.masters, (list,) * len(stored.groups), "the optimizer's master weights")
            narrow, masters = [name for name in names if shards[name].dtype != dtypes.FLOAT32], stored.masters[position]
            if len(masters) != len(narrow):
                raise UnmatchedError(f"group {position} has {len(masters)} master weights, not {len(narrow)}")
            entries += [
                (name, "master", unwrap_parameter(master)) for name, master in zip(narrow, masters, strict=True)
            ]
        for name, slot, value in entries:
            if isinstance(value, Tensor) and slot != "step" and not has_shape_of(value, shards[name]):
                raise UnmatchedError(f"{name} has shape {list(shards[name].shape)}, but its {slot} {list(value.shape)}")
        yield from entries


def saved_buffers(tree: Mapping[Any, Any]) -> list[dict[str, Tensor]]:
    """The flat tensors of each buffer of a gathered distributed optimizer."""
    if not expect(tree, dict, "the distributed optimizer").get("buckets_coalesced"):
        raise UnmatchedError("its buckets are stored with their padding, as before Megatron Core 0.6")
    buffers = []
    saved = [by_dtype for key, by_dtype in tree.items() if isinstance(key, int)]
    for entry in (entry for by_dtype in expect(saved, [{object: dict}], "buffers") for entry in by_dtype.values()):
        buffers.append({slot: value for slot, value in entry.items() if isinstance(value, Tensor) and slot != "step"})
        for slot, flat in buffers[-1].items():
            if flat.shape != (entry.get("numel_unpadded", flat.numel),):
                message = f"its {slot} has shape {list(flat.shape)}, but numel_unpadded is {entry['numel_unpadded']}"
                raise faults.MALFORMED.error(message, file=file_of(flat))
    return buffers


def entries_in_buffers(saved: Sequence[Mapping[str, Tensor]], expected: Iterable[Buffer]) -> Iterator[Entry]:
    buffers = list(expected)
    if len(saved) != len(buffers):
        raise UnmatchedError(f"it has {len(saved)} flat buffers, not {len(buffers)}")
    for slots, buffer in zip(saved, buffers, strict=True):
        for slot, flat in slots.items():
            if flat.numel != buffer.length:
                raise UnmatchedError(f"a flat {slot} has {flat.numel:,} elements, not {buffer.length:,}")
            for name, (start, shard) in buffer.places.items():
                yield name, slot_name(slot, flat), flat.narrow(0, start, start + shard.numel).reshape(*shard.shape)


def add_optimizer(
    checkpoint: Checkpoint, chain: Sequence[SavedOptimizer], state: dict[str, dict[str, Any]], grid: Grid
) -> None:
    """Give the checkpoint one optimizer for the whole chain. `state` has whole tensors."""
    args = checkpoint.native[NATIVE]["args"]
    weights = {
        name: tensor
        for name, tensor in checkpoint.weights.items()
        if (name in state if state else parse(name).is_parameter)
    }
    optimizer = Optimizer(
        state={name: state[name] for name in weights if name in state},
        named_by="Megatron's order of parameters",
        names_assumed=True,
    )
    for position, stored in enumerate(chain):
        own = {name: tensor for name, tensor in weights.items() if grid.chain_of(name) == position}
        for group, names in zip(stored.groups, group_members(stored.groups, own, args), strict=True):
            optimizer.groups.append(Group(names, {key: value for key, value in group.items() if key != "params"}))
    _finish(checkpoint, optimizer, chain)


def add_unmatched(
    checkpoint: Checkpoint,
    chain: Sequence[SavedOptimizer],
    state: dict[str, dict[str, Any]],
    why: Exception,
    file: object,
) -> None:
    """Keep state whose groups or parameters are unknown, so that only what needs them is refused."""
    checkpoint.findings.append(OPTIMIZER_UNMATCHED.finding(f"the optimizer does not fit the model: {why}", file=file))
    _finish(checkpoint, Optimizer(state=state, named_by=str(why)), chain)


def _finish(checkpoint: Checkpoint, optimizer: Optimizer, chain: Sequence[SavedOptimizer]) -> None:
    describe(optimizer)
    # Fused Adam does not record that its decay is decoupled, but Megatron always builds it so.
    optimizer.rule.pop("decay_assumed", None)
    checkpoint.optimizers = [optimizer]
    if not chain:
        return
    optimizer.step, scaler = chain[0].step(), chain[0].grad_scaler
    checkpoint.trainer.learning_rate = next((number(group.get("lr")) for group in chain[0].groups), None)
    if scaler is not None:
        checkpoint.native[NATIVE]["grad_scaler"] = scaler
        checkpoint.trainer.loss_scale = number(scaler.get("scale"))


def find_remainders(checkpoint: Checkpoint) -> None:
    """Rename "masters" that are really a precision-aware optimizer's remainders, gathered into float32 buffers.

    No arg says which they are, so one row of values is tested.
    """
    native = checkpoint.native[NATIVE]
    optimizers = checkpoint.optimizers if native["args"].get("use_precision_aware_optimizer") else []
    for optimizer in optimizers:
        narrow = {
            name: weight
            for name, weight in checkpoint.weights.items()
            if weight.dtype == dtypes.BFLOAT16 and has_shape_of(optimizer.state.get(name, {}).get("master"), weight)
        }
        sample = next((name for name, weight in narrow.items() if weight.ndim == 2 and weight.numel), None)
        if sample is None:
            continue
        row = optimizer.state[sample]["master"][0]
        values, weight = (cast(each, dtypes.FLOAT32, sample).numpy() for each in (row, narrow[sample][0]))
        if (values == values.round()).all() and (values != weight).any():
            for name in narrow:
                optimizer.state[name]["master_remainder"] = optimizer.state[name].pop("master")
    if any("master_remainder" in slots for optimizer in checkpoint.optimizers for slots in optimizer.state.values()):
        native["remainders"] = True


def placement_checks(checkpoint: Checkpoint) -> Iterator[Replicas]:
    """Compare one row of each master with its weight, which reveals state that was split at the wrong offsets."""
    for optimizer in checkpoint.optimizers:
        for name, weight in checkpoint.weights.items():
            master = optimizer.state.get(name, {}).get("master")
            if isinstance(master, Tensor) and has_shape_of(master, weight) and weight.numel:
                row, master = (weight[-1], master[-1]) if weight.ndim > 1 else (weight, master)
                copies = [("the model", row), ("the optimizer", cast(master, weight.dtype, name))]
                yield Replicas(f"optim/{name}/master", copies, OPTIMIZER_DISPLACED)


def tie_head(checkpoint: Checkpoint, copy_is_tied: bool) -> Checkpoint:
    """A tied output layer is either absent, or a copy on the last stage with optimizer state of its own."""
    if EMBEDDING not in checkpoint.weights:
        return checkpoint
    if HEAD in checkpoint.weights:
        if checkpoint.ties.pop(HEAD, None) or copy_is_tied:
            return tie(checkpoint, HEAD, EMBEDDING)
    elif checkpoint.native[NATIVE]["args"].get("untie_embeddings_and_output_weights"):
        raise faults.MALFORMED.error("its args say that it is not tied, but no rank holds it", tensor=HEAD)
    else:
        checkpoint.ties[HEAD] = EMBEDDING
    return checkpoint
