"""Folders written by `torch.distributed.checkpoint`, and those with one `torch.save` of DTensors for each rank."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ckpttool.adapter import (
    Change,
    Checkpoint,
    Finding,
    Format,
    Location,
    Match,
    NativeLoader,
    Option,
    OutputFile,
    ReadRequest,
    Rule,
    Save,
    WriteRequest,
)

from ..codecs.rank_files import RULES, STAGE_LAYERS
from ..torch import FROZEN, KEEP_CALLS, PARAM_ORDER, TRANSFORMERS, Torch

METADATA = ".metadata"
RANK_METADATA = r"__(\d+)\.metadata"
DATA_FILE = r"__(\d+)_\d+\.distcp"
_RANK_FILE = re.compile(r"(.*rank[-_=]?)(\d{1,7})(\D.*)", re.IGNORECASE)
_NUMBERED_FILE = re.compile(r"(\D*)(\d{1,7})((?:[-_]of[-_]\d+)?\.(?:pt|pth|bin|ckpt))")
_SAVE_NAME = r"(?i)((?:(?:checkpoint|ckpt|dcp|global|step|iter|iteration|update)[-_=]?)*)(\d{1,18})"
_SNIFF_BYTES = 1 << 16

INDEX_BY_RANK = Rule(
    "dcp-rank-index",
    "note",
    "Each rank has its own index, so dcp.load on another mesh silently leaves parts of tensors unfilled.",
    "`ckpttool reshard SRC DST` writes one index that suits any mesh.",
)
RAW_OPTIMIZER = Rule(
    "dcp-raw-optimizer",
    "note",
    "The optimizer is stored by index, and dcp.load fills no moments into a fresh optimizer's state_dict().",
    "Run `ckpttool convert SRC DST --to dcp --optimizer-keys names`, and load that with get_state_dict.",
)
UNINDEXED_FILE = Rule(
    "dcp-stray-file", "warning", "A data file is not in the index, so it is left from another save.", "Remove it."
)
STEPS_BY_RANK = Rule(
    "dcp-steps-by-rank",
    "warning",
    "One rank's file has another optimizer step than the rest, and may be from an earlier save.",
    "Compare the files' times.",
)
RANK_STATE = Rule(
    "dcp-rank-state", "error", "State that is stored for each rank does not suit the expected number of ranks."
)
SHARED_LOADER = Rule(
    "dcp-loader-position",
    "warning",
    "A data loader's position counts one rank's samples, so it points elsewhere on another number of ranks.",
)


def is_dcp_folder(path: Location) -> bool:
    """True also for a folder whose index or data is missing."""
    if path.matches(RANK_METADATA) or any(name.endswith(".distcp") for name in path.names()):
        return True
    return METADATA in path.names() and b"distributed.checkpoint" in (path / METADATA).head()


def rank_files(path: Location) -> dict[str, list[tuple[int, Location]]]:
    """The files that are numbered by rank, by their name with `*` for the rank."""
    series: dict[str, list[tuple[int, Location]]] = {}
    for name in path.names():
        if (match := _RANK_FILE.fullmatch(name) or _NUMBERED_FILE.fullmatch(name)) and name.endswith(
            (".pt", ".pth", ".bin", ".ckpt")
        ):
            series.setdefault(f"{match[1]}*{match[3]}", []).append((int(match[2]), path / name))
    # Numbers that do not start at 0 count steps or parts, unless they are called ranks.
    return {name: files for name, files in series.items() if "rank" in name.lower() or files[0][0] == 0}


def _holds_shards(path: Location) -> bool:
    files = (file for series in list(rank_files(path).values())[:8] for _, file in series[:2] if file.is_file())
    return any(re.search(b"DTensor|ShardedTensor", file.source().head(_SNIFF_BYTES)) for file in files)


class Dcp(Format):
    name = "dcp"
    summary = "PyTorch distributed checkpoints (FSDP, DTensor); also reads a torch.save of DTensors per rank"
    # Of "native", only a torch file's nesting is kept. The writer reports the rest as dropped.
    keeps = ("optimizer", "scheduler", "rng", "extras", "native")
    axes = ("dp", "tp", "pp")
    loads = "live"
    is_container = True
    options = (
        Option("optimizer_keys", "How DCP keys the optimizer: names, flat (for pipelines) or indices.", "STYLE"),
        Option("nest", "Store a DCP key elsewhere, as in optimizer=app.optim. Repeatable.", "OLD=NEW", multiple=True),
        Option("fuse_experts", "Fuse the experts as transformers 5 holds them, also for an older model.", None),
        *(RULES, STAGE_LAYERS, KEEP_CALLS, FROZEN, PARAM_ORDER, TRANSFORMERS),
    )
    member_patterns = (METADATA, f"{METADATA}.tmp", "__*.metadata", "__*.metadata.tmp", "*.distcp")

    def detect(self, path: Location, request: ReadRequest) -> Match:
        return Match.MODEL if is_dcp_folder(path) or _holds_shards(path) else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .reading import read_checkpoint

        return read_checkpoint(path, request)

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        return Torch().set_value(checkpoint, change)

    def prepare(self, checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
        from .writing import for_pytorch

        return for_pytorch(checkpoint, request)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .writing import checkpoint_files

        return checkpoint_files(checkpoint, request)

    def transformers_for(self, options: Mapping[str, Any]) -> int | None:
        return 5 if options.get("fuse_experts") else None

    def saves(self, folder: Location) -> list[Save]:
        numbered = folder.matches(_SAVE_NAME)
        # Megatron's folders are DCP too, but have their own conventions.
        ours = {
            path
            for _, path in numbered
            if (is_dcp_folder(path) or _holds_shards(path)) and not {"metadata.json", "common.pt"} & set(path.names())
        }
        prefixes = {match[1] for match, path in numbered if path in ours}
        found = [
            Save(int(match[2]), path, problem=_save_problem(path))
            for match, path in numbered
            if path in ours or (match[1] in prefixes and path.is_dir() and not path.names())
        ]
        return sorted(found, key=lambda save: save.step)

    def unexpected_files(self, folder: Location) -> list[str]:
        shards = {file.name for series in rank_files(folder).values() for _, file in series}
        return [name for name in super().unexpected_files(folder) if is_dcp_folder(folder) or name not in shards]

    def rules(self) -> list[Rule]:
        return [INDEX_BY_RANK, RAW_OPTIMIZER, UNINDEXED_FILE, STEPS_BY_RANK, RANK_STATE, SHARED_LOADER]

    def rank_state_findings(self, checkpoint: Checkpoint, dp: int) -> Iterable[Finding]:
        from .loaders import loader_findings

        return loader_findings(checkpoint, dp)

    def native_loader(self, checkpoint: Checkpoint, path: Location) -> NativeLoader:
        from .resuming import loader_for

        return loader_for(checkpoint, path)

    def on_resume(self, checkpoint: Checkpoint, axis: str, degree: int) -> Literal["fine", "aborts", "changes"]:
        stored = checkpoint.variant
        return "fine" if stored is None else "changes" if stored == "an index for each rank" else "aborts"


def _save_problem(path: Location) -> str | None:
    if not path.names():
        return "the folder is empty"
    if is_dcp_folder(path) and METADATA not in path.names() and not path.matches(RANK_METADATA):
        return f"{METADATA}, which is written last, is missing"
    return None
