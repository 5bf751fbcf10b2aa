"""Everything that a format adapter may use. docs/adapters.md shows how."""

from . import faults, limits
from .checkpoint.checkpoint import Checkpoint, Checksum, Group, Layout, Optimizer, Packed, Replicas, TrainerState
from .checkpoint.facts import Facts
from .checkpoint.optimizers.settings import complete_groups
from .checkpoint.rearrange import (
    Move,
    follows,
    rearrange,
    renamed,
    require_names,
    require_scalar,
    unwrapped_names,
    without,
    wrapper_entries,
)
from .engine.jobs import Action, Block, Check, Job
from .engine.location import Location, locate, read_ahead
from .engine.measures import Compare, Gap
from .engine.output import Crc32Of, Digest, OutputFile, Segment, json_file, size_of, stream
from .errors import (
    DamagedError,
    RefusedError,
    UnsupportedError,
    UsageError,
    missing_fact,
    unknown_choice,
)
from .findings import Finding, Rule
from .format import Format, Match, Option, ReadRequest, Save, WriteRequest
from .report import Report
from .schema import expect
from .tensors import dtypes, tree_json
from .tensors.build import (
    assemble,
    bytes_of,
    checked_shape,
    file_of,
    from_bytes,
    from_numpy,
    full,
    item,
    loaded,
    stored,
)
from .tensors.dtypes import DType
from .tensors.elementwise import Operation, cast, mapped, weighted_sum
from .tensors.inert import Global, Instance, Ordered, Ref, Size, rebuilt, walk
from .tensors.interleave import interleave
from .tensors.shapes import round_up, row_major
from .tensors.sharding import Split, even_sizes, require_ranks, stage_layers
from .tensors.source import MemorySource, Reader, Source
from .tensors.striped import striped
from .tensors.tensor import Tensor, View, concat, zeros
from .text import counted, natural_order, parse_size, some

__all__ = [
    "Action",
    "Block",
    "Check",
    "Checkpoint",
    "Checksum",
    "Compare",
    "Crc32Of",
    "DType",
    "DamagedError",
    "Digest",
    "Facts",
    "Finding",
    "Format",
    "Gap",
    "Global",
    "Group",
    "Instance",
    "Job",
    "Layout",
    "Location",
    "Match",
    "MemorySource",
    "Move",
    "Operation",
    "Optimizer",
    "Option",
    "Ordered",
    "OutputFile",
    "Packed",
    "ReadRequest",
    "Reader",
    "Ref",
    "RefusedError",
    "Replicas",
    "Report",
    "Rule",
    "Save",
    "Segment",
    "Size",
    "Source",
    "Split",
    "Tensor",
    "TrainerState",
    "UnsupportedError",
    "UsageError",
    "View",
    "WriteRequest",
    "assemble",
    "bytes_of",
    "cast",
    "checked_shape",
    "complete_groups",
    "concat",
    "counted",
    "dtypes",
    "even_sizes",
    "expect",
    "faults",
    "file_of",
    "follows",
    "from_bytes",
    "from_numpy",
    "full",
    "interleave",
    "item",
    "json_file",
    "limits",
    "loaded",
    "locate",
    "mapped",
    "missing_fact",
    "natural_order",
    "parse_size",
    "read_ahead",
    "rearrange",
    "rebuilt",
    "renamed",
    "require_names",
    "require_ranks",
    "require_scalar",
    "round_up",
    "row_major",
    "size_of",
    "some",
    "stage_layers",
    "stored",
    "stream",
    "striped",
    "tree_json",
    "unknown_choice",
    "unwrapped_names",
    "walk",
    "weighted_sum",
    "without",
    "wrapper_entries",
    "zeros",
]
