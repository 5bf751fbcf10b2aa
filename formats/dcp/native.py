"""`dcp.load` into a model under FSDP2, as a script that uses `get_state_dict` does it."""

from __future__ import annotations

from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as api
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ckpttool.native.parallel import Pipeline, Staged, has_tensor_plan, split_tensors
from ckpttool.native.rank import Job


def resume(job: Job) -> Staged:
    model, mesh, settings = job.model, job.mesh, job.settings
    pipeline = Pipeline(job, settings["stages"])
    if mesh.tp > 1 and has_tensor_plan(model):
        sharing = split_tensors(job).get_mesh("fsdp")
    else:
        if mesh.tp > 1:
            job.notes.append("the model has no plan for tensor parallelism, so FSDP2 shards it over those ranks too")
        sharing = init_device_mesh(job.device_type, (mesh.pp, mesh.dp * mesh.tp), mesh_dim_names=("pp", "dp"))["dp"]
    pipeline.cut()
    fully_shard(model, mesh=sharing)
    optimizer = job.new_optimizer()
    options = api.StateDictOptions(flatten_optimizer_state_dict=settings["flat"])
    kept, state = {alias for aliases in job.aliases.values() for alias in aliases}, dict[str, Any]()
    weights = {name: value for name, value in api.get_model_state_dict(model).items() if name in kept}
    # The weights are loaded in place, so that the keys of a model at the top can share their dict with others.
    _node(state, settings["model"]).update(weights)
    if job.with_optimizer:
        named = api.get_optimizer_state_dict(model, optimizer, options=options)
        _node(state, settings["optimizer"]).update(named if settings["by_name"] else optimizer.state_dict())
    job.start_loading()
    dcp.load(state, checkpoint_id=job.path)
    if job.with_optimizer and settings["by_name"]:
        api.set_optimizer_state_dict(model, optimizer, _node(state, settings["optimizer"]), options=options)
    elif job.with_optimizer:
        optimizer.load_state_dict(_node(state, settings["optimizer"]))
    return Staged(job, optimizer, pipeline)


def _node(tree: dict[str, Any], path: tuple[Any, ...]) -> dict[str, Any]:
    for key in path:
        tree = tree.setdefault(str(key), {})
    return tree
