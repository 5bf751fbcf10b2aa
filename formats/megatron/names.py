"""Megatron's tensors: how each is split, and how each dialect names and orders them.

Everywhere else a *name* is the local layer spec's, and a *key* is what a file has.
"""

from __future__ import annotations

import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ckpttool.adapter import Ordered, Split, Tensor

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
EXTRA_STATE = "_extra_state"
LOCAL, ENGINE, PRE_CORE = "local", "transformer_engine", "legacy"

QKV, ATTENTION = "self_attention.linear_qkv", "self_attention.core_attention"
_MODEL = tomllib.loads(Path(__file__).with_name("gpt_model.toml").read_text())
_FIRST, _LAST = _MODEL["first"], _MODEL["last"]
_LAYER_ORDER = {
    (implementation, latent): [name if name == "input_layernorm" else f"self_attention.{name}" for name in start]
    + _MODEL["layer_rest"]
    for latent, table in ((False, "attention"), (True, "latent_attention"))
    for implementation, start in _MODEL[table].items()
}
_LAYER_MODULES = {module for order in _LAYER_ORDER.values() for module in order}
_SPLIT = _MODEL["split"]
_LATENT_DOWN, _LATENT_UP = _MODEL["required"]["latent"]
_KINDS = ("weight", "bias", "gate_weight", "expert_bias", "softmax_offset", EXTRA_STATE)
_NAME = re.compile(r"(?:decoder\.layers\.([0-9]{1,6})\.(?:mlp\.experts\.local_experts\.([0-9]{1,6})\.)?)?(.*)", re.S)
_FUSED_NORMS = {"input_layernorm": QKV, "pre_mlp_layernorm": "mlp.linear_fc1"}
_FUSED_LATENT_NORMS = {
    "self_attention.q_layernorm": "self_attention.linear_q_up_proj",
    "self_attention.kv_layernorm": _LATENT_UP,
    "pre_mlp_layernorm": "mlp.linear_fc1",
}
_GROUPED = re.compile(r"mlp\.experts\.(linear_fc[12])\.(weight|bias|_extra_state)([0-9]*)$")
_PRE_CORE_LINEARS, _PRE_CORE_NORMS = _MODEL["legacy_linears"], _MODEL["legacy_norms"]
_FROM_PRE_CORE = {
    **{old.removeprefix(cut): new for new, old in _PRE_CORE_LINEARS.items() for cut in ("", "self_")},
    **{f"{old}_{norm}": new for new, old in _PRE_CORE_NORMS.items() for norm in ("norm", "layernorm")},
    "word_embeddings_for_head": "output_layer",
}
_PRE_CORE_KEY = re.compile(r"(?:language_model\.(?:encoder\.|transformer\.)?)?(layers\.[0-9]+\.)?(.*)\.([^.]*)", re.S)
TIED_HEAD_KEY = "word_embeddings_for_head"


class Name(NamedTuple):
    layer: int | None
    expert: int | None
    module: str
    kind: str

    def __str__(self) -> str:
        layer = "" if self.layer is None else f"decoder.layers.{self.layer}."
        expert = "" if self.expert is None else f"mlp.experts.local_experts.{self.expert}."
        return f"{layer}{expert}{self.module}{'.' if self.module else ''}{self.kind}"

    @property
    def is_known(self) -> bool:
        modules = (*_FIRST, *_LAST) if self.layer is None else _LAYER_MODULES
        return self.module in modules and self.kind in _KINDS

    @property
    def is_parameter(self) -> bool:
        return self.kind not in ("expert_bias", EXTRA_STATE)

    @property
    def is_linear(self) -> bool:
        return self.module.rpartition(".")[2].startswith("linear_") or self.module == "output_layer"

    @property
    def on_first_stage(self) -> bool:
        return self.module in _FIRST

    def split(self, cuts: Cuts) -> Split | None:
        """None for a tensor that every TP rank holds whole, and for an unknown one, which callers refuse."""
        if self.module in _SPLIT["column"] or (cuts.latents and self.module in _SPLIT["latent"]):
            return Split(0, (1, 1)) if cuts.gated and self.module.endswith("linear_fc1") else Split(0)
        return Split(1) if self.module in _SPLIT["row"] and self.kind == "weight" else None


class Cuts(NamedTuple):
    """What differs between models in how TP cuts a module. It shows in one rank's shards as in whole tensors."""

    gated: bool
    """`linear_fc1` holds a gate as well."""
    latents: bool
    """The projections down to the latents are split."""

    @classmethod
    def of(cls, chunks: Iterable[Mapping[str, Tensor]], dialect: Dialect) -> Cuts:
        def pairs(first: str, second: str) -> Iterator[tuple[int, int]]:
            """The outputs of one layer and the inputs of the next."""
            for weights in held:
                for name in (name for name in weights if name.endswith(f"{first}.weight")):
                    after = weights.get(name.replace(first, second))
                    if isinstance(after, Tensor) and weights[name].ndim == after.ndim == 2:
                        yield weights[name].shape[0], after.shape[1]

        held = list(chunks)
        outputs, inputs = next(pairs("linear_fc1", "linear_fc2"), (0, 1))
        down, up = next(pairs(_LATENT_DOWN, _LATENT_UP), (0, 0))
        return cls(outputs == 2 * inputs, dialect.implementation != ENGINE or down <= up)


@lru_cache(maxsize=1 << 16)
def parse(name: str) -> Name:
    layer, expert, rest = _NAME.findall(name)[0]
    module, _, kind = rest.rpartition(".")
    return Name(int(layer) if layer else None, int(expert) if expert else None, module, kind)


def has_latents(names: Iterable[str]) -> bool:
    return any(_LATENT_UP in name for name in names)


def layer_count(names: Iterable[str]) -> int:
    return 1 + max((layer for name in names if (layer := parse(name).layer) is not None), default=-1)


def expert_count(names: Iterable[str]) -> int:
    return 1 + max((expert for name in names if (expert := parse(name).expert) is not None), default=-1)


def sparse_layers(names: Iterable[str]) -> set[int | None]:
    """The layers that have experts."""
    return {parse(name).layer for name in names if parse(name).expert is not None}


def required_weights(names: Collection[str]) -> Iterator[str]:
    """Those that a whole model with these layers and experts has."""
    required, experts = _MODEL["required"], range(expert_count(names))
    sparse = sparse_layers(names)
    every_layer = required["layer"] + required["latent" if has_latents(names) else "attention"]
    yield from (f"{module}.weight" for module in required["ends"])
    for layer in range(layer_count(names) or 1):
        for module in every_layer + required["sparse" if layer in sparse else "dense"]:
            yield str(Name(layer, None, module, "weight"))
        if layer in sparse:
            yield from (
                str(Name(layer, expert, module, "weight")) for expert in experts for module in required["expert"]
            )


def flatten_state_dict(state: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The entries of a state dict, which pre-core models nest."""
    for key, value in state.items():
        if isinstance(value, dict) and not key.endswith(EXTRA_STATE):
            yield from flatten_state_dict(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


class Dialect(NamedTuple):
    implementation: str = LOCAL
    grouped: bool = False
    """Transformer Engine's grouped experts: `linear_fc1.weight0`, `linear_fc1.weight1`, ..."""
    norm: str = "norm"
    """How a pre-core model ends the names of its norms."""
    latent: bool = False
    """Multi-head latent attention, whose layers have another order and other fused norms."""

    @classmethod
    def of_keys(cls, keys: list[str]) -> Dialect:
        if any(key.startswith("language_model.") for key in keys):
            return cls(PRE_CORE, norm="layernorm" if any("_layernorm." in key for key in keys) else "norm")
        implementation = ENGINE if any(".layer_norm_" in key for key in keys) else LOCAL
        return cls(implementation, any(_GROUPED.search(key) for key in keys), latent=has_latents(keys))

    def name_of(self, key: str) -> str:
        if self.implementation == PRE_CORE and (match := _PRE_CORE_KEY.fullmatch(key)):
            layer, module, kind = match.groups()
            key = f"{'decoder.' + layer if layer else ''}{_FROM_PRE_CORE.get(module, module)}.{kind}"
        for norm, linear in (*_FUSED_NORMS.items(), *_FUSED_LATENT_NORMS.items()):
            key = key.replace(f"{linear}.layer_norm_", f"{norm}.")
        return _GROUPED.sub(lambda m: f"mlp.experts.local_experts.{m[3] or 0}.{m[1]}.{m[2]}", key)

    def key_of(self, name: Name, has_experts: bool) -> str:
        """The key in a core model's rank file. `has_experts` is about this layer."""
        if self.grouped and name.expert is not None:
            number = "" if name.kind == EXTRA_STATE else name.expert
            return str(Name(name.layer, None, f"mlp.experts.{name.module}", f"{name.kind}{number}"))
        return str(self.fuse_norm(name, has_experts) if self.implementation == ENGINE else name)

    def state_dict(self, entries: Mapping[Name, Any], tied: bool) -> dict[str, Any]:
        """A model chunk's state dict, from its entries under this rank's layer and expert numbers."""
        if self.implementation != PRE_CORE:
            sparse = {name.layer for name in entries if name.expert is not None}
            return Ordered(
                (self.key_of(name, name.layer in sparse), value)
                for name, value in entries.items()
                if not (self.grouped and name.expert and name.kind == EXTRA_STATE)
            )
        model: dict[str, Any] = {}
        state = {"language_model": model}
        for name, value in entries.items():
            if name.on_first_stage:
                model.setdefault("embedding", {})[name.module.partition(".")[2]] = Ordered({name.kind: value})
            elif name.module != "output_layer":
                module = _PRE_CORE_LINEARS.get(name.module) or f"{_PRE_CORE_NORMS[name.module]}_{self.norm}"
                layer = "" if name.layer is None else f"layers.{name.layer}."
                model.setdefault("encoder", Ordered())[f"{layer}{module}.{name.kind}"] = value
            elif not tied:
                model.setdefault("output_layer", Ordered())[name.kind] = value
            elif name.kind == "weight":
                state[TIED_HEAD_KEY] = Ordered(weight=value)
        model.setdefault("encoder", Ordered())
        return state

    def can_hold(self, name: Name) -> bool:
        if self.implementation == PRE_CORE:
            return name.is_known and (name.layer is None or name.module in (*_PRE_CORE_LINEARS, *_PRE_CORE_NORMS))
        return name.is_known and (name.layer is None or name.module in _LAYER_ORDER[self.implementation, self.latent])

    def position(self, name: Name) -> tuple[int, ...]:
        """Sorts known names into the order in which the model registers them, which is the optimizer's."""
        kind = _KINDS.index(name.kind)
        if name.layer is None:
            return (0, _FIRST.index(name.module), kind) if name.on_first_stage else (2, _LAST.index(name.module), kind)
        order = _LAYER_ORDER[self.implementation, self.latent]
        module = order.index(name.module)
        if name.expert is None:
            return (1, name.layer, module, kind)
        inside = (module, name.expert) if self.grouped else (name.expert, module)
        return (1, name.layer, order.index("linear_fc1"), *inside, kind)

    def fuse_norm(self, name: Name, keep_mlp_norm: bool) -> Name:
        """Transformer Engine keeps a norm inside the linear layer that follows it."""
        fused = _FUSED_LATENT_NORMS if self.latent else _FUSED_NORMS
        if name.module not in fused or (keep_mlp_norm and name.module == "pre_mlp_layernorm"):
            return name
        return Name(name.layer, None, fused[name.module], f"layer_norm_{name.kind}")
