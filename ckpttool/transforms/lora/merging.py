"""The weights of a base model with an adapter merged in. The result computes what the two did together."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ...architectures.catalogue import model_classes
from ...architectures.catalogue.entry import template_of
from ...checkpoint.checkpoint import Checkpoint
from ...errors import RefusedError
from ...tensors import dtypes
from ...tensors.elementwise import cast, weighted_sum
from ...tensors.tensor import Tensor
from . import arithmetic
from .base import CHECK_BASE
from .parts import Parts
from .settings import Settings

Result = TypeVar("Result")
_CONV1D = (".c_attn", ".c_proj", ".c_fc", ".q_attn")
_PARAMETERS = ("gate_up_proj", "up_proj", "down_proj", "weight")
"""The parameters of one module that `target_parameters` can name, in the order in which PEFT wraps them."""


class Merger:
    def __init__(self, base: Checkpoint, parts: Parts, settings: Settings, unrounded: bool) -> None:
        self.base, self.parts, self.settings, self.unrounded = base, parts, settings, unrounded
        self.values = base.with_aliases()
        self.has_conv1d = any(n.endswith(".c_attn.weight") and t.shape[0] < t.shape[-1] for n, t in self.values.items())

    def merged(self) -> Checkpoint:
        owner_of, parts = self.base.ties, self.parts
        self._require_every_layer()
        for name, tensor in parts.shared.items():
            self._replace(name, tensor, tied=True)
        for (module, _), own in parts.modules.items():
            if rows := own.get("trainable_tokens_delta"):
                name, tokens = f"{module}.weight", self.settings.tokens(module)
                # The head's entry repeats the embedding's.
                if name not in owner_of or not any(f"{m}.weight" == owner_of[name] for m, _ in parts.modules):
                    weight = cast(self.values[name], dtypes.FLOAT32, name) if self.unrounded else self.values[name]
                    weight = self._fitting(name, arithmetic.with_rows, weight, tokens, rows, name)
                    self._replace(name, weight, tied=True)
        for name, tensor in parts.copies.items():
            self._replace(name, tensor, tied=self.settings.ensure_weight_tying)
        updates = [
            update
            for (module, depth), own in parts.modules.items()
            if own.keys() != {"trainable_tokens_delta"}
            for update in self._fitting(module, self._adapt, module, depth, own).items()
        ]
        for name, tensor in updates:
            self.values[name] = tensor if self.unrounded else cast(tensor, self.values[name].dtype, name)
        ties = {alias: owner for alias, owner in owner_of.items() if self._stays_tied(alias, owner)}
        return replace(self.base, weights={n: t for n, t in self.values.items() if n not in ties}, ties=ties)

    def _require_every_layer(self) -> None:
        """A deeper base has modules for which the adapter was never trained."""
        adapted = {module for module, _ in self.parts.modules}
        templates = set(map(template_of, adapted))
        for module in (name.removesuffix(".weight") for name in self.values if name not in self.parts.copies):
            if module not in adapted and template_of(module) in templates and self.settings.must_adapt(module):
                message = "the adapter's config targets it, but the adapter has nothing for it"
                raise RefusedError(message, file=self.base.path, tensor=module, remedy=CHECK_BASE)

    def _stays_tied(self, alias: str, owner: str) -> bool:
        if self.values[alias] is self.values[owner]:
            return True
        # With ensure_weight_tying, the head's factors are the embedding's, transposed.
        head, embedding = (self.parts.modules.get((name.removesuffix(".weight"), 0), {}) for name in (alias, owner))
        pairs = [(head.get(f"lora_{a}.weight"), embedding.get(f"lora_embedding_{b}")) for a, b in ("AB", "BA")]
        same_scaling = len({self.settings.scaling(name.removesuffix(".weight")) for name in (alias, owner)}) == 1
        same_factors = all(a and b and a.tobytes() == b.transposed().tobytes() for a, b in pairs)
        return same_factors and same_scaling and len(head) == len(embedding) == 2

    def _replace(self, name: str, tensor: Tensor, *, tied: bool) -> None:
        old, ties = self.values.get(name), self.base.ties
        # A vocabulary may have been resized, and a classifier may have other labels.
        if old and (old.shape[1:] != tensor.shape[1:] or old.ndim != tensor.ndim):
            message = f"the adapter holds it with shape {list(tensor.shape)}, but the base with {list(old.shape)}"
            raise RefusedError(message, file=self.base.path, tensor=name, remedy=CHECK_BASE)
        like = old or next(iter(self.base.weights.values()))
        if tensor.dtype.is_float and like.dtype.is_float and not self.unrounded:
            tensor = cast(tensor, like.dtype, name)
        owner = ties.get(name, name)
        sharing = [owner, *(alias for alias in ties if ties[alias] == owner)] if tied else [name]
        self.values.update(dict.fromkeys(sharing, tensor))

    def _fitting(self, name: str, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return function(*arguments)
        except (KeyError, ValueError) as error:
            why = f"{error.args[0]} is missing" if isinstance(error, KeyError) else error
            raise RefusedError(f"the adapter does not fit: {why}", tensor=name, remedy=CHECK_BASE) from None

    def _adapt(self, module: str, depth: int, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        parameter = self._parameter(module, depth)
        name, key = (parameter, parameter) if parameter else (f"{module}.weight", module)
        weight, rank, scaling = self.values[name], self.settings.rank(key), self.settings.scaling(key)
        is_embedding = "lora_embedding_A" in own
        a, b = (own[f"lora_embedding_{side}" if is_embedding else f"lora_{side}.weight"] for side in "AB")
        transposed = is_embedding or self._is_transposed(module, weight, a)
        if self.unrounded and (parameter or is_embedding):
            # For these, PEFT rounds the product to the weight's type before it adds it.
            weight = cast(weight, dtypes.FLOAT32, name)
        if parameter and weight.ndim == 3:
            return {name: arithmetic.add_to_experts(weight, a, b, rank, scaling, name, transposed=transposed)}
        is_dora = self.settings.use_dora or "lora_magnitude_vector" in own
        rounds = bool(parameter or is_embedding) and not is_dora
        merged = arithmetic.add_product(weight, a, b, rank, scaling, name, transposed=transposed, rounds=rounds)
        if is_dora:
            merged = arithmetic.with_magnitudes(merged, own["lora_magnitude_vector"], name, transposed=transposed)
        if bias := own.get("lora_B.bias"):
            terms = [cast(self.values[f"{module}.bias"], dtypes.FLOAT32, name), bias]
            return {name: merged, f"{module}.bias": weighted_sum(terms, [1, scaling])}
        return {name: merged}

    def _parameter(self, module: str, depth: int) -> str | None:
        """The adapter's names omit which of a module's `target_parameters` it is for. The last one is outermost."""
        targets = self.settings.target_parameters
        candidates = {f"{module}.{target.rpartition('.')[2]}" for target in targets} & self.values.keys()
        named = sorted(name for name in candidates if f".{name}".endswith(tuple(f".{target}" for target in targets)))
        if not named:
            return None
        order = [f"{module}.{parameter}" for parameter in _PARAMETERS]
        if len(named) > 1 and not set(named) <= set(order):
            raise ValueError(f"the order of {', '.join(named)} in memory is not known")
        if len(named) != sum((module, each) in self.parts.modules for each in range(len(named) + 1)):
            raise ValueError(f"the adapter's config names {', '.join(named)}, but it has another number of factors")
        return sorted(named, key=order.index)[-1 - depth] if len(named) > 1 else named[0]

    def _is_transposed(self, module: str, weight: Tensor, a: Tensor) -> bool:
        """Shapes show it, except in a square matrix. PEFT goes by the module's class, and not by its own flag."""
        if weight.ndim == 3 and f"{module}.weight" not in self.values:
            first, second = (self.values.get(f"{module}.{name}") for name in ("gate_up_proj", "down_proj"))
            if first and second:
                return first.shape[1:] == (second.shape[2], 2 * second.shape[1])
            if weight.shape[1] == weight.shape[2]:
                raise ValueError("its matrices are square, so which axis holds the inputs is not known")
            return weight.shape[1] == a.shape[-1]
        if weight.ndim != 2:
            return False
        if weight.shape[0] != weight.shape[1]:
            return weight.shape[0] == a.shape[-1]
        if self.has_conv1d:
            return module.endswith(_CONV1D)
        return self.settings.fan_in_fan_out and not model_classes(self.base.config)
