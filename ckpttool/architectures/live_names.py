"""The names that a model has in memory, where transformers saves it under others.

It fuses experts and renames modules, then undoes that in the weight file but not in the optimizer. A script's own
`state_dict()` has the live names.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from .. import faults, limits
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.rearrange import Move, rearrange, require_names
from ..report import Report
from ..tensors.tensor import Tensor, concat, stack
from ..text import shorten
from .catalogue import ModelClass, class_with_names, model_classes, release_of
from .catalogue.entry import by_template
from .catalogue.model_class import Conversion
from .loading import has_own_code

_SEPARATE = re.compile(r"(.*\.experts)\.([0-9]{1,9})\.(\w+)\.weight")
_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


class LiveNames:
    """Moves one checkpoint's tensors between its two sets of names, under a major version of transformers."""

    def __init__(self, checkpoint: Checkpoint, config: Mapping[str, Any] | None = None, version: int = 5) -> None:
        self.model = _model_class(checkpoint, checkpoint.config if config is None else config, version)
        self.rows: dict[str, Conversion] = {}
        """By live name. A tensor that was found under a saved name goes back to that one."""
        names = checkpoint.with_aliases()
        self._stored = names
        if self.model is None:
            return
        are_live = self.model.has_tensors(names)
        for name, tensor in names.items():
            rows = [] if are_live else self.model.loaded_from(name)
            # Quantized experts stay fused, as their scales are.
            if not rows and tensor.dtype.itemsize > 1 and (row := self.model.saved_as(name)):
                rows = [row]
            self.rows.update((row.live, row) for row in rows)

    @property
    def unknown(self) -> list[str]:
        """The live tensors that are saved in an arrangement which only transformers can undo."""
        return [row.live for row in self.rows.values() if row.how == "other"]

    def to_live(self, checkpoint: Checkpoint) -> Checkpoint:
        """The same object if no name changes."""
        names = checkpoint.with_aliases()
        if self.model is None or not self.rows:
            return checkpoint
        pieces = Counter(row.live for name in names for row in self.model.loaded_from(name))
        rows = (row for row in self.rows.values() if row.how != "other" and pieces[row.live] and row.live not in names)
        moves = [_move_to_live(self._parts(row), pieces[row.live], names) for row in rows]
        return rearrange(checkpoint, moves) if moves else checkpoint

    def to_saved(self, checkpoint: Checkpoint) -> Checkpoint:
        """The same object if no name changes."""
        names = checkpoint.with_aliases()
        rows = (row for row in self.rows.values() if row.how != "other" and row.live in names)
        moves = [_move_to_saved(self._parts(row), names, self._stored) for row in rows]
        return rearrange(checkpoint, moves) if moves else checkpoint

    def _parts(self, row: Conversion) -> list[Conversion]:
        """The rows that are saved together with this one, in order."""
        return self.model.loaded_from(row.saved[0]) if self.model and row.how == "part" else [row]


def _model_class(checkpoint: Checkpoint, config: Mapping[str, Any], version: int) -> ModelClass | None:
    able = _classes(config, version)
    return class_with_names(able, checkpoint.with_aliases()) if any(model.entry["saved"] for model in able) else None


def _classes(config: Mapping[str, Any], version: int) -> list[ModelClass]:
    """Of the config's release if that is of this version, and otherwise of the version's newest."""
    if has_own_code(config):
        return []
    release = release_of(config)
    if release is None or release[0] != version:
        config, release = {**config, "transformers_version": None}, (version, 999)
    known = [model for model in model_classes(config) if any(major == version for major, _ in model.releases)]
    releases = [each for model in known for each in model.releases if each[0] == version]
    nearest = max((each for each in releases if each <= release), default=min(releases, default=None))
    return [model for model in known if nearest in model.releases]


def version_in_memory(checkpoint: Checkpoint) -> int | None:
    """The major version of transformers whose model has the most of these names. None if both have as many."""
    classes = {version: _classes(checkpoint.config, version) for version in (4, 5)}
    if not any(model.entry["saved"] for models in classes.values() for model in models):
        return None
    names = by_template(checkpoint.with_aliases())

    def count(model: ModelClass) -> int:
        return sum(name in model.nodes or f"{model.entry['base']}.{name}" in model.nodes for name in names)

    old, new = (max(map(count, models), default=0) for models in classes.values())
    return None if old == new else 4 if old > new else 5


def _pieces(row: Conversion, experts: int) -> Iterator[str]:
    limits.check(experts, limits.RANKS, "the number of experts")
    return (name.replace("*", str(expert)) for expert in range(experts) for name in row.saved)


def _move_to_live(rows: list[Conversion], found: int, names: Mapping[str, Tensor]) -> Move:
    row = rows[0]
    sources = list(_pieces(row, -(-found // len(row.saved)) if row.how == "experts" else 1))
    _require_pieces(sources, names, row.live)
    if row.how == "part":
        return Move(sources, [each.live for each in rows], partial(_cut, row, len(rows), None))
    return Move(sources, [row.live], None if row.how in ("renamed", "formerly") else partial(_join, row))


def _move_to_saved(rows: list[Conversion], names: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> Move:
    row, sources = rows[0], [each.live for each in rows]
    _require_pieces(sources, names, row.saved[0])
    if row.how == "part":
        return Move(sources, row.saved, lambda tensors: [concat(tensors)])
    tensor = names[row.live]
    targets = list(_pieces(row, tensor.shape[0] if row.how == "experts" and tensor.ndim else 1))
    # Pieces that were read in unequal sizes go back to those.
    sizes = [stored[name].shape[0] for name in targets] if row.how == "split" and stored.keys() >= {*targets} else None
    transform = None if row.how in ("renamed", "formerly") else partial(_cut, row, len(targets), sizes)
    return Move(sources, targets, transform)


def _require_pieces(pieces: list[str], names: Mapping[str, Tensor], whole: str) -> None:
    if absent := [name for name in pieces if name not in names]:
        raise faults.SHARDS_DO_NOT_TILE.error(f"it is made of pieces, and lacks {shorten(absent)}", tensor=whole)


def _join(row: Conversion, tensors: list[Tensor]) -> list[Tensor]:
    if row.how == "transposed":
        return [tensors[0].transposed()]
    parts = len(row.saved)
    joined = [concat(tensors[first : first + parts]) for first in range(0, len(tensors), parts)]
    return [stack(joined)] if row.how == "experts" else joined


def _cut(row: Conversion, count: int, sizes: list[int] | None, tensors: list[Tensor]) -> list[Tensor]:
    tensor = tensors[0]
    if row.how == "transposed":
        return [tensor.transposed()]
    if sizes:
        return tensor.split(sizes)
    if row.how == "experts":
        experts, rows, columns = tensor.shape
        tensor = tensor.reshape(experts * rows, columns)
    if row.how == "split":
        # As torch.chunk cuts. The loader only joins them again.
        size = -(-tensor.shape[0] // count)
        if (rest := tensor.shape[0] - size * (count - 1)) > 0:
            return tensor.split([*[size] * (count - 1), rest])
    if tensor.shape[0] % count:
        raise ValueError(f"its rows are not {count} parts of one size")
    return tensor.chunk(count)


def with_saved_names(checkpoint: Checkpoint) -> Checkpoint:
    """What `save_pretrained` makes of a model's `state_dict()`. The same object if no name changes."""
    return LiveNames(checkpoint, version=version_in_memory(checkpoint) or 5).to_saved(checkpoint)


def as_saved(checkpoint: Checkpoint, report: Report) -> Checkpoint:
    """`with_saved_names` for a write, in which the optimizers must follow."""
    saved = with_saved_names(checkpoint)
    if saved is not checkpoint:
        require_names(checkpoint, "to give the weights the names that transformers saves")
        changed = shorten((name for name in checkpoint.with_aliases() if name not in saved.weights), 2)
        report.add(
            "note",
            f"{changed} are renamed from the names in the model's state_dict() to those that save_pretrained writes",
        )
    return saved


def with_live_names(checkpoint: Checkpoint, version: int) -> Checkpoint:
    """What a major version of transformers has in memory. The same object if no name changes."""
    saved = checkpoint if version_in_memory(checkpoint) in (version, None) else with_saved_names(checkpoint)
    return LiveNames(saved, version=version).to_live(saved)


def has_fused_experts(checkpoint: Checkpoint) -> bool:
    """As transformers 5 holds them."""
    return any(map(_FUSED.fullmatch, checkpoint.weights))


def has_separate_experts(checkpoint: Checkpoint) -> bool:
    """As transformers 4 holds them."""
    return any(map(_SEPARATE.fullmatch, checkpoint.weights))
