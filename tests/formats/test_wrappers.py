"""Wrapper prefixes come off for any source and target, AveragedModel's among them."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FIXTURES, run
from torch.optim.swa_utils import AveragedModel

import ckpttool


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))


def assert_loads_as(state, expected):
    model = network(9)
    model.load_state_dict(state)
    assert all(torch.equal(model.state_dict()[name], value) for name, value in expected.state_dict().items())


@pytest.fixture
def average():
    average = AveragedModel(network(0))
    for seed in (1, 2):
        average.update_parameters(network(seed))
    return average


def test_the_chosen_average_loads_into_the_plain_model(average, tmp_path):
    torch.save({"model": network(3).state_dict(), "swa": average.state_dict(), "step": 4}, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out.safetensors", "--model-key", "swa")
    assert_loads_as(load_file(tmp_path / "out.safetensors"), average.module)
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--model-key", "swa", "--unwrap")
    assert_loads_as(torch.load(tmp_path / "out.pt")["swa"], average.module)
    run("convert", tmp_path / "in.pt", tmp_path / "same.pt", "--model-key", "swa")
    again = AveragedModel(network(9))
    again.load_state_dict(torch.load(tmp_path / "same.pt")["swa"])
    assert again.n_averaged == 2


@pytest.mark.parametrize("outer", ["", "module.", "_orig_mod."])
@pytest.mark.parametrize("source", ["in.pt", "in.safetensors"])
@pytest.mark.parametrize("target", ["out.pt", "out.safetensors"])
def test_unwrap_works_between_any_containers(average, tmp_path, outer, source, target):
    state = {outer + name: value for name, value in average.state_dict().items()}
    (torch.save if source == "in.pt" else save_file)(state, tmp_path / source)
    run("convert", tmp_path / source, tmp_path / target, "--unwrap")
    assert_loads_as((torch.load if target == "out.pt" else load_file)(tmp_path / target), average.module)


def test_unwrap_lets_a_model_be_recognised(tmp_path):
    model = FIXTURES / "hf-trainer/llama-ddp2/checkpoint-5"
    ckpttool.convert(model, tmp_path / "in.safetensors", rename={"^": "module."}, sync=False)
    run("convert", tmp_path / "in.safetensors", tmp_path / "out", "--to", "hf", "--unwrap")
    assert ckpttool.open(tmp_path / "out").weights.keys() == ckpttool.open(model).weights.keys()
