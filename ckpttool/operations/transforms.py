"""The pure changes that a user can ask for on the way: selecting, renaming, casting, leaving state behind."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from ..architectures.loading import float32_weights
from ..architectures.quantized import quantized_sets, scale_names
from ..architectures.side_files import drop_files
from ..checkpoint.checkpoint import Checkpoint, TrainerState
from ..checkpoint.optimizers.kinds import MASTER_SLOTS
from ..checkpoint.rearrange import renamed, require_names, unwrapped_names, without, wrapper_entries
from ..errors import RefusedError, UsageError
from ..format import Format
from ..report import Report
from ..tensors import dtypes
from ..tensors.elementwise import cast
from ..tensors.tensor import Tensor
from ..text import counted, some
from .masters import checked_master, with_whole_masters

_DIVISORS = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum", "exp_inf")
"""An update divides by these slots, so rounding one to zero would blow it up."""


def unwrap(checkpoint: Checkpoint, report: Report) -> Checkpoint:
    """Take wrapper prefixes off the names, where the format's reader has not."""
    if entries := wrapper_entries(checkpoint.with_aliases()):
        report.add("dropped", f"{some(entries)}, which belongs to the wrapper and not to the model")
    plain = unwrapped_names(checkpoint.with_aliases())
    return renamed(without(checkpoint, entries), plain.__getitem__)


def selected(checkpoint: Checkpoint, include: Sequence[str], exclude: Sequence[str], report: Report) -> Checkpoint:
    """Keep the tensors whose names match `include`, if given, and not `exclude`."""
    if not include and not exclude:
        return checkpoint
    names, wrapper = selectable(checkpoint), checkpoint.details.get("wrapper prefix", "")

    def matching(pattern: str) -> set[str]:
        keys = {
            key
            for key, name in names.items()
            if name == pattern
            or fnmatchcase(name, pattern)
            or fnmatchcase(key, pattern)
            or fnmatchcase(wrapper + name, pattern)
        }
        if not keys:
            report.add("note", f"the pattern {pattern} matches no tensor")
        return keys

    kept = set[str]().union(*map(matching, include)) if include else set(names)
    kept = kept.difference(*map(matching, exclude))
    gone = {key: name for key, name in names.items() if key not in kept}
    if not kept:
        raise UsageError(
            "no tensor is left by --include and --exclude", remedy=f"The names are like {some(names.values())}."
        )
    for members in quantized_sets(checkpoint):
        if 0 < sum(f"model/{name}" in gone for name in members) < len(members):
            raise RefusedError(f"{some(members, 5)} are one quantized weight", remedy="Keep all of them, or none.")
    if gone:
        require_names(checkpoint, "to leave out the state of excluded weights")
        report.add("dropped", f"{counted(len(gone), 'tensor')}, as asked: {some(gone.values())}")
    extras = {name: tensor for name, tensor in checkpoint.extras.items() if f"extra/{name}" in kept}
    weights = dict.fromkeys(name for key, name in gone.items() if key.startswith("model/"))
    return replace(without(checkpoint, weights), extras=extras)


def selectable(checkpoint: Checkpoint) -> dict[str, str]:
    """The name of each weight, alias and extra tensor, by its flat key."""
    kinds = {"model": checkpoint.with_aliases(), "extra": checkpoint.extras}
    return {f"{kind}/{name}": name for kind, names in kinds.items() for name in names}


def with_new_names(checkpoint: Checkpoint, rename: Mapping[str, str], report: Report | None = None) -> Checkpoint:
    """Replace each regular expression, in order, in every name."""

    def new_name(name: str) -> str:
        for pattern, replacement in rename.items():
            try:
                name = re.sub(pattern, replacement, name)
            except (re.error, IndexError) as error:
                raise UsageError(f"--rename {pattern}={replacement} is not a valid substitution: {error}") from None
        return name

    result = renamed(checkpoint, new_name) if rename else checkpoint
    if rename and report and list(result.with_aliases()) == list(checkpoint.with_aliases()):
        report.add("note", f"--rename changed nothing; the names are like {some(checkpoint.weights, 2)}")
    return result


def _float_type(name: str) -> dtypes.DType:
    dtype = dtypes.parse(name)
    if not dtype.is_float or dtype.name == "float8_e8m0fnu":
        raise UsageError(
            f"only floats are cast, and {dtype} is no float type to cast to", remedy="Try fp32, bf16 or fp16."
        )
    return dtype


def widens(checkpoint: Checkpoint, name: str) -> bool:
    size = _float_type(name).itemsize
    return any(t.dtype.is_float and t.dtype.itemsize < min(size, 4) for t in checkpoint.weights.values())


def with_dtype(checkpoint: Checkpoint, name: str, report: Report, *, trains_masters: bool = False) -> Checkpoint:
    """Cast float weights. Where a wider type is asked for, master weights replace their rounded copies.

    What the model keeps in float32 stays so, unless it is trained and the target `trains_masters` in its place.
    """
    dtype = _float_type(name)
    quantized = {member for members in quantized_sets(checkpoint) for member in members} | set(scale_names(checkpoint))
    quantized |= {name for name, form in checkpoint.packed.items() if form.kind == "quantized"}
    masters = checkpoint.masters()
    changed, from_master, kept = [], [], []
    precise = float32_weights(checkpoint.config, checkpoint.weights, dtype.name) if dtype.itemsize < 4 else set()
    precise.difference_update(*(optimizer.params for optimizer in checkpoint.optimizers if trains_masters))

    def convert(name: str, tensor: Tensor) -> Tensor:
        if not tensor.dtype.is_float or tensor.dtype == dtype or name in quantized:
            return tensor
        if name in precise:
            kept.append(name)
            return cast(tensor, dtypes.FLOAT32, name)
        if name in masters and dtype.itemsize > tensor.dtype.itemsize:
            from_master.append(name)
            return cast(checked_master(masters[name], tensor, name), dtype, name)
        changed.append(name)
        return cast(tensor, dtype, name)

    weights = {name: convert(name, tensor) for name, tensor in checkpoint.weights.items()}
    if sparse := [name for name in changed if name in checkpoint.packed]:
        report.lose(f"the sparse tensors {some(sparse)} must be densified to be cast")
    if changed:
        report.add("cast", f"{counted(len(changed), 'tensor')} to {dtype}")
    if kept:
        report.add("note", f"{some(kept)} stay in float32, as the model keeps them when it runs in {dtype}")
    if from_master:
        report.add("cast", f"{counted(len(from_master), 'tensor')} to {dtype}, taken from the master weights")
    elif changed and any(
        MASTER_SLOTS.intersection(o.state.get(name, ())) for o in checkpoint.optimizers for name in o.unnamed
    ):
        report.add("note", "the master weights were not used, because they have no parameter names")
    if changed and dtype.itemsize == 1:
        report.add("note", "every float weight is rounded with no scales, which is not quantization")
    if changed and checkpoint.extras:
        report.add("note", f"tensors beside the model are not cast: {some(checkpoint.extras)}")
    if changed and (parts := [path for path in checkpoint.files if path.endswith((".safetensors", ".bin", ".pt"))]):
        report.add("note", f"the files {some(parts)} are copied as they are, and not cast")
    if quantized:
        report.add("note", f"quantized weights and their scales are not cast: {some(sorted(quantized))}")
    config = _with_dtype_fields(checkpoint.config, dtype.name)
    packed = {name: form for name, form in checkpoint.packed.items() if name not in sparse}
    checkpoint = with_whole_masters(checkpoint, {*changed, *from_master})
    return replace(checkpoint, weights=weights, config=config, packed=packed)


def with_originals_as_masters(narrowed: Checkpoint, original: Checkpoint, report: Report) -> Checkpoint:
    """Trained float32 weights that were cast to a narrower type go on as their own masters."""
    precise = {
        name: weight
        for name, weight in original.weights.items()
        if weight.dtype == dtypes.FLOAT32 and narrowed.weights[name].dtype.itemsize < 4
    }
    optimizers = []
    for optimizer in narrowed.optimizers:
        trained = (name for name in (*optimizer.state, *optimizer.params) if name in precise)
        entries = {name: {"master": precise[name], **optimizer.state.get(name, {})} for name in trained}
        optimizers.append(replace(optimizer, state=optimizer.state | entries))
        if entries:
            report.add("note", "the float32 weights become the master weights")
    return replace(narrowed, optimizers=optimizers)


def _with_dtype_fields(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    result = {key: name if key in ("dtype", "torch_dtype") else value for key, value in config.items()}
    parts = (key for key, value in config.items() if key.endswith("_config") and isinstance(value, dict))
    return result | {key: _with_dtype_fields(config[key], name) for key in parts if key != "quantization_config"}


def with_state_dtype(checkpoint: Checkpoint, name: str, report: Report) -> Checkpoint:
    """Cast optimizer slots. Scalars such as `step`, and master weights, keep their type."""
    dtype = _float_type(name)
    codes = (key for key, o, parameter, slot in checkpoint.slots() if o.state[parameter][slot].dtype == dtypes.UINT8)
    if quantized := [*checkpoint.nested_state(), *codes]:
        message = f"the optimizer keeps {some(quantized, 2)} in a form of its own, which cannot be cast"
        raise RefusedError(message, remedy="Leave out --state-dtype.")
    optimizers = [
        replace(old, state={name: dict(slots) for name, slots in old.state.items()}) for old in checkpoint.optimizers
    ]
    result, count = replace(checkpoint, optimizers=optimizers), 0
    for key, optimizer, parameter, slot in list(result.slots()):
        tensor = optimizer.state[parameter][slot]
        if tensor.ndim and tensor.dtype.is_float and tensor.dtype != dtype and slot not in (*MASTER_SLOTS, "step"):
            optimizer.state[parameter][slot] = cast(tensor, dtype, key, keep_nonzero=slot in _DIVISORS)
            count += 1
    if count:
        report.add("cast", f"{counted(count, 'optimizer tensor')} to {dtype}")
    return result


def weights_only(checkpoint: Checkpoint, report: Report) -> Checkpoint:
    if not checkpoint.weights:
        remedy = "Pass --with-state to keep what it does hold."
        raise RefusedError("it holds no weights, so the output would be empty", file=checkpoint.path, remedy=remedy)
    state = {
        "optimizer state": checkpoint.optimizers,
        "the scheduler": checkpoint.trainer.scheduler,
        "RNG state": checkpoint.trainer.rng,
        "the step": checkpoint.trainer.step is not None,
        f"other tensors ({some(checkpoint.extras)})": checkpoint.extras,
    }
    if left := [what for what, present in state.items() if present]:
        report.add("dropped", f"{', '.join(left)}: only weights are written")
    replicas = [copies for copies in checkpoint.replicas if copies.key.startswith("model/")]
    return replace(checkpoint, optimizers=[], trainer=TrainerState(), extras={}, replicas=replicas)


def keeps_files(target: Format, with_state: bool) -> bool:
    return "files" in target.keeps and (with_state or not target.is_container)


def fitted_to(checkpoint: Checkpoint, target: Format, with_state: bool, report: Report) -> Checkpoint:
    """Account for each part of the checkpoint that the target cannot store."""
    cannot = f"{target.name} cannot store"
    if checkpoint.packed and "packed" not in target.keeps:
        report.lose(
            f"{cannot} sparse or quantized tensors, so {some(checkpoint.packed)} must be densified or dequantized"
        )
        checkpoint = replace(checkpoint, packed={})
    if "optimizer" not in target.keeps and any(optimizer.state for optimizer in checkpoint.optimizers):
        report.lose(f"{cannot} optimizer state", "Pass --weights-only if only the weights are wanted.")
    if "masters" in target.keeps:
        checkpoint = with_whole_masters(checkpoint, checkpoint.weights)
    if checkpoint.extras and "extras" not in target.keeps:
        report.lose(f"{cannot} the tensors {some(checkpoint.extras)}", "Leave them out with --exclude.")
    if checkpoint.format != target.name and target.name not in checkpoint.native:
        if checkpoint.trainer.scheduler and "scheduler" not in target.keeps:
            report.add("dropped", f"the scheduler's state, which {cannot}")
        if checkpoint.trainer.rng and "rng" not in target.keeps:
            report.add("dropped", f"RNG state, which {cannot}")
    if checkpoint.ties and not with_state and target.state == "on request":
        report.add("note", f"tied tensors are stored once, and recorded in the metadata: {some(checkpoint.ties)}")
    if checkpoint.files and not keeps_files(target, with_state):
        checkpoint = drop_files(checkpoint, report, resumes=with_state and checkpoint.has_state)
    foreign = [name for name in checkpoint.native if name not in (target.name, *target.native_keys)]
    if with_state and foreign and "native" not in target.keeps:
        report.add("dropped", f"whatever only {some(foreign)} has a place for")
    return checkpoint
