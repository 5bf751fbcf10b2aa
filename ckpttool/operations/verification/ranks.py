"""The processes that train together: this one alone, or the group that torchrun started."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...errors import CkptError, UsageError
from .task import wrap_errors

_TIMEOUT = timedelta(minutes=10)


class Ranks(NamedTuple):
    device: Any
    rank: int = 0
    size: int = 1
    on_this_machine: int = 1

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank. It also waits for them all."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self.communication():
            dist.all_gather_object(values, value)
        return values

    def share(self, tensors: list[Any]) -> None:
        """Give every rank the values of rank 0."""
        if self.size > 1:
            for tensor in tensors:
                with self.communication():
                    dist.broadcast(tensor, 0)

    @contextmanager
    def communication(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.size == 1 or not any(word in str(error).lower() for word in ("gloo", "nccl", "connection")):
                raise
            message = f"rank {self.rank} lost contact with another rank, which has failed or stalled"
            raise CkptError(message, remedy="That rank's own message says why.") from error


@contextmanager
def join_process_group(device_name: str) -> Iterator[Ranks]:
    """Use the caller's process group, or join the one that the environment describes, or work alone."""
    device = _device(device_name)
    creates_group = not (dist.is_available() and dist.is_initialized())
    if creates_group and not ("RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1):
        yield Ranks(device)
        return
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    if creates_group:
        with wrap_errors("joining the process group"):
            dist.init_process_group(dist.Backend.default_device_backend_map.get(device.type), timeout=_TIMEOUT)
    size = dist.get_world_size()
    yield Ranks(device, dist.get_rank(), size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
    if creates_group:
        dist.destroy_process_group()


def _device(name: str) -> Any:
    try:
        torch.ones(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"the device {name} cannot be used: {str(error).splitlines()[0][:200]}") from error
    return torch.device(name)
