"""Preparing any checkpoint for Megatron. Its `native` then describes the target, and the writers only store it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import gcd, lcm
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    Facts,
    Global,
    RefusedError,
    Report,
    UnsupportedError,
    UsageError,
    WriteRequest,
    cast,
    drop_weights,
    dtypes,
    missing_fact,
    round_up,
    shorten,
    unknown_choice,
)
from ckpttool.architectures import recognise, with_vocabulary

from ..codecs.pickles.numpy_values import count
from .config import CONFIG_ARG, NAMING, derive_args, query_groups
from .grid import Grid, chunk_sizes
from .names import (
    ATTENTION,
    EMBEDDING,
    ENGINE,
    EXTRA_STATE,
    HEAD,
    LOCAL,
    PRE_CORE,
    Cuts,
    Dialect,
    Name,
    expert_count,
    has_latents,
    layer_count,
    parse,
    required_weights,
)
from .optimizer_fitting import with_megatron_optimizer
from .rules import NATIVE
from .schedule import with_counters

_DEFAULT_DIVISOR = 128
_EVEN_STAGES = {
    "decoder_first_pipeline_num_layers": None,
    "decoder_last_pipeline_num_layers": None,
    "pipeline_model_parallel_layout": None,
    "account_for_embedding_in_pipeline_split": False,
    "account_for_loss_in_pipeline_split": False,
}
_STAGE_OPTIONS = {
    "first_stage_layers": "decoder_first_pipeline_num_layers",
    "last_stage_layers": "decoder_last_pipeline_num_layers",
}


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
    grid = _grid(checkpoint, args, request, distributed)
    chunks = _chunks(checkpoint, args, request, before, grid)
    checkpoint = _pad_vocabulary(checkpoint, args, request, before, distributed)
    _require_divisible(checkpoint, args, grid, dialect, report)
    _set_format_args(checkpoint, args, dialect, distributed)
    checkpoint = with_megatron_optimizer(checkpoint, args, dialect, request)
    checkpoint = with_counters(checkpoint, args, report)
    _set_data_parallel(args, grid, request)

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


def _count_option(request: WriteRequest, name: str) -> int | None:
    value = request.options.get(name)
    if value is not None and not (str(value).isdecimal() and int(value)):
        raise UsageError(f"--{name.replace('_', '-')} must be a positive whole number, not {value!r}")
    return None if value is None else int(value)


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


def _grid(checkpoint: Checkpoint, args: dict[str, Any], request: WriteRequest, distributed: bool) -> Grid:
    layout, before = request.layout, Grid.of_args(args)
    tp, pp, vpp, ep = (degree or 1 for degree in (layout.tp, layout.pp, layout.vpp, layout.ep))
    if vpp > 1 and pp == 1:
        raise RefusedError(f"--vpp {vpp} needs more than one pipeline stage", remedy="Pass --pp, or --vpp 1.")
    experts = expert_count(checkpoint.weights)
    if ep > 1 and (not experts or experts % ep):
        raise RefusedError(f"{experts} experts cannot be shared equally by --ep {ep}")
    expert_tp = before.expert_tp if experts and before.expert_tp != before.tp else tp
    if any(parse(name).expert is not None and name.endswith(".bias") for name in checkpoint.weights):
        expert_tp = 1
        if tp > 1:
            request.report.add("note", "experts with biases are not split: pass --expert-tensor-parallel-size 1")
        if tp > 1 and ep == 1:
            request.report.add("note", "Megatron 0.16 sums unsplit experts' gradients over TP only with --ep 2 or more")
    elif expert_tp != tp and not distributed:
        expert_tp = tp
        request.report.add("note", f"rank files give the experts the other layers' TP, {tp}")
    grid = Grid(tp=tp, pp=pp, vpp=vpp, ep=ep, expert_tp=expert_tp)
    args.update(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        transformer_pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=vpp if vpp > 1 else None,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=grid.expert_tp,
        sequence_parallel=bool(experts or args.get("sequence_parallel")) and tp > 1,
    )
    return grid


def _chunks(
    checkpoint: Checkpoint, args: dict[str, Any], request: WriteRequest, before: Grid | None, grid: Grid
) -> list[int]:
    """Layers per pipeline chunk: the source's if the pipeline is unchanged, and otherwise even or as requested."""
    layers = args["num_layers"] = layer_count(checkpoint.weights)
    ends = {key: count for option, key in _STAGE_OPTIONS.items() if (count := _count_option(request, option))}
    counted: list[int] = checkpoint.native.get(NATIVE, {}).get("chunks", [])
    if before and (before.pp, before.vpp) == (grid.pp, grid.vpp) and sum(counted) == layers and not ends:
        return counted
    if ends and grid.pp == 1:
        raise UsageError("--first-stage-layers and --last-stage-layers need more than one pipeline stage")
    args |= _EVEN_STAGES | ends
    try:
        chunks = chunk_sizes(args, layers)
    except ValueError as error:
        remedy = "Choose other degrees, or uneven stages with --first-stage-layers and --last-stage-layers."
        raise RefusedError(str(error), remedy=remedy) from None
    # Megatron takes one of these two, and only the second with uneven stages.
    args["num_layers_per_virtual_pipeline_stage"] = chunks[0] if grid.vpp > 1 and not ends else None
    args["num_virtual_stages_per_pipeline_rank"] = grid.vpp if grid.vpp > 1 and ends else None
    return chunks


def _pad_vocabulary(
    checkpoint: Checkpoint, args: dict[str, Any], request: WriteRequest, before: Grid | None, distributed: bool
) -> Checkpoint:
    """Megatron rounds the true vocabulary up to a multiple of a divisor times TP."""
    config, rows = checkpoint.config, checkpoint.weights[EMBEDDING].shape[0]
    old_divisor, tp = args.get("make_vocab_size_divisible_by") or _DEFAULT_DIVISOR, args["tensor_model_parallel_size"]
    divisor = _count_option(request, "make_vocab_size_divisible_by") or old_divisor
    step, old_step = divisor * tp, old_divisor * (before.tp if before else 1)
    vocabulary = config.get("vocab_size") or (None if "padded_vocab_size" in checkpoint.facts else rows)
    if vocabulary:
        wanted = round_up(vocabulary, step)
        args[CONFIG_ARG] = {**args.get(CONFIG_ARG, {}), "vocab_size": vocabulary}
    elif before and step == old_step:
        wanted = rows
    elif before and not rows % old_step and round_up(rows - old_step + 1, step) == round_up(rows, step):
        wanted = round_up(rows, step)
    elif distributed and not rows % tp:
        # Megatron pads or cuts the rows of a torch_dist checkpoint as it loads them.
        wanted = rows
    else:
        raise missing_fact("vocab_size", f"to pad the vocabulary for TP {tp}")
    args.update(make_vocab_size_divisible_by=divisor, padded_vocab_size=wanted)
    names = [name for name in (EMBEDDING, HEAD, "output_layer.bias") if name in checkpoint.weights]
    return with_vocabulary(checkpoint, wanted, request.report, names)


def _require_divisible(
    checkpoint: Checkpoint, args: dict[str, Any], grid: Grid, dialect: Dialect, report: Report
) -> None:
    for arg, key in ("num_attention_heads", "num_attention_heads"), ("num_query_groups", "num_key_value_heads"):
        if args.get(arg) is None and (arg == key or args.get("group_query_attention")):
            args[arg] = checkpoint.fact(key, f"to share the heads among ranks, since the stored args have no {arg}")
    heads, groups, tp = args["num_attention_heads"], query_groups(args), grid.tp
    if heads % tp or (groups % tp and (tp % groups or dialect.implementation == PRE_CORE)):
        raise RefusedError(f"{heads} heads in {groups} query groups cannot be shared equally by --tp {tp}")
    if groups % tp:
        report.add("note", f"TP {tp} exceeds the {groups} query groups, which Megatron Core 0.16 allows")
    cuts = Cuts.of([checkpoint.weights], dialect)
    for name, tensor in checkpoint.weights.items():
        split, degree = parse(name).split(cuts), grid.tp_of(name)
        if split and tensor.shape[split.axis] % (degree * len(split.parts)):
            length = tensor.shape[split.axis] // len(split.parts)
            raise RefusedError(f"its length of {length} cannot be shared equally by --tp {degree}", tensor=name)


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


def _set_data_parallel(args: dict[str, Any], grid: Grid, request: WriteRequest) -> None:
    """Record DP, on which no tensor depends. It must divide the global batch, and provide the expert ranks."""
    asked, context = request.layout.dp or 1, args.get("context_parallel_size") or 1
    expert_ranks = grid.ep * grid.expert_tp
    dp = lcm(asked, expert_ranks // gcd(expert_ranks, grid.tp * context))
    if dp != asked:
        request.report.add("note", f"DP is recorded as {dp}, because --ep {grid.ep} needs that many ranks")
    batch, micro = args.get("global_batch_size"), count(args.get("micro_batch_size"))
    if batch and batch % dp:
        raise RefusedError(f"the global batch of {batch} cannot be shared equally by DP {dp}", remedy="Pass --dp.")
    if batch and micro and batch // dp % micro:
        args["micro_batch_size"] = gcd(batch // dp, micro)
        request.report.add("note", f"micro_batch_size is now {args['micro_batch_size']}, to keep the global batch")
    args.update(data_parallel_size=dp, world_size=dp * context * grid.tp * grid.pp)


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
