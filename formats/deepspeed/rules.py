"""What can be wrong with a DeepSpeed checkpoint in particular."""

from ckpttool.adapter import Rule

UNGATHERED = Rule(
    "zero-ungathered",
    "error",
    "Weights have shape [0]: ZeRO-3 saved its placeholders without gathering them.",
    "The values are in the ZeRO files of all ranks: convert the folder that holds those.",
)
ONE_RANK = Rule(
    "zero-one-rank", "error", "A file is one rank's part of a ZeRO checkpoint.", "Open the folder that holds the file."
)
LATEST = Rule(
    "deepspeed-latest",
    "warning",
    "`latest` is missing or names an older save, so DeepSpeed would not resume from this one.",
    "Write the folder's name into that file, or pass the tag to load_checkpoint.",
    mendable=True,
)
FROZEN_EXCLUDED = Rule(
    "deepspeed-frozen-excluded",
    "warning",
    "The checkpoint was saved with exclude_frozen_parameters.",
    "Take the frozen weights from the base model.",
)
SCHEDULER_LOST = Rule(
    "deepspeed-scheduler-lost",
    "warning",
    "The run had a scheduler, but its state was saved as None.",
    "Pass the scheduler to deepspeed.initialize; to resume from here, advance it to the step yourself.",
    mendable=True,
)
OPAQUE_STATE = Rule(
    "deepspeed-opaque-state",
    "warning",
    "Optimizer state does not have one value for each weight, so it cannot be divided among parameters.",
    "The weights can still be exported.",
)
UNIVERSAL_LOADER = Rule(
    "deepspeed-universal-loader",
    "warning",
    "DeepSpeed's universal loader will not restore all that the checkpoint holds.",
    "`ckpttool reshard SRC DST --to deepspeed` writes files that it restores in full.",
)
REWARD_MODEL = Rule("deepspeed-chat-reward", "note", "The folder holds a DeepSpeed-Chat reward or critic model.")

ALL = (UNGATHERED, ONE_RANK, LATEST, FROZEN_EXCLUDED, SCHEDULER_LOST, OPAQUE_STATE, UNIVERSAL_LOADER, REWARD_MODEL)
