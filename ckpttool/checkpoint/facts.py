"""The one table of facts: what a user may tell us about a model or its run, under which names and with which values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from ..errors import UsageError


class Type(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]
    number: type[int] | type[float] | None = None

    def convert(self, value: Any) -> Any:
        """96.0 is 96 and "1e-5" is a float. What is not a number of this type stays as it is."""
        if self.number and not isinstance(value, bool):
            with suppress(TypeError, ValueError, OverflowError):
                if math.isfinite(number := float(value)) and self.number(number) == number:
                    return self.number(value if type(value) is int else number)
        return value


def _number(expected: str, kind: type[int] | type[float], within: Callable[[float], bool]) -> Type:
    return Type(expected, lambda value: type(value) is kind and within(value), kind)


COUNT = _number("a positive whole number", int, lambda n: n > 0)
_INDEX = _number("a whole number of 0 or more", int, lambda n: n >= 0)
_SEED = _number("a 32-bit integer", int, lambda n: -(1 << 31) <= n < 1 << 31)
_AMOUNT = _number("a number of 0 or more", float, lambda n: 0 <= n < math.inf)
_POSITIVE = _number("a positive number", float, lambda n: 0 < n < math.inf)
_BETA = _number("a number from 0 to below 1", float, lambda n: 0 <= n < 1)
_SWITCH = Type("true or false", lambda value: isinstance(value, bool))
_NAME = Type("a name", lambda value: isinstance(value, str) and bool(value))
_OBJECT = Type('a JSON object, such as {"rope_type":"linear","factor":2}', lambda value: isinstance(value, dict))
_NAMES = Type(
    'a list of names, such as ["LlamaForCausalLM"]',
    lambda value: isinstance(value, list | tuple) and all(map(_NAME.accepts, value)),
)
_SHAPE = Type(
    "a list of sizes, such as [3,32,32]",
    lambda value: isinstance(value, list | tuple) and all(map(COUNT.accepts, value)),
)


class Fact(NamedTuple):
    about: Literal["model", "optimizer", "run"]
    """Those about the model go into `Checkpoint.config`, and the others into `Checkpoint.facts`."""
    type: Type
    synonyms: tuple[str, ...] = ()
    overrides: bool = False
    """It may replace a stored value, because the files are often wrong. It must still fit the tensors."""


FACTS = {
    "hidden_size": Fact("model", COUNT, ("n_embd", "d_model", "dim")),
    "num_hidden_layers": Fact("model", COUNT, ("n_layer", "n_layers", "num_layers")),
    "num_attention_heads": Fact("model", COUNT, ("n_head", "n_heads")),
    "num_key_value_heads": Fact("model", COUNT, ("n_kv_head", "n_kv_heads")),
    "intermediate_size": Fact("model", COUNT, ("n_inner",)),
    "max_position_embeddings": Fact("model", COUNT, ("n_positions", "block_size")),
    "num_local_experts": Fact("model", COUNT, ("num_experts",)),
    "num_experts_per_tok": Fact("model", _INDEX),
    "head_dim": Fact("model", COUNT),
    "vocab_size": Fact("model", COUNT, overrides=True),
    "tie_word_embeddings": Fact("model", _SWITCH, overrides=True),
    "rms_norm_eps": Fact("model", _POSITIVE, ("norm_eps",)),
    "layer_norm_epsilon": Fact("model", _POSITIVE),
    "rope_theta": Fact("model", _POSITIVE),
    "rope_scaling": Fact("model", _OBJECT),
    "rope_parameters": Fact("model", _OBJECT),
    "use_scaled_rope": Fact("model", _SWITCH),
    "model_type": Fact("model", _NAME),
    "architectures": Fact("model", _NAMES),
    "pad_token_id": Fact("model", _INDEX),
    "optimizer": Fact("optimizer", _NAME),
    "learning_rate": Fact("optimizer", _AMOUNT, ("lr",)),
    "weight_decay": Fact("optimizer", _AMOUNT),
    "adam_beta1": Fact("optimizer", _BETA, ("beta1",)),
    "adam_beta2": Fact("optimizer", _BETA, ("beta2",)),
    "adam_epsilon": Fact("optimizer", _AMOUNT, ("eps", "adam_eps", "adagrad_eps", "adadelta_eps", "rmsprop_eps")),
    "momentum": Fact("optimizer", _AMOUNT, ("sgd_momentum", "rmsprop_momentum")),
    "alpha": Fact("optimizer", _AMOUNT, ("rmsprop_alpha",)),
    "rho": Fact("optimizer", _AMOUNT, ("adadelta_rho",)),
    "lr_decay": Fact("optimizer", _AMOUNT, ("adagrad_lr_decay",)),
    "initial_accumulator_value": Fact("optimizer", _AMOUNT, ("adagrad_initial_accumulator_value",)),
    **dict.fromkeys(("dampening", "momentum_decay", "max_grad_norm"), Fact("optimizer", _AMOUNT)),
    **dict.fromkeys(("nesterov", "amsgrad", "centered", "maximize"), Fact("optimizer", _SWITCH)),
    **dict.fromkeys(("decoupled_weight_decay", "eps_before_correction"), Fact("optimizer", _SWITCH)),
    "loss_factor": Fact("optimizer", _POSITIVE),
    "step": Fact("run", _INDEX, ("global_step", "global_steps", "iteration")),
    "samples": Fact("run", _INDEX, ("data_position", "consumed_samples", "consumed_train_samples", "global_samples")),
    "current_rate": Fact("run", _AMOUNT),
    "padded_vocab_size": Fact("run", COUNT, overrides=True),
    **dict.fromkeys(("vpp", "world_size", "grad_accum", "grid_height", "io_partitions"), Fact("run", COUNT)),
    **dict.fromkeys(("global_batch_size", "train_batch_size", "mini_batch_size"), Fact("run", COUNT)),
    **dict.fromkeys(("logging_steps", "save_steps", "eval_steps"), Fact("run", COUNT)),
    **dict.fromkeys(("root_random_seed", "random_seed", "data_seq_random_seed"), Fact("run", _SEED)),
    **dict.fromkeys(("tokenizer_type", "base_model_prefix"), Fact("run", _NAME)),
    "mixed_dtypes": Fact("run", _SWITCH),
    "input_shape": Fact("run", _SHAPE),
}
NAMES = {spelling: name for name, fact in FACTS.items() for spelling in (name, *fact.synonyms)}
"""The name of a fact, by each of its spellings."""
UNSET = (("vocab_size", -1),)
"""Entries of a config that state nothing. This one leaves the size to the tokenizer."""
BETAS = ("adam_beta1", "adam_beta2")


def is_about_model(key: str) -> bool:
    """Whether the key belongs in a config.json. Any key that `FACTS` lacks does."""
    return key not in NAMES or FACTS[NAMES[key]].about == "model"


def check_facts(given: Mapping[str, Any], flag: str = "--assume") -> dict[str, Any]:
    """The values in their types, under the table's names. A config key keeps its spelling, which is its family's."""
    pairs = [(key, value) for key, value in given.items() if key != "betas"]
    if "betas" in given:
        if not (isinstance(betas := given["betas"], list | tuple) and len(betas) == 2):
            raise UsageError(f"betas must be two numbers, not {betas!r}", remedy="Write it like betas=[0.9,0.95].")
        pairs += zip(BETAS, betas, strict=True)
    checked: dict[str, Any] = {}
    for key, typed in pairs:
        name, value = NAMES.get(key, key), typed
        if name in FACTS and value is not None:
            value = FACTS[name].type.convert(value)
            if not FACTS[name].type.accepts(value):
                raise UsageError(f"{key} must be {FACTS[name].type.expected}, not {typed!r}", remedy=f"Check {flag}.")
        for other, earlier in checked.items():
            if NAMES.get(other) == name and earlier != value:
                raise UsageError(f"{name} is given twice, as {earlier!r} and as {value!r}", remedy="Keep one.")
        if is_about_model(key):
            checked[key] = value
        elif value is not None:
            checked[name] = value
    return checked


def agree(first: Any, second: Any) -> bool:
    """Whether two values of a fact are the same, although a file may hold one in float32."""
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-6 if float in (type(first), type(second)) else 0)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(agree, first, second))
    return bool(first == second)


class Facts(dict[str, Any]):
    """Facts by name. Looking one up counts as using it, so look only when the answer matters.

    Besides the table's there is `computes_differently`: as phrases, what the model does that no config can express.
    """

    def __init__(self, values: Mapping[str, Any] | None = None, used: set[str] | None = None) -> None:
        super().__init__(values or {})
        self.used = set() if used is None else used

    @classmethod
    def from_file(cls, stored: Mapping[str, Any]) -> Facts:
        """Facts stored in a file. One with an invalid value is skipped, and so stays unknown."""
        facts = cls()
        for key, value in dict(stored).items():
            with suppress(UsageError):
                facts.update(check_facts({key: value}))
        return facts

    def __getitem__(self, key: str) -> Any:
        self.used.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def without(self, *keys: str) -> Facts:
        return Facts({key: value for key, value in self.items() if key not in keys}, self.used)
