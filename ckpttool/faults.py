"""The rules that any format can break while it is read. A format's own rules live with the format."""

from collections.abc import Iterator
from contextlib import contextmanager

from .errors import CkptError, DamagedError, InternalError
from .findings import Rule

COPY_AGAIN = "Copy it again from where it was written, or use an earlier checkpoint."
USE_EARLIER = "Use an earlier checkpoint."

FILE_MISSING = Rule("file-missing", "error", "A file that the checkpoint needs is absent.", COPY_AGAIN)
CONFIG_MISSING = Rule(
    "config-missing",
    "error",
    "The config that transformers or PEFT saved with the weights is gone. Trainer resumes, but from_pretrained fails.",
    "Copy it from another checkpoint of the run, or from the model that the run started with.",
    whole=True,
)
FILE_EMPTY = Rule("file-empty", "error", "A file has no bytes.", COPY_AGAIN)
TRUNCATED = Rule("truncated", "error", "A file is shorter than its own structure says.", COPY_AGAIN)
LFS_POINTER = Rule(
    "lfs-pointer", "error", "A file is a Git LFS pointer.", "Run `git lfs pull` in the repository to get the data."
)
WEB_PAGE = Rule(
    "web-page",
    "error",
    "A file is a web page from a failed download.",
    "Check the address and login, and download it again.",
)
UNRECOGNISED = Rule(
    "unrecognised",
    "error",
    "A file is in no known format.",
    "`ckpttool formats` lists what can be read; --from forces one.",
)
MALFORMED = Rule("malformed", "error", "A file breaks the rules of its format.", COPY_AGAIN)
QUANTIZED_BROKEN = Rule(
    "quantized-broken",
    "error",
    "A quantized weight lacks a part, or its parts do not fit one another or the config.",
    "Copy the checkpoint again, and use the config that it was saved with.",
)
OVER_LIMIT = Rule(
    "over-limit", "error", "A size, count or depth is far beyond any real checkpoint.", "Do not trust this file."
)
UNSAFE_PATH = Rule(
    "unsafe-path", "error", "A name inside the checkpoint leads outside its folder.", "Do not trust this file."
)
UNSAFE_PICKLE = Rule(
    "unsafe-pickle",
    "error",
    "A pickle names a function that runs code or touches the system.",
    "Nothing was run. Do not load this file with torch.load or pickle.",
)
UNKNOWN_CALL = Rule(
    "unknown-call",
    "warning",
    "A pickle calls something that is not known to be safe.",
    "Load it only if you trust its author. To convert it, pass --keep-calls to keep those calls, or --allow-loss to "
    "drop them.",
)
CHECKSUM = Rule("checksum", "error", "Stored bytes do not match their checksum.", COPY_AGAIN)
UNCHECKED = Rule("unchecked", "note", "The file was saved with its checksums turned off.")
INDEX_CONFLICT = Rule(
    "index-conflict", "error", "An index contradicts the files beside it.", "Remove the files left by the other save."
)
UNFINISHED = Rule("unfinished-save", "error", "A save was interrupted, or is still being written.", USE_EARLIER)
RANK_MISSING = Rule(
    "rank-missing", "error", "The files of a rank are absent.", "Gather the files of every rank into one folder."
)
RANK_DUPLICATE = Rule(
    "rank-duplicate", "error", "Two files claim the same rank, or hold another rank's data.", COPY_AGAIN
)
SHARDS_DO_NOT_TILE = Rule(
    "shard-tiling", "error", "The shards of a tensor leave a gap, overlap or do not fit.", COPY_AGAIN
)
LAYOUT_MISMATCH = Rule(
    "layout-mismatch", "error", "The recorded degrees of parallelism do not match the files.", COPY_AGAIN
)
STEP_MISMATCH = Rule("step-mismatch", "error", "Parts of the checkpoint come from different steps.", USE_EARLIER)
REPLICAS_DIFFER = Rule(
    "replicas-differ", "error", "Copies of a tensor that must be equal are not.", "--allow-loss keeps the first copy."
)
REPLICAS_DRIFTED = Rule(
    "replicas-drifted",
    "warning",
    "Copies of a tensor differ between ranks, because this kind of run does not keep them equal.",
    "--allow-loss keeps the first copy.",
)
TRAINED_PADDING = Rule("trained-padding", "note", "Vocabulary rows beyond the true size hold trained values.")
STATISTICS_DIFFER = Rule(
    "statistics-differ", "note", "Per-rank statistics differ, as is normal; the first rank's are used."
)
STEPS_MERGED = Rule(
    "steps-merged", "note", "Weights that are fused had different step counts; the first one's is used."
)
LEFT_OUT = Rule("left-out", "warning", "Stored numbers cannot be read as a tensor, and a write would lose them.")
ONE_RANK = Rule("one-rank", "warning", "The file is one rank's share of a checkpoint.", "Open the folder of all ranks.")
ASSUMED = Rule("assumed", "note", "A value that the files do not record was taken from a default.")
ORDER_ASSUMED = Rule(
    "order-assumed", "note", "The files do not record the order of the layers, so the default was taken."
)
LAST_RANK_ASSUMED = Rule(
    "last-rank-assumed",
    "warning",
    "Nothing shows that the files of the last ranks are there; without them the tensors would just be smaller.",
    "Put the model's config.json beside them, or pass --assume world_size=N.",
)
SOURCE_CHANGED = Rule(
    "source-changed",
    "error",
    "A file changed while it was being read.",
    "Wait until its writer has finished, and run again.",
)


@contextmanager
def attribute_errors(file: object) -> Iterator[None]:
    """Add `file` to a `DamagedError` that has none, and turn unexpected exceptions into `InternalError`."""
    try:
        yield
    except DamagedError as error:
        error.file = error.file or str(file)
        raise
    except (CkptError, OSError, MemoryError):
        raise
    except Exception as error:
        raise InternalError.of(error, file) from error
