"""What users stored with a release opens, whole, in every later one."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support import FIXTURES, run, writable_copy

import ckpttool

FROZEN = FIXTURES / "own-v1"


@pytest.mark.parametrize("name", ["flat.safetensors", "flat.h5", "raw.json", "ranks", "noted.pt"])
def test_version_1_gives_back_what_torch_saved(tmp_path, name):
    assert ckpttool.open(FROZEN / name).config["num_key_value_heads"] == 2
    run("convert", FROZEN / name, tmp_path / "back.pt")
    original, back = torch.load(FROZEN / "original.pt"), torch.load(tmp_path / "back.pt")
    assert list(back) == list(original)
    assert back["optimizer"].pop("param_groups") == original["optimizer"].pop("param_groups")
    assert (back.pop("note"), back.pop("scheduler")) == (original.pop("note"), original.pop("scheduler"))
    torch.testing.assert_close(back, original, rtol=0, atol=0)


def test_version_1_weights_keep_their_tie():
    assert ckpttool.open(FROZEN / "weights.safetensors").ties == {"lm_head.weight": "model.embed_tokens.weight"}
    run("diff", FROZEN / "weights.safetensors", FIXTURES / "hf" / "llama")


@pytest.mark.parametrize(("path", "manifest"), [("ranks", "ranks/ranks.json"), ("raw.json", "raw.json")])
def test_a_later_version_is_refused(tmp_path, path, manifest):
    copy = writable_copy(FROZEN, tmp_path / "copy")
    (copy / manifest).write_text(json.dumps({**json.loads((copy / manifest).read_text()), "version": 99}))
    assert "Upgrade ckpttool" in run("inspect", copy / path, status=2).err


def test_bare_keys_keep_their_optimizer_indices(tmp_path):
    slots = {f"optim/#{index}/exp_avg": torch.full((2,), float(index)) for index in range(12)}
    save_file({"model/w": torch.ones(2), **slots}, tmp_path / "in.safetensors")
    run("convert", tmp_path / "in.safetensors", tmp_path / "out.pt")
    state = torch.load(tmp_path / "out.pt")["optimizer"]["state"]
    assert [state[index]["exp_avg"][0].item() for index in range(12)] == list(range(12))
