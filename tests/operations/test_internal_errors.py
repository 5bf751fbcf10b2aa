"""A bug of ours says that it is ours, and never counts as damage."""

import pytest
import torch
from support import FIXTURES, run, writable_copy

import ckpttool
from ckpttool import registry
from ckpttool.adapter import expect
from ckpttool.cli import cli

TRAINER = FIXTURES / "hf-trainer/llama-ddp2/checkpoint-5"


@pytest.fixture
def saves(tmp_path):
    (tmp_path / "run").mkdir()
    for step in 10, 20, 30:
        torch.save({"model": {"w": torch.ones(2) * step}, "step": step}, tmp_path / f"run/step_{step}.pt")
    return tmp_path / "run"


def plant_bug(monkeypatch, method, only=""):
    adapter = type(registry.get("torch"))
    sound = getattr(adapter, method)

    def broken(self, *arguments):
        if any(only in str(argument) for argument in arguments):
            raise KeyError("oops")
        return sound(self, *arguments)

    monkeypatch.setattr(adapter, method, broken)


@pytest.mark.parametrize("method", ["detect", "read", "prepare", "lay_out"])
def test_a_bug_in_a_conversion(monkeypatch, saves, tmp_path, method):
    plant_bug(monkeypatch, method)
    with pytest.raises(ckpttool.InternalError, match=r"KeyError: 'oops'.*bug in ckpttool.*no verdict"):
        ckpttool.convert(saves / "step_10.pt", tmp_path / "out.pt")


@pytest.mark.parametrize("method", ["read", "validate"])
@pytest.mark.parametrize(
    "command", ["validate {}", "validate {0}/step_10.pt {0}/step_30.pt", "latest {}", "prune {} --keep 1 --yes"]
)
def test_no_command_takes_a_bug_for_a_broken_save(monkeypatch, capsys, saves, method, command):
    plant_bug(monkeypatch, method, "step_30")
    with pytest.raises(SystemExit) as exit_:
        cli(command.format(saves).split())
    assert exit_.value.code == 2
    assert "bug in ckpttool" in "".join(capsys.readouterr())
    assert len(list(saves.iterdir())) == 3


@pytest.mark.parametrize("function", [ckpttool.open, ckpttool.list_run])
def test_a_run_does_not_fall_back_to_an_older_save(monkeypatch, saves, function):
    plant_bug(monkeypatch, "read", "step_30")
    with pytest.raises(ckpttool.InternalError):
        function(saves)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ([], "expected a dict for its content, found a list"),
        ({}, "it lacks `groups`"),
        ({"groups": [{"lr": "x"}]}, r"expected a number for groups\[0\].lr, found 'x'"),
        ({"groups": [], "betas": [1.0]}, "expected 2 entries in betas, found 1"),
    ],
)
def test_decoded_data_is_checked_on_purpose(tree, message):
    with pytest.raises(ckpttool.DamagedError, match=message):
        expect(tree, {"groups": [{"lr": float}], "betas?": (float, float)})


@pytest.mark.parametrize("target", ["hf", "hf-trainer", "deepspeed", "dcp", "torch", "megatron", "megatron-dist"])
def test_learning_rates_may_be_tensors(tmp_path, target):
    folder = writable_copy(TRAINER, tmp_path / "checkpoint-5")
    scheduler, optimizer = (torch.load(folder / name) for name in ("scheduler.pt", "optimizer.pt"))
    scheduler |= {key: [torch.tensor(rate) for rate in scheduler[key]] for key in ("base_lrs", "_last_lr")}
    for group in optimizer["param_groups"]:
        group |= {key: torch.tensor(group[key]) for key in ("lr", "initial_lr")}
    torch.save(scheduler, folder / "scheduler.pt"), torch.save(optimizer, folder / "optimizer.pt")
    run("validate", folder, "--strict")
    run("diff", TRAINER, folder)
    schedules = [ckpttool.open(path).optimizers[0].rule["schedule"] for path in (TRAINER, folder)]
    assert schedules[1] == pytest.approx(schedules[0])
    for name, source in ("floats", TRAINER), ("tensors", folder):
        run("convert", source, tmp_path / name, "--to", target)
    run("diff", tmp_path / "floats", tmp_path / "tensors")
