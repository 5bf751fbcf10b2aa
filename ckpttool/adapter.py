"""Everything that a format adapter may use. docs/adapters.md shows how."""

from . import faults, limits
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
from .model import dtypes, tree_json
from .model.build import assemble, bytes_of, checked_shape, file_of, from_bytes, from_numpy, full, item, loaded, stored
from .model.checkpoint import Checkpoint, Checksum, Group, Layout, Optimizer, Packed, Replicas, TrainerState
from .model.dtypes import DType
from .model.elementwise import Operation, cast, mapped, weighted_sum
from .model.facts import Facts
from .model.inert import Global, Instance, Ordered, Ref, Size, rebuilt, walk
from .model.interleave import interleave
from .model.optimizer_settings import complete_groups
from .model.rearrange import (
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
from .model.shapes import round_up, row_major
from .model.sharding import Split, even_sizes, require_ranks, stage_layers
from .model.source import MemorySource, Reader, Source
from .model.striped import striped
from .model.tensor import Tensor, View, concat, zeros
from .report import Report
from .schema import expect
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
