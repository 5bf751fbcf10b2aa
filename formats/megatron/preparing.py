"""Preparing any checkpoint for Megatron. Its `native` then describes the target, and the writers only store it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Facts,
    Global,
    RefusedError,
    UnsupportedError,
    UsageError,
    WriteRequest,
    cast,
    drop_weights,
    dtypes,
    shorten,
    unknown_choice,
)
from ckpttool.architectures import recognise

from .config import CONFIG_ARG, NAMING, derive_args
from .grid import Grid
from .names import (
    ATTENTION,
    EMBEDDING,
    ENGINE,
    EXTRA_STATE,
    HEAD,
    LOCAL,
    PRE_CORE,
    Dialect,
    Name,
    has_latents,
    layer_count,
    parse,
    required_weights,
)
from .optimizer_fitting import with_megatron_optimizer
from .parallelism import choose_chunks, choose_grid, pad_vocabulary, require_divisible, set_data_parallel
from .rules import NATIVE
from .schedule import with_counters


def prepare_checkpoint(checkpoint: Checkpoint, request: WriteRequest, target: str) -> Checkpoint:
    report, source = request.report, checkpoint.native.get(NATIVE, {})
    distributed = target == "megatron-dist"
    dialect = _dialect(checkpoint, request, distributed)
    checkpoint = _whole_model(checkpoint, dialect)
    before = Grid.of_args(source["args"]) if "num_layers" in source.get("args", ()) else None
    args = dict(source["args"]) if before else {}
    if checkpoint.is_edited or not before:
        if args.get("tokenizer_type"):
            checkpoint = replace(
                checkpoint,
                facts=Facts({"tokenizer_type": args["tokenizer_type"], **checkpoint.facts}, checkpoint.facts.used),
            )
        args |= derive_args(checkpoint, report)
    grid = choose_grid(checkpoint, args, request, distributed)
    chunks = choose_chunks(checkpoint, args, request, before, grid)
    checkpoint = pad_vocabulary(checkpoint, args, request, before, distributed)
    require_divisible(checkpoint, args, grid, dialect, report)
    _set_format_args(checkpoint, args, dialect, distributed)
    checkpoint = with_megatron_optimizer(checkpoint, args, dialect, request)
    checkpoint = with_counters(checkpoint, args, report)
    set_data_parallel(args, grid, request)

    expert_axis = [args["data_parallel_size"] if distributed else grid.ep] if grid.ep > 1 else []
    rng_shape = [grid.pp, grid.tp, *expert_axis]
    same_ranks = before is not None and before._replace(vpp=1) == grid._replace(vpp=1)
    rng = checkpoint.trainer.rng if same_ranks and source.get("rng_shape") == rng_shape else []
    if grid.expert_tp != grid.tp and source.get("format") != target:
        rng = []
    if checkpoint.trainer.rng and not rng:
        report.add("dropped", "RNG state, which belongs to the source's ranks")
    if not rng and checkpoint.trainer.step is not None:
        report.add("note", "there is no RNG state for these ranks: resume with --no-load-rng")
    args["no_save_rng"] = None if rng else True
    same_files = source.get("format") == target and source["dialect"] == dialect._asdict()
    objects = source.get("objects", {}) if same_files and same_ranks and request.with_state else {}
    if request.with_state and source.get("objects") and not objects:
        report.add("dropped", f"{shorten(source['objects'])}, which belong to the source's ranks")
    keeps_extra_state = same_files and before is not None and (before.ep == grid.ep or not dialect.grouped)
    if args.get("fp8") and not keeps_extra_state:
        report.add("dropped", "Transformer Engine's FP8 scaling history, which it builds up again")
    native = {
        "args": args,
        "dialect": dialect._asdict(),
        "chunks": chunks,
        "rng_shape": rng_shape,
        "objects": objects,
        "other": source.get("other", {}) if request.with_state else {},
        "grad_scaler": source.get("grad_scaler"),
        "layers_apart": source.get("layers_apart", False),
        "extra_state": _extra_state(
            checkpoint, source["extra_state"] if keeps_extra_state else {}, dialect, distributed
        ),
    }
    return replace(checkpoint, native={NATIVE: native}, trainer=replace(checkpoint.trainer, rng=rng))


def _dialect(checkpoint: Checkpoint, request: WriteRequest, distributed: bool) -> Dialect:
    dialect = Dialect(**checkpoint.native.get(NATIVE, {}).get("dialect", {}))
    asked = request.options.get("transformer_impl")
    if asked not in (None, LOCAL, ENGINE, PRE_CORE):
        raise unknown_choice("--transformer-impl", asked, (LOCAL, ENGINE, PRE_CORE))
    if not asked and NATIVE not in checkpoint.native and (found := recognise(checkpoint)):
        asked = found.family.namings[NAMING].implementation
    if asked and asked != dialect.implementation:
        dialect = Dialect(asked)
    dialect = dialect._replace(latent=has_latents(checkpoint.weights))
    if distributed and dialect.implementation == PRE_CORE:
        if asked:
            raise UsageError("pre-core models cannot load torch_dist checkpoints", remedy="Pass --to megatron.")
        request.report.add("note", "the pre-core model becomes a core model: resume without --use-legacy-models")
        return Dialect()
    if not asked and NATIVE not in checkpoint.native:
        request.report.add(
            "assumed",
            "the run uses Megatron's local layers; if it uses Transformer Engine, pass --transformer-impl "
            "transformer_engine",
        )
    return dialect


def _whole_model(checkpoint: Checkpoint, dialect: Dialect) -> Checkpoint:
    """Refuse anything but a whole GPT model, and let the embedding own its tie."""
    if checkpoint.ties.get(EMBEDDING) == HEAD:
        checkpoint = drop_weights(checkpoint, [HEAD])
        checkpoint.ties = {**checkpoint.ties, HEAD: EMBEDDING}
    weights, ties = checkpoint.weights, checkpoint.ties
    if HEAD not in weights and checkpoint.config.get("tie_word_embeddings") is not False:
        ties = {**ties, HEAD: EMBEDDING}
    if shared := [alias for alias, owner in ties.items() if (alias, owner) != (HEAD, EMBEDDING)]:
        raise UnsupportedError(f"Megatron ties only the output layer to the embedding, not {shorten(shared)}")
    if unexpected := [name for name in weights if parse(name).kind == EXTRA_STATE or not dialect.can_hold(parse(name))]:
        model_type = checkpoint.config.get("model_type")
        raise UnsupportedError(
            f"Megatron's {dialect.implementation} GPT model has no place for {shorten(unexpected)}"
            + (f" of this {model_type} model" if model_type else ""),
            remedy="Leave them out with --exclude.",
        )
    if absent := next((name for name in required_weights(weights) if name not in weights and name not in ties), None):
        raise RefusedError(f"Megatron needs a whole model, and {absent} is absent")
    # Megatron keeps the router's bias in float32, whatever the model's type.
    biases = {name: cast(weights[name], dtypes.FLOAT32, name) for name in weights if not parse(name).is_parameter}
    return replace(checkpoint, weights=weights | biases, ties=ties)


def _set_format_args(checkpoint: Checkpoint, args: dict[str, Any], dialect: Dialect, distributed: bool) -> None:
    dtype = checkpoint.weights[EMBEDDING].dtype.name
    if dtype not in ("float32", "bfloat16", "float16"):
        raise RefusedError(f"Megatron does not train in {dtype}", remedy="Pass --dtype fp32, bf16 or fp16.")
    trained = {name for optimizer in checkpoint.optimizers for name in optimizer.state if parse(name).is_parameter}
    others = [name for name, weight in checkpoint.weights.items() if name in trained and weight.dtype.name != dtype]
    if others and NATIVE not in checkpoint.native:
        raise RefusedError(
            f"Megatron trains all weights in one type, but the embedding is {dtype} and {shorten(others)} is not",
            remedy="Pass --dtype, or --weights-only.",
        )
    args.update(
        params_dtype=Global("torch", dtype),
        bf16=dtype == "bfloat16",
        fp16=dtype == "float16",
        untie_embeddings_and_output_weights=HEAD not in checkpoint.ties,
        ckpt_format="torch_dist" if distributed else "torch",
        use_dist_ckpt=distributed,
    )
    if dialect.implementation != PRE_CORE:
        args["transformer_impl"] = dialect.implementation
    args["use_legacy_models"] = dialect.implementation == PRE_CORE
    if not distributed:
        args["moe_grouped_gemm"] = dialect.grouped
    args.setdefault(CONFIG_ARG, {})


def _extra_state(
    checkpoint: Checkpoint, kept: Mapping[str, Any], dialect: Dialect, distributed: bool
) -> dict[str, Any]:
    """The `_extra_state` entries that loaders require, empty without FP8. torch_dist gets those of every layer spec."""
    weights = [parse(name) for name in checkpoint.with_aliases()]
    modules = dict.fromkeys(name._replace(kind=EXTRA_STATE) for name in weights)
    cores = [Name(layer, None, ATTENTION, EXTRA_STATE) for layer in range(layer_count(checkpoint.weights))]
    if kept:
        return {str(name): kept[str(name)] for name in (*modules, *cores) if str(name) in kept}
    names = [name for name in modules if name.is_linear]
    if distributed or dialect.implementation == ENGINE:
        sparse = {name.layer for name in weights if name.expert is not None and dialect.implementation == ENGINE}
        norms = [name for name in modules if name.module.endswith("layernorm")]
        names += [*cores, *(name for name in norms if dialect.fuse_norm(name, name.layer in sparse) == name)]
    return dict.fromkeys(map(str, names))
