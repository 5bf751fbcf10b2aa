"""Run folders: listing their checkpoints, and finding the newest."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from .. import faults, registry
from ..checkpoint.checkpoint import Checkpoint, TrainerState
from ..engine.location import PathLike, locate, seals_of
from ..engine.resources import Progress, Resources
from ..errors import CkptError, DamagedError, InternalError, UnknownFactError, UsageError, unknown_choice
from ..format import Format, Match, ReadRequest, Save
from ..text import shorten
from .chronology import members, require_newest, require_one_series, written_at
from .discovery import detect, match, saves_in
from .divergence import require_finite
from .facts import given_facts
from .history import Vitals, divergences, vitals
from .opening import Opened, open_save, require_sound
from .seals import files_of

_ORDERS = ("step", "time")
_NO_DEFAULT: Any = object()
_MANY_FILES = 200


class NoSavesError(UsageError):
    """Nothing has been saved there yet."""


class Entry(NamedTuple):
    """One checkpoint of a run."""

    step: int
    path: str
    state: str
    """`complete`, `broken`, or `unknown` where it could not be opened for another reason."""
    problem: str | None
    format: str | None
    modified: float
    """When its last file was written, in seconds since 1970."""
    size: int
    loss: float | None
    best_loss: float | None
    pinned: str | None
    sealed: bool
    grad_norm: float | None = None
    """This and the rest are known only with `stats`."""
    weight_norm: float | None = None
    layer_norms: dict[int, float] | None = None
    diverged: str | None = None
    """What shows that the run diverged before this save."""


class Listing(NamedTuple):
    path: str
    checkpoints: list[Entry]
    """Oldest first."""

    def to_json(self) -> dict[str, Any]:
        return {"schema_version": 1, "path": self.path, "checkpoints": [entry._asdict() for entry in self.checkpoints]}


class Run:
    """A run folder, and how to open its saves."""

    def __init__(
        self,
        path: PathLike,
        source_format: str | None = None,
        config: PathLike | Mapping[str, Any] | None = None,
        assume: Mapping[str, Any] | None = None,
        order: str | None = None,
        **options: Any,
    ) -> None:
        if order not in (None, *_ORDERS):
            raise unknown_choice("order", str(order), _ORDERS)
        if isinstance(path, Mapping):
            raise UsageError(
                "expected a run folder, but this is one checkpoint", remedy="Give the folder of the saves."
            )
        self.folder, self.order = locate(path), order
        self.request = ReadRequest(given_facts(config, assume), registry.given_options(options))
        self._forced = registry.get(source_format) if source_format else None
        if not self.folder.is_dir():
            problem = "it is a file, not a run folder" if self.folder.exists() else "there is no such folder"
            raise (UsageError if self.folder.exists() else NoSavesError)(problem, file=self.folder)
        self.saves = saves_in(self.folder, self.request)
        if not self.saves:
            holds = f"it holds {shorten(self.folder.names(), 5)}" if self.folder.names() else "it is empty"
            remedy = (
                "Give the folder that the trainer saves into. Numbers that may count ranks or models, as in ckpt_0.pt, "
                "are taken for steps only if the stored step or epoch grows with them."
            )
            is_new = not any(match(path) > Match.WEAK for path in (self.folder, *self.folder.glob("*")))
            raise (NoSavesError if is_new else UsageError)(
                f"no numbered checkpoints are in this folder; {holds}", file=self.folder, remedy=remedy
            )
        if order == "time":
            self.saves.sort(key=written_at)

    def open(self, save: Save, metadata_only: bool = True) -> Opened:
        opened = open_save(save, self.request._replace(metadata_only=metadata_only), self._forced)
        require_sound(opened.checkpoint)
        return opened

    def adapter_of(self, save: Save) -> Format | None:
        """The format that clearly recognises the save's content, whole or not."""
        try:
            adapter = detect(save.path, self.request)
        except CkptError:
            return None
        return adapter if adapter and adapter.detect(save.path, self.request) > Match.WEAK else None

    def read_anyway(self, save: Save) -> Checkpoint:
        """What can be read of a save, even of an unfinished one."""
        request = self.request._replace(metadata_only=True)
        return open_save(save._replace(problem=None), request, self._forced).checkpoint

    @cached_property
    def frameworks(self) -> list[Format]:
        """The formats whose naming the folder follows."""
        return [adapter for adapter in registry.formats().values() if adapter.saves(self.folder)]

    def one_series(self) -> list[Save]:
        """The saves among which one is the newest. A framework's own naming settles that."""
        return self.saves if self.frameworks else require_one_series(self.saves, self.folder)

    def entry(self, save: Save) -> Entry:
        state, problem, name, trainer = "complete", None, None, TrainerState()
        try:
            checkpoint = self.open(save).checkpoint
            name, trainer = checkpoint.format, checkpoint.trainer
            require_finite(checkpoint, Resources())
        except (InternalError, UnknownFactError):
            raise
        except CkptError as error:
            state, problem = "broken" if isinstance(error, DamagedError) else "unknown", _brief(error, save)
        except OSError as error:
            state, problem = "unknown", error.strerror or str(error)
        statuses = [status for file in files_of(members(save)) if (status := file.status())]
        timed = statuses or [status for member in members(save) if (status := member.status())]
        modified, size = max((status.modified for status in timed), default=0), sum(status.size for status in statuses)
        losses = trainer.loss, trainer.best_loss
        sealed = bool(seals_of(save.path))
        return Entry(save.step, str(save.path), state, problem, name, modified, size, *losses, save.pinned, sealed)

    def vitals(self, save: Save, resources: Resources, sampled: bool) -> Vitals:
        try:
            return vitals(self.open(save, sampled).checkpoint, resources, sampled=sampled)
        except (InternalError, UnknownFactError):
            raise
        except (CkptError, OSError):
            return Vitals()

    def fault(self, save: Save, resources: Resources, quick: bool) -> str | None:
        """The first error that `validate` finds in the save."""
        from .validation import findings_of, rules

        try:
            opened = self.open(save, quick)
            known = (faults.CONFIG_MISSING, *rules.general(), *opened.adapter.rules())
            mendable = {rule.code for rule in known if rule.whole}
            errors = (f for f in findings_of(opened, resources, quick) if f.severity == "error")
            error = next((finding.error() for finding in errors if finding.code not in mendable), None)
            if quick and not error:
                require_finite(opened.checkpoint, resources)
        except DamagedError as stopped:
            error = stopped
        return _brief(error, save) if error else None


def _brief(error: CkptError, save: Save) -> str:
    file = (error.file or "").removeprefix(str(save.path)).lstrip("/")
    return ": ".join(filter(None, [file, error.tensor, error.message]))


def list_run(
    path: PathLike,
    *,
    check: bool = False,
    stats: bool = False,
    jobs: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
    **opening: Any,
) -> Listing:
    """The checkpoints of a run folder, judged by their metadata or, with `check`, by all of `validate`.

    `stats` reads the weights for their norms, and marks where the run diverged. It takes the keywords of `open`.
    """
    run, resources = Run(path, **opening), Resources(jobs, memory, progress)
    entries = [run.entry(save) for save in run.saves]
    for number, save in enumerate(run.saves if check else ()):
        if entries[number].state == "complete" and (fault := run.fault(save, resources, quick=False)):
            entries[number] = entries[number]._replace(state="broken", problem=fault)
    if stats:
        found = [run.vitals(save, resources, sampled=False) for save in run.saves]
        marks = divergences(run.saves, found)
        entries = [
            entry._replace(
                grad_norm=each.grad_norm,
                weight_norm=each.weight_norm,
                layer_norms=each.layer_norms,
                diverged=marks[n][1] if n in marks else None,
            )
            for n, (entry, each) in enumerate(zip(entries, found, strict=True))
        ]
    return Listing(str(run.folder), entries)


def latest(
    path: PathLike,
    *,
    default: Any = _NO_DEFAULT,
    check: bool = False,
    order: str | None = None,
    on_skip: Callable[[str, str], None] | None = None,
    jobs: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
    **opening: Any,
) -> Any:
    """The path of the newest checkpoint that passes `validate --quick`, or with `check` all of `validate`.

    None if there is none. `on_skip` gets the path of each newer checkpoint, and what is wrong with it. If a lower
    step was written later, `order` must say whether `step` or `time` decides. `default` is for a job's first
    launch: it is returned if no save was ever finished, and a run whose saves are damaged is then an error.
    """
    try:
        run, resources = Run(path, order=order, **opening), Resources(jobs, memory, progress)
    except NoSavesError:
        if default is _NO_DEFAULT:
            raise
        return default
    saves = run.one_series()
    for number, save in reversed(list(enumerate(saves))):
        fault = run.fault(save, resources, quick=not check)
        if fault is None:
            if order is None:
                require_newest(save, saves[:number])
            _warn_of_divergence(run, saves[: number + 1], resources)
            return str(save.path)
        if on_skip:
            on_skip(str(save.path), fault)
    if default is not _NO_DEFAULT and not (len(saves) == 1 and saves[0].problem):
        remedy = "To start afresh, move them away; `ckpttool list RUN` says what is wrong with each."
        raise DamagedError("all of its checkpoints are broken", file=run.folder, remedy=remedy)
    return None if default is _NO_DEFAULT else default


def _warn_of_divergence(run: Run, saves: list[Save], resources: Resources) -> None:
    """Look at the last save and a few before it. Opening one of many ranks takes long."""
    is_small = sum(1 for _ in islice(files_of(members(saves[-1])), _MANY_FILES)) < _MANY_FILES
    chosen = [saves[-1 - back] for back in ((32, 16, 8, 4, 2, 1, 0) if is_small else (1, 0)) if back < len(saves)]
    marks = divergences(chosen, [run.vitals(save, resources, sampled=True) for save in chosen]) if saves[1:] else {}
    if mark := marks.get(len(chosen) - 1):
        warnings.warn(
            f"{saves[-1].path} may have diverged: {mark[1]}. `ckpttool list RUN --stats` shows where", stacklevel=3
        )
