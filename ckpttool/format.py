"""What an adapter is. It describes where bytes are and where they should go; it never copies, commits or prints."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .errors import RefusedError
from .mending import Frame, MendRequest

if TYPE_CHECKING:
    from .checkpoint.change import Change
    from .checkpoint.checkpoint import Checkpoint, Layout
    from .engine.jobs import Check
    from .engine.location import Location
    from .engine.output import OutputFile
    from .engine.overlay import Changes
    from .findings import Finding, Rule
    from .native import NativeLoader
    from .report import Report
    from .tensors.tensor import Tensor

Part = Literal["optimizer", "masters", "scheduler", "rng", "extras", "files", "packed", "native", "parts"]
"""What a checkpoint may hold besides weights. `native` is the native data of other formats.

A format that lists `masters` trains 16-bit weights through float32 copies, so a cast leaves it the originals.
"""


class Match(IntEnum):
    """How specific a detection is. The highest wins, and a tie is an error."""

    NO = 0
    WEAK = 10
    """Plausible, and used only if nothing else matches."""
    CONTAINER = 20
    """A general container of tensors."""
    MODEL = 30
    """A convention for storing a model in containers."""
    TRAINER = 40
    """A trainer's files, which may include a model folder."""
    ENGINE = 50
    """A parallel engine's files, which may lie inside a trainer's folder."""


class Option(NamedTuple):
    """A setting of one or more formats: `--some-name` on the command line, `some_name=` in Python."""

    name: str
    help: str
    metavar: str | None = "VALUE"
    """None makes it a flag."""
    when: Literal["read", "write"] = "write"
    multiple: bool = False


class ReadRequest(NamedTuple):
    facts: Mapping[str, Any]
    """From --config and --assume. The core adds them to the checkpoint after the read."""
    options: Mapping[str, Any]
    metadata_only: bool = False
    """Few values will be read, if any, so requests that only serve a copy can wait until a tensor is used."""
    weights_only: bool = False
    """Only the model is wanted, and a full read found damage. Leave the files of training state unread."""


class WriteRequest(NamedTuple):
    name: str
    """The last part of DST."""
    layout: Layout
    """The degrees asked for, and the source's for other axes that the target has. Treat None as 1."""
    with_state: bool
    """Without it, training state has already been taken out of the checkpoint."""
    report: Report
    options: Mapping[str, Any]
    template: Location | None = None
    resharding: bool = False
    """`reshard` keeps the source's form, where `convert` writes the format's plain one."""
    unwrap: bool = False
    """Do not restore a wrapper prefix, such as `module.`, that the source's reader removed."""
    saved_with_config: Callable[[], Iterable[Checkpoint]] = tuple
    """Models whose weights were saved together with their config, and so show which tensors that config has."""
    dtype: str | None = None
    """--dtype, which the core has applied."""

    def require_dtype(self, stored: Collection[str], holder: str) -> None:
        """For a writer that can store weights only in these types: refuse a --dtype that it would undo."""
        if self.dtype and stored and self.dtype not in stored:
            message = f"{holder} stores weights as {' or '.join(sorted(stored))}, so they cannot be {self.dtype}"
            raise RefusedError(message, remedy="Leave out --dtype.")


class Save(NamedTuple):
    """One checkpoint in a run folder."""

    step: int
    path: Location
    """What to open."""
    members: Sequence[Location] = ()
    """All of its files and folders, where that is more than `path`."""
    pinned: str | None = None
    """Why it must be kept, such as `latest names it`."""
    problem: str | None = None
    """Why it is incomplete, if that shows without opening it."""
    series: str | None = None
    """The same for saves of one run, where their names differ in more than the step, epoch and scores."""


class Format:
    """Subclass this, and register the class in the `ckpttool.formats` entry-point group.

    Every command imports every adapter to detect a path, so keep the class's module light and import the reader and
    writer inside `read` and `lay_out`.
    """

    name: str
    summary: str
    extensions: Sequence[str] = ()
    """Endings of DST that choose this format. Detection never looks at them."""
    state: Literal["never", "on request", "by default"] = "by default"
    """When a written checkpoint includes training state."""
    keeps: Sequence[Part] = ("optimizer",)
    """What it can store. The core reports the rest as dropped, or refuses where that is a loss."""
    weight_dtypes: Sequence[str] = ()
    """The names of the only types that its weights can have, if there are just a few."""
    native_keys: Sequence[str] = ()
    """The keys of `Checkpoint.native` that it writes back, besides its own name."""
    axes: Sequence[str] = ()
    """The fields of `Layout` that it can be written for."""
    opt_in_axes: Sequence[str] = ()
    """Those of `axes` whose degree `reshard` does not take over from a source in another format."""
    naming: str | None = None
    """The naming scheme that its weights must have. The core translates to it before `lay_out`."""
    namings: Sequence[str] = ()
    """Variants of that naming, which `translate` can give to a checkpoint from any format."""
    loads: Literal["live", "live to resume"] | None = None
    """Whether its loader fills a model in memory, and so takes the names and fused experts that transformers has there.

    The core gives them before `lay_out`. Otherwise a model folder gets the names that transformers saves.
    """
    is_container: bool = False
    """Whether it holds tensors under any names, so that `naming` does not apply."""
    is_model_folder: bool = False
    """Whether its weights must be those of the transformers model that its config describes."""
    shards_any_model: bool = False
    """Whether `reshard` writes it for a source that has no sharded form of its own."""
    schedules_by_rank: bool = False
    """Whether its framework advances a scheduler once for each process."""
    takes_template: bool = False
    """Whether it writes into the structure of an existing checkpoint, given by --template."""
    quantizations: Sequence[str] = ()
    """The values of --quantize that its writer applies itself, from `request.options["quantize"]`."""
    options: Sequence[Option] = ()
    member_patterns: Sequence[str] = ()
    """Globs for every entry that a folder of this format may hold. --force refuses a folder with any other."""

    def detect(self, path: Location, request: ReadRequest) -> Match:
        """Judge by content, cheaply. Claim damaged checkpoints too, so that `read` can say what is wrong."""
        return Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        """Describe the checkpoint from its metadata. Raise `Rule.error(...)` rather than return part of one."""
        raise NotImplementedError

    def prepare(self, checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
        """Changes before `lay_out` that add to `Checkpoint.replicas`, such as tying weights or cutting padding."""
        return checkpoint

    def stays_float32(self, name: str, shape: Sequence[int]) -> bool:
        """Whether it stores a weight, named as in the source, only in float32, so that --dtype must not round it."""
        return False

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        """Finish a --set in this format's own data: the config, groups and trainer state already have the value.

        None means that the format has no place for it. Raise `change.refusal` to give a better reason.
        """
        is_kept = self.is_container and (change.about == "optimizer" or change.key in ("step", "samples"))
        return checkpoint if is_kept or change.about == "model" else None

    def written_layout(self, asked: Layout) -> Layout:
        """The degrees that the files get, where those differ from the ones asked for."""
        return asked

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        """The files to write. The one that marks the checkpoint as complete goes last."""
        raise NotImplementedError

    def saves(self, folder: Location) -> list[Save]:
        """The checkpoints in a run folder of this framework, oldest first."""
        return []

    def unexpected_files(self, folder: Location) -> list[str]:
        """The entries of a folder of this format that are not part of one checkpoint."""
        return [name for name in folder.names() if not any(fnmatchcase(name, glob) for glob in self.member_patterns)]

    def translate(self, checkpoint: Checkpoint, naming: str, report: Report) -> Checkpoint | None:
        """Give a checkpoint that this format read another naming, if that takes knowledge of the format."""
        return None

    def transformers_of(self, checkpoint: Checkpoint) -> int | None:
        """The major version of transformers that trained a checkpoint, if this format's native data records it."""
        return None

    def transformers_for(self, options: Mapping[str, Any]) -> int | None:
        """The major version of transformers that resumes what is written, if the format's options decide that."""
        return None

    def integrity(self, checkpoint: Checkpoint) -> Iterable[Check]:
        """Checks of stored checksums other than `Checkpoint.checksums`. They run before any commit, and in validate."""
        return ()

    def rules(self) -> Iterable[Rule]:
        """The rules that only this format reports."""
        return ()

    def validate(self, checkpoint: Checkpoint, path: Location) -> Iterable[Finding | Check]:
        """Further findings, and checks that need values, which only `validate` pays for."""
        return ()

    def frame(self, path: Location) -> Frame:
        """What `repair` copies with a save, where that is more than `path`, and the pointers that it writes."""
        return Frame(path, [path])

    def mend(self, path: Location, request: MendRequest) -> Changes:
        """Files that `repair` should replace, add or hide. It asks again, with the changes made, until there are none.

        Report each: with `report.lose` unless it is derived exactly from the save's own files.
        """
        return {}

    def read_tokens(self, path: Location) -> Tensor | None:
        """The stream of token ids, if `verify --data` names one of this framework's data files."""
        return None

    def native_loader(self, checkpoint: Checkpoint, path: Location) -> NativeLoader:
        """How `verify --native` runs the framework's own loader on a checkpoint. A subclass does not inherit it."""
        raise NotImplementedError

    def on_resume(self, checkpoint: Checkpoint, axis: str, degree: int) -> Literal["fine", "aborts", "changes"]:
        """What the framework does when told to resume with another degree. `changes` means silently."""
        return "aborts" if axis in self.axes else "fine"

    def rank_state_findings(self, checkpoint: Checkpoint, dp: int) -> Iterable[Finding]:
        """What a resume on `dp` ranks needs because of state that depends on their number, such as a data loader's."""
        return ()

    @property
    def has_native_loader(self) -> bool:
        return "native_loader" in vars(type(self))

    @property
    def can_read(self) -> bool:
        return type(self).read is not Format.read

    @property
    def can_write(self) -> bool:
        return type(self).lay_out is not Format.lay_out
