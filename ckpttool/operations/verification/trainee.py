"""A restored model and optimizer that can take steps."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from ...checkpoint.checkpoint import Checkpoint
from ...native.rank import CLIP_EPS, norm
from ...report import Report
from ...tensors import dtypes
from ...tensors.tensor import Tensor
from ...text import pluralize, shorten
from .loading import LoadedModel
from .parameters import TrainedParameter, Update
from .ranks import Ranks
from .results import ResumeFailedError, Step
from .rules import UpdateRule
from .task import Batch, Task, rows_of, split_batch, wrap_errors

RNG_KEY = "cpu"
"""Where a rank's tree in `TrainerState.rng` has the state of torch's generator."""


class _Objective(torch.nn.Module):  # type: ignore[misc]
    """DDP sees only what passes through `forward`."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self.loss = task.model, task.loss

    def forward(self, batch: Batch) -> Any:
        return self.loss(batch)


class Trainee:
    def __init__(self, loaded: LoadedModel, rules: Sequence[UpdateRule], ranks: Ranks, report: Report) -> None:
        self.loaded, self.task, self.rules, self.ranks = loaded, loaded.task, rules, ranks
        weights = loaded.view.weights
        self.dtype = arithmetic_type(loaded.view)
        self.task.model.to(ranks.device, self.dtype)
        self.tensors = {name: tensor for name, tensor in self.task.tensors().items() if name in weights}
        with torch.no_grad():
            for name, tensor in self.tensors.items():
                tensor.copy_(weights[name].torch())
        with wrap_errors("restoring the optimizer"):
            self.trained = [self._restore(rule) for rule in rules]
        self.parameters = [each for groups in self.trained for group in groups for each in group]
        names = {each.name for each in self.parameters}
        frozen = [name for name, tensor in self.tensors.items() if tensor.requires_grad and name not in names]
        for name in frozen:
            self.tensors[name].requires_grad_(False)
        if not names:
            raise ResumeFailedError("the optimizer holds none of the model's parameters")
        if frozen:
            report.add(
                "assumed", f"{pluralize(len(frozen), 'parameter')} in no optimizer stay frozen: {shorten(frozen)}"
            )
        self.objective = _Objective(self.task)
        if ranks.size > 1:
            with ranks.communication():
                self.objective = torch.nn.parallel.DistributedDataParallel(self.objective, find_unused_parameters=True)
        self.first_step, self.taken = loaded.source.trainer.step or 0, 0
        self.generators: list[Any] = []
        """One state for each rank of the saved run. With any, dropout is on."""
        self.updates: dict[str, Update] = {}
        """The updates of the last step, by parameter."""

    def _restore(self, rule: UpdateRule) -> list[list[TrainedParameter]]:
        optimizer, view = rule.optimizer, self.loaded.view
        known = self.task.tensors()
        if unexpected := [name for name in {**optimizer.settings_of(), **optimizer.state} if name not in known]:
            raise ResumeFailedError(
                f"the optimizer holds {shorten(unexpected)}, which the model lacks", tensor=unexpected[0]
            )
        return [
            [
                TrainedParameter(name, self.tensors[name], view.weights[name], optimizer, group.settings)
                for name in group.params
                if name in self.tensors and self.tensors[name].requires_grad
            ]
            for group in optimizer.groups
        ]

    def step(self, batch: Batch, parts: int) -> Step:
        began, rows = time.perf_counter(), rows_of(batch)
        with wrap_errors("the model", "Check that the data suits it."), self.ranks.communication():
            loss = self._backward(self._on_device(batch), min(self._saved_micro_batches() or parts, rows))
        squares = 0.0
        with wrap_errors("the optimizer"):
            for rule, groups in zip(self.rules, self.trained, strict=True):
                squares += self._update(rule, groups) ** 2
        self._sync_buffers()
        self.taken += 1
        moved = math.hypot(*(update.norm for update in self.updates.values()))
        size = math.hypot(*(norm(each.target) for each in self.parameters))
        rate, speed = self.rules[0].rates[self.taken - 1][0], rows / (time.perf_counter() - began)
        return Step(self.first_step + self.taken, loss, math.sqrt(squares), rate, moved, moved / (size or 1), speed)

    def evaluate(self, batches: Sequence[Batch]) -> float:
        self.task.model.eval()
        weights = [self.task.weight(batch) for batch in batches]
        with torch.no_grad(), wrap_errors("the model", "Check that --eval-data suits it."):
            losses = [float(self.task.loss(self._on_device(batch))) for batch in batches]
        return sum(loss * weight for loss, weight in zip(losses, weights, strict=True) if weight) / (sum(weights) or 1)

    def buffers(self) -> dict[str, Any]:
        return {name: value for name, value in self.tensors.items() if not isinstance(value, torch.nn.Parameter)}

    def _saved_micro_batches(self) -> int:
        """The micro-batches of the saved run, whose ranks took them in turn. Only dropout makes them matter."""
        return len(self.generators) * int(self.loaded.source.facts.get("grad_accum", 1))

    def _on_device(self, batch: Batch) -> Batch:
        return self.task.on_device(batch, self.ranks.device, self.dtype)

    def _backward(self, batch: Batch, count: int) -> float:
        """Leave the gradient of the whole batch's mean loss on every rank, and return that loss."""
        self.task.set_training(dropout=bool(self.generators))
        ranks, parts = self.ranks, split_batch(batch, count)
        weights = [self.task.weight(part) for part in parts]
        useful = [number for number, weight in enumerate(weights) if weight]
        if not useful:
            raise ResumeFailedError("a batch has nothing to predict", step=self.first_step + self.taken + 1)
        # A rank with no part of its own must still join DDP's exchange, so it runs one with the weight 0.
        streams = len(self.generators) or count
        shares = {n: weights[n] / sum(weights) for n in useful if n % streams % ranks.size == ranks.rank}
        work = list(shares.items()) or [(useful[0], 0.0)]
        buffers = list(self.buffers().values())
        losses, advanced, first_buffers = {}, {}, list[Any]()
        for place, (number, share) in enumerate(work):
            if self.generators:
                torch.set_rng_state(self.generators[number % streams])
            else:
                torch.manual_seed((self.first_step + self.taken) * count + number)
            with self.objective.no_sync() if ranks.size > 1 and place < len(work) - 1 else nullcontext():
                loss = self.objective(parts[number]) * self.rules[0].optimizer.rule.get("loss_factor", 1)
                (loss * (share * ranks.size)).backward()
            if share:
                losses[number] = float(loss.detach()) * share
                if self.generators:
                    self.generators[number % streams] = advanced[number % streams] = torch.get_rng_state()
            first_buffers = first_buffers or [buffer.clone() for buffer in buffers]
        # As under DDP, running statistics are those of the first replica.
        for buffer, first in zip(buffers, first_buffers, strict=True):
            buffer.copy_(first)
        for their_losses, their_generators in ranks.all_gather((losses, advanced)):
            losses |= their_losses
            for stream, generator in their_generators.items():
                self.generators[stream] = generator
        return sum(losses[number] for number in useful)

    def _update(self, rule: UpdateRule, groups: list[list[TrainedParameter]]) -> float:
        gradients = [each.parameter.grad for group in groups for each in group if each.parameter.grad is not None]
        total, limit = math.hypot(*map(norm, gradients)), rule.optimizer.rule["max_grad_norm"]
        if limit and total + CLIP_EPS > limit:
            for gradient in gradients:
                gradient.mul_(limit / (total + CLIP_EPS))
        for group, rate in zip(groups, rule.rates[self.taken], strict=True):
            self.updates |= {each.name: each.update(rate) for each in group}
        return total

    def _sync_buffers(self) -> None:
        buffers = self.buffers()
        self.ranks.share(list(buffers.values()))
        for name, buffer in buffers.items():
            buffer.copy_(buffer.to(getattr(torch, self.loaded.view.weights[name].dtype.name)))


def arithmetic_type(checkpoint: Checkpoint) -> Any:
    return torch.float64 if any(w.dtype == dtypes.FLOAT64 for w in checkpoint.weights.values()) else torch.float32


def stored_generators(checkpoint: Checkpoint) -> list[Any]:
    """The state of torch's CPU generator on each rank, if every rank has one."""
    states = [tree.get(RNG_KEY) if isinstance(tree, dict) else None for tree in checkpoint.trainer.rng]
    shape = tuple(torch.get_rng_state().shape)
    usable = [s for s in states if isinstance(s, Tensor) and (s.dtype, s.shape) == (dtypes.UINT8, shape)]
    return [state.torch() for state in usable] if len(usable) == len(states) else []
