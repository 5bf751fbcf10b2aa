"""One trained parameter, with its optimizer state. PyTorch's optimizers do the arithmetic."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from ...checkpoint.checkpoint import Optimizer
from ...checkpoint.optimizers.kinds import ADAMS, KINDS, MOMENTS, UPDATE_SETTINGS
from ...tensors.build import item
from ...tensors.tensor import Tensor
from .results import ResumeFailedError

_MARGIN = 2
"""Room on Adam's bound, for rounding and scheduled betas."""


class Update(NamedTuple):
    norm: float
    excess: float
    """The largest change of an element, divided by the most that valid moments allow. 0 if there is no bound."""


class TrainedParameter:
    """Arithmetic is in float32 or float64, and every value is rounded to its stored type after each update."""

    def __init__(
        self, name: str, parameter: Any, stored: Tensor, optimizer: Optimizer, settings: Mapping[str, Any]
    ) -> None:
        self.name, self.parameter, self.rule, self.kind = name, parameter, optimizer.rule, optimizer.kind or ""
        slots = optimizer.state.get(name, {})
        tensors = {slot: value for slot, value in slots.items() if isinstance(value, Tensor) and slot != "step"}
        for slot, value in tensors.items():
            if value.ndim and value.shape != stored.shape:
                shapes = f"{list(value.shape)}, but the weight has {list(stored.shape)}"
                raise ResumeFailedError(f"the optimizer's {slot} of {name} has the shape {shapes}", tensor=name)
        self.types = {slot: getattr(torch, value.dtype.name) for slot, value in {**tensors, "weight": stored}.items()}
        state = {slot: value.torch().to(parameter) for slot, value in tensors.items()}
        self.master = state.pop("master", None)
        self.target = parameter if self.master is None else self.master
        # If other parameters have moments and this one has none, it has never had a gradient.
        is_new = not state and any(entry.keys() - {"master"} for entry in optimizer.state.values())
        step = slots.get("step", 0 if is_new else optimizer.step or 0)
        self.step = int(item(step) if isinstance(step, Tensor) else step)

        build = getattr(torch.optim, KINDS[self.kind].torch_class)
        arguments = {key: value for key, value in settings.items() if key in _settings_of(build)}
        if self.kind in ADAMS:
            arguments |= {"betas": tuple(map(float, settings["betas"])), "fused": parameter.device.type == "cpu"}
            if state and (absent := [slot for slot in MOMENTS if slot not in state]):
                raise ResumeFailedError(f"the optimizer has no {absent[0]} for {name}", tensor=name)
        self.optimizer = build([self.target], lr=1.0, **arguments)
        self.settings, self.eps = self.optimizer.param_groups[0], settings.get("eps", 0.0)
        self.scale = self.rule.get("momentum_scale") or 1
        if "momentum_buffer" in state:
            state["momentum_buffer"] /= self.scale
        if state and self.kind != "sgd":
            state["step"] = torch.tensor(float(self.step))
        self.state = self.optimizer.state[self.target]
        self.state.update(state)

    def update(self, rate: float) -> Update:
        if self.parameter.grad is None:
            return Update(0.0, 0.0)
        if self.kind in ADAMS:
            # A framework may keep its step count though it starts the moments anew.
            self.state.setdefault("step", torch.tensor(float(self.step)))
            for slot in (*MOMENTS, *(["max_exp_avg_sq"] if self.settings["amsgrad"] else [])):
                if slot not in self.state:
                    self.state[slot] = torch.zeros_like(self.target)
        self.step += 1
        self.settings["lr"] = rate
        if self.rule.get("eps_before_correction") and self.kind in ADAMS:
            self.settings["eps"] = self.eps / math.sqrt(1 - self.settings["betas"][1] ** self.step)
        with torch.no_grad():
            before = self.target.detach().clone()
            self.target.grad = self.parameter.grad
            self.optimizer.step()
            self.target.grad = self.parameter.grad = None
            largest = _max_abs(before)
            change = before.sub_(self.target)
            self._round()
            return Update(norm(change), _max_abs(change) / self._max_update(rate, largest))

    def values(self) -> dict[str, Any]:
        """The optimizer slots, scaled as the source stores them."""
        slots = {slot: value for slot, value in self.state.items() if torch.is_tensor(value) and slot != "step"}
        if self.scale != 1 and "momentum_buffer" in slots:
            slots["momentum_buffer"] = slots["momentum_buffer"] * self.scale
        return slots if self.master is None else {**slots, "master": self.master}

    def long_run_settings(self) -> dict[str, Any]:
        """The settings whose effect a few steps may not show, under names that all frameworks share."""
        decay = self.settings["weight_decay"]
        decoupled = self.kind == "adamw" or self.settings.get("decoupled_weight_decay")
        skipped = ("decoupled_weight_decay", "betas", "eps", *(() if self.settings.get("momentum") else ["dampening"]))
        return {
            **{key: self.settings[key] for key in UPDATE_SETTINGS if key in self.settings and key not in skipped},
            **dict(zip(("beta1", "beta2"), self.settings.get("betas", ()), strict=False)),
            "eps_before_correction" if self.rule.get("eps_before_correction") else "eps": self.eps,
            "the decay": ("decoupled" if decoupled else "added to the gradient") if decay else None,
        }

    def _round(self) -> None:
        if self.master is not None:
            self.parameter.copy_(self.master)
        for slot, value in {**self.state, "weight": self.parameter}.items():
            if torch.is_tensor(value) and self.types.get(slot, value.dtype) != value.dtype:
                value.copy_(value.to(self.types[slot]))

    def _max_update(self, rate: float, weight: float) -> float:
        """Cauchy-Schwarz on Adam's two running sums bounds an element's move, whatever the gradients were."""
        first, second = self.settings.get("betas", (0, 0))
        if self.kind not in ADAMS or first**2 >= second:
            return math.inf
        ratio = first**2 / second
        moments = (1 - first) * math.sqrt((1 - ratio**self.step) / (1 - ratio) / (1 - second))
        corrected = moments * math.sqrt(1 - second**self.step) / (1 - first**self.step)
        precision = torch.finfo(self.target.dtype)
        bound = rate * (corrected + self.settings["weight_decay"] * weight) + precision.eps * weight + precision.tiny
        return float(_MARGIN * bound)


def norm(tensor: Any) -> float:
    """The L2 norm, summed by rows first, since one long float32 sum loses digits."""
    rows = tensor.detach().flatten(1) if tensor.ndim > 1 else tensor.detach().reshape(1, -1)
    return float(torch.linalg.vector_norm(torch.linalg.vector_norm(rows, dim=1).cpu().double()))


def _max_abs(tensor: Any) -> float:
    return max(abs(float(value)) for value in torch.aminmax(tensor)) if tensor.numel() else 0.0


@cache
def _settings_of(build: Any) -> set[str]:
    return set(inspect.signature(build).parameters).intersection(UPDATE_SETTINGS)
