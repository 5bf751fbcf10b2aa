"""Writing weights into a template. BigDL's classes differ between builds, so a file cannot be made from scratch."""

from __future__ import annotations

from typing import Any

from ckpttool.adapter import (
    COMMON_SLOTS,
    Checkpoint,
    Location,
    OutputFile,
    RefusedError,
    Report,
    Segment,
    Tensor,
    TrainerState,
    UnsupportedError,
    View,
    WriteRequest,
    concat,
    dtypes,
    faults,
    shorten,
    zeros,
)

from ..codecs.links import from_torch_form
from ..codecs.patching import (
    Original,
    Patch,
    in_template_type,
    not_a_template,
    original_of,
    restore_skeleton,
    with_masters,
)
from . import checksums, scala, torch_names, training
from .changes import changed_fields
from .files import EXTENSION, encoding_of, saved_models, saves, sidecar_beside, sidecar_name
from .java import JavaObject
from .java_writer import big_endian, serialize, table_like
from .protobuf import TRAILER_BYTES
from .snapshot import Snapshot, parse, snapshot_files

Files = dict[str, list[Segment]]

_LARGEST_COUNTER = (1 << 31) - 2


def output_files(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    report = request.report
    template = parse(_template_files(request.template) if request.template else _source_files(checkpoint))
    request.require_dtype({view.dtype.name for view, _, _ in template.root.all_tensors().values()}, "this BigDL model")
    checkpoint = _in_template_names(with_masters(checkpoint, report), template, report)
    data = template.files[template.data_file].patched(_patches(checkpoint, template, report))
    if template.is_java:
        if request.name.endswith(EXTENSION):
            message = f"the template is a Java snapshot, but the ending {EXTENSION} stands for a protobuf model"
            raise RefusedError(message, remedy="Name a folder to write, or pass a protobuf --template.")
        files = _snapshot_files(checkpoint, template, data, report)
        if request.template and (template.methods or checkpoint.optimizers):
            report.add("note", "the type and settings of the optimizer are not taken from the source")
    else:
        files = _saved_model_files(checkpoint, template, data, request)
    single = request.name.endswith(EXTENSION)
    return [
        OutputFile("", content) if single and path == request.name else OutputFile(path, content, beside=single)
        for name, segments in files.items()
        for path, content in ((sidecar_name(name), checksums.sidecar_of(segments)), (name, segments))
    ]


def _template_files(path: Location) -> dict[str, Original]:
    if not (saved_models(path) or saves(path) if path.is_dir() else encoding_of(path) or sidecar_beside(path)):
        raise not_a_template(path, "a BigDL snapshot (model.N) or saved model of the same architecture")
    locations = snapshot_files(path)
    for file in locations:
        if sidecar := sidecar_beside(file):
            checksums.require_intact(file.open(), sidecar.source())
        if encoding_of(file) == "weights" and (findings := checksums.md5_findings(file.open())):
            raise findings[0].error()
    return {file.name: original_of(file.open()) for file in locations}


def _source_files(checkpoint: Checkpoint) -> dict[str, Original]:
    if "bigdl" not in checkpoint.native:
        raise RefusedError(
            "a BigDL file describes every layer of its model, and this checkpoint does not",
            remedy="Pass --template with a model.N or a saved model of the same architecture.",
        )
    return {name: restore_skeleton(skeleton, name) for name, skeleton in checkpoint.native["bigdl"]["files"]}


def _in_template_names(checkpoint: Checkpoint, template: Snapshot, report: Report) -> Checkpoint:
    links = torch_names.plan(template.root.as_tree()).links
    names = checkpoint.with_aliases()
    if (
        checkpoint.naming == "bigdl"
        and "bigdl" in checkpoint.native
        and any(link.framework not in names for link in links)
    ):
        checkpoint = torch_names.translate_to_torch(checkpoint, Report())
        report.add("assumed", "layers without a name correspond to the template's by their position")
    return from_torch_form(checkpoint, links, report, template.root.ties())


def _patches(checkpoint: Checkpoint, template: Snapshot, report: Report) -> list[Patch]:
    # The template's gradients belong to other weights, and BigDL clears them before each update.
    patches = [
        Patch(array.offset, array.offset + array.nbytes, [zeros(dtypes.UINT8, [array.nbytes])])
        for array in template.gradients
    ]
    ties = template.root.ties()
    for name, (view, _, _) in template.root.all_tensors().items():
        if name not in ties:
            tensor = _as_stored(in_template_type(checkpoint[name], view.dtype, name, report), view, name)
            patches.append(Patch(view.offset, view.offset + view.nbytes, [tensor]))
    return patches


def _as_stored(tensor: Tensor, view: View, name: str) -> Tensor:
    order = sorted(range(view.ndim), key=lambda axis: -view.strides[axis])
    stored = view.permute(*order)
    if not (isinstance(stored, View) and stored.is_contiguous):
        raise UnsupportedError("the template stores it with gaps between its elements", tensor=name, file=view.source)
    return big_endian(tensor.permute(*order)) if view.big_endian else tensor.permute(*order)


def _saved_model_files(checkpoint: Checkpoint, template: Snapshot, data: list[Segment], request: WriteRequest) -> Files:
    if any(optimizer.state for optimizer in checkpoint.optimizers):
        request.report.lose("a protobuf model cannot store optimizer state", "Pass --weights-only to leave it behind.")
    if checkpoint.optimizers or checkpoint.trainer.known():
        request.report.add("dropped", "the step and the optimizer's settings, which a protobuf model cannot store")
    single = request.name.endswith(EXTENSION)
    model = request.name if single else template.model_file
    if not template.weight_file:
        return {model: data}
    *body, last = data
    assert isinstance(last, Tensor)
    weights = checksums.with_md5([*body, last.narrow(0, 0, last.numel - TRAILER_BYTES)])
    weight_file = model.removesuffix(EXTENSION) + ".bin" if single else template.weight_file
    return {weight_file: weights, model: [template.files[template.model_file].data]}


def _snapshot_files(checkpoint: Checkpoint, template: Snapshot, data: list[Segment], report: Report) -> Files:
    """The files in BigDL's order, the model first."""
    old = training.trainer_state(template)
    step, epoch = _counters(checkpoint.trainer, old, report)
    counters = {key: value + 1 for key, value in (("neval", step), ("epoch", epoch)) if value is not None}
    files: Files = {template.model_file if step is None else f"model.{step + 1}": data}
    kept: set[str] = set()
    for name, method in template.methods.items():
        with faults.attribute_errors(template.files[name].source):
            values = _with_history(checkpoint, template, name, kept, report)
        if (step, epoch) != (old.step, old.epoch):
            restarted = {"evalCounter": step, "recordsProcessedThisEpoch": 0}
            values = {key: restarted.get(key, value) for key, value in values.items() if key != "Loss"} | counters
        rewritten = JavaObject(method.kind)
        rewritten.fields = {**changed_fields(method, checkpoint), "state": table_like(method.fields["state"], values)}
        files[f"{name.rpartition('.')[0]}.{counters['neval']}"] = serialize(rewritten)
    history = [key for key, *_, slot in checkpoint.slots() if slot not in COMMON_SLOTS]
    if lost := [key for key in (*history, *checkpoint.nested_state()) if key not in kept]:
        report.lose(
            f"BigDL starts every run without optimizer history, so {shorten(lost)} cannot be kept",
            "Pass --weights-only to leave it, and the step, behind.",
        )
    if table := template.state or next((method.fields["state"] for method in template.methods.values()), None):
        values = scala.entries(table) if template.state else {}
        files[f"state.{counters['neval']}"] = serialize(table_like(table, values | counters))
    elif step is not None:
        report.add("dropped", "the epoch and a state file: that takes a template with its state.N or optimMethod file")
    return files


def _counters(new: TrainerState, old: TrainerState, report: Report) -> tuple[int | None, int | None]:
    step, epoch = old.step if new.step is None else new.step, old.epoch if new.epoch is None else new.epoch
    if new.step is None and step is not None:
        report.add("assumed", f"step {step}, taken from the template")
    if new.epoch is None and epoch is not None:
        report.add("assumed", f"{epoch:g} finished epochs, taken from the template")
    if step is not None and not 0 <= step <= _LARGEST_COUNTER:
        raise RefusedError(f"BigDL cannot count to step {step:,}", remedy="Pass --weights-only.")
    return step, None if epoch is None else int(epoch)


def _with_history(
    checkpoint: Checkpoint, template: Snapshot, file_name: str, kept: set[str], report: Report
) -> dict[Any, Any]:
    """The template's state table, with its history replaced by the source's where that fits, or else removed."""
    method = template.methods[file_name]
    kind, owned = training.kind_of(method), training.flat_order(template.root, file_name)
    slots = {
        (name, slot): (key, optimizer.state[name][slot])
        for key, optimizer, name, slot in checkpoint.slots()
        if optimizer.kind == kind.name and "momentum_scale" not in optimizer.rule
    }
    if any(optimizer.step == 0 for optimizer in checkpoint.optimizers) and checkpoint.trainer.step:
        report.add(
            "note",
            "BigDL already starts every run without optimizer history, and its step count must stay, since the "
            "schedule uses it",
        )
        kept.update(key for key, _ in slots.values())
        slots = {}
    values = scala.entries(method.fields["state"])
    for key, old in training.history(method).items():
        parts = [slots[name, kind.slots[key]] for name in owned if (name, kind.slots.get(key)) in slots]
        if len(parts) == len(owned) and sum(tensor.numel for _, tensor in parts) == old.array.numel:
            flat = [in_template_type(tensor, old.array.dtype, name, report).flatten() for name, tensor in parts]
            values[key].fields["_storage"].fields["values"] = concat(flat)
            kept.update(name for name, _ in parts)
            report.add("note", "the optimizer's history is written, but BigDL itself discards it when it resumes")
        else:
            del values[key]
    return values
