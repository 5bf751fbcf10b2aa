"""A published model, written for a loader that fills a live one."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from support import run

BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
UDOP = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2, "max_2d_position_embeddings": 4}
CASES = {
    "GPT2LMHeadModel": ({"n_embd": 8, "n_layer": 1, "n_head": 2}, lambda name: name.removeprefix("transformer.")),
    "BertForMaskedLM": (BERT, lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")),
    "UdopForConditionalGeneration": (UDOP, str),
}


@pytest.mark.oracle
@pytest.mark.parametrize("name", CASES)
def test_the_strict_loader_gets_every_name(name, tmp_path):
    (sizes, publish), model_class = CASES[name], getattr(transformers, name)
    config, file = model_class.config_class(vocab_size=16, **sizes), tmp_path / "hub/model.safetensors"
    model_class(config).save_pretrained(tmp_path / "hub")
    mask = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)} if "GPT2" in name else {}
    save_file({publish(key): value.clone() for key, value in load_file(file).items()} | mask, file, {"format": "pt"})
    expected = model_class.from_pretrained(tmp_path / "hub").state_dict()

    run("convert", tmp_path / "hub", tmp_path / "dcp", "--to", "dcp")
    state = {key: torch.zeros_like(value) for key, value in expected.items()}
    stored = dcp.FileSystemReader(tmp_path / "dcp").read_metadata().state_dict_metadata
    dcp.load(state if stored.keys() == state.keys() else {"model": state}, checkpoint_id=tmp_path / "dcp")
    assert len(stored) == len(state)
    torch.testing.assert_close(state, dict(expected), rtol=0, atol=0)

    run("convert", tmp_path / "hub", tmp_path / "trainer", "--to", "hf-trainer")
    assert load_file(tmp_path / "trainer/model.safetensors").keys() <= expected.keys()
    run("diff", tmp_path / "hub", tmp_path / "trainer")


@pytest.mark.oracle
def test_deepspeed_gets_no_weight_that_the_class_lacks(tmp_path):
    config = transformers.BertConfig(vocab_size=16, **BERT)
    transformers.BertForPreTraining(config).save_pretrained(tmp_path / "hub")
    config.architectures = ["BertForMaskedLM"]
    config.save_pretrained(tmp_path / "hub")
    assert "bert.pooler" in run("convert", tmp_path / "hub", tmp_path / "out", "--to", "deepspeed").text
    stored = torch.load(next((tmp_path / "out").rglob("*model_states.pt")), weights_only=False)
    transformers.BertForMaskedLM(config).load_state_dict(stored["module"], strict=True)
