"""Each rank reads only its own folder, into a model that is split as transformers splits it."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from ckpttool.adapter import Split, shorten
from ckpttool.native.parallel import Pipeline, Staged, has_tensor_plan, split_tensors, stored_names, tie_again
from ckpttool.native.rank import WEIGHT, Job, local


def resume(job: Job) -> Staged:
    placements = job.settings["placements"]
    pipeline = Pipeline(job, {name: entry["stage"] for name, entry in placements.items()})
    orders = {}
    if job.mesh.tp > 1 and job.mesh.ep == 1 and not has_tensor_plan(job.model):
        orders = _split_by_manifest(job, placements)
    elif job.mesh.tp * job.mesh.ep > 1:
        split_tensors(job, [name for name, entry in placements.items() if entry.get("copies", 1) > 1])
    pipeline.cut()
    resumed = _Replicated(job, job.new_optimizer(), pipeline, orders)
    job.start_loading()
    held = _read_folder(job)
    own = {name: held.pop(entry["name"]) for name, entry in placements.items() if _is_here(entry, job, held)}
    if held:
        raise ValueError(f"its files hold {shorten(held)}, which its stage has no place for")
    for name, tensor in resumed.tensors().items():
        for alias in job.aliases[name]:
            stored = [(alias, None)] if alias in own else job.saved_as.get(alias, [])
            pieces = [(own[piece], axes) for piece, axes in stored if piece in own]
            for slot, first in pieces[0][0].items() if pieces else ():
                value = first
                if slot == WEIGHT or first.shape == pieces[0][0][WEIGHT].shape != ():
                    value = tensor if slot == WEIGHT else torch.zeros_like(tensor)
                    _fill(local(value), [(slots[slot], axes) for slots, axes in pieces], name)
                if slot != WEIGHT:
                    resumed.optimizer.state[tensor][slot] = value.float() if slot == "step" else value
    for slots in resumed.optimizer.state.values():
        if job.settings["step"] is not None:
            slots.setdefault("step", torch.tensor(float(job.settings["step"])))
    return resumed


def _split_by_manifest(job: Job, placements: dict[str, Any]) -> dict[int, Any]:
    """Each split layer computes with its own shard, and the ranks then join its output.

    The shards of a fused weight, laid end to end, are in another order than the whole. Returns it by parameter.
    """
    job.notes.append(
        "transformers has no plan for this model's tensor parallelism, so it is split as the manifest says"
    )
    model, tp, orders = job.model, job.mesh.tp, {}
    mesh = init_device_mesh(job.device_type, (job.mesh.size // tp, tp), mesh_dim_names=("others", "tp"))["tp"]
    entries = {name: placements.get(stored_names(job, name)[-1], placements.get(name, {})) for name in job.types}
    split = {alias: entries[n] for n, aliases in job.aliases.items() for alias in aliases if "split" in entries[n]}
    for path in dict.fromkeys(name.rpartition(".")[0] for name in split):
        layer, entry = model.get_submodule(path), split.get(f"{path}.weight", {"copies": 0})
        outputs = {"Linear": 0, "Conv1D": 1, "Embedding": 1}.get(type(layer).__name__)
        if outputs is None or entry.get("copies", 1) != 1:
            raise ValueError(f"{path}, a {type(layer).__name__}, cannot be run in shards")
        positions = torch.arange(layer.weight.shape[entry["split"]], device=job.device)
        parts = positions.split(Split(entry["split"], entry["parts"]).sizes(len(positions)))
        order = positions if len(parts) == 1 else torch.cat([part.view(tp, -1) for part in parts], 1).flatten()
        for name, parameter in list(layer.named_parameters(recurse=False)):
            axis = split.get(f"{path}.{name}", {}).get("split")
            shard = distribute_tensor(parameter.detach(), mesh, [Replicate() if axis is None else Shard(axis)])
            setattr(layer, name, torch.nn.Parameter(shard, parameter.requires_grad))
            if axis is not None and len(parts) > 1:
                orders[id(getattr(layer, name))] = order
        sides = (None, order.argsort()) if entry["split"] == outputs else (order, None)
        layer.forward = partial(_run_shard, layer.forward, mesh, *(sides if len(parts) > 1 else (None, None)))
    tie_again(job, lambda tensor: tensor)
    return orders


def _run_shard(forward: Any, mesh: Any, inputs: Any, outputs: Any, value: Any) -> Any:
    value = forward(DTensor.from_local(value if inputs is None else value[..., inputs], mesh)).full_tensor()
    return value if outputs is None else value[..., outputs]


def _is_here(entry: dict[str, Any], job: Job, held: dict[str, Any]) -> bool:
    return entry["stage"] == job.place["pp"] and entry["name"] in held


def _read_folder(job: Job) -> dict[str, dict[str, Any]]:
    """By name on this stage, the weight and its slots."""
    folder, as_torch = Path(job.path, f"rank_{dist.get_rank():06d}"), job.settings["rank_files"] == "pt"

    def read(part: str) -> Any:
        return (
            torch.load(folder / f"{part}.pt", weights_only=True)
            if as_torch
            else load_file(folder / f"{part}.safetensors")
        )

    held = {name: {WEIGHT: weight} for name, weight in read("model").items()}
    if job.with_optimizer and as_torch:
        tree = read("optimizer")
        for group in tree["param_groups"]:
            for index, name in zip(group["params"], group.get("param_names", ()), strict=True):
                held[name] |= {k: torch.as_tensor(v) for k, v in tree["state"].get(index, {}).items() if v is not None}
    elif job.with_optimizer:
        for key, value in read("optimizer").items():
            name, _, slot = key.removeprefix("optim/").rpartition("/")
            held[name][slot] = value
    return held


def _fill(shard: Any, pieces: list[tuple[Any, list[int] | None]], name: str) -> None:
    value, axes = pieces[0]
    if axes is not None:
        value = torch.cat([piece.permute(order).flatten() for piece, order in pieces]).reshape(shard.shape)
    elif value.shape[1:] == shard.shape[1:] and value.ndim and not value[len(shard) :].any():
        # The files pad a vocabulary that does not divide, and transformers gives the last rank less.
        value = value[: len(shard)]
    if value.shape != shard.shape:
        raise ValueError(f"its shard of {name} is {list(value.shape)}, but transformers needs {list(shard.shape)}")
    shard.copy_(value)


class _Replicated(Staged):
    """Data parallelism with no wrapper: each gradient is summed over the ranks that hold a copy of its shard."""

    def __init__(self, job: Job, optimizer: Any, pipeline: Pipeline, orders: dict[int, Any]) -> None:
        super().__init__(job, optimizer, pipeline)
        self.orders = orders
        ranks = torch.arange(job.mesh.size)
        self.copies = {
            width: dist.new_subgroups_by_enumeration(ranks.view(job.mesh.pp, -1, width).mT.flatten(0, 1).tolist())[0]
            for width in sorted({job.mesh.tp, job.mesh.ep})
        }

    def state(self, tensor: Any, *, with_slots: bool = True) -> dict[str, Any]:
        state, order = super().state(tensor, with_slots=with_slots), self.orders.get(id(tensor))
        if order is None:
            return state
        axis = tensor.placements[0].dim
        return {
            slot: value.index_select(axis, order.argsort()) if value.ndim else value for slot, value in state.items()
        }

    def reduce_gradients(self) -> None:
        for tensor in self.tensors().values():
            if tensor.grad is None:
                continue
            is_split = isinstance(tensor, DTensor)
            if is_split:
                tensor.grad = tensor.grad.redistribute(placements=tensor.placements)
            is_expert = is_split and "ep" in tensor.device_mesh.mesh_dim_names
            gradient = local(tensor.grad).contiguous()
            dist.all_reduce(gradient, group=self.copies[self.job.mesh.ep if is_expert else self.job.mesh.tp])
            local(tensor.grad).copy_(gradient / self.job.mesh.dp)
        super().reduce_gradients()
