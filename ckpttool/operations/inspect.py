"""What a checkpoint holds."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from ..architectures.anatomy import adapter_of, experts_of, language_config, towers_of
from ..architectures.catalogue.entry import by_template
from ..architectures.config import dimension
from ..architectures.kinds import weight_kinds
from ..architectures.recognition import dimensions, recognise
from ..checkpoint.checkpoint import Checkpoint, Optimizer
from ..engine.location import PathLike
from ..errors import DamagedError
from ..quantization import method_of, real_values
from ..tensors.tensor import Tensor
from ..text import natural_order
from .opening import Openable, Opened, open_sound

if TYPE_CHECKING:
    from ..engine.measures import Statistics
    from ..engine.runner import Progress

_NUMBER = re.compile(r"([0-9](?:(?<![^./#\0].)|(?<=\.expert_.))[0-9]*)(?![^./\0])")
_form = attrgetter("dtype.name", "shape")
_SHOWN_SIZES = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"),
    *("num_local_experts", "vocab_size"),
)


class Inspection(NamedTuple):
    checkpoint: Checkpoint
    size: int
    """Bytes on disk."""
    tensors: dict[str, Tensor]
    """The weights that match, by name."""
    state: dict[str, Tensor]
    """The other tensors that match, by flat key."""
    statistics: dict[str, Statistics]
    remarks: list[str]
    quantization: str | None = None
    """The scheme. With statistics, the tensors are the dequantized ones."""

    @property
    def parameters(self) -> int:
        return sum(self.parameter_sizes().values())

    def parameter_sizes(self) -> dict[str, int]:
        checkpoint = self.checkpoint
        with suppress(DamagedError):
            checkpoint = real_values(checkpoint)
        sizes = dict(zip(checkpoint.weights, _sizes(checkpoint.weights.values()), strict=True))
        for name in [name for name, kind in weight_kinds(checkpoint).items() if kind == "buffer"]:
            del sizes[name]
        for part, inner in self._parts().items():
            sizes |= {f"{part}/{name}": size for name, size in inner.parameter_sizes().items()}
        return sizes

    def _parts(self) -> dict[str, Inspection]:
        return {name: self._replace(checkpoint=part.model) for name, part in self.checkpoint.parts.items()}

    def parts(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "class": _class_of(part.checkpoint), "parameters": part.parameters, "dtypes": part.dtypes()}
            for name, part in self._parts().items()
        ]

    def dtypes(self) -> dict[str, int]:
        """Elements of each type, the commonest first."""
        counts: Counter[str] = Counter()
        tensors = [*self.checkpoint.weights.values(), *self.checkpoint.part_weights().values()]
        for (name, shape), count in Counter(map(_form, tensors)).items():
            counts[name] += count * math.prod(shape)
        return dict(counts.most_common())

    def architecture(self, parameter_sizes: Mapping[str, int] | None = None) -> dict[str, Any] | None:
        found, model_type = recognise(self.checkpoint), self.checkpoint.config.get("model_type")
        if not (found or model_type):
            return None
        config, counts = self.checkpoint.config, parameter_sizes or self.parameter_sizes()
        sizes = {key: dimension(language_config(config), key) for key in _SHOWN_SIZES} | dimensions(self.checkpoint)
        known = {key: sizes[key] for key in _SHOWN_SIZES if type(sizes[key]) is int}
        return {
            "name": model_type or (found and found.family.model_type),
            "naming": found.naming if found else None,
            **known,
            **experts_of({**known, **config}, counts),
            **({"towers": towers} if (towers := towers_of(config, counts)) else {}),
        }

    def to_json(self) -> dict[str, Any]:
        checkpoint, trainer = self.checkpoint, self.checkpoint.trainer
        return {
            "schema_version": 1,
            "path": checkpoint.path,
            "format": checkpoint.format,
            "size": self.size,
            "parameters": self.parameters,
            "dtypes": self.dtypes(),
            "architecture": self.architecture(),
            "adapter": adapter_of(checkpoint),
            "parts": self.parts(),
            "quantization": self.quantization,
            "layout": checkpoint.layout.to_json(),
            "step": trainer.step,
            "trainer": {**vars(trainer), "scheduler": trainer.scheduler is not None, "rng": len(trainer.rng)},
            "optimizers": [describe_optimizer(optimizer) for optimizer in checkpoint.optimizers],
            "ties": checkpoint.ties,
            "files": list(checkpoint.files),
            "details": checkpoint.details,
            "findings": [finding._asdict() for finding in checkpoint.findings],
            "tensors": [self._tensor_json(name, tensor) for name, tensor in self.tensors.items()],
            "state_tensors": [self._tensor_json(key, tensor) for key, tensor in self.state.items()],
        }

    def _tensor_json(self, name: str, tensor: Tensor) -> dict[str, Any]:
        entry = {"name": name, "dtype": tensor.dtype.name, "shape": list(tensor.shape), "bytes": tensor.nbytes}
        return {**entry, "stats": summary(self.statistics[name])} if name in self.statistics else entry


def _sizes(tensors: Iterable[Tensor]) -> Iterator[int]:
    return map(math.prod, map(attrgetter("shape"), tensors))


def _class_of(model: Checkpoint) -> str | None:
    named = (
        model.config.get("architectures") or model.config.get("_class_name") or (adapter_of(model) or {}).get("kind")
    )
    return str(named[0] if isinstance(named, list) else named) if named else None


def summary(statistics: Statistics) -> dict[str, float | None]:
    measures = {
        key: getattr(statistics, key) if statistics.finite else math.nan
        for key in ("min", "max", "mean", "std", "norm")
    }
    finite = {key: value if math.isfinite(value) else None for key, value in measures.items()}
    return {**finite, "zeros": statistics.zeros, "non_finite": statistics.non_finite}


def describe_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    return {
        "kind": optimizer.kind,
        "step": optimizer.step,
        "groups": len(optimizer.groups),
        "entries": len(optimizer.state),
        "slots": list(dict.fromkeys(slot for slots in optimizer.state.values() for slot in slots)),
        "unnamed": len(optimizer.unnamed),
        "named_by": optimizer.named_by,
    }


def fold_names(tensors: Mapping[str, Tensor]) -> list[tuple[str, int, Tensor]]:
    """Tensors that differ only in the numbers in their names, as one row: `layers.{0..31}.norm`, count, example."""
    alike: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for names in by_template(tensors).values():
        words = _NUMBER.split(names[0])[::2]
        for form, run in groupby(names, lambda name: _form(tensors[name])):
            alike[form, *words] += run
    return [row[1:] for row in sorted(_row(words, names, tensors) for (_, *words), names in alike.items())]


def _row(words: Sequence[str], names: Sequence[str], tensors: Mapping[str, Tensor]) -> tuple[Any, str, int, Tensor]:
    """`words` are the text around the numbers. The row starts with a key to sort by."""
    numbers, count = _NUMBER.findall("\0".join(names)), len(words) - 1
    columns = [sorted(set(numbers[place::count]), key=natural_order) for place in range(count)]
    least = "".join(word + column[0] for word, column in zip(words, [*columns, [""]], strict=True))
    pattern = "".join(word + _numbers(column) for word, column in zip(words, [*columns, [""]], strict=True))
    return (natural_order(least), pattern, names[0]), pattern, len(names), tensors[names[0]]


def _numbers(numbers: list[str]) -> str:
    if len(numbers) == 1:
        return numbers[0]
    if len(numbers[-1]) < 10 and int(numbers[-1]) - int(numbers[0]) + 1 == len(numbers):
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return "{" + ",".join(numbers if len(numbers) < 5 else [*numbers[:2], "..", numbers[-1]]) + "}"


def inspect(
    path: Openable,
    *,
    match: str | None = None,
    stats: bool = False,
    source_format: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    assume: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    memory: int | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Inspection:
    """Describe a checkpoint. Only metadata is read, unless `stats` asks for statistics of the values."""
    opened = open_sound(path, source_format, config, assume, options, metadata_only=not stats)
    checkpoint = real_values(opened.checkpoint) if stats else opened.checkpoint

    weights = _matching(checkpoint.weights, match, "model/") | _matching(checkpoint.part_weights(), match, "part/")
    state = _matching(replace(checkpoint, weights={}, parts={}).tensors(), match)
    statistics = {}
    if stats:
        from ..engine.jobs import Job
        from ..engine.measures import Statistics, Summarise
        from ..engine.runner import Resources, run

        tensors = {**weights, **state}
        summaries = [Job(Summarise(), [tensor]) for tensor in tensors.values()]
        results = run(summaries, Resources(jobs, memory, progress)).values
        statistics = {name: result or Statistics() for name, result in zip(tensors, results, strict=True)}
    return Inspection(
        checkpoint,
        _size_on_disk(opened),
        weights,
        state,
        statistics,
        opened.remarks(),
        method_of(opened.checkpoint.config),
    )


def _matching(tensors: dict[str, Tensor], match: str | None, prefix: str = "") -> dict[str, Tensor]:
    """Those whose name matches, with or without the prefix of its flat key."""
    if match is None:
        return tensors
    return {n: t for n, t in tensors.items() if any(key == match or fnmatchcase(key, match) for key in (n, prefix + n))}


def _size_on_disk(opened: Opened) -> int:
    if not opened.checkpoint.path:
        return sum(tensor.nbytes for tensor in opened.checkpoint.tensors().values())
    members = opened.save.members if opened.save and opened.save.members else [opened.path]
    return sum(member.total_size() for member in members)
