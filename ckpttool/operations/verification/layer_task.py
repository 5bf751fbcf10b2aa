"""A model that the checkpoint stores as a list of layers, in `config["layers"]`.

Each takes the output of the one before it, or of those whose indices are its `inputs`, where -1 is the model's input.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ...checkpoint.checkpoint import Checkpoint
from ...errors import UnsupportedError, UsageError, missing_fact
from ...report import Report
from .task import SUPPLY_MODEL, Arrays, Batch, Task, wrap_errors

_SEQUENCE_LENGTH = 8
_LARGEST_SIDE = 256
_FUNCTIONS = {"Select": torch.select, "Add": lambda *terms: sum(terms)}


class _Chain(torch.nn.Module):  # type: ignore[misc]
    """Layers are registered under their stored names, which may hold dots."""

    def __init__(self, layers: list[Mapping[str, Any]]) -> None:
        super().__init__()
        self._steps: list[Any] = []
        self._inputs = [layer.get("inputs", [index - 1]) for index, layer in enumerate(layers)]
        for layer in layers:
            kind, arguments = layer["type"], layer.get("args", {})
            if kind in _FUNCTIONS:
                self._steps.append(partial(_FUNCTIONS[kind], **arguments))
                continue
            build = getattr(torch.nn, kind, None)
            if not (isinstance(build, type) and issubclass(build, torch.nn.Module)):
                raise UnsupportedError(f"PyTorch has no layer like {kind}", remedy=SUPPLY_MODEL)
            module = build(**arguments)
            for name in layer.get("frozen", ()):
                module.get_parameter(name).requires_grad_(False)
            self._steps.append(module)
            name = layer["name"] if module.state_dict() else f"layer without tensors {len(self._steps)}"
            self._modules[name] = module

    def forward(self, x: Any) -> Any:
        outputs = {-1: x}
        for index, (step, inputs) in enumerate(zip(self._steps, self._inputs, strict=True)):
            x = step(*(outputs[source] for source in inputs))
            x = outputs[index] = x[0] if isinstance(x, tuple) else x
        return x


class LayerTask(Task):
    def __init__(self, checkpoint: Checkpoint, report: Report) -> None:
        self.config, self.report = checkpoint.config, report
        self.input_shape = checkpoint.facts.get("input_shape") or self.config.get("input_shape")
        self.layers = self.config["layers"]
        with wrap_errors("building the stored layers"):
            self.model = _Chain(self.layers)
        self.description = f"{len(self.layers)} stored layers"
        self.has_dropout = any(layer["type"].startswith("Dropout") for layer in self.layers)
        self.first_index = self.config.get("first_index", 0)
        self.last = self.layers[-1]["type"]
        self.tokens = self.layers[0]["args"]["num_embeddings"] if self.layers[0]["type"] == "Embedding" else None
        self.example: tuple[tuple[int, ...], tuple[int, ...]] | None = None

    def synthetic(self, step: int, rows: int, generator: Any) -> Batch:
        shape, output = self.example = self.example or self._example()
        if self.last in ("LogSoftmax", "Softmax"):
            target = torch.randint(output[-1], (rows, *output[:-1]), generator=generator)
        else:
            target = torch.rand((rows, *output), generator=generator)
        return self._inputs((rows, *shape), generator), target

    def batch(self, arrays: Arrays) -> Batch:
        if not {"input", "target"} <= arrays.keys():
            raise UsageError(f"this model's data needs the tensors input and target, not {', '.join(arrays)}")
        inputs, target = arrays["input"], arrays["target"]
        classes = self.last in ("LogSoftmax", "Softmax") or not target.is_floating_point()
        return (
            inputs.long() - self.first_index if self.tokens else inputs.double(),
            target.long() - self.first_index if classes else target,
        )

    def loss(self, batch: Batch) -> Any:
        output, target = self.model(batch[0]), batch[1]
        if target.is_floating_point():
            self.report.add("assumed", "the loss is the mean squared error")
            return functional.mse_loss(output, target.reshape(output.shape))
        self.report.add("assumed", "the loss is the negative log-likelihood of the class")
        if self.last != "LogSoftmax":
            output = output.log() if self.last == "Softmax" else output.log_softmax(-1)
        return functional.nll_loss(output.flatten(0, -2), target.flatten())

    def _inputs(self, shape: tuple[int, ...], generator: Any) -> Any:
        if self.tokens:
            return torch.randint(self.tokens, shape, generator=generator)
        return torch.randn(shape, generator=generator)

    def _example(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape of a row that the layers accept, and of its output."""
        parameter = next(self.model.parameters())
        self.model.eval()
        for shape in self._candidates():
            inputs = self._inputs((2, *shape), torch.Generator())
            try:
                with torch.no_grad():
                    output = self.model(inputs.to(parameter.device) if self.tokens else inputs.to(parameter))
            except (RuntimeError, ValueError, IndexError):
                continue
            if len(output) == 2:
                if not self.input_shape:
                    self.report.add("assumed", f"a row has the shape {list(shape)}; --assume input_shape=[...] sets it")
                return shape, tuple(output.shape[1:])
        raise missing_fact("input_shape", "in a form that the layers accept, such as [3,32,32], to make up data")

    def _candidates(self) -> Iterator[tuple[int, ...]]:
        if self.input_shape:
            yield tuple(self.input_shape)
            return
        sides = range(1, _LARGEST_SIDE + 1)
        for layer in self.layers:
            arguments = layer.get("args", {})
            if self.tokens:
                yield from ((length,) for length in (_SEQUENCE_LENGTH, *sides))
            elif "in_channels" in arguments:
                yield from ((arguments["in_channels"], side, side) for side in sides)
            elif "input_size" in arguments:
                yield _SEQUENCE_LENGTH, arguments["input_size"]
            elif "in_features" in arguments:
                yield (arguments["in_features"],)
            elif shape := arguments.get("unflattened_size"):
                yield from (tuple(shape), (torch.Size(shape).numel(),))
            else:
                continue
            return
