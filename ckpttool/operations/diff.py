"""How two checkpoints differ, whatever their formats, layouts and namings."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .. import faults
from ..architectures.peft import is_adapter_alone
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.optimizers.kinds import MOMENTS
from ..engine.adjacent import runs
from ..engine.jobs import Job
from ..engine.location import PathLike
from ..engine.measures import Compare, Gap
from ..engine.runner import Progress, Resources, run
from ..errors import UsageError
from ..quantization import method_of, real_values, settings_of
from ..tensors.tensor import Tensor, zeros
from ..text import pluralize, shorten
from ..transforms.parts import parts_as_files
from .differences import Difference, Outcome
from .differences.changes import Changes, sum_changes
from .differences.configs import compare_configs
from .differences.files import compare_files
from .differences.names import in_common_names
from .differences.state import compare_state
from .facts import given_facts
from .opening import Openable, open_model, open_sound


class Comparison(NamedTuple):
    a: str
    b: str
    compared: int
    """Tensors whose values were compared."""
    differences: list[Difference]
    """Structure first, then values from the worst down, then configs, files and trainer state."""
    remarks: list[str]
    not_compared: list[str]
    """What one side's format cannot store, or stores in a way that cannot be compared."""
    changes: Changes = Changes({}, {})
    """The weights' differences by layer and by kind of module. Empty if no weight's values differ."""

    def __bool__(self) -> bool:
        return self.identical

    @property
    def identical(self) -> bool:
        """Equal, within any tolerance that was given, in all but `not_compared`."""
        return not self.differences

    def to_json(self) -> dict[str, Any]:
        differences = [difference._asdict() for difference in self.differences]
        changes = {key: {n: c._asdict() for n, c in each.items()} for key, each in self.changes._asdict().items()}
        fields = {**self._asdict(), "differences": differences, "changes": changes}
        return {"schema_version": 1, "identical": self.identical, **fields}


def diff(
    a: Openable,
    b: Openable,
    *,
    weights_only: bool = False,
    atol: float = 0.0,
    rtol: float = 0.0,
    source_format: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    assume: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
    cluster: str | None = None,
    **options: Any,
) -> Comparison:
    """Compare two checkpoints. Values differ if `|a - b| > atol + rtol * |b|`; with a tolerance, dtypes may too."""
    if not (atol >= 0 and rtol >= 0):
        raise UsageError("--atol and --rtol cannot be negative")
    opener = open_model if weights_only else open_sound
    opened = [
        opener(path, source_format, None, given_facts(config, assume, shared=assume or ()), options) for path in (a, b)
    ]
    resources = Resources(jobs, memory, progress, cluster)
    comparison = compare(opened[0].checkpoint, opened[1].checkpoint, resources, weights_only, atol, rtol)
    return comparison._replace(remarks=[*opened[0].remarks(), *opened[1].remarks(), *comparison.remarks])


def compare(
    a: Checkpoint, b: Checkpoint, resources: Resources, weights_only: bool = False, atol: float = 0.0, rtol: float = 0.0
) -> Comparison:
    outcome = Outcome()
    remarks = outcome.remarks
    a, b = _with_parts_alike(a, b), _with_parts_alike(b, a)
    if (is_adapter := is_adapter_alone(a.weights)) != is_adapter_alone(b.weights):
        label = "A" if is_adapter else "B"
        remarks.append(f"{label} is only an adapter; to see what it changes, compare its `convert --merge-lora` output")
    if weights_only:
        a, b = (replace(side, optimizers=[], extras={}) for side in (a, b))
    if settings_of(a.config) != settings_of(b.config) or a.weights.keys() != b.weights.keys():
        methods, (a, b) = [method_of(side.config) for side in (a, b)], map(real_values, (a, b))
        for label, method, side in zip("AB", methods, (a, b), strict=True):
            if method and not method_of(side.config):
                remarks.append(f"{label} is quantized by {method}, and its real values were compared")
    compare_configs(a, b, outcome, weights_only=weights_only, any_dtype=bool(atol or rtol))
    compare_files(a, b, outcome, resources, weights_only=weights_only, any_dtype=bool(atol or rtol))
    a, b = in_common_names(a, b, outcome)
    ours, theirs = _tensors(a, b), _tensors(b, a)
    structure = [Difference("only in A", key, "only in A") for key in ours if key not in theirs]
    structure += [Difference("only in B", key, "only in B") for key in theirs if key not in ours]
    if one_sided := a.ties.items() ^ b.ties.items():
        remarks.append(
            f"only one side records as tied: {shorten(sorted(f'{alias} to {owner}' for alias, owner in one_sided))}"
        )
    pairs, recast = {}, []
    for key in (key for key in ours if key in theirs):
        x, y = ours[key], theirs[key]
        if x.shape != y.shape:
            structure.append(Difference("shape", key, f"shape {list(x.shape)} against {list(y.shape)}"))
            continue
        name = key.removeprefix("model/")
        if x.dtype != y.dtype and (name in a.widened) == (name in b.widened):
            recast.append(Difference("dtype", key, f"dtype {x.dtype} against {y.dtype}"))
        pairs[key] = (x, y)
    if recast and (atol or rtol):
        remarks.append(f"{pluralize(len(recast), 'tensor')} differ in dtype, and were compared by value")
    else:
        structure += recast
    suspects = _not_shown_equal(pairs, Compare(atol, rtol), resources)
    results = run([Job(Compare(atol, rtol), pair) for pair in suspects.values()], resources).values
    values = [
        _values_differ(key, x, gap)
        for (key, (x, _)), gaps in zip(suspects.items(), results, strict=True)
        for gap in gaps or ()
        if gap.differing
    ]
    values += _drifted_replicas(a, b, pairs.keys() - {found.name for found in values}, Compare(atol, rtol), resources)
    values.sort(key=lambda difference: -(difference.max_abs or 0))
    if not weights_only:
        compare_state(a, b, outcome)
    differences = [*structure, *values, *outcome.differences]
    changes = sum_changes(pairs, {found.name for found in values}, resources)
    return Comparison(a.path, b.path, len(pairs), differences, remarks, outcome.not_compared, changes)


def _with_parts_alike(side: Checkpoint, other: Checkpoint) -> Checkpoint:
    """A format with no place for parts carries their files."""
    is_carried = any(path in other.files for part in side.parts.values() for path in part.stored)
    return parts_as_files(side) if is_carried else side


def _not_shown_equal(
    pairs: dict[str, tuple[Tensor, Tensor]], measure: Compare, resources: Resources
) -> dict[str, tuple[Tensor, Tensor]]:
    """Small tensors that lie end to end on both sides are first compared together."""
    keys, found = list(pairs), list(runs(pairs.values()))
    results = run([Job(measure, each.joined) for each in found], resources).values if found else []
    equal = {
        key
        for each, (gap,) in zip(found, results, strict=True)
        if not gap.differing
        for key in keys[each.start : each.stop]
    }
    return {key: pair for key, pair in pairs.items() if key not in equal}


def _drifted_replicas(
    a: Checkpoint, b: Checkpoint, keys: Collection[str], measure: Compare, resources: Resources
) -> list[Difference]:
    """Compare the copies on other ranks, if both sides have the same layout. `weights` has only the first copy."""
    if (a.format, a.layout) != (b.format, b.layout):
        return []
    ours, theirs = _later_copies(a), _later_copies(b)
    pairs = [
        (key, label, x, y)
        for (key, label), parts in ours.items()
        if key in keys and [x.shape for x in parts] == [y.shape for y in theirs.get((key, label), ())]
        for x, y in zip(parts, theirs[key, label], strict=True)
    ]
    results = run([Job(measure, (x, y)) for _, _, x, y in pairs], resources).values if pairs else []
    return [
        _values_differ(key, x, gap, f" in the copy on {label}")
        for (key, label, x, _), gaps in zip(pairs, results, strict=True)
        for gap in gaps or ()
        if gap.differing
    ]


def _later_copies(checkpoint: Checkpoint) -> dict[tuple[str, str], list[Tensor]]:
    """The replicas after the first, by flat key and label. A rank may hold several parts of one tensor."""
    copies: dict[tuple[str, str], list[Tensor]] = {}
    for replicas in checkpoint.replicas:
        if replicas.rule.code == faults.REPLICAS_DIFFER.code:
            for label, copy in replicas.copies[1:]:
                copies.setdefault((replicas.key, label), []).append(copy)
    return copies


def _values_differ(key: str, tensor: Tensor, gap: Gap, where: str = "") -> Difference:
    message = f"{gap.differing:,} of {tensor.numel:,} values differ{where}"
    return Difference("values", key, message, gap.differing, tensor.numel, gap.largest, gap.largest_relative)


def _tensors(side: Checkpoint, other: Checkpoint) -> dict[str, Tensor]:
    """The tensors to compare, by flat key. No step counters, and aliases only where the sides tie differently."""
    aliases = {
        f"model/{alias}": side.weights[owner]
        for alias, owner in side.ties.items()
        if alias in other.weights or other.ties.get(alias, owner) != owner
    }
    tensors = {**_unstarted_moments(side, other), **side.tensors(), **aliases}
    return {
        key: t
        for key, t in tensors.items()
        if not (key.startswith("optim/") and key.endswith("/step") and t.numel == 1)
    }


def _unstarted_moments(side: Checkpoint, other: Checkpoint) -> dict[str, Tensor]:
    """Adam has no entry for a parameter until its first update, and some formats store zeros in its place."""
    return {
        f"optim/{name}/{slot}": zeros(theirs.dtype, theirs.shape)
        for optimizer, twin in zip(side.optimizers, other.optimizers, strict=False)
        for name in optimizer.params
        if optimizer.state and not optimizer.state.get(name)
        for slot, theirs in twin.state.get(name, {}).items()
        if slot in MOMENTS and isinstance(theirs, Tensor)
    }
