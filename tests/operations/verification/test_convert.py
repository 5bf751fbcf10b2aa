"""`convert --verify` with the flags that change names. The output is always resumed as it was written."""

import pytest
import torch
from support import models, run
from support.resuming import perceptron, trained_perceptron

import ckpttool
from ckpttool.adapter import rename_weights


def verified(conversion):
    return any(entry.message.startswith("verified") for entry in conversion.report)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.saved(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


@pytest.mark.parametrize("names", ["hf", "megatron", "meta"])
def test_the_output_is_resumed_under_its_new_names(llama, names, tmp_path):
    assert "verified" in run("convert", llama, tmp_path / "out.safetensors", "--names", names, "--verify").out


def test_a_factory_may_have_the_new_names(llama, tmp_path):
    ckpttool.convert(llama, tmp_path / "meta.safetensors", names="meta")

    def factory():
        model = torch.nn.Module()
        for name, weight in ckpttool.open(tmp_path / "meta.safetensors").weights.items():
            model._parameters[name] = torch.nn.Parameter(torch.empty(weight.shape))

        def loss(model, batch):
            return sum((value - batch.mean()).square().mean() for value in model.parameters())

        return model, lambda step, rows: torch.randn(rows), loss

    assert verified(ckpttool.convert(llama, tmp_path / "out.pt", names="meta", verify=True, model=factory))


def test_a_source_that_only_the_new_names_make_a_model_of(tmp_path):
    scorer = models.saved(tmp_path / "scorer", num_hidden_layers=1)
    checkpoint = ckpttool.open(scorer)
    checkpoint.weights["lm_head.weight"] = checkpoint["lm_head.weight"][:1]
    reward = rename_weights(
        checkpoint, lambda name: name.replace("model.", "rwtransformer.").replace("lm_head", "v_head")
    )
    assert verified(ckpttool.convert(reward, tmp_path / "out", to="hf", names="sequence-classification", verify=True))


def test_the_output_is_not_renamed_twice(tmp_path):
    trained_perceptron(tmp_path / "run.pt", torch.optim.Adam)

    def wrapped():
        model, batches, loss = perceptron()
        return torch.nn.ModuleDict({"net": model}), batches, lambda model, batch: loss(model["net"], batch)

    arguments = {"rename": {"^": "net."}, "verify": True, "model": wrapped}
    assert verified(ckpttool.convert(tmp_path / "run.pt", tmp_path / "out.safetensors", **arguments))


def test_an_output_that_keeps_an_excluded_tensor_fails(llama, tmp_path, monkeypatch):
    from ckpttool.operations.verification import hook

    source = ckpttool.open(llama)
    source.weights["seen"] = source["model.norm.weight"]
    assert verified(ckpttool.convert(source, tmp_path / "sound.pt", exclude="seen", verify=True))
    monkeypatch.setattr(hook, "reopen", lambda *_: source)
    with pytest.raises(ckpttool.CkptError, match=r"failed --verify.*does not use seen"):
        ckpttool.convert(source, tmp_path / "bad.pt", exclude="seen", verify=True)


def test_new_names_do_not_excuse_what_they_lose(llama, tmp_path):
    source = ckpttool.open(llama)
    source.weights["seen"] = source["model.norm.weight"]
    with pytest.raises(ckpttool.CkptError, match=r"the source cannot be resumed.*does not use seen"):
        ckpttool.convert(source, tmp_path / "out.pt", names="meta", allow_loss=True, verify=True)
