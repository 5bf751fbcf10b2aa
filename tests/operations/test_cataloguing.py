"""A model that the shipped catalogue lacks is refused with the command that adds it, and known afterwards."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import FIXTURES, run

import ckpttool
from ckpttool.architectures import catalogue

pytestmark = pytest.mark.oracle
CODE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel

class OddConfig(PretrainedConfig):
    model_type = "odd"

    def __init__(self, hidden_size=8, num_hidden_layers=2, **others):
        self.hidden_size, self.num_hidden_layers = hidden_size, num_hidden_layers
        super().__init__(**others)

class OddModel(PreTrainedModel):
    config_class = OddConfig

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        block = lambda: torch.nn.ModuleDict({"z": torch.nn.Linear(width, width), "a": torch.nn.Linear(width, width)})
        self.layers = torch.nn.ModuleList(block() for _ in range(config.num_hidden_layers))
        self.post_init()
"""


@pytest.fixture(autouse=True)
def _own_catalogue(tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTTOOL_CATALOGUE", str(tmp_path / "mine" / "catalogue.zip"))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    catalogue.forget()
    yield
    catalogue.forget()


def save(folder, **config):
    """A Trainer checkpoint whose first moments are its weights."""
    torch.manual_seed(0)
    model = torch.nn.Module()
    block = lambda: torch.nn.ModuleDict({"z": torch.nn.Linear(8, 8), "a": torch.nn.Linear(8, 8)})  # noqa: E731
    model.layers = torch.nn.ModuleList(block() for _ in range(3))
    groups = [[p for name, p in model.named_parameters() if name.endswith(end)] for end in ("weight", "bias")]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}])
    for p in model.parameters():
        optimizer.state[p] = {"step": torch.tensor(1.0), "exp_avg": p.detach().clone(), "exp_avg_sq": p.detach() ** 2}
    folder.mkdir()
    save_file(dict(model.named_parameters()), folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    (folder / "modeling_odd.py").write_text(CODE)
    settings = {"model_type": "odd", "architectures": ["OddModel"], "hidden_size": 8, "num_hidden_layers": 3}
    (folder / "config.json").write_text(
        json.dumps({**settings, "transformers_version": transformers.__version__, **config})
    )
    return folder


def assert_known(folder):
    checkpoint = ckpttool.open(folder)
    state = checkpoint.optimizers[0].state
    assert {name: slots["exp_avg"].tobytes() for name, slots in state.items()} == {
        name: weight.tobytes() for name, weight in checkpoint.weights.items()
    }
    weights = load_file(folder / "model.safetensors")
    del weights["layers.1.a.weight"]
    save_file(weights, folder / "model.safetensors")
    (folder / "optimizer.pt").unlink()
    assert "layers.1.a.weight" in run("validate", folder, status=1).text


def test_remote_code_runs_only_when_trusted(tmp_path):
    folder = save(
        tmp_path / "odd", auto_map={"AutoConfig": "modeling_odd.OddConfig", "AutoModel": "modeling_odd.OddModel"}
    )
    assert "ckpttool catalogue" in run("convert", folder, tmp_path / "out", "--to", "deepspeed", status=2).err
    assert "--trust-remote-code" in run("catalogue", folder, status=2).err
    assert run("catalogue", folder, "--trust-remote-code", "--json").json["added"] == {
        "odd from modeling_odd": ["OddModel"]
    }
    assert_known(folder)


def test_a_module_of_the_users(tmp_path, monkeypatch):
    folder = save(tmp_path / "odd")
    assert "--import" in run("catalogue", folder, status=2).err
    monkeypatch.chdir(folder)
    run("catalogue", "--import", "modeling_odd")
    assert_known(folder)


def test_a_newer_release_joins_the_shipped_ones(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "9.1.0")
    run("catalogue", "gpt_bigcode")
    releases = {release for record in catalogue.look_up("gpt_bigcode").records for release in record.releases}
    assert {(4, 40), (9, 1)} <= releases
    assert "Did you mean llama?" in run("catalogue", "lama", status=2).err


def test_a_catalogue_of_version_1_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTTOOL_CATALOGUE", str(FIXTURES / "catalogue-v1" / "catalogue.zip"))
    assert_known(save(tmp_path / "odd"))


def test_another_file_is_neither_read_nor_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "no catalogue" in run("catalogue", "gpt2", "--out", tmp_path / "notes.txt", status=2).err
    assert (tmp_path / "notes.txt").read_text() == "mine"
