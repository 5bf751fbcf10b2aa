"""Telling BigDL's files apart, and finding those that belong together."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Literal

from ckpttool.adapter import Location, Save

EXTENSION = ".bigdl"
JAVA_MAGIC = b"\xac\xed\x00\x05"
WEIGHT_MAGIC = b"\x00\x00\x0e\x89"
NUMBERED = r"(model|state|optimMethod-.*)\.(\d{1,10})"
_MEMBER = rf"{NUMBERED}|.*\.bigdl|\..*\.crc"
_PACKAGE = b"com.intel.analytics."
_TIMESTAMP = r"\d{8}_\d{6}|\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d"
_MODEL_ENDINGS = (EXTENSION, ".model")
_FEW_FILES = 4
_LENGTH = re.compile(rb"[\x80-\xff]{0,9}[\x00-\x7f]")


def encoding_of(file: Location) -> Literal["java", "protobuf", "weights"] | None:
    head = file.head()
    if head.startswith(JAVA_MAGIC):
        return "java" if _PACKAGE in head or re.fullmatch(NUMBERED, file.name) else None
    return "weights" if head.startswith(WEIGHT_MAGIC) else "protobuf" if _names_a_class(head) else None


def _names_a_class(head: bytes) -> bool:
    """Whether the first leaf module has a BigDL class. Field 2 is a sub-module, and field 7 the class name."""
    position = 0
    while length := _LENGTH.match(head, position + 1):
        tag = head[position]
        if tag == 0x3A:
            return head.startswith(_PACKAGE, length.end())
        if tag not in (0x0A, 0x12, 0x1A, 0x22, 0x2A, 0x32):
            break
        size = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(length[0]))
        position = length.end() + (0 if tag == 0x12 else size)
    return False


def sidecar_name(name: str) -> str:
    return f".{name}.crc"


def sidecar_beside(file: Location) -> Location | None:
    sidecar = file.parent / sidecar_name(file.name)
    return sidecar if sidecar.is_file() else None


def unexpected_files(folder: Location) -> list[str]:
    """What a folder holds besides one snapshot or saved model, damaged files included."""
    others = [name for name in folder.names() if not (re.fullmatch(_MEMBER, name) or encoding_of(folder / name))]
    return [*others, *(model.name for model in saved_models(folder)[1:])]


def saved_models(folder: Location) -> list[Location]:
    """The protobuf models in a folder, damaged ones too. Only likely names are opened, to save requests."""
    names = folder.names()
    visible = [name for name in names if not name.startswith(".")]
    if any(re.fullmatch(NUMBERED, name) for name in visible):
        return []
    likely = [name for name in visible if name.endswith(_MODEL_ENDINGS) or len(visible) <= _FEW_FILES]
    found = [folder / name for name in likely if encoding_of(folder / name) == "protobuf"]
    lost = [name[1:-4] for name in names if name.startswith(".") and name.endswith(f"{EXTENSION}.crc")]
    return found or [folder / name for name in dict.fromkeys([*lost, *(n for n in visible if n.endswith(EXTENSION))])]


def by_iteration(folder: Location) -> dict[int, list[Location]]:
    numbered = defaultdict(list)
    for match, file in folder.matches(NUMBERED):
        numbered[int(match[2])].append(file)
    return dict(sorted(numbered.items()))


def saves(folder: Location) -> list[Save]:
    """DistriOptimizer puts each run's snapshots in a folder named by the time, which orders them."""
    return [save for inner in (folder, *(run for _, run in folder.matches(_TIMESTAMP))) for save in _saves_in(inner)]


def _saves_in(folder: Location) -> list[Save]:
    numbered, names = by_iteration(folder), set(folder.names())
    everything = (file for group in numbered.values() for file in group)
    if not any(sidecar_name(file.name) in names or file.head().startswith(JAVA_MAGIC) for file in everything):
        return []
    found, usual = [], 1
    for number, group in numbered.items():
        model = folder / f"model.{number}"
        # The model is written first, so an interrupted save has fewer files than the one before it.
        partners = [file for file in group if file != model]
        problem = None
        if model not in group:
            problem = f"{model.name} is missing beside {group[0].name}"
        elif not partners and usual > 1:
            problem = f"{model.name} has no state or optimizer file, unlike the snapshot before it"
        usual = max(usual, len(group))
        sidecars = [folder / sidecar_name(file.name) for file in group if sidecar_name(file.name) in names]
        found.append(Save(max(number - 1, 0), model, [*group, *sidecars], problem=problem))
    return found
