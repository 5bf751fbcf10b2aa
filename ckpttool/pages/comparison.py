"""The page of `diff`: differences by layer."""

from __future__ import annotations

from ..operations.diff import Comparison
from ..operations.layers import layer_of
from ..text import pluralize
from .elements import bars, document, facts, section, table


def page(result: Comparison) -> str:
    gaps: dict[str, dict[int | None, float]] = {"weights": {}, "optimizer state": {}}
    for difference in result.differences:
        if difference.max_abs is not None:
            by_layer = gaps["optimizer state" if difference.name.startswith("optim/") else "weights"]
            layer = layer_of(difference.name)
            by_layer[layer] = max(by_layer.get(layer, 0), difference.max_abs)
    rows = [
        [d.name, d.message, *(None if x is None else f"{x:.3g}" for x in (d.max_abs, d.max_rel))]
        for d in result.differences
    ]
    summary = facts([("A", result.a), ("B", result.b), ("compared", pluralize(result.compared, "tensor"))])
    left_out = [f"Not compared: {what}" for what in result.not_compared]
    same = "No differences in what was compared" if left_out else "No differences"
    return document(
        "Comparison",
        [
            section("Summary", summary, *result.remarks, *left_out, wide=True),
            *(
                section(f"Norm of the change, over the weights' own: by {title}", bars(shares, "{:.3g}".format))
                for title, sums in result.changes.titled().items()
                if (shares := {str(key): change.relative for key, change in sums.items()})
            ),
            *(section(f"Largest gap by layer: {kind}", _bars(by_layer)) for kind, by_layer in gaps.items()),
            section("Differences", table(["name", "difference", "largest gap", "relative"], rows), wide=True),
        ],
        (result.identical, same if result.identical else pluralize(len(rows), "difference")),
    )


def _bars(by_layer: dict[int | None, float]) -> str:
    layers = sorted(by_layer, key=lambda layer: -1 if layer is None else layer)
    return bars({"outside the layers" if n is None else f"layer {n}": by_layer[n] for n in layers}, "{:.3g}".format)
