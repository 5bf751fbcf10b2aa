"""A loaded group replaces the live one whole, so the groups that we make up must suit the optimizers that load them."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from support.models import tiny, trained
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import ckpttool

TOKENS = torch.arange(3, 19).reshape(2, 8)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Megatron's groups have none of PyTorch's switches."""
    folder, model = tmp_path_factory.mktemp("source"), tiny("llama")
    optimizer = trained(model, weight_decay=0)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2}, folder / "in.pt")
    ckpttool.convert(folder / "in.pt", folder / "megatron", to="megatron", config=model.config.to_dict(), sync=False)
    return folder, scaled_losses(model, optimizer)


def scaled_losses(model, optimizer):
    scaler, losses = torch.amp.GradScaler("cpu", init_scale=4), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(input_ids=TOKENS, labels=TOKENS).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


@pytest.mark.oracle
@pytest.mark.parametrize("fused", [True, None])
@pytest.mark.parametrize("target", ["hf-trainer", "dcp"])
def test_fused_and_plain_adam_go_on_under_a_loss_scaler(source, tmp_path, target, fused):
    folder, expected = source
    ckpttool.convert(folder / "megatron", tmp_path / "out", to=target, names="hf", sync=False)
    model = tiny("llama")
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    optimizer = torch.optim.AdamW(groups, fused=fused)
    if target == "dcp":
        tree = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(tree, checkpoint_id=tmp_path / "out")
        set_state_dict(model, optimizer, model_state_dict=tree["model"], optim_state_dict=tree["optimizer"])
    else:
        model.load_state_dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict())
        optimizer.load_state_dict(torch.load(tmp_path / "out/optimizer.pt"))
    assert scaled_losses(model, optimizer) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("target", ["deepspeed", "deepspeed-universal"])
def test_deepspeeds_own_adam_finds_its_bias_correction(source, tmp_path, target):
    ckpttool.convert(source[0] / "in.pt", tmp_path / "out", to=target, sync=False)
    (optimizer,) = ckpttool.open(tmp_path / "out").optimizers
    assert (optimizer.kind, [group.settings["bias_correction"] for group in optimizer.groups]) == ("adamw", [True])


@pytest.mark.oracle
def test_a_run_that_stops_early_saves_again_and_keeps_its_patience(source, tmp_path):
    ckpttool.convert(source[0] / "megatron", tmp_path / "out", to="hf-trainer", assume={"save_steps": 3}, sync=False)
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=3,
        eval_strategy="steps",
        metric_for_best_model="loss",
        restore_callback_states_from_checkpoint=True,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    callbacks = [transformers.EarlyStoppingCallback(7)]
    trainer = transformers.Trainer(tiny("llama"), arguments, train_dataset=rows, eval_dataset=rows, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=str(tmp_path / "out"))
    saved = json.loads((tmp_path / "run/checkpoint-3/trainer_state.json").read_text())["stateful_callbacks"]
    assert saved["EarlyStoppingCallback"][0]["args"]["early_stopping_patience"] == 7
