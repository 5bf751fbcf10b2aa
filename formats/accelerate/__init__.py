"""The folders of accelerate's `save_state`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

from ckpttool.adapter import (
    Change,
    Checkpoint,
    Finding,
    Format,
    Location,
    Match,
    Option,
    OutputFile,
    ReadRequest,
    Rule,
    Save,
    WriteRequest,
)
from ckpttool.architectures import MODEL_FILES

from ..codecs.model_folder import ADAPTER_FILES, DIFFUSERS_PATTERNS, LORA_FILES, WEIGHT_PATTERNS
from ..codecs.parts import PART
from ..torch import FROZEN, KEEP_CALLS, PARAM_ORDER

NATIVE = "accelerate"
_INDEX = r"(?:_([0-9]{1,4}))?"
MODEL = rf"model{_INDEX}\.safetensors|pytorch_model(?:_fsdp)?{_INDEX}\.bin|pytorch_model_fsdp_([0-9]{{1,4}})"
OPTIMIZER = rf"optimizer{_INDEX}\.bin|optimizer_([0-9]{{1,4}})"
SCHEDULER = rf"scheduler{_INDEX}\.bin"
LOADER = rf"dl_state_dict{_INDEX}\.bin"
CUSTOM = r"custom_checkpoint_([0-9]{1,4})\.pkl"
OTHER_STATE = rf"sampler{_INDEX}\.bin|scaler\.pt|{LOADER}|{CUSTOM}"
RNG_FILE = r"random_states_([0-9]{1,7})\.pkl"
OWN_FILES = "|".join((MODEL, OPTIMIZER, SCHEDULER, OTHER_STATE, RNG_FILE))
_OF_OTHERS = (
    r"trainer_state\.json|training_args\.bin|rng_state.*|latest|adapter_model\..*|.*\.index\.json|.*_rank\d+\.bin"
)
"""What Trainer, DeepSpeed or a script's save hook leaves, whose formats then read the folder."""

SCHEDULE_PACE = Rule(
    "accelerate-schedule-pace",
    "warning",
    "On the expected number of processes, the learning rate would follow another schedule.",
    "`ckpttool reshard SRC DST --dp N` scales the scheduler; the script must multiply its lengths by num_processes.",
)


def hooked_folders(path: Location) -> list[str]:
    """The sub-folders into which a save hook has put a model."""
    patterns = ("config.json", *WEIGHT_PATTERNS, *ADAPTER_FILES, *DIFFUSERS_PATTERNS)
    return [name for name in path.names() if any(map((path / name).glob, patterns))]


def is_hooked(path: Location) -> bool:
    return not path.matches(MODEL) and bool(hooked_folders(path) or any(map(path.glob, LORA_FILES)))


def is_save(path: Location) -> bool:
    if path.matches(_OF_OTHERS) or not path.matches(f"{RNG_FILE}|{SCHEDULER}|{OPTIMIZER}"):
        return False
    if is_hooked(path):
        return True
    if not path.matches(f"{RNG_FILE}|{SCHEDULER}"):
        return False
    if path.matches(MODEL):
        return True
    # With nothing else that could hold the model, it is a save that has lost it.
    return all(re.fullmatch(OWN_FILES, name) for name in path.names())


class Accelerate(Format):
    name = NATIVE
    summary = "a folder of accelerate's save_state, with any number of models and optimizers; plain or FSDP"
    keeps = ("optimizer", "scheduler", "rng", "extras", "files", "parts")
    axes = ("dp",)
    loads = "live"
    is_container = True
    schedules_by_rank = True
    options = (
        PART,
        Option("keep_schedule", "Do not scale accelerate's schedulers to the new number of processes.", None),
        *(KEEP_CALLS, FROZEN, PARAM_ORDER),
    )
    member_patterns = MODEL_FILES

    def detect(self, path: Location, request: ReadRequest) -> Match:
        # Trainer stores its model and optimizer through accelerate, so its format would take these files too.
        return Match.ENGINE if is_save(path) else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .reading import read_checkpoint

        return read_checkpoint(path, request)

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        from .changes import with_change

        return with_change(checkpoint, change)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .writing import checkpoint_files

        return checkpoint_files(checkpoint, request)

    def saves(self, folder: Location) -> list[Save]:
        parent = folder / "checkpoints" if "checkpoints" in folder.names() else folder
        found = [(int(m[1]), path) for m, path in parent.matches(r"checkpoint[-_]([0-9]{1,18})") if path.is_dir()]
        if not any(is_save(path) for _, path in found):
            return []
        unfinished = "random_states_0.pkl, which is written after the rest, is missing"
        return [Save(number, path, problem=None if path.matches(RNG_FILE) else unfinished) for number, path in found]

    def unexpected_files(self, folder: Location) -> list[str]:
        hooked = {*hooked_folders(folder), *LORA_FILES} if is_hooked(folder) else ()
        others = super().unexpected_files(folder)
        return [name for name in others if name not in hooked and not re.fullmatch(OWN_FILES, name)]

    def rank_state_findings(self, checkpoint: Checkpoint, dp: int) -> Iterable[Finding]:
        saved, native = checkpoint.layout.dp, checkpoint.native[NATIVE]
        if saved and saved != dp and native.get("schedulers"):
            message = (
                f"accelerate advances a scheduler once per process: {saved} times per update so far, and {dp} "
                "from now on"
            )
            yield SCHEDULE_PACE.finding(message, file=checkpoint.path)

    def rules(self) -> Iterable[Rule]:
        return [SCHEDULE_PACE]

    def on_resume(self, checkpoint: Checkpoint, axis: str, degree: int) -> Literal["fine", "aborts", "changes"]:
        return "changes" if axis == "dp" else "fine"
