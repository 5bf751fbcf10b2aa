"""From a damaged save to the files of a sound one."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ... import faults, registry
from ...architectures import MODEL_FILES, matches
from ...checkpoint.checkpoint import Checkpoint, Layout
from ...engine.location import Location, PathLike, locate
from ...engine.output import OutputFile, Segment
from ...engine.overlay import Changes, Overlay, PlannedFile, overlaid
from ...errors import DamagedError, RefusedError, UnknownFormatError
from ...findings import Finding
from ...format import Format, Save, WriteRequest
from ...mending import Frame, MendRequest
from ...report import Report
from ...tensors.build import bytes_of, sources_of
from ...tensors.source import MemorySource
from ...text import shorten
from ...transforms import apply_transforms
from ...transforms.loader_names import adapter_names, loader_names
from ...transforms.target import FitToTarget
from ..config_folder import saved_with_config
from ..discovery import detect, saves_in
from ..integrity import replica_checks
from ..opening import UNREADABLE, Opened
from ..source_report import unread_files
from ..validation import findings_of, rules
from ..writing import Plan
from .examining import Examiner, errors_in, refusal
from .saves import Previous, absolute, choose_save
from .values import GIVE_PREVIOUS, NO_PREVIOUS, mend_values, with_fresh_optimizer

_MOST_ROUNDS, _DEEPEST = 16, 32
_NO_COPY = "no other file of the save holds the same data"
_TORN = {rule.code for rule in (*UNREADABLE, rules.TOKENIZER_BROKEN)}


class Planned(NamedTuple):
    source: Location
    format: str
    plan: Plan
    inner: str
    """The save's path in DST."""
    found: list[Finding]
    was_sound: bool
    report: Report
    is_rewritten: bool = False

    def require_sound(self, output: Location, examiner: Examiner, quick: bool = False) -> None:
        findings = examiner.examine(output / self.inner if self.inner else output, quick)[1]
        errors = errors_in(findings)
        saves = saves_in(output, examiner.request) if self.inner else []
        errors += [faults.UNFINISHED.finding(save.problem) for save in saves[-1:] if save.problem]
        if errors:
            errors[0] = errors[0]._replace(file=str(self.source))
            raise refusal(errors, "this would still be so in the output", faults.USE_EARLIER)
        for finding in findings:
            self.report.add("note", f"this is not mended: {finding.message}")

    def rehearse(self, examiner: Examiner) -> None:
        """Validate the output without writing it. The values of a copy were validated as it was planned."""
        root = absolute(self.plan.destination)
        files = {(root.parent if f.beside else root) / f.path if f.path else root: f.segments for f in self.plan.files}
        output = Location(root.path, Overlay(root.storage, files, alone=True))
        self.require_sound(output, examiner, quick=not self.is_rewritten)


def plan_repair(
    given: Location, destination: Location, earlier: PathLike | None, examiner: Examiner, report: Report
) -> Planned:
    path, saves = choose_save(given, examiner.request, report)
    previous = Previous(earlier, saves, examiner)
    request = WriteRequest(destination.name, Layout(), True, report, examiner.request.options, resharding=True)
    changes, opened, left, found = _mend_files(path, examiner, request, previous)
    if opened:
        previous.require_same_model(opened.checkpoint)
        checkpoint, left = mend_values(opened.checkpoint, left, previous, examiner.resources, report)
        whole = {rule.code for listed in rules.catalogue().values() for rule in listed if left and rule.whole}
        rewrites = [f for f in left if f.code in (*whole, rules.WRAPPER_CLASS.code) and opened.adapter.can_write]
        left = [finding for finding in left if finding not in rewrites]
    if not opened or errors_in(left):
        opened, checkpoint = _without_optimizer(overlaid(path, changes), left, saves, previous, examiner, report)
        left, rewrites = [], []
    lenders = [lender for lender in [previous() if previous.is_used else None] if lender]
    if rewrites or checkpoint is not opened.checkpoint:
        checkpoint, files = _lay_out(checkpoint, opened, request)
        report.add("changed", "the save is rewritten" + "".join(f", since {f.message}" for f in rewrites[:1]))
        plan = Plan([opened.checkpoint, *lenders], files, replica_checks(checkpoint), destination, given=given)
        return Planned(path, opened.adapter.name, plan, "", found, False, report, is_rewritten=True)
    frame = _frame(opened, saves)
    pointers = _pointer_changes(frame, report)
    files = _copies(frame, changes | pointers)
    inputs = [Checkpoint(path=source) for source in (str(path), *(lender.path for lender in lenders))]
    # An old save is sound although its run's pointer names a newer one.
    is_sound = not changes and not (pointers and (len(found) > len(left) or absolute(given) == frame.root))
    plan = Plan(inputs, files, [], destination, given=given)
    inner = _relative(opened.path, frame.root)
    if inner and path.is_file():
        report.add("note", f"it has several files, so the output is a folder; open {destination / inner}")
    return Planned(path, opened.adapter.name, plan, inner, found, is_sound, report)


def _mend_files(
    path: Location, examiner: Examiner, request: WriteRequest, previous: Previous
) -> tuple[dict[Location, Sequence[Segment] | None], Opened | None, list[Finding], list[Finding]]:
    """The changes, the save as it opens with them, what is still wrong, and all that was. Values are read last."""
    changes: dict[Location, Sequence[Segment] | None] = {}
    seen: dict[Finding, None] = {}
    quick = True
    for _ in range(_MOST_ROUNDS):
        view = overlaid(path, changes)
        opened, findings = examiner.examine(view, quick)
        seen |= dict.fromkeys(findings)
        changed = {file.path for file in changes}
        findings = [f for f in findings if f.code != rules.SEAL_BROKEN.code or f.file not in changed]
        forced = examiner.source_format and registry.get(examiner.source_format)
        adapter = opened.adapter if opened else forced or detect(view, examiner.request)
        mending = MendRequest(findings, examiner.request, request, previous)
        if step := _borrow_model_files(view, mending) or (adapter and _mend(adapter, view, mending)):
            changes |= step
            quick = True
        elif quick and opened and not examiner.quick:
            quick = False
        else:
            pointers = opened.adapter.frame(opened.path).pointers if opened else {}
            if pointers and findings != errors_in(findings):
                # The output gets pointers of its own, which may answer a warning.
                pointed = overlaid(path, changes | {file: [text] for file, text in pointers.items()})
                answered = {f.file for f in findings} - {f.file for f in examiner.examine(pointed, True)[1]}
                places = answered & {place.path for file in pointers for place in (file, file.parent)}
                findings = [f for f in findings if f.severity == "error" or f.file not in places]
            return changes, opened, findings, list(seen)
    raise refusal(list(seen), "mending it leads to no sound checkpoint")


def _mend(adapter: Format, path: Location, request: MendRequest) -> Changes:
    try:
        with faults.attribute_errors(path):
            return adapter.mend(path, request)
    except DamagedError as error:
        raise refusal([Finding.of(error)], _NO_COPY) from None


def _borrow_model_files(path: Location, request: MendRequest) -> Changes:
    """A config or a tokenizer's file from the previous save."""

    def is_model_file(name: str) -> bool:
        return matches(posixpath.basename(name), MODEL_FILES)

    codes = (*_TORN, faults.CONFIG_MISSING.code)
    torn = [f for f in request.findings if f.code in codes and (f.file or "").startswith(path.path)]
    if not (torn := [f for f in torn if f.code == rules.TOKENIZER_BROKEN.code or is_model_file(f.file or "")]):
        return {}
    if not (earlier := request.previous()):
        raise refusal(torn, NO_PREVIOUS, GIVE_PREVIOUS)
    folder = locate(earlier.path)
    names = [_relative(locate(str(finding.file)), path) for finding in torn]
    names += [name for name in folder.names() if is_model_file(name) and name not in path.names()]
    if not (names := [name for name in dict.fromkeys(names) if name and (folder / name).is_file()]):
        raise refusal(torn, f"{folder} has no such file", GIVE_PREVIOUS)
    request.report.lose(f"{shorten(names)} is taken from {folder}")
    return {path / name: [bytes_of((folder / name).source())] for name in names}


def _without_optimizer(
    path: Location, findings: list[Finding], saves: list[Save], previous: Previous, examiner: Examiner, report: Report
) -> tuple[Opened, Checkpoint]:
    """The last resort, for a save of which only the optimizer is torn."""
    errors = errors_in(findings)
    unmendable = refusal(errors, _NO_COPY)
    try:
        opened = examiner.open(path, weights_only=True) if all(f.code in _TORN for f in errors) else None
    except (DamagedError, UnknownFormatError):
        opened = None
    if not opened:
        raise unmendable
    for finding in errors:
        where = (finding.file or "").removeprefix(path.parent.path).removeprefix(f"/{path.name}")
        is_folder = not finding.file or Location(finding.file, path.storage).is_dir()
        if "optim" not in where and not (is_folder and "optim" in finding.message):
            raise unmendable
    others = errors_in(list(findings_of(opened, examiner.resources, examiner.quick)))
    if others := [f for f in others if f.tensor or f.code in (faults.CHECKSUM.code, faults.STEP_MISMATCH.code)]:
        raise refusal(others, "the optimizer is torn too")
    model, earlier = opened.checkpoint, previous()
    if not earlier or earlier.format != model.format or not earlier.optimizers:
        remedy = f"{GIVE_PREVIOUS} `ckpttool convert --weights-only` saves the model."
        raise refusal(errors, "a fresh optimizer needs the settings of an earlier save, and none validates", remedy)
    previous.require_same_model(model)
    step = model.trainer.step if model.trainer.step is not None or not saves else saves[-1].step
    if step is None or earlier.is_numbered_freely or earlier.trainer.step is None or earlier.trainer.step > step:
        raise refusal(errors, f"nothing shows that it is from a step after that of {earlier.path}")
    try:
        return opened, with_fresh_optimizer(model, earlier, step, report)
    except RefusedError as error:
        why = f"the state of {earlier.path} cannot take its place ({error.message})"
        raise refusal(errors, why, faults.USE_EARLIER) from None


def _lay_out(checkpoint: Checkpoint, opened: Opened, request: WriteRequest) -> tuple[Checkpoint, list[OutputFile]]:
    """As `reshard` does when it is given no degree."""
    target, report = opened.adapter, request.report
    if not target.can_write:
        message = f"its values need mending, but {target.name} can only be read"
        raise RefusedError(message, file=opened.path, remedy=faults.USE_EARLIER)
    for finding in (f for f in checkpoint.findings if f.code == faults.LEFT_OUT.code):
        report.lose(finding.message)
    if unread := unread_files(opened):
        report.lose(f"{shorten(unread)}, which ckpttool does not read, is left behind")
    state = target.state != "never" and (target.state == "by default" or checkpoint.has_state)
    layout = Layout(**{axis: degree for axis, degree in checkpoint.layout.known().items() if axis in target.axes})
    with_config = partial(saved_with_config, [opened.checkpoint], None)
    request = request._replace(layout=layout, with_state=state, saved_with_config=with_config)
    steps = [*adapter_names(target), FitToTarget(target.name, state, not target.is_container)]
    checkpoint = apply_transforms(checkpoint, [*steps, *loader_names(target, state, request.options)], report)
    with faults.attribute_errors(opened.path):
        checkpoint = target.prepare(checkpoint, request)
        return checkpoint, target.lay_out(checkpoint, request)


def _frame(opened: Opened, saves: list[Save]) -> Frame:
    """A file that comes with others is copied into a folder, where all keep their names."""
    path, frame = opened.path, opened.adapter.frame(opened.path)
    others = [member.path for save in saves[-1:] for member in save.members]
    if path.is_file():
        read = sources_of(opened.checkpoint.tensors().values())
        others += [source.name for source in read if not isinstance(source, MemorySource | PlannedFile)]
    beside = (Location(name, path.storage) for name in sorted(others) if name.startswith(f"{path.parent}/"))
    found = list(dict.fromkeys([*frame.members, *(member for member in beside if member.exists())]))
    return frame._replace(root=path.parent if found[1:] and frame.root == path else frame.root, members=found)


def _pointer_changes(frame: Frame, report: Report) -> dict[Location, Sequence[Segment] | None]:
    wrong = {file: text for file, text in frame.pointers.items() if file.head().strip() != text.strip()}
    for file, text in wrong.items():
        report.add("changed", f"{file.name} now says {text.decode().strip()}")
    return {file: [text] for file, text in wrong.items()}


def _copies(frame: Frame, changes: Changes) -> list[OutputFile]:
    """In the order in which they were written, so that the mark of a finished save stays last."""
    stored = [file for member in frame.members for file in member.files(_DEEPEST)]
    stored.sort(key=lambda file: ((status := file.status()) and status.modified) or 0)
    order = dict.fromkeys([*(f for f in stored if f not in changes), *changes, *frame.pointers])
    contents = {file: changes[file] if file in changes else [bytes_of(file.source())] for file in order}
    return [OutputFile(_relative(file, frame.root), data) for file, data in contents.items() if data is not None]


def _relative(path: Location, root: Location) -> str:
    return path.path.removeprefix(root.path).lstrip("/")
