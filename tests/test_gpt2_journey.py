"""The real GPT-2, from the hub's cache of symlinks, through every container and layout."""

import shutil

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from support import run
from support.models import TOKENS

pytestmark = [pytest.mark.network, pytest.mark.oracle]


@pytest.fixture(scope="module")
def gpt2():
    return snapshot_download(
        "openai-community/gpt2", allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*"
    )


@pytest.mark.parametrize("to", ["torch", "safetensors", "hdf5", "raw"])
def test_to_each_container_and_back(gpt2, tmp_path, to):
    run("convert", gpt2, tmp_path / "there", "--to", to, "--no-sync")
    run("convert", tmp_path / "there", tmp_path / "back", "--to", "hf", "--max-shard-size", "200MB", "--no-sync")
    assert "identical" in run("diff", gpt2, tmp_path / "there").out
    # A file of weights has no place for the tokenizer.
    differences = run("diff", gpt2, tmp_path / "back", "--json", status=1).json["differences"]
    assert {difference["kind"] for difference in differences} == {"file"}
    run("convert", tmp_path / "there", tmp_path / "back", "--to", "hf", "--config", gpt2, "--force", "--no-sync")
    assert run("diff", gpt2, tmp_path / "back").out.startswith("identical (")
    shutil.rmtree(tmp_path)


def test_resharded_twice_and_merged_it_gives_the_same_logits(gpt2, tmp_path):
    run("reshard", gpt2, tmp_path / "tp2-pp2", "--tp", "2", "--pp", "2", "--no-sync")
    run("reshard", tmp_path / "tp2-pp2", tmp_path / "tp4", "--tp", "4", "--pp", "1", "--no-sync")
    run("convert", tmp_path / "tp4", tmp_path / "merged", "--to", "hf", "--no-sync")
    for name in ("tp2-pp2", "tp4", "merged"):
        assert "identical" in run("diff", gpt2, tmp_path / name).out
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")("Hello").input_ids == [15496]
    with torch.no_grad():
        logits = [
            transformers.AutoModelForCausalLM.from_pretrained(p)(TOKENS).logits for p in (gpt2, tmp_path / "merged")
        ]
    assert torch.equal(*logits)
    shutil.rmtree(tmp_path)
