"""Spreading a job's model over its ranks: transformers' plans for tensors and experts, and a pipeline of its layers."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ..errors import UnsupportedError
from .rank import Job, Resumed, local


def has_tensor_plan(model: Any) -> bool:
    """Any causal model's plan has its head, so only one for the layers counts."""
    return any("*" in name for name in getattr(model, "tp_plan", None) or ())


def split_tensors(job: Job, copied: Collection[str] = ()) -> Any:
    """Apply transformers' own tensor and expert parallelism. Returns its device meshes.

    `copied` are the weights with fewer heads than there are ranks.
    """
    model, mesh = job.model, job.mesh
    from transformers.distributed import DistributedConfig
    from transformers.distributed.expert_parallel import apply_expert_parallelism
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism
    from transformers.distributed.utils import initialize_distributed_mesh

    # transformers' own pipeline has no backward pass and rules out data parallelism, so only its mesh has the stages.
    config = model.config.distributed_config = DistributedConfig(tp_size=mesh.tp, fsdp_size=mesh.dp, ep_size=mesh.ep)
    config.pp_size = mesh.pp
    meshes = model._mesh_manager = initialize_distributed_mesh(config)[1]
    config.pp_size = 1
    config.tp_plan = {re.sub(r"\.\d+\.", ".*.", name.rpartition(".")[0]): "unit_colwise" for name in copied} or None
    tensor_plan, expert_plan, _ = model._resolve_parallel_plans(config)
    # transformers splits each name of a tied parameter, and ties them afterwards.
    tie_again(job, lambda tensor: torch.nn.Parameter(tensor.detach()))
    if mesh.tp > 1:
        apply_tensor_parallelism(model, meshes.get_mesh("tp"), tensor_plan)
    if mesh.ep > 1:
        ranks = meshes.get_mesh("ep"), meshes.get_mesh("tp")
        apply_expert_parallelism(model, *ranks, expert_plan, ep_implementation="all_to_all")
    tie_again(job, lambda tensor: tensor)
    trained = {name for group in job.groups for name in group.params}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trained)
    return meshes


def tie_again(job: Job, make: Callable[[Any], Any]) -> None:
    for name, aliases in job.aliases.items():
        for module, _, attribute in (alias.rpartition(".") for alias in aliases if alias != name):
            setattr(job.model.get_submodule(module), attribute, make(job.model.get_parameter(name)))


class Pipeline:
    """Each rank keeps its stage's tensors and skips the other layers. Activations and gradients pass between ranks.

    Make it before the model is split, and call `cut` after. `stages` is by stored name.
    """

    def __init__(self, job: Job, stages: Mapping[str, int]) -> None:
        self.job, self.stage, self.layers = job, job.place["pp"], list[tuple[str, int]]()
        self.homes = {
            name: sorted({stages[piece] for piece in stored_names(job, name) if piece in stages} or {0})
            for name in job.types
        }
        """The stages that hold each tensor."""
        if job.mesh.pp > 1:
            self._trace()

    def _trace(self) -> None:
        """Find the layers in the order that they run, and the length of the tuple that each returns, if it does."""
        job, stacks, hooks = self.job, list[str](), []
        if getattr(getattr(job.model, "config", None), "is_encoder_decoder", False):
            raise UnsupportedError("a pipeline of an encoder and a decoder cannot be run")
        for path, stack in job.model.named_modules():
            if isinstance(stack, torch.nn.ModuleList) and not path.startswith(tuple(stacks)):
                stacks.append(f"{path}.")
                for number, layer in enumerate(stack):
                    hooks.append(layer.register_forward_hook(partial(self._record, f"{path}.{number}")))
        with torch.no_grad():
            job.task.set_training(dropout=False)
            job.task.loss(job.task.on_device(job.batches[0][0][0], job.device, next(job.model.parameters()).dtype))
        for hook in hooks:
            hook.remove()

    def _record(self, path: str, _layer: Any, _inputs: Any, output: Any) -> None:
        self.layers.append((path, len(output) if isinstance(output, tuple) else 0))

    def cut(self) -> None:
        model, last = self.job.model, self.job.mesh.pp - 1
        inside = {path: [n for n in self.homes if n.startswith(f"{path}.")] for path, _ in self.layers}
        order = [0, *(self.homes[inside[path][0]][0] for path, _ in self.layers), last]
        for number, (path, length) in enumerate(self.layers):
            layer, (before, own, after) = model.get_submodule(path), order[number : number + 3]
            forward = layer.forward if own == self.stage else partial(_skip, length)
            # Each boundary is crossed in front of a layer, but for the one before the head.
            end = (own, after) if number == len(self.layers) - 1 else (own, own)
            layer.forward = partial(self._run, forward, (before, own), end)
        skipped = {name for names in inside.values() for name in names}
        for name in [name for name, homes in self.homes.items() if self.stage not in homes]:
            for path, _, attribute in (alias.rpartition(".") for alias in self.job.aliases[name]):
                module = model.get_submodule(path)
                # The embedding and head of another stage still run, on zeros, and their result is not used.
                stand_in = None if name in skipped else torch.zeros_like(getattr(module, attribute))
                delattr(module, attribute)
                setattr(module, attribute, stand_in)

    def _run(
        self, forward: Any, start: tuple[int, int], end: tuple[int, int], hidden: Any, *rest: Any, **named: Any
    ) -> Any:
        output = forward(self._cross(hidden, *start), *rest, **named)
        return (self._cross(output[0], *end), *output[1:]) if isinstance(output, tuple) else self._cross(output, *end)

    def _cross(self, hidden: Any, sender: int, receiver: int) -> Any:
        if sender == receiver or self.stage not in (sender, receiver):
            return hidden
        sends = self.stage == sender
        anchor = torch.zeros((), requires_grad=True)
        return _Boundary.apply(hidden, anchor, self._peer(receiver if sends else sender), sends)

    def _peer(self, stage: int) -> int:
        return self.job.mesh.rank(**{**self.job.place, "pp": stage})

    def join_tied_gradients(self, tensors: Mapping[str, Any]) -> None:
        for name, tensor in tensors.items():
            if len(self.homes[name]) > 1 and tensor.grad is not None:
                own, parts = local(tensor.grad), []
                for stage in self.homes[name]:
                    parts.append(own.clone(memory_format=torch.contiguous_format))
                    if stage != self.stage:
                        dist.recv(parts[-1], self._peer(stage))
                    for other in self.homes[name] if stage == self.stage else ():
                        if other != stage:
                            dist.send(parts[-1], self._peer(other))
                own.copy_(sum(parts))


class Staged(Resumed):
    def __init__(self, job: Job, optimizer: Any, pipeline: Pipeline) -> None:
        super().__init__(job, optimizer)
        self.pipeline = pipeline

    def reduce_gradients(self) -> None:
        self.pipeline.join_tied_gradients(self.tensors())


def stored_names(job: Job, name: str) -> list[str]:
    """All that a tensor of the model may be stored as, whole or in pieces."""
    aliases = job.aliases[name]
    return [*aliases, *(piece for alias in aliases for piece, _ in job.saved_as.get(alias, ()))]


def _skip(length: int, hidden: Any, *_: Any, **__: Any) -> Any:
    return (hidden, *[None] * (length - 1)) if length else hidden


class _Boundary(torch.autograd.Function):  # type: ignore[misc]
    """The anchor makes autograd come here even if nothing before it is trained."""

    @staticmethod
    def forward(context: Any, hidden: Any, _anchor: Any, peer: int, sends: bool) -> Any:
        context.peer, context.sends = peer, sends
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        (dist.send if sends else dist.recv)(hidden, peer)
        return hidden

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None, None, None]:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        (dist.recv if context.sends else dist.send)(gradient, context.peer)
        return gradient if context.sends else gradient.zero_(), None, None, None
