"""The rules on steps, rates, schedulers and the data position, each firing and silent."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support.faulty import (
    UP,
    Container,
    codes,
    findings,
    sound,
)
from support.torch_files import save_tree

import ckpttool
from ckpttool.adapter import (
    Layout,
    from_numpy,
)


@pytest.mark.parametrize(
    ("optimizer_step", "scheduler_step", "loss_scale", "framework", "container"),
    [
        (300, 300, None, None, None),
        (300, 600, None, None, "step-doubtful"),
        (200, 200, None, "step-mismatch", "step-doubtful"),
        (400, 300, None, "step-mismatch", "step-doubtful"),
        (300, 400, None, "step-mismatch", "step-doubtful"),
        (301, 300, None, "step-mismatch", None),
        (75, 75, None, "step-mismatch", None),
        (290, 290, 1024.0, None, None),
        (200, 200, 1024.0, "step-mismatch", "step-doubtful"),
        (200, None, None, "step-doubtful", "step-doubtful"),
    ],
)
def test_steps_of_trainer_optimizer_and_scheduler(optimizer_step, scheduler_step, loss_scale, framework, container):
    checkpoint = sound(300)
    checkpoint.optimizers[0].step, checkpoint.trainer.scheduler["last_epoch"] = optimizer_step, scheduler_step
    checkpoint.trainer.loss_scale = loss_scale
    assert codes(checkpoint) == {framework} - {None}
    assert codes(checkpoint, Container) == {container} - {None}


def test_an_optimizer_may_declare_a_step_that_it_took_at_start_up(checkpoint, optimizer):
    optimizer.step, optimizer.rule["extra_steps"] = 8, 1
    assert codes(checkpoint) == set()


def test_a_scripts_file_name_against_its_step(checkpoint):
    assert codes(checkpoint, Container, "step_7.pt") == codes(checkpoint, Container, "epoch_2.pt") == set()
    assert codes(checkpoint, Container, "step_700.pt") == {"step-doubtful"}


def test_parameters_from_another_save(checkpoint, optimizer):
    optimizer.state[UP]["step"] = from_numpy(np.float32(4))
    assert [(f.code, f.tensor) for f in findings(checkpoint)] == [("step-doubtful", f"optim/{UP}/step")]


def test_the_learning_rate(checkpoint, optimizer):
    optimizer.groups[0].settings["lr"] = 1e-3
    assert codes(checkpoint) == {"lr-mismatch"}
    optimizer.groups[0].settings["lr"] = math.nan
    assert "non-finite" in codes(checkpoint)


def test_optimizer_and_scheduler_are_both_there_or_both_absent(checkpoint, optimizer):
    assert codes(replace(checkpoint, optimizers=[])) == {"optimizer-missing"}
    checkpoint.trainer.scheduler = None
    assert codes(checkpoint) == {"scheduler-missing"}
    assert codes(replace(checkpoint, optimizers=[])) == set()
    del optimizer.groups[0].settings["initial_lr"]
    assert codes(checkpoint) == set()


@pytest.mark.parametrize(
    ("states", "layout", "fires"),
    [
        (4, Layout(4), False),
        (3, Layout(4), True),
        (0, Layout(4), False),
        (2, Layout(4, 2), False),
        (1, Layout(1, 2), True),
    ],
)
def test_random_states_cover_the_ranks(checkpoint, states, layout, fires):
    checkpoint.trainer.rng, checkpoint.layout = [[rank] for rank in range(states)], layout
    assert codes(checkpoint) == ({"rng-incomplete"} if fires else set())


@pytest.mark.parametrize(("samples", "fires"), [(56, False), (51, False), (0, True), (112, True)])
def test_the_data_position(checkpoint, samples, fires):
    checkpoint.trainer.samples = samples
    assert codes(checkpoint) == ({"samples-mismatch"} if fires else set())


def test_a_diverged_run(checkpoint):
    checkpoint.trainer.loss = math.nan
    assert codes(checkpoint) == {"diverged"}


@pytest.mark.parametrize(("last", "codes"), [(0.09, []), (0.08, ["lr-mismatch"])])
def test_the_last_of_chained_schedulers_sets_the_rate(tmp_path, last, codes):
    chain = [{"last_epoch": 1, "_last_lr": [rate]} for rate in (0.1, last)]
    optimizer = {"state": {}, "param_groups": [{"params": [0], "lr": 0.09}]}
    scheduler = {"_schedulers": chain, "_last_lr": [last]}
    save_tree({"model": sound(1).weights, "optimizer": optimizer, "scheduler": scheduler}, tmp_path / "a.pt")
    assert [finding.code for finding in ckpttool.validate(tmp_path / "a.pt").findings] == codes
