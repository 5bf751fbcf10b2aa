"""DeepSpeed checkpoints: ZeRO stages 0 to 3, pipelines, universal checkpoints and DeepSpeed-Chat's reward models."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from ckpttool.adapter import (
    Change,
    Changes,
    Check,
    Checkpoint,
    Finding,
    Format,
    Frame,
    Location,
    Match,
    MendRequest,
    NativeLoader,
    Option,
    OutputFile,
    ReadRequest,
    Report,
    Rule,
    Save,
    WriteRequest,
)

from ..codecs.model_folder import MAX_SHARD_SIZE, WEIGHT_FILES
from ..torch import FROZEN, KEEP_CALLS, PARAM_ORDER, TRANSFORMERS
from . import folders, rules

REWARD_NAMINGS = ("sequence-classification", "deepspeed-chat", "deepspeed-chat-old")


class DeepSpeed(Format):
    name = "deepspeed"
    summary = (
        "DeepSpeed ZeRO 0 to 3, pipelines, AutoTP and MoE, alone or in a Trainer folder; DeepSpeed-Chat reward models"
    )
    keeps = ("optimizer", "masters", "scheduler", "rng", "files")
    native_keys: Sequence[str] = (folders.NATIVE, folders.TRAINER)
    axes: Sequence[str] = ("dp", "tp", "pp", "ep", "zero")
    opt_in_axes = ("tp", "ep")
    naming = "hf"
    loads = "live"
    namings: Sequence[str] = REWARD_NAMINGS
    options = (
        Option("ds_config", "The DeepSpeed config of the run that will resume, if it is not the source's.", "FILE"),
        Option("partition", "A DeepSpeed pipeline's stages: parameters, uniform, or boundaries like 0,5,9.", "HOW"),
        Option("tied_layers", "The layers that share a TiedLayerSpec, like 0,8. Repeatable.", "LAYERS", multiple=True),
        Option("buffers", "Weights that are buffers, in a model that ZeRO-3 gets. Repeatable.", "GLOB", multiple=True),
        *(FROZEN, PARAM_ORDER, KEEP_CALLS, MAX_SHARD_SIZE, WEIGHT_FILES, TRANSFORMERS),
    )
    universal = False
    unexpected_files = staticmethod(folders.unexpected_files)

    def detect(self, path: Location, request: ReadRequest) -> Match:
        if folders.is_trainer_folder(path):
            found = folders.is_universal_trainer_folder(path) == self.universal
        elif folders.is_tag(path):
            found = folders.is_universal(path) == self.universal
        else:
            found = not self.universal and (folders.is_rank_file(path) or folders.is_reward_folder(path))
        return Match.ENGINE if found else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        if path.is_file():
            part = (
                "placeholders of shape [0], never gathered,"
                if "model_states" in path.name
                else "one rank's flat slices"
            )
            raise rules.ONE_RANK.error(f"this ZeRO file holds {part} and not the model's weights", file=path)
        if folders.is_trainer_folder(path):
            from .trainer import read_trainer_folder

            return read_trainer_folder(path, request, self.universal)
        if not self.universal and not folders.is_tag(path) and folders.is_reward_folder(path):
            from .reward import read_reward_folder

            return read_reward_folder(path, request)
        from .reading import read_tag

        beside = [file.name for file in folders.accelerate_files(path)]
        return read_tag(path, request, self.universal, Checkpoint(unread_beside=beside))

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        from .changes import with_change

        return with_change(checkpoint, change)

    def mend(self, path: Location, request: MendRequest) -> Changes:
        from .mending import mend

        return mend(path, request, self.universal)

    def frame(self, path: Location) -> Frame:
        if not folders.is_tag(path):
            return super().frame(path)
        run = path.parent
        members = [path, *run.glob("zero_to_*.py"), *folders.accelerate_files(path)]
        return Frame(run, members, {run / folders.LATEST[self.universal]: path.name.encode()})

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .writing import checkpoint_files

        return checkpoint_files(checkpoint, request, self.universal)

    def saves(self, folder: Location) -> list[Save]:
        return folders.saves(folder)

    def translate(self, checkpoint: Checkpoint, naming: str, report: Report) -> Checkpoint | None:
        from .expert_names import with_transformers_names
        from .reward import with_reward_names

        if naming == self.naming:
            return with_transformers_names(checkpoint, report)
        return with_reward_names(checkpoint, naming, report) if naming in REWARD_NAMINGS else None

    def rules(self) -> Iterable[Rule]:
        return () if self.universal else rules.ALL

    def validate(self, checkpoint: Checkpoint, path: Location) -> Iterable[Finding | Check]:
        from .validation import findings

        return findings(checkpoint, path, self.universal)

    def native_loader(self, checkpoint: Checkpoint, path: Location) -> NativeLoader:
        from .resuming import loader_for

        return loader_for(checkpoint, path, self.universal)

    def on_resume(self, checkpoint: Checkpoint, axis: str, degree: int) -> Literal["fine", "aborts", "changes"]:
        stage = checkpoint.layout.zero or 0
        if axis == "zero":
            return "fine" if stage == degree or {stage, degree} == {1, 2} else "aborts"
        return "fine" if (self.universal and axis in self.axes) or (axis == "dp" and not stage) else "aborts"


class DeepSpeedUniversal(DeepSpeed):
    name = "deepspeed-universal"
    summary = "DeepSpeed universal checkpoints, for ZeRO 1 and 2 or for ZeRO 3"
    axes = ("dp", "pp", "zero")
    universal = True
    native_loader = DeepSpeed.native_loader
