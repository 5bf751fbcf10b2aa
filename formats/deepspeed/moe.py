"""Dealing experts to the ranks of the run that will resume."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from ckpttool.adapter import Group, OutputFile, RefusedError, Tensor, require_names, shorten

from ..torch.container import save
from .affine import INFO, along
from .expert_names import AUTOEP, NUMBERED, STACKED, expert_of, renumbered
from .joining import cut_slots, is_divisible
from .target import Target
from .unsharded import unsharded_state

MAX_GROUP_SIZE = 178_956_971
"""The elements after which `split_params_into_different_moe_groups_for_optimizer` starts another group."""


def _edited_counts(names: Collection[str], counts: dict[str, int]) -> dict[str, int]:
    """The number of experts by layer, after --layers has chosen among them."""
    numbered = [match for name in names if (match := NUMBERED.fullmatch(name))]
    if numbered:
        found: dict[str, int] = {}
        for match in numbered:
            found[match[1]] = max(found.get(match[1], 0), int(match[2]) + 1)
        return found
    if new := [name for name in names if STACKED.fullmatch(name) and not expert_of(name, counts)]:
        message = f"AutoEP's record of its layers has none for {shorten(new)}"
        raise RefusedError(message, remedy="Pass --to hf, and start a run from that model.")
    return counts


class Experts:
    def __init__(self, target: Target) -> None:
        self.target, self.degree, self.stored = target, target.expert_ranks, target.native["experts"]
        self.counts: dict[str, int] = self.stored["counts"]
        weights = target.checkpoint.weights
        if target.checkpoint.is_edited:
            self.counts = _edited_counts(weights, self.counts)
        self.experts = {name: expert for name in weights if (expert := expert_of(name, self.counts))}
        self._require_supported()
        self.groups = self._groups()
        """The first rank's groups, each with the index of the source's group that it comes from."""
        self.ranks = [self._of_rank(rank) for rank in range(self.degree)]

    def _require_supported(self) -> None:
        target, degree, weights = self.target, self.degree, self.target.checkpoint.weights
        if len(self.stored["degrees"]) > 1 and target.optimizer.groups:
            message = f"its layers have different EP sizes ({shorten(self.stored['degrees'])}), which cannot be written"
            raise RefusedError(message, remedy="Pass --weights-only.")
        if uneven := [count for count in self.counts.values() if count % degree]:
            raise RefusedError(f"{uneven[0]} experts do not divide among {degree} ranks", remedy="Pass another --ep.")
        if target.ranks % degree:
            message = f"--dp counts all ranks, so {target.ranks} must be a multiple of --ep {degree}"
            raise RefusedError(message, remedy=f"Pass --dp {degree}, or a multiple.")
        numbers = set(self.experts.values())
        for layer, count in self.counts.items():
            if (layer, None) not in numbers and any((layer, number) not in numbers for number in range(count)):
                message = f"the source's {count} experts of {layer[:-1]} are not all there under their names"
                raise RefusedError(message, remedy="Leave out --rename, --include and --exclude.")
        require_names(target.checkpoint, "to divide them among expert-parallel ranks")
        if not is_divisible(target.optimizer, {name: tensor.shape for name, tensor in weights.items()}):
            raise RefusedError("the optimizer does not have one value for each weight", remedy="Pass --weights-only.")
        held = target.trained | target.buffers()
        if target.stage == 2 and degree > 1 and (frozen := [n for n in self.experts if n not in held]):
            message = f"at stage 2 DeepSpeed would give every rank the first one's frozen {shorten(frozen, 2)}"
            raise RefusedError(message, remedy="Pass --zero 1.")
        mixed = (g for g in target.optimizer.groups if not g.settings.get("moe") and self.experts.keys() & g.params)
        if target.is_sharded and any(mixed):
            message = "ZeRO needs the experts in groups of their own, and the source's optimizer has them with the rest"
            raise RefusedError(message, remedy="Pass --zero 0.")

    def _first_rank(self, names: Sequence[str], degree: int) -> dict[str, int]:
        """The first rank's share of these parameters, with its size."""
        sizes = {}
        for name in names:
            expert, size = self.experts.get(name), self.target.checkpoint.weights[name].numel
            if not expert or expert.number is None:
                sizes[name] = size // degree if expert else size
            elif expert.number < self.counts[expert.layer] // degree:
                sizes[name] = size
        return sizes

    def _groups(self) -> list[tuple[int, Group]]:
        groups, before = self.target.optimizer.groups, max(self.stored["degrees"], default=1)
        if before == self.degree:
            return [(n, Group(list(self._first_rank(g.params, before)), g.settings)) for n, g in enumerate(groups)]
        places = {name: place for place, name in enumerate(self.target.checkpoint.weights)}
        found: list[tuple[int, Group]] = []
        for _, run in groupby(
            enumerate(groups), lambda item: (item[1].settings.get("moe") and item[1].settings) or item[0]
        ):
            indices, members = zip(*run, strict=True)
            names, settings = [name for group in members for name in group.params], members[0].settings
            stored = [list(self._first_rank(group.params, before)) for group in members]
            if any(name in self.experts and self.experts[name].number is not None for name in names):
                names.sort(key=places.__getitem__)
            split = _limited if settings.get("moe") else lambda sizes: [list(sizes)]
            if split(self._first_rank(names, before)) != stored:
                raise RefusedError(
                    "the script arranged the experts in its own way, so their groups at another EP are unknown",
                    remedy=f"Keep --ep {before}, or pass --weights-only.",
                )
            # DeepSpeed finds a group's ranks by this name.
            settings = {**settings, "name": f"ep_size_{self.degree}"} if settings.get("moe") else settings
            found += [(indices[0], Group(own, settings)) for own in split(self._first_rank(names, self.degree))]
        return found

    def _of_rank(self, rank: int) -> Target:
        """What a rank holds, with its experts counted from 0."""
        whole, optimizer = self.target.checkpoint.weights, self.target.optimizer
        weights, state = {}, {}
        for name in self._first_rank(list(whole), self.degree):
            source, expert = name, self.experts.get(name)
            held = self.counts[expert.layer] // self.degree if expert else 0
            if expert and expert.number is not None:
                source = renumbered(name, rank * held + expert.number)
            if source not in whole:
                raise RefusedError("the layer's other experts have it, but this one does not", tensor=source)
            weights[name], slots = whole[source], optimizer.state.get(source)
            if expert and expert.number is None:
                cut = partial(along(whole[name].shape, 0, [held] * self.degree).shard, rank=rank, name=name)
                weights[name], slots = cut(whole[name]), cut_slots(slots or {}, whole[name], cut)
            if slots:
                state[name] = slots
        return self.target.holding(weights, replace(optimizer, groups=[g for _, g in self.groups], state=state))

    def files(self) -> Iterator[OutputFile]:
        """The experts' weights and, at stage 0, each rank's optimizer."""
        target, layers = self.target, {layer: number for number, layer in enumerate(self.counts)}
        contents: dict[tuple[int, int], dict[str, Tensor]] = {}
        for name, tensor in target.checkpoint.with_aliases().items():
            if (expert := expert_of(name, self.counts)) and expert.number is not None:
                contents.setdefault((layers[expert.layer], expert.number), {})[name] = tensor
            elif expert:
                for number, part in enumerate(tensor.chunk(self.counts[expert.layer])):
                    own = contents.setdefault((layers[expert.layer], number), {})
                    own[f"{name}.{number}"] = part.reshape(*tensor.shape[1:])
        for (layer, number), tree in contents.items():
            yield OutputFile(f"layer_{layer}_expert_{number}_mp_rank_00_model_states.pt", save(tree, target.request))
        for rank, local in enumerate([] if target.is_sharded else self.ranks):
            state = unsharded_state(local.optimizer.groups, local) if local.optimizer.groups else None
            name = f"expp_rank_{rank}_mp_rank_00_optim_states"
            yield OutputFile(f"{name}.pt", save({"optimizer": state}, target.request, root=name))

    def entries(self) -> dict[str, Any]:
        """What the model file says of the experts."""
        layers = [self._autoep_layer(entry) for entry in self.stored[AUTOEP]]
        info = {"universal_checkpoint_version": 0.4, "expert_parameter_patterns": [r".*\.experts\.w[123]$"]}
        described = {INFO: {**info, AUTOEP: layers}} if layers else {}
        return {"num_experts": list(self.counts.values()), AUTOEP: layers or None, **described}

    def _autoep_layer(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        layer, degree = f"{stored['module_path']}." if stored["module_path"] else "", self.degree
        if layer not in self.counts:
            raise RefusedError(f"AutoEP lists the layer {layer[:-1]}, which has no experts")
        held, weights = self.counts[layer] // degree, self.target.checkpoint.weights
        stacks = [name for number in "123" if (name := f"{layer}experts.w{number}") in weights]
        ranks = [{"rank": rank, "experts": list(range(rank * held, (rank + 1) * held))} for rank in range(degree)]
        return {
            **stored,
            "num_local_experts": held,
            "ep_size": degree,
            "expert_placement": {"version": 1, "num_experts": held * degree, "ep_size": degree, "ranks": ranks},
            "affine_maps": {
                "version": 1,
                "params": {name: along(weights[name].shape, 0, [held] * degree).to_tree() for name in stacks},
            },
            "ep_group_name": f"ep_size_{degree}",
            "expert_data_parallel_world_size": self.target.ranks // degree,
            "global_expert_end": held,
        }


def _limited(sizes: Mapping[str, int]) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    total = 0
    for name, size in sizes.items():
        if total + size > MAX_GROUP_SIZE:
            groups.append([])
            total = 0
        groups[-1].append(name)
        total += size
    # ZeRO removes the empty group that a single large stack leaves before it.
    return [group for group in groups if group]
