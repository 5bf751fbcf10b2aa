"""save_state with a hook that writes the models, as diffusers' training scripts have."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FIXTURES, run, writable_copy

pytestmark = pytest.mark.oracle
LORA = "pytorch_lora_weights.safetensors"


def save_run(folder, lora):
    from accelerate import Accelerator

    def hook(models, weights, path):
        weights.clear()
        if lora:
            save_file({"unet.to_q.lora_A.weight": models[0].weight.detach()}, f"{path}/{LORA}")
        for name in () if lora else ("unet", "unet_ema"):
            writable_copy(FIXTURES / "parts/wan", folder / path / name)

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 2, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    accelerator.register_save_state_pre_hook(hook)
    for step in (1, 2):
        accelerator.backward(model(torch.ones(4)).sum())
        optimizer.step()
        scheduler.step()
        accelerator.save_state(str(folder / f"checkpoint-{step}"))
    return folder / "checkpoint-2"


@pytest.mark.parametrize("lora", [False, True])
def test_it_is_resharded_with_the_hooks_files(lora, tmp_path):
    newest = save_run(tmp_path / "run", lora)
    run("validate", newest)
    run("reshard", tmp_path / "run", tmp_path / "out", "--dp", "2")
    before, after = (
        {file.relative_to(top).as_posix() for file in top.rglob("*")} for top in (newest, tmp_path / "out")
    )
    assert after == before | {"random_states_1.pkl"}
    run("diff", newest, tmp_path / "out", "--weights-only")
    run("convert", newest, tmp_path / "model", "--to", "hf", *(() if lora else ("--part", "unet_ema")))
    assert load_file(tmp_path / "model" / (LORA if lora else "diffusion_pytorch_model.safetensors"))
    run("prune", tmp_path / "run", "--keep", "1", "--yes")
    assert list((tmp_path / "run").iterdir()) == [newest]


@pytest.mark.parametrize(
    "lost", ["unet", "unet/diffusion_pytorch_model.safetensors", "optimizer.bin", "random_states_0.pkl"]
)
def test_latest_passes_over_a_save_that_lost_a_file(lost, tmp_path):
    newest = save_run(tmp_path / "run", lora=False)
    shutil.move(newest / lost, tmp_path / "gone")
    run("validate", newest, status=1)
    assert run("latest", tmp_path / "run").out.strip().endswith("checkpoint-1")
