"""The saves that a pointer file or a symbolic link leads to."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ...engine.location import Location
from ...format import Save
from ..chronology import members
from ..destination import canonical_path
from .deleting import TRASH

POINTER = r"(?i).*(latest|last|best|current|resume|top[-_]?k).*|checkpoint"
_POINTER_BYTES = 64 << 20
_MOST_LINKS = 40


def keep_referenced(folder: Location, saves: list[Save], reasons: list[str | None]) -> None:
    """Keep saves that a pointer file, a link such as `best -> step-10`, or a kept save refers to."""
    owned = {member.path for save in saves for member in members(save)}
    entries = [folder / name for name in sorted(folder.storage.names(folder.path)) if not name.endswith(TRASH)]
    others = [entry for entry in entries if entry.path not in owned]
    for pointer in others:
        if re.fullmatch(POINTER, pointer.name) and (encoding := _text_encoding(pointer)):
            is_too_long = pointer.source().size > _POINTER_BYTES
            text = "" if is_too_long else pointer.source().head(_POINTER_BYTES).decode(encoding, "replace")
            for number, save in enumerate(saves):
                if not reasons[number] and (is_too_long or _mentions(text, save)):
                    reasons[number] = f"{pointer.name} " + ("is too long to search" if is_too_long else "names it")
    holders = [(other.name, [other]) for other in others]
    holders += [(save.path.name, members(save)) for save, reason in zip(saves, reasons, strict=True) if reason]
    places = [tuple(map(canonical_path, members(save))) for save in saves]
    for name, held in holders:
        targets = {place for member in held for path in (member, *_links(member)) for place in _follow_links(path)}
        for number, save in enumerate(saves):
            if reasons[number] is None and any(target.startswith(places[number]) for target in targets):
                reasons[number] = f"{name} refers to it"
                holders.append((save.path.name, members(save)))


def _text_encoding(file: Location) -> str | None:
    head = file.head()
    return "utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8" if head and b"\0" not in head else None


def _mentions(text: str, save: Save) -> bool:
    """Whether a pointer's text has the save's name, with or without its extension, or its step as a word."""
    stem = re.sub(r"\.[A-Za-z][A-Za-z0-9.]*$", "", save.path.name)
    by_name = rf"(?<![\w-]){re.escape(stem)}(?![\w-])"
    return bool(re.search(rf"{by_name}|(?<![\w.:/-])0*{save.step}(?![\w.:/-])|:0*{save.step}[,}}]", text))


def _follow_links(path: Location) -> Iterator[str]:
    """Where a path ends up, and each link that it passes on the way there."""
    yield canonical_path(path)
    hop = path.path
    for _ in range(_MOST_LINKS):
        if not (path.is_local and os.path.islink(hop)):
            return
        folder, name = os.path.split(os.path.join(os.path.dirname(hop), os.readlink(hop)).rstrip(os.sep))
        hop = os.path.join(os.path.realpath(folder), name)
        yield hop.replace(os.sep, "/") + "/"


def _links(path: Location) -> Iterator[Location]:
    if path.is_local and not os.path.islink(path.path):
        for folder, folders, files in os.walk(path.path):
            found = (os.path.join(folder, name) for name in (*folders, *files))
            yield from (Location(link, path.storage) for link in found if os.path.islink(link))
