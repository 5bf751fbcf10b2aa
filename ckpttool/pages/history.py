"""The page of `list`: the loss and norms from save to save."""

from __future__ import annotations

import math

from ..operations.runs import Listing
from ..text import format_size
from .elements import chart, document, grid, section, table

_MOST_COLUMNS = 40


def page(result: Listing) -> str:
    entries = result.checkpoints
    titles = {"loss": "Loss", "grad_norm": "Gradient norm", "weight_norm": "Norm of the weights"}
    curves = {key: [(e.step, value) for e in entries if (value := getattr(e, key)) is not None] for key in titles}
    by_layer: dict[str, dict[str, float]] = {}
    for entry in entries[:: -(-len(entries) // _MOST_COLUMNS)] + entries[-1:]:
        norms = (entry.layer_norms or {}).items()
        if finite := {str(layer): norm for layer, norm in norms if math.isfinite(norm)}:
            by_layer[f"step {entry.step}"] = finite
    layers = list(dict.fromkeys(layer for norms in by_layer.values() for layer in norms))
    rows = [[e.step, format_size(e.size), e.path, e.state, e.problem or e.diverged] for e in entries]
    first = next((entry for entry in entries if entry.diverged), None)
    return document(
        result.path,
        [
            *(section(title, chart({title.lower(): curves[key]}, "step")) for key, title in titles.items()),
            section("Norms by layer", grid(by_layer, layers, "{:.4g}".format) if layers else "", wide=True),
            section("Checkpoints", table(["step", "size", "path", "state", "why"], rows), wide=True),
        ],
        (False, f"Diverged by step {first.step}: {first.diverged}") if first else None,
    )
