"""--set in LBANN's files. The writer puts the optimizer's settings and the step into them."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.adapter import Change, Checkpoint, MemorySource, Source, Tensor, from_bytes

from . import small_files


def with_change(checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
    if change.key == "weight_decay" and "lbann" in checkpoint.native:
        # LBANN's Adam decouples its decay, and reads as `adam` only while it has none.
        optimizers = [replace(o, kind="adamw") if o.kind == "adam" else o for o in checkpoint.optimizers]
        return replace(checkpoint, optimizers=optimizers)
    is_lone_model = "lbann" in checkpoint.native and "files" not in checkpoint.native["lbann"]
    if change.is_output and change.key == "step" and is_lone_model:
        raise change.refusal("a lone model.bin holds no step", "Give the checkpoint's folder as the source.")
    if not change.is_output or change.about == "optimizer":
        return checkpoint
    native, trainer = change.before.native.get("lbann", {}), checkpoint.trainer
    if change.key in ("step", "samples"):
        return _with_position(checkpoint, change)
    if change.key != "mini_batch_size":
        return None
    files: dict[str, Tensor] = dict(native.get("files", {}))
    if not files.keys() & {"training_dc.bin", "training_dc.xml"}:
        remedy = "Write an LBANN checkpoint first, and change that."
        raise change.refusal("the source has no training_dc file, which divides the data into mini-batches", remedy)
    for name, data in files.items():
        source = MemorySource(data.tobytes(), name) if name.startswith(("trainer.", "training_dc.")) else None
        if source and name.startswith("trainer."):
            files[name] = from_bytes(small_files.replace_numbers(source, [(small_files.batch(source), change.value)]))
        elif source:
            files[name] = from_bytes(_rebatched(source, change))
    change.report.add("note", f"give the trainer's mini_batch_size as {change.value} too: it sizes LBANN's buffers")
    own = {**native, "files": files, "batch_size": change.value, "model_batch_size": change.value}
    return replace(
        checkpoint, native={**checkpoint.native, "lbann": own}, trainer=replace(trainer, batch_size=change.value)
    )


def _with_position(checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
    """Move the training dataset, and the epoch with it. The samples stay in the order of the saved epoch."""
    native, old = change.before.native.get("lbann", {}), change.before.trainer
    name = next((name for name in native.get("files", ()) if name.startswith("training_dc.")), "")
    source = MemorySource(native["files"][name].tobytes() if name else b"", name)
    found = zip(small_files.datasets(source), small_files.dataset_fields(source), strict=True) if name else ()
    fields = next((fields for dataset, fields in found if dataset.mode == small_files.TRAINING), [])
    stored = {key: number.value for key, number in fields}
    if not (stored.get("num_iterations_per_epoch") and stored["total_samples"]):
        # The writer derives the epoch from the step.
        trainer = replace(checkpoint.trainer, epoch=None, samples=old.samples)
        return replace(checkpoint, trainer=trainer) if change.key == "step" else None
    total, size, count = (stored[key] for key in ("total_samples", "mini_batch_size", "num_iterations_per_epoch"))
    if change.key == "step":
        batches = int(old.epoch or 0) * count + stored["current_mini_batch_idx"] + change.value - change.old
        epoch, index = divmod(max(batches, 0), count)
    else:
        epoch, position = divmod(change.value, total)
        index, inside = divmod(position, size)
        if inside:
            raise change.refusal(f"that is inside a mini-batch of {size}", f"Pass {change.value - inside}.")
    samples = epoch * total + index * size
    new = {"num_samples_processed": samples, "current_mini_batch_idx": index, "current_pos": index * size}
    data = small_files.replace_numbers(source, [(number, new[key]) for key, number in fields if key in new])
    own = {**native, "files": {**native["files"], name: from_bytes(data)}, "positioned_by": change.key}
    trainer = replace(checkpoint.trainer, epoch=epoch, samples=samples)
    return replace(checkpoint, native={**checkpoint.native, "lbann": own}, trainer=trainer)


def _batches(total: int, size: int, position: int) -> dict[str, int]:
    """How LBANN divides a dataset."""
    size = min(size, total)
    count = -(-total // size)
    return {
        "mini_batch_size": size,
        "stride_to_next_mini_batch": size,
        "stride_to_last_mini_batch": size,
        "last_mini_batch_size": total - (count - 1) * size,
        "num_iterations_per_epoch": count,
        "current_mini_batch_idx": position // size,
        "current_pos": position // size * size,
    }


def _rebatched(source: Source, change: Change) -> bytes:
    patches = []
    for fields in small_files.dataset_fields(source):
        old = {name: number.value for name, number in fields}
        if "current_pos" not in old:
            raise change.refusal("this LBANN is older than 0.104", "Change it in the experiment's prototext.")
        if not (total := old["total_samples"]):
            continue
        if _batches(total, change.old, old["current_pos"]).items() - old.items():
            why = f"{source.name} does not divide its data into mini-batches of {change.old} in the known way"
            raise change.refusal(why, "Start a run with the new size, and load the model into it.")
        new = _batches(total, change.value, old["current_pos"])
        if repeated := old["current_pos"] - new["current_pos"]:
            message = f"the epoch is at sample {old['current_pos']}, so {repeated} would be read again"
            change.report.lose(message, "Choose a size that divides that, or a save from an epoch's end.")
        patches += [(number, new[name]) for name, number in fields if name in new]
    return small_files.replace_numbers(source, patches)
