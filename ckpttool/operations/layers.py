"""Where in a model a tensor lies, as far as its name tells: for sums by layer and by kind of module."""

from __future__ import annotations

import re

_LAYER = re.compile(r"(?:^|[./])([0-9]{1,6})\.")
_KINDS = {
    "norms": re.compile(r"norm|(^|[._])(ln|bn)[._0-9]"),
    "routers": re.compile(r"router|\.gate\.(weight|bias|e_score)"),
    "experts": re.compile("expert"),
    "attention": re.compile(r"attn|attention"),
    "MLP": re.compile(r"mlp|ffn|feed_forward|intermediate|\.fc[0-9]|dense"),
    "embeddings": re.compile(r"embed|wte|wpe|^shared"),
    "head": re.compile(r"head|classifier|^(output|score|fc)\."),
    "convolutions": re.compile("conv"),
}


def layer_of(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def kind_of(name: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(name.lower())), "other")
