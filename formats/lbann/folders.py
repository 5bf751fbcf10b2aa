"""LBANN's folder tree: <checkpoint_dir>/<trainer>/<step or rank>/<model>/model.bin, and the two pointer files."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

from ckpttool.adapter import Location, Save, faults

MODEL_FILE = "model.bin"
RNG_FOLDER = "rng_state"
DEFAULT_TRAINER = r"trainer\d+"
SAVED_WEIGHTS = r"model_weights_(.+)_(\d+)x(\d+)\.bin"
SMALL_FILE = r"(trainer|[a-z]+_(ctx|dc|dr))\.(bin|xml)"
_STEP = r"(.+?)\.(?:shared|rank\.(\d{1,9})\.distributed)\.([a-z_]+)\.epoch\.(\d{1,20})\.step\.(\d{1,20})"
_POINTER = r"(.+)\.last\.(shared|distributed)\.checkpoint"
_POINTER_TEXT = re.compile(r"(?:hook|mode)=([a-z_]+) epoch=(\d{1,20}) step=(\d{1,20})\s*")
_FIRST_LAYER = re.compile(rb"\x01\0\0\x80.\0{7}[\w ]+\([\w:]+,[A-Z]+_PARALLEL", re.DOTALL)
_FEW_FOLDERS = 8
_TREE_DEPTH = 8


class CheckpointId(NamedTuple):
    """The parts of a checkpoint's folder name, which identify it within a trainer."""

    algorithm: str
    distributed: bool
    hook: str
    epoch: int
    step: int

    @property
    def time(self) -> tuple[int, int]:
        return self.epoch, self.step

    def folder_name(self, rank: object = 0) -> str:
        kind = f"rank.{rank}.distributed" if self.distributed else "shared"
        return f"{self.algorithm}.{kind}.{self.hook}.epoch.{self.epoch}.step.{self.step}"

    def pointer(self) -> tuple[str, bytes]:
        """The name and content of the pointer file that names it."""
        name = f"{self.algorithm}.last.{'distributed' if self.distributed else 'shared'}.checkpoint"
        return name, f"hook={self.hook} epoch={self.epoch} step={self.step}\n".encode()


def _parse_id(match: re.Match[str]) -> CheckpointId:
    return CheckpointId(match[1], match[2] is not None, match[3], int(match[4]), int(match[5]))


def checkpoints_in(folder: Location) -> dict[CheckpointId, dict[int, Location]]:
    """Each checkpoint's folders by rank."""
    found: dict[CheckpointId, dict[int, Location]] = defaultdict(dict)
    for match, inner in folder.matches(_STEP):
        found[_parse_id(match)][int(match[2] or 0)] = inner
    return dict(found)


class Step(NamedTuple):
    """One checkpoint. `folder` is None for a model folder that stands alone, and `ident` for a renamed one."""

    folder: Location | None
    ident: CheckpointId | None
    model: Location | None = None
    """The model's folder, if the path chose one."""

    @property
    def distributed(self) -> bool:
        return self.ident is not None and self.ident.distributed


def _as_step(folder: Location) -> Step | None:
    if match := re.fullmatch(_STEP, folder.name):
        return Step(folder, _parse_id(match))
    return Step(folder, None) if {"training_ctx.bin", "training_ctx.xml"}.intersection(folder.names()) else None


def step_at(path: Location) -> Step | None:
    """The checkpoint that a step, rank or model folder, or a model.bin, belongs to."""
    if path.is_dir() and (step := _as_step(path)):
        return step
    if not path.is_dir() and path.name != MODEL_FILE:
        return None
    model = path if path.is_dir() else path.parent
    # Detection runs on any folder, and we may lack permission to list its parent.
    may_be_inside = MODEL_FILE in model.names() or re.fullmatch(_STEP, model.parent.name)
    if may_be_inside and model.name != RNG_FOLDER and (step := _as_step(model.parent)):
        return step._replace(model=model)
    is_model = MODEL_FILE in model.names() and _FIRST_LAYER.search((model / MODEL_FILE).head())
    return Step(None, None, model) if is_model or (model is path and path.matches(SAVED_WEIGHTS)) else None


def _likely_folders(names: list[str]) -> list[str]:
    """The names that may be LBANN's folders. Detection always runs, and each listing is a request on S3."""
    plain = [name for name in names if "." not in name]
    return plain if len(plain) <= _FEW_FOLDERS else [name for name in plain if re.fullmatch(DEFAULT_TRAINER, name)]


def _subfolders(folder: Location) -> list[Location]:
    return [folder / name for name in _likely_folders(folder.names()) if (folder / name).is_dir()]


def _is_trainer(folder: Location) -> bool:
    return bool(folder.matches(_STEP) or folder.matches(_POINTER))


def _trainers_below(folder: Location) -> list[Location]:
    """Search down through single subfolders, since a per_rank_dir repeats the whole checkpoint_dir path."""
    for _ in range(_TREE_DEPTH):
        inner = _subfolders(folder)
        if (found := list(filter(_is_trainer, inner))) or len(inner) != 1 or len(folder.names()) != 1:
            return found
        folder = inner[0]
    return []


def _holds_only_folders(folder: Location) -> bool:
    """Log files are ignored."""
    names = [name for name in folder.names() if not name.endswith((".log", ".out", ".err", ".txt"))]
    return not any("." in name for name in names) and all((folder / name).is_dir() for name in _likely_folders(names))


def saved_models(folder: Location) -> list[Location]:
    """The model folders of save_model in a trainer's folder or above it."""
    level = [folder]
    for _ in range(2):
        level = [inner for outer in level if _holds_only_folders(outer) for inner in _subfolders(outer)]
        if found := [inner for inner in level if inner.matches(SAVED_WEIGHTS)]:
            return found
    return []


class Trainer(NamedTuple):
    """A trainer's folder, followed by its counterpart under per_rank_dir if that lies inside checkpoint_dir."""

    folders: list[Location]

    def checkpoints(self) -> dict[CheckpointId, dict[int, Location]]:
        return {ident: ranks for folder in self.folders for ident, ranks in checkpoints_in(folder).items()}

    def pointers(self) -> dict[tuple[str, bool], tuple[CheckpointId | None, Location]]:
        """By algorithm and kind. LBANN rewrites a pointer in place, so one may be unreadable."""
        found = {}
        for folder in self.folders:
            for match, file in folder.matches(_POINTER):
                key = match[1], match[2] == "distributed"
                text = _POINTER_TEXT.fullmatch(file.head().decode("latin-1"))
                found[key] = (CheckpointId(*key, text[1], int(text[2]), int(text[3])) if text else None, file)
        return found

    def saves(self) -> list[Save]:
        checkpoints, pointers = self.checkpoints(), self.pointers()
        named = {ident: file for ident, file in pointers.values() if ident}
        ordered = []
        for ident, ranks in checkpoints.items():
            pointed, file = pointers.get(ident[:2], (None, None))
            problem = None
            if pointed and file and ident.time > pointed.time:
                problem = f"it is newer than {file.name}, which is written last, so its save was probably interrupted"
            pinned = f"{named[ident].name} names it" if ident in named else None
            save = Save(ident.step, ranks[min(ranks)], list(ranks.values()), pinned, problem, ident.algorithm)
            ordered.append(((ident.step, ident.epoch, ident in named, not ident.distributed), save))
        for ident, file in named.items():
            # LBANN picks a distributed checkpoint only if a shared pointer exists, so that may have no folder.
            selects_distributed = not ident.distributed and any(
                m.distributed and m.time >= ident.time for m in checkpoints
            )
            if ident not in checkpoints and not selects_distributed:
                problem = f"{file.name} names it, but the folder is missing"
                save = Save(ident.step, file.parent / ident.folder_name(), problem=problem)
                ordered.append(((ident.step, ident.epoch, False, False), save))
        return [save for _, save in sorted(ordered, key=lambda item: item[0])]


def trainers(folder: Location) -> list[Trainer]:
    """The trainers of a checkpoint_dir or per_rank_dir, or the one that `folder` is."""
    if _is_trainer(folder):
        return [Trainer([folder])]
    found = _trainers_below(folder)
    others = [inner for inner in _subfolders(folder) if found and inner not in found and found[0].parent == folder]
    twins = [twin for inner in others for twin in _trainers_below(inner) if twin.parent.name == folder.name]
    return [Trainer([first, *(twin for twin in twins if twin.name == first.name)]) for first in found]


def trainer_of(step_folder: Location) -> Trainer:
    """The trainer of a step or rank folder, with both of its folders if an ancestor is the checkpoint_dir."""
    folder = step_folder.parent
    root, best = folder.parent, Trainer([folder])
    name = root.name
    for _ in range(_TREE_DEPTH):
        if root.name == name:
            best = next((found for found in trainers(root) if found.folders[1:] and folder in found.folders), best)
        root = root.parent
    return best


def model_folders(step_folder: Location) -> list[Location]:
    names = [name for name in step_folder.names() if name != RNG_FOLDER and not re.fullmatch(SMALL_FILE, name)]
    found = [step_folder / name for name in names if (step_folder / name).is_dir()]
    if not found:
        raise faults.FILE_MISSING.error(f"it has no model folder with a {MODEL_FILE}", file=step_folder)
    return [folder for folder in found if MODEL_FILE in folder.names()] or found


def unexpected_files(folder: Location) -> list[str]:
    """What a checkpoint_dir, a step's folder or a folder for load_model holds besides one checkpoint."""
    if _as_step(folder):
        others = [name for name in folder.names() if name != RNG_FOLDER and not re.fullmatch(SMALL_FILE, name)]
        return [name for name in others if not (folder / name).matches(r".*\.(bin|txt)")]
    found = trainers(folder)
    if len(found) != 1 or folder not in (found[0].folders[0], found[0].folders[0].parent):
        return [name for name in folder.names() if not re.fullmatch(rf"model\.(bin|xml)|{SAVED_WEIGHTS}", name)]
    trainer = found[0].folders[0]
    inside = [name for name in trainer.names() if not re.fullmatch(f"{_STEP}|{_POINTER}", name)]
    if trainer == folder:
        return inside
    return [*(name for name in folder.names() if name != trainer.name), *(f"{trainer.name}/{name}" for name in inside)]
