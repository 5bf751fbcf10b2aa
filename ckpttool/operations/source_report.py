"""What a write says about its source: what reading found or assumed, and the files that it did not read."""

from __future__ import annotations

from .. import faults
from ..architectures.side_files import leave_behind
from ..format import Format
from ..report import Report
from ..tensors.build import sources_of
from .opening import Opened


def report_source(opened: Opened, target: Format, report: Report, *, with_state: bool, selects: bool) -> None:
    """`selects` says that some weights are left out, and their optimizer state with them."""
    checkpoint, changes_format = opened.checkpoint, target is not opened.adapter
    for remark in opened.remarks():
        report.add("note", remark)
    why = "which ckpttool does not read in the source's folder"
    leave_behind(unread_files(opened), why, report, resumes=with_state and checkpoint.has_state)
    relies_on_names = with_state and (selects or changes_format)
    for optimizer in checkpoint.optimizers:
        if relies_on_names and optimizer.names_assumed and not optimizer.unnamed:
            message = "the source's optimizer state has no parameter names, so it is matched to the weights by"
            report.add("assumed", f"{message} {optimizer.named_by}")
    changes_framework = changes_format and not target.is_container
    for finding in checkpoint.findings:
        message = f"{finding.tensor}: {finding.message}" if finding.tensor else finding.message
        if finding.code == faults.LEFT_OUT.code or (finding.code == faults.ORDER_ASSUMED.code and changes_framework):
            report.lose(message)
        elif finding.code in (faults.ASSUMED.code, faults.ORDER_ASSUMED.code):
            report.add("assumed", message)
        else:
            report.add("note", f"in the source, {message}")


def unread_files(opened: Opened) -> list[str]:
    return [*opened.checkpoint.unread_beside, *_unread_inside(opened)]


def _unread_inside(opened: Opened) -> list[str]:
    """The entries of the source's folder that its format does not know, and that were neither read nor carried."""
    checkpoint = opened.checkpoint
    if not (checkpoint.path and opened.path.is_dir()):
        return []
    carried = {path.partition("/")[0] for path in checkpoint.files}
    if not (others := [name for name in opened.adapter.unexpected_files(opened.path) if name not in carried]):
        return []
    # A format may read more forms than it writes, such as bare files of each rank.
    copies = (copy for replicas in checkpoint.replicas for _, copy in replicas.copies)
    read = {source.name for source in sources_of([*checkpoint.tensors().values(), *copies])}
    read |= {file[:end] for file in read for end, character in enumerate(file) if character == "/"}
    return [name for name in others if str(opened.path / name) not in read]
