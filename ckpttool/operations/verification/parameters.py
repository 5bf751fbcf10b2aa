"""One trained parameter, with its optimizer state. PyTorch's optimizers do the arithmetic."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from ...checkpoint.checkpoint import Optimizer
from ...checkpoint.optimizers.adam import moment_bound
from ...checkpoint.optimizers.kinds import ADAMS, KINDS, MOMENTS, UPDATE_SETTINGS
from ...errors import UnsupportedError
from ...native.rank import norm
from ...tensors.build import item
from ...tensors.tensor import Tensor
from .request import require_extra
from .results import ResumeFailedError

OTHER_KINDS = {"muon": "Muon", "adafactor": "Adafactor"}
"""Their classes in PyTorch. They are trained with just the settings that they store."""
UNCOUNTED = ("sgd", "muon")
FACTORED_SLOTS = ("row_var", "col_var", "exp_avg_sq_row", "exp_avg_sq_col")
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
            if value.ndim and slot not in FACTORED_SLOTS and value.shape != stored.shape:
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

        build, arguments = torch_optimizer(self.kind, settings)
        if self.kind in ADAMS:
            arguments["fused"] = parameter.device.type == "cpu"
            if state and (absent := [slot for slot in MOMENTS if slot not in state]):
                raise ResumeFailedError(f"the optimizer has no {absent[0]} for {name}", tensor=name)
        self.optimizer = build([self.target], lr=None if arguments.get("relative_step") else 1.0, **arguments)
        self.settings, self.eps = self.optimizer.param_groups[0], settings.get("eps", 0.0)
        self.scale = self.rule.get("momentum_scale") or 1
        if "momentum_buffer" in state:
            state["momentum_buffer"] /= self.scale
        if state and self.kind not in UNCOUNTED:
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
        decoupled = self.kind in ("adamw", *OTHER_KINDS) or self.settings.get("decoupled_weight_decay")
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
        moments = moment_bound(first, first, second, self.step)
        corrected = moments * math.sqrt(1 - second**self.step) / (1 - first**self.step)
        precision = torch.finfo(self.target.dtype)
        bound = rate * (corrected + self.settings["weight_decay"] * weight) + precision.eps * weight + precision.tiny
        return float(_MARGIN * bound)


def torch_optimizer(kind: str, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The class that makes this kind's update, and its arguments besides the rate."""
    if kind == "adafactor" and "relative_step" in settings:
        require_extra("transformers")
        from transformers.optimization import Adafactor

        build = Adafactor
    elif (build := getattr(torch.optim, KINDS[kind].torch_class if kind in KINDS else OTHER_KINDS[kind], None)) is None:
        raise UnsupportedError(f"torch {torch.__version__} has no {OTHER_KINDS[kind]}", remedy="Install a newer one.")
    accepted = _arguments_of(build) & {*UPDATE_SETTINGS} if kind in KINDS else _arguments_of(build)
    arguments = {key: value for key, value in settings.items() if key in accepted}
    if kind in ADAMS:
        arguments["betas"] = tuple(map(float, settings["betas"]))
    return build, arguments


def _max_abs(tensor: Any) -> float:
    return max(abs(float(value)) for value in torch.aminmax(tensor)) if tensor.numel() else 0.0


@cache
def _arguments_of(build: Any) -> set[str]:
    return set(inspect.signature(build).parameters) - {"params", "lr", "foreach"}
