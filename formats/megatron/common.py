"""What both formats store beside the tensors: args, the iteration and the scheduler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.adapter import Checkpoint, Global, Instance, Layout, Location, ReadRequest, expect, faults

from ..codecs.pickles.numpy_values import count
from .config import CONFIG_ARG, read_config
from .folders import RELEASE, save_folder
from .grid import Grid
from .names import Dialect
from .optimizer_reading import find_remainders, placement_checks
from .rules import NATIVE
from .schedule import neutral_rules

_NUMBERS = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels"),
    *("max_position_embeddings", "padded_vocab_size", "make_vocab_size_divisible_by", "rotary_base", "rotary_percent"),
    *("consumed_train_samples", "global_batch_size", "micro_batch_size", "clip_grad", "context_parallel_size"),
    *("rotary_seq_len_interpolation_factor", "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
)
# An object among them is one of numpy's numbers.
_ARGS = {f"{name}?": int | float | Instance for name in _NUMBERS}
_SCHEDULERS = ("opt_param_scheduler", "lr_scheduler")
_INTERPRETED = ("args", "checkpoint_version", "iteration", "optimizer", "rng_state", "content_metadata", *_SCHEDULERS)


def args_of(tree: Mapping[str, Any]) -> dict[str, Any]:
    args = tree.get("args")
    return dict(expect((args.state if isinstance(args, Instance) else args) or {}, dict, "args"))


def read_metadata(tree: Mapping[str, Any], grid: Grid, dialect: Dialect, path: Location, name: str) -> Checkpoint:
    """A checkpoint with the args, counters and layout, but no tensors yet."""
    args, checkpoint = args_of(tree), Checkpoint(naming="megatron")
    expect(args, _ARGS, "args", path)
    trainer, step = checkpoint.trainer, count(tree.get("iteration", tree.get("total_iters")))
    if (
        step is not None
        and path.name.startswith("iter_")
        and path.name[5:].isdigit()
        and path.name != save_folder(step)
    ):
        checkpoint.findings.append(faults.STEP_MISMATCH.finding(f"its files are from iteration {step}", file=path))
    trainer.step = step or None if path.name == RELEASE else step
    if trainer.step is not None:
        trainer.samples = count(args.get("consumed_train_samples"))
        trainer.batch_size = count(args.get("global_batch_size"))
    trainer.scheduler = next((tree[key] for key in _SCHEDULERS if isinstance(tree.get(key), dict)), None)
    if "num_steps" in (trainer.scheduler or ()):
        expect(trainer.scheduler, {"num_steps": int | float | Instance}, "opt_param_scheduler", path)
    zero = int(bool(args.get("use_distributed_optimizer"))) if args else None
    dp, cp = (count(args.get(f"{axis}_parallel_size")) for axis in ("data", "context"))
    expert_tp = grid.expert_tp if args.get("num_experts") and grid.expert_tp != grid.tp else None
    checkpoint.layout = Layout(dp, grid.tp, grid.pp, grid.vpp, grid.ep, zero, None if cp == 1 else cp, expert_tp)
    checkpoint.details["layer_names"] = dialect.implementation
    checkpoint.native[NATIVE] = {
        "format": name,
        "args": args,
        "dialect": dialect._asdict(),
        "other": {key: value for key, value in tree.items() if key not in _INTERPRETED and not is_model(key)},
    }
    return checkpoint


def is_model(key: object) -> bool:
    return isinstance(key, str) and (key == "model" or (key.startswith("model") and key[5:].isdigit()))


def finish_reading(checkpoint: Checkpoint, request: ReadRequest) -> Checkpoint:
    """Add the config, optimizer rules and checks, which need the tensors."""
    args = checkpoint.native[NATIVE]["args"]
    read_config(checkpoint, args, request.facts)
    for optimizer in checkpoint.optimizers:
        optimizer.rule |= neutral_rules(checkpoint, args)
    find_remainders(checkpoint)
    if checkpoint.layout.zero and CONFIG_ARG not in args and not args.get("fp8_param_gather"):
        checkpoint.replicas += placement_checks(checkpoint)
    return checkpoint


def header(checkpoint: Checkpoint, rank: int) -> dict[str, Any]:
    """The entries that a prepared checkpoint has in every rank file, or in `common.pt`."""
    native, trainer = checkpoint.native[NATIVE], checkpoint.trainer
    return {
        "args": Instance(Global("argparse", "Namespace"), state={**native["args"], "rank": rank}, how="new"),
        "checkpoint_version": 3.0,
        "iteration": trainer.step or 0,
        **native["other"],
        **({"opt_param_scheduler": trainer.scheduler} if trainer.scheduler else {}),
    }
