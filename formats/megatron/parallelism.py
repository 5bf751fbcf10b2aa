"""Fitting a model to the degrees of parallelism that are asked for. Each step records its choice in the args."""

from __future__ import annotations

from math import gcd, lcm
from typing import Any

from ckpttool.adapter import (
    Checkpoint,
    RefusedError,
    Report,
    UsageError,
    WriteRequest,
    missing_fact,
    round_up,
)
from ckpttool.architectures import with_vocabulary

from ..codecs.pickles.numpy_values import count
from .config import CONFIG_ARG, query_groups
from .grid import Grid, chunk_sizes
from .names import (
    EMBEDDING,
    HEAD,
    PRE_CORE,
    Cuts,
    Dialect,
    expert_count,
    layer_count,
    parse,
)
from .rules import NATIVE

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


def choose_grid(checkpoint: Checkpoint, args: dict[str, Any], request: WriteRequest, distributed: bool) -> Grid:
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


def choose_chunks(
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


def pad_vocabulary(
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


def require_divisible(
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


def set_data_parallel(args: dict[str, Any], grid: Grid, request: WriteRequest) -> None:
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


def _count_option(request: WriteRequest, name: str) -> int | None:
    value = request.options.get(name)
    if value is not None and not (str(value).isdecimal() and int(value)):
        raise UsageError(f"--{name.replace('_', '-')} must be a positive whole number, not {value!r}")
    return None if value is None else int(value)
