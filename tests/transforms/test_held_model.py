"""An export from a script's own module, which holds a transformers model as an attribute."""

import pytest
import torch
from safetensors.torch import load_file
from support import run
from support.models import logits, tiny

import ckpttool

pytestmark = pytest.mark.oracle


def held(folder, attribute, extra=None, **config):
    model = tiny("llama", **config)
    model.save_pretrained(folder / "model")
    state = {f"{attribute}.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"state_dict": state | (extra or {}), "global_step": 3}, folder / "last.ckpt")
    return ["convert", folder / "last.ckpt", folder / "out", "--config", folder / "model"]


@pytest.mark.parametrize("attribute", ["model", "net", "actor.model"])
@pytest.mark.parametrize("tied", [False, True])
def test_it_gets_the_models_own_names(tmp_path, attribute, tied):
    run(*held(tmp_path, attribute, tie_word_embeddings=tied), "--to", "hf")
    assert (
        load_file(tmp_path / "out/model.safetensors").keys() == load_file(tmp_path / "model/model.safetensors").keys()
    )
    assert logits(tmp_path / "out").equal(logits(tmp_path / "model"))


@pytest.mark.parametrize("target", ["megatron", "torchtitan"])
def test_it_moves_to_another_framework(tmp_path, target):
    run(*held(tmp_path, "net"), "--to", target, "--weights-only")
    run("convert", tmp_path / "out", tmp_path / "back", "--to", "hf", "--config", tmp_path / "model")
    assert logits(tmp_path / "back").equal(logits(tmp_path / "model"))


def test_a_container_keeps_the_scripts_names(tmp_path):
    run(*held(tmp_path, "net"), "--to", "safetensors")
    assert "net.lm_head.weight" in ckpttool.open(tmp_path / "out")


def test_a_module_with_weights_of_its_own_is_not_that_model(tmp_path):
    command = held(tmp_path, "net", {"value_head.weight": torch.ones(1, 4)})
    run(*command, "--to", "hf", status=2)
    run(*command, "--to", "hf", "--exclude", "value_head.*")
