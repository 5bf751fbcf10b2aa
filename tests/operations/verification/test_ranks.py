"""`verify` under torchrun, with gloo on loopback."""

import json
import subprocess
import sys

import pytest
import torch
from support import FIXTURES, ROOT, run
from support.resuming import trained_perceptron, trainer_tokens

pytestmark = pytest.mark.oracle
DYING = """
import os, sys
sys.path.insert(0, {tests!r})
from support.resuming import perceptron

def factory():
    model, batches, loss = perceptron()
    calls = []

    def failing(model, batch):
        calls.append(batch)
        if os.environ["RANK"] == "1" and len(calls) == 2:
            raise ValueError("rank 1 gives up")
        return loss(model, batch)

    return model, batches, failing
"""


def torchrun(ranks, *arguments):
    launch = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "-m", "ckpttool", "verify", "--reload"]
    command = [sys.executable, *launch, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


def test_two_ranks_give_the_recorded_losses_with_dropout(tmp_path):
    data = trainer_tokens(tmp_path / "rows.npy", 96)
    done = torchrun(2, FIXTURES / "hf-trainer/llama-ddp2", "--data", data, "--assume", "grad_accum=2", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["world_size"] == 2
    recorded = json.loads((FIXTURES / "verify/next_losses.json").read_text())["llama-ddp2"]
    assert result["losses"] == pytest.approx(recorded, abs=1e-5)
    assert len(result["reloaded_steps"]) == 1


def test_uneven_parts_and_an_idle_rank_give_the_single_process_losses(tmp_path):
    folder = FIXTURES / "verify/bigdl_adam"
    flags = [folder / "checkpoint", "--data", folder / "batch.safetensors", "--batch-size", 5, "--json"]
    done = torchrun(3, *flags, "--replicas", 2, "--save", tmp_path / "saved")
    assert done.returncode == 0, done.stderr
    alone = run("verify", *flags).json
    assert json.loads(done.stdout)["losses"] == pytest.approx(alone["losses"], abs=1e-6)
    assert (tmp_path / "saved").exists()


def test_a_rank_that_dies_ends_the_run_with_its_error(tmp_path):
    trained_perceptron(tmp_path / "run.pt", torch.optim.Adam)
    (tmp_path / "dying.py").write_text(DYING.format(tests=str(ROOT / "tests")))
    done = torchrun(2, tmp_path / "run.pt", "--model", f"{tmp_path / 'dying.py'}:factory")
    assert done.returncode != 0
    assert "ValueError: rank 1 gives up" in done.stderr
    assert not done.stdout
