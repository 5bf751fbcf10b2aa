"""The page of `inspect`: where the bytes are, which rank holds what, and norms by layer."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from ..operations.inspect import Inspection, fold_names
from ..operations.layers import layer_of
from ..operations.overview import overview
from ..tensors.source import MemorySource
from ..text import format_size
from .elements import bars, chart, document, facts, grid, section, table

_BIGGEST = 8


def page(result: Inspection) -> str:
    rows = fold_names(result.tensors)
    biggest = dict(Counter({name: tensor.nbytes * count for name, count, tensor in rows}).most_common(_BIGGEST))
    kinds = Counter({"weights": sum(tensor.nbytes for tensor in result.tensors.values())})
    for key, tensor in result.state.items():
        kinds[key.rpartition("/")[2] if key.startswith("optim/") else "other tensors"] += tensor.nbytes
    hint = [] if result.statistics else ["Add --stats to read the values and draw their norms."]
    listing = [[name, t.dtype, list(t.shape), count, format_size(t.nbytes * count)] for name, count, t in rows]
    return document(
        result.checkpoint.path,
        [
            section("Summary", facts(overview(result)[1:]), *map(str, result.checkpoint.findings)),
            section("Where the bytes are", bars(kinds, format_size) + "<br>" + bars(biggest, format_size)),
            section(
                "Which rank holds which part",
                _rank_grid(result),
                "Numbers are layers. Of equal copies, the first is shown.",
            ),
            section("Norms by layer", _norms(result), *hint),
            section("Weights", table(["name", "dtype", "shape", "count", "size"], listing), wide=True),
        ],
    )


def _rank_grid(result: Inspection) -> str:
    root, weights = result.checkpoint.path.rstrip("/") + "/", result.tensors
    layers = sorted({layer for name in weights if (layer := layer_of(name)) is not None})
    cells: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    columns = dict.fromkeys(["input", *map(str, layers)] if layers else [])
    for name, tensor in weights.items():
        layer = layer_of(name)
        is_input = layers and any(word in name for word in ("embed", "wte", "wpe"))
        column = str(layer) if layer is not None else "input" if is_input else "other"
        columns.setdefault(column)
        for view in tensor.views():
            if not isinstance(view.source, MemorySource):
                cells[view.source.name.removeprefix(root)][column] += view.nbytes
    return grid(cells, list(columns), format_size) if cells else ""


def _norms(result: Inspection) -> str:
    squares: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for name, statistics in result.statistics.items():
        if name in result.tensors and (layer := layer_of(name)) is not None:
            kind = "matrices" if result.tensors[name].ndim > 1 else "vectors"
            squares[kind][layer] += statistics.norm * statistics.norm
    if not squares:
        norms = {name: result.statistics[name].norm for name in result.tensors if result.statistics}
        return bars(norms, "{:.4g}".format)
    series = {kind: [(n, math.sqrt(total)) for n, total in sorted(sums.items())] for kind, sums in squares.items()}
    return chart(series, "layer")
