"""A loaded group replaces the live one whole, so the groups that we make up must suit the optimizers that load them."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from support import FIXTURES, run, writable_copy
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


def save_run(path, model, optimizer):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2}, path)
    return path


@pytest.mark.oracle
def test_groups_for_a_plain_file_are_completed(source, tmp_path):
    folder, expected = source
    ckpttool.convert(folder / "megatron", tmp_path / "out.pt", names="hf")
    model, tree = tiny("llama"), torch.load(tmp_path / "out.pt")
    optimizer = torch.optim.AdamW([{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)])
    model.load_state_dict(tree["model"])
    optimizer.load_state_dict(tree["optimizer"])
    assert scaled_losses(model, optimizer) == pytest.approx(expected, abs=1e-6)


def test_a_plain_file_asks_for_the_settings_that_the_source_lacks(tmp_path):
    source = FIXTURES / "llmc/gpt2_dp2_zero1"
    assert "--assume learning_rate=" in run("convert", source, tmp_path / "out.pt", status=2).err
    run("convert", source, tmp_path / "out.pt", "--assume", "learning_rate=0.5", "--assume", "weight_decay=0")
    assert torch.load(tmp_path / "out.pt")["optimizer"]["param_groups"][0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("target", "kept", "changed"),
    [
        ("llmc", {"betas": (0.9, 0.95)}, {"betas": (0.9, 0.999)}),
        ("infinitrain", {"weight_decay": 0}, {"weight_decay": 0.1}),
        ("megatron", {"weight_decay": 0}, {"weight_decay": 0.1}),
    ],
)
def test_settings_that_the_target_cannot_train_with_are_a_loss(tmp_path, target, kept, changed):
    for name, settings, status in ("kept", kept, 0), ("changed", changed, 2):
        model = tiny("gpt2")
        source = save_run(tmp_path / f"{name}.pt", model, trained(model, **settings))
        model.config.save_pretrained(tmp_path)
        result = run("convert", source, tmp_path / name, "--to", target, "--config", tmp_path, status=status)
    assert next(iter(changed)) in result.err
    run("convert", source, tmp_path / name, "--to", target, "--config", tmp_path, "--allow-loss")


def test_a_vector_that_may_be_a_layer_norm_needs_trainers_groups(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.LayerNorm(6))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    command = ("convert", save_run(tmp_path / "in.pt", model, optimizer), tmp_path / "out", "--to", "hf-trainer")
    assert "1.weight belongs to a LayerNorm" in run(*command, status=2).err
    (tmp_path / "order").write_text(json.dumps([["0.weight"], ["0.bias", "1.weight", "1.bias"]]))
    run(*command, "--param-order", tmp_path / "order")
    assert [len(group["params"]) for group in torch.load(tmp_path / "out/optimizer.pt")["param_groups"]] == [1, 3]


@pytest.mark.oracle
def test_trainer_5_parses_a_config_with_scaled_rope(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 77.0, "factor": 4.0, "original_max_position_embeddings": 8}
    model = tiny("llama", rope_parameters=rope)
    source = save_run(tmp_path / "in.pt", model, trained(model, weight_decay=0))
    ckpttool.convert(source, tmp_path / "out", to="hf-trainer", config=model.config.to_dict())
    transformers.PreTrainedConfig.from_json_file(tmp_path / "out/config.json")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").rope_parameters == rope


def test_a_loaders_state_for_each_rank_is_a_loss_on_other_ranks(tmp_path):
    loaders = {f"dp_rank_{rank}": b"position" for rank in range(2)}
    dcp.save({"model": {"weight": torch.ones(8, 2)}, "dataloader": loaders}, checkpoint_id=tmp_path / "in")
    assert "dataloader.dp_rank_0" in run("reshard", tmp_path / "in", tmp_path / "out", "--dp", 4, status=2).err
    run("reshard", tmp_path / "in", tmp_path / "out", "--dp", 2)


def test_lightnings_deepspeed_run_is_not_written_as_a_ckpt_that_it_cannot_load(tmp_path):
    source = writable_copy(FIXTURES / "deepspeed/zero3_llama_fp32_dp2/checkpoint", tmp_path / "in")
    for file in source.rglob("*model_states.pt"):
        torch.save({**torch.load(file, weights_only=False), "pytorch-lightning_version": "2.6.6"}, file)
    assert "Lightning" in run("convert", source, tmp_path / "out.ckpt", status=2).err
    run("convert", source, tmp_path / "out.pt")
