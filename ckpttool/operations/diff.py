"""How two checkpoints differ, whatever their formats, layouts and namings."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .. import faults
from ..architectures.live_names import with_saved_names
from ..architectures.peft import is_adapter_alone, saved_adapter_name
from ..architectures.recognition import Architecture, recognise
from ..architectures.strict_loading import with_own_spellings
from ..architectures.ties import with_owners
from ..architectures.translation import to_hf_names
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.optimizers.kinds import MOMENTS
from ..checkpoint.rearrange import rename_weights, unwrapped_names
from ..engine.adjacent import runs
from ..engine.jobs import Job
from ..engine.location import PathLike
from ..engine.measures import Compare, Gap
from ..engine.runner import Progress, Resources, run
from ..errors import CkptError, RefusedError, UsageError
from ..quantization import method_of, real_values, settings_of
from ..report import Report
from ..tensors.tensor import Tensor, zeros
from ..text import pluralize, shorten
from ..transforms.naming import Translate
from ..transforms.parts import parts_as_files
from .differences import Difference, Outcome
from .differences.changes import Changes, sum_changes
from .differences.configs import compare_configs
from .differences.files import compare_files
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
    a, b = _in_common_names(a, b, outcome)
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
    return Difference("values", key, message, gap.differing, tensor.numel, *gap[1:3])


def _in_common_names(a: Checkpoint, b: Checkpoint, outcome: Outcome) -> tuple[Checkpoint, Checkpoint]:
    remarks = outcome.remarks
    prefixes = [side.wrapper_prefix or None for side in (a, b)]
    if a.with_aliases().keys() != b.with_aliases().keys():
        plain = [unwrapped_names(side.with_aliases()) for side in (a, b)]
        for index, names in enumerate(plain):
            removed = (old.removesuffix(new) for old, new in names.items() if old != new)
            prefixes[index] = prefixes[index] or next(removed, None)
        a, b = rename_weights(a, plain[0].__getitem__), rename_weights(b, plain[1].__getitem__)
    if prefixes[0] != prefixes[1]:
        remarks += [
            f"{label}'s names have the prefix {p}, which was ignored"
            for label, p in zip("AB", prefixes, strict=True)
            if p
        ]
    if a.with_aliases().keys() != b.with_aliases().keys():
        saved = _as_saved(a, b), _as_saved(b, a)
        if [side.weights.keys() for side in saved] != [a.weights.keys(), b.weights.keys()]:
            remarks.append(
                "tensors were matched by the names that save_pretrained writes, not those of the model's state_dict()"
            )
        a, b = saved
    b = with_owners(b, (owner for alias, owner in a.ties.items() if b.ties.get(owner) == alias))
    found = recognise(a), recognise(b)
    same_names = a.with_aliases().keys() == b.with_aliases().keys()
    report = Report(allow_loss=True)
    if found[0] and found[1] and found[0].family.base == found[1].family.base:
        shapes = [
            [side.weights[n].shape for n in f.vocabulary_names(side)[:1]] for side, f in ((a, found[0]), (b, found[1]))
        ]
        if found[0] == found[1] and same_names and (shapes[0] == shapes[1] or found[0].naming == "hf"):
            return a, b
        known = {key: value for key, value in {**a.config, **b.config}.items() if key != "tie_word_embeddings"}
        a, b = _in_family_names(a, found[0], known, report), _in_family_names(b, found[1], known, report)
        remarks.append("compared in Hugging Face's names, without padding or derived buffers")
    elif a.naming != b.naming and not same_names:
        try:
            a, b = (Translate("torch").apply(side, report) if side.naming else side for side in (a, b))
            remarks.append("compared in PyTorch's names")
        except CkptError as error:
            remarks.append(f"A and B use different frameworks' tensor names, which cannot be matched: {error.message}")
    outcome.not_compared += [entry.message for entry in report.entries if entry.kind == "lost"]
    return a, b


def _as_saved(side: Checkpoint, other: Checkpoint) -> Checkpoint:
    if side.naming:
        return side
    if is_adapter_alone(side.with_aliases()):
        return rename_weights(side, saved_adapter_name)
    try:
        spelled = with_own_spellings(replace(side, config={**other.config, **side.config}), Report())
        return replace(with_saved_names(spelled), config=side.config)
    except RefusedError:
        # A factored moment of fused experts cannot be divided. The differing names are then reported.
        return side


def _in_family_names(side: Checkpoint, found: Architecture, known: Mapping[str, Any], report: Report) -> Checkpoint:
    """Translate to Hugging Face names, keeping unexpected weights and a head that the config calls tied."""
    config = {**known, **side.config}
    if found.naming == "hf":
        config["tie_word_embeddings"] = False
    side = replace(side, config=config)
    return to_hf_names(side, recognise(side) or found, report, keep_unexpected=True)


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
