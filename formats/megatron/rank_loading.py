"""Loading each model-parallel rank's file, and checking that they are all from one save."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from ckpttool.adapter import (
    Location,
    UnsupportedError,
    expect,
    faults,
    shorten,
)

from ..torch.container import Loaded, load_files
from . import folders
from .common import args_of, is_model
from .config import CONFIG_ARG
from .grid import Grid, Rank
from .names import (
    EMBEDDING,
    flatten_state_dict,
)


class RankFile(NamedTuple):
    path: Location
    loaded: Loaded
    chunks: list[dict[str, Any]]
    """The entries of each model chunk, by key."""

    @property
    def tree(self) -> dict[str, Any]:
        tree: dict[str, Any] = self.loaded.tree
        return tree


def load_ranks(folder: Location) -> tuple[Grid, dict[Rank, RankFile]]:
    paths = [path / folders.RANK_FILE for _, path in folder.matches(folders.RANK_FOLDER)]
    by_name = {file.path.parent.name: file for file in map(_with_chunks, paths, load_files(paths))}
    if not by_name:
        raise faults.RANK_MISSING.error("it has no mp_rank folders", file=folder)
    grid = _grid(by_name, folder)
    files = {rank: by_name[grid.folder(rank)] for rank in grid.ranks()}
    _require_one_save(files, grid)
    return grid, files


def _with_chunks(path: Location, loaded: Loaded) -> RankFile:
    keys = [key for key in loaded.tree if is_model(key)] if isinstance(loaded.tree, dict) else []
    if not keys:
        raise faults.MALFORMED.error("expected a dict with `model`, or `model0`, `model1`, ...", file=path)
    expect(
        loaded.tree,
        {**dict.fromkeys(keys, dict), "iteration?": int | str, "checkpoint_version?": int | float},
        file=path,
    )
    keys.sort(key=lambda key: int(key[5:] or 0))
    return RankFile(path, loaded, [dict(flatten_state_dict(loaded.tree[key])) for key in keys])


def _grid(files: Mapping[str, RankFile], folder: Location) -> Grid:
    first = next(iter(files.values()))
    args = args_of(first.tree)
    grid = Grid.of_args(args) if "tensor_model_parallel_size" in args else _grid_of_names(files)
    if not args.get("num_experts"):
        grid = grid._replace(expert_tp=grid.tp)
    elif grid.expert_tp not in (1, grid.tp):
        raise UnsupportedError(
            f"its experts have TP {grid.expert_tp} and its other layers TP {grid.tp}, which rank files cannot express",
            file=folder,
            remedy="Have Megatron save it with --ckpt-format torch_dist.",
        )
    grid = grid._replace(vpp=len(first.chunks))
    if missing := list(islice((name for name in map(grid.folder, grid.ranks()) if name not in files), 1000)):
        layout = f"TP {grid.tp} x PP {grid.pp} x EP {grid.ep}"
        if len(missing) == grid.pp * len(grid.first_ranks()):
            raise faults.LAYOUT_MISMATCH.error(f"its args say {layout}, but it has {shorten(files)}", file=folder)
        raise faults.RANK_MISSING.error(f"{shorten(missing, 8)} of {layout} is missing", file=folder)
    if extra := sorted(files.keys() - set(map(grid.folder, grid.ranks()))):
        message = f"{shorten(extra)} is no rank of TP {grid.tp} x PP {grid.pp} x EP {grid.ep}, which its args record"
        raise faults.LAYOUT_MISMATCH.error(message, file=folder, remedy="Remove the folders left by another save.")
    return grid


def _grid_of_names(files: Mapping[str, RankFile]) -> Grid:
    tp, *others = (1 + max(map(int, ranks)) for ranks in zip(*(name.split("_")[2:] for name in files), strict=False))
    # A single further number counts expert ranks if the last of them has the embedding too, and stages otherwise.
    if len(others) == 1 and EMBEDDING in list(files.values())[-1].chunks[0]:
        others.insert(0, 1)
    pp, ep, *_ = (*others, 1, 1)
    return Grid(tp=tp, pp=pp, ep=ep, expert_tp=tp)


def _require_one_save(files: Mapping[Rank, RankFile], grid: Grid) -> None:
    iterations = Counter(file.tree.get("iteration") for file in files.values())
    usual, layout = iterations.most_common(1)[0][0], Grid.of_args(args_of(files[Rank(0, 0, 0)].tree))
    seen: dict[tuple[Any, ...], RankFile] = {}
    for rank, file in files.items():
        args, iteration = args_of(file.tree), file.tree.get("iteration")
        if iteration != usual:
            message = f"it is from iteration {iteration}, but other ranks are from iteration {usual}"
            raise faults.STEP_MISMATCH.error(message, file=file.path)
        if Grid.of_args(args) != layout or len(file.chunks) != grid.vpp:
            raise faults.LAYOUT_MISMATCH.error("it was saved in another layout than the first rank", file=file.path)
        # Converters copy one rank's args into every file, so trust `args.rank` only if a trainer or we saved it.
        if CONFIG_ARG in args or (file.tree.get("rng_state") and file.tree.get("optimizer")):
            saver = _saving_rank(args, grid) or rank
            if saver != rank:
                message = f"it was saved by rank {args['rank']}, which belongs in {grid.folder(saver)}"
                raise faults.RANK_DUPLICATE.error(message, file=file.path)
        elif file.loaded.checksums:
            # Experts initialised from one dense model may be equal on every expert rank.
            twin = seen.setdefault((rank.ep, *(checksum.crc32 for checksum in file.loaded.checksums)), file)
            if twin is not file:
                raise faults.RANK_DUPLICATE.error(f"it holds the same tensors as {twin.path}", file=file.path)


def _saving_rank(args: Mapping[str, Any], grid: Grid) -> Rank | None:
    number, world = args.get("rank"), args.get("world_size")
    if not (isinstance(number, int) and isinstance(world, int)) or args.get("use_tp_pp_dp_mapping") or world < grid.pp:
        return None
    return Rank(number // (world // grid.pp), number % grid.tp, number // grid.expert_tp % grid.ep)
