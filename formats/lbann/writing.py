"""Writing for LBANN. Layer records cannot be made from scratch, so the matrices are patched into a template."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Location,
    OutputFile,
    RefusedError,
    Report,
    Segment,
    Tensor,
    UsageError,
    WriteRequest,
    cast,
    dtypes,
    faults,
    require_names,
    shorten,
    zeros,
)

from ..codecs.data_position import with_step
from ..codecs.links import BATCH_COUNTER, from_torch_form
from ..codecs.patching import Patch, in_template_type, not_a_template, restore_skeleton, with_masters
from . import folders, model_file, rng, torch_names
from .default_names import with_lbann_names
from .dumps import HEADER
from .folders import MODEL_FILE, RNG_FOLDER, CheckpointId
from .grid import Grid, default_grid, given_grid
from .layers import has_local_statistics, layers_of
from .optimizers import SourceState
from .position import trainer_files
from .reading import read_checkpoint

Native = Mapping[str, Any]

_TEMPLATE = f"an LBANN checkpoint of the same model, with its {MODEL_FILE}"
_USUAL_THREADS, _MOST_THREADS = 64, 4096


def output_files(checkpoint: Checkpoint, request: WriteRequest, distributed: bool, height: object) -> list[OutputFile]:
    report, template = request.report, checkpoint
    if checkpoint.trainer.rng and not rng.is_lbann_state(checkpoint.trainer.rng):
        report.add("dropped", "the source's RNG state, which is not LBANN's")
    if request.template:
        own = checkpoint.native.get("lbann", {})
        if "model_batch_size" in own or own.get("positioned_by") == "samples":
            message = "the template's files hold the mini-batch size and the data position, so --set would be undone"
            raise RefusedError(message, remedy="Write the checkpoint first, and change that.")
        template = _read_template(request.template, checkpoint.facts)
    elif "lbann" not in checkpoint.native or not request.with_state:
        if distributed:
            remedy = (
                "Pass --template with a checkpoint of the same model, or write files for load_model with --to lbann."
            )
            raise RefusedError("a distributed checkpoint needs layer records and optimizer state", remedy=remedy)
        return _files_for_load_model(checkpoint, request)
    native = template.native["lbann"]
    require_names(checkpoint, "to put the state into LBANN's weights records")
    links = torch_names.from_tree(native["links"])
    model = _Model(from_torch_form(with_masters(checkpoint, report), links, report), native, report)
    request.require_dtype({matrix.dtype.name for matrix, _ in model.matrices}, "this LBANN model")
    for field, what in (("batch_size", "mini-batch size"), ("loss_scale", "loss scale")):
        if (value := getattr(checkpoint.trainer, field)) not in (None, getattr(template.trainer, field)):
            report.add("dropped", f"the source's {what} of {value:g}: the template's setting stays")
    if "files" not in native:
        if distributed:
            raise RefusedError(
                "a lone model.bin lacks the trainer's files", remedy="Pass its step folder as --template."
            )
        report.add("note", f"only a {MODEL_FILE} for load_model is written, since it came without the trainer's files")
        return [OutputFile(MODEL_FILE, model.segments(Grid(1, 1), 0))]
    ranks = request.layout.dp or native["ranks"] or 1
    if ranks != native["ranks"]:
        report.add(
            "note",
            "on another number of ranks, random numbers such as dropout masks will not be those of the "
            "uninterrupted run",
        )
        if has_local_statistics(layers_of(model_file.parse(model.original.source), model.original.source)):
            report.add("note", "batch norm takes its statistics from each rank's samples, so the losses will change")
    states = _rng_states(checkpoint, template, report)
    owner = checkpoint if states is checkpoint.trainer.rng else template
    threads = _threads(owner, ranks != native["ranks"], request)
    ident, small = trainer_files(with_step(checkpoint, report), native, ranks, distributed, report)
    grid = _grid(native, ranks, height, report) if distributed else Grid(1, 1)
    files = []
    for rank in range(ranks):
        content: dict[str, list[Segment]] = {}
        if distributed or rank == 0:
            content = {f"{native['model_name']}/{MODEL_FILE}": model.segments(grid, rank), **small}
        if states:
            content |= {
                f"{RNG_FOLDER}/{name}": [it]
                for name, it in rng.files(states, rank, threads, distributed, report).items()
            }
        files += [OutputFile(f"{native['trainer']}/{ident.folder_name(rank)}/{n}", it) for n, it in content.items()]
    return [*files, *_pointers(ident, native["trainer"], report)]


def _read_template(path: Location, facts: Mapping[str, Any]) -> Checkpoint:
    with faults.attribute_errors(path):
        template = read_checkpoint(path, facts) if folders.step_at(path) or folders.trainers(path) else None
    if template is None or "lbann" not in template.native:
        raise not_a_template(path, _TEMPLATE)
    return template


def _rng_states(checkpoint: Checkpoint, template: Checkpoint, report: Report) -> list[rng.State]:
    if rng.is_lbann_state(checkpoint.trainer.rng):
        return checkpoint.trainer.rng
    if rng.is_lbann_state(template.trainer.rng):
        report.add("assumed", "the template's RNG state")
        return template.trainer.rng
    report.lose("there is no RNG state, without which LBANN aborts", "Pass a complete checkpoint as --template.")
    return []


def _threads(owner: Checkpoint, new_ranks: bool, request: WriteRequest) -> int:
    """LBANN aborts unless each OpenMP thread has RNG files, and other ranks usually come with other threads."""
    saved, given = int(owner.details.get(rng.THREADS, 0)), request.options.get("omp_threads")
    if given is not None:
        if not (str(given).isdecimal() and 0 < int(given) <= _MOST_THREADS):
            raise UsageError(f"--omp-threads must be a number from 1 to {_MOST_THREADS}, not {given}")
        return int(given)
    if not new_ranks:
        return saved
    threads = max(saved, _USUAL_THREADS)
    request.report.add("assumed", f"a rank has at most {threads} OpenMP threads; --omp-threads gives another number")
    return threads


class _Model:
    """A template's model.bin with the checkpoint's values. Only the blocks differ from rank to rank."""

    def __init__(self, checkpoint: Checkpoint, native: Native, report: Report) -> None:
        self.original = restore_skeleton(native["model"], MODEL_FILE)
        self.matrices: list[tuple[model_file.Matrix, Tensor]] = []
        self.settings: list[Patch] = []
        model = model_file.parse(self.original.source)
        entries, records = SourceState(checkpoint, report), model.weights
        if model.mini_batch_size and (size := native.get("model_batch_size")):
            self.settings.append(Patch(model.mini_batch_offset, model.mini_batch_offset + 8, [struct.pack("<Q", size)]))
        restarted = []
        for record in records:
            weight, slots = checkpoint[record.name], entries.slots(record)
            if record.slots and not slots:
                restarted.append(record.name)
            tensors = [weight, *(slots or [zeros(record.values.dtype, weight.shape)] * len(record.slots))]
            for matrix, tensor in zip(record.matrices, tensors, strict=True):
                typed = in_template_type(tensor, matrix.dtype, record.name, report)
                self.matrices.append((matrix, typed.reshape(*matrix.shape)))
            self.settings += entries.patches(record, native["step"], restarted=not slots)
        if restarted:
            report.add("made up", f"zeros for the optimizer state of {shorten(restarted)}, which starts afresh")
        if any(record.sharded for record in records):
            report.add("note", "LBANN crashes when it trains on from sharded weights, in its own checkpoints too")

    def segments(self, grid: Grid, rank: int) -> list[Segment]:
        patches = list(self.settings)
        for matrix, tensor in self.matrices:
            block = grid.block(tensor, matrix.distribution, rank)
            sizes = struct.pack(matrix.sizes_layout, *block.shape)
            patches.append(Patch(matrix.start, matrix.stop, [sizes, block.transposed()]))
        return self.original.patched(patches)


def _grid(native: Native, ranks: int, height: object, report: Report) -> Grid:
    kept = Grid(*native["grid"]) if native["grid"] and native["ranks"] == ranks else default_grid(ranks)
    grid = kept if height is None else given_grid(ranks, height)
    if grid != default_grid(ranks):
        report.add("note", f"the grid is {grid}, so run LBANN with --trainer_grid_height={grid.height}")
    elif height is None and not native["grid"]:
        report.add("assumed", f"LBANN's default grid of {grid}; --grid-height gives another")
    return grid


def _pointers(ident: CheckpointId, trainer: str, report: Report) -> Iterator[OutputFile]:
    """LBANN picks a distributed checkpoint only if a shared pointer has its hook and is no newer."""
    if ident.distributed:
        report.add(
            "note", "set per_rank_dir so that <per_rank_dir>/<checkpoint_dir> is this folder too, or LBANN ignores it"
        )
    for kind in dict.fromkeys([ident.distributed, False]):
        name, content = ident._replace(distributed=kind).pointer()
        yield OutputFile(f"{trainer}/{name}", [content])


def _files_for_load_model(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    report = request.report
    if any(optimizer.state for optimizer in checkpoint.optimizers):
        remedy = "Pass --template with an LBANN checkpoint of the same model, or --weights-only."
        report.lose(
            "without a template only files for load_model can be written, which hold no optimizer state", remedy
        )
    if checkpoint.trainer.known():
        report.add("dropped", "the step and the rest of the trainer's state: only weights are written")
    native, sizes = checkpoint.native.get("lbann"), {}
    if native:
        links = torch_names.from_tree(native["links"])
        if checkpoint.naming != "lbann":
            checkpoint = from_torch_form(checkpoint, links, report)
        records = model_file.parse(restore_skeleton(native["model"], MODEL_FILE).source).weights
        sizes = {record.name: record.values.shape for record in records}
    elif checkpoint.naming != "lbann":
        checkpoint = with_lbann_names(checkpoint, request)
    elif checkpoint.format != "lbann":
        report.add("assumed", "each 2-D tensor is LBANN's height x width matrix, though a 2-D norm or bias is a column")
    files = []
    for name, weight in checkpoint.with_aliases().items():
        if not weight.dtype.is_float:
            if not name.endswith(BATCH_COUNTER):
                report.lose(f"{name} is {weight.dtype}, and LBANN's weights are floats", "Leave it out with --exclude.")
            report.add("dropped", "the tensors that are not floats")
            continue
        if "/" in name:
            raise RefusedError("a file name cannot hold its slash", tensor=name, remedy="Change it with --rename.")
        tensor = weight
        if weight.dtype not in model_file.ELEMENT_CODES or (
            weight.dtype == dtypes.FLOAT16 and checkpoint.naming != "lbann"
        ):
            tensor = cast(weight, dtypes.FLOAT32, name)
            report.add("cast", f"{weight.dtype} tensors to float32, since the files do not record a type")
        shape = sizes.get(name) or (tensor.shape if tensor.ndim == 2 else (tensor.numel, 1))
        segments: list[Segment] = [struct.pack(HEADER, *shape), tensor.reshape(*shape).transposed()]
        files.append(OutputFile(f"model_weights_{name}_{shape[0]}x{shape[1]}.bin", segments))
    report.add(
        "note",
        "these are files for LBANN's load_model callback; check its log, since it skips weights whose names it does "
        "not find",
    )
    return files
