"""A real DeepSpeed engine, and its `load_checkpoint`."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

import torch

from ckpttool.native.rank import MASTER, WEIGHT, Job, Resumed

# No port is opened, since the process group exists already, but DeepSpeed insists on a number.
os.environ.update(MASTER_PORT="29500", TORCHDYNAMO_DISABLE="1")
if not os.environ.get("CUDA_VISIBLE_DEVICES", torch.cuda.device_count()):
    os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

_OVERFLOWS = 64
"""How often a step is tried while the loss scale comes down."""


class FusedAdam(torch.optim.AdamW):  # type: ignore[misc]
    """Stands in for the compiled optimizer, for which DeepSpeed flattens each group at stage 0."""

    def __init__(self, groups: Any, **settings: Any) -> None:
        super().__init__([{**group, "bias_correction": True} for group in groups], **settings)


# Start-up would otherwise compile a C++ extension.
vars(import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
vars(import_module("deepspeed.runtime.engine"))["FusedAdam"] = FusedAdam
deepspeed.get_accelerator().is_fp16_supported = lambda: True


def resume(job: Job) -> Resumed:
    settings = job.settings
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
    numbers = [number for number, group in enumerate(job.groups) if group.params]
    optimizer = job.new_optimizer(FusedAdam if settings["fused"] else None)
    optimizer.param_groups = [optimizer.param_groups[number] for number in numbers]
    optimizer.register_load_state_dict_pre_hook(_count_steps_as_torch)
    config = {**settings["config"], "gradient_clipping": job.max_grad_norm}
    engine, *_ = deepspeed.initialize(model=job.model, optimizer=optimizer, config=config)
    before = [dict(group) for group in optimizer.param_groups]
    job.start_loading()
    folder, tag = os.path.split(job.path) if settings["is_tag"] else (job.path, None)
    loaded, _ = engine.load_checkpoint(
        folder, tag, load_module_strict=not settings["adapter"], load_module_only=not job.with_optimizer
    )
    if loaded is None:
        raise ValueError("load_checkpoint found no checkpoint")
    if job.with_optimizer and engine.global_steps != settings["step"]:
        raise ValueError(f"the engine is at step {engine.global_steps}, but the checkpoint at {settings['step']}")
    if config["checkpoint"]["load_universal"] and engine.zero_optimization_stage() == 3:
        _require_own_settings(job, before, optimizer.param_groups)
    return _Engine(job, engine, optimizer, numbers)


def _require_own_settings(job: Job, before: list[dict[str, Any]], loaded: list[dict[str, Any]]) -> None:
    for key in ("weight_decay", "betas", "eps", *(["lr"] if job.rates[0] is None else [])):
        for number, (ours, theirs) in enumerate(zip(before, loaded, strict=True)):
            if ours.get(key) != before[0].get(key) and theirs.get(key) == loaded[0].get(key):
                raise ValueError(
                    f"at stage 3 its universal loader gives every group the first one's settings, so group {number} "
                    f"gets {key} {theirs[key]} where the files hold {ours[key]}. The files are sound. Set {key} again "
                    "after loading, or write shards that load exactly with `ckpttool reshard --to deepspeed --dp N`"
                )


def _count_steps_as_torch(_optimizer: Any, tree: dict[str, Any]) -> None:
    """DeepSpeed's compiled optimizers may count steps by group, and PyTorch's stand in for them."""
    for group in tree["param_groups"]:
        for index in group["params"]:
            if "step" in group and tree["state"].get(index):
                tree["state"][index].setdefault("step", group["step"])


class _Engine(Resumed):
    def __init__(self, job: Job, engine: Any, optimizer: Any, numbers: list[int]) -> None:
        super().__init__(job, optimizer, engine)
        self.groups = dict(zip(numbers, optimizer.param_groups, strict=True))
        self.names = {id(tensor): name for name, tensor in self.tensors().items()}
        self.group_of = {name: number for number in numbers for name in job.groups[number].params}

    def start(self) -> None:
        # At stage 0, DeepSpeed 0.20 divides the gradients by a loss scale that it never multiplied the loss by.
        if not self.module.zero_optimization() and self.module.fp16_enabled():
            self.module.optimizer.loss_scale_config.cur_scale = 1.0
        # The universal loader gives all buffers one step tensor, which PyTorch's Adam would advance once for each.
        for slots in self.optimizer.state.values():
            if "step" in slots:
                slots["step"] = torch.tensor(float(slots["step"]))

    def round(self) -> None:
        """The engine computes in the stored types."""

    def state(self, tensor: Any, *, with_slots: bool = True) -> dict[str, Any]:
        with deepspeed.zero.GatheredParameters([tensor]):
            values = {WEIGHT: tensor.detach().clone()}
        if (number := self.group_of.get(self.names[id(tensor)])) is not None:
            values |= self._slots(tensor, self.groups[number], with_slots)
        return {slot: self._joined(tensor, value) for slot, value in values.items()}

    def _slots(self, tensor: Any, group: dict[str, Any], with_slots: bool) -> dict[str, Any]:
        state, wrapper = self.optimizer.state, self.module.optimizer
        if hasattr(wrapper, "bit16_groups_flat"):
            flat = group["params"][0]
            values = {MASTER: flat, **(state.get(flat, {}) if with_slots else {})}
            return {slot: v if slot == "step" else self._unflattened(tensor, group, v) for slot, v in values.items()}
        if (master := safe_get_full_fp32_param(tensor)) is not None:
            # ZeRO-3 empties its groups between steps, and each buffer has the same slots.
            first: Any = state.get(group["params"][0], {}) if group["params"] else next(iter(state.values()), {})
            slots = {
                slot: safe_get_full_optimizer_state(tensor, slot) if torch.is_tensor(value) and value.ndim else value
                for slot, value in (first.items() if with_slots else ())
            }
            return {MASTER: master, **slots}
        if wrapper is self.optimizer:
            return dict(state.get(tensor, {}))
        members = next(members for members in wrapper.fp16_groups if any(each is tensor for each in members))
        place = [each is tensor for each in members].index(True)
        if not self.job.settings["fused"]:
            return {MASTER: group["params"][place].detach(), **state.get(group["params"][place], {})}
        flat, start = group["params"][0], sum(each.numel() for each in members[:place])
        return {
            slot: value if slot == "step" else value.detach().narrow(0, start, tensor.numel()).view_as(tensor)
            for slot, value in {MASTER: flat, **state.get(flat, {})}.items()
        }

    def _unflattened(self, tensor: Any, group: dict[str, Any], partition: Any) -> Any:
        """Stages 1 and 2. DeepSpeed's own accessors are wrong with round_robin_gradients, but an address is not."""
        wrapper, number = self.module.optimizer, [each is group for each in self.groups.values()].index(True)
        flat, ranks = wrapper.bit16_groups_flat[number], wrapper.real_dp_process_group[number]
        start = tensor.storage_offset() - flat.storage_offset() - ranks.rank() * (len(flat) // ranks.size())
        first, stop = max(start, 0), min(start + tensor.numel(), len(partition))
        gathered = partition.new_zeros(tensor.numel())
        if first < stop:
            gathered[first - start : stop - start] = partition.detach()[first:stop]
        torch.distributed.all_reduce(gathered, group=ranks)
        return gathered.view_as(tensor)

    def _joined(self, parameter: Any, value: Any) -> Any:
        """AutoTP gathers only parameters, so a slot takes the parameter's place for a moment."""
        if not (hasattr(parameter, "gather_params") and torch.is_tensor(value) and value.ndim):
            return value
        own, parameter.data = parameter.data, value.contiguous()
        parameter.gather_params([parameter])
        joined, parameter.data = parameter.data, own
        return joined

    def step(self, batch: Any, share: float) -> tuple[float, float | None]:
        engine = self.module
        for _ in range(_OVERFLOWS):
            loss = self.loss(batch)
            engine.backward(loss * (share * self.job.mesh.dp))
            engine.step()
            if engine.was_step_applied():
                break
        return float(loss.detach()), None
