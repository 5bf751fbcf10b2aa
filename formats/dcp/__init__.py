"""Folders written by `torch.distributed.checkpoint`."""

from __future__ import annotations

from ckpttool.adapter import Format, Location

METADATA = ".metadata"
RANK_METADATA = r"__(\d+)\.metadata"
DATA_FILE = r"__(\d+)_\d+\.distcp"


def is_dcp_folder(path: Location) -> bool:
    """True also for a folder whose index or data is missing."""
    if path.matches(RANK_METADATA) or any(name.endswith(".distcp") for name in path.names()):
        return True
    return METADATA in path.names() and b"distributed.checkpoint" in (path / METADATA).head()


class Dcp(Format):
    name = "dcp"
    summary = "PyTorch distributed checkpoints"
