"""Writing a step folder for any layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ckpttool.adapter import (
    Checkpoint,
    Moments,
    OutputFile,
    RefusedError,
    Replicas,
    Report,
    Segment,
    Tensor,
    WriteRequest,
    adam_moments,
    cast,
    dtypes,
    full,
    pluralize,
    round_up,
    zero_moments,
)
from ckpttool.architectures import rope_scaling, tie

from ..codecs.data_position import with_step
from ..llmc import model_file
from ..llmc.transformer import EMBEDDING, HEAD, VOCABULARY_MULTIPLE, fit_to_model, resize_vocabulary
from . import SCHEDULER_FILE, STATE_FILE, adam, container, counters, trainer_state
from .order import Stage
from .sharding import MisalignedError, causal_mask, key_prefix, split_of, stages, stored_names, zero_pieces
from .target import NAME, Target, target_of

_COMPARED_ROWS = 1024

Shards = dict[str, list[Tensor]]
"""By global name, the share of each TP rank."""


def prepare(checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
    report = request.report
    checkpoint = with_step(fit_to_model(checkpoint, NAME, report), report)
    target = target_of(checkpoint, request)
    if not target.model.is_gpt2:
        if scaling := rope_scaling(checkpoint.config):
            report.lose(f"{NAME} would compute another model: it ignores RoPE scaling, and this model has {scaling}")
        return checkpoint
    if HEAD in checkpoint.weights and target.build.on_cpu:
        checkpoint = tie(checkpoint, HEAD, EMBEDDING)
    elif HEAD in checkpoint.weights and target.mode == "bin":
        copies = [(name, checkpoint.weights[name]) for name in (EMBEDDING, HEAD)]
        checkpoint = replace(checkpoint, replicas=[*checkpoint.replicas, Replicas(f"model/{EMBEDDING}", copies)])
    checkpoint = _with_rows(checkpoint, target, report)
    if HEAD in checkpoint.weights and "infinitrain_device" not in request.options:
        _require_device(checkpoint, target)
    return checkpoint


def _require_device(checkpoint: Checkpoint, target: Target) -> None:
    """On a CPU the head is the embedding, so the two would be loaded into one tensor without a word."""
    state = trainer_state.State(target.native.get("state", {}))
    was_one_rank = bool(state.values) and all(state.degree(axis) == 1 for axis in ("ddp", "tp", "pp"))
    # A single rank that trained them apart ran on a GPU, and a model.bin holds no head on any device.
    if target.grid.size > 1 or (was_one_rank and not checkpoint.is_edited) or target.mode == "bin":
        return
    rows = zip(*(_row_blocks(checkpoint.weights[name]) for name in (EMBEDDING, HEAD)), strict=True)
    if any(HEAD in optimizer.state for optimizer in checkpoint.optimizers) or any(a != b for a, b in rows):
        raise RefusedError(
            f"it was trained apart from {EMBEDDING}. With one rank {NAME} keeps them apart on a GPU, but on a CPU "
            "it makes them one tensor, and resumes another model",
            tensor=HEAD,
            remedy="Pass --infinitrain-device cuda, or --infinitrain-device cpu --allow-loss to give up the head.",
        )


def _row_blocks(matrix: Tensor) -> Iterator[bytes]:
    return (matrix[row : row + _COMPARED_ROWS].tobytes() for row in range(0, matrix.shape[0], _COMPARED_ROWS))


def _with_rows(checkpoint: Checkpoint, target: Target, report: Report) -> Checkpoint:
    """Resize GPT-2's vocabulary: unpadded with one TP rank, and padded as in the run's llm.c file with more."""
    config, tp = dict(checkpoint.config), target.grid.tp
    rows = checkpoint.facts.get("padded_vocab_size")
    if rows is None:
        config.setdefault("vocab_size", target.model.rows)
    checkpoint = replace(checkpoint, config=config)
    if tp == 1 or (rows != target.model.rows and "vocab_size" not in config):
        vocabulary = checkpoint.fact("vocab_size", "to tell tokens from padding rows")
        return resize_vocabulary(checkpoint, vocabulary, report)
    vocabulary = config.get("vocab_size", target.model.rows)
    if rows is None:
        stated = [target.native.get("state", {}).get(key) for key in ("n_layer", "n_embd", "vocab_size")]
        is_own = stated[:2] == [target.model.layers, target.model.width] and (stated[2] or 0) >= vocabulary
        rows = stated[2] if is_own else round_up(vocabulary, VOCABULARY_MULTIPLE)
        report.add("assumed", f"the run's llm.c file is padded to {rows} rows; --assume padded_vocab_size=N changes it")
    if rows < vocabulary or rows % tp:
        raise RefusedError(
            f"{rows} padded rows cannot hold {vocabulary} tokens in {tp} equal shares",
            remedy="Pass --assume padded_vocab_size=N, and start the run from an llm.c file that is padded alike.",
        )
    return resize_vocabulary(checkpoint, rows, report)


def lay_out(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    target, report = target_of(checkpoint, request), request.report
    grid, weights = target.grid, _weights(checkpoint, target, report)
    moments = _moments(checkpoint, target, request)
    shared = counters.shared_values(checkpoint, target, moments is not None, request)
    scheduler = counters.scheduler_entries(checkpoint, target, report)
    _report_resume(checkpoint, target, moments, request)

    shards = _shards(weights, target)
    slots = {
        slot: _shards({name: entry[slot] for name, entry in moments.slots.items()}, target) if moments else {}
        for slot in adam.SLOTS
    }
    files, states = [], []
    for number, stage in enumerate(stages(target.model, grid.pp, target.vpp)):
        for tp in range(grid.tp):
            if target.mode == "bin":
                model = _llmc_file(replace(checkpoint, weights=weights, ties={}), target, report)
            else:
                tensors = {key_prefix(grid) + local: shards[name][tp] for local, name in stored_names(stage).items()}
                model = container.save(tensors, target.build.is_early)
            optimizers = _optimizer_files(slots, moments.step, stage, tp, target) if moments else []
            for dp in range(grid.dp):
                rank = grid.rank(pp=number, dp=dp, tp=tp)
                folder = f"rank_{rank:06d}/" if grid.size > 1 else ""
                files.append(OutputFile(f"{folder}model.{target.mode}", model))
                if optimizers:
                    files.append(OutputFile(f"{folder}optimizer.{target.mode}", optimizers[dp]))
                if scheduler:
                    files.append(OutputFile(folder + SCHEDULER_FILE, [container.save_scheduler(scheduler)]))
                values = counters.rank_values(shared, grid.coordinates(rank), target)
                states.append(OutputFile(folder + STATE_FILE, [trainer_state.save(values)]))
    return [*sorted(files, key=lambda file: file.path), *sorted(states, key=lambda file: file.path)]


def _weights(checkpoint: Checkpoint, target: Target, report: Report) -> dict[str, Tensor]:
    """In float32, which is what InfiniTrain updates even when it computes in bf16, and with the masks."""
    precise = checkpoint.masters()
    wide = {name: cast(precise.get(name, t), dtypes.FLOAT32, name) for name, t in checkpoint.weights.items()}
    if precise:
        report.add("cast", f"{pluralize(len(precise), 'tensor')} to float32, taken from the master weights")
    if count := sum(t.dtype != dtypes.FLOAT32 and name not in precise for name, t in checkpoint.weights.items()):
        report.add("cast", f"{pluralize(count, 'tensor')} to float32")
    absent = [name for name in target.model.masks() if name not in wide and target.mode != "bin"]
    if absent:
        report.add("made up", f"{pluralize(len(absent), 'causal mask')}, which {NAME} stores as if they were weights")
        wide |= dict.fromkeys(absent, causal_mask(target.model.positions or 0))
    return replace(checkpoint, weights=wide).with_aliases()


def _moments(checkpoint: Checkpoint, target: Target, request: WriteRequest) -> Moments | None:
    names = [name for name in target.model.shapes() if name != HEAD or not target.build.on_cpu]
    moments = adam_moments(checkpoint, names, NAME, adam.SETTINGS, request.report)
    if moments or target.model.is_gpt2 or not request.with_state:
        return moments
    if checkpoint.trainer.step:
        remedy = "Pass --weights-only to start again at step 0."
        request.report.lose(
            f"{NAME}'s Llama needs Adam's moments, which the source lacks, so they would be empty", remedy
        )
    request.report.add("made up", f"empty Adam moments, without which {NAME}'s Llama does not resume")
    weights = checkpoint.with_aliases()
    return Moments(0, {name: zero_moments(weights[name]) for name in names})


def _report_resume(checkpoint: Checkpoint, target: Target, moments: Moments | None, request: WriteRequest) -> None:
    """Report the conditions for a correct resume that InfiniTrain does not check."""
    report, model, grid = request.report, target.model, target.grid
    if not target.native:
        report.add("note", f"{NAME} builds its model from --llmc_filepath: write that with --to llmc --dtype fp32")
        if model.is_gpt2 and model.mlp != 4 * model.width:
            report.add("note", f"no llm.c file has a GPT-2 MLP of {model.mlp}, so that must be built into {NAME}")
        if moments and model.is_gpt2:
            report.add("note", f"{NAME}'s unedited GPT-2 example trains with SGD and does not read the optimizer file")
    if HEAD in checkpoint.ties and not target.build.on_cpu:
        copied = "the embedding and its moments" if moments and moments.step else "the embedding"
        report.add("made up", f"{HEAD}, a copy of {copied}: from here on {NAME} trains the two apart")
    if moments and model.is_gpt2 and grid.size == 1:
        device = "cpu" if target.build.on_cpu else "cuda"
        report.add("assumed", f"Adam's entries are in the order for --device={device}; --infinitrain-device changes it")
    if target.vpp > 1:
        report.add("note", f"resume with a virtual pipeline of {target.vpp}: any other silently reorders the layers")
    if model.heads is None and grid.tp > 1 and (checkpoint.layout.tp or 1) % grid.tp:
        report.add("assumed", f"--tp {grid.tp} divides the head counts; --assume num_attention_heads=N checks it")
    if "header" in target.native and target.mode != "bin" and target.is_seed:
        report.add("note", f"the files are .pth, because {NAME} resumes a model.bin only with one rank")
    if moments and target.is_zero and grid.pp > 1:
        report.add(
            "assumed",
            f"with a pipeline, ZeRO's shards are laid out as {NAME}'s source code suggests; this has not been checked "
            "against a real save",
        )
    if request.layout.zero and grid.dp == 1:
        report.add("note", "with one data-parallel rank the optimizer is whole, so resume without ZeRO")


def _shards(tensors: Mapping[str, Tensor], target: Target) -> Shards:
    tp = target.grid.tp
    splits = {name: split_of(name, target.model) for name in tensors}
    return {name: split.shards(tensors[name], tp) if split else [tensors[name]] * tp for name, split in splits.items()}


def _llmc_file(checkpoint: Checkpoint, target: Target, report: Report) -> list[Segment]:
    model = target.model
    if model.is_gpt2:
        header = model_file.gpt2_header(model, 3, model.rows)
    else:
        old = target.native.get("header") or checkpoint.native.get("llmc", {})
        header = model_file.llama_header(model, 3, "float", checkpoint.config, old, report)
    return model_file.segments(checkpoint, header, report)


def _optimizer_files(
    slots: Mapping[str, Shards], step: int, stage: Stage, tp: int, target: Target
) -> list[list[Segment]]:
    """The file of each DP rank."""
    names = stored_names(stage)
    held = {
        local: {slot: shards[names[local]][tp] for slot, shards in slots.items()}
        for local in stage.parameters(target.build)
    }

    def file(entries: Mapping[str, Mapping[str, Tensor]]) -> list[Segment]:
        keys = entries if target.keeps_variant and target.native.get("named_moments") else range(len(entries))
        tensors = {
            f"adam.{adam.SLOTS[slot]}.{key}": tensor
            for key, entry in zip(keys, entries.values(), strict=True)
            for slot, tensor in entry.items()
        }
        return container.save({**tensors, adam.STEP_KEY: full(dtypes.INT64, (), step)}, target.build.is_early)

    if not target.is_zero:
        return [file(held)] * target.grid.dp
    sizes = {local: entry["exp_avg"].numel for local, entry in held.items()}
    try:
        owned = zero_pieces(stage.buffers(target.build), sizes, target.grid.dp)
    except MisalignedError as error:
        raise RefusedError(f"{NAME}'s ZeRO would train this model wrongly: {error}", remedy="Pass --zero 0.") from None
    if not all(owned):
        raise RefusedError(f"{NAME}'s ZeRO would leave a rank with no parameters", remedy="Pass a smaller --dp.")
    flat = {name: {slot: tensor.flatten() for slot, tensor in entry.items()} for name, entry in held.items()}
    return [
        file({name: {slot: flat[name][slot].narrow(0, start, stop) for slot in slots} for name, start, stop in pieces})
        for pieces in owned
    ]
