"""Lightning's folders, without Lightning."""

import pytest
import torch
from support import FIXTURES, contents, run, writable_copy

import ckpttool

SAVE = "epoch=0-step=3.ckpt"
ZERO, FSDP = (FIXTURES / "lightning" / name / SAVE for name in ("zero2", "fsdp"))
each_kind = pytest.mark.parametrize("source", [ZERO, FSDP], ids=["deepspeed", "fsdp"])


@each_kind
def test_its_own_state_reaches_one_file_through_a_reshard(source, tmp_path):
    run("reshard", source, tmp_path / "three.ckpt", "--dp", 3)
    run("convert", tmp_path / "three.ckpt", tmp_path / "one.ckpt")
    tree = torch.load(tmp_path / "one.ckpt", weights_only=True)
    assert (tree["global_step"], tree["hyper_parameters"]) == (3, {"width": 5})
    assert tree["lr_schedulers"][0]["last_epoch"] == 3
    assert tree.keys() & {"loops", "callbacks", "ds_version"} == {"loops", "callbacks"}
    assert contents(ckpttool.open(tmp_path / "one.ckpt")) == contents(ckpttool.open(source))


@pytest.mark.parametrize(("source", "last"), [(ZERO, "latest"), (FSDP, "meta.pt")])
def test_a_run_means_its_newest_whole_save(source, last, tmp_path):
    writable_copy(source, tmp_path / SAVE)
    (writable_copy(source, tmp_path / "epoch=1-step=6.ckpt") / last).unlink()
    assert run("latest", tmp_path).out.strip().endswith(SAVE)
    assert last in run("validate", tmp_path / "epoch=1-step=6.ckpt", status=1).out
    run("convert", tmp_path / "epoch=1-step=6.ckpt", tmp_path / "weights.safetensors")


@pytest.mark.parametrize("to", ["lightning-deepspeed", "lightning-fsdp"])
def test_a_source_without_lightnings_state_is_refused(to, tmp_path):
    source = FIXTURES / "deepspeed/zero2_gpt2_fp32_dp4/checkpoint"
    assert "Lightning" in run("convert", source, tmp_path / "out.ckpt", "--to", to, status=2).err
