"""DeepSpeed's file names, and what a folder is by the files in it. A *tag* is the folder of one save."""

from __future__ import annotations

import re

from ckpttool.adapter import DamagedError, Location, Save
from ckpttool.architectures import MODEL_FILES, matches

from ..codecs.model_folder import WEIGHT_PATTERNS

NATIVE, TRAINER = "deepspeed", "hf-trainer"
LATEST = {False: "latest", True: "latest_universal"}
"""The file that names the tag to resume from, by whether the checkpoint is universal."""

# `pp_rank` is the data-parallel rank, and `mp_rank` counts tensor and pipeline ranks together.
MODEL_FILE = r"(?:zero_pp_rank_(?P<dp>\d{1,9})_)?mp_rank_(?P<mp>\d{1,9})_model_states\.pt"
OPTIMIZER_FILE = r"(?:bf16_)?zero_pp_rank_(?P<dp>\d{1,9})_mp_rank_(?P<mp>\d{1,9})_?optim_states\.pt"
LAYER_FILE = r"layer_(?P<layer>\d{1,9})(?P<infix>-model_(?P<tp>\d{1,9}))?-model_states\.pt"
EXPERT_FILE = r"(?:layer_(?P<layer>\d{1,9})_)?expert_(?P<expert>\d{1,9})_mp_rank_\d+_model_states\.pt"
EXPERT_OPTIMIZER_FILE = r"expp_rank_(?P<ep>\d{1,9})_mp_rank_\d+_optim_states\.pt"
_TAG_FILE = re.compile(r"(bf16_)?(zero_pp_rank|mp_rank|expp_rank|expert|layer)_\d[\w-]*(model|optim)_states\.pt")
_STEP_TAG = re.compile(r"global_step(\d{1,18})(_universal)?")
_TRAINER_FILES = ("trainer_state.json", "training_args.bin", "scheduler.pt", "rng_state*.pth")
_ACCELERATE_TAG = r"pytorch_model(_\d+)?"
_ACCELERATE_FILE = (
    r"(random_states|custom_checkpoint)_\d+\.pkl|(scheduler|sampler|dl_state_dict)(_\d+)?\.bin|scaler\.pt"
)
_SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")
_MODEL_FOLDER = (*WEIGHT_PATTERNS, *MODEL_FILES, "adapter_model.*")


def is_tag(folder: Location) -> bool:
    names = folder.names()
    return any(map(_TAG_FILE.fullmatch, names)) or ("zero" in names and (folder / "zero/optimizer_state.pt").exists())


def is_universal(tag: Location) -> bool:
    return "zero" in tag.names() or (tag.name.endswith("_universal") and not tag.matches(OPTIMIZER_FILE))


def is_rank_file(path: Location) -> bool:
    """Whether this is one ZeRO rank's file. As a plain torch file it would show flat or empty tensors."""
    return "zero_pp_rank_" in path.name and bool(_TAG_FILE.fullmatch(path.name)) and path.head().startswith(b"PK")


def is_trainer_folder(folder: Location) -> bool:
    has_tags = any(name in LATEST.values() or _STEP_TAG.fullmatch(name) for name in folder.names())
    if not has_tags or not any(folder.glob(pattern) for pattern in _TRAINER_FILES):
        return False
    return any(name in folder.names() for name in LATEST.values()) or any(map(is_tag, folder.glob("global_step*")))


def accelerate_files(tag: Location) -> list[Location]:
    """What accelerate's `save_state` wrote beside a tag."""
    is_accelerates = re.fullmatch(_ACCELERATE_TAG, tag.name)
    return [file for _, file in tag.parent.matches(_ACCELERATE_FILE)] if is_accelerates else []


def is_universal_trainer_folder(folder: Location) -> bool:
    return LATEST[False] not in folder.names() and LATEST[True] in folder.names()


def is_reward_folder(folder: Location) -> bool:
    heads = (path.head() for pattern in WEIGHT_PATTERNS for path in folder.glob(pattern)[:1])
    return any(b"rwtransformer." in head or b"rwtranrsformer." in head for head in heads)


def latest_tag(folder: Location, universal: bool) -> str | None:
    """What `latest` says, if it is there and readable."""
    file = folder / LATEST[universal]
    if file.name not in folder.names() or not file.is_file():
        return None
    text = file.head().decode("utf-8-sig", "replace").strip().rstrip("/")
    return text if re.fullmatch(r"[^\0\n/]{1,255}", text) and text not in (".", "..") else None


def step_of(tag: Location) -> int:
    """From the name if it is DeepSpeed's default, else from a model file; 0 if that cannot be read."""
    if match := _STEP_TAG.fullmatch(tag.name):
        return int(match[1])
    from ..torch.container import load_file

    try:
        trees = [load_file(path).tree for _, path in tag.matches(MODEL_FILE)[:1]]
    except DamagedError:
        return 0
    steps = (tree.get("global_steps") for tree in trees if isinstance(tree, dict))
    return next((step for step in steps if type(step) is int), 0)


def saves(folder: Location) -> list[Save]:
    """At equal steps, a universal checkpoint sorts before the original."""
    if is_trainer_folder(folder):
        return []
    pins = {named: file for universal, file in LATEST.items() if (named := latest_tag(folder, universal))}
    # Without `latest`, list only folders with DeepSpeed's default names: each listing is a request on S3.
    candidates = [folder / name for name in folder.names() if pins or _STEP_TAG.fullmatch(name)]
    tags = [path for path in candidates if is_tag(path)]
    if not tags and not any(map(_STEP_TAG.fullmatch, pins)):
        return []
    found = []
    for tag in dict.fromkeys(
        [*tags, *(path for path in candidates if _is_empty_tag(path)), *(folder / n for n in pins)]
    ):
        pinned = f"{pins[tag.name]} names it" if tag.name in pins else None
        problem = (
            None if tag in tags else "it holds no DeepSpeed files" if tag.exists() else f"{pinned}, but it is gone"
        )
        found.append(Save(step_of(tag), tag, pinned=pinned, problem=problem))
    return sorted(found, key=lambda save: (save.step, not is_universal(save.path), save.pinned is not None))


def _is_empty_tag(path: Location) -> bool:
    return bool(_STEP_TAG.fullmatch(path.name)) and path.is_dir() and not path.names()


def unexpected_files(folder: Location) -> list[str]:
    """What is in a folder besides one save."""
    if is_tag(folder):
        return [name for name in folder.names() if not _TAG_FILE.fullmatch(name) and name != "zero"]
    patterns = [*LATEST.values(), *_SCRIPTS]
    if is_trainer_folder(folder) or is_reward_folder(folder):
        patterns += [*_TRAINER_FILES, *_MODEL_FOLDER]
    others = [name for name in folder.names() if not matches(name, patterns)]
    tag = next((name for name in others if is_tag(folder / name)), None)
    inside = [f"{tag}/{name}" for name in unexpected_files(folder / tag)] if tag else []
    return [*(name for name in others if name != tag), *inside]
