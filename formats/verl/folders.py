"""The names of verl's files and folders."""

from __future__ import annotations

import re

from ckpttool.adapter import Location, Save
from ckpttool.architectures import matches

NATIVE = "verl"
TRACKER = "latest_checkpointed_iteration.txt"
STEP_FOLDER = r"global_step_([0-9]{1,15})"
RANK_FILE = r"(model|optim|extra_state)_world_size_([0-9]{1,7})_rank_([0-9]{1,7})\.pt"
LOADER_FILE, RANK_LOADER_FILE = "data.pt", r"data_([0-9]{1,7})\.pt"
FSDP_CONFIG, LORA_META, MODEL_FOLDER, ADAPTER_FOLDER = (
    "fsdp_config.json",
    "lora_train_meta.json",
    "huggingface",
    "lora_adapter",
)
ROLES = ("actor", "critic")
MODEL_ENTRIES = ("*_world_size_*_rank_*.pt", "data_[0-9]*.pt", FSDP_CONFIG, LORA_META, MODEL_FOLDER, ADAPTER_FOLDER)


def is_model(path: Location) -> bool:
    """An actor's or a critic's folder, or a step of supervised training. Scripts name their rank files so too."""
    names = path.names()
    is_marked = FSDP_CONFIG in names or MODEL_FOLDER in names or path.name in ROLES
    return is_marked and bool(path.matches(RANK_FILE))


def roles_in(path: Location) -> list[str]:
    return [role for role in ROLES if role in path.names() and is_model(path / role)]


def number_of(path: Location) -> int | None:
    match = re.fullmatch(STEP_FOLDER, path.name)
    return int(match[1]) if match else None


def saves(folder: Location) -> list[Save]:
    steps = {int(match[1]): path for match, path in folder.matches(STEP_FOLDER) if path.is_dir()}
    if not any(is_model(path) or roles_in(path) for path in steps.values()):
        return []
    text = (folder / TRACKER).head().strip() if TRACKER in folder.names() else b""
    latest = int(text) if re.fullmatch(rb"[0-9]{1,15}", text) else None
    if latest is not None:
        steps.setdefault(latest, folder / f"global_step_{latest}")
    return [
        Save(step, path, pinned=f"{TRACKER} names it" if step == latest else None, problem=problem(path))
        for step, path in sorted(steps.items())
    ]


def problem(step: Location) -> str | None:
    if not step.is_dir():
        return f"{TRACKER} names it, but it is missing"
    if is_model(step):
        return None
    if "actor" not in roles_in(step):
        return "actor/ has no rank files, as when max_actor_ckpt_to_keep has removed them"
    return None if LOADER_FILE in step.names() else f"{LOADER_FILE}, which is written last, is missing"


def unexpected_files(folder: Location) -> list[str]:
    """One checkpoint is a model's folder, a step, or a tracker file with a single step."""
    names = folder.names()
    if steps := [path.name for _, path in folder.matches(STEP_FOLDER)]:
        inner, own = steps[-1:], [TRACKER]
    elif is_model(folder) or not {LOADER_FILE, *ROLES}.intersection(names):
        return _unexpected_in_model(folder)
    else:
        inner, own = [role for role in ROLES if role in names], [LOADER_FILE]
    below = unexpected_files if steps else _unexpected_in_model
    others = [name for name in names if name not in (*inner, *own)]
    return [*others, *(f"{entry}/{name}" for entry in inner for name in below(folder / entry))]


def _unexpected_in_model(folder: Location) -> list[str]:
    return [name for name in folder.names() if not matches(name, MODEL_ENTRIES)]
