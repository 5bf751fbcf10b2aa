"""What one rank does: build the model, let the framework load it, record what arrived, and train."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..checkpoint.checkpoint import Group
from ..checkpoint.layout import Mesh
from .launcher import announce

WEIGHT, MASTER = "weight", "master"
BUILDING, LOADING = "building the model", "loading"
CLIP_EPS = 1e-6
_SETTINGS = ("weight_decay", "betas", "eps", "momentum")


@dataclass
class Job:
    """What a training script would know. It holds no value from the checkpoint's tensors."""

    module: str
    path: str
    mesh: Mesh
    settings: Mapping[str, Any]
    device_type: str
    build_task: Any
    types: dict[str, Any]
    """The stored dtype of each tensor that the loader must fill, by its name in the model."""
    slot_types: dict[tuple[str, str], Any]
    saved_as: dict[str, list[tuple[str, list[int] | None]]]
    """For a tensor that transformers saves otherwise, its pieces in order, each with the order of its axes."""
    optimizer_class: Any
    groups: list[Group]
    """With the arguments of `optimizer_class` as their settings."""
    with_optimizer: bool
    """Whether the optimizer is loaded, or new."""
    rates: list[list[float] | None]
    """For each step, the rate of each group. None keeps what the loader restored."""
    max_grad_norm: float
    loss_factor: float
    batches: list[list[tuple[Any, float]]]
    """For each step and data-parallel rank, its rows and their share of the loss."""
    task: Any = None
    model: Any = None
    aliases: dict[str, list[str]] = field(default_factory=dict)
    """All the names of each tensor in `types`."""
    notes: list[str] = field(default_factory=list)

    @property
    def place(self) -> dict[str, int]:
        return self.mesh.coordinates(dist.get_rank())

    @property
    def device(self) -> Any:
        return torch.device("cuda", dist.get_rank()) if self.device_type == "cuda" else torch.device("cpu")

    def new_optimizer(self, build: Any = None) -> Any:
        """Each group is in the model's own order, whatever order ckpttool reads into the files."""
        number_of = {name: number for number, group in enumerate(self.groups) for name in group.params}
        members: list[list[Any]] = [[] for _ in self.groups]
        for name, parameter in self.model.named_parameters():
            if name in number_of:
                members[number_of[name]].append(parameter)
        groups = [{**group.settings, "params": own} for group, own in zip(self.groups, members, strict=True)]
        return (build or self.optimizer_class)(groups, **self.groups[0].settings)

    def start_loading(self) -> None:
        """An exception from here on is the checkpoint's failure, and not the model's."""
        announce(LOADING)


class Resumed:
    """A loaded model and PyTorch optimizer. `module` is what to call, if the model has been wrapped."""

    def __init__(self, job: Job, optimizer: Any, module: Any = None) -> None:
        self.job, self.optimizer, self.module = job, optimizer, job.model if module is None else module
        self.has_loss = job.place["pp"] == job.mesh.pp - 1
        self.groups = dict(enumerate(optimizer.param_groups))
        """By their numbers in `job.groups`."""

    def tensors(self) -> dict[str, Any]:
        """What this rank holds all or part of."""
        held = dict(self.job.model.named_parameters(remove_duplicate=False)) | dict(self.job.model.named_buffers())
        return {name: held[name] for name in self.job.types if name in held}

    def state(self, tensor: Any, *, with_slots: bool = True) -> dict[str, Any]:
        """The whole weight and its whole slots. All ranks call this together."""
        slots = self.optimizer.state.get(tensor, {}) if with_slots else {}
        return {slot: whole(value) for slot, value in {WEIGHT: tensor, **slots}.items()}

    def start(self) -> None:
        """Get ready to train, once the restored state is recorded."""
        for parameter, slots in self.optimizer.state.items():
            if MASTER in slots:
                parameter.detach().copy_(slots.pop(MASTER))
        for group in self.groups.values():
            if group.get("capturable"):
                group["capturable"] = False

    def step(self, batch: Any, share: float) -> tuple[float, float | None]:
        """One update. Returns this rank's mean loss, and the norm of the whole gradient if that is known."""
        loss = self.loss(batch)
        (loss * (share * self.job.mesh.dp * self.has_loss)).backward()
        self.reduce_gradients()
        gradients = {name: tensor.grad for name, tensor in self.tensors().items() if tensor.grad is not None}
        total = math.hypot(*_merged({name: norm(whole(value)) for name, value in gradients.items()}).values())
        if 0 < (limit := self.job.max_grad_norm) < total + CLIP_EPS:
            for gradient in gradients.values():
                local(gradient).mul_(limit / (total + CLIP_EPS))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(whole(loss)), total

    def loss(self, batch: Any) -> Any:
        return self.job.task.loss(batch) * self.job.loss_factor

    def reduce_gradients(self) -> None:
        """Whatever exchange the model's wrappers do not make themselves."""

    def round(self) -> None:
        """Arithmetic is in float32, so each value is rounded to its stored type."""
        for name, tensor in self.tensors().items():
            types = {slot: self.job.slot_types.get((name, slot)) for slot in self.optimizer.state.get(tensor, {})}
            values = [(self.optimizer.state[tensor][slot], dtype) for slot, dtype in types.items() if dtype]
            for value, dtype in [*values, (tensor, self.job.slot_types.get((name, MASTER), self.job.types[name]))]:
                if torch.is_tensor(value) and value.dtype != dtype:
                    local(value).copy_(local(value).to(dtype))


class Fingerprint(NamedTuple):
    """Of a tensor's values, whatever their type."""

    shape: tuple[int, ...]
    crc32: int
    norm: float

    @classmethod
    def of(cls, tensor: Any) -> Fingerprint:
        # Gathering by a sum turns -0 into 0.
        values = tensor.detach().to("cpu", torch.float64).contiguous() + 0.0
        return cls(tuple(values.shape), zlib.crc32(values.numpy()), norm(values))


class Outcome(NamedTuple):
    restored: dict[str, dict[str, Fingerprint]]
    """By name, and then by slot."""
    steps: list[tuple[float, float | None, float]]
    """The loss, the gradient's norm and the first group's rate."""
    updates: list[dict[str, float]]
    final: dict[str, dict[str, Any]]
    """Only the first rank of each pipeline stage has this, and `updates`."""
    notes: list[str]
    settings: dict[int, dict[str, Any]]
    """What the loader left in each group, by its number."""


def run(job: Job, threads: int) -> Outcome:
    announce(BUILDING)
    if job.device_type == "cuda":
        torch.cuda.set_device(job.device)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(threads)
    _build(job)
    resumed: Resumed = import_module(job.module).resume(job)
    announce("gathering the restored state")
    restored = {
        name: {slot: Fingerprint.of(value) for slot, value in slots.items() if torch.is_tensor(value)}
        for name, slots in _states(resumed)
    }
    settings = {n: {key: group[key] for key in _SETTINGS if key in group} for n, group in resumed.groups.items()}
    outcome = Outcome(restored, [], [], {}, job.notes, settings)
    # A tensor that was not loaded is the answer already, and may crash the model.
    if _merged({name: True for name, slots in restored.items() if math.isnan(slots[WEIGHT].norm)}):
        return outcome
    resumed.start()
    job.task.model = resumed.module
    job.task.set_training(dropout=False)
    _train(resumed, outcome, reports=job.place["dp"] == job.place["tp"] == 0)
    return outcome


def _build(job: Job) -> None:
    """Everything that the loader must fill starts as NaN, so that nothing it misses can pass."""
    job.task = job.build_task()
    job.model = job.task.model
    job.model.to(job.device, torch.float64 if torch.float64 in job.types.values() else torch.float32)
    tensors, trained = job.task.tensors(), {name for group in job.groups for name in group.params}
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    for name in job.types:
        job.aliases[name] = names[id(tensors[name])]
        tensors[name].detach().fill_(math.nan if tensors[name].is_floating_point() else 0)
    for name, parameter in job.model.named_parameters():
        parameter.requires_grad_(name in trained)


def _train(resumed: Resumed, outcome: Outcome, *, reports: bool) -> None:
    job = resumed.job

    def weights() -> Iterator[tuple[str, Any]]:
        for name, slots in _states(resumed, with_slots=False):
            if reports:
                yield name, slots.get(MASTER, slots[WEIGHT]).to("cpu", copy=True)

    for number, (parts, rates) in enumerate(zip(job.batches, job.rates, strict=True)):
        announce(f"taking step {number + 1}")
        for index, group in resumed.groups.items():
            group["lr"] = rates[index] if rates else group["lr"]
        rate = float(next(iter(resumed.groups.values()))["lr"] or 0)
        before = dict(weights())
        batch, share = parts[job.place["dp"]]
        loss, gradient = resumed.step(job.task.on_device(batch, job.device, next(job.model.parameters()).dtype), share)
        losses = _merged({job.place["dp"]: loss * share} if resumed.has_loss else {})
        outcome.steps.append((sum(losses.values()), gradient, rate))
        outcome.updates.append({n: norm(value - before.pop(n)) for n, value in weights() if value.is_floating_point()})
        resumed.round()
    announce("gathering the trained state")
    for name, slots in _states(resumed):
        if reports:
            outcome.final[name] = {k: v.to("cpu", copy=True) if torch.is_tensor(v) else v for k, v in slots.items()}


def _states(resumed: Resumed, *, with_slots: bool = True) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((name, resumed.state(tensor, with_slots=with_slots)) for name, tensor in resumed.tensors().items())


def _merged(own: dict[Any, Any]) -> dict[Any, Any]:
    parts: Sequence[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    return {key: value for part in parts for key, value in part.items()}


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor, or a plain tensor. Writing to it changes the tensor."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(value: Any) -> Any:
    value = value.detach() if torch.is_tensor(value) else value
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def norm(tensor: Any) -> float:
    """The L2 norm, summed by rows first, since one long float32 sum loses digits."""
    rows = tensor.detach().flatten(1) if tensor.ndim > 1 else tensor.detach().reshape(1, -1)
    return float(torch.linalg.vector_norm(torch.linalg.vector_norm(rows, dim=1).cpu().double()))
