"""The `checkpoint-N` folders of the Hugging Face Trainer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ckpttool.adapter import (
    Change,
    Changes,
    Checkpoint,
    Finding,
    Format,
    Location,
    Match,
    MendRequest,
    NativeLoader,
    Option,
    OutputFile,
    ReadRequest,
    Rule,
    Save,
    WriteRequest,
)
from ckpttool.architectures import MODEL_FILES

from ..codecs.model_folder import ADAPTER_FILES, MAX_SHARD_SIZE, WEIGHT_FILES, WEIGHT_PATTERNS
from ..codecs.parts import PART
from ..torch import FROZEN, KEEP_CALLS, PARAM_ORDER, TRANSFORMERS, parts_of

NATIVE = "hf-trainer"
STATE_FILE, ARGUMENTS_FILE = "trainer_state.json", "training_args.bin"
SCHEDULER_FILE, SCALER_FILE = "scheduler.pt", "scaler.pt"
GAUDI_CONFIG = "gaudi_config.json"
FSDP_MODEL_FILE, FSDP_MODEL_FOLDER = "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"
OPTIMIZER_FILE, FSDP_OPTIMIZER_FILE, FSDP_OPTIMIZER_FOLDER = "optimizer.pt", "optimizer.bin", "optimizer_0"
RNG_FILE = r"rng_state(?:_(\d{1,9}))?\.pth"
STEP_FOLDER = r"checkpoint-(\d{1,18})"
TRAINER_PATTERNS = (STATE_FILE, SCHEDULER_FILE, SCALER_FILE, "rng_state*.pth", ARGUMENTS_FILE)
"""What Trainer writes whatever stores the model and optimizer."""

_MODEL_PATTERNS = (*WEIGHT_PATTERNS, *ADAPTER_FILES, FSDP_MODEL_FILE, FSDP_MODEL_FOLDER)
_OPTIMIZERS = (OPTIMIZER_FILE, FSDP_OPTIMIZER_FILE, FSDP_OPTIMIZER_FOLDER)


class HfTrainer(Format):
    name = NATIVE
    summary = "a Hugging Face Trainer checkpoint: plain, FSDP, PEFT or Gaudi"
    keeps = ("optimizer", "scheduler", "rng", "files", "parts")
    axes = ("dp",)
    naming = "hf"
    loads = "live to resume"
    is_model_folder = True
    options = (
        Option(
            "fsdp", "The FSDP form of a Trainer checkpoint: none, full or sharded. reshard keeps the source's.", "FORM"
        ),
        Option("gaudi", "Whether optimum-habana resumes the Trainer checkpoint (default: as the source).", "yes|no"),
        TRANSFORMERS,
        MAX_SHARD_SIZE,
        WEIGHT_FILES,
        KEEP_CALLS,
        FROZEN,
        PARAM_ORDER,
        PART,
    )
    member_patterns = (*_MODEL_PATTERNS, *_OPTIMIZERS, *TRAINER_PATTERNS, *MODEL_FILES)

    def detect(self, path: Location, request: ReadRequest) -> Match:
        names = set(path.names())
        has_model = any(map(path.glob, _MODEL_PATTERNS))
        # A script's model.pt may have a scheduler.pt and an rng_state.pth beside it too.
        if not has_model and parts_of(path):
            return Match.NO
        if names & {FSDP_MODEL_FILE, FSDP_MODEL_FOLDER, FSDP_OPTIMIZER_FOLDER}:
            return Match.TRAINER
        if names.intersection(_OPTIMIZERS) and (has_model or names & {STATE_FILE, ARGUMENTS_FILE}):
            return Match.TRAINER
        # A finished run leaves its model and state beside its checkpoints, and is still a run.
        is_run = bool(path.matches(STEP_FOLDER))
        if names & {STATE_FILE, SCHEDULER_FILE} and (has_model or path.matches(RNG_FILE)) and not is_run:
            return Match.TRAINER
        return Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .reading import read_checkpoint

        return read_checkpoint(path, request)

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        from .changes import with_change

        return with_change(checkpoint, change)

    def mend(self, path: Location, request: MendRequest) -> Changes:
        from .mending import mend

        return mend(path, request)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .writing import checkpoint_files

        return checkpoint_files(checkpoint, request)

    def saves(self, folder: Location) -> list[Save]:
        steps = [(int(match[1]), path) for match, path in folder.matches(STEP_FOLDER) if path.is_dir()]
        if not any(path.glob(pattern) for _, path in steps for pattern in (*TRAINER_PATTERNS, *_MODEL_PATTERNS)):
            return []
        # Scripts use these folder names too. If Trainer made two or more saves, the first has these files.
        has_records = any({STATE_FILE, ARGUMENTS_FILE} & set(path.names()) for _, path in steps)
        if not has_records and (len(steps) > 1 or parts_of(steps[0][1]) or steps[0][1].glob("random_states_*")):
            return []
        from .state import best_folder

        best = next((best_folder(path) for _, path in reversed(steps) if STATE_FILE in path.names()), None)
        pins = {best: "it is the run's best checkpoint"}
        return [Save(step, path, pinned=pins.get(path.name), problem=_problem(path)) for step, path in steps]

    def unexpected_files(self, folder: Location) -> list[str]:
        from .models import unexpected_files

        return unexpected_files(folder, super().unexpected_files(folder))

    def rules(self) -> Iterable[Rule]:
        from .checks import RULES

        return RULES

    def validate(self, checkpoint: Checkpoint, path: Location) -> Iterable[Finding]:
        from .checks import resume_findings

        return resume_findings(checkpoint, path)

    def transformers_of(self, checkpoint: Checkpoint) -> int | None:
        version = checkpoint.native[NATIVE].get("version")
        return version if version in (4, 5) else None

    def transformers_for(self, options: Mapping[str, Any]) -> int | None:
        return 4 if str(options.get("gaudi")).lower() in ("yes", "true") else None

    def native_loader(self, checkpoint: Checkpoint, path: Location) -> NativeLoader:
        trainer = checkpoint.trainer
        settings = {
            "fsdp": checkpoint.native[NATIVE]["fsdp"],
            "step": trainer.step or 0,
            "scheduler": (trainer.scheduler or {}).get("last_epoch", trainer.step),
        }
        packages = ("transformers", "accelerate")
        return NativeLoader(f"{__name__}.native", "Trainer", checkpoint.layout, packages, settings)

    def on_resume(self, checkpoint: Checkpoint, axis: str, degree: int) -> Literal["fine", "aborts", "changes"]:
        return "changes" if axis == "dp" else "fine"


def _problem(folder: Location) -> str | None:
    names = folder.names()
    if STATE_FILE not in names:
        return f"{STATE_FILE}, which is written last, is missing"
    has_optimizer = any(name in names for name in _OPTIMIZERS)
    if has_optimizer and SCHEDULER_FILE not in names:
        return f"{SCHEDULER_FILE} is missing"
    # DeepSpeed keeps the optimizer in a folder of its own.
    if SCHEDULER_FILE in names and not has_optimizer and not folder.glob("global_step*"):
        return f"{OPTIMIZER_FILE} is missing"
    return None
