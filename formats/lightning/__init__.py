"""The `.ckpt` folders of Lightning's DeepSpeed and sharded FSDP strategies. Its single files are `torch`."""

from __future__ import annotations

from collections.abc import Iterable

from ckpttool.adapter import (
    Check,
    Checkpoint,
    DamagedError,
    Finding,
    Location,
    Match,
    OutputFile,
    ReadRequest,
    Rule,
    Save,
    WriteRequest,
)

from ..dcp import METADATA, Dcp, is_dcp_folder
from ..deepspeed import DeepSpeed, folders
from ..torch import LIGHTNING, LIGHTNING_VERSION

TAG, META = "checkpoint", "meta.pt"


class LightningDeepSpeed(DeepSpeed):
    name = "lightning-deepspeed"
    summary = "Lightning's .ckpt folders, as DeepSpeedStrategy saves them"
    native_keys = (folders.NATIVE, LIGHTNING)
    axes = ("dp", "zero")
    namings = ()

    def detect(self, path: Location, request: ReadRequest) -> Match:
        if TAG not in path.names() or not (path / TAG).is_dir() or folders.latest_tag(path, False) not in (None, TAG):
            return Match.NO
        from ..torch.container import load_file

        try:
            trees = [load_file(file).tree for _, file in (path / TAG).matches(folders.MODEL_FILE)[:1]]
        except DamagedError:
            trees = []
        if trees:
            return Match.ENGINE if isinstance(trees[0], dict) and LIGHTNING_VERSION in trees[0] else Match.NO
        # Only the name is left to tell whose unfinished save this is.
        is_ours = path.name.endswith(".ckpt") and (folders.is_tag(path / TAG) or not (path / TAG).names())
        return Match.ENGINE if is_ours else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .state import read_deepspeed

        return read_deepspeed(path, request)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .state import deepspeed_files

        return deepspeed_files(checkpoint, request)

    def saves(self, folder: Location) -> list[Save]:
        """The user chooses their names, so the core finds them as it finds single files."""
        return []

    def rules(self) -> Iterable[Rule]:
        return ()

    def validate(self, checkpoint: Checkpoint, path: Location) -> Iterable[Finding | Check]:
        return super().validate(checkpoint, path / TAG)


class LightningFsdp(Dcp):
    name = "lightning-fsdp"
    summary = "Lightning's .ckpt folders, as the sharded FSDP and model-parallel strategies save them"

    def detect(self, path: Location, request: ReadRequest) -> Match:
        if not is_dcp_folder(path):
            return Match.NO
        is_ours = META in path.names() or (
            path.name.endswith(".ckpt") and METADATA in path.names() and b"optimizer_0." in _index_of(path)
        )
        return Match.TRAINER if is_ours else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .state import read_fsdp

        return read_fsdp(path, request)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .state import fsdp_files

        return fsdp_files(checkpoint, request)

    def saves(self, folder: Location) -> list[Save]:
        return []

    def unexpected_files(self, folder: Location) -> list[str]:
        return [name for name in super().unexpected_files(folder) if name != META]

    def rules(self) -> list[Rule]:
        return []


def _index_of(folder: Location) -> bytes:
    return (folder / METADATA).source().head(1 << 22)
