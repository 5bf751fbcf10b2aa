"""The trainer's small files for a new run: its step and epoch, its place in the data, and its sample stride."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import Checkpoint, MemorySource, RefusedError, Report, Segment, Source, missing_fact, shorten

from . import small_files
from .folders import CheckpointId
from .small_files import Context, Dataset, Number


def trainer_files(
    checkpoint: Checkpoint, native: Mapping[str, Any], ranks: int, distributed: bool, report: Report
) -> tuple[CheckpointId, dict[str, list[Segment]]]:
    """The template's small files, with the checkpoint's step and the new sample stride."""
    files: dict[str, list[Segment]] = {name: [data] for name, data in native["files"].items()}
    ending = "xml" if "training_ctx.xml" in files else "bin"
    context_name, coordinator_name, trainer_name = (f"{n}.{ending}" for n in ("training_ctx", "training_dc", "trainer"))
    context_file, coordinator = (
        MemorySource(native["files"][name].tobytes() if name in files else b"", name)
        for name in (context_name, coordinator_name)
    )
    context = small_files.context(context_file)
    datasets = small_files.datasets(coordinator) if coordinator.size else []
    training = next((dataset for dataset in datasets if dataset.mode == small_files.TRAINING), None)
    epoch, step = _time(checkpoint, context, training, report)
    readers = _readers(checkpoint, training, native, ranks, report)
    changes = [(dataset.sample_stride, readers) for dataset in datasets if dataset.sample_stride]
    if (epoch, step) != (context.epoch.value, context.step.value) and "positioned_by" not in native:
        # A run's own files keep their place in the data, unless --set moves it.
        is_template = checkpoint.native.get("lbann") is not native
        fields = small_files.dataset_fields(coordinator)[datasets.index(training)] if training and is_template else []
        changes += _place_in_epoch(fields, epoch, step, checkpoint.trainer.samples, report)
    if (epoch, step) == (0, 0) and not distributed:
        step = 1
        report.add("made up", "step 1, since LBANN ignores a shared checkpoint of step 0; every epoch is still trained")
    if datasets:
        files[coordinator_name] = [small_files.replace_numbers(coordinator, changes)]
    files[context_name] = [small_files.replace_numbers(context_file, [(context.step, step), (context.epoch, epoch)])]
    if trainer_name not in files:
        files[trainer_name] = [_new_trainer(checkpoint, context_file, native["batch_size"], report)]
    return CheckpointId(native["algorithm"], distributed, native["hook"], epoch, step), files


def _time(checkpoint: Checkpoint, context: Context, training: Dataset | None, report: Report) -> tuple[int, int]:
    """Never the template's: LBANN stops at `num_epochs`, which the template's run may have reached."""
    step, epoch = checkpoint.trainer.step, checkpoint.trainer.epoch
    steps = training.steps_per_epoch if training else None
    # LBANN 0.103 does not store the length of an epoch, but its counters show it.
    steps = steps or (context.step.value // context.epoch.value if context.epoch.value else None)
    if step is None:
        step = int((epoch or 0) * (steps or 0))
        known = "training starts at the beginning" if not epoch else f"{epoch:g} epochs were {step} steps"
        report.add("assumed", f"{known}, since the source has no step; --assume step=N gives one")
    if epoch is None:
        epoch = step // steps if steps else 0
        if step:
            report.add(
                "assumed",
                f"{epoch} epochs are finished, going by the template's steps per epoch; LBANN's num_epochs must "
                "be greater",
            )
    return int(epoch), step


def _place_in_epoch(
    fields: list[tuple[str, Number]], epoch: int, step: int, samples: int | None, report: Report
) -> list[tuple[Number, int]]:
    old = {name: number.value for name, number in fields}
    if not (steps := old.get("num_iterations_per_epoch")):
        report.add("assumed", "the template's order of samples, and its position in the epoch")
        return []
    done = step - epoch * steps if step // steps == epoch else 0
    report.add("assumed", f"the template's order of samples, with {done} of the epoch's {steps} mini-batches done")
    position = done * old["mini_batch_size"]
    new = {
        "current_mini_batch_idx": done,
        "current_pos": position,
        "num_samples_processed": epoch * old["total_samples"] + position if samples is None else samples,
    }
    return [(number, new[name]) for name, number in fields if name in new]


def _readers(
    checkpoint: Checkpoint, training: Dataset | None, native: Mapping[str, Any], ranks: int, report: Report
) -> int:
    """The sample stride: the ranks, over the number of them that Distconv has reading parts of one sample."""
    stride = training.sample_stride.value if training and training.sample_stride else None
    partitions = checkpoint.facts.get("io_partitions")
    if partitions is None and stride and stride < native["ranks"] and native["ranks"] % stride == 0:
        raise missing_fact(
            "io_partitions",
            f"because {native['ranks']} ranks read with a stride of {stride} (it is {native['ranks'] // stride} for "
            "a Distconv run with that many I/O partitions, and otherwise 1)",
        )
    readers, rest = divmod(ranks, partitions or 1)
    if rest:
        message = f"{ranks} ranks cannot be divided into Distconv's {partitions} I/O partitions"
        raise RefusedError(message, remedy=f"Pass --dp with a multiple of {partitions}.")
    size = native["batch_size"]
    if size and readers > size and ranks != native["ranks"]:
        message = f"a mini-batch has {size} samples, so {readers - size} of {readers} data-parallel ranks get none"
        report.add("note", message)
    return readers


def _new_trainer(checkpoint: Checkpoint, context_file: Source, batch_size: int | None, report: Report) -> bytes:
    size = batch_size or checkpoint.fact("mini_batch_size", "for the trainer's file")
    seeds = [checkpoint.facts.get(name, 0) for name in small_files.SEEDS]
    if unknown := [name for name in small_files.SEEDS if name not in checkpoint.facts]:
        report.add("made up", f"0 for {shorten(unknown)}, which LBANN did not save; --assume gives them")
    return small_files.new_trainer(context_file, size, seeds)
