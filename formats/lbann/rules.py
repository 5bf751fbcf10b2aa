"""What only an LBANN checkpoint can have wrong."""

from ckpttool.adapter import Rule

NOT_RESUMED = Rule(
    "lbann-not-resumed",
    "warning",
    "LBANN would not resume from its newest checkpoint: it would start afresh, use an older one, or abort.",
    "`ckpttool reshard SRC DST --to lbann` writes a checkpoint that it picks up.",
    whole=True,
    mendable=True,
)
CANNOT_TRAIN = Rule(
    "lbann-cannot-train",
    "warning",
    "The model has sharded weights or empty blocks with filler, on which LBANN's own loader fails.",
    "Write the weights with `ckpttool convert SRC DST --to lbann --weights-only`, and start from them with the "
    "load_model callback.",
)
STATE_MISSING = Rule(
    "lbann-state-missing",
    "warning",
    "RNG or data reader files are absent, so an exact resume is impossible.",
    "Copy them from where the checkpoint was written, or give a complete checkpoint as --template.",
)
SAMPLE_STRIDE = Rule(
    "lbann-sample-stride",
    "warning",
    "The stored sample stride is not the number of ranks, so ranks would read overlapping or incomplete samples.",
    "Look for missing rank folders; if none is missing, `ckpttool reshard SRC DST --dp N` sets the stride. "
    "For a Distconv run, pass --assume io_partitions=N.",
)
ADAM_POWERS = Rule(
    "lbann-adam-powers", "note", "Adam's powers of beta stand for another number of updates than the trainer's step."
)
OLD_LAYOUT = Rule(
    "lbann-old-layout",
    "warning",
    "The folder has optimizer or trainer files of LBANN 0.101 or older, of which only the weights are read.",
)

ALL = (NOT_RESUMED, CANNOT_TRAIN, STATE_MISSING, SAMPLE_STRIDE, ADAM_POWERS, OLD_LAYOUT)
