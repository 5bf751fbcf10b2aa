"""Models that transformers saves otherwise than it holds them."""

import pytest
import torch
import transformers

import ckpttool
from ckpttool.checkpoint.rearrange import rearrange
from ckpttool.operations.verification.transformers_model import live_moves

pytestmark = pytest.mark.oracle
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 40, "pad_token_id": 1}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
SIZES = {
    "HrmTextForCausalLM": {"intermediate_size": 12, "head_dim": 8, "num_layers_per_stack": 1},
    "LaraMiniForCausalLM": {**LINEAR, **EXPERTS, "head_dim": 8, "num_key_value_heads": 2},
    "MllamaForCausalLM": {"intermediate_size": 12, "num_key_value_heads": 2, "cross_attention_layers": []},
}


@pytest.mark.parametrize("name", SIZES)
def test_a_trainer_save_resumes_with_every_weight_in_its_place(name, tmp_path):
    torch.manual_seed(0)
    build = getattr(transformers, name)
    config = transformers.MllamaTextConfig if name.startswith("Mllama") else build.config_class
    model, rows = build(config(**SMALL, **SIZES[name])), [{"input_ids": [3, 5, 8], "labels": [3, 5, 8]}] * 2
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to="none")
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    result = ckpttool.verify(tmp_path, seq_len=8, steps=1)
    assert result.ok, result.reason
    saved = ckpttool.open(tmp_path)
    live = rearrange(saved, live_moves(model, saved)).with_aliases()
    torch.testing.assert_close({key: t.torch() for key, t in live.items()}, dict(model.state_dict()), atol=0, rtol=0)
