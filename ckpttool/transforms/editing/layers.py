"""Keeping, reordering and repeating layers."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ... import limits
from ...architectures.anatomy import language_config
from ...architectures.config import dimension
from ...architectures.depth import config_for_layers
from ...checkpoint.checkpoint import Checkpoint, Group
from ...checkpoint.rearrange import Copies, Move, rearrange
from ...errors import RefusedError, UsageError
from ...report import Report
from ...text import shorten
from . import ModelEdit

_ITEM = re.compile(r"(.*?\.|)([0-9]{1,9})(\..+)")
_TOWER = re.compile("vis(ion|ual)|audio|image|projector|merger")


def parse_layers(given: str | Iterable[int]) -> tuple[int, ...]:
    """`0-5,8`, where a range includes its end and may run backwards."""
    if not isinstance(given, str):
        return tuple(given)
    layers: list[int] = []
    for part in given.split(","):
        if not (match := re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", part)):
            raise UsageError(f"--layers has {part!r}, which is no number or range", remedy="Write it like 0-5,8.")
        first, last = int(match[1]), int(match[2] or match[1])
        layers += range(first, last + 1) if first <= last else range(first, last - 1, -1)
        limits.check(len(layers), 1 << 17, "the number of layers")
    return tuple(layers)


@dataclass(frozen=True)
class ChooseLayers(ModelEdit):
    """The new model's layers, by their numbers in the old. A repeated layer gets a copy of the optimizer's state."""

    layers: Sequence[int]

    def edit(self, checkpoint: Checkpoint, report: Report) -> Checkpoint:
        prefix, count = _stack(checkpoint)
        if not self.layers or not all(0 <= layer < count for layer in self.layers):
            raise UsageError(f"--layers must be among 0 to {count - 1}, the layers of {prefix}*", file=checkpoint.path)
        places: dict[int, list[int]] = defaultdict(list)
        for new, old in enumerate(self.layers):
            places[old].append(new)

        def move(name: str, layer: int, rest: str) -> Move:
            # Layers beyond the config's depth, such as those for multi-token prediction, stay at the end.
            numbers = places[layer] if layer < count else [layer - count + len(self.layers)]
            return Move([name], [f"{prefix}{n}{rest}" for n in numbers], Copies(len(numbers)) if numbers[1:] else None)

        items = [m for name in checkpoint.with_aliases() if (m := _ITEM.fullmatch(name)) and m[1] == prefix]
        if shared := {m[0] for m in items} & {*checkpoint.ties, *checkpoint.ties.values()}:
            raise RefusedError(f"layers share {shorten(sorted(shared))}, so they cannot be chosen one by one")
        self._require_ends_in_place(checkpoint, items, count)
        result = rearrange(checkpoint, [move(m[0], int(m[2]), m[3]) for m in items])
        report.add(
            "changed",
            f"{prefix}* from {count} layers to {len(self.layers)}, which are the source's layers "
            f"{shorten(self.layers, 40)}",
        )
        return replace(
            result,
            weights={name: result.weights[name] for name in _in_order(result.weights, prefix)},
            optimizers=[
                replace(o, groups=[Group(_in_order(params, prefix), own) for params, own in o.groups])
                for o in result.optimizers
            ],
            config=config_for_layers(checkpoint.config, self.layers, count, report),
        )

    def _require_ends_in_place(self, checkpoint: Checkpoint, items: Sequence[re.Match[str]], count: int) -> None:
        """Some models build their first or last layer with other tensors, and no setting says so."""
        held: list[set[str]] = [set() for _ in range(count)]
        for item in (item for item in items if int(item[2]) < count):
            held[int(item[2])].add(item[3][1:])

        def settings(layer: int) -> object:
            return config_for_layers(checkpoint.config, [layer], count, Report(allow_loss=True))

        for word, end, place in ("first", 0, 0), ("last", count - 1, len(self.layers) - 1):
            is_in_place = all((new == place) == (old == end) for new, old in enumerate(self.layers))
            if is_in_place or held.count(held[end]) > 1 or "model_type" not in checkpoint.config:
                continue
            own = settings(end)
            if (peer := next((n for n in range(count) if n != end and settings(n) == own), None)) is not None:
                message = (
                    f"the model builds its {word} layer differently from the rest: layers {end} and {peer} differ in "
                    f"{shorten(sorted(held[end] ^ held[peer]))}"
                )
                raise RefusedError(message, file=checkpoint.path, remedy=f"List layer {end} {word}, and only there.")


def _in_order(names: Iterable[str], prefix: str) -> list[str]:
    """With the layers' names sorted among themselves. Loaders pair optimizer state with parameters by position."""
    layers = {name: int(m[2]) if (m := _ITEM.fullmatch(name)) and m[1] == prefix else None for name in names}
    inside = iter(sorted((name for name in layers if layers[name] is not None), key=lambda name: layers[name] or 0))
    return [name if layer is None else next(inside) for name, layer in layers.items()]


def _stack(checkpoint: Checkpoint) -> tuple[str, int]:
    """What comes before the layers' numbers, and how many there are. Of several towers, it is the language model."""
    config, depths = checkpoint.config, Counter[str]()
    for match in filter(None, map(_ITEM.fullmatch, checkpoint.weights)):
        depths[match[1]] = max(depths[match[1]], int(match[2]) + 1)
    stated = dimension(language_config(config), "num_hidden_layers")
    stacks = [prefix for prefix in depths if language_config(config) is config or not _TOWER.search(prefix)]
    if len(stacks) > 1 and stated and not config.get("is_encoder_decoder"):
        stacks = [prefix for prefix in stacks if depths[prefix] >= stated]
    if len(stacks) != 1:
        found = f"{len(stacks)} lists of layers ({shorten(stacks)})" if stacks else "no numbered layers"
        raise RefusedError(f"--layers needs one list of layers, but the model has {found}", file=checkpoint.path)
    if not stacks[0] and stated not in (None, depths[""]):
        message = (
            f"the numbers in its tensor names count all {depths['']} modules of a pipeline, and not the model's "
            f"{stated} layers"
        )
        raise RefusedError(message, file=checkpoint.path, remedy="Give it the model's own names with --rename.")
    if "model_type" in config and type(stated) is not int:
        message = f"it is not known where the config of {config['model_type']} gives its depth"
        raise RefusedError(message, file=checkpoint.path)
    return stacks[0], min(stated or depths[stacks[0]], depths[stacks[0]])
