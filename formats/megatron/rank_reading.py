"""Reading the format with one torch file for each model-parallel rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Checkpoint,
    Location,
    ReadRequest,
    Tensor,
    UnsupportedError,
    faults,
    missing_fact,
    shorten,
    walk,
)
from ckpttool.architectures import dimension

from ..torch.container import load_files
from ..torch.tensors import unwrap_parameter
from . import folders
from .buffers import buffers_of
from .common import args_of, finish_reading, read_metadata
from .grid import Grid, Rank, Shards
from .names import (
    EXTRA_STATE,
    HEAD,
    QKV,
    TIED_HEAD_KEY,
    Cuts,
    Dialect,
    expert_count,
    flatten_state_dict,
    layer_count,
    parse,
)
from .optimizer_reading import (
    Entry,
    SavedOptimizer,
    UnmatchedError,
    add_optimizer,
    add_unmatched,
    chain_of,
    entries_by_position,
    entries_in_buffers,
    saved_buffers,
    tie_head,
)
from .rank_loading import RankFile, load_ranks
from .rules import NATIVE

Parameters = dict[Rank, list[dict[str, Tensor]]]
"""For each chunk of each rank, its shards of the parameters in order, by global name."""


def read_ranks(folder: Location, request: ReadRequest) -> Checkpoint:
    grid, files = load_ranks(folder)
    first = files[Rank(0, 0, 0)]
    keys = [key for rank, file in files.items() if not (rank.tp or rank.ep) for chunk in file.chunks for key in chunk]
    dialect = Dialect.of_keys(keys)
    checkpoint = read_metadata(first.tree, grid, dialect, folder, "megatron")
    for file in files.values():
        file.loaded.into(checkpoint)
    checkpoint.findings = list({(found.code, found.message): found for found in reversed(checkpoint.findings)}.values())
    native, args = checkpoint.native[NATIVE], args_of(first.tree)
    if all(file.tree.get("rng_state") for file in files.values()):
        checkpoint.trainer.rng = [file.tree["rng_state"] for file in files.values()]
        native["rng_shape"] = [grid.pp, grid.tp, grid.ep] if grid.ep > 1 else [grid.pp, grid.tp]

    reorder = _QkvOrder.of(first.tree, request.facts)
    parameters = _read_weights(checkpoint, files, grid, dialect, reorder)
    untied = args.get("untie_embeddings_and_output_weights", not request.facts.get("tie_word_embeddings"))
    tied = HEAD not in checkpoint.weights or not untied or any(key.startswith(TIED_HEAD_KEY) for key in keys)
    if not request.weights_only:
        _read_optimizer(checkpoint, files, parameters, grid, tied, reorder)
    return finish_reading(tie_head(checkpoint, tied), request)


class _QkvOrder(NamedTuple):
    """Before version 2, each rank's QKV rows were [3, heads, size] (version 0) or [heads, size, 3] (version 1)."""

    version: float
    head_size: int = 0

    @classmethod
    def of(cls, tree: Mapping[str, Any], facts: Mapping[str, Any]) -> _QkvOrder:
        version, args = tree.get("checkpoint_version") or 0, args_of(tree)
        # Core models always have the new order, even if a converter omitted the version.
        if version >= 2 or "language_model" not in tree.get("model", ()):
            return cls(3)
        heads = dimension(facts, "num_attention_heads") or args.get("num_attention_heads")
        if not heads:
            raise missing_fact("num_attention_heads", f"to order the QKV rows of checkpoint version {version}")
        width = next(
            value.shape[1] for key, value in flatten_state_dict(tree["model"]) if key.endswith("embeddings.weight")
        )
        return cls(version, args.get("kv_channels") or width // heads)

    def __call__(self, name: str, shard: Tensor) -> Tensor:
        if self.version >= 2 or parse(name).module != QKV:
            return shard
        columns = shard.numel // shard.shape[0]
        if self.version:
            return shard.reshape(-1, self.head_size, 3, columns).permute(0, 2, 1, 3).reshape(*shard.shape)
        return shard.reshape(3, -1, self.head_size, columns).permute(1, 0, 2, 3).reshape(*shard.shape)


def _read_weights(
    checkpoint: Checkpoint, files: Mapping[Rank, RankFile], grid: Grid, dialect: Dialect, reorder: _QkvOrder
) -> Parameters:
    """Each stage's layers are counted from its keys, so uneven stages and custom layouts need no special case."""
    native = checkpoint.native[NATIVE]
    leaders = [files[Rank(stage, 0, 0)] for stage in range(grid.pp)]
    names = {key: dialect.name_of(key) for file in leaders for chunk in file.chunks for key in chunk}
    in_order = [
        {names[key]: unwrap_parameter(value) for key, value in file.chunks[chunk].items()}
        for chunk in range(grid.vpp)
        for file in leaders
    ]
    native["chunks"] = sizes = [layer_count(chunk) for chunk in in_order]
    starts, experts = [0, *accumulate(sizes)], expert_count(names.values())
    for key, found in (("num_layers", starts[-1]), ("num_experts", experts * grid.ep)):
        if found and native["args"].get(key) not in (None, found):
            raise faults.LAYOUT_MISMATCH.error(f"{key} is {native['args'][key]}, but the ranks hold {found}")

    native["cuts"] = list(cuts := Cuts.of(in_order, dialect))
    shards = Shards(grid, cuts)
    parameters: Parameters = {rank: [{} for _ in range(grid.vpp)] for rank in files}
    native["extra_state"] = {}
    for chunk in range(grid.vpp):
        for rank, file in files.items():
            if unmatched := file.chunks[chunk].keys() ^ leaders[rank.pp].chunks[chunk].keys():
                message = f"only one of it and {leaders[rank.pp].path} holds {shorten(sorted(unmatched))}"
                raise faults.SHARDS_DO_NOT_TILE.error(message, file=file.path)
            for key, stored in file.chunks[chunk].items():
                local, value = parse(names[key]), unwrap_parameter(stored)
                layer = None if local.layer is None else local.layer + starts[chunk * grid.pp + rank.pp]
                expert = None if local.expert is None else local.expert + rank.ep * experts
                name = str(local._replace(layer=layer, expert=expert))
                if local.kind == EXTRA_STATE:
                    native["extra_state"].setdefault(name, value)
                elif isinstance(value, Tensor):
                    shards.add(rank, name, None, reorder(name, value))
                    if local.is_parameter:
                        parameters[rank][chunk][name] = value
                elif value is not None:
                    raise UnsupportedError(f"it is {value!r}, not a plain tensor", file=file.path, tensor=key)
    checkpoint.weights = {name: tensor for name, _, tensor in shards.join(checkpoint)}
    return parameters


def _read_optimizer(
    checkpoint: Checkpoint,
    files: Mapping[Rank, RankFile],
    parameters: Parameters,
    grid: Grid,
    tied: bool,
    reorder: _QkvOrder,
) -> None:
    chains = {
        rank: [SavedOptimizer.of(tree) for tree in chain_of(file.tree.get("optimizer"))] for rank, file in files.items()
    }
    if not any(chains.values()):
        return
    if bare := [files[rank].path for rank, chain in chains.items() if not chain]:
        raise faults.MALFORMED.error("it has no optimizer, but other ranks have", file=bare[0])
    chain = chains[Rank(0, 0, 0)]
    step = chain[0].step()
    for rank, others in chains.items():
        if (other := others[0].step()) != step:
            message = f"its optimizer is at step {other}, but the first rank's at step {step}"
            raise faults.STEP_MISMATCH.error(message, file=files[rank].path)
    flat = {}
    checkpoint.layout = checkpoint.layout._replace(zero=int(chain[0].state is None))
    if checkpoint.layout.zero:
        root = next(iter(files.values())).path.parent.parent
        paths = {rank: root / grid.folder(rank) / folders.BUFFER_FILE for rank in files}
        # These files are often deleted to save space, and the weights are still usable.
        if not any(path.exists() for path in paths.values()):
            checkpoint.missing_optimizer = checkpoint.details["missing_optimizer_file"] = str(paths[Rank(0, 0, 0)])
            return
        flat = {
            rank: loaded.into(checkpoint) for rank, loaded in zip(paths, load_files([*paths.values()]), strict=True)
        }

    def entries(rank: Rank) -> Iterator[Entry]:
        args, chunks = checkpoint.native[NATIVE]["args"], parameters[rank]
        if len(chains[rank]) != 1 + (grid.ep > 1):
            raise UnmatchedError(f"it is a chain of {len(chains[rank])} optimizers")
        for position, stored in enumerate(chains[rank]):
            if not flat:
                own = {name: shard for c in chunks for name, shard in c.items() if grid.chain_of(name) == position}
                yield from entries_by_position(stored, own, args)
            # Only the first expert rank saves the buffers of the other layers.
            elif saved := (flat[rank] if grid.ep > 1 else [flat[rank]])[position]:
                yield from entries_in_buffers(
                    saved_buffers(saved), buffers_of(chunks, position, rank.pp, tied, grid, args)
                )

    shards = Shards(grid, Cuts(*checkpoint.native[NATIVE]["cuts"]))
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    try:
        for rank in files:
            for name, slot, value in entries(rank):
                if isinstance(value, Tensor) and slot != "step":
                    shards.add(rank, name, slot, reorder(name, value))
                else:
                    state[name].setdefault(slot, value)
        for name, whole, tensor in shards.join(checkpoint):
            state[name][str(whole)] = tensor
        add_optimizer(checkpoint, _with_every_group(list(chains.values())), state, grid)
    except UnmatchedError as why:
        trees = [[file.tree["optimizer"], flat.get(rank)] for rank, file in files.items()]
        found = [(path[-1], node) for path, node in walk(trees) if isinstance(node, Tensor) and node.ndim]
        pieces = {f"#{n}": {slot if isinstance(slot, str) else "master": part} for n, (slot, part) in enumerate(found)}
        add_unmatched(checkpoint, chain, pieces, why, files[rank].path)


def _with_every_group(chains: list[list[SavedOptimizer]]) -> list[SavedOptimizer]:
    """Older releases leave out a group on the stages where it has no members."""
    return [max(saved, key=lambda stored: len(stored.groups)) for saved in zip(*chains, strict=True)]
