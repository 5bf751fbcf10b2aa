"""Reading a step folder."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Facts,
    Group,
    Layout,
    Location,
    Mesh,
    Optimizer,
    ReadRequest,
    Tensor,
    UsageError,
    faults,
)
from ckpttool.architectures import dimension, tie

from ..codecs.data_position import micro_batches, position_findings, set_position
from ..llmc.model_file import header_findings
from ..llmc.transformer import EMBEDDING, HEAD, Model, resize_vocabulary
from . import STATE_FILE, adam, rank_files
from .adam import AdamFile
from .merging import Merger, is_lora_matrix, model_of
from .order import Build
from .rank_files import RankFiles
from .rules import HEAD_LOST, PADDED, STOCK_DIMENSIONS, ZERO_MISALIGNED
from .sharding import MisalignedError, stored_names
from .trainer_state import DIMENSIONS, NOTE, State

_TIE_PROBE_ELEMENTS = 1 << 18
_CHECK_FACTS = "Check --config and --assume."


def read(path: Location, request: ReadRequest) -> Checkpoint:
    found = rank_files.load(path, request.weights_only) if path.is_dir() else [rank_files.load_model_file(path)]
    first, grid = found[0], rank_files.grid_of(found[0].state)
    noted = first.state.noted()
    of_run = Facts({key: noted[key] for key in ("vpp", "grad_accum", "global_batch_size") if key in noted})
    facts = {**noted, **request.facts, **of_run}
    checkpoint = Checkpoint(naming="llmc", facts=of_run, findings=list(rank_files.findings(found, grid)))
    model = model_of(found, grid)
    vpp = _virtual_stages(checkpoint, model, grid, facts)
    merger = Merger(checkpoint, found, grid, model, vpp)
    merger.add_weights()
    checkpoint.config = _config(checkpoint, first, model, noted, request.facts)
    if path.is_dir():
        zero = 0 if grid.dp == 1 else None
        checkpoint.layout = Layout(grid.dp, grid.tp, grid.pp, vpp, zero=zero, cp=grid.cp if grid.cp > 1 else None)
        _add_trainer(checkpoint, found, grid, of_run if "grad_accum" in of_run else request.facts)
        _add_optimizer(checkpoint, merger)
    if model.is_gpt2:
        checkpoint = _with_head(checkpoint, first, grid, facts)
    if noted.get("tied") and HEAD in checkpoint.weights and facts.get("tie_word_embeddings", True):
        checkpoint = tie(checkpoint, HEAD, EMBEDDING)
    checkpoint.config["tie_word_embeddings"] = HEAD in checkpoint.ties
    return _with_vocabulary(checkpoint, first, model, grid, facts)


def _virtual_stages(checkpoint: Checkpoint, model: Model, grid: Mesh, facts: Mapping[str, Any]) -> int:
    vpp = facts.get("vpp") if grid.pp > 1 else 1
    if vpp is None and model.layers > grid.pp:
        message = "vpp = 1, InfiniTrain's default: the files do not record it, and it decides the order of the layers"
        checkpoint.findings.append(faults.ORDER_ASSUMED.finding(f"{message}; --assume vpp=N gives it"))
    if vpp and vpp > 1 and vpp * grid.pp > model.layers:
        raise UsageError(f"{model.layers} layers cannot fill {grid.pp} stages of vpp {vpp}", remedy=_CHECK_FACTS)
    return vpp or 1


def _config(
    checkpoint: Checkpoint, first: RankFiles, model: Model, noted: Mapping[str, Any], facts: Mapping[str, Any]
) -> dict[str, Any]:
    if first.header:
        checkpoint.findings += header_findings(first.header, facts)
        checkpoint.facts.update(first.header.facts())
        return first.header.config()
    heads = noted.get("num_attention_heads")
    if all(key in first.state.values for key in DIMENSIONS):
        layers, stated, key_heads, width, _ = (first.state.values[key] for key in DIMENSIONS)
        fits = model.fits_heads(stated) and model._replace(heads=stated).key_heads == key_heads
        if (layers, width) == (model.layers, model.width) and fits:
            heads = heads or stated
        else:
            message = (
                f"it says {layers} layers of width {width} with {stated} heads, but the tensors are {model.layers} "
                f"layers of width {model.width}, so the head count is not taken from it"
            )
            checkpoint.findings.append(STOCK_DIMENSIONS.finding(message, file=first.beside(STATE_FILE)))
    # The stored head count may be the program's built-in one, so any that the user gives takes precedence.
    if any(dimension(facts, key) for key in ("num_attention_heads", "num_key_value_heads", "head_dim")):
        heads = None
    settings = {key: noted[key] for key in ("rope_theta", "rms_norm_eps", "max_position_embeddings") if key in noted}
    return settings | model._replace(heads=heads).config()


def _add_trainer(checkpoint: Checkpoint, found: Sequence[RankFiles], grid: Mesh, facts: Mapping[str, Any]) -> None:
    first, state, trainer = found[0], found[0].state, checkpoint.trainer
    is_early = first.model.is_early or bool(first.optimizer and first.optimizer.is_early)
    generation = "seed-early" if is_early and state.generation == "seed" else state.generation
    trainer.step, trainer.learning_rate = state.step, state.number("last_lr") or None
    # Only the last stage computes a loss.
    best = found[-1].state.number("best_loss")
    trainer.best_loss = best if best is not None and math.isfinite(best) else None
    per_update, batches = _position(state, grid, facts)
    set_position(trainer, batches)
    checkpoint.findings += position_findings(batches, state.step, first.beside(STATE_FILE))
    native = checkpoint.native["infinitrain"] = {
        "generation": generation,
        "mode": first.mode,
        "state": {key: value for key, value in state.values.items() if key != NOTE},
        "micro_batches": per_update,
        "prefixes": sorted(
            {"module." if name.startswith("module.") else "" for worker in found for name in worker.model.tensors}
        ),
    }
    if first.header:
        native["header"] = first.header.tree()
    if first.scheduler is not None:
        native["scheduler"] = first.scheduler
        step, base, rate = (first.scheduler[key][1] for key in ("last_step", "base_lr", "recover_lr"))
        trainer.scheduler, trainer.learning_rate = {"last_epoch": step, "base_lrs": [base], "_last_lr": [rate]}, rate
    checkpoint.details |= {"generation": generation, "file mode": first.mode, "next batch of rank 0": state.counter}
    checkpoint.details |= {f"{axis} size": state.degree(axis) for axis in ("sp", "cp") if state.degree(axis) > 1}


def _position(state: State, grid: Mesh, facts: Mapping[str, Any]) -> tuple[int | None, Fraction | None]:
    """The micro-batches in an update, and the global batches read. A pipeline loads a rank's whole share at once."""
    counter = state.counter
    per_update = micro_batches(0 if grid.pp > 1 else counter or 0, state.step, grid.dp, facts)
    unit = grid.dp if grid.pp > 1 or counter == 0 else per_update
    return per_update, Fraction(counter, unit) if counter is not None and unit else None


def _add_optimizer(checkpoint: Checkpoint, merger: Merger) -> None:
    first, model, rate = merger.workers[0], merger.model, checkpoint.trainer.learning_rate
    stated = first.state.values.get("optimizer_type")
    if first.optimizer and first.optimizer.tensors:
        optimizer = _adam(checkpoint, merger)
        names, settings = list(optimizer.state), dict(adam.SETTINGS)
    elif stated == "SGD" or (stated is None and model.is_gpt2):
        if stated is None:
            message = "plain SGD, as in InfiniTrain's GPT-2 example, since there is no optimizer file"
            checkpoint.findings.append(faults.ASSUMED.finding(message))
        optimizer = Optimizer("sgd", step=first.state.step, named_by="the model's parameters")
        names = [name for name in checkpoint.weights if is_lora_matrix(name)] or list(model.shapes())
        settings = {"momentum": 0.0, "weight_decay": 0.0}
    else:
        return
    optimizer.groups = [Group(names, settings if rate is None else {"lr": rate, **settings})]
    optimizer.rule["max_grad_norm"] = 0.0
    if extra := first.state.noted().get("extra_steps"):
        optimizer.rule["extra_steps"] = extra
    if rate is not None and checkpoint.trainer.scheduler is None:
        optimizer.rule["schedule"] = {"shape": "constant", "peak": rate, "position": first.state.step}
    checkpoint.optimizers = [optimizer]


def _adam(checkpoint: Checkpoint, merger: Merger) -> Optimizer:
    files = [adam.load(worker) for worker in merger.workers]
    for file in files:
        if file.step != files[0].step:
            message = f"Adam has taken {file.step} steps here, but {files[0].step} in {files[0].path}"
            raise faults.STEP_MISMATCH.error(message, file=file.path)
    is_zero = merger.grid.dp > 1 and files[0].is_flat
    checkpoint.layout = checkpoint.layout._replace(zero=int(is_zero))
    checkpoint.native["infinitrain"]["named_moments"] = files[0].is_named
    try:
        if not any(map(is_lora_matrix, checkpoint.weights)):
            how = "their keys" if files[0].is_named else "InfiniTrain's parameter order, confirmed by their shapes"
            state = _moments(checkpoint, merger, files, is_zero)
            return Optimizer("adam", state=state, step=files[0].step, named_by=how, names_assumed=not files[0].is_named)
        why = "the order of InfiniTrain's LoRA parameters is not known"
    except MisalignedError as error:
        why = f"{error}, so ZeRO's pieces do not line up with parameters, and the run itself trained wrongly"
        checkpoint.findings.append(ZERO_MISALIGNED.finding(why, file=files[0].path))
    entries = [file.entries[key] for file in files for key in sorted(file.entries, key=lambda key: (len(key), key))]
    state = {f"#{index}": dict(slots) for index, slots in enumerate(entries)}
    return Optimizer("adam", state=state, step=files[0].step, named_by=why)


def _moments(checkpoint: Checkpoint, merger: Merger, files: Sequence[AdamFile], is_zero: bool) -> dict[str, Any]:
    grid, is_early = merger.grid, checkpoint.native["infinitrain"]["generation"] == "seed-early"
    build = Build(is_early, grid.size == 1 and adam.ran_on_cpu(files[0], merger.stages[0], is_early))
    state: dict[str, dict[str, Tensor]] = {}
    for number, stage in enumerate(merger.stages):
        shapes, ranks, names = merger.local_shapes(stage), merger.ranks_of(number), stored_names(stage)
        if is_zero:
            stride = grid.cp * grid.tp
            groups = {rank: files[rank : ranks.stop : stride] for rank in ranks[:stride]}
            held = {rank: adam.join_zero_slots(group, stage, build, shapes) for rank, group in groups.items()}
        else:
            held = {rank: adam.rank_slots(files[rank], stage, build, shapes) for rank in ranks}
        for local in held[ranks[0]]:
            name = names[local]
            state[name] = {
                slot: merger.merge(f"optim/{name}/{slot}", name, {rank: held[rank][local][slot] for rank in held})
                for slot in adam.SLOTS
            }
    return {name: state[name] for name in merger.model.shapes() if name in state}


def _with_head(checkpoint: Checkpoint, first: RankFiles, grid: Mesh, facts: Mapping[str, Any]) -> Checkpoint:
    """GPT-2's head is its embedding only in a single-rank run on a CPU. Anywhere else the two train apart."""
    weights = checkpoint.weights
    trained = checkpoint.optimizers[0].state if checkpoint.optimizers else {}
    if HEAD not in weights:
        weights[HEAD] = weights[EMBEDDING]
        if HEAD in trained or grid.size > 1:
            message = (
                "the head was trained apart from the embedding but not saved, so it is now a copy of the embedding"
            )
            if first.state.step:
                checkpoint.findings.append(HEAD_LOST.finding(message, file=first.path, tensor=HEAD))
            return checkpoint
    if EMBEDDING in trained:
        return checkpoint if HEAD in trained else tie(checkpoint, HEAD, EMBEDDING)
    if grid.size > 1 or facts.get("tie_word_embeddings") is False:
        return checkpoint
    # With no moments, compare the first rows. A write or a validation then compares the whole tensors.
    starts = (weights[name].flatten()[:_TIE_PROBE_ELEMENTS].tobytes() for name in (EMBEDDING, HEAD))
    return tie(checkpoint, HEAD, EMBEDDING) if next(starts) == next(starts) else checkpoint


def _with_vocabulary(
    checkpoint: Checkpoint, first: RankFiles, model: Model, grid: Mesh, facts: Mapping[str, Any]
) -> Checkpoint:
    config = checkpoint.config
    vocabulary = facts.get("vocab_size") or config.get("vocab_size")
    is_padded = model.is_gpt2 and grid.tp > 1
    # A GPT-2 that started without an llm.c file has the built-in, padded size even on one rank.
    may_be_padded = is_padded or (model.is_gpt2 and model.rows == first.state.values.get("vocab_size"))
    fewest = 1 if may_be_padded else config.get("vocab_size", model.rows)
    if vocabulary is not None and not fewest <= vocabulary <= model.rows:
        message = f"vocab_size is {vocabulary}, but the embedding has {model.rows} rows"
        raise UsageError(message, file=first.path, remedy=_CHECK_FACTS)
    if is_padded or (vocabulary or model.rows) < model.rows:
        checkpoint.facts["padded_vocab_size"] = model.rows
    if is_padded and vocabulary is None:
        checkpoint.findings.append(
            PADDED.finding(
                f"the {model.rows} rows of the embedding may include padding, since the files do not record the "
                "vocabulary's size"
            )
        )
        return checkpoint
    config["vocab_size"] = vocabulary or model.rows
    return resize_vocabulary(checkpoint, config["vocab_size"])
