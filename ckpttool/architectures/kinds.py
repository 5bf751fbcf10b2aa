"""Which weights are parameters and which are buffers. A state dict lists both alike."""

from __future__ import annotations

import re
from typing import Literal

from ..checkpoint.checkpoint import Checkpoint
from ..tensors.tensor import Tensor
from .catalogue import ModelClass, class_with_names, classes_that_saved, model_classes
from .catalogue.entry import Node, by_template, examples_of, template_of
from .loading import has_own_code
from .peft import PREFIX, untrained_in_adapter

Kind = Literal["parameter", "frozen", "untrained", "buffer"]
"""`frozen` is a parameter that is not trained. `untrained` is either that or a buffer: the model is not known."""

_BUFFER = re.compile(
    r"(^|[./])(running_?(mean|var)|moving_(mean|variance)|num_batches_tracked|(original_)?inv_freq|masked_bias"
    r"|_extra_state)(:0)?$",
    re.IGNORECASE,
)
_OF_A_LAYER = re.compile(r"(^|\.)((in_proj_)?(weight|bias)|(weight|bias)_[ih]h_l[0-9]+(_reverse)?)$")
"""What PyTorch's own layers call their parameters."""


def weight_kinds(checkpoint: Checkpoint) -> dict[str, Kind]:
    """The kind of each weight, by the optimizers' names, then the catalogue, then its own name and type."""
    trained = {name for optimizer in checkpoint.optimizers for name in (*optimizer.params, *optimizer.state)}
    are_all_named = bool(trained) and not any(name.startswith("#") for name in trained)
    trained = {checkpoint.ties.get(name, name) for name in trained}
    untrained, nodes = untrained_in_adapter(checkpoint), _nodes(checkpoint)

    def kind(name: str, tensor: Tensor) -> Kind:
        node = nodes.get(template_of(name)) if nodes else None
        if is_plainly_buffer(name, tensor) if node is None else node.get("kind") == "buffer":
            return "buffer"
        if name in untrained or (node or {}).get("kind") == "frozen":
            return "frozen"
        if not are_all_named:
            return "parameter"
        return "untrained" if node is None and not _OF_A_LAYER.search(name) else "frozen"

    weights = checkpoint.weights
    kinds: dict[str, Kind] = dict.fromkeys(weights, "parameter")
    for names in by_template(weights).values():
        # Without an adapter's exceptions, tensors that differ only in their numbers are of one kind.
        is_uniform = not untrained and len({weights[name].dtype.name for name in names}) == 1
        if not (is_uniform and kind(names[0], weights[names[0]]) == "parameter"):
            kinds.update((name, kind(name, weights[name])) for name in names if name not in trained)
    return kinds


def is_plainly_buffer(name: str, tensor: Tensor) -> bool:
    """Judged without the model. Narrow integers may be quantized parameters."""
    is_mask = name.endswith("attn.bias") and tensor.ndim == 4
    return is_mask or tensor.dtype.name in ("bool", "int64") or bool(_BUFFER.search(name))


def _nodes(checkpoint: Checkpoint) -> dict[str, Node | None]:
    """What the catalogue has for each template of a saved or live name."""
    config = checkpoint.config
    models = [] if has_own_code(config) else classes_that_saved(config) or model_classes(config)
    if (model := class_with_names(models, checkpoint.weights)) is None:
        return {}
    examples = examples_of(checkpoint.weights)
    return {template: _node(model, name.removeprefix(PREFIX)) for template, name in examples.items()}


def _node(model: ModelClass, name: str) -> Node | None:
    names = (name, *(row.live for row in model.loaded_from(name)), f"{model.entry['base']}.{name}")
    return next((node for node in map(model.tensor, names) if node is not None), None)
