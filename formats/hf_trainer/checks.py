"""Checks for folders that Trainer would fail on, or would silently resume wrongly from."""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator

from ckpttool.adapter import ADAMS, Checkpoint, Finding, Location, Rule, Tensor, faults, shorten
from ckpttool.architectures import LiveNames, parameter_orders

from ..codecs.model_folder import ADAPTER_FILES
from ..hf.proof import config_findings
from ..torch.naming import DOES_NOT_FIT
from . import (
    ARGUMENTS_FILE,
    FSDP_OPTIMIZER_FILE,
    FSDP_OPTIMIZER_FOLDER,
    NATIVE,
    OPTIMIZER_FILE,
    RNG_FILE,
    SCHEDULER_FILE,
    STATE_FILE,
    STEP_FOLDER,
)
from .arguments import fields
from .experts import FROM_PRETRAINED, GIVE_TYPE, has_unknown_fusion
from .models import adapter_file, is_adapter

_REWRITE = "`ckpttool convert SRC DST --to hf-trainer` writes a copy that resumes."

MODEL_ONLY = Rule(
    "trainer-model-only",
    "warning",
    "A Trainer checkpoint has no optimizer and no scheduler.",
    "A resume goes on counting steps, but starts the optimizer and the warm-up again.",
)
NOT_LOADED = Rule(
    "trainer-not-loaded",
    "error",
    "Resuming skips weights whose saved names are not those of the model's state_dict().",
    _REWRITE,
    whole=True,
)
PREFIXED = Rule(
    "trainer-prefixed", "error", "The weights have a wrapper's prefix, so a resume loads none.", _REWRITE, whole=True
)
WRONG_FORM = Rule("trainer-wrong-form", "error", "The model and the optimizer are not in the same FSDP form.", _REWRITE)
OTHER_MODEL = Rule(
    "trainer-other-model", "error", "The optimizer or the scheduler is another model's.", faults.USE_EARLIER
)
OTHER_ORDER = Rule(
    "trainer-other-order",
    "warning",
    "The optimizer's entries are not in Trainer's order.",
    "That is normal for an optimizer that the script built itself; --param-order names its entries.",
)
ADAPTER_INCOMPLETE = Rule(
    "adapter-incomplete", "error", "A LoRA module lacks one of its two matrices.", faults.USE_EARLIER
)
ADAPTER_HIDDEN = Rule(
    "adapter-hidden", "warning", "A model's weights lie beside the adapter's, and load instead.", "Remove one of them."
)
UNKNOWN_STATE_KEY = Rule(
    "trainer-state-key",
    "warning",
    "trainer_state.json has a key that the stock Trainer stops on.",
    "Remove it, unless the Trainer that resumes knows it.",
)
RNG_UNUSABLE = Rule(
    "trainer-rng",
    "warning",
    "The RNG files are absent, from another run, or lack the device's state.",
    "Dropout will differ from the uninterrupted run. `ckpttool reshard SRC DST --dp N` writes a file for each rank.",
    mendable=True,
)
BAD_GRADIENT = Rule(
    "trainer-gradient",
    "warning",
    "The last logged gradient norm is NaN or Inf; Trainer logs such a loss as 0.",
    faults.USE_EARLIER,
)
RULES = tuple(rule for rule in globals().copy().values() if isinstance(rule, Rule))

_STATE_KEYS = frozenset(
    (
        *("epoch", "global_step", "max_steps", "logging_steps", "eval_steps", "save_steps", "train_batch_size"),
        *("num_train_epochs", "num_input_tokens_seen", "total_flos", "log_history", "stateful_callbacks"),
        *("best_metric", "best_global_step", "best_model_checkpoint", "trial_name", "trial_params"),
        *("is_local_process_zero", "is_world_process_zero", "is_hyper_param_search"),
    )
)


def resume_findings(checkpoint: Checkpoint, folder: Location) -> Iterator[Finding]:
    yield from _adapter(checkpoint, folder)
    yield from lost_configs(folder)
    if checkpoint.native[NATIVE]["state"] is None:
        return
    yield from _weights(checkpoint, folder)
    yield from _optimizer_files(checkpoint, folder)
    yield from _optimizer_entries(checkpoint, folder)
    yield from _state(checkpoint, folder / STATE_FILE)
    yield from _random_states(checkpoint, folder)


def lost_configs(folder: Location) -> Iterator[Finding]:
    """Trainer saves its arguments right after the config. A folder made from another framework may have neither."""

    def first_saves() -> Iterator[Location]:
        if re.fullmatch(STEP_FOLDER, folder.name):
            yield from (save for _, save in folder.parent.matches(STEP_FOLDER)[:2])

    if ARGUMENTS_FILE in folder.names():
        yield from config_findings(folder, first_saves())


def _adapter(checkpoint: Checkpoint, folder: Location) -> Iterator[Finding]:
    names = checkpoint.weights if is_adapter(checkpoint) else {}
    for name in names:
        for one, other in ((".lora_A.", ".lora_B."), (".lora_B.", ".lora_A.")):
            if one in name and name.endswith("weight") and name.replace(one, other) not in names:
                message = f"it is missing, though {name} is there"
                yield ADAPTER_INCOMPLETE.finding(message, file=folder, tensor=f"model/{name.replace(one, other)}")
    if set(ADAPTER_FILES) & set(folder.names()) and adapter_file(folder) is None:
        yield ADAPTER_HIDDEN.finding("a resume loads the model's weight files and ignores the adapter", file=folder)


def _weights(checkpoint: Checkpoint, folder: Location) -> Iterator[Finding]:
    if prefix := checkpoint.wrapper_prefix:
        yield PREFIXED.finding(f"the weights have the prefix {prefix}, so a resume loads none of them", file=folder)
    native = checkpoint.native[NATIVE]
    if not checkpoint.optimizers:
        return
    if skipped := native["not loadable"] or native["not loaded"]:
        rewrite = f"`ckpttool convert {shlex.quote(str(folder))} DST --to hf-trainer` writes a copy that resumes."
        yield NOT_LOADED.finding(
            f"Trainer saved {shorten(skipped, 2)} under other names than it loads, so a resume leaves them as "
            "the script built them",
            file=folder,
            remedy=FROM_PRETRAINED if native["not loadable"] else rewrite,
        )
    elif has_unknown_fusion(LiveNames(checkpoint).to_live(checkpoint), checkpoint.optimizers):
        message = "the optimizer's experts are fused and the saved ones are not, so a resume skips them"
        rewrite = (
            ""
            if "model_type" in checkpoint.config
            else f" Or give `ckpttool convert SRC DST --to hf-trainer` {GIVE_TYPE}."
        )
        yield NOT_LOADED.finding(message, file=folder, remedy=FROM_PRETRAINED + rewrite)


def _optimizer_files(checkpoint: Checkpoint, folder: Location) -> Iterator[Finding]:
    native, names = checkpoint.native[NATIVE], folder.names()
    wanted = {"none": OPTIMIZER_FILE, "full": FSDP_OPTIMIZER_FILE, "sharded": FSDP_OPTIMIZER_FOLDER}[native["fsdp"]]
    afresh = "the file is missing, so a resume silently starts both the optimizer and the schedule afresh"
    if not checkpoint.optimizers and SCHEDULER_FILE not in names:
        # With `save_only_model`, and after a finished run, there are no RNG files either.
        if folder.matches(RNG_FILE):
            yield faults.FILE_MISSING.finding(afresh, file=folder / wanted)
        else:
            yield MODEL_ONLY.finding(f"there is no {wanted} and no {SCHEDULER_FILE}", file=folder)
    elif not checkpoint.optimizers or SCHEDULER_FILE not in names:
        yield faults.FILE_MISSING.finding(afresh, file=folder / (SCHEDULER_FILE if checkpoint.optimizers else wanted))
    elif wanted not in names:
        yield WRONG_FORM.finding(f"a resume of this model reads {wanted}, which is missing", file=folder / wanted)


def _optimizer_entries(checkpoint: Checkpoint, folder: Location) -> Iterator[Finding]:
    for optimizer in checkpoint.optimizers:
        rates = (checkpoint.trainer.scheduler or {}).get("base_lrs", optimizer.groups)
        if len(rates) != len(optimizer.groups):
            message = f"it has rates for {len(rates)} groups, but the optimizer has {len(optimizer.groups)}"
            yield OTHER_MODEL.finding(message, file=folder / SCHEDULER_FILE)
        if not str(optimizer.named_by).startswith(DOES_NOT_FIT):
            continue
        # Whatever the order, each moment needs a weight of its shape.
        models = (checkpoint, LiveNames(checkpoint).to_live(checkpoint))
        moments = (slots.get("exp_avg_sq") for slots in optimizer.state.values())
        shapes = Counter(moment.shape for moment in moments if isinstance(moment, Tensor))
        surplus = min((shapes - Counter(t.shape for t in model.weights.values()) for model in models), key=len)
        if surplus and parameter_orders(checkpoint) and optimizer.kind in ADAMS and _is_plain(checkpoint):
            message = (
                f"the optimizer has more entries than the model has weights of shape {shorten(map(list, surplus))}"
            )
            yield OTHER_MODEL.finding(message, file=folder)
        else:
            yield OTHER_ORDER.finding(str(optimizer.named_by), file=folder)


def _is_plain(checkpoint: Checkpoint) -> bool:
    """Whether the optimizer has only Adam's slots. Those that project or quantize their moments have more."""
    slots = {slot for entry in checkpoint.optimizers[0].state.values() for slot in entry}
    return slots <= {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}


def _state(checkpoint: Checkpoint, file: Location) -> Iterator[Finding]:
    state = checkpoint.native[NATIVE]["state"]
    if unknown := sorted(state.keys() - _STATE_KEYS):
        yield UNKNOWN_STATE_KEY.finding(f"Trainer does not know {shorten(unknown)}", file=file)
    if type(state.get("train_batch_size")) is not int:
        yield faults.MALFORMED.finding("it has no train_batch_size, which Trainer needs to resume", file=file)
    norms = [fields(entry)["grad_norm"] for entry in state.get("log_history") or () if "grad_norm" in fields(entry)]
    # Under a loss scaler an overflow only skips the update.
    if norms and isinstance(norms[-1], float) and not math.isfinite(norms[-1]) and not checkpoint.trainer.loss_scale:
        yield BAD_GRADIENT.finding(f"the last logged grad_norm is {norms[-1]}", file=file)


def _random_states(checkpoint: Checkpoint, folder: Location) -> Iterator[Finding]:
    native, states = checkpoint.native[NATIVE], checkpoint.trainer.rng
    files, used = folder.matches(RNG_FILE), [state for state in states if state is not None]
    if len(files) > len(used):
        message = (
            f"there are {len(files)} RNG files, of which a run on {native['processes']} processes reads {len(used)}"
        )
        yield RNG_UNUSABLE.finding(message, file=folder)
    elif checkpoint.optimizers and not files:
        yield RNG_UNUSABLE.finding("there is no rng_state file", file=folder)
    if any(not {"python", "numpy", "cpu"} <= fields(state).keys() for state in used):
        yield faults.MALFORMED.finding("an RNG file lacks the python, numpy or cpu state", file=folder)
    elif native["gaudi"] and len(states) > 1 and any("hpu" not in state for state in used):
        yield RNG_UNUSABLE.finding("an RNG file has no hpu state, which stops a resume on Gaudi", file=folder)
