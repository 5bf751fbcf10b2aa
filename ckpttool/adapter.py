"""Everything that a format adapter may use. The names that docs/adapters.md shows are stable; the others may change."""

# ruff: noqa: F401
# mypy: implicit-reexport

from . import faults, limits
from .architectures.diffusers import is_diffusers
from .checkpoint.change import Change
from .checkpoint.checkpoint import (
    Checkpoint,
    Checksum,
    Group,
    Layout,
    ModelPart,
    Optimizer,
    Packed,
    Replicas,
    RuleKey,
    TrainerState,
)
from .checkpoint.facts import BETAS, Facts
from .checkpoint.layout import Mesh
from .checkpoint.optimizers import schedulers, schedules
from .checkpoint.optimizers.adam import WEIGHTS_ONLY, Moments, adam_moments, has_trained_state
from .checkpoint.optimizers.kinds import ADAMS, COMMON_SLOTS, KINDS, MASTER_SLOTS, MOMENTS, torch_switches
from .checkpoint.optimizers.masters import with_masters_as_weights
from .checkpoint.optimizers.settings import complete_groups, to_number
from .checkpoint.optimizers.state import (
    adam_step,
    in_torch_terms,
    merge_optimizers,
    sort_groups,
    with_count,
    with_extra_steps,
    zero_moments,
)
from .checkpoint.rearrange import (
    Move,
    drop_weights,
    has_shape_of,
    rearrange,
    rename_weights,
    require_names,
    require_scalar,
    unwrapped_names,
    wrapper_entries,
)
from .engine.decoding import Decoded
from .engine.jobs import Action, Block, Check, Job
from .engine.location import Location, locate, read_ahead
from .engine.measures import Compare, Gap
from .engine.output import Crc32Of, Digest, OutputFile, Segment, json_file, size_of, stream
from .engine.overlay import Changes, overlaid
from .errors import DamagedError, RefusedError, UnsupportedError, UsageError, missing_fact, unknown_choice
from .findings import Finding, Rule
from .format import Format, Match, Option, ReadRequest, Save, WriteRequest
from .mending import Frame, MendRequest, is_torn
from .native import NativeLoader
from .report import Report
from .schema import expect
from .tensors import dtypes, tree_json
from .tensors.build import (
    assemble,
    bytes_of,
    check_shape,
    file_of,
    from_bytes,
    from_numpy,
    full,
    item,
    load_into_memory,
    stored,
)
from .tensors.computed import Box, Kernel, computed, floats
from .tensors.dtypes import DType
from .tensors.elementwise import Operation, cast, map_elements, weighted_sum
from .tensors.inert import Global, Instance, Ordered, Ref, Size, map_tree, nodes_in, walk
from .tensors.interleave import interleave
from .tensors.shapes import round_up, row_major
from .tensors.sharding import Split, even_sizes, require_ranks, stage_layers
from .tensors.source import MemorySource, Reader, Source
from .tensors.spliced import SHORT_BYTES, Excerpt, Wrapping, splice
from .tensors.striped import striped
from .tensors.tensor import Tensor, View, concat, zeros
from .text import natural_order, parse_size, pluralize, shorten
