"""The weights can be had where only the training state is torn or missing."""

import pytest
import torch
from support import FIXTURES, contents, run, writable_copy
from support.samples import SAMPLES

import ckpttool

STATE_FILES = (
    *(
        "optimizer.*",
        "optim_*.pt",
        "optimizer_0/*",
        "*optim_states.pt",
        "exp_avg.pt",
        "distrib_optim.pt",
        "state_*.bin",
    ),
    *("optimMethod*", "state.[0-9]*", "scheduler.*", "rng_state*.pth", "training_ctx.bin"),
)


def state_files(path):
    folder = path if path.is_dir() else path.parent / "none"
    return [file for pattern in STATE_FILES for file in folder.rglob(pattern) if file.is_file()]


def weights(path, **options):
    return {key: value for key, value in contents(ckpttool.open(path, **options)).items() if key.startswith("model/")}


@pytest.mark.parametrize("fate", ["torn", "missing"])
@pytest.mark.parametrize("sample", [sample for sample in SAMPLES if state_files(sample.path)], ids=str)
def test_the_weights_do_not_need_the_training_state(tmp_path, sample, fate):
    group = FIXTURES / sample.path.relative_to(FIXTURES).parts[0]
    path = writable_copy(group, tmp_path / "copy") / sample.path.relative_to(group)
    for file in state_files(path):
        file.unlink() if fate == "missing" else file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    output = tmp_path / "out.safetensors"
    if any(path.rglob("zero_pp_rank_*_model_states.pt")) and not any(path.glob("model.safetensors")):
        with pytest.raises(ckpttool.DamagedError):
            ckpttool.convert(path, output, assume=sample.assume)
        return
    ckpttool.convert(path, output, assume=sample.assume)
    ckpttool.convert(sample.path, tmp_path / "whole.safetensors", assume=sample.assume)
    assert weights(output) == weights(tmp_path / "whole.safetensors")
    if fate == "torn":
        with pytest.raises(ckpttool.DamagedError):
            ckpttool.convert(path, tmp_path / "state.safetensors", with_state=True, assume=sample.assume)


def test_a_scripts_folder(tmp_path):
    (folder := tmp_path / "step_5").mkdir()
    torch.save({"w": torch.ones(2)}, folder / "model.pt")
    (folder / "optimizer.pt").write_bytes((folder / "model.pt").read_bytes()[:300])
    run("convert", folder, tmp_path / "out.pt", "--weights-only")
    run("diff", folder / "model.pt", tmp_path / "out.pt")


def test_a_save_that_died_in_its_optimizer(tmp_path):
    source = FIXTURES / "hf-trainer/v4-llama-bin-bf16/checkpoint-5"
    (tmp_path / "run").mkdir()
    folder = writable_copy(source, tmp_path / "run/checkpoint-5")
    (folder / "optimizer.pt").write_bytes((folder / "optimizer.pt").read_bytes()[:999])
    for name in "trainer_state.json", "scheduler.pt":
        (folder / name).unlink()
    assert "only the model" in run("convert", folder.parent, tmp_path / "hf", "--to", "hf").text
    run("diff", source, tmp_path / "hf", "--weights-only")
    run("diff", source, folder, "--weights-only")
    for target in "hf-trainer", "deepspeed", "torch":
        run("convert", folder, tmp_path / target, "--to", target, "--weights-only")
    refusal = run("convert", folder, tmp_path / "wide", "--to", "hf", "--dtype", "fp32", status=2)
    assert "master weights" in refusal.err
    run("validate", folder, status=1)
