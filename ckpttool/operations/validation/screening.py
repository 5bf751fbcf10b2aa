"""A first look at many small weights together, after which only the doubtful ones are scanned one by one."""

from __future__ import annotations

from collections.abc import Sequence

from ...checkpoint.checkpoint import Checkpoint
from ...engine.adjacent import runs
from ...engine.jobs import Action, Block, Job
from ...engine.runner import Resources, run
from ...tensors.values import all_finite
from .numbers import SHORTEST_HOLE


class _FiniteAndFilled(Action[bool]):
    """Whether all elements are finite, and no `shortest` in a row are zero."""

    def __init__(self, shortest: int) -> None:
        self.shortest = shortest

    def run(self, blocks: Sequence[Block], start: int) -> bool:
        bits = blocks[0].bits()
        return all_finite(bits, blocks[0].dtype) and bool(bits[-start % self.shortest :: self.shortest].all())

    def merge(self, first: bool, second: bool) -> bool:
        return first and second


def plainly_sound(checkpoint: Checkpoint, resources: Resources) -> set[str]:
    """Weights without optimizer state in which no rule about values can find anything."""
    trained = {name for optimizer in checkpoint.optimizers for name in optimizer.state}
    weights = {name: t for name, t in checkpoint.weights.items() if t.dtype.is_float and name not in trained}
    names, tensors = list(weights), list(weights.values())
    found, jobs = list(runs(zip(tensors))), []
    for start, stop, joined in found:
        smallest = min(tensor.numel for tensor in {t.shape: t for t in tensors[start:stop]}.values())
        jobs.append(Job(_FiniteAndFilled(min(smallest, SHORTEST_HOLE // joined[0].dtype.itemsize)), joined))
    results = run(jobs, resources).values if jobs else []
    return {
        name
        for each, is_sound in zip(found, results, strict=True)
        if is_sound
        for name in names[each.start : each.stop]
    }
