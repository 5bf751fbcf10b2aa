"""Building a transformers class on the meta device under many configs, and recording what each build holds."""

from __future__ import annotations

import copy
import inspect
import random
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from ..entry import template_of

_EXPERT_COUNT = re.compile(r"(^|\.)(n|num|moe_num)_(local_|routed_)?experts$")
_LAYER_COUNT = re.compile(r"(layers?|depth|blocks)$")
_NO_EFFECT = re.compile(
    r"(^|\.)(_(?!remove)|output_|return_dict|use_cache|torchscript|gradient_check|is_encoder_dec)|token_id"
)
_OPTIONAL_SIZE = re.compile(r"rank|shared|dense|prefix_hidden|residual")
_OTHER_WIDTH = re.compile(r"((?:\w+\.)*)\w*(embed(ding)?|proj(ection)?|output)_(size|dim)")
_LAYER_KINDS = ("full_attention", "attention", "linear_attention", "mamba", "conv")
SIZES = ("vocab_size", "intermediate_size", "hidden_size")


class Weight(NamedTuple):
    shape: tuple[int, ...]
    kind: str
    """`parameter`, `frozen` or `buffer`."""
    decays: bool
    is_float32: bool
    """The class makes it float32 though the default type is bfloat16."""
    owner: str
    """The first name of the same tensor."""


class Probe(NamedTuple):
    settings: dict[str, Any]
    """The config's values by dotted path."""
    weights: dict[str, Weight]

    @property
    def structure(self) -> set[tuple[str, ...]]:
        """Each form of each module, and each tie, whatever the number of layers."""
        modules = modules_of(self.weights).items()
        forms = {(path, *dict.fromkeys(template_of(f".{c}") for c in own)) for path, each in modules for own in each}
        return forms | {(template_of(name), template_of(weight.owner)) for name, weight in self.weights.items()}


def modules_of(names: Iterable[str]) -> dict[str, list[list[str]]]:
    """The children of each module, in order, gathered by the module's template."""
    children: dict[str, dict[str, None]] = defaultdict(dict)
    for name in names:
        parts = name.split(".")
        for depth, part in enumerate(parts):
            children[".".join(parts[:depth])][part] = None
    gathered = defaultdict(list)
    for module, own in children.items():
        gathered[template_of(module)].append(list(own))
    return gathered


def settings_of(config: Any, path: str = "") -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in vars(config).items():
        nested = isinstance(value, transformers.PretrainedConfig)
        settings |= settings_of(value, f"{path}{key}.") if nested else {path + key: value}
    return settings


def configs_in(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            yield from configs_in(value, f"{path}{key}.")


@contextmanager
def without_initialisation() -> Iterator[None]:
    """Initialising meta tensors takes most of a build's time. bfloat16 shows what a class makes float32 on purpose."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(transformers.PreTrainedModel, "init_weights"))
        for name in dir(torch.nn.init):
            if name.endswith("_") and not name.startswith("_"):
                stack.enter_context(mock.patch.object(torch.nn.init, name, lambda tensor, *_, **__: tensor))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.bfloat16)
        yield


class Prober:
    """Probes the classes of one model type. What the first class shows about the config spares builds of the others."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.defaults = settings_of(config)
        self.small: dict[str, Any] | None = None
        self.useless: set[str] = set()
        self.read: set[str] = set()

    def probes(self, model_class: Any) -> Iterator[tuple[Probe, Any]]:
        """Each build that succeeds, with its model. The first has the default settings, but for its depth."""
        self.read = set()
        if self.small is None:
            self.small = self._small_settings(model_class)
        if (first := self._build(model_class, self.small)) is None:
            return
        yield first
        switches: dict[str, Any] = {}
        tried: set[str] = set()
        # A switch can make the class read further settings.
        pending = [(dict[str, Any](), change) for change in self._changes(model_class, first[0])]
        for others, (key, value) in pending:
            if (label := f"{others} {key} {value}") in self.useless | tried:
                continue
            tried.add(label)
            known = set(self.read)
            built = self._build(model_class, self.small | others | {key: value})
            if built and built[0].weights != first[0].weights:
                yield built
                if built[0].structure != first[0].structure and not others:
                    switches[key] = value
                    later = [change for change in self._changes(model_class, built[0]) if change[0] not in known]
                    pending += [({key: value}, change) for change in later]
            elif "tie_" not in key:
                self.useless.add(label)
        chance = random.Random(0)
        mixes = [{key: value for key, value in switches.items() if chance.random() < 0.5} for _ in switches]
        for mix in [switches, *mixes[:6]]:
            if len(mix) > 1 and (built := self._build(model_class, self.small | mix)):
                yield built
        resized = [
            self.small | mix | sizes for sizes in self._other_sizes() for mix in ({}, switches)[: 1 + bool(switches)]
        ]
        yield from filter(None, (self._build(model_class, changes) for changes in resized))

    def _small_settings(self, model_class: Any) -> dict[str, Any]:
        """Few experts, and the fewest layers that still have every kind of layer."""
        counts = {key: value for key, value in self.defaults.items() if type(value) is int}
        experts = {key: 3 for key, value in counts.items() if _EXPERT_COUNT.search(key) and value > 3}
        for narrow in (experts, {}, experts | dict(_blanks(self.config))):
            if whole := self._build(model_class, narrow):
                break
        else:
            return {}
        for depth in (2, 4, 6, 8, 12):
            shallow = narrow | {key: depth for key, n in counts.items() if _LAYER_COUNT.search(key) and n > depth}
            if (built := self._build(model_class, shallow)) and built[0].structure == whole[0].structure:
                return shallow
        return narrow

    def _changes(self, model_class: Any, probe: Probe) -> Iterator[tuple[str, Any]]:
        lengths = _list_lengths(probe)
        for key, value in probe.settings.items():
            if (key not in self.read and "tie_word" not in key) or _NO_EFFECT.search(key):
                continue
            if isinstance(value, bool):
                yield key, not value
            elif isinstance(value, str):
                yield from ((key, other) for other in _choices(model_class, key) if other != value)
            elif value is None:
                yield from ((key, other) for other in (([1],) if key.endswith("layer_indices") else (True, 8)))
            elif isinstance(value, list) and key.endswith("layer_types") and len(set(value)) == 1:
                # A hybrid's default config may have one kind of layer only.
                yield from ((key, [kind, *value[1:]]) for kind in _LAYER_KINDS if kind != value[0])
            elif isinstance(value, int):
                if value in lengths or _LAYER_COUNT.search(key) or _EXPERT_COUNT.search(key):
                    yield key, value + 1
                    yield key, value - 1
                # With experts in every layer by default, the dense MLP would never be seen.
                if key.endswith("sparse_step") and value == 1:
                    yield key, 2
                if _OPTIONAL_SIZE.search(key) or not value:
                    yield from ((key, other) for other in ((None, 0) if value else (2,)))

    def _other_sizes(self) -> Iterator[dict[str, int]]:
        """Sizes that nothing else has, so that an axis which follows one is that size."""
        for names in SIZES[:2], SIZES[2:]:
            keys = [path + c.attribute_map.get(name, name) for path, c in configs_in(self.config) for name in names]
            sizes = [(key, size) for key in keys if type(size := self.defaults.get(key)) is int]
            # The width must stay a multiple of the number of heads.
            yield {key: size + 7 + 6 * n if names[1:] else size * (2 + n) for n, (key, size) in enumerate(sizes)}
        # Some classes project between two widths only if they differ.
        widths = {path: getattr(config, "hidden_size", None) for path, config in configs_in(self.config)}
        others = (match for key in self.defaults if (match := _OTHER_WIDTH.fullmatch(key)) and self.defaults[key])
        if equal := {match[0]: width for match in others if isinstance(width := widths.get(match[1]), int)}:
            yield equal

    def _build(self, model_class: Any, changes: Mapping[str, Any]) -> tuple[Probe, Any] | None:
        config = copy.deepcopy(self.config)
        parts = dict(configs_in(config))
        for key, value in changes.items():
            path, dot, name = key.rpartition(".")
            vars(parts[path + dot])[name] = value
        settings = settings_of(config)
        for path, part in parts.items():
            vars(part)["_catalogue_path"] = path
        # Some classes compute with small tensors as they are built, which the meta device cannot do.
        for device in (torch.device("meta"), mock.patch.object(torch, "empty", _empty_on_meta)):
            try:
                with device, self._reads_recorded():
                    model = model_class(config)
                    model.tie_weights()
                return Probe(settings, _weights_of(model)), model
            except Exception as error:  # Many settings do not go together, and each class fails in its own way.
                if "meta" not in str(error).lower():
                    break
        return None

    def _reads_recorded(self) -> Any:
        original = transformers.PretrainedConfig.__getattribute__

        def read(config: Any, key: str) -> Any:
            own = object.__getattribute__(config, "__dict__")
            self.read.add(own.get("_catalogue_path", "?") + type(config).attribute_map.get(key, key))
            return original(config, key)

        return mock.patch.object(transformers.PretrainedConfig, "__getattribute__", read)


def _blanks(config: Any) -> Iterator[tuple[str, Any]]:
    """Values for what some default configs leave open, though their models cannot be built without it."""
    for path, part in configs_in(config):
        width, heads = getattr(part, "hidden_size", None), getattr(part, "num_attention_heads", None)
        if isinstance(width, int) and isinstance(heads, int) and width % heads:
            yield f"{path}num_attention_heads", (heads := 8)
        kinds = ("conv", "full_attention") if hasattr(part, "conv_L_cache") else ("full_attention",)
        usual: dict[str, Any] = {
            "head_dim": 16,
            "num_key_value_heads": heads,
            "vocab_size": 1000,
            "vocabulary_map": {},
            "layer_types": [*kinds] * 200,
            "mlp_layer_types": ["dense", "sparse"] * 200,
        }
        for key in (key for key, value in vars(part).items() if value is None and not key.startswith("_")):
            if key in usual or re.search("experts|(intermediate|hidden)_size|top_?k", key):
                yield path + key, usual.get(key, 3)


_empty = torch.empty


def _empty_on_meta(*sizes: Any, **options: Any) -> Any:
    return _empty(*sizes, **options | {"device": "meta"})


def _choices(model_class: Any, key: str) -> set[str]:
    """The strings that the class's code compares a setting with."""
    source = inspect.getsource(sys.modules[model_class.__module__])
    tests = re.findall(rf"\.{re.escape(key.rpartition('.')[2])} (?:==|!=|in|not in) (.*)", source)
    return {choice for test in tests for choice in re.findall(r'"([\w-]+)"', test)}


def _list_lengths(probe: Probe) -> set[int]:
    items = {match.groups() for name in probe.weights for match in re.finditer(r"^(.*?)[._](\d+)\.", name)}
    return set(Counter(parent for parent, _ in items).values())


def _weights_of(model: Any) -> dict[str, Weight]:
    decayed = set(transformers.Trainer.get_decay_parameter_names(None, model))
    owners: dict[int, str] = {}
    weights = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor):
            trained = "parameter" if tensor.requires_grad else "frozen"
            kind = trained if isinstance(tensor, torch.nn.Parameter) else "buffer"
            owner = owners.setdefault(id(tensor), name)
            weights[name] = Weight(tuple(tensor.shape), kind, name in decayed, tensor.dtype == torch.float32, owner)
    return weights
