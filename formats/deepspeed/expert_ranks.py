"""Reading MoE. Experts have files of their own, by global number; optimizers know only a rank's own, counted from 0."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Location,
    Optimizer,
    Ordered,
    ReadRequest,
    Replicas,
    Tensor,
    View,
    concat,
    expect,
    faults,
    limits,
    require_ranks,
    shorten,
)

from ..torch.naming import matching_weights, name_entries
from .affine import AffineMap, along
from .expert_names import AUTOEP, GROUP_NAME, NUMBERED, STACKED, expert_of, renumbered
from .folders import EXPERT_FILE, EXPERT_OPTIMIZER_FILE
from .joining import is_divisible, join_slots, keep_apart, named_like, require_one_save, with_names
from .models import ModelFiles, load_dicts, unsupported
from .sharded import StageState, refuse_renamed
from .unsharded import read_unsharded

_VOCABULARY = re.compile(r"(embed\w*|wte|head)\.weight$")
_AUTOEP_LAYER = {"module_path": str, "ep_size": int, "expert_placement?": {"ranks": [{"experts": [int]}]}}


class ExpertRanks:
    """Puts the experts into the model file's module."""

    def __init__(self, models: ModelFiles) -> None:
        self.models, first, tag = models, models.first, models.tag
        if not isinstance(first.get("num_experts"), list):
            if first.get("num_experts"):
                raise unsupported("0.5 and older", tag)
            raise faults.INDEX_CONFLICT.error("there are experts' files, but it lists no experts", file=models.paths[0])
        counts = expect(first["num_experts"], [int], "num_experts", models.paths[0])
        self.autoep = expect(first.get(AUTOEP) or [], [_AUTOEP_LAYER], AUTOEP, models.paths[0])
        self.counts: dict[str, int] = {}
        self.degrees = {limits.check(entry["ep_size"], limits.RANKS, "ep_size", tag) for entry in self.autoep}
        for entry in self.autoep:
            placed = [n for rank in (entry.get("expert_placement") or {}).get("ranks", ()) for n in rank["experts"]]
            if placed != list(range(len(placed))):
                raise unsupported("AutoEP (experts out of order)", tag)
        files: dict[int, dict[int, Location]] = {layer: {} for layer in range(len(counts))}
        for match, path in tag.matches(EXPERT_FILE):
            files.setdefault(int(match["layer"] or 0), {})[int(match["expert"])] = path
        require_ranks(files, len(counts), tag, "MoE layer")
        experts = {}
        for layer, count in enumerate(counts):
            require_ranks(files[layer], max(count, 1), tag, f"MoE layer {layer}'s file of expert")
            prefix, tensors = self._read_layer([path for _, path in sorted(files[layer].items())])
            if prefix in experts:
                raise faults.RANK_DUPLICATE.error("it holds an earlier layer's expert", file=files[layer][0])
            self.counts[prefix], experts[prefix] = count, tensors
        self._restore_ties()
        first["module"] = _with_experts(first["module"], experts)

    def _restore_ties(self) -> None:
        """With experts DeepSpeed saves a copy under each name of a tied weight, and at stage 0 lists no ties."""
        checkpoint, module = self.models.checkpoint, self.models.first["module"]
        tensors = {name: tensor for name, tensor in module.items() if isinstance(tensor, View)}
        ties = dict(self.models.first.get("shared_params") or {})
        for layer in (f"{entry['module_path']}." for entry in self.autoep):
            own = [name for name in tensors if name.startswith(f"{layer}router.")]
            ties |= {f"{layer}gate.{name.removeprefix(f'{layer}router.')}": name for name in own}
        if not self.models.first.get("param_shapes") and self.models.first["global_steps"]:
            # Training would have parted a head from the embedding, unless they are one.
            crcs = {(checksum.source.name, checksum.start): checksum.crc32 for checksum in checkpoint.checksums}
            firsts: dict[Any, str] = {}
            for name, tensor in tensors.items():
                if _VOCABULARY.search(name) and (crc := crcs.get((tensor.source.name, tensor.offset))) is not None:
                    owner = firsts.setdefault((crc, tensor.shape, tensor.dtype), name)
                    ties |= {name: owner} if owner != name and "head" in name else {}
        for alias, owner in ties.items():
            copy, kept = tensors.get(alias), tensors.get(owner)
            if copy and kept and copy is not kept and (copy.shape, copy.dtype) == (kept.shape, kept.dtype):
                checkpoint.replicas.append(Replicas(f"model/{owner}", [(owner, kept), (alias, copy)]))
                module[alias] = kept

    def _read_layer(self, paths: Sequence[Location]) -> tuple[str, dict[str, Tensor]]:
        """The layer's prefix, and its experts' tensors."""
        by_name: dict[str, list[Tensor]] = {}
        trees = load_dicts(paths, self.models.checkpoint, {str: Tensor})
        for number, (tree, path) in enumerate(zip(trees, paths, strict=True)):
            own = {}
            for key, tensor in tree.items():
                stem, _, last = key.rpartition(".")
                match = NUMBERED.fullmatch(key)
                if (match[2] if match else STACKED.fullmatch(stem) and last) != str(number):
                    message = f"it is named for expert {number}, but holds {key}"
                    raise faults.RANK_DUPLICATE.error(message, file=path)
                own[renumbered(key, 0) if match else stem] = tensor
            by_name = by_name or {name: [] for name in own}
            kinds = {name: (t.dtype, t.shape) for name, t in own.items()}
            if not own or (number and kinds != {name: (t[0].dtype, t[0].shape) for name, t in by_name.items()}):
                raise faults.SHARDS_DO_NOT_TILE.error("its tensors are not those of the layer's experts", file=path)
            for name, tensor in own.items():
                by_name[name].append(tensor)
        name = next(iter(by_name))
        if match := NUMBERED.fullmatch(name):
            return match[1], {renumbered(key, n): own[n] for n in range(len(paths)) for key, own in by_name.items()}
        stacks = {key: concat([tensor.reshape(1, *tensor.shape) for tensor in own]) for key, own in by_name.items()}
        return name.rpartition("experts.")[0], stacks

    def read_unsharded(self, request: ReadRequest) -> StageState:
        """Stage 0 has a file for each expert-parallel rank, with the dense state and that rank's experts."""
        models, checkpoint = self.models, self.models.checkpoint
        found = sorted((int(match["ep"]), path) for match, path in models.tag.matches(EXPERT_OPTIMIZER_FILE))
        paths = [path for _, path in found]
        refuse_renamed(paths, EXPERT_OPTIMIZER_FILE)
        trees = list(load_dicts(paths, checkpoint, {"optimizer": dict | None}))
        if trees and all(tree["optimizer"] is None for tree in trees):
            return StageState(Optimizer(), {})
        states = [read_unsharded(models, 0, (tree["optimizer"] or {}, p)) for tree, p in zip(trees, paths, strict=True)]
        names = (str(group.settings.get("name")) for state in states[:1] for group in state.optimizer.groups)
        self.degrees |= {int(match[1]) for name in names if (match := GROUP_NAME.fullmatch(name))}
        degree = max(self.degrees, default=len(found)) or 1
        require_ranks((rank for rank, _ in found), degree, models.tag, "the expp_rank optim_states file of rank")
        optimizers = [state.optimizer for state in states]
        require_one_save(optimizers, paths)
        if isinstance(models.first.get("optimizer"), dict):
            require_one_save([read_unsharded(models, 0).optimizer, optimizers[0]], [models.paths[0], paths[0]])
        self.degrees.add(degree)
        local, first = self._first_rank(degree), optimizers[0]
        if first.unnamed and len(self.degrees) == 1:
            first = self._named(first, local, request)
        if first.unnamed or not is_divisible(first, {name: tensor.shape for name, tensor in local.items()}):
            why = first.named_by if first.unnamed else None
            return StageState(keep_apart(optimizers, why, checkpoint, paths[0]), states[0].wrapper)
        optimizers = named_like(first, optimizers)
        entries = {name: [o.state.get(name, {}) for o in optimizers] for name in first.params}
        for name in [name for name in entries if not expert_of(name, self.counts)]:
            for slot, value in (copies := entries.pop(name))[0].items():
                own: list[tuple[str, Any]] = [(f"EP rank {rank}", entry.get(slot)) for rank, entry in enumerate(copies)]
                if isinstance(value, Tensor) and any(getattr(t, "shape", None) != value.shape for _, t in own):
                    raise faults.SHARDS_DO_NOT_TILE.error(f"the ranks' {slot} differ in shape", tensor=name)
                if isinstance(value, Tensor) and degree > 1:
                    checkpoint.replicas.append(Replicas(f"optim/{name}/{slot}", own))
        return StageState(first, states[0].wrapper, entries)

    def _first_rank(self, degree: int) -> dict[str, Tensor]:
        """The parameters that the first of `degree` ranks holds."""
        local, buffers = {}, set(self.models.first.get("buffer_names") or ())
        for name, tensor in self.models.checkpoint.weights.items():
            expert = expert_of(name, self.counts)
            held = self.counts[expert.layer] // degree if expert else 0
            if expert and expert.number is None:
                local[name] = tensor.narrow(0, 0, held)
            elif name not in buffers and (not expert or (expert.number or 0) < held):
                local[name] = tensor
        return local

    def _named(self, optimizer: Optimizer, local: dict[str, Tensor], request: ReadRequest) -> Optimizer:
        checkpoint = self.models.checkpoint
        frozen = matching_weights(checkpoint, request.options, "frozen")
        request = request._replace(options={key: v for key, v in request.options.items() if key != "frozen"})
        order = [name for name in local if name not in frozen]
        is_split = "param_order" not in request.options and any(g.settings.get("moe") for g in optimizer.groups)

        def fit(order: list[str], of_experts: bool) -> Optimizer:
            groups: list[Group] = []
            for group in (g for g in optimizer.groups if (is_split and bool(g.settings.get("moe"))) == of_experts):
                # DeepSpeed cuts a large group of experts into several.
                continues = of_experts and groups and groups[-1].settings == group.settings
                groups.append(Group([*(groups.pop().params if continues else ()), *group.params], group.settings))
            part = Optimizer(groups=groups, state={n: optimizer.state.get(n, {}) for g in groups for n in g.params})
            weights = {n: local[n] for n in order if (is_split and bool(expert_of(n, self.counts))) == of_experts}
            ties = {alias: owner for alias, owner in checkpoint.ties.items() if owner in weights}
            name_entries(Checkpoint(weights, ties, [part], config=checkpoint.config), request, by_script=not of_experts)
            return part

        # An optimizer that was made before AutoEP replaced the layers gets their new parameters at its end.
        new = tuple(f"{entry['module_path']}.{part}." for entry in self.autoep for part in ("router", "experts"))
        orders = [order, sorted(order, key=lambda name: name.startswith(new))] if new else [order]
        fits = [(fit(each, False), fit(each, True)) for each in orders]
        named = {(*a.params, *b.params): (a, b) for a, b in fits if not (a.unnamed or b.unnamed)}
        if len(named) != 1:
            failed = (part.named_by for part in fits[0] if part.unnamed)
            return replace(optimizer, named_by="they fit the parameters in two ways" if named else next(failed))
        ((dense, experts),) = named.values()
        names = {False: iter(dense.params), True: iter(experts.params)}
        listed = [next(names[is_split and bool(g.settings.get("moe"))]) for g in optimizer.groups for _ in g.params]
        return replace(with_names(optimizer, listed), named_by=dense.named_by, names_assumed=True)

    def join(self, optimizer: Optimizer, by_rank: Mapping[str, Sequence[dict[str, Any]]]) -> Optimizer:
        """The optimizer of all experts, from the first rank's and the slots that each rank has for its own."""
        weights, file = self.models.checkpoint.weights, self.models.paths[0]
        state = {name: slots for name, slots in optimizer.state.items() if name not in by_rank}
        names: dict[str, list[str]] = {}
        for name, entries in by_rank.items():
            expert, degree = expert_of(name, self.counts), len(entries)
            if not expert or name not in weights or self.counts[expert.layer] % degree:
                message = f"{degree} ranks each train their own, but it is no expert of a layer that they can share"
                raise faults.LAYOUT_MISMATCH.error(message, file=file, tensor=name)
            self.degrees.add(degree)
            held = self.counts[expert.layer] // degree
            if expert.number is None:
                cut = along(weights[name].shape, 0, [held] * degree)
                state[name] = join_slots(entries, cut.shards[0][0], partial(_stack, cut, name, file))
            elif expert.number >= held:
                raise faults.LAYOUT_MISMATCH.error(f"each rank has only {held} experts", file=file, tensor=name)
            else:
                names[name] = [renumbered(name, rank * held + expert.number) for rank in range(degree)]
                state |= zip(names[name], entries, strict=True)
        if shared := [name for name in optimizer.params if expert_of(name, self.counts) and name not in by_rank]:
            raise faults.LAYOUT_MISMATCH.error(f"the experts {shorten(shared)} are in a dense group", file=file)
        places, groups = {name: place for place, name in enumerate(weights)}, []
        for params, settings in optimizer.groups:
            listed = [each for name in params for each in names.get(name, [name])]
            is_ordered = params == sorted(params, key=lambda name: places.get(name, -1))
            groups.append(
                Group(sorted(listed, key=lambda name: places.get(name, -1)) if is_ordered else listed, settings)
            )
        return replace(optimizer, groups=groups, state={name: slots for name, slots in state.items() if slots})

    def native(self) -> dict[str, Any]:
        return {"counts": self.counts, "degrees": sorted(self.degrees), AUTOEP: self.autoep}


def _stack(cut: AffineMap, name: str, file: Location, slot: str, shards: list[Any]) -> Tensor:
    return cut.join(shards, f"optim/{name}/{slot}", [], [file] * len(shards))


def _with_experts(module: Any, experts: Mapping[str, dict[str, Tensor]]) -> Ordered:
    """A layer's experts follow its router, as in `state_dict()`."""
    routers = (re.match(r"(.*\.|)(deepspeed_moe\.gate|router|(?<!moe\.)gate\.gate)\.", key) for key in module)
    last = {match[1]: match.string for match in routers if match and match[1] in experts}
    follows = {key: experts[layer] for layer, key in last.items()}
    whole = Ordered()
    for key, value in module.items():
        whole[key] = value
        whole.update(follows.get(key, {}))
    for tensors in experts.values():
        whole.update(tensors)
    whole.state = module.state
    return whole
