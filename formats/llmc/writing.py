"""Writing a model file or, with Adam state, the folder that llm.c resumes from."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    MOMENTS,
    WEIGHTS_ONLY,
    Checkpoint,
    Moments,
    OutputFile,
    RefusedError,
    Report,
    Tensor,
    UsageError,
    WriteRequest,
    adam_moments,
    cast,
    drop_weights,
    dtypes,
    has_trained_state,
    pluralize,
    round_up,
    shorten,
    unknown_choice,
)
from ckpttool.architectures import rope_scaling, tie

from ..codecs.data_position import with_step
from . import done_name, model_file, model_name
from .header import DIALECTS, GPT2_VERSIONS, Header
from .loader import loaders
from .state_file import ADAMW, State
from .transformer import EMBEDDING, HEAD, VOCABULARY_MULTIPLE, Model, fit_to_model, infer_model, resize_vocabulary

_NAME = "llm.c"
_FIRST_RNG_SEED = 13371337


def prepare(checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
    report = request.report
    if (request.layout.zero or 0) > 1:
        raise RefusedError(f"llm.c has no ZeRO stage {request.layout.zero}", remedy="Pass --zero 0 or --zero 1.")
    checkpoint = fit_to_model(checkpoint, _NAME, report)
    model = infer_model(checkpoint, _NAME)
    if masks := [name for name in model.masks() if name in checkpoint.weights]:
        report.add("dropped", f"buffers that the model computes for itself: {shorten(masks)}")
        checkpoint = drop_weights(checkpoint, masks)
    checkpoint = _with_storable_state(checkpoint, model, request)
    if not model.is_gpt2:
        if HEAD in checkpoint.ties:
            report.add("note", f"{HEAD} is written as a copy of the embedding, since a Llama file cannot tie them")
        return checkpoint
    if HEAD in checkpoint.weights:
        checkpoint = tie(checkpoint, HEAD, EMBEDDING)
    vocabulary = model.rows
    if "padded_vocab_size" in checkpoint.facts:
        vocabulary = checkpoint.fact("vocab_size", "to tell tokens from padding rows")
    checkpoint = replace(checkpoint, config={"vocab_size": vocabulary, **checkpoint.config})
    vocabulary = checkpoint.config["vocab_size"]
    rows = vocabulary if _version(checkpoint, model, request) <= 2 else _padded_rows(checkpoint, vocabulary)
    return resize_vocabulary(resize_vocabulary(checkpoint, vocabulary, report), rows, report)


def _with_storable_state(checkpoint: Checkpoint, model: Model, request: WriteRequest) -> Checkpoint:
    """Without its optimizers if one model file is all that will be written."""
    if not checkpoint.optimizers:
        return checkpoint
    if request.name.endswith(".bin"):
        request.report.add("dropped", "optimizer state and the step: a DST that ends in .bin is one model file")
    elif model.is_gpt2 and (has_trained_state(checkpoint) or "ranks" in _native(checkpoint)):
        return with_step(checkpoint, request.report)
    elif has_trained_state(checkpoint):
        request.report.lose("llm.c stores optimizer state only for GPT-2", WEIGHTS_ONLY)
    else:
        request.report.add("dropped", "the step and the optimizer's settings: with no moments, llm.c has no state file")
    replicas = [copies for copies in checkpoint.replicas if copies.key.startswith("model/")]
    return replace(checkpoint, optimizers=[], replicas=replicas)


def _native(checkpoint: Checkpoint) -> dict[str, Any]:
    return dict(checkpoint.native.get("llmc", {}))


def _padded_rows(checkpoint: Checkpoint, vocabulary: int) -> int:
    old = _native(checkpoint)
    keeps_rows = old.get("version", 0) > 2 and not (checkpoint.is_edited and old["rows"] < vocabulary)
    rows = checkpoint.facts.get("padded_vocab_size") or (old["rows"] if keeps_rows else None)
    if rows is not None and rows < vocabulary:
        raise UsageError(f"padded_vocab_size is {rows}, but there are {vocabulary} tokens", remedy="Check --assume.")
    return rows or round_up(vocabulary, VOCABULARY_MULTIPLE)


def _version(checkpoint: Checkpoint, model: Model, request: WriteRequest) -> int:
    """The one asked for, or the source's if the dtypes still fit it, or the current one that loses no precision."""
    known = GPT2_VERSIONS if model.is_gpt2 else (3, 5)
    if (asked := request.options.get("llmc_version")) is not None:
        if str(asked) not in map(str, known):
            raise unknown_choice(f"version of a {model.family} file", str(asked), map(str, known))
        return int(asked)
    for version in (_native(checkpoint).get("version"), 5):
        header = Header(model, version or 0, model.rows)
        if version in known and all(t.dtype == header.dtype_of(name) for name, t in checkpoint.weights.items()):
            return int(header.version)
    return 3


def _header(checkpoint: Checkpoint, request: WriteRequest) -> Header:
    model, old = infer_model(checkpoint, _NAME), _native(checkpoint)
    version, asked = _version(checkpoint, model, request), request.options.get("llmc_dialect")
    request.require_dtype([Header(model, version, model.rows).dtype_of("").name], f"a version {version} file")
    if model.is_gpt2:
        if asked:
            raise UsageError("--llmc-dialect is for Llama, and this model is GPT-2")
        if version not in (3, 5):
            request.report.add(
                "note",
                f"the output is a version {version} file, and current llm.c reads only versions 3 and 5; "
                "--llmc-version chooses one",
            )
        return model_file.gpt2_header(model, version, checkpoint.config["vocab_size"])
    dialect = (
        asked or old.get("dialect") or ("float" if version == 3 and not rope_scaling(checkpoint.config) else "dual")
    )
    if dialect not in DIALECTS:
        raise unknown_choice("dialect", dialect, DIALECTS)
    if (dialect, version) != ("float", 3):
        request.report.add(
            "note",
            f"the output has the {dialect} form of the header; for InfiniTrain, pass --llmc-dialect float --dtype fp32",
        )
    return model_file.llama_header(model, version, dialect, checkpoint.config, old, request.report)


def lay_out(checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
    header, report = _header(checkpoint, request), request.report
    model = model_file.segments(checkpoint, header, report)
    names = [entry.name for entry in header._replace(norms_last=False).entries() if entry.name]
    moments = adam_moments(checkpoint, names, _NAME, ADAMW, report)
    if moments is None:
        if (request.layout.dp or 1) > 1:
            report.add("note", "with no optimizer state there is one model file, for any number of processes")
        return [OutputFile("", model)]
    if checkpoint.trainer.step not in (None, moments.step):
        report.lose(f"llm.c has one step count, but the run is at {checkpoint.trainer.step} and Adam at {moments.step}")
    states = _state_files(checkpoint, moments, request)
    return [OutputFile(model_name(moments.step), model), *states, OutputFile(done_name(moments.step), [])]


def _state_files(checkpoint: Checkpoint, moments: Moments, request: WriteRequest) -> list[OutputFile]:
    ranks, report = request.layout.dp or 1, request.report
    old = [(State(**rank["header"]), rank["tail"]) for rank in _native(checkpoint).get("ranks", ())]
    tensors = {slot: {name: slots[slot] for name, slots in moments.slots.items()} for slot in MOMENTS}
    if not old or old[0][0].has_masters:
        tensors["master"] = _masters(checkpoint, list(moments.slots), report)
    parts = ranks if request.layout.zero else 1
    shards = {slot: [_parts(name, t, parts) for name, t in by_name.items()] for slot, by_name in tensors.items()}
    if len(old) != ranks:
        report.add("made up", "each rank's RNG state for stochastic rounding, so bf16 training goes on inexactly")
    files = []
    for rank, loader in enumerate(loaders(checkpoint, old, request)):
        seed = _FIRST_RNG_SEED + rank
        rng = (old[rank][0].rng, old[rank][0].rng_before_update) if len(old) == ranks else (seed, seed)
        flags = int("master" in tensors), int(loader.tail is not None)
        state = State(ranks, rank, *flags, moments.step, *rng, loader.shard, loader.sample)
        body = [pieces[rank % parts] for slot in state.slots for pieces in shards[slot]]
        tail = [] if loader.tail is None else [loader.tail]
        files.append(OutputFile(f"state_{moments.step:08d}_{rank:05d}.bin", [state.pack(), *body, *tail]))
    return files


def _masters(checkpoint: Checkpoint, names: list[str], report: Report) -> dict[str, Tensor]:
    found, weights = checkpoint.masters(), checkpoint.with_aliases()
    if rebuilt := [name for name in names if name not in found]:
        what = pluralize(len(rebuilt), "master weight")
        report.add("made up", f"{what}, rebuilt from the model's own, because llm.c expects them by default")
    return {name: cast(found.get(name, weights[name]), dtypes.FLOAT32, name) for name in names}


def _parts(name: str, tensor: Tensor, count: int) -> list[Tensor]:
    if tensor.numel % count:
        message = f"llm.c's ZeRO-1 cuts each tensor into equal parts, and {count} does not divide {tensor.numel:,}"
        raise RefusedError(message, tensor=name, remedy="Choose another --dp, or --zero 0.")
    return tensor.flatten().chunk(count) if count > 1 else [tensor]
