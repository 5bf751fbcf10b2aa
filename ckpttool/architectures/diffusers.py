"""What is known of diffusers' models."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

FLOAT32_MODULES = Path(__file__).with_name("catalogue") / "diffusers.toml"


def is_diffusers(config: Mapping[str, Any]) -> bool:
    return "_class_name" in config and "architectures" not in config


@cache
def float32_modules() -> dict[str, list[str]]:
    import tomllib

    return dict(tomllib.loads(FLOAT32_MODULES.read_text())["float32"])


def float32_weights(config: Mapping[str, Any], names: Iterable[str]) -> set[str]:
    """The tensors that diffusers keeps in float32 when it loads the model in a narrower type."""
    modules = set(float32_modules().get(str(config["_class_name"]), ()))
    return {name for name in names if not modules.isdisjoint(name.split("."))}
