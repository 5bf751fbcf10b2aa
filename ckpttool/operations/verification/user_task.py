"""--model: the user's own model, batches and loss."""

from __future__ import annotations

import inspect
import os
import pickle
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch

from ...checkpoint.checkpoint import Checkpoint
from ...errors import UsageError
from .request import Setup
from .task import DROPOUT, Arrays, Batch, Builder, Task, wrap_errors


class UserTask(Task):
    def __init__(self, factory: str | Callable[..., Any], checkpoint: Checkpoint) -> None:
        self.description = factory if isinstance(factory, str) else getattr(factory, "__name__", "a factory")
        function = _import_factory(factory) if isinstance(factory, str) else factory
        with wrap_errors(f"the factory {self.description}"):
            made = function(checkpoint) if _takes_checkpoint(function) else function()
        if not (isinstance(made, tuple) and len(made) in (3, 4, 5) and isinstance(made[0], torch.nn.Module)):
            raise UsageError(
                f"{self.description} returned {type(made).__name__}",
                remedy="It must return (model, batches, loss), with batches(step, rows) and loss(model, batch).",
            )
        self.arguments = (factory, checkpoint if _takes_checkpoint(function) else Checkpoint())
        self.setup = Setup(*made)
        self.model = self.setup.model
        self.has_dropout = any(isinstance(each, DROPOUT) and each.p > 0 for each in self.model.modules())

    def synthetic(self, step: int, rows: int, generator: Any) -> Batch:
        torch.manual_seed(generator.initial_seed())
        with wrap_errors(f"the batches of {self.description}"):
            return self.setup.batches(step, rows)

    def batch(self, arrays: Arrays) -> Batch:
        return arrays

    def loss(self, batch: Batch) -> Any:
        return self.setup.loss(self.model, batch)

    def tensors(self) -> dict[str, Any]:
        preloaded = set(self.setup.preloaded)
        return {name: tensor for name, tensor in super().tensors().items() if name not in preloaded}

    def groupings(self) -> Sequence[Sequence[Sequence[str]]]:
        return [self.setup.groups or [[name for name, value in self.model.named_parameters() if value.requires_grad]]]

    def parameter_order(self) -> Sequence[str]:
        return [name for group in self.setup.groups or [[*dict(self.model.named_parameters())]] for name in group]

    def builder(self) -> Builder:
        try:
            pickle.dumps(factory := self.arguments[0])
        except (pickle.PicklingError, AttributeError):
            factory = None
        if factory is None or getattr(factory, "__module__", None) == "__main__":
            raise UsageError("with --native, other processes call the factory", remedy="Name it as file.py:factory.")
        return Builder(UserTask, self.arguments, [__name__])


def _takes_checkpoint(function: Callable[..., Any]) -> bool:
    first = next(iter(inspect.signature(function).parameters.values()), None)
    if first is None or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        return False
    return first.default is first.empty or first.name == "checkpoint"


def _import_factory(spec: str) -> Callable[..., Any]:
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise UsageError(f"--model takes package.module:factory or file.py:factory, not {spec!r}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with wrap_errors(f"importing {where}", "Check --model."):
        members = runpy.run_path(where) if where.endswith(".py") else vars(import_module(where))
    if not callable(members.get(name)):
        raise UsageError(f"{where} has no function {name}", remedy="Check --model.")
    function: Callable[..., Any] = members[name]
    return function
