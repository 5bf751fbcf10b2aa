"""--set in Megatron's args and scheduler."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.adapter import Change, Checkpoint, to_number
from ckpttool.architectures import recognise

from .config import NAMING
from .rules import NATIVE

_RATE_ARGS = ("lr", "min_lr", "lr_warmup_init", "decoupled_lr", "decoupled_min_lr")
_DECAY_ARGS = ("weight_decay", "start_weight_decay", "end_weight_decay")
_ARGS = {"adam_beta1": "adam_beta1", "adam_beta2": "adam_beta2", "adam_epsilon": "adam_eps", "momentum": "sgd_momentum"}


def with_change(checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
    if change.about == "model":
        return checkpoint if not change.is_output or _has_arg(checkpoint, change.key) else None
    if change.about == "run" and change.key not in ("step", "samples"):
        return None
    if change.is_output and change.key == "weight_decay":
        # Its scheduler sets the groups' decay as it loads, before it takes the stored one.
        why = "Megatron's first update takes the command's, even with --use-checkpoint-opt_param-scheduler"
        change.report.add("note", f"resume with --weight-decay {change.value:g} too: {why}")
    if (native := change.before.native.get(NATIVE)) is None:
        return checkpoint
    args, trainer, before = dict(native["args"]), checkpoint.trainer, change.before.trainer
    scheduler = dict(trainer.scheduler or {})
    if change.key == "learning_rate":
        args.update({name: change.scaled(args[name]) for name in _RATE_ARGS if name in args})
    elif change.key == "weight_decay":
        # The scheduler sets every group's decay at each step.
        for holder, source, names in (
            (args, args, _DECAY_ARGS),
            (scheduler, before.scheduler or {}, ("start_wd", "end_wd")),
        ):
            holder.update({n: change.scaled(source[n]) if change.old else change.value for n in names if n in holder})
    elif change.about == "run":
        args["consumed_train_samples"] = trainer.samples
        if change.key == "step" and scheduler:
            if not (trainer.batch_size and "num_steps" in scheduler):
                raise change.refusal("the scheduler counts samples", "Pass --assume global_batch_size=N.")
            moved = (change.value - change.old) * trainer.batch_size
            scheduler["num_steps"] = max(to_number((before.scheduler or {})["num_steps"]) + moved, 0)
        if trainer.samples is None:
            del args["consumed_train_samples"]
    elif _ARGS.get(change.key) in args:
        args[_ARGS[change.key]] = change.value
    if change.is_output and change.key == "learning_rate" and scheduler:
        how = "resume with --use-checkpoint-opt_param-scheduler, or give Megatron's command the new values too"
        change.report.add("note", f"{how}; --override-opt_param-scheduler would bring back the command's")
    own = {**checkpoint.native, NATIVE: {**native, "args": args}}
    return replace(checkpoint, native=own, trainer=replace(trainer, scheduler=scheduler or None))


def _has_arg(checkpoint: Checkpoint, key: str) -> bool:
    found = recognise(checkpoint)
    if found is None or NAMING not in found.family.namings or key.startswith(("rope_", "tie_word")):
        return True
    return any(key in (arg.key, *arg.also_keys) for arg in found.family.namings[NAMING].args.values())
