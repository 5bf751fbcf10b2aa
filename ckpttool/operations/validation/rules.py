"""The rules that `validate` applies to a checkpoint of any format. Those of reading are in `faults`."""

from __future__ import annotations

from itertools import chain

from ... import faults, registry
from ...checkpoint.optimizers import masters
from ...faults import COPY_AGAIN, USE_EARLIER
from ...findings import Finding, Rule

_NEW_OPTIMIZER = (
    "Use an earlier checkpoint, or start a new optimizer with `ckpttool convert SRC DST --reset-optimizer`."
)
_FOREIGN = "The optimizer state belongs to other parameters or was damaged."
_MIXED = f"{_FOREIGN} {_NEW_OPTIMIZER}"

NON_FINITE = Rule(
    "non-finite", "error", "A tensor or a learning rate is NaN or Inf. A mask may hold -inf.", USE_EARLIER
)
NEGATIVE_MOMENT = Rule(
    "negative-moment", "error", "A running sum of squares is negative, so the next update gives NaN.", _NEW_OPTIMIZER
)
ADAM_BOUND = Rule("adam-bound", "error", "A first moment is larger than its second moment and the betas allow.", _MIXED)
ADAM_BOUND_LIKELY = Rule(
    "adam-bound-likely",
    "warning",
    "The betas are not stored, but no usual ones could give these moments.",
    _MIXED,
    mendable=True,
)
MASTER_MISMATCH = masters.MASTER_MISMATCH
ZERO_WEIGHT = Rule("zero-weight", "error", "A weight matrix that must have been trained is all zeros.", COPY_AGAIN)
ZERO_TENSOR = Rule(
    "zero-tensor", "warning", "A weight is all zeros.", "Unless the model starts it at zero, copy the checkpoint again."
)
ZEROED_RANGE = Rule(
    "zeroed-range",
    "warning",
    "A dense weight has a run of zeros that starts or ends inside a row, as a lost write leaves.",
    COPY_AGAIN,
)
ZERO_MOMENTS = Rule(
    "zero-moments",
    "warning",
    "Moments are all zeros although updates were made.",
    "Training resumes as if the optimizer were new. Use an earlier checkpoint, or warm up again.",
)

EMPTY_WEIGHT = Rule(
    "empty-weight",
    "error",
    "A weight has no elements.",
    "ZeRO-3 and FSDP leave such placeholders when a model is saved without gathering it. "
    "Convert the sharded checkpoint instead.",
)
NO_TENSORS = Rule("no-tensors", "warning", "The checkpoint holds no tensors.", "Check that this is the right path.")
CONFIG_MISMATCH = Rule(
    "config-mismatch", "error", "The tensors contradict the config.", "Use the config that the model was saved with."
)
TENSOR_UNEXPECTED = Rule(
    "tensor-unexpected",
    "warning",
    "The config's model has no place for a tensor, so a loader skips it.",
    "That is normal for the head of another task. Otherwise use the config that the model was saved with.",
)
TENSOR_MISSING = Rule(
    "tensor-missing",
    "error",
    "A tensor or layer that the architecture needs is absent.",
    "A lenient loader leaves it at its initial values. Copy the checkpoint again, or use an earlier one.",
)
WRAPPER_PREFIX = Rule(
    "wrapper-prefix",
    "error",
    "The names have a wrapper's prefix, such as `module.`, that the loader does not expect.",
    "The loader would match none of them. `ckpttool convert SRC DST --unwrap` removes the prefix.",
)
WRAPPER_CLASS = Rule(
    "wrapper-class",
    "warning",
    "The config names a class that wrapped the model in training, which servers such as vLLM do not know.",
    "`ckpttool convert SRC DST --to hf` writes the model's own class.",
    mendable=True,
)
TOKENIZER_BROKEN = Rule(
    "tokenizer-broken",
    "error",
    "A file of the tokenizer is missing, cut short or malformed.",
    "Copy the tokenizer's files again, from the base model if training did not change them.",
)
TOKENIZER_TOO_LARGE = Rule(
    "tokenizer-too-large",
    "error",
    "The tokenizer has ids that the embedding has no row for, so the model fails on those tokens.",
    "Use the tokenizer that the model was trained with, or add rows with `ckpttool convert SRC DST --resize-vocab N`.",
    whole=True,
)
TIE_BROKEN = Rule(
    "tie-broken",
    "error",
    "The config ties two weights that differ.",
    "If they were trained apart, run `ckpttool convert SRC DST --set tie_word_embeddings=false`.",
)

STEP_DOUBTFUL = Rule(
    "step-doubtful",
    "warning",
    "Step counts disagree, in a way that a reset, skipped updates or a script's own counting might explain.",
    "Check that all parts come from one save.",
)
FRESH_OPTIMIZER = Rule(
    "fresh-optimizer",
    "warning",
    "The run is under way, but its optimizer has made no update.",
    "That is right after --reset-optimizer. Otherwise use an earlier checkpoint.",
)
LR_MISMATCH = Rule(
    "lr-mismatch",
    "warning",
    "The optimizer's learning rate is not the one that the scheduler set last.",
    "Check that both come from one save.",
)
OPTIMIZER_MISSING = Rule(
    "optimizer-missing",
    "warning",
    "There is a scheduler but no optimizer.",
    "Training resumes with a new optimizer. Restore its file, or use an earlier checkpoint.",
)
SCHEDULER_MISSING = Rule(
    "scheduler-missing",
    "warning",
    "A scheduler drove the optimizer, but its state was not saved.",
    "The schedule starts again, warm-up included, unless the script sets its step.",
)
SLOT_MISSING = Rule("slot-missing", "error", "Optimizer state that must exist is absent.", USE_EARLIER)
SLOT_SHAPE = Rule(
    "slot-shape", "error", "An optimizer slot does not have its parameter's shape.", f"{_FOREIGN} {USE_EARLIER}"
)
NO_HISTORY = Rule(
    "no-history",
    "warning",
    "Parameters of the optimizer have no moments.",
    "That is normal if they never had a gradient; otherwise their moments restart at zero.",
)
ORPHANED_STATE = Rule(
    "orphaned-state",
    "warning",
    "The optimizer has state that belongs to no weight, or to no parameter group.",
    "Check that the model and the optimizer come from one save.",
)
RNG_INCOMPLETE = Rule(
    "rng-incomplete",
    "warning",
    "The random states do not cover the ranks.",
    "Dropout and data order will differ from the uninterrupted run. Gather the files of every rank.",
    mendable=True,
)
SAMPLES_MISMATCH = Rule(
    "samples-mismatch",
    "warning",
    "The data position does not fit the step and the batch size.",
    "Data will be skipped or repeated. If the batch size or the position was changed on purpose, pass --ignore "
    "samples-mismatch.",
)
DIVERGED = Rule("diverged", "warning", "The last recorded loss is NaN or Inf.", USE_EARLIER)

EXPECT_FAILED = Rule("expect-failed", "error", "The step, dtype, format or optimizer is not what --expect says.")
RESUME_ABORTS = Rule("resume-aborts", "error", "The framework stops when it is resumed with the expected degrees.")
RESUME_CHANGES = Rule(
    "resume-changes", "warning", "The framework resumes with the expected degrees, but silently trains differently."
)
EXPECT_UNKNOWN = Rule("expect-unknown", "warning", "The files do not record what --expect asks about.")

SEAL_BROKEN = Rule("seal-broken", "error", "A file is absent or has changed since it was sealed.", COPY_AGAIN)
UNSEALED_FILE = Rule(
    "unsealed-file",
    "warning",
    "A file was added after sealing.",
    "Remove it, or seal again with `ckpttool seal SRC --force`.",
)
NOT_CHECKED = Rule("not-checked", "error", "One of several paths could not be validated at all; the exit status is 2.")


def general() -> list[Rule]:
    return [rule for rule in globals().values() if isinstance(rule, Rule)]


def is_for_repair(finding: Finding, format_name: str | None) -> bool:
    if finding.severity != "warning":
        return finding.severity == "error"
    # A format's variant, or one inside it, reports rules that another lists.
    own = registry.get(format_name).rules() if format_name else ()
    known = [rule for rule in (*general(), *own) if rule.code == finding.code]
    return any(rule.mendable for rule in known or chain(*catalogue().values()) if rule.code == finding.code)


def catalogue() -> dict[str, list[Rule]]:
    """Every rule, by section: `reading`, `validation`, or the first installed format that reports it."""
    sections = {
        "reading": [rule for rule in vars(faults).values() if isinstance(rule, Rule)],
        "validation": general(),
    }
    for name, adapter in registry.formats().items():
        listed = {rule for rules in sections.values() for rule in rules}
        if new := [rule for rule in dict.fromkeys(adapter.rules()) if rule not in listed]:
            sections[name] = new
    return sections
