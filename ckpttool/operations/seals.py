"""Seals: the SHA-256 of each file of a checkpoint, in a manifest that `sha256sum -c` reads too. See docs/runs.md."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import faults
from ..engine.local import close_idle_files
from ..engine.location import Location, PathLike, seal_beside, seal_inside
from ..engine.output import OutputFile
from ..engine.resources import Progress, Resources
from ..errors import RefusedError, UnsupportedError, UsageError
from ..report import Report
from ..tensors.build import sources_of
from ..tensors.source import MemorySource, Source
from .discovery import saves_in
from .opening import Openable, Opened, open_sound

VERSION = 1
_HEADER = re.compile(r"# ckpttool seal ([0-9]{1,9})(?:, ([0-9]{1,12}) files)?.*")
_LINE = re.compile(r"(\\?)([0-9a-fA-F]{64}) [ *](.+)")
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}
_READ_BYTES = 1 << 20


class Seal(NamedTuple):
    path: str
    checkpoint: str
    digests: dict[str, str | None]
    """By the file's path from the seal's folder. A dry run computes none."""
    size: int

    def to_json(self) -> dict[str, Any]:
        return {"schema_version": 1, **self._asdict()}


def seal(
    path: Openable,
    *,
    force: bool = False,
    dry_run: bool = False,
    sync: bool = True,
    source_format: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    assume: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Seal:
    """Record the SHA-256 of every file of a complete checkpoint, for `validate` to check later."""
    from .writing import Plan, execute

    opened = open_sound(path, source_format, config, assume, options)
    if not opened.checkpoint.path:
        raise UsageError("only files can be sealed", remedy="Write it with `convert` first.")
    files = files_of(_members(opened))
    is_one_folder = opened.path.is_dir() and all(_relative(file, opened.path) for file in files)
    target = seal_inside(opened.path) if is_one_folder else seal_beside(opened.path)
    folder = opened.path if is_one_folder else opened.path.parent
    if target.exists() and not force:
        remedy = "`ckpttool validate` checks it. Pass --force to seal the files as they are now."
        raise RefusedError("the checkpoint is sealed already", file=target, remedy=remedy)
    names = {file: _relative(file, folder) for file in files}
    if outside := [file for file, name in names.items() if not name]:
        raise UnsupportedError(f"it lies outside {folder}, so one seal cannot list it", file=outside[0])
    size = sum(file.source().size for file in files)
    if dry_run:
        return Seal(str(target), str(opened.path), dict.fromkeys(names.values()), size)
    resources = Resources(jobs, memory, progress)
    digests = {names[file]: digest for file, digest in digests_of(files, resources).items()}
    plan = Plan([], [OutputFile("", [_manifest(digests)])], [], target)
    execute(plan, Report(), resources, force=force, sync=sync)
    return Seal(str(target), str(opened.path), {**digests}, size)


def _members(opened: Opened) -> list[Location]:
    """The checkpoint's path, the other members of its save, and any other file that its tensors are in."""
    path = opened.path
    siblings = [opened.save] if opened.save else saves_in(path.parent) if re.search("[0-9]", path.name) else []
    saved = [
        member for save in siblings if normalize_path(save.path) == normalize_path(path) for member in save.members
    ]
    sources = sources_of(opened.checkpoint.tensors().values())
    read = [Location(name, path.storage) for name in sorted(s.name for s in sources if not isinstance(s, MemorySource))]
    return [path, *saved, *(file for file in read if file.is_file())]


def files_of(members: Iterable[Location]) -> list[Location]:
    """Each file once. Folders do not list their seals."""
    return list({normalize_path(file): file for member in members for file in member.files()}.values())


def normalize_path(path: Location) -> str:
    """One spelling for each path."""
    return os.path.abspath(path.path).replace(os.sep, "/") if path.is_local else path.path.rstrip("/")


def _relative(file: Location, folder: Location) -> str:
    """Empty if the file is not below the folder."""
    whole, start = normalize_path(file), normalize_path(folder).rstrip("/") + "/"
    return whole.removeprefix(start) if whole.startswith(start) else ""


def _manifest(digests: Mapping[str, str]) -> bytes:
    lines = [f"# ckpttool seal {VERSION}, {len(digests)} files"]
    for name, digest in digests.items():
        escaped = name.translate(str.maketrans(_ESCAPES))
        lines.append(("\\" if escaped != name else "") + f"{digest}  {escaped}")
    return "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")


def read_seal(path: Location) -> dict[Location, str]:
    """The digest of each listed file. Plain `sha256sum` output, which has no header, is accepted too."""
    text = path.read_bytes().decode("utf-8-sig", "surrogateescape")
    lines = [line.removesuffix("\r") for line in text.split("\n")]
    header = _HEADER.fullmatch(lines[0])
    if header and int(header[1]) > VERSION:
        message = f"it has seal version {header[1]}, and this release reads up to {VERSION}"
        raise UnsupportedError(message, file=path, remedy="Upgrade ckpttool.")
    folder, digests = path.parent, {}
    unescaped = {escape: character for character, escape in _ESCAPES.items()}
    for number, line in enumerate(lines, 1):
        if match := _LINE.fullmatch(line):
            name = re.sub(r"\\[\\nr]", lambda found: unescaped[found[0]], match[3]) if match[1] else match[3]
            digests[folder / name] = match[2].lower()
        elif line and not line.startswith("#"):
            raise faults.MALFORMED.error(f"line {number} is not a SHA-256 and a file name", file=path)
    if not digests or (header and int(header[2] or 0) != len(digests)):
        raise faults.TRUNCATED.error(f"the seal lists {len(digests)} files, not all that were sealed", file=path)
    return digests


def digests_of(files: Sequence[Location], resources: Resources) -> dict[Location, str]:
    """A hash cannot be split, so each thread takes whole files, the largest first."""
    queue = sorted(files, key=lambda file: -file.source().size)
    sources = [file.source() for file in queue]
    found, done, total = {}, 0, sum(source.size for source in sources)
    finished = resources.executor.map(_sha256, sources)
    try:
        for index, digest in finished:
            found[queue[index]], done = digest, done + sources[index].size
            if resources.progress:
                resources.progress(done, total)
    finally:
        finished.close()
        close_idle_files()
    return {file: found[file] for file in files}


def _sha256(source: Source) -> str:
    import hashlib

    digest = hashlib.sha256()
    step = max(_READ_BYTES, 8 * source.max_gap)
    buffer = memoryview(bytearray(min(step, source.size)))
    for offset in range(0, source.size, step):
        window = buffer[: source.size - offset]
        source.read_into(offset, window)
        digest.update(window)
    source.require_unchanged()
    return digest.hexdigest()
