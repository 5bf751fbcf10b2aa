"""What someone tries first."""

import pytest
import torch
from support import FIXTURES, run, writable_copy

from ckpttool import registry

RUN = FIXTURES / "hf-trainer/llama-ddp2"


def test_help_has_everyday_flags_first_and_each_formats_own_apart():
    text = run("convert", "--help").out
    assert text.index("Everyday options") < text.index("--dtype TYPE") < text.index("--rename") < text.index("--jobs")
    assert "--llmc-version" not in text
    for name, adapter in registry.formats().items():
        shown = run("formats", name).out
        assert all(f"--{option.name.replace('_', '-')}" in shown for option in adapter.options)
    assert "Did you mean deepspeed" in run("formats", "deepsped", status=2).err


def test_the_hub(tmp_path):
    assert "hf://owner/model" in run("inspect", "owner/model", status=2).err
    cached = tmp_path / "models--owner--model"
    writable_copy(FIXTURES / "hf/llama", cached / "snapshots/abc")
    (cached / "snapshots/old").mkdir()
    assert "snapshots/" in run("inspect", cached, status=2).err
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    run("diff", cached, FIXTURES / "hf/llama")


def test_other_keys_and_bad_values(tmp_path):
    model = {"a.weight": torch.ones(2, 2), "a.bias": torch.ones(2)}
    ema = {"a.weight": torch.full((2, 2), torch.nan), "a.bias": torch.ones(2)}
    torch.save({"model": model, "ema": ema, "best_acc": 0.5}, tmp_path / "run.pt")
    text = run("inspect", tmp_path / "run.pt").out
    assert "ema, best_acc = 0.5" in text
    assert "--model-key ema" in text
    assert run("inspect", tmp_path / "run.pt", "--stats", "--model-key", "ema").out.endswith(": a.weight (4)\n")


@pytest.mark.parametrize(
    ("bounds", "status"), [(["step>=5"], 0), (["step>5"], 1), (["step>9", "step<99"], 1), (["dp<=2"], 0), (["step"], 2)]
)
def test_bounds(bounds, status):
    run("validate", RUN, "--quick", *(part for bound in bounds for part in ("--expect", bound)), status=status)


@pytest.mark.parametrize("second", ["step>=1", "step=5"])
def test_one_expectation_never_replaces_another(second):
    result = run("validate", RUN, "--quick", "--expect", "step=99", "--expect", second, status=2)
    assert "step is given twice" in result.err


def test_a_tree_of_runs(tmp_path):
    writable_copy(RUN, tmp_path / "team/a")
    writable_copy(FIXTURES / "hf/llama", tmp_path / "team/released")
    (tmp_path / "b").mkdir()
    (tmp_path / "notes.txt").write_text("none")
    for step in (1, 7):
        torch.save({"model": {"w": torch.ones(2)}, "step": step}, tmp_path / f"b/step_{step}.pt")
    found = run("validate", tmp_path, "--recursive", "--json").json["checkpoints"]
    assert {each["format"] for each in found} == {"torch", "hf", "hf-trainer"}
    run("validate", tmp_path / "b", "-r", "--expect", "step>=5")
    (tmp_path / "b/step_1.pt").write_bytes(b"")
    assert "step_1.pt" in run("validate", tmp_path, "-r", status=1).out
    (tmp_path / "empty").mkdir()
    run("validate", tmp_path / "empty", "-r", status=2)


def test_an_expectation_holds_for_every_series_in_a_folder(tmp_path):
    for name, step in ("actor", 2), ("critic", 9):
        torch.save({"model": {"w": torch.ones(2)}, "step": step}, tmp_path / f"{name}_step_{step}.pt")
    assert "actor_step_2.pt: its step is 2" in run("validate", tmp_path, "-r", "--expect", "step>=5", status=1).out


def test_an_option_of_another_command_is_pointed_out():
    assert "--zero is an option of reshard" in run("convert", "a", "b", "--zero", 2, status=2).err
