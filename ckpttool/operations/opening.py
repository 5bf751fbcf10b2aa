"""From a path to a checkpoint: choosing the format, the save in a run folder, and applying what the user knows."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .. import faults, registry
from ..architectures.side_files import restore_generation_config
from ..checkpoint.checkpoint import Checkpoint
from ..collector import paused_collector
from ..engine.location import STAGING_SUFFIX, Location, PathLike, locate
from ..errors import CkptError, DamagedError, MissingFactError, UnknownFormatError, UnsupportedError, UsageError
from ..format import Format, Match, ReadRequest, Save
from ..tensors.arrays import as_tensor, split_ties
from ..tensors.build import sources_of
from ..tensors.source import MemorySource
from ..text import shorten
from .chronology import require_newest, require_one_series
from .discovery import detect, saves_in, snapshot_of
from .facts import apply_facts, given_facts

Openable = PathLike | Mapping[str, Any]
"""A path, an opened checkpoint, or a dict of torch or numpy tensors."""
UNREADABLE = (
    *(faults.FILE_MISSING, faults.RANK_MISSING, faults.FILE_EMPTY, faults.TRUNCATED, faults.UNFINISHED),
    *(faults.LFS_POINTER, faults.WEB_PAGE, faults.UNRECOGNISED, faults.MALFORMED, faults.CHECKSUM),
)


class Opened(NamedTuple):
    checkpoint: Checkpoint
    adapter: Format
    path: Location
    """The checkpoint itself, which for a run folder is not the path that was given."""
    save: Save | None = None
    skipped: tuple[tuple[Save, DamagedError], ...] = ()
    """The newer checkpoints of the run folder that are broken."""
    damage: DamagedError | None = None
    """What stopped a full read, if only the model was then read."""

    def remarks(self) -> list[str]:
        """Which checkpoint of a run folder this is."""
        if self.damage:
            where = f"{self.damage.file}: " if self.damage.file else ""
            return [f"only the model of {self.path} was read, and it is whole; {where}{self.damage.message}"]
        if not self.save:
            return []
        broken = [f"skipped {save.path}, which is newer but broken: {error}" for save, error in self.skipped]
        return [*broken, f"using {self.path}, the newest complete checkpoint of the run"]


def open_path(
    path: Openable,
    source_format: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    assume: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    metadata_only: bool = False,
    weights_only: bool = False,
) -> Opened:
    """Open a file, checkpoint folder or run folder. Damage that did not stop the read is in the findings."""
    facts = given_facts(config, assume)
    if isinstance(path, Mapping):
        return _in_hand(path, facts)
    location = locate(path)
    request = ReadRequest(facts, registry.given_options(options or {}), metadata_only, weights_only)
    forced = registry.get(source_format) if source_format else None
    if not location.exists():
        is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location.path) and not location.parent.exists()
        remedy = f"For a model on the Hugging Face hub, give hf://{location}" if is_hub_name else None
        raise UsageError("there is no such file or folder", file=location, remedy=remedy)
    location = snapshot_of(location)
    if location.name.endswith(STAGING_SUFFIX):
        remedy = "Run the write again, with --resume to go on where it stopped."
        raise faults.UNFINISHED.error("it is what an interrupted write left behind", file=location, remedy=remedy)
    with faults.attribute_errors(location):
        return _open_detected(location, request, forced)


def _open_detected(location: Location, request: ReadRequest, forced: Format | None) -> Opened:
    detected = forced if forced and forced.detect(location, request) else detect(location, request)
    # Trainers leave a final model beside their checkpoints; the folder is then still a run.
    is_one = detected is forced if forced else detected and detected.detect(location, request) > Match.MODEL
    saves = saves_in(location, request) if location.is_dir() and not is_one else []
    if forced:
        saves = [save for save in saves if forced.detect(save.path, request)] or saves
    if not saves:
        return _read(location, forced or detected, request)
    if not any(adapter.saves(location) for adapter in registry.formats().values()):
        saves = require_one_series(saves, location)
    return _open_newest(saves, request, forced)


def _open_newest(saves: list[Save], request: ReadRequest, forced: Format | None) -> Opened:
    from ..engine.resources import Resources
    from .divergence import require_finite

    skipped: list[tuple[Save, DamagedError]] = []
    for number, save in reversed(list(enumerate(saves))):
        try:
            opened = open_save(save, request, forced)
            require_sound(opened.checkpoint)
            # A lone save is opened even with NaN weights, and the command decides what to do about them.
            if len(saves) > 1:
                require_finite(opened.checkpoint, Resources())
        except DamagedError as error:
            skipped.append((save, error))
        else:
            require_newest(save, saves[:number])
            return opened._replace(skipped=tuple(skipped))
    raise skipped[0][1]


def open_save(save: Save, request: ReadRequest, forced: Format | None = None) -> Opened:
    if save.problem and not request.weights_only:
        raise faults.UNFINISHED.error(save.problem, file=save.path)
    try:
        return _read(save.path, forced or detect(save.path, request), request)._replace(save=save)
    except UnknownFormatError as error:
        raise faults.UNFINISHED.error(error.message, file=save.path) from error


def _read(path: Location, adapter: Format | None, request: ReadRequest) -> Opened:
    if adapter is None:
        raise _unrecognised(path)
    if not adapter.can_read:
        raise UnsupportedError(f"{adapter.name} can only be written", file=path)
    with faults.attribute_errors(path), paused_collector():
        try:
            checkpoint = adapter.read(path, request)
        except DamagedError as error:
            # Other formats are stored in the same containers, such as zips and pickles.
            is_foreign = error.code == faults.UNRECOGNISED.code and path.is_file()
            if is_foreign and (unread := registry.identify_unread(path)):
                error.message, error.remedy = f"unknown format: {unread[0]}", unread[1]
            raise
        checkpoint.format, checkpoint.path = adapter.name, str(path)
        restore_generation_config(checkpoint)
        apply_facts(checkpoint, request.facts)
    return Opened(checkpoint, adapter, path)


def _unrecognised(path: Location) -> CkptError:
    if path.is_dir():
        holds = f"it holds {shorten(path.names(), 5)}" if path.names() else "it is empty"
        what, remedy = registry.identify_unread(path) or (holds, faults.UNRECOGNISED.remedy)
        return UnknownFormatError(f"no checkpoint is in this folder; {what}", file=path, remedy=remedy)
    path.open()
    what, remedy = registry.identify_unread(path) or (f"it starts with {path.head()[:16]!r}", None)
    return faults.UNRECOGNISED.error(f"unknown format: {what}", file=path, remedy=remedy)


def adopt(checkpoint: Mapping[str, Any], facts: Mapping[str, Any]) -> Opened:
    """A checkpoint that the caller opened, changed or built, or a dict of tensors, as if it had just been opened."""
    opened = _in_hand(checkpoint, facts)
    require_sound(opened.checkpoint)
    return opened


def _in_hand(given: Mapping[str, Any], facts: Mapping[str, Any]) -> Opened:
    if isinstance(given, Checkpoint):
        copy = replace(given, weights={name: as_tensor(value, name) for name, value in given.weights.items()})
    else:
        copy = Checkpoint(*split_ties(given))
    apply_facts(copy, facts)
    return Opened(copy, registry.formats().get(copy.format, _InMemory()), locate(copy.path))


class _InMemory(Format):
    name = "memory"
    is_container = True


def require_sound(checkpoint: Checkpoint) -> None:
    for finding in checkpoint.findings:
        if finding.severity == "error":
            raise finding._replace(file=finding.file or checkpoint.path).error()


def open_sound(path: Openable, *args: Any, **kwargs: Any) -> Opened:
    opened = open_path(path, *args, **kwargs)
    require_sound(opened.checkpoint)
    return opened


def open_model(path: Openable, *args: Any) -> Opened:
    """`open_sound` for a caller that needs no training state, whose files may then be torn or missing.

    A full read comes first, since the optimizer holds the master weights and shows ties.
    """
    try:
        return open_sound(path, *args)
    except DamagedError as damage:
        # Files that contradict each other cast doubt on the weights too.
        if damage.code not in {rule.code for rule in UNREADABLE}:
            raise
        return open_sound(path, *args, weights_only=True)._replace(damage=damage)


def open(
    path: Openable,
    *,
    source_format: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    assume: Mapping[str, Any] | None = None,
    **options: Any,
) -> Checkpoint:
    """Read a checkpoint's metadata. Tensors are lazy: `open(path)["lm_head.weight"][:10].numpy()` reads ten rows."""
    checkpoint = open_sound(path, source_format, config, assume, options).checkpoint
    for source in sources_of(checkpoint.tensors().values()):
        source.checkpoint = None if isinstance(source, MemorySource) else checkpoint
    return checkpoint


def reopen(path: Location, format_name: str | None, source: Checkpoint, vpp: int | None) -> Checkpoint:
    """Open what was written from `source`. It gets the source's facts only if it needs them, as they hide its own."""
    layout = {"vpp": vpp} if vpp else {}
    try:
        return open_sound(path, format_name, assume=layout).checkpoint
    except MissingFactError:
        return open_sound(path, format_name, source.config, layout).checkpoint
