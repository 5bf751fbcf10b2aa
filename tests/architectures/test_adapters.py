"""The entries of a real PEFT run in Trainer get their names through the base model."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import ckpttool
from ckpttool.architectures import saved_adapter_name
from ckpttool.architectures.base_model import base_folder

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
QV = ["q_proj", "v_proj"]
VARIANTS = {
    "all linear": {"target_modules": "all-linear"},
    "DoRA": {"target_modules": QV, "use_dora": True},
    "copies": {"target_modules": QV, "modules_to_save": ["lm_head", "embed_tokens", "input_layernorm", "mlp"]},
    "all biases": {"target_modules": QV, "bias": "all"},
    "its own biases": {"target_modules": QV, "bias": "lora_only", "lora_bias": True},
    "tokens": {"target_modules": QV, "trainable_token_indices": [1, 2]},
    "embeddings": {"target_modules": [*QV, "embed_tokens", "lm_head"]},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**SIZES, **HEADS)).save_pretrained(folder)
    return folder


def train(base, folder, settings):
    """The saved folder, and the first moments by their live names."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, max_steps=1, save_steps=1, **quiet)
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}])
    trainer.train()
    state = trainer.optimizer.state
    return folder / "checkpoint-1", {n: state[p]["exp_avg"].tolist() for n, p in model.named_parameters() if p in state}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_moment_gets_its_parameter(base, tmp_path, variant):
    folder, moments = train(base, tmp_path, VARIANTS[variant])
    checkpoint = ckpttool.open(folder)
    named = {name: slots["exp_avg"].numpy().tolist() for name, slots in checkpoint.optimizers[0].state.items()}
    assert named == {saved_adapter_name(name): values for name, values in moments.items()}
    ckpttool.convert(folder, tmp_path / "dcp", to="dcp", sync=False)
    assert ckpttool.open(tmp_path / "dcp").optimizers[0].state.keys() == moments.keys()
    ckpttool.convert(tmp_path / "dcp", tmp_path / "back", to="hf-trainer", config=base, sync=False)
    assert ckpttool.open(tmp_path / "back").optimizers[0].params == checkpoint.optimizers[0].params


def test_the_base_comes_from_the_hubs_cache_or_the_flag(base, tmp_path, monkeypatch):
    folder, _ = train(base, tmp_path, VARIANTS["DoRA"])
    file = folder / "adapter_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "base_model_name_or_path": "someone/tiny"}))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert ckpttool.open(folder).optimizers[0].unnamed
    assert not ckpttool.open(folder, config=base).optimizers[0].unnamed

    snapshot = shutil.copytree(base, tmp_path / "models--someone--tiny/snapshots" / ("a" * 40))
    (refs := tmp_path / "models--someone--tiny/refs").mkdir()
    (refs / "main").write_text(snapshot.name)
    assert str(base_folder(checkpoint := ckpttool.open(folder))) == str(snapshot)
    assert not checkpoint.optimizers[0].unnamed
