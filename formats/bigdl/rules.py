"""What only a BigDL checkpoint can have wrong."""

from ckpttool.adapter import Rule

NO_HISTORY = Rule(
    "bigdl-no-history", "note", "The snapshot holds no momentum or Adam moments, as is normal for BigDL's trainers."
)
HISTORY_IGNORED = Rule(
    "bigdl-history-ignored", "note", "The snapshot holds optimizer history, which BigDL clears when it resumes."
)
HISTORY_MISMATCH = Rule(
    "bigdl-history-mismatch",
    "error",
    "An optimizer file does not fit the model beside it.",
    "Remove the optimizer file if it belongs to another run.",
)
NO_PARTNER = Rule(
    "bigdl-no-partner",
    "warning",
    "A model.N lacks the state or optimizer file that a resume takes its counters from.",
    "Copy the other files of that iteration beside it, or use an earlier snapshot.",
)
NOT_A_MODEL = Rule(
    "bigdl-not-a-model",
    "error",
    "A BigDL file holds trainer state, an optimizer or bare arrays, and its model is not beside it.",
    "Open the model.N or the protobuf model that it belongs to.",
)
FLAT_VECTOR = Rule(
    "bigdl-flat-vector",
    "error",
    "The parameters of a training snapshot do not tile its flat vector.",
    "The file is damaged, or has a custom layer whose parameters are not named weight and bias.",
)

ALL = (NO_HISTORY, HISTORY_IGNORED, HISTORY_MISMATCH, NO_PARTNER, NOT_A_MODEL, FLAT_VECTOR)
