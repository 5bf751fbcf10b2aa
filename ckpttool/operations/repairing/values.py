"""Repairs of an opened checkpoint: its tensors, and its optimizer as a whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ... import faults
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.optimizers.kinds import MASTER_SLOTS
from ...engine.jobs import Action, Block, Job
from ...engine.measures import Compare
from ...engine.resources import Resources
from ...engine.runner import run
from ...errors import RefusedError
from ...findings import Finding
from ...report import Report
from ...tensors.elementwise import cast
from ...tensors.tensor import Tensor
from ...tensors.values import all_finite
from ...text import shorten
from ...transforms.editing.optimizer import ResetOptimizer
from ...transforms.editing.values import SetValue
from ..validation import rules
from .examining import refusal
from .saves import Previous

NO_PREVIOUS = "no earlier save of the run validates"
GIVE_PREVIOUS = "Name one with --previous PATH, or copy the checkpoint again."
_DESTROYED = (rules.NON_FINITE.code, faults.CHECKSUM.code)
_OF_MOMENTS = {*_DESTROYED, rules.NEGATIVE_MOMENT.code, rules.ADAM_BOUND.code, rules.ADAM_BOUND_LIKELY.code}
_FOLLOW_FROM_NAN = {*_OF_MOMENTS, rules.MASTER_MISMATCH.code, faults.REPLICAS_DIFFER.code}


class _Finite(Action[bool]):
    def run(self, blocks: Sequence[Block], start: int) -> bool:
        return all_finite(blocks[0].bits(), blocks[0].dtype)

    def merge(self, first: bool, second: bool) -> bool:
        return first and second


def mend_values(
    checkpoint: Checkpoint, findings: Sequence[Finding], previous: Previous, resources: Resources, report: Report
) -> tuple[Checkpoint, list[Finding]]:
    """The checkpoint with sound values, and the findings that this does not answer."""
    owners = {f"model/{name}": (name, "") for name in checkpoint.weights}
    owners |= {key: (name, slot) for key, _, name, slot in checkpoint.slots()}
    about = {f: owners[f.tensor] for f in findings if f.tensor in owners and f.code in _FOLLOW_FROM_NAN}
    of_weights = {f: name for f, (name, slot) in about.items() if not slot or slot in MASTER_SLOTS}
    broken = {name: f for f, name in of_weights.items() if f.code in _DESTROYED}
    doubtful = {name for f, name in of_weights.items() if f.code == faults.REPLICAS_DIFFER.code}
    bad_masters = {name for f, name in of_weights.items() if f.code in _DESTROYED and about[f][1]}

    result = _copy(checkpoint)
    exact = _finite_replicas(checkpoint, (broken.keys() | doubtful) - bad_masters, resources)
    masters = checkpoint.masters() if broken else {}
    for name in broken.keys() - exact.keys() - bad_masters:
        if name in masters and _stored_master(checkpoint, name):
            exact[name] = cast(masters[name], checkpoint.weights[name].dtype, name)
    if exact:
        result.weights |= exact
        report.add(
            "changed", f"the damaged {shorten(sorted(exact))} is restored from its master or another rank's copy"
        )
    if lost := [name for name in broken if name not in exact]:
        if not (earlier := previous()):
            raise refusal([broken[name] for name in lost], NO_PREVIOUS, GIVE_PREVIOUS)
        previous.require_same_model(checkpoint)
        _take(result, earlier, {name: broken[name] for name in lost})
        what = f"{len(lost):,} of {len(checkpoint.weights):,} weights ({shorten(lost)})"
        report.lose(f"{what} are corrupt or not finite, and are taken from {earlier.path} with any masters and moments")
    keys = {key for key, (name, slot) in owners.items() if name in lost or (name in exact and not slot)}
    result.replicas = [copies for copies in result.replicas if copies.key not in keys]
    answered = {f for f, name in of_weights.items() if name in exact} | {f for f in about if about[f][0] in lost}
    if moments := [f for f in about if f not in answered and f not in of_weights and f.code in _OF_MOMENTS]:
        report.lose(f"the optimizer starts afresh, since {moments[0].tensor} is damaged: {moments[0].message}")
        result = ResetOptimizer().apply(result, report)
        answered |= about.keys() - of_weights.keys()
    return result if answered else checkpoint, [finding for finding in findings if finding not in answered]


def _stored_master(checkpoint: Checkpoint, name: str) -> bool:
    """A remainder is no master without its weight."""
    return any("master" in optimizer.state.get(name, ()) for optimizer in checkpoint.optimizers)


def _copy(checkpoint: Checkpoint) -> Checkpoint:
    optimizers = [optimizer.editable() for optimizer in checkpoint.optimizers]
    return replace(checkpoint, weights=dict(checkpoint.weights), optimizers=optimizers)


def _finite_replicas(checkpoint: Checkpoint, names: set[str], resources: Resources) -> dict[str, Tensor]:
    """For each weight of which some whole copies are not finite, the value on which the others agree."""
    copies: dict[str, list[Tensor]] = {}
    for replicas in checkpoint.replicas:
        if (name := replicas.key.removeprefix("model/")) in names and replicas.rule == faults.REPLICAS_DIFFER:
            copies.setdefault(name, []).extend(tensor for _, tensor in replicas.copies)
    found = {}
    for name, tensors in copies.items():
        weight = checkpoint.weights[name]
        if weight.dtype.is_float and all((t.dtype, t.shape) == (weight.dtype, weight.shape) for t in tensors):
            verdicts = run([Job(_Finite(), [tensor]) for tensor in tensors], resources).values
            finite = [tensor for tensor, is_finite in zip(tensors, verdicts, strict=True) if is_finite]
            gaps = run([Job(Compare(), finite)], resources).values[0] if finite[1:] else []
            if 0 < len(finite) < len(tensors) and not any(gap.differing for gap in gaps):
                found[name] = finite[0]
    return found


def _take(checkpoint: Checkpoint, earlier: Checkpoint, broken: dict[str, Finding]) -> None:
    """Each parameter keeps its count of updates, which some frameworks store once for all."""
    for name, finding in broken.items():
        if name not in earlier or name in checkpoint.packed:
            raise refusal([finding], "it is quantized, or the files do not say which weight it belongs to")
        checkpoint.weights[name] = cast(earlier[name], checkpoint.weights[name].dtype, name)
        for number, optimizer in enumerate(checkpoint.optimizers):
            old = earlier.optimizers[number].state if number < len(earlier.optimizers) else {}
            slots = optimizer.state.get(name, {})
            for slot, value in slots.items():
                if isinstance(value, Tensor) and slot != "step":
                    stored = old.get(name, {}).get(slot)
                    if not isinstance(stored, Tensor) or (stored.dtype, stored.shape) != (value.dtype, value.shape):
                        raise refusal([finding], f"{earlier.path} has no such {slot} for it", GIVE_PREVIOUS)
                    slots[slot] = stored
    if any(o.unnamed and o.slot_names() & set(MASTER_SLOTS) for o in checkpoint.optimizers):
        raise refusal([*broken.values()], "its master weight has no name, and would bring the values back")


def with_fresh_optimizer(model: Checkpoint, earlier: Checkpoint, step: int, report: Report) -> Checkpoint:
    """The weights of a save whose optimizer is torn, in the training state of an earlier one, moved to `step`."""
    report.lose(
        f"the optimizer is torn, so it starts afresh, with any master weights made from the weights. Its settings, "
        f"the schedule, the RNG and other state are those of {earlier.path}, moved to step {step}"
    )
    result = _copy(replace(earlier, replicas=[], findings=[], files=model.files or earlier.files))
    if earlier.extras.keys() != model.extras.keys():
        raise RefusedError(f"it holds further tensors, such as {shorten(earlier.extras.keys() ^ model.extras.keys())}")
    result.extras, result.parts = model.extras, model.parts
    for name in earlier.weights:
        result[name] = model[name]
    result = SetValue("step", step, earlier.format).apply(result, report)
    return ResetOptimizer().apply(result, report)
