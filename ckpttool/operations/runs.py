"""Run folders: listing their checkpoints, and finding the newest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from .. import registry
from ..checkpoint.checkpoint import Checkpoint, TrainerState
from ..engine.location import PathLike, locate, seals_of
from ..engine.resources import Progress, Resources
from ..errors import CkptError, DamagedError, InternalError, UnknownFactError, UsageError, unknown_choice
from ..format import Format, Match, ReadRequest, Save
from ..text import shorten
from .chronology import members, require_newest, require_one_series, written_at
from .discovery import detect, saves_in
from .divergence import require_finite
from .facts import given_facts
from .opening import Opened, open_save, require_sound
from .seals import files_of

_ORDERS = ("step", "time")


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
        self.folder, self.order = locate(path), order
        self.request = ReadRequest(given_facts(config, assume), registry.given_options(options))
        self._forced = registry.get(source_format) if source_format else None
        if not self.folder.is_dir():
            problem = "it is a file, not a run folder" if self.folder.exists() else "there is no such folder"
            raise UsageError(problem, file=self.folder)
        self.saves = saves_in(self.folder, self.request)
        if not self.saves:
            holds = f"it holds {shorten(self.folder.names(), 5)}" if self.folder.names() else "it is empty"
            remedy = (
                "Give the folder that the trainer saves into. Numbers that may count ranks or models, as in ckpt_0.pt, "
                "are taken for steps only if the stored step or epoch grows with them."
            )
            raise UsageError(f"no numbered checkpoints are in this folder; {holds}", file=self.folder, remedy=remedy)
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

    def fault(self, save: Save, resources: Resources, quick: bool) -> str | None:
        """The first error that `validate` finds in the save."""
        from .validation import findings_of, rules

        try:
            opened = self.open(save, quick)
            mendable = {rule.code for rule in (*rules.general(), *opened.adapter.rules()) if rule.whole}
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


def list_run(path: PathLike, **opening: Any) -> Listing:
    """The checkpoints of a run folder, judged by their metadata. It takes the keywords of `open`."""
    run = Run(path, **opening)
    return Listing(str(run.folder), [run.entry(save) for save in run.saves])


def latest(
    path: PathLike,
    *,
    check: bool = False,
    order: str | None = None,
    on_skip: Callable[[str, str], None] | None = None,
    jobs: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
    **opening: Any,
) -> str | None:
    """The path of the newest checkpoint that passes `validate --quick`, or with `check` all of `validate`.

    None if there is none. `on_skip` gets the path of each newer checkpoint, and what is wrong with it. If a lower
    step was written later, `order` must say whether `step` or `time` decides.
    """
    run, resources = Run(path, order=order, **opening), Resources(jobs, memory, progress)
    saves = run.saves if run.frameworks else require_one_series(run.saves, run.folder)
    for number, save in reversed(list(enumerate(saves))):
        fault = run.fault(save, resources, quick=not check)
        if fault is None:
            if order is None:
                require_newest(save, saves[:number])
            return str(save.path)
        if on_skip:
            on_skip(str(save.path), fault)
    return None
