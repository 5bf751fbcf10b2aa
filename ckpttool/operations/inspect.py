"""What a checkpoint holds."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple

from ..architectures.anatomy import adapter_of, experts_of, language_config, towers_of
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

_NUMBER = re.compile(r"([0-9](?<![^./#].)[0-9]*)(?![^./])")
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
        kinds = weight_kinds(checkpoint)
        sizes = {name: tensor.numel for name, tensor in checkpoint.weights.items() if kinds[name] != "buffer"}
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
        for tensor in (self.checkpoint.weights | self.checkpoint.part_weights()).values():
            counts[tensor.dtype.name] += tensor.numel
        return dict(counts.most_common())

    def architecture(self) -> dict[str, Any] | None:
        found, model_type = recognise(self.checkpoint), self.checkpoint.config.get("model_type")
        if not (found or model_type):
            return None
        config, counts = self.checkpoint.config, self.parameter_sizes()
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
    alike: dict[tuple[Any, ...], list[list[str]]] = defaultdict(list)
    for name, tensor in tensors.items():
        parts = _NUMBER.split(name)
        alike[tensor.dtype, tensor.shape, *parts[::2]].append(parts)
    rows = []
    for names in alike.values():
        columns = [sorted(set(column), key=natural_order) for column in zip(*names, strict=True)]
        pattern = "".join(_numbers(column) for column in columns)
        rows.append((natural_order("".join(column[0] for column in columns)), pattern, len(names), "".join(names[0])))
    return [(pattern, count, tensors[name]) for _, pattern, count, name in sorted(rows)]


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

    def matches(*names: str) -> bool:
        return match is None or any(name == match or fnmatchcase(name, match) for name in names)

    weights = {name: tensor for name, tensor in checkpoint.weights.items() if matches(name, f"model/{name}")}
    weights |= {name: tensor for name, tensor in checkpoint.part_weights().items() if matches(name, f"part/{name}")}
    state = {
        key: t for key, t in checkpoint.tensors().items() if not key.startswith(("model/", "part/")) and matches(key)
    }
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


def _size_on_disk(opened: Opened) -> int:
    if not opened.checkpoint.path:
        return sum(tensor.nbytes for tensor in opened.checkpoint.tensors().values())
    members = opened.save.members if opened.save and opened.save.members else [opened.path]
    return sum(member.total_size() for member in members)
