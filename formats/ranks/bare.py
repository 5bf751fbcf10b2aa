"""Per-rank files with no manifest, joined by the user's rules."""

from __future__ import annotations

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Group,
    Layout,
    Location,
    Optimizer,
    ReadRequest,
    RefusedError,
    Tensor,
    UsageError,
    faults,
    has_shape_of,
    pluralize,
    require_names,
    require_ranks,
    require_scalar,
    shorten,
    tree_json,
)
from ckpttool.architectures import (
    SplitRules,
    TensorRule,
    dimensions,
    load_rules,
    recognise,
    shipped_names,
    split_of,
    with_facts,
)

from ..codecs.magic import is_safetensors_file, is_torch_file
from ..codecs.model_folder import read_companions
from ..safetensors import Safetensors
from ..torch import Torch
from ..torch.finding import RNG_KEY
from ..torch.training import NATIVE as TORCH
from . import KEPT_RULES
from .reading import join_shards

_TENSOR_FILE_ENDINGS = (".pt", ".pth", ".bin", ".safetensors", ".ckpt")


def read_bare(folder: Location, request: ReadRequest) -> Checkpoint:
    if not request.options.get("rules"):
        remedy = f"Pass --rules with a TOML file, or with one of: {', '.join(shipped_names())}."
        raise UsageError("it holds per-rank files, but nothing says how they were split", file=folder, remedy=remedy)
    rules = load_rules(request.options["rules"])
    paths = _rank_paths(folder, rules)
    if len(paths) % rules.pp:
        raise faults.RANK_MISSING.error(
            f"{len(paths)} rank files cannot be {rules.pp} equal pipeline stages", file=folder
        )
    ranks = [(Safetensors() if is_safetensors_file(path) else Torch()).read(path, request) for path in paths]
    if len(steps := {rank.trainer.step for rank in ranks}) > 1:
        raise faults.STEP_MISMATCH.error(f"its rank files are from the steps {shorten(steps)}", file=folder)
    for path, rank in zip(paths, ranks, strict=True):
        if len(rank.optimizers) != len(ranks[0].optimizers):
            found = pluralize(len(rank.optimizers), "optimizer")
            message = f"it holds {found}, but {paths[0].name} holds {len(ranks[0].optimizers)}"
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=path)
    tp = len(paths) // rules.pp
    whole = Checkpoint(
        trainer=replace(ranks[0].trainer, rng=_rng_states(ranks)),
        layout=Layout(tp=tp, pp=rules.pp),
        config=_params_json(folder),
    )
    whole.optimizers = [replace(o, state={}, groups=[]) for o in ranks[0].optimizers]
    whole.native[KEPT_RULES] = rules.to_tree()
    read_companions(folder, whole, only_known=True)
    stored, whole.config = whole.config, with_facts(whole.config, request.facts)
    for rank in ranks:
        require_names(rank, "to join the ranks' optimizer state")
        whole.checksums += rank.checksums
        whole.findings += [finding for finding in rank.findings if finding.code != faults.ONE_RANK.code]
        if rank.extras or rank.packed:
            raise RefusedError(f"no rule can join {shorten([*rank.extras, *rank.packed])}", file=rank.path or folder)
    layers_before = 0
    for first in range(0, len(paths), tp):
        stage = {str(paths[n]).removeprefix(f"{folder}/"): ranks[n] for n in range(first, first + tp)}
        _join_stage(whole, stage, rules, layers_before if rules.local_layer_numbers else 0)
        layers_before += len({match[1] for name in ranks[first].weights if (match := rules.layer_in(name))})
    _require_consistent(whole, folder, rules)
    note = f"no rank's file is missing, so the source has {tp} tensor-parallel ranks"
    whole.findings.append(faults.ASSUMED.finding(note, file=folder))
    return replace(whole, config=stored)


def _rng_states(ranks: list[Checkpoint]) -> list[Any]:
    """The RNG state of each rank. A script may save only its own, under any key, or gather those of all ranks."""

    def saved_state(rank: Checkpoint) -> Any:
        if stored := rank.trainer.rng:
            return stored[0] if len(stored) == 1 else stored
        tree = rank.native.get(TORCH, {}).get("tree")
        entries = tree.items() if isinstance(tree, dict) else ()
        return {key: value for key, value in entries if RNG_KEY.search(str(key).lower())}

    states = [saved_state(rank) for rank in ranks]
    gathered = ranks[0].trainer.rng
    if len(gathered) == len(ranks) and all(_comparable(state) == _comparable(gathered) for state in states):
        return gathered
    return states if any(rank.trainer.rng for rank in ranks) or any(states) else []


def _rank_paths(folder: Location, rules: SplitRules) -> list[Location]:
    """The tensor files in numeric order. The numbers that change in their names must count the ranks."""
    named = {str(path).removeprefix(f"{folder}/"): path for path in folder.files(depth=2)}
    paths = {
        name: path
        for name, path in named.items()
        if fnmatchcase(name, rules.files)
        and (name.endswith(_TENSOR_FILE_ENDINGS) or is_torch_file(path) or is_safetensors_file(path))
    }
    if len({re.sub(r"[0-9]+", "#", name) for name in paths}) != 1:
        message = f"expected files whose names differ only in a number, found {shorten(paths, 5) or 'none'}"
        raise UsageError(message, file=folder, remedy='Choose them with `files = "GLOB"` in the rules.')
    columns = [
        column for column in zip(*(re.findall(r"[0-9]+", name) for name in paths), strict=True) if len(set(column)) > 1
    ]
    if len(columns) == 1:
        numbers = [int(number) for number in columns[0]]
        require_ranks(numbers, max(numbers) + 1, folder)
    elif columns:
        rows = [tuple(map(int, row)) for row in zip(*columns, strict=True)]
        by_stage = list(product(range(rules.pp), range(len(rows) // rules.pp)))
        if rows != by_stage and [row[0] for row in rows] != list(range(len(rows))):
            message = (
                f"the numbers of {shorten(paths, 5)} count neither ranks, nor {rules.pp} stages and then their ranks"
            )
            remedy = 'Choose one save with `files = "GLOB"` in the rules, and check `pp` and that no file is missing.'
            raise UsageError(message, file=folder, remedy=remedy)
    return list(paths.values())


def _params_json(folder: Location) -> dict[str, Any]:
    """Meta's `params.json`."""
    params = (folder / "params.json").read_json() if "params.json" in folder.names() else {}
    keys = ("dim", "n_layers", "n_heads", "n_kv_heads", "norm_eps", "rope_theta", "use_scaled_rope")
    return {key: params[key] for key in keys if params.get(key) is not None}


def _slot_keys(rank: Checkpoint) -> set[str]:
    return {key for key, *_ in rank.slots()}


def _join_stage(whole: Checkpoint, stage: dict[str, Checkpoint], rules: SplitRules, layer_offset: int) -> None:
    first = next(iter(stage.values()))
    for label, rank in stage.items():
        if unmatched := (rank.weights.keys() ^ first.weights.keys()) or (_slot_keys(rank) ^ _slot_keys(first)):
            raise faults.SHARDS_DO_NOT_TILE.error(f"only some ranks hold {shorten(sorted(unmatched))}", file=label)

    def global_name(name: str) -> str:
        match = rules.layer_in(name)
        return rules.renumbered(name, int(match[1]) + layer_offset) if match else name

    def add(target: dict[str, Any], name: str, key: str, tensor: Tensor) -> None:
        copies = [("an earlier stage", target[name])] if name in target else []
        target[name] = join_shards(key, [*copies, ("a later stage", tensor)], None, whole)

    sizes = dimensions(whole)
    for local, weight in first.weights.items():
        name, rule = global_name(local), rules.rule_for(local)
        if rule is None and len(stage) > 1:
            raise RefusedError(
                f"no rule in {rules.name} covers it", tensor=local, remedy="Add a [[tensor]] entry for it."
            )
        split = split_of(rule, local, weight, whole, sizes) if rule and len(stage) > 1 else None
        copies = _copies(rule, weight.shape[split.axis], len(stage), whole, sizes) if rule and split else 1
        shards = [(at, rank.weights[local]) for at, rank in stage.items()]
        add(whole.weights, name, f"model/{name}", join_shards(f"model/{name}", shards, split, whole, copies))
        for number, optimizer in enumerate(whole.optimizers):
            for slot, value in first.optimizers[number].state.get(local, {}).items():
                entry, key = optimizer.state.setdefault(name, {}), f"optim/{name}/{slot}"
                if has_shape_of(value, weight):
                    shards = [(at, rank.optimizers[number].state[local][slot]) for at, rank in stage.items()]
                    add(entry, slot, key, join_shards(key, shards, split, whole, copies))
                else:
                    if split:
                        require_scalar(name, slot, value)
                    entry[slot] = value
    whole.ties |= {global_name(alias): global_name(owner) for alias, owner in first.ties.items()}
    for optimizer, local_optimizer in zip(whole.optimizers, first.optimizers, strict=True):
        _add_groups(optimizer, [Group([*map(global_name, g.params)], g.settings) for g in local_optimizer.groups])


def _copies(rule: TensorRule, length: int, tp: int, whole: Checkpoint, sizes: dict[str, int]) -> int:
    """How many ranks hold each key/value head. Shards shorter than a head are not copies."""
    units = sizes.get(rule.units, whole.config.get(rule.units)) if isinstance(rule.units, str) else rule.units
    is_copied = rule.copy and type(units) is int and units > 0 and not tp % units and length >= sizes.get("head_dim", 0)
    return tp // units if units and is_copied else 1


def _add_groups(optimizer: Optimizer, groups: list[Group]) -> None:
    """Merge each group of a stage into the earlier group with the same index, if their settings are equal."""
    earlier, present = list(optimizer.groups), set(optimizer.params)
    for number, (params, settings) in enumerate(groups):
        names = [name for name in params if name not in present]
        if number < len(earlier) and _comparable(earlier[number].settings) == _comparable(settings):
            earlier[number].params.extend(names)
        else:
            optimizer.groups.append(Group(names, settings))


def _comparable(tree: Any) -> Any:
    return tree_json.encode(
        dict(sorted(tree.items())) if isinstance(tree, dict) else tree, lambda tensor: tensor.tobytes().hex()
    )


def _require_consistent(whole: Checkpoint, folder: Location, rules: SplitRules) -> None:
    """Check a known model's shapes. They reveal a missing last rank or a wrong axis, which nothing else does."""
    if recognise(whole) is None:
        return
    norms = {
        tensor.shape[0] for name, tensor in whole.weights.items() if name.endswith("norm.weight") and tensor.ndim == 1
    }
    sizes = dimensions(whole)
    expected = {"hidden_size": max(norms, default=sizes["hidden_size"])}
    if "dim" in whole.config:
        expected["query_width"] = whole.config["dim"]
    for key, value in expected.items():
        if sizes[key] != value:
            message = f"joined by {rules.name}, the model has {key} {sizes[key]} where {value} is expected"
            raise faults.SHARDS_DO_NOT_TILE.error(
                message, file=folder, remedy="Check the rules, and that the last rank's file is there."
            )
