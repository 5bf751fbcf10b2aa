import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import FIXTURES, run, writable_copy
from torch.optim import lr_scheduler

import ckpttool

SAVE = FIXTURES / "accelerate/two-models"
SCHEDULES = {
    "step": lambda o, n: lr_scheduler.StepLR(o, 3 * n, 0.5),
    "milestones": lambda o, n: lr_scheduler.MultiStepLR(o, [3 * n, 5 * n]),
    "exponential": lambda o, n: lr_scheduler.ExponentialLR(o, 0.9 ** (1 / n)),
    "restarts": lambda o, n: lr_scheduler.CosineAnnealingWarmRestarts(o, 3 * n),
    "sequential": lambda o, n: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=3 * n), lr_scheduler.CosineAnnealingLR(o, 6 * n)], [3 * n]
    ),
}


@pytest.fixture
def save(tmp_path):
    return writable_copy(SAVE, tmp_path / "checkpoints/checkpoint_0")


def rates(optimizer, scheduler, processes, updates):
    found = []
    for _ in range(updates):
        optimizer.step()
        for _ in range(processes):
            scheduler.step()
        found.append(optimizer.param_groups[0]["lr"])
    return found


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduler_gives_the_same_rates_on_more_processes(save, tmp_path, name):
    first, second = (torch.optim.SGD([torch.zeros(1)], 0.1) for _ in range(2))
    scheduler, resumed = SCHEDULES[name](first, 2), SCHEDULES[name](second, 3)
    rates(first, scheduler, 2, 2)
    torch.save(scheduler.state_dict(), save / "scheduler_1.bin")
    run("reshard", save, tmp_path / "out", "--dp", 3)
    second.load_state_dict(first.state_dict())
    resumed.load_state_dict(torch.load(tmp_path / "out/scheduler_1.bin"))
    assert rates(second, resumed, 3, 5) == pytest.approx(rates(first, scheduler, 2, 5))


def test_a_scheduler_that_cannot_be_scaled_needs_the_flag(save, tmp_path):
    torch.save({"last_epoch": 4, "warmup": 7}, save / "scheduler_1.bin")
    assert "--keep-schedule" in run("reshard", save, tmp_path / "out", "--dp", 3, status=2).err
    run("reshard", save, tmp_path / "out", "--dp", 3, "--keep-schedule")
    assert torch.load(tmp_path / "out/scheduler.bin")["last_epoch"] == 4
    assert "accelerate-schedule-pace" in {f.code for f in ckpttool.validate(save, expect={"dp": 3}).findings}


def test_other_frameworks_get_a_scheduler_that_counts_updates(tmp_path):
    run("reshard", SAVE, tmp_path / "out", "--dp", 3)
    assert [ckpttool.open(path).trainer.scheduler["last_epoch"] for path in (SAVE, tmp_path / "out")] == [2, 2]
    assert ckpttool.diff(SAVE, tmp_path / "out").differences == []


def test_each_model_can_be_chosen_with_its_optimizer(save, tmp_path):
    second = ckpttool.open(tmp_path, part="model_1")
    assert second["0.weight"].shape == (7, 4)
    assert {slots["exp_avg"].shape for slots in second.optimizers[0].state.values()} == {(7, 4), (7,), (2, 7), (2,)}
    assert "--part" in run("reshard", save, tmp_path / "out", "--dp", 3, "--part", "model_1", status=2).err


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.bin", "scheduler.bin"])
def test_a_gap_in_the_numbers_is_an_error(save, name):
    (save / name).unlink()
    assert [finding.code for finding in ckpttool.validate(save).findings] == ["file-missing"]


@pytest.mark.oracle
def test_load_state_resumes_on_more_processes(tmp_path):
    command = [sys.executable, "-P", Path(__file__).parents[1] / "oracles/accelerate_runs.py", tmp_path]
    done = subprocess.run([*command, "plain", "SHARDED_STATE_DICT"], capture_output=True, check=True)
    for uninterrupted, resumed in json.loads(done.stdout.splitlines()[-1]).values():
        assert resumed == pytest.approx(uninterrupted, rel=1e-4)
