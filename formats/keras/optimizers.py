"""What the variables and settings of Keras's optimizers are in PyTorch's terms."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from ckpttool.adapter import Checkpoint, Group, Optimizer, RuleKey, Tensor, expect, item

from . import OTHER_UPDATE

_ADAM = {"momentum": "exp_avg", "velocity": "exp_avg_sq", "m": "exp_avg", "v": "exp_avg_sq"}
_AMSGRAD = {"velocity_hat": "max_exp_avg_sq", "vhat": "max_exp_avg_sq"}
_SLOTS = {
    **dict.fromkeys(("adam", "adamw", "nadam", "lamb"), _ADAM | _AMSGRAD),
    "sgd": {"momentum": "momentum_buffer", "m": "momentum_buffer"},
    "rmsprop": {
        "velocity": "square_avg",
        "momentum": "momentum_buffer",
        "average_gradient": "grad_avg",
        "rms": "square_avg",
        "mg": "grad_avg",
    },
    "adagrad": {"accumulator": "sum"},
    "adadelta": {
        "accumulated_grad": "square_avg",
        "accumulated_delta_var": "acc_delta",
        "accum_grad": "square_avg",
        "accum_var": "acc_delta",
    },
    "adamax": {"momentum": "exp_avg", "norm": "exp_inf", "m": "exp_avg", "u": "exp_inf", "v": "exp_inf"},
    "lion": {"momentum": "exp_avg", "m": "exp_avg"},
    "ftrl": {"accumulator": "accumulator", "linear": "linear"},
}
"""PyTorch's name for each of the names that Keras 3, and then Keras 2, gives a slot."""
_ANY_SLOTS = {"average": "ema", "gradient_accumulator": "accumulated_gradient"}


class _Block(NamedTuple):
    """Slots that are stored interleaved, parameter by parameter. They exist only if the setting `switch` is on."""

    slots: Sequence[str]
    switch: str | None = None


_MOMENTS = _Block(("momentum", "velocity"))
_FIRST = [_Block(["average"], "use_ema"), _Block(["gradient_accumulator"], "gradient_accumulation_steps")]
_BLOCKS = {
    **dict.fromkeys(("adam", "adamw"), (_MOMENTS, _Block(["velocity_hat"], "amsgrad"))),
    **dict.fromkeys(("nadam", "lamb"), (_MOMENTS,)),
    **dict.fromkeys(("sgd", "lion"), (_Block(["momentum"]),)),
    "rmsprop": (_Block(["velocity"]), _Block(["momentum"], "momentum"), _Block(["average_gradient"], "centered")),
    "adagrad": (_Block(["accumulator"]),),
    "adadelta": (_Block(["accumulated_grad", "accumulated_delta_var"]),),
    "adamax": (_Block(["momentum", "norm"]),),
    "ftrl": (_Block(["accumulator", "linear"]),),
}
_SETTINGS = {
    "epsilon": "eps",
    **{key: key for key in ("amsgrad", "momentum", "nesterov", "centered", "rho", "initial_accumulator_value")},
}


class Grouping(NamedTuple):
    switches: int
    """How many optional settings it needs."""
    entries: list[dict[str, Tensor]]


class OptimizerSpec(NamedTuple):
    """An optimizer's class in lower case, and its settings where the file has them."""

    name: str
    config: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, serialized: Any, variable_name: str, facts: Mapping[str, Any]) -> OptimizerSpec:
        if isinstance(serialized, dict) and "class_name" in serialized:
            config = expect(serialized, {"class_name": str, "config?": dict}, "the optimizer").get("config") or {}
            if "inner_optimizer" in config:
                return cls.of(config["inner_optimizer"], variable_name, facts)
            return cls(serialized["class_name"].rpartition(">")[2].lower(), config)
        return cls(str(facts.get("optimizer", variable_name)).lower().replace("_", "").rstrip("0123456789"))

    @property
    def is_known(self) -> bool:
        return self.name in _SLOTS

    @property
    def slot_names(self) -> dict[str, str]:
        return _SLOTS.get(self.name, {}) | _ANY_SLOTS

    def groupings(self, variables: Sequence[Tensor]) -> list[Grouping]:
        """Every way to group the optimizer's numbered variables by parameter."""
        shared: dict[str, Tensor] = {}
        if self.name == "nadam" and variables:
            *variables, shared["mu_product"] = variables
        return [
            Grouping(sum(block.switch is not None for block in blocks), [entry | shared for entry in found])
            for blocks in self._arrangements()
            if (found := self._cut(variables, blocks))
        ]

    def entries(self, variables: Sequence[Tensor], most: int) -> list[dict[str, Tensor]] | None:
        """Each parameter's slots, or None unless exactly one grouping fits."""
        if not variables:
            return []
        fits = [fit for fit in self.groupings(variables) if self.config is not None or len(fit.entries) <= most]
        simplest = [fit.entries for fit in fits if fit.switches == min(other.switches for other in fits)]
        return simplest[0] if len(simplest) == 1 or (simplest and self.config is not None) else None

    def _arrangements(self) -> Iterator[list[_Block]]:
        blocks = [*_FIRST, *_BLOCKS[self.name]] if self.is_known else []
        if self.config is None:
            for chosen in product(*([False, True] if block.switch else [True] for block in blocks)):
                yield [block for block, present in zip(blocks, chosen, strict=True) if present]
            return
        present = [block for block in blocks if block.switch is None or self.config.get(block.switch)]
        if self.name == "sgd" and not self.config.get("momentum"):
            # Only older releases keep a momentum that is never used.
            yield present[:-1]
        yield present

    def _cut(self, variables: Sequence[Tensor], blocks: Sequence[_Block]) -> list[dict[str, Tensor]] | None:
        width = sum(len(block.slots) for block in blocks)
        if not width or len(variables) % width:
            return None
        entries: list[dict[str, Tensor]] = [{} for _ in range(len(variables) // width)]
        remaining, names = iter(variables), self.slot_names
        for block in blocks:
            for entry in entries:
                entry.update({names[slot]: next(remaining) for slot in block.slots})
        return entries if all(len({slot.shape for slot in entry.values()}) == 1 for entry in entries) else None


def add_optimizer(
    checkpoint: Checkpoint,
    spec: OptimizerSpec,
    state: dict[str, dict[str, Any]],
    *,
    params: Sequence[str],
    iterations: Tensor | None,
    rate: Tensor | None,
    named_by: str,
) -> None:
    name, config = spec.name, spec.config or {}
    slots = {slot for entry in state.values() for slot in entry}
    settings = {ours: config[theirs] for theirs, ours in _SETTINGS.items() if theirs in config}
    stored_rate = config.get("learning_rate", config.get("lr"))
    if rate is not None or isinstance(stored_rate, float):
        settings = {"lr": stored_rate if rate is None else item(rate), **settings}
    if {"beta_1", "beta_2"} <= config.keys():
        settings["betas"] = (config["beta_1"], config["beta_2"])
    if spec.config is not None:
        settings["weight_decay"] = config.get("weight_decay") or 0.0
    if "max_exp_avg_sq" in slots:
        settings["amsgrad"] = True
    kind = name if spec.is_known and "value" not in slots else None
    rule: dict[RuleKey, Any] = {}
    if kind in ("adam", "adamw"):
        # Keras's weight decay is decoupled in every optimizer.
        kind = "adamw" if settings.get("weight_decay") else kind
        settings["decoupled_weight_decay"], rule["eps_before_correction"] = kind == "adamw", True
    elif kind == "sgd":
        settings["dampening"] = 0
    elif kind == "rmsprop" and "rho" in settings:
        settings["alpha"] = settings.pop("rho")
    if "momentum_buffer" in slots:
        rule["momentum_scale"] = settings.get("lr", 0) * (-1 if kind == "sgd" else 1)
    if config.get("global_clipnorm"):
        rule["max_grad_norm"] = config["global_clipnorm"]
    if differences := list(_differences(kind, config)):
        checkpoint.findings.append(
            OTHER_UPDATE.finding(f"unlike PyTorch's, this optimizer {' and '.join(differences)}")
        )
    step = None if iterations is None else int(item(iterations)) // (config.get("gradient_accumulation_steps") or 1)
    checkpoint.optimizers.append(Optimizer(kind, [Group(list(params), settings)], state, step, rule, named_by))
    if len(checkpoint.optimizers) == 1:
        checkpoint.trainer.step, checkpoint.trainer.learning_rate = step, settings.get("lr")
        checkpoint.trainer.scheduler = stored_rate if isinstance(stored_rate, dict) else None


def _differences(kind: str | None, config: Mapping[str, Any]) -> Iterator[str]:
    if kind in ("rmsprop", "adagrad"):
        yield "adds eps under the square root"
    if kind == "nadam":
        yield "has another momentum schedule"
    if config.get("weight_decay") and kind not in (None, "adamw", "lion", "lamb"):
        yield "decays the weights apart from the gradient"
    if config.get("decay"):
        yield f"divides its learning rate by 1 + {config['decay']} * step"
    if config.get("clipnorm") or config.get("clipvalue"):
        yield "clips each gradient"
    if config.get("gradient_accumulation_steps"):
        yield "accumulates gradients itself"
