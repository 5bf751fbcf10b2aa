"""Plain `verify` with LoRA, Muon and Adafactor, and on the names of an optimizer's entries."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from support import FIXTURES, models, run
from support.resuming import perceptron, trained_perceptron

import ckpttool
from ckpttool.adapter import Group
from ckpttool.transforms.lora.settings import Settings

TRAINER = FIXTURES / "hf-trainer/llama-ddp2"


@pytest.mark.parametrize(
    "build",
    [
        lambda parameters: torch.optim.Muon([p for p in parameters if p.ndim == 2], 0.02),
        lambda parameters: torch.optim.Adafactor(parameters, 0.02),
        lambda parameters: transformers.Adafactor(parameters, 0.02, relative_step=False, beta1=0.9),
        transformers.Adafactor,
    ],
)
def test_muon_and_adafactor_go_on_as_they_would_have(tmp_path, build):
    losses = trained_perceptron(tmp_path / "run.pt", build)
    assert ckpttool.verify(tmp_path / "run.pt", model=perceptron).losses == pytest.approx(losses, abs=1e-6)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    base = transformers.AutoModelForCausalLM.from_pretrained(models.saved(folder / "base", num_hidden_layers=1))
    model = peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=["norm"]))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * parameter.requires_grad * 0.3
    model.save_pretrained(folder / "adapter")
    (folder / "base").rename(folder / "moved")
    np.save(folder / "rows.npy", models.TOKENS.numpy())
    return folder, model(models.TOKENS, labels=models.TOKENS).loss.item()


def test_an_adapter_has_the_loss_that_it_had_in_peft(adapter):
    folder, loss = adapter
    assert "--base" in run("verify", folder / "adapter", status=2).err
    result = ckpttool.verify(folder / "adapter", base=folder / "moved", data=folder / "rows.npy", batch_size=2)
    assert result.losses[0] == pytest.approx(loss, abs=1e-6)


def test_peft_judges_a_merge(adapter, tmp_path, monkeypatch):
    arguments = ("--merge-lora", "--base", adapter[0] / "moved", "--verify")
    assert "the loss that PEFT computes" in run("convert", adapter[0] / "adapter", tmp_path / "good", *arguments).out
    monkeypatch.setattr(Settings, "scaling", lambda *_: 1.0)
    with pytest.raises(ckpttool.CkptError, match="differs from PEFT's"):
        ckpttool.convert(
            adapter[0] / "adapter", tmp_path / "bad", merge_lora=True, base=adapter[0] / "moved", verify=True
        )


def renamed_entries(names, **changes):
    checkpoint = ckpttool.open(TRAINER)
    (optimizer,) = checkpoint.optimizers
    groups = [Group([names(name) for name in group.params], group.settings) for group in optimizer.groups]
    state = {names(name): slots for name, slots in optimizer.state.items()}
    return replace(checkpoint, optimizers=[replace(optimizer, groups=groups, state=state, **changes)])


def test_names_in_another_order_than_the_models_fail():
    pair = [f"model.layers.0.{name}_layernorm.weight" for name in ("input", "post_attention")]
    exchanged = dict(zip(pair, pair[::-1], strict=True))
    result = ckpttool.verify(renamed_entries(lambda name: exchanged.get(name, name)))
    assert (result.ok, result.failed_tensor) == (False, pair[1])


def test_the_model_names_entries_that_the_files_cannot():
    order = ckpttool.open(TRAINER).optimizers[0].params
    unnamed = renamed_entries(lambda name: f"#{order.index(name)}", names_assumed=False)
    assert ckpttool.verify(unnamed, against=TRAINER).ok


def test_a_rate_of_zero_is_said_to_train_nothing():
    assert "nothing was trained: the learning rate is 0" in ckpttool.verify(TRAINER, lr=0, steps=1).reason


@pytest.mark.parametrize("edit", [{"layers": "0,0"}, {"resize_vocab": 200}, {"reset_optimizer": True}])
def test_an_edit_is_repeated_on_the_source(tmp_path, edit):
    result = ckpttool.convert(TRAINER, tmp_path / "out", to="hf-trainer", verify=True, sync=False, **edit)
    assert result.report[-1].message.endswith("the output trains the same")


def test_quantized_weights_are_compared_by_their_real_values(tmp_path):
    source = models.saved(tmp_path / "in", hidden_size=128, intermediate_size=128, head_dim=32, num_hidden_layers=1)
    assert "verified" in run("convert", source, tmp_path / "fp8", "--quantize", "fp8", "--verify").out
    assert (
        "verified"
        in run("average", source, tmp_path / "fp8", "--out", tmp_path / "mean", "--dequantize", "--verify").out
    )
