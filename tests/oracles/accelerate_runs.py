"""Trains two models with accelerate on forked CPU ranks, and resumes them with `load_state`.

python accelerate_runs.py OUT CASE...   prints each case's losses, uninterrupted and resumed, as JSON
"""

import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import ProjectConfiguration
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR

import ckpttool
from ckpttool.formats.hf_trainer.native import allow_fsdp_on_cpu

CASES = {"plain": (2, 3), "bin": (1, 2), "FULL_STATE_DICT": (2, 3), "SHARDED_STATE_DICT": (2, 3)}
ROWS = torch.sin(torch.arange(12 * 4.0)).reshape(12, 4)


class Average:
    def __init__(self):
        self.state = {"mean": torch.zeros(3), "count": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def _rank(rank, scratch, run, case, world, resume):
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "MASTER_PORT": 1}
    os.environ.update({name: str(value) for name, value in names.items()}, MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=world)
    plugin = None
    if case.isupper():
        allow_fsdp_on_cpu()
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=case)
    project = ProjectConfiguration(str(run), automatic_checkpoint_naming=True)
    accelerator, average = Accelerator(cpu=True, fsdp_plugin=plugin, project_config=project), Average()
    accelerator.register_for_checkpointing(average)
    torch.manual_seed(int(resume))
    prepared = []
    # accelerate takes one model under FSDP2.
    for width in (5,) if plugin else (5, 7):
        model = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Tanh(), torch.nn.Linear(width, 2))
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        linear = width == 5
        schedule = (
            LambdaLR(optimizer, lambda n: 1 - n / 8 / world) if linear else CosineAnnealingLR(optimizer, 8 * world)
        )
        prepared.append(accelerator.prepare(model, optimizer, schedule))
    if resume:
        accelerator.load_state()
    losses = []
    for number in range(average.state["count"], 6):
        for model, optimizer, schedule in prepared:
            loss = (model(ROWS[rank::world]) - ROWS[rank::world, :2]).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            dist.all_reduce(total := loss.detach())
            losses += [total.item() / world] if number > 1 else []
        average.state = {"mean": average.state["mean"] + 1, "count": number + 1}
        if number == 1:
            accelerator.save_state(safe_serialization=case != "bin")
    Path(scratch, f"losses{rank}").write_text(json.dumps(losses))
    dist.barrier()
    os._exit(0)


def train(run, case, world, resume=False):
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(_rank, (scratch, run, case, world, resume), world, start_method="fork")
        return json.loads(Path(scratch, "losses0").read_text())


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    out, results = Path(sys.argv[1]), {}
    for case in sys.argv[2:]:
        old, new = CASES[case]
        results[case] = [train(out / case, case, old)]
        ckpttool.reshard(out / case, out / f"{case}-{new}/checkpoints/checkpoint_0", dp=new, sync=False)
        results[case].append(train(out / f"{case}-{new}", case, new, resume=True))
    print(json.dumps(results))
