"""Shared by formats with a file per rank: the sharding options, and the metadata that marks a rank's file."""

from __future__ import annotations

from collections.abc import Mapping

from ckpttool.adapter import Finding, Option, UsageError, WriteRequest, faults

RANK_KEY = "ckpttool_rank"
"""The metadata that says which rank of a sharded checkpoint a file belongs to."""
RULES = Option("rules", "Split rules for rank files: a TOML file, or the name of shipped ones.", "FILE", "read")
STAGE_LAYERS = Option("stage_layers", "The layer count of each pipeline chunk, such as 7,9,9,7.", "N,N,...")


def stage_sizes(request: WriteRequest) -> list[int] | None:
    given = request.options.get("stage_layers")
    parts = given.split(",") if isinstance(given, str) else given
    if parts is not None and not all(str(part).strip().isdecimal() for part in parts):
        raise UsageError(f"--stage-layers takes counts such as 7,9,9,7, not {given!r}")
    return None if parts is None else [int(part) for part in parts]


def shard_findings(metadata: Mapping[str, str], file: object) -> list[Finding]:
    message = "it is one rank's file, so it may hold only part of the model"
    return [faults.ONE_RANK.finding(message, file=file)] if RANK_KEY in metadata else []
