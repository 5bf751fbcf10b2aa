"""Configs whose `architectures` names the class that wrapped the model in training. Servers choose by that name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .catalogue import model_classes
from .loading import Shapes, fit

_SHARDED = re.compile(r"FSDP(?=[A-Z])")
"""FSDP2 makes a subclass with this prefix."""
_WRAPPER = re.compile(
    r"OptimizedModule|(Distributed|FullySharded)?DataParallel|DeepSpeedEngine|CheckpointWrapper|AveragedModel"
)


def wrapper_classes(config: Mapping[str, Any]) -> list[str]:
    names = config.get("architectures")
    names = [*map(str, names)] if isinstance(names, list) else []
    return [name for name in names if _SHARDED.match(name) or _WRAPPER.fullmatch(name)]


def with_own_class(config: Mapping[str, Any], shapes: Shapes) -> dict[str, Any]:
    """With the model's own class for the wrapper's, if its name or the tensors show which that is."""
    if not wrapper_classes(config):
        return dict(config)
    names = [_SHARDED.sub("", str(name), 1) for name in config["architectures"]]
    if shapes and any(map(_WRAPPER.fullmatch, names)):
        fits = [each for model in model_classes(config, any_class=True) if not (each := fit(model, shapes)).faults]
        # The model without its head, and one whose head is tied, take each other's tensors by adding a prefix.
        fitting = {each.model.name for each in fits if all(name in live for name, live in each.live.items())}
        fitting = fitting or {each.model.name for each in fits}
        names = list(fitting) if len(fitting) == 1 else names
    return {**config, "architectures": names}
