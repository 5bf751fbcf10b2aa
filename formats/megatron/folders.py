"""The names of Megatron's files and folders, and its tracker file."""

from __future__ import annotations

import re

from ckpttool.adapter import Location, OutputFile, Save
from ckpttool.architectures import matches

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
SAVE_FOLDER = r"iter_([0-9]{7,15})|release"
RANK_FOLDER = r"mp_rank_([0-9]{2,6})(?:_([0-9]{3,6}))?(?:_([0-9]{3,6}))?"
RANK_FILE, BUFFER_FILE = "model_optim_rng.pt", "distrib_optim.pt"
COMMON_FILE, BACKENDS_FILE = "common.pt", "metadata.json"
_DISTRIBUTED_FILES = (COMMON_FILE, BACKENDS_FILE, ".metadata", "*.distcp")


def save_folder(step: int | None) -> str:
    return RELEASE if step is None else f"iter_{step:07d}"


def tracker_file(step: int | None) -> OutputFile:
    return OutputFile(TRACKER, [str(RELEASE if step is None else step).encode()])


def read_tracker(run: Location) -> str | None:
    """The folder that the run's tracker file names, if it names one."""
    text = (run / TRACKER).head().removeprefix(b"\xef\xbb\xbf").strip()
    if re.fullmatch(rb"[0-9]{1,15}", text):
        return save_folder(int(text))
    return RELEASE if text == RELEASE.encode() else None


def is_distributed(path: Location) -> bool:
    names = path.names()
    if BACKENDS_FILE in names and b'"sharded_backend"' in (path / BACKENDS_FILE).head():
        return True
    return COMMON_FILE in names and (".metadata" in names or bool(path.glob("*.distcp")))


def saves(folder: Location) -> list[Save]:
    names = [path.name for _, path in folder.matches(SAVE_FOLDER) if path.is_dir()]
    latest = read_tracker(folder) if TRACKER in folder.names() else None
    # verl's tracker has the same name.
    if not names and folder.glob("global_step_*"):
        return []
    # Other tools have folders with these names too.
    if TRACKER not in folder.names():
        names = [name for name in names if (folder / name).matches(RANK_FOLDER) or is_distributed(folder / name)]
    found = [
        Save(
            0 if name == RELEASE else int(name.removeprefix("iter_")),
            folder / name,
            pinned=f"{TRACKER} names it" if name == latest else None,
            problem=None if name in names else f"{TRACKER} names it, but it is missing",
        )
        for name in dict.fromkeys([*names, *filter(None, [latest])])
    ]
    return sorted(found, key=lambda save: save.step)


def unexpected_files(folder: Location) -> list[str]:
    """One checkpoint is a save folder, or a tracker file with a single save folder."""
    found = [path for _, path in folder.matches(SAVE_FOLDER)]
    if not found:
        return _unexpected_in_save(folder)
    others = [name for name in folder.names() if name not in (TRACKER, found[-1].name)]
    return [*others, *(f"{found[-1].name}/{name}" for name in _unexpected_in_save(found[-1]))]


def _unexpected_in_save(folder: Location) -> list[str]:
    found = []
    for name in folder.names():
        if re.fullmatch(RANK_FOLDER, name):
            found += [f"{name}/{file}" for file in (folder / name).names() if file not in (RANK_FILE, BUFFER_FILE)]
        elif not matches(name, _DISTRIBUTED_FILES):
            found.append(name)
    return found
